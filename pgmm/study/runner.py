"""Run the replicates of a study in batches, each with its own seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmm.arguments import Seed, check_count
from pgmm.inference.many.engine import OVERHEAD, ROWS_IN_TASK
from pgmm.study.store import Folder, Key, Store
from pgmm.study.workers import Task, Workers, check_jobs, cluster


@dataclass(frozen=True)
class Cell:
    """Replicates of one design, which can be pickled.

    ``replicate`` makes one, and ``score`` turns a list of those into an array with a row for each.
    """

    replicate: Callable[[np.random.Generator], Any]
    rows: int
    score: Callable[[list[Any]], np.ndarray] = np.array


@dataclass(frozen=True)
class Runner:
    """How a study is run. A replicate's numbers depend on the seed, its cell and its number."""

    replicates: int
    random_seed: Seed
    n_jobs: int
    folder: Folder
    progressbar: bool

    def __post_init__(self) -> None:
        check_count("replicates", self.replicates)
        check_jobs(self.n_jobs)

    def run(self, settings: Mapping[str, Any], cells: Mapping[Key, Cell]) -> dict[Key, np.ndarray]:
        """Each cell's results, (replicate, ...). ``settings`` identify the study."""
        count = int(self.replicates)
        store = Store(self.folder, {**settings, "replicates": count}, self.random_seed)
        numbers: dict[Key, range] = {}
        costs: dict[Key, float] = {}
        for key, cell in cells.items():
            size = max(1, min(ROWS_IN_TASK // (cell.rows + OVERHEAD), count // 8))
            for first in range(0, count, size):
                numbers[*key, first] = range(first, min(first + size, count))
                costs[*key, first] = len(numbers[*key, first]) * (cell.rows + OVERHEAD)

        def tasks(keys: list[Key]) -> Iterator[Task]:
            return (Task(key, (key[:-1], numbers[key], store.entropy)) for key in keys)

        workers = Workers(self.n_jobs, cluster(), self.progressbar)
        done = workers.run("Replicates", _batch, cells, costs, tasks, store)
        return {key: np.concatenate([done[t] for t in costs if t[:-1] == key]) for key in cells}


def _batch(cells: Mapping[Key, Cell], task: tuple[Key, range, int]) -> np.ndarray:
    key, numbers, entropy = task
    seeds = (np.random.SeedSequence(entropy, spawn_key=(*key, n)) for n in numbers)
    return cells[key].score([cells[key].replicate(np.random.default_rng(seed)) for seed in seeds])
