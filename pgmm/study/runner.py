"""Run replicates through joblib, and keep those that are finished."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from importlib.metadata import version
from numbers import Integral as Whole
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from pgmm import threads
from pgmm.arguments import Seed, check_count
from pgmm.files import replacing
from pgmm.results.progress import progress

type Folder = str | os.PathLike[str] | None
type Key = tuple[int, ...]

_OVERHEAD = 5_000  # what a fit costs however small it is, in rows
_BATCH = 500_000  # rows in one task: about a second of work, and the most that a kill loses
_ATTEMPTS = 3


@dataclass(frozen=True)
class Cell:
    """Replicates of one design. ``replicate`` gives an array of numbers, and can be pickled."""

    replicate: Callable[[np.random.Generator], np.ndarray]
    rows: int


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
        if not isinstance(self.n_jobs, Whole | None) or self.n_jobs == 0:
            raise ValueError(
                f"n_jobs must be a number of workers, or -1 for all, not {self.n_jobs!r}."
            )

    def run(self, settings: Mapping[str, Any], cells: Mapping[Key, Cell]) -> dict[Key, np.ndarray]:
        """Each cell's results, (replicate, ...). ``settings`` identify the study."""
        store = _Store(
            self.folder, {**settings, "replicates": int(self.replicates)}, self.random_seed
        )
        costs = {key: cell.rows + _OVERHEAD for key, cell in cells.items()}
        tasks: dict[Key, range] = {}
        for key, cost in costs.items():
            size = max(1, min(_BATCH // cost, self.replicates // 8))
            for first in range(0, self.replicates, size):
                tasks[*key, first] = range(first, min(first + size, self.replicates))
        done = {task: found for task in tasks if (found := store.get(task)) is not None}
        work = {task: len(tasks[task]) * costs[task[:-1]] for task in tasks if task not in done}
        # Workers that are threads restore BLAS's limit out of turn, so it is restored here too.
        bar = progress("Replicates", sum(work.values()), self.progressbar)
        with bar as advance, threadpool_limits(1):
            calls = {t: (t, cells[t[:-1]].replicate, tasks[t], store.entropy) for t in work}
            for task, found in self._finished(calls):
                store.put(task, found)
                done[task] = found
                advance(work[task])
        return {key: np.concatenate([done[t] for t in tasks if t[:-1] == key]) for key in cells}

    def _finished(self, calls: dict[Key, tuple[Any, ...]]) -> Iterator[tuple[Key, np.ndarray]]:
        """Results as they arrive. A lost local worker takes its pool down, so another starts."""
        for attempts_left in reversed(range(_ATTEMPTS if calls else 0)):
            parallel = joblib.Parallel(self.n_jobs, return_as="generator_unordered", batch_size=1)
            try:
                for task, found in parallel([joblib.delayed(_batch)(*c) for c in calls.values()]):
                    del calls[task]
                    yield task, found
                return
            except BrokenExecutor:
                if not attempts_left:
                    raise


def _batch(
    task: Key, replicate: Callable[[np.random.Generator], np.ndarray], numbers: range, entropy: int
) -> tuple[Key, np.ndarray]:
    seeds = (np.random.SeedSequence(entropy, spawn_key=(*task[:-1], n)) for n in numbers)
    with threadpool_limits(1), threads.alone():  # the workers already fill the cores
        return task, np.array([replicate(np.random.default_rng(seed)) for seed in seeds])


class _Store:
    """A folder with ``study.json`` and a file for each finished task, or nothing at all.

    With no seed given, a study that is resumed goes on with the one that it began with.
    """

    def __init__(self, folder: Folder, settings: dict[str, Any], seed: Seed) -> None:
        self.entropy = int(np.random.default_rng(seed).integers(2**63))
        self.folder = None if folder is None else Path(folder)
        if self.folder is None:
            return
        settings |= {"version": version("pgmm"), "random_seed": self.entropy}
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (path := self.folder / "study.json").exists():
            with replacing(path) as draft:
                draft.write_text(json.dumps(settings, indent=1))
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{path} does not describe a study. Give another folder.") from None
        if seed is None:
            self.entropy = settings["random_seed"] = stored.get("random_seed", 0)
        if different := [name for name in settings if stored.get(name) != settings[name]]:
            raise ValueError(
                f"The folder {str(folder)!r} holds a different study: it differs in "
                f"{', '.join(different)}. Give another folder, or the same settings."
            )
        self.digest = joblib.hash(json.dumps(settings))[:12]

    def _name(self, task: Key) -> str:
        return "-".join([self.digest, *map(str, task)]) + ".npy"

    def get(self, task: Key) -> np.ndarray | None:
        """What was kept. An absent or damaged file is work to be done."""
        try:
            return np.load(self.folder / self._name(task)) if self.folder else None
        except (FileNotFoundError, EOFError, ValueError):
            return None

    def put(self, task: Key, found: np.ndarray) -> None:
        if self.folder:
            with replacing(self.folder / self._name(task)) as draft, draft.open("wb") as file:
                np.save(file, found)
