"""Confidence intervals for the parameters."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from pgmm.inference.errors.options import Options
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.profile import Profiles
from pgmm.inference.many.engine import Refitter
from pgmm.inference.many.simulated import blocks, design_of
from pgmm.inference.maximum.verdict import SEVERITY
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.restricted.likelihood import Restricted
from pgmm.inference.simulate import Simulator
from pgmm.results.expressions import Expression
from pgmm.results.facts import Estimates
from pgmm.results.progress import track
from pgmm.results.ratio import Calibration
from pgmm.results.wald import Wald
from pgmm.structure.pymc.roles import quote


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
    estimation: Estimation,
    estimates: Estimates,
    errors: Wald | None,
    expressions: Sequence[Expression],
    prob: float,
    show: bool,
) -> np.ndarray:
    """(element, end): the values that a likelihood-ratio test would not reject.

    The restricted likelihood says nothing of the coefficients, so theirs is always the unrestricted
    ratio, with the cut-off that `likelihood_ratio` would take from these ``errors``.
    """
    solution = estimation.solution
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
        return Profiles(estimation.unrestricted)

    ends = np.empty((len(expressions), 2))
    moves = np.nan_to_num(solution.estimands.jacobian(solution.theta)[:, coefficients.which])
    for i, expression in enumerate(track(expressions, "Profiling", show)):
        positions, calibration = estimates.table["position"].to_numpy(int), None
        is_coefficient = moves[positions[expression.rows]].any()
        if is_coefficient and errors:
            row = expression.gradient(estimates)[None]
            own = estimation.unrestricted_covariance(positions[expression.rows])
            asymptotic = np.nan_to_num(row[:, expression.rows] @ own @ row[:, expression.rows].T)
            calibration = Calibration.of(errors.of(row), asymptotic)
        z = (calibration or Calibration()).critical_root(prob)
        chosen = profiles(estimation.reml and not is_coefficient)
        ends[i] = chosen.interval(expression, positions[expression.rows], z)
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
    simulator = Simulator(solution.structure)
    design = design_of(simulator, solution.structure)
    refitter = Refitter(design, solution.method, Options(estimation.reml, "asymptotic"))
    raw = solution.structure.inputs.basis @ solution.theta
    # A start at the end of a range could not leave it.
    start = None if solution.limits else np.linalg.solve(design.inputs.basis, raw)
    drawn = blocks(simulator, solution.theta, refitter, replicates, rng, show)
    found = np.concatenate([refitter.records(block, start, is_checked=False) for block in drawn])
    draws = found["estimate"][:, np.searchsorted(refitter.outcomes.positions, positions)]
    return np.where(found["status"][:, None] == SEVERITY.index("failed"), np.nan, draws)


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
