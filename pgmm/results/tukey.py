"""Tukey's distribution, as that of the largest t statistic among all pairs of some means.

SciPy's ``studentized_range`` takes a tenth of a second for each quantile, and has no digits left
in the far tail. Here the range of normals is tabulated once, and both integrals are trapezoid sums.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import scipy  # whose submodules load on first use

from pgmm.results.wald import t_quantile

_WIDEST = 50.0  # a range of standard normals, whose tail is about to underflow
_HUGE = 1e12  # stands in for infinity
_STEPS = np.linspace(-5.5, 3, 426)


def tail(t: float, df: float, means: int) -> float:
    """The probability that some pair's statistic is further from zero than ``t``."""
    of_range = _log_scaled_tail(means)
    return averaged_over_sd(lambda w: of_range(np.minimum(np.sqrt(2) * w, _WIDEST)), t, df)


def averaged_over_sd(
    log_scaled_tail: Callable[[np.ndarray], np.ndarray], t: float, df: float
) -> float:
    """A tail of normal statistics at ``t s``, averaged over the estimated sd ``s``.

    The tail at ``w`` is given as its log plus w² / 2. That factor goes into the density of ``s``,
    which it shrinks, so that the nodes follow it.
    """
    t, df = min(abs(t), _HUGE), min(df, _HUGE)
    log_sd = np.sinh(_STEPS) / np.sqrt(df)
    weights = np.cosh(_STEPS) * np.exp(df * (log_sd - np.expm1(2 * log_sd) / 2))
    shrink = np.log1p(t**2 / df) / 2
    average = np.average(np.exp(log_scaled_tail(t * np.exp(log_sd - shrink))), weights=weights)
    return float(min(np.exp(-df * shrink) * average, 1))


def quantile(prob: float, df: float, means: int) -> float:
    """It lies between the quantile for one pair and Bonferroni's for all."""
    pairs = means * (means - 1) / 2
    low, high = (t_quantile(1 - (1 - prob) / n, df) for n in (1, pairs))
    return scipy.optimize.brentq(lambda t: tail(t, df, means) - (1 - prob), low, 1.01 * high)


@lru_cache
def _log_scaled_tail(means: int) -> Callable[[np.ndarray], np.ndarray]:
    """log P(range > w) + w² / 4, as a function of w, for this many standard normals."""
    ranges = np.linspace(0, np.sqrt(_WIDEST), 400) ** 2
    largest = ranges[:, None] / 2 + np.linspace(-9, 9, 145)
    below = scipy.special.ndtr(largest)
    far_below = scipy.special.ndtr(largest - ranges[:, None]) / below
    density = means * np.exp(-(largest**2) / 2) / np.sqrt(2 * np.pi) * below ** (means - 1)
    with np.errstate(divide="ignore"):
        any_far_below = -np.expm1((means - 1) * np.log1p(-far_below))
    tails = np.trapezoid(density * any_far_below, largest)
    return scipy.interpolate.make_interp_spline(ranges, np.log(tails) + ranges**2 / 4, k=5)
