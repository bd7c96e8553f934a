"""Dunnett's distribution: that of the largest t statistic among comparisons with one control.

The comparisons share the control's error, so their correlations are products of loadings on one
factor. Given that factor and the estimated sd they are independent, which leaves two integrals.
Other correlations are taken as the nearest of that form (Hsu, 1992).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy  # whose submodules load on first use

from pgmm.results.tukey import averaged_over_sd
from pgmm.results.wald import t_quantile

_MOST_LOADING = 0.995  # the trapezoid sum resolves a comparison's own error down to a tenth
_WIDEST = 35.0  # a standard normal whose tail is about to underflow


@dataclass(frozen=True)
class Dunnett:
    """``log_scaled_tail`` is log P(max |z| > w) + w² / 2, as a function of w."""

    count: int
    log_scaled_tail: scipy.interpolate.BSpline

    @classmethod
    def of(cls, covariance: np.ndarray) -> Dunnett:
        """For comparisons with this covariance."""
        sds = np.sqrt(covariance.diagonal())
        loadings = _loadings(covariance / sds / sds[:, None])
        widths, factor = np.linspace(0, _WIDEST**0.5, 80)[:, None] ** 2, np.linspace(0, 42, 600)
        log_within = np.zeros((len(widths), len(factor)))
        # Equal groups have equal loadings, however many there are.
        for loading, count in zip(*np.unique(loadings.round(4), return_counts=True), strict=True):
            centre, sd = loading * factor, np.sqrt(1 - loading**2)
            beyond = sum(scipy.special.ndtr((x - widths) / sd) for x in (centre, -centre))
            with np.errstate(divide="ignore"):
                log_within += count * np.log1p(-np.minimum(beyond, 1))
        density = np.sqrt(2 / np.pi) * np.exp(-(factor**2) / 2)
        logs = np.log(np.trapezoid(-np.expm1(log_within) * density, factor)) + widths[:, 0] ** 2 / 2
        return cls(len(sds), scipy.interpolate.make_interp_spline(widths[:, 0], logs, k=5))

    def tail(self, t: float, df: float) -> float:
        """The probability that some comparison's statistic is further from zero than ``t``."""
        return averaged_over_sd(lambda w: self.log_scaled_tail(np.minimum(w, _WIDEST)), t, df)

    def quantile(self, prob: float, df: float) -> float:
        """It lies between the quantile for one comparison and Bonferroni's for all."""
        low, high = (t_quantile(1 - (1 - prob) / n, df) for n in (1, self.count))
        return scipy.optimize.brentq(
            lambda t: self.tail(t, df) - (1 - prob), 0.99 * low, 1.01 * high
        )


def _loadings(correlations: np.ndarray) -> np.ndarray:
    """Those whose products fit the correlations by least squares."""
    links = np.abs(correlations - np.eye(len(correlations)))
    loadings = np.sqrt(links.sum(axis=1) / (len(links) - 1))
    for _ in range(200):
        best = links @ loadings / (loadings @ loadings - loadings**2).clip(1e-300)
        loadings, before = np.minimum((loadings + best) / 2, _MOST_LOADING), loadings
        if np.abs(loadings - before).max() < 1e-7:
            break
    return loadings
