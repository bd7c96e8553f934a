"""Simulated responses of a fit, and its residuals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import check_choice, check_count
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.predict import flat_index, prepare, row_index
from pgmm.inference.fitted.shares import residual_sd
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.simulate import Replicate, Simulator
from pgmm.models import formula_of
from pgmm.results.progress import track
from pgmm.structure.pymc.roles import quote
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure

MAX_VALUES = 250_000_000  # simulated responses held at once

type Source = Literal["new", "known"]
type Kind = Literal["rank", "ordinary"]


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
    if formula := formula_of(structure.model):
        dim = result[structure.roles.likelihood[0].name].dims[1]
        result = result.assign_coords({dim: formula.index.to_flat_index().to_numpy()})
        result = result if "row" in result.variables else result.rename({dim: "row"})
    return result


def ranks(
    solution: Solution,
    draws: int,
    cluster: Source,
    name: str | None,
    rng: np.random.Generator,
    show: bool,
) -> pd.DataFrame:
    check_count("draws", draws)
    check_choice("cluster", cluster, ("new", "known"))
    structure, effects = solution.structure, None
    name = _chosen(structure, name)
    if cluster == "known":
        # Given a draw of the effects, unlike their mean, the residuals are uniform and independent.
        effects = solution.integral.sample(solution.theta[None], rng)[1][0]
    # The expected values get draws of their own, or their noise would show as a trend.
    spare = max(draws // 4, 1)
    replicates = _replicates(solution, draws + spare, effects, rng, show)
    expected = sum(next(replicates).responses[name] / spare for _ in range(spare))
    y = responses(structure)[name].values
    if np.shape(expected) != y.shape:
        raise ValueError(f"{quote([name])} is simulated in another shape than it was observed in.")
    below, equal = np.zeros(y.shape, int), np.zeros(y.shape, int)
    for replicate in replicates:
        below += replicate.responses[name] < y
        equal += replicate.responses[name] == y
    rank = (below + rng.random(y.shape) * (equal + 1)) / (draws + 1)
    return _table(structure, name, observed=y, expected=expected, residual=rank)


def ordinary(estimation: Estimation, cluster: Source, name: str | None) -> pd.DataFrame:
    """A Gaussian response less its fitted value, with or without the cluster's own effects."""
    check_choice("cluster", cluster, ("new", "known"))
    solution, structure = estimation.solution, estimation.solution.structure
    name = _chosen(structure, name)
    if (sd := residual_sd(solution, name)) is None:
        raise ValueError(
            f"Ordinary residuals are for a Gaussian response, and {name!r} is not one. Use "
            "kind='rank', which suits any family."
        )
    y = responses(structure)[name].values
    prediction = prepare(estimation, None, "response", cluster, 0.95, name)
    expected = prediction.expectation("response")(solution.theta)
    if expected.shape != y.shape:
        raise ValueError(f"Some of {name!r} are missing. Drop those rows, or use kind='rank'.")
    if not prediction.needs_inverse("response"):  # a new cluster's effects add to the spread
        sd = np.sqrt(sd**2 + prediction.moments(prediction.x, solution.theta, False)[1])
    columns = {"observed": y, "expected": expected, "residual": y - expected}
    return _table(structure, name, **columns, scaled=(y - expected) / sd)


def _chosen(structure: Structure, name: str | None) -> str:
    names = [str(x.name) for x in structure.roles.likelihood]
    if name is not None or len(names) > 1:
        check_choice("var_name", name, names)
    return name or names[0]


def _table(structure: Structure, name: str, /, **columns: Any) -> pd.DataFrame:
    index = flat_index(row_index(structure, name, columns["observed"].shape or (1,), True))
    return pd.DataFrame({key: np.ravel(values) for key, values in columns.items()}, index)
