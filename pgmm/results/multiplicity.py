"""P-values and intervals that allow for a family of comparisons."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, get_args

import numpy as np

from pgmm.results import tukey
from pgmm.results.dunnett import Dunnett
from pgmm.results.progress import track
from pgmm.results.wald import t_quantile, t_tails

Adjust = Literal["tukey", "dunnett", "sidak", "bonferroni", "holm", "none"]
ADJUSTMENTS: tuple[Adjust, ...] = get_args(Adjust)

type OfLargest = Callable[[float, float], float]  # of a statistic or a probability, and its df


def adjusted(
    t: np.ndarray,
    df: np.ndarray,
    means: int,
    adjust: Adjust,
    prob: float,
    covariance: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The p-values of one family of differences of ``means``, and their intervals' half widths.

    The half widths are in standard errors. Holm's method has no intervals, and gets Bonferroni's.
    Dunnett's needs the ``covariance`` of some of the differences, given their places.
    """
    p, count = t_tails(t, df), max(int(np.isfinite(t).sum()), 1)
    if adjust == "none" or (means == 2 if adjust == "tukey" else count == 1):
        return p, t_quantile(prob, df)
    if adjust == "tukey":
        return _largest(
            t, df, prob, *(partial(x, means=means) for x in (tukey.tail, tukey.quantile))
        )
    if adjust == "dunnett":
        assert covariance is not None
        dunnett = Dunnett.of(covariance(np.flatnonzero(np.isfinite(t))))
        return _largest(t, df, prob, dunnett.tail, dunnett.quantile)
    if adjust == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-p)), t_quantile(prob ** (1 / count), df)
    half = t_quantile(1 - (1 - prob) / count, df)
    if adjust == "bonferroni":
        return np.minimum(count * p, 1), half
    order = np.argsort(p)[:count]
    p[order] = np.maximum.accumulate((count - np.arange(count)) * p[order])
    return np.minimum(p, 1), half


def _largest(
    t: np.ndarray, df: np.ndarray, prob: float, tail: OfLargest, quantile: OfLargest
) -> tuple[np.ndarray, np.ndarray]:
    """From the distribution of the family's largest statistic."""
    p, half = np.full((2, len(t)), np.nan)
    known = cache(partial(quantile, prob))
    for i in track(np.flatnonzero(df > 0), "Adjusting for the comparisons"):
        p[i], half[i] = tail(t[i], df[i]), known(df[i])
    return p, half
