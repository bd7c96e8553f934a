"""P-values and intervals that allow for a family of comparisons."""

from __future__ import annotations

from typing import Literal, get_args

import numpy as np
import scipy  # whose submodules load on first use

from pgmm.results.progress import track
from pgmm.results.wald import t_quantile, t_tails

Adjust = Literal["tukey", "sidak", "bonferroni", "holm", "none"]
ADJUSTMENTS: tuple[Adjust, ...] = get_args(Adjust)
_EXACT = 6  # distinct degrees of freedom for which Tukey's quantile, which is slow, is computed
_NEGLIGIBLE = 1e-9  # a p-value below the accuracy of SciPy's integral for Tukey's distribution


def adjusted(
    t: np.ndarray, df: np.ndarray, means: int, adjust: Adjust, prob: float
) -> tuple[np.ndarray, np.ndarray]:
    """The p-values of one family of differences of ``means``, and their intervals' half widths.

    The half widths are in standard errors. Holm's method has no intervals, and gets Bonferroni's.
    """
    p, count = t_tails(t, df), max(int(np.isfinite(t).sum()), 1)
    if adjust == "none" or (means == 2 if adjust == "tukey" else count == 1):
        return p, t_quantile(prob, df)
    if adjust == "tukey":
        return _tukey_tails(t, df, means), _tukey_quantile(prob, df, means)
    if adjust == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-p)), t_quantile(prob ** (1 / count), df)
    half = t_quantile(1 - (1 - prob) / count, df)
    if adjust == "bonferroni":
        return np.minimum(count * p, 1), half
    order = np.argsort(p)[:count]
    p[order] = np.maximum.accumulate((count - np.arange(count)) * p[order])
    return np.minimum(p, 1), half


def _tukey_tails(t: np.ndarray, df: np.ndarray, means: int) -> np.ndarray:
    """Where SciPy's integral has no digits left, Bonferroni's upper bound is given."""
    p = np.minimum(t_tails(t, df) * means * (means - 1) / 2, 1)
    for i in track(np.flatnonzero(p > _NEGLIGIBLE), "Tukey's p-values"):
        p[i] = min(p[i], scipy.stats.studentized_range.sf(np.sqrt(2) * abs(t[i]), means, df[i]))
    return p


def _tukey_quantile(prob: float, df: np.ndarray, means: int) -> np.ndarray:
    """For many different ``df``, it is a smooth multiple of t's quantile, and is interpolated."""
    known = np.isfinite(1 / df)
    inverse, place = np.unique((1 / df[known]).round(7), return_inverse=True)
    nodes = inverse
    if len(inverse) > _EXACT:
        nodes = np.linspace(inverse[0], inverse[-1], _EXACT)
    with np.errstate(divide="ignore"):
        exact = scipy.stats.studentized_range.ppf(prob, means, 1 / nodes) / np.sqrt(2)
        ratios = exact / t_quantile(prob, 1 / nodes)
    if len(inverse) > _EXACT:
        ratios = scipy.interpolate.CubicSpline(nodes, ratios)(inverse)
    half = np.full(len(df), np.nan)
    half[known] = ratios[place] * t_quantile(prob, df[known])
    return half
