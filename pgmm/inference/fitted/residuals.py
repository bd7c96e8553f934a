"""Simulated responses of a fit, and its residuals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pgmm.arguments import check_choice, check_count
from pgmm.inference.fitted.expectation import CLUSTERS, expectation, shared_effects
from pgmm.inference.fitted.predict import flat_index, row_index
from pgmm.inference.fitted.shares import residual_effects, residual_sd
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.simulate import Replicate, Simulator
from pgmm.models import formula_of
from pgmm.results.progress import track
from pgmm.results.table import captioned
from pgmm.structure.pymc.roles import quote
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure

MAX_VALUES = 250_000_000  # simulated responses held at once

type Source = Literal["new", "known"]
type Kind = Literal["rank", "ordinary"]


@dataclass(frozen=True)
class Replicator:
    """Simulates at ``theta``, with the effects that are ``held`` at their values in ``effects``."""

    simulator: Simulator
    theta: np.ndarray
    effects: np.ndarray
    held: np.ndarray

    @classmethod
    def of(
        cls,
        solution: Solution,
        simulator: Simulator,
        cluster: Source,
        theta: np.ndarray,
        rng: np.random.Generator | None = None,
    ) -> Replicator:
        """Held effects are at their conditional means or, with ``rng``, at one conditional draw.

        A smooth is always held, and effects that stand for the residuals never are.
        """
        check_choice("cluster", cluster, ("new", "known"))
        held, integral = shared_effects(solution.structure), solution.integral
        held |= cluster == "known" and ~residual_effects(solution)
        if not held.any():
            return cls(simulator, theta, np.zeros(len(held)), held)
        effects = (
            integral.sample(theta[None], rng)[1][0] if rng else integral.conditional(theta).mean
        )
        return cls(simulator, theta, effects, held)

    def replicates(self, draws: int, rng: np.random.Generator, show: bool) -> Iterator[Replicate]:
        for _ in track(range(draws), "Simulating", show):
            effects = self.effects if self.held.any() else None
            if self.held.any() and not self.held.all():
                effects = np.where(self.held, self.effects, self.simulator.effects(self.theta, rng))
            yield self.simulator(self.theta, rng, effects)


def _unit(structure: Structure) -> Any:
    """What turns counts into the response as it was given: a proportion is one over its trials."""
    formula = formula_of(structure.model)
    if formula is None or formula.weights_are != "trials":
        return 1
    return 1 / structure.data[structure.model[formula.containers["trials"]]].clip(1)


def simulate(
    solution: Solution, draws: int, cluster: Source, rng: np.random.Generator, show: bool
) -> xr.Dataset:
    check_count("draws", draws)
    structure = solution.structure
    if draws * (rows := sum(term.size for term in structure.terms)) > MAX_VALUES:
        raise ValueError(f"At most {MAX_VALUES // rows} draws of these data fit in one call.")
    replicator = Replicator.of(solution, Simulator(structure, refit=False), cluster, solution.theta)
    arrays: dict[str, np.ndarray] = {}
    for i, replicate in enumerate(replicator.replicates(draws, rng, show)):
        drawn = {name: y * _unit(structure) for name, y in replicate.responses.items()}
        for name, values in (drawn | replicate.effects).items():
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
    structure, simulator = solution.structure, Simulator(solution.structure, refit=False)
    name = chosen_response(structure, name)
    # Given a draw of the effects, unlike their mean, the residuals are uniform and independent.
    replicator = Replicator.of(solution, simulator, cluster, solution.theta, rng)
    # The expected values get draws of their own, or their noise would show as a trend.
    spare = max(draws // 4, 1)
    replicates = replicator.replicates(draws + spare, rng, show)
    expected = sum(next(replicates).responses[name] / spare for _ in range(spare))
    y = responses(structure)[name].values
    if np.shape(expected) != y.shape:
        raise ValueError(f"{quote([name])} is simulated in another shape than it was observed in.")
    below, equal = np.zeros(y.shape, int), np.zeros(y.shape, int)
    for replicate in replicates:
        below += replicate.responses[name] < y
        equal += replicate.responses[name] == y
    rank = (below + rng.random(y.shape) * (equal + 1)) / (draws + 1)
    unit = _unit(structure)
    return _table(
        structure, name, "Rank", cluster, observed=y * unit, expected=expected * unit, residual=rank
    )


def ordinary(solution: Solution, cluster: Source, name: str | None) -> pd.DataFrame:
    """A Gaussian response less its fitted value, with or without the cluster's own effects."""
    check_choice("cluster", cluster, ("new", "known"))
    structure = solution.structure
    name = chosen_response(structure, name)
    if (sd := residual_sd(solution, name)) is None:
        raise ValueError(
            f"Ordinary residuals are for a Gaussian response, and {name!r} is not one. Use "
            "kind='rank', which suits any family."
        )
    y = responses(structure)[name].values
    rows = expectation(solution, None, cluster, name)
    rows = replace(rows, is_fitted=rows.is_fitted & ~residual_effects(solution))
    expected = rows.mean(solution.theta)
    if expected.shape != y.shape:
        raise ValueError(f"Some of {name!r} are missing. Drop those rows, or use kind='rank'.")
    if not rows.needs_inverse:  # the effects that are not fitted add to the spread
        sd = np.sqrt(sd**2 + rows.variance(solution.theta))
    columns = {"observed": y, "expected": expected, "residual": y - expected}
    return _table(structure, name, "Ordinary", cluster, **columns, scaled=(y - expected) / sd)


def chosen_response(structure: Structure, name: str | None) -> str:
    names = [str(x.name) for x in structure.roles.likelihood]
    if name is not None or len(names) > 1:
        check_choice("var_name", name, names)
    return name or names[0]


def _table(
    structure: Structure, name: str, kind: str, cluster: Source, /, **columns: Any
) -> pd.DataFrame:
    index = flat_index(row_index(structure, name, columns["observed"].shape or (1,), True))
    table = pd.DataFrame({key: np.ravel(values) for key, values in columns.items()}, index)
    which = f", {CLUSTERS[cluster]}" if structure.effects.size else ""
    return captioned(table, f"{kind} residuals of {name}{which}.")
