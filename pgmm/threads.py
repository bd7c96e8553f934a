"""Share work among ``NUMBA_NUM_THREADS`` threads, by default one for each core."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from threading import RLock, get_ident
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

CHUNK = 1 << 16  # rows in one job: few enough to stay in the cache
_alone = ContextVar("alone", default=False)
_libraries = cache(ThreadpoolController)


def count() -> int:
    if _alone.get():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("NUMBA_NUM_THREADS") or cores or 1)


@contextmanager
def alone() -> Iterator[None]:
    """Keep all work in the calling thread."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def fork_safe_lock(lock: RLock | None = None) -> RLock:
    """A lock that a fork waits for, so that no child inherits it held, or its work half done."""
    lock = lock or RLock()
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


class _OneBlasThread:
    """Holds BLAS to one thread while any thread is inside. The limit is the whole process's."""

    def __init__(self) -> None:
        self._lock, self._inside = fork_safe_lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit = _libraries().limit(limits=1, user_api="blas")
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()


class PerThread[T]:
    """Work space: each thread that reads ``value`` gets its own from ``make``, as does a copy.

    ``threading.local`` would forget it between the calls from a thread that is not Python's own,
    such as nutpie's.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make
        self._values: dict[int, T] = {}

    @property
    def value(self) -> T:
        if (thread := get_ident()) not in self._values:
            self._values[thread] = self.make()
        return self._values[thread]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, (self.make,)


@cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(size, "pgmm")


def share[Job, Result](work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """``work`` of each job, in order. The caller works too, so a job may itself share work."""
    if len(jobs) < 2 or (spare := count() - 1) < 1:
        return list(map(work, jobs))
    results: list[Any] = [None] * len(jobs)
    waiting = enumerate(jobs)

    def take() -> None:
        try:
            for i, job in waiting:
                results[i] = work(job)
        finally:
            deque(waiting, 0)  # after an error or an interrupt, no thread starts another job

    pool = _pool(os.getpid(), spare)
    helpers = [pool.submit(copy_context().run, take) for _ in range(min(spare, len(jobs) - 1))]
    try:
        take()
    finally:
        # Machine code may still be writing to arrays that the caller is about to free.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results


def by_chunks[T](work: Callable[[slice], T], rows: int, step: int = CHUNK) -> list[T]:
    """NumPy's ``work`` on each run of ``step`` rows, in order."""
    jobs = [slice(start, start + step) for start in range(0, rows, step)]
    # Once woken, BLAS's own threads would spin on the cores that these need.
    with one_blas_thread if len(jobs) > 1 else nullcontext():
        return share(work, jobs)


def elementwise(function: Callable[..., Any], arrays: Sequence[np.ndarray], dtype: Any) -> Any:
    """``function`` of arrays that broadcast, with a long first axis shared out."""
    if max(x.size for x in arrays) < 2 * CHUNK:
        return np.asarray(function(*arrays)).astype(dtype, copy=False)
    arrays = np.broadcast_arrays(*arrays)
    result = np.empty(arrays[0].shape, dtype)

    def fill(rows: slice) -> None:
        result[rows] = function(*(x[rows] for x in arrays))

    by_chunks(fill, len(result))
    return result
