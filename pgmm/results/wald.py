"""t and F tests of linear contrasts, whose degrees of freedom allow for estimated variances.

`Wald` takes the covariance for known. Each of its subclasses is one rule for the df.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from pgmm.arguments import check_probability

NO_DF = 0.01  # with fewer, the data say nothing of a variance, and there is no standard error
_ENDLESS = 1e10  # degrees of freedom that are finite only by rounding
_ROUNDING = 1e-9  # a share of a variance, or an eigenvalue of a correlation matrix, that is zero
_TOUCHED = 1e-3  # the cosine from which a contrast has a part in a stratum

type Map = Callable[[np.ndarray], np.ndarray]


class FTest(NamedTuple):
    """A statistic ``F`` on ``df`` and ``den_df`` degrees of freedom."""

    df: int
    den_df: float
    F: float
    p: float


class Spread(NamedTuple):
    """The variance of an error, and the degrees of freedom with which that is estimated."""

    variance: np.ndarray
    df: np.ndarray


@dataclass(frozen=True, eq=False)
class Wald:
    """The ``covariance`` of some estimates, with z and chi-squared tests.

    It is NaN in the row and the column of an estimate that has no standard error.
    """

    covariance: np.ndarray

    # The fields whose last two axes are the estimates', and those of which only the last is.
    _matrices: ClassVar[tuple[str, ...]] = ("covariance",)
    _vectors: ClassVar[tuple[str, ...]] = ()

    def of(self, contrasts: np.ndarray) -> Self:
        """The same for ``contrasts @ estimates``."""
        rows, is_lost = self._known(contrasts)
        found = self._mapped(lambda x: rows @ _without_nan(x) @ rows.T, lambda x: x @ rows.T)
        found.covariance[is_lost] = found.covariance[:, is_lost] = np.nan
        return found

    def part(self, which: np.ndarray) -> Self:
        """The same for the estimates at these places."""
        return self._mapped(lambda x: x[..., which[:, None], which], lambda x: x[..., which])

    def member(self, which: Any) -> Self:
        """Some of many responses, if every array has a first axis for them."""
        return replace(self, **{name: x[which] for name, x in vars(self).items()})

    def each(self, contrasts: np.ndarray | None = None) -> Spread:
        """Of each contrast by itself, without their covariances. By default, of the estimates."""
        if contrasts is None:
            rows, variance = None, forms(self.covariance, None)
        else:
            rows, is_lost = self._known(contrasts)
            variance = np.where(is_lost, np.nan, forms(_without_nan(self.covariance), rows))
        df = self._df(rows, variance)
        is_lost = np.isnan(variance) | ~(df >= NO_DF)
        return Spread(np.where(is_lost, np.nan, variance.clip(0)), np.where(is_lost, np.nan, df))

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(self.each().variance)

    @property
    def df(self) -> np.ndarray:
        return self.each().df

    @property
    def least_df(self) -> float:
        """About the fewest of any contrast, if the estimates are uncorrelated and of unit size."""
        return float(np.nan_to_num(self.df, posinf=np.inf).min(initial=np.inf))

    def components(self) -> np.ndarray:
        """Rows that turn the estimates into their principal components, each of unit variance."""
        sds = np.sqrt(self.covariance.diagonal())
        values, vectors = np.linalg.eigh(self.covariance / np.outer(sds, sds))
        kept = values > _ROUNDING
        # Whitening first keeps the rank right when the estimates are in very different units.
        whitening = (vectors[:, kept] / np.sqrt(values[kept])).T / sds
        return np.linalg.svd(whitening @ self.covariance, full_matrices=False)[0].T @ whitening

    def test(self, estimates: np.ndarray) -> FTest:
        """The test that all of these estimates are of zero. Redundant ones count for nothing."""
        if not (len(estimates) and np.isfinite(estimates).all() and (self.se > 0).all()):
            return FTest(len(estimates), np.nan, np.nan, np.nan)
        rotation = self.components()
        (den_df, scale), count = self.of(rotation).reference(), len(rotation)
        statistic = float(scale * ((rotation @ estimates) ** 2).mean())
        return FTest(count, den_df, statistic, f_tail(statistic, count, den_df))

    def reference(self) -> tuple[float, float]:
        """For estimates whose covariance is the identity: the denominator df, and a scale for F."""
        return self.least_df, 1.0

    def _known(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The contrasts without NaN, and which of them rest on an estimate that has no error."""
        is_missing = np.isnan(forms(self.covariance, None))[..., None, :]
        is_lost = (np.isnan(contrasts) | (is_missing & (contrasts != 0))).any(axis=-1)
        return _without_nan(contrasts), is_lost

    def _mapped(self, of_matrix: Map, of_vectors: Map) -> Self:
        changes: dict[str, Any] = {x: of_matrix(getattr(self, x)) for x in self._matrices}
        return replace(self, **changes, **{x: of_vectors(getattr(self, x)) for x in self._vectors})

    def _df(self, contrasts: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        return np.full(variance.shape, np.inf)


@dataclass(frozen=True, eq=False)
class Satterthwaite(Wald):
    """A variance ``v`` has ``2 v**2 / Var(v)`` degrees of freedom.

    Attributes
    ----------
    conditional
        The covariance that the estimates would have if the variance parameters were known. The
        degrees of freedom are those of this part.
    slopes : (axis, estimate, estimate)
        The change in ``conditional`` as the variance parameters move by one standard error along
        each of their uncorrelated axes.
    """

    conditional: np.ndarray
    slopes: np.ndarray

    _matrices = ("covariance", "conditional", "slopes")

    @property
    def least_df(self) -> float:
        largest = np.linalg.eigvalsh((self.slopes @ self.slopes).sum(axis=0)).max(initial=0)
        return 2 / largest if largest > 0 else np.inf

    def reference(self) -> tuple[float, float]:
        """The F distribution with the mean of the squared t statistics (Fai and Cornelius)."""
        if not (dfs := self.df).min() > 2:  # that mean is infinite
            return float(np.minimum(dfs.max(), 2)), 1.0
        with np.errstate(divide="ignore"):
            return float(2 + 1 / np.mean(1 / (dfs - 2))), 1.0

    def _df(self, contrasts: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        given = forms(self.conditional, contrasts)
        spread = sum(forms(x, contrasts) ** 2 for x in np.moveaxis(self.slopes, -3, 0))
        # A variance parameter has no conditional error but rounding.
        is_own = given > _ROUNDING**2 * variance
        return np.where(is_own, satterthwaite(given, spread), np.inf)


@dataclass(frozen=True, eq=False)
class KenwardRoger(Satterthwaite):
    """The ``covariance`` is inflated, and F is scaled to match two moments (Biometrics, 1997)."""

    def reference(self) -> tuple[float, float]:
        """The names are those of the paper."""
        relative = np.linalg.pinv(self.conditional, _ROUNDING**2, hermitian=True) @ self.slopes
        q, is_own = len(self.covariance), self.conditional.trace() > _ROUNDING**2
        a1, a2 = (np.einsum("aii->a", relative) ** 2).sum(), (relative * relative.mT).sum()
        if not is_own or a2 < 2 * q / _ENDLESS:
            return np.inf, 1.0
        # If the covariance is in doubt only by a factor, as in a balanced design, F is exact.
        balanced = float(2 * q / a2) if a2 < 2 / NO_DF else np.nan, 1.0
        if np.isclose(a1, q * a2, rtol=1e-6, atol=0):
            return balanced
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        mean = 1 / (1 - a2 / q)
        variance = 2 / q * (1 + c1 * b) / ((1 - c2 * b) ** 2 * (1 - c3 * b))
        den_df = 4 + (q + 2) / (q * variance / (2 * mean**2) - 1)
        scale = den_df / (mean * (den_df - 2))
        # With about four df or fewer, F has no variance to match, and the formulas lose their sign.
        return (float(den_df), float(scale)) if min(den_df, scale) > 0 else balanced


@dataclass(frozen=True, eq=False)
class Strata(Wald):
    """A contrast has the fewest degrees of freedom of the strata in which it has a part.

    Attributes
    ----------
    directions : (direction, estimate)
        Changes in the estimates, each about a standard error long, that span each stratum.
    counts : (direction,)
        The degrees of freedom of each one's stratum.
    """

    directions: np.ndarray
    counts: np.ndarray

    _vectors = ("directions",)

    def _df(self, contrasts: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        parts = self.directions if contrasts is None else self.directions @ contrasts.T
        is_touched = parts**2 > _TOUCHED**2 * variance
        return np.where(is_touched, self.counts[:, None], np.inf).min(axis=0, initial=np.inf)


def _without_nan(x: np.ndarray) -> np.ndarray:
    return x if np.isfinite(x).all() else np.nan_to_num(x)


def forms(matrix: np.ndarray, contrasts: np.ndarray | None) -> np.ndarray:
    """``c' matrix c`` for each row ``c`` of the contrasts, or else the diagonal."""
    if contrasts is None:
        return np.einsum("...ii->...i", matrix)
    return np.vecdot(contrasts @ matrix, contrasts)


def satterthwaite(variance: np.ndarray, spread: Any) -> np.ndarray:
    """``2 v**2 / Var(v)``, for a variance ``v`` whose estimate has the variance ``spread``."""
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
