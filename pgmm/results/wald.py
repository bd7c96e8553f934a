"""t and F tests of linear contrasts, whose degrees of freedom allow for estimated variances."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from pgmm.arguments import check_probability

_ENDLESS = 1e10  # degrees of freedom that are finite only by rounding
_DEPENDENT = 1e-9  # an eigenvalue of the contrasts' correlations that shows one to be redundant


class FTest(NamedTuple):
    """A statistic ``F`` on ``df`` and ``den_df`` degrees of freedom."""

    df: int
    den_df: float
    F: float
    p: float


@dataclass(frozen=True)
class Wald:
    """The covariance of some estimates, and how far it is itself in doubt.

    Attributes
    ----------
    covariance : (estimate, estimate)
        NaN in the row and the column of an estimate that has no standard error.
    slopes : (axis, estimate, estimate)
        The change in ``covariance`` as the variance parameters move by one standard error along
        each of their uncorrelated axes. Without any axis, the tests are z and chi-squared tests.
    conditional
        The part of ``covariance`` that would be left if those parameters were known, if it is not
        all. The slopes are of this part, and the degrees of freedom are its own.
    adjusted
        Kenward and Roger's inflated covariance. With it, the tests are theirs.
    """

    covariance: np.ndarray
    slopes: np.ndarray
    conditional: np.ndarray | None = None
    adjusted: np.ndarray | None = None

    @classmethod
    def known(cls, covariance: np.ndarray) -> Wald:
        """With the covariance taken as known."""
        return cls(covariance, np.zeros((0, *covariance.shape)))

    def of(self, contrasts: np.ndarray) -> Wald:
        """The same for ``contrasts @ estimates``."""
        is_missing = np.isnan(self.covariance.diagonal())
        is_lost = (contrasts[:, is_missing] != 0).any(axis=1)
        rows = np.where(is_lost[:, None], np.nan, contrasts)

        def mapped(matrix: np.ndarray) -> np.ndarray:
            return rows @ np.nan_to_num(matrix) @ rows.T

        others = (None if x is None else mapped(x) for x in (self.conditional, self.adjusted))
        return Wald(mapped(self.covariance), mapped(self.slopes), *others)

    @property
    def se(self) -> np.ndarray:
        covariance = self.covariance if self.adjusted is None else self.adjusted
        return np.sqrt(np.maximum(covariance.diagonal(), 0))

    @property
    def df(self) -> np.ndarray:
        """Of each estimate alone. Kenward and Roger's formula is then Satterthwaite's."""
        covariance = self.covariance if self.conditional is None else self.conditional
        return satterthwaite(covariance.diagonal(), self.slopes.diagonal(axis1=1, axis2=2))

    def components(self) -> np.ndarray:
        """Rows that turn the estimates into their principal components, each of unit variance."""
        sds = np.sqrt(self.covariance.diagonal())
        values, vectors = np.linalg.eigh(self.covariance / np.outer(sds, sds))
        kept = values > _DEPENDENT
        # Whitening first keeps the rank right when the estimates are in very different units.
        whitening = (vectors[:, kept] / np.sqrt(values[kept])).T / sds
        return np.linalg.svd(whitening @ self.covariance, full_matrices=False)[0].T @ whitening

    def test(self, estimates: np.ndarray) -> FTest:
        """The test that all of these estimates are of zero. Redundant ones count for nothing."""
        if not (len(estimates) and np.isfinite(estimates).all() and (self.se > 0).all()):
            return FTest(len(estimates), np.nan, np.nan, np.nan)
        rotation = self.components()
        rotated, estimates, count = self.of(rotation), rotation @ estimates, len(rotation)
        if rotated.adjusted is None:
            den_df, statistic = _pooled(rotated.df), estimates @ estimates / count
        else:
            den_df, scale = _kenward_roger(rotated.slopes)
            statistic = scale * estimates @ np.linalg.solve(rotated.adjusted, estimates) / count
        return FTest(count, den_df, float(statistic), f_tail(statistic, count, den_df))


@dataclass(frozen=True)
class Sandwich:
    """A cluster-robust covariance, and the degrees of freedom of each estimate."""

    covariance: np.ndarray
    df: np.ndarray

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(self.covariance.diagonal())


def satterthwaite(variance: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """``2 v**2 / Var(v)``, from the ``slopes`` (axis, ...) of the variance ``v``."""
    spread = (slopes**2).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        df = np.where(np.isnan(variance) | (spread > 0), 2 * variance**2 / spread, np.inf)
    return np.where(df > _ENDLESS, np.inf, df)


def t_quantile(prob: float, df: Any) -> Any:
    """The half width of a central interval, in standard errors. ``df`` may be infinite."""
    check_probability(prob)
    return -stdtrit(df, (1 - prob) / 2)


def t_tails(statistic: Any, df: Any) -> Any:
    """The two-sided p-value."""
    return 2 * stdtr(df, -np.abs(statistic))


def f_tail(statistic: float, df: int, den_df: float) -> float:
    if np.isinf(den_df):
        return float(chdtrc(df, df * statistic))
    return float(fdtrc(df, den_df, statistic))


def _pooled(dfs: np.ndarray) -> float:
    """The F distribution with the mean of these squared t statistics (Fai and Cornelius, 1996)."""
    if dfs.min() <= 2:  # that mean is infinite
        return float(min(dfs.max(), 2))
    with np.errstate(divide="ignore"):
        return float(2 + 1 / np.mean(1 / (dfs - 2)))


def _kenward_roger(slopes: np.ndarray) -> tuple[float, float]:
    """The denominator df and the scale of F, from the slopes of an identity covariance.

    The names are those of Kenward and Roger (Biometrics, 1997).
    """
    q = slopes.shape[-1]
    a1, a2 = (np.trace(slopes, axis1=1, axis2=2) ** 2).sum(), (slopes**2).sum()
    # The covariance is in doubt only by a factor, as in a balanced design, and F is exact. The
    # general formulas agree, but are 0 / 0 at two and at four degrees of freedom.
    if np.isclose(a1, q * a2, rtol=1e-6, atol=0):
        return float(2 * q / a2), 1.0
    b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
    c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
    mean = 1 / (1 - a2 / q)
    variance = 2 / q * (1 + c1 * b) / ((1 - c2 * b) ** 2 * (1 - c3 * b))
    den_df = 4 + (q + 2) / (q * variance / (2 * mean**2) - 1)
    return float(den_df), float(den_df / (mean * (den_df - 2)))
