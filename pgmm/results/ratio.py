"""The distribution of a likelihood ratio of fixed effects, with few clusters.

In a balanced Gaussian design the statistic is ``n log(1 + q F / df)``, for the exact F statistic of
``q`` contrasts, and ``n / df`` is the factor by which the restricted likelihood enlarges their
variance. Any other model is referred to the same F, with its own factor and Satterthwaite's df.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.results.wald import Wald, f_tail, t_quantile


@dataclass(frozen=True)
class Calibration:
    """``inflation`` is that factor. The defaults give the chi-squared distribution."""

    den_df: float = np.inf
    inflation: float = 1.0

    @classmethod
    def of(cls, restricted: Wald, asymptotic: np.ndarray) -> Calibration | None:
        """From the contrasts' two covariances. ``None`` if none of them has a standard error."""
        is_known = (restricted.se > 0) & (asymptotic.diagonal() > 0)
        if not is_known.any():
            return None
        known = restricted.of(np.eye(len(is_known))[is_known])
        rotation = known.components()
        shares = (rotation @ asymptotic[np.ix_(is_known, is_known)] * rotation).sum(axis=1)
        return cls(known.test(np.zeros(is_known.sum())).den_df, float(1 / shares.mean()))

    def pvalue(self, statistic: float, count: int) -> float:
        total = statistic / self.inflation
        if np.isfinite(self.den_df):
            with np.errstate(over="ignore"):
                total = self.den_df * np.expm1(total / self.den_df)
        return f_tail(total / count, count, self.den_df)

    def critical_root(self, prob: float) -> float:
        """The root of the statistic at which the test of one contrast rejects."""
        square = t_quantile(prob, self.den_df) ** 2
        if np.isfinite(self.den_df):
            square = self.den_df * np.log1p(square / self.den_df)
        return float(np.sqrt(self.inflation * square))
