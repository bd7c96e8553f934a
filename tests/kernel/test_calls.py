"""Machine code is never given an array that it would misread."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pgmm.kernel.codegen.routine import NOW, Recorder
from pgmm.kernel.sparse.triplets import Triplets

PLACES = np.array([2, 0, 2])


@pytest.mark.parametrize("run", [NOW, Recorder()], ids=["at once", "recorded"])
@pytest.mark.parametrize(
    ("places", "x"),
    [(PLACES.astype(np.int32), np.ones(3)), (PLACES, np.ones(3, int)), (PLACES, np.ones(6)[::2])],
    ids=["narrow indices", "whole numbers", "strided"],
)
def test_another_type_or_layout_is_refused(run, places, x):
    with pytest.raises(TypeError, match="in one piece"):
        Triplets.summing(places, 3).times(x, run)


def test_numpy_cannot_compute_with_a_recorded_array():
    run = Recorder()
    with pytest.raises(TypeError, match="holds no values"):
        run.copy(2 * run.zeros(3))


@given(arrays(float, 3, elements=st.floats(-9, 9)))
def test_a_routine_gives_what_its_calls_give_at_once(x):
    def work(run, given):
        result = Triplets.summing(PLACES, 3).times(run.take(given, PLACES), run)
        run.add(result, given)
        return result

    run = Recorder()
    unknown = run.empty(3)
    result, routine, memory = work(run, unknown), run.routine(), np.empty(run.size)
    run.reader(unknown)(memory)[:] = x
    routine(memory)
    expected = x + np.array([x[0], 0, 2 * x[2]])
    assert run.reader(result)(memory) == pytest.approx(expected)
    assert work(NOW, x) == pytest.approx(expected)
