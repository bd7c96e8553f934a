"""Share work among ``NUMBA_NUM_THREADS`` threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "pgmm")


def run_all[Job](work: Callable[[Job], None], jobs: Sequence[Job]) -> None:
    threaded = len(jobs) > 1 and numba.config.NUMBA_NUM_THREADS > 1
    list(_pool(os.getpid()).map(work, jobs) if threaded else map(work, jobs))
