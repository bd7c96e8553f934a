"""Confidence intervals for the parameters."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pgmm.inference.maximum.solution import Solution, solve
from pgmm.inference.simulate import Simulator
from pgmm.results.progress import track
from pgmm.structure.reading import bind
from pgmm.structure.roles import quote


def select(table: pd.DataFrame, names: str | Sequence[str] | None) -> list[str]:
    """The elements that ``names`` stand for: themselves, or all those of an array."""
    if names is None:
        return list(table.index)
    chosen = []
    for name in [names] if isinstance(names, str) else names:
        found = [each for each in table.index if each == name or each.startswith(f"{name}[")]
        if not found:
            raise ValueError(f"{name!r} is not a parameter. The fit has {quote(table.index[:30])}.")
        chosen += found
    return list(dict.fromkeys(chosen))


def bootstrap(
    solution: Solution, positions: np.ndarray, replicates: int, rng: np.random.Generator, show: bool
) -> np.ndarray:
    """The estimates (replicate, element) from data simulated at the fit. NaN if a refit failed."""
    structure, simulator = solution.structure, Simulator(solution.structure)
    raw, draws = structure.inputs.basis @ solution.theta, np.empty((replicates, len(positions)))
    for i in track(range(replicates), "Bootstrap", show):
        other = bind(structure.graphs, simulator(solution.theta, rng).data)
        # A start at the end of a range could not leave it.
        start = None if solution.limits else np.linalg.solve(other.inputs.basis, raw)
        verdict = solve(other, solution.method, start).verdict
        draws[i] = np.nan if verdict.status == "failed" else verdict.values[positions]
    return draws


def percentiles(draws: np.ndarray, names: Sequence[str], prob: float) -> np.ndarray:
    """(element, end). They are order statistics, so that infinite estimates keep their place."""
    ends, missing = np.full((len(names), 2), np.nan), np.isnan(draws).sum(axis=0)
    for i in np.flatnonzero(missing < len(draws)):
        found = draws[~np.isnan(draws[:, i]), i]
        ends[i] = np.quantile(found, [(1 - prob) / 2, (1 + prob) / 2], method="closest_observation")
    if missing.any():
        warnings.warn(
            f"Up to {missing.max()} of {len(draws)} refits gave no estimate of "
            f"{quote([names[i] for i in np.flatnonzero(missing)[:5]])}. They are left out.",
            stacklevel=3,
        )
    return ends
