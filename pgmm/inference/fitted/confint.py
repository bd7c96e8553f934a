"""Confidence intervals for the parameters."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from pgmm.inference.fitted.profile import Profiles
from pgmm.inference.maximum.solution import solve
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.likelihood import Restricted
from pgmm.inference.restricted.restrict import restrict
from pgmm.inference.simulate import Simulator
from pgmm.results.facts import Estimates
from pgmm.results.progress import track
from pgmm.results.ratio import Calibration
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


def profile_ends(
    estimation: Estimation, estimates: Estimates, names: Sequence[str], prob: float, show: bool
) -> np.ndarray:
    """(element, end): the values that a likelihood-ratio test would not reject.

    The restricted likelihood says nothing of the coefficients, so theirs is always the unrestricted
    ratio, with the cut-off that `likelihood_ratio` would use.
    """
    solution, unrestricted = estimation.solution, estimation.unrestricted
    if not solution.method.has_likelihood:
        raise ValueError(
            f"{solution.method!r} has no likelihood to profile. Use method='wald' or "
            "method='bootstrap', or fit with AGHQ()."
        )
    coefficients = Coefficients.of(solution.space.structure, solution.maximum.held)

    @cache
    def profiles(is_restricted: bool) -> Profiles:
        if is_restricted:
            return Profiles(solution, partial(Restricted, coefficients=coefficients))
        return Profiles(unrestricted)

    ends = np.empty((len(names), 2))
    moves = np.nan_to_num(solution.estimands.jacobian(solution.theta)[:, coefficients.which])
    for i, name in enumerate(track(names, "Profiling", show)):
        position, calibration = estimates.table.at[name, "position"], None
        is_coefficient = moves[position].any()
        if is_coefficient and estimates.asymptotic is not None:
            row = 1.0 * (estimates.table.index == name)[None]
            asymptotic = row @ np.nan_to_num(estimates.asymptotic) @ row.T
            calibration = Calibration.of(estimates.wald.of(row), asymptotic)
        z = (calibration or Calibration()).critical_root(prob)
        chosen = profiles(estimation.reml and not is_coefficient)
        ends[i] = chosen.interval(name, position, estimates.support(name), z)
    return ends


def bootstrap(
    estimation: Estimation,
    positions: np.ndarray,
    replicates: int,
    rng: np.random.Generator,
    show: bool,
) -> np.ndarray:
    """The estimates (replicate, element) from data simulated at the fit. NaN if a refit failed."""
    solution = estimation.solution
    structure, simulator = solution.structure, Simulator(solution.structure)
    raw, draws = structure.inputs.basis @ solution.theta, np.empty((replicates, len(positions)))
    for i in track(range(replicates), "Bootstrap", show):
        other = bind(structure.graphs, simulator(solution.theta, rng).data)
        # A start at the end of a range could not leave it.
        start = None if solution.limits else np.linalg.solve(other.inputs.basis, raw)
        refit = solve(other, solution.method, start)
        verdict = (restrict(refit, True).solution if estimation.reml else refit).verdict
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
