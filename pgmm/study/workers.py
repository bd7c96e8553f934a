"""Do tasks here, in joblib's workers or on a Dask cluster. What they share is sent only once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from numbers import Integral as Whole
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

import cloudpickle
import joblib
from joblib.parallel import get_active_backend

from pgmm import threads
from pgmm.results.progress import progress
from pgmm.study.store import Key, Store

type Work = Callable[[Any, Any], Any]  # of what is shared, and of one task's argument
type Results = Iterator[tuple[Key, Any]]

_ATTEMPTS = 3
_AHEAD = 4  # tasks that are sent for each thread of a cluster, before any has finished


class Task(NamedTuple):
    key: Key
    argument: Any


def cluster(even_if_not_asked: bool = False) -> Any:
    """The ``distributed.Client`` that joblib is set to use, or else on request the current one."""
    if client := getattr(get_active_backend()[0], "client", None):
        return client
    if even_if_not_asked and "distributed" in sys.modules:
        try:
            return sys.modules["distributed"].default_client()
        except ValueError:
            return None
    return None


def check_jobs(n_jobs: object) -> None:
    if not isinstance(n_jobs, Whole | None) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of workers, or -1 for all, not {n_jobs!r}.")


@dataclass(frozen=True)
class Workers:
    """Those of a Dask ``client`` if there is one, and otherwise joblib's. Each has one thread."""

    n_jobs: int
    client: Any
    progressbar: bool

    def run(
        self,
        title: str,
        work: Work,
        shared: Any,
        costs: Mapping[Key, float],
        tasks: Callable[[list[Key]], Iterator[Task]],
        store: Store | None = None,
    ) -> dict[Key, Any]:
        """``work(shared, argument)`` for each key of ``costs``, unless the ``store`` has it.

        ``tasks`` gives the arguments one by one, so that only a few are in memory at a time.
        """
        done = {key: x for key in costs if store and (x := store.get(key)) is not None}
        total = sum(cost for key, cost in costs.items() if key not in done)
        with progress(title, total, self.progressbar) as advance:
            attempts_left = _ATTEMPTS
            while missing := [key for key in costs if key not in done]:
                try:
                    for key, found in self._results(work, shared, tasks(missing)):
                        if store:
                            store.put(key, found)
                        done[key] = found
                        advance(costs[key])
                except BrokenExecutor:  # a lost local worker takes its pool down
                    attempts_left -= 1
                    if not attempts_left:
                        raise
        return {key: done[key] for key in costs}

    def _results(self, work: Work, shared: Any, tasks: Iterator[Task]) -> Results:
        """As they arrive."""
        if self.client:
            return _on_cluster(work, shared, tasks, self.client)
        if joblib.effective_n_jobs(self.n_jobs) == 1:
            return _here(work, shared, tasks)
        return _in_pool(work, shared, tasks, self.n_jobs)


def _here(work: Work, shared: Any, tasks: Iterator[Task]) -> Results:
    for key, argument in tasks:
        with threads.alone():
            result = work(shared, argument)
        yield key, result


def _in_pool(work: Work, shared: Any, tasks: Iterator[Task], n_jobs: int) -> Results:
    """The workers read what they share from a private file."""
    parallel = joblib.Parallel(
        n_jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None
    )
    with TemporaryDirectory(prefix="pgmm-") as folder:
        (path := Path(folder) / "shared").write_bytes(cloudpickle.dumps((work, shared)))
        yield from parallel(joblib.delayed(_do)(path, *task) for task in tasks)


def _on_cluster(work: Work, shared: Any, tasks: Iterator[Task], client: Any) -> Results:
    """An argument may be one of Dask's delayed values.

    What is shared is a node of the graph, so that the scheduler can make it again if it is lost.
    """
    import dask
    import distributed

    def submit(some: Iterable[Task]) -> list[Any]:
        return client.compute([dask.delayed(_do)(sent, *task) for task in some])

    sent = client.submit(bytes, cloudpickle.dumps((work, shared)), key=f"design-{uuid4().hex}")
    first = list(islice(tasks, _AHEAD * max(1, sum(client.nthreads().values()))))
    # Delayed values hold no data yet, and in one graph they share the chunks behind them.
    if dask.is_dask_collection(first[0].argument):
        first += tasks
    running = distributed.as_completed(submit(first))
    try:
        for future in running:
            yield future.result()
            running.update(submit(islice(tasks, 1)))
    finally:
        client.cancel(list(running.futures))


def _do(source: Path | bytes, key: Key, argument: Any) -> tuple[Key, Any]:
    work, shared = _opened(source)
    with threads.one_blas_thread, threads.alone():  # the workers already fill the cores
        return key, work(shared, argument)


@lru_cache(maxsize=1)
def _opened(source: Path | bytes) -> tuple[Work, Any]:
    """A worker prepares the design once, however many tasks it is given."""
    return cloudpickle.loads(source.read_bytes() if isinstance(source, Path) else source)
