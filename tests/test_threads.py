"""Work that is shared among threads."""

import threading
from contextlib import ExitStack

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from pgmm import threads


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")


def test_jobs_that_share_work_themselves_come_back_in_order():
    found = threads.share(lambda i: threads.share(lambda j: 10 * i + j, range(10)), range(10))
    assert np.ravel(found).tolist() == list(range(100))


def test_an_error_reaches_the_caller_only_once_no_job_is_running():
    together, finished = threading.Barrier(3, timeout=60), []

    def work(job):
        together.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        finished.append(np.sort(np.sin(np.arange(10**5)))[job])

    with pytest.raises(KeyboardInterrupt):
        threads.share(work, range(3))
    assert len(finished) == 2


def test_work_stays_in_the_caller_on_request():
    with threads.alone():
        assert set(threads.share(lambda _: threading.get_ident(), range(50))) == {
            threading.get_ident()
        }


@pytest.mark.parametrize("rows", [0, 5, 3 * threads.CHUNK + 1])
def test_a_function_of_long_arrays_is_that_of_the_whole(rng, rows):
    x, y = rng.normal(size=(rows, 2)), rng.normal(size=2)
    np.testing.assert_array_equal(threads.elementwise(np.less, [x, y], bool), x < y)


def test_blas_gets_its_threads_back_whichever_fit_ends_first():
    def counts():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    first, second = ExitStack(), ExitStack()
    with threadpool_limits(2):
        first.enter_context(threads.one_blas_thread)
        second.enter_context(threads.one_blas_thread)
        first.close()
        assert 1 in counts()
        second.close()
        assert counts() == {2}
