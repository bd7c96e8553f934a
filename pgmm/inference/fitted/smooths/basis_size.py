"""Whether each smooth's basis is large enough for its data."""

from __future__ import annotations

from itertools import product

import numpy as np
from scipy import linalg, special

from pgmm.inference.fitted.expectation import expectation
from pgmm.inference.fitted.smooths.coefficients import FittedSmooth, fitted_smooths, rows_of
from pgmm.inference.maximum.solution import Solution

FULL = 0.95  # the share of its largest edf at which the penalty no longer limits a smooth
LEVEL = 1e-3  # of the test for a pattern in the residuals
MOST_ROWS = 5000  # that the test reads
_MOST_WAVES = 150


def basis_messages(solution: Solution) -> list[str]:
    """A smooth that cannot follow its data is biased, and its band does not show that.

    One sign is a smooth that uses all its freedom. But a basis that is far too small sees nothing,
    and gives a straight line, so the residuals are searched as well.
    """
    smooths = [x for x in fitted_smooths(solution) if not x.term.group]
    if not (smooths and solution.is_sound):
        return []
    theta = solution.theta
    given, residuals, messages = solution.integral.conditional(theta), _residuals(solution), []
    for smooth in smooths:
        edf, is_of_mean = smooth.edf(smooth.variances(theta, given)), smooth.placed.part == "mean"
        if edf > FULL * smooth.size:
            sign = f"it uses {edf:.1f} of its {smooth.size} degrees of freedom"
        elif is_of_mean and residuals is not None and _pattern_p(smooth, residuals) < LEVEL:
            sign = "the residuals still vary with its variables"
        else:
            continue
        messages.append(
            f"k may be too small for {smooth.placed.label}: {sign}. Try twice the k, and see "
            "whether the edf rises."
        )
    return messages


def _residuals(solution: Solution) -> np.ndarray | None:
    """Observed less expected, given the effects. A censored or a nominal response has none."""
    observed, trials, limit = (rows_of(solution, x) for x in ("observed", "trials", "limit"))
    if limit is not None or solution.structure.model.formula.family == "categorical":
        return None
    mean = expectation(solution, None, "known").mean(solution.theta)
    if mean.ndim == 2:  # the probabilities of an ordinal response's levels
        return observed - mean @ np.arange(mean.shape[1])
    return observed - (mean if trials is None else trials * mean)


def _pattern_p(smooth: FittedSmooth, residuals: np.ndarray) -> float:
    """A score test of waves that are finer than the smooth's own functions.

    Its variance is from the residuals' squares, so it holds in every family.
    """
    term = smooth.term
    by = np.ones(len(residuals)) if term.multiplier is None else term.multiplier
    counts = np.ones(len(residuals)) if smooth.frequencies is None else smooth.frequencies
    rows = np.flatnonzero(by * counts)
    if len(rows) > MOST_ROWS:
        rows = np.random.default_rng(0).choice(rows, MOST_ROWS, replace=False)
    points, scale = term.points[rows], (by * np.sqrt(counts))[rows, None]
    own = linalg.orth(scale * np.column_stack([np.ones(len(rows)), *term.columns_at(points)]))
    waves = scale * _waves(points, min(3 * smooth.size, _MOST_WAVES), term.call.function == "ti")
    finer = waves - own @ (own.T @ waves)
    terms = finer * residuals[rows, None]
    variances, axes = np.linalg.eigh(terms.T @ terms)
    is_kept = variances > 1e-9 * ((waves * residuals[rows, None]) ** 2).sum()
    scores = np.sqrt(counts[rows]) @ terms @ axes[:, is_kept]
    statistic = (scores**2 / variances[is_kept]).sum()
    return float(special.chdtrc(is_kept.sum(), statistic)) if is_kept.any() else 1.0


def _waves(points: np.ndarray, count: int, is_interaction: bool) -> np.ndarray:
    """The ``count`` slowest products of cosines of the variables' ranks."""
    ranks = np.column_stack([np.searchsorted(np.sort(x), x) for x in points.T]) / len(points)
    steps = range(is_interaction, int(count ** (1 / points.shape[1])) + 2)
    speeds = sorted(product(steps, repeat=points.shape[1]), key=np.linalg.norm)[:count]
    return np.cos(np.pi * ranks[:, None, :] * np.array(speeds)).prod(axis=2)
