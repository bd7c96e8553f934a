"""Simulated responses of a fit, and the residuals that they give."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import check_choice, check_count
from pgmm.inference.fitted.predict import flat_index, row_index
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.simulate import Replicate, Simulator
from pgmm.results.progress import track
from pgmm.structure.checks import observed
from pgmm.structure.roles import quote

MAX_VALUES = 250_000_000  # simulated responses held at once

type Source = Literal["new", "known"]


def _replicates(
    solution: Solution, draws: int, effects: np.ndarray | None, rng: np.random.Generator, show: bool
) -> Iterator[Replicate]:
    simulator = Simulator(solution.structure, refit=False)
    for _ in track(range(draws), "Simulating", show):
        yield simulator(solution.theta, rng, effects)


def simulate(
    solution: Solution, draws: int, cluster: Source, rng: np.random.Generator, show: bool
) -> xr.Dataset:
    check_count("draws", draws)
    check_choice("cluster", cluster, ("new", "known"))
    structure = solution.structure
    if draws * (rows := sum(term.size for term in structure.terms)) > MAX_VALUES:
        raise ValueError(f"At most {MAX_VALUES // rows} draws of these data fit in one call.")
    effects = solution.integral.conditional(solution.theta).mean if cluster == "known" else None
    arrays: dict[str, np.ndarray] = {}
    for i, replicate in enumerate(_replicates(solution, draws, effects, rng, show)):
        for name, values in (replicate.responses | replicate.effects).items():
            if not i:
                arrays[name] = np.empty((draws, *values.shape), values.dtype)
            arrays[name][i] = values
    result = structure.labels.dataset(arrays, ("draw",))
    if formula := structure.formula:
        dim = result[structure.roles.likelihood[0].name].dims[1]
        result = result.assign_coords({dim: formula.index.to_flat_index().to_numpy()})
        result = result if "row" in result.variables else result.rename({dim: "row"})
    return result


def residuals(
    solution: Solution,
    draws: int,
    cluster: Source,
    name: str | None,
    rng: np.random.Generator,
    show: bool,
) -> pd.DataFrame:
    check_count("draws", draws)
    check_choice("cluster", cluster, ("new", "known"))
    structure, model = solution.structure, solution.structure.model
    names = [str(x.name) for x in structure.roles.likelihood]
    if name is not None or len(names) > 1:
        check_choice("var_name", name, names)
    name, effects = name or names[0], None
    if cluster == "known":
        # Given a draw of the effects, unlike their mean, the residuals are uniform and independent.
        effects = solution.integral.sample(solution.theta[None], rng)[1][0]
    # The expected values get draws of their own, or their noise would show as a trend.
    spare = max(draws // 4, 1)
    replicates = _replicates(solution, draws + spare, effects, rng, show)
    expected = sum(next(replicates).responses[name] / spare for _ in range(spare))
    if formula := structure.formula:
        y = np.asarray(structure.data[model[formula.containers["observed"]]])
    else:
        y = observed(structure, model[name])
    if np.shape(expected) != y.shape:
        raise ValueError(f"{quote([name])} is simulated in another shape than it was observed in.")
    below, equal = np.zeros(y.shape, int), np.zeros(y.shape, int)
    for replicate in replicates:
        below += replicate.responses[name] < y
        equal += replicate.responses[name] == y
    rank = (below + rng.random(y.shape) * (equal + 1)) / (draws + 1)
    columns: dict[str, Any] = {"observed": y, "expected": expected, "residual": rank}
    index = flat_index(row_index(structure, name, y.shape or (1,), True))
    return pd.DataFrame({key: np.ravel(values) for key, values in columns.items()}, index)
