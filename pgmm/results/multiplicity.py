"""P-values and intervals that allow for a family of comparisons."""

from __future__ import annotations

from functools import cache, partial
from typing import Literal, get_args

import numpy as np

from pgmm.results import tukey
from pgmm.results.progress import track
from pgmm.results.wald import t_quantile, t_tails

Adjust = Literal["tukey", "sidak", "bonferroni", "holm", "none"]
ADJUSTMENTS: tuple[Adjust, ...] = get_args(Adjust)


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
        return _tukey(t, df, means, prob)
    if adjust == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-p)), t_quantile(prob ** (1 / count), df)
    half = t_quantile(1 - (1 - prob) / count, df)
    if adjust == "bonferroni":
        return np.minimum(count * p, 1), half
    order = np.argsort(p)[:count]
    p[order] = np.maximum.accumulate((count - np.arange(count)) * p[order])
    return np.minimum(p, 1), half


def _tukey(t: np.ndarray, df: np.ndarray, means: int, prob: float) -> tuple[np.ndarray, np.ndarray]:
    p, half = np.full((2, len(t)), np.nan)
    quantile = cache(partial(tukey.quantile, prob, means=means))
    for i in track(np.flatnonzero(df > 0), "Tukey's adjustment"):
        p[i], half[i] = tukey.tail(t[i], df[i], means), quantile(df[i])
    return p, half
