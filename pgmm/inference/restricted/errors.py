"""The error of the estimates, and what it does to any function of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmm.inference.maximum.newton import spectrum
from pgmm.inference.maximum.solution import Solution
from pgmm.results.wald import Wald, satterthwaite

# Of a difference quotient, in standard errors. It is short because an uncentred slope bends the
# likelihood sharply in a model's own parameters.
STEP = 1e-5
_NORMAL = 2000  # degrees of freedom from which t's quantiles are the normal's, to about 0.1%
_MANY = 10_000  # elements, from which their degrees of freedom are then not worth finding
_EMPTY = 1e-12  # an eigenvalue of a correlation matrix that stands for a held direction

type Moments = tuple[np.ndarray, Any]


class Spread(NamedTuple):
    """The variance of an error, and the degrees of freedom with which that is estimated."""

    variance: np.ndarray
    df: np.ndarray


@dataclass(frozen=True)
class Errors:
    """The covariance of the estimates of ``theta``, as axes whose outer products add up to it.

    Attributes
    ----------
    theta
        Where functions of the parameters are linearised. It has the fit's coefficients, and the
        other parameters at which the errors were measured.
    jacobian : (element, parameter)
        Of `Estimands` there. It is NaN for an element that has no standard error.
    coefficient_axes : (axis, parameter)
        The error that the coefficients would have if the other parameters were known.
    other_axes : (axis, parameter)
        The error of the other parameters, with what it adds to that of the coefficients.
    slopes : (other axis, coefficient axis, coefficient axis)
        How the first part of the covariance changes along each of the other axes, in units in
        which that part is the identity. Every degree of freedom follows from this.
    """

    theta: np.ndarray
    jacobian: np.ndarray
    coefficient_axes: np.ndarray
    other_axes: np.ndarray
    slopes: np.ndarray

    @classmethod
    def asymptotic(cls, solution: Solution) -> Errors:
        """The inverse of the observed information, taken as known."""
        axes = axes_of(solution.covariance)
        slopes = np.zeros((0, len(axes), len(axes)))
        return cls(solution.theta, solution.verdict.jacobian, axes, axes[:0], slopes)

    @cached_property
    def axes(self) -> np.ndarray:
        return np.vstack([self.coefficient_axes, self.other_axes])

    @cached_property
    def se(self) -> np.ndarray:
        """Along `Estimands`. NaN where there is none."""
        is_missing = np.isnan(self.jacobian).any(axis=1)
        return np.where(is_missing, np.nan, np.linalg.norm(self.jacobian @ self.axes.T, axis=1))

    @cached_property
    def df(self) -> np.ndarray:
        """Along `Estimands`, by Satterthwaite's formula."""
        return self._df(self.coefficient_axes @ self.jacobian.T)

    @cached_property
    def least_df(self) -> float:
        """A close lower bound on the degrees of freedom of any contrast of the coefficients."""
        largest = np.linalg.eigvalsh((self.slopes @ self.slopes).sum(axis=0)).max(initial=0)
        return 2 / largest if largest > 0 else np.inf

    def wald(self, jacobian: np.ndarray) -> Wald:
        """For the functions of ``theta`` that have this Jacobian."""
        is_missing = np.isnan(jacobian).any(axis=1)
        loadings = np.nan_to_num(jacobian) @ self.axes.T
        own = loadings[:, : len(self.coefficient_axes)]
        covariance = np.where(is_missing[:, None] | is_missing, np.nan, loadings @ loadings.T)
        return Wald(covariance, own @ self.slopes @ own.T, own @ own.T)

    @np.errstate(invalid="ignore")
    def spread(self, moments: Callable[[np.ndarray], Moments]) -> Spread:
        """The error in predicting an array that has these means and variances, given ``theta``.

        Its variance is ``Var(x | theta) + J Cov(theta) J'``, where ``J`` is the slope of the mean.
        """
        mean, variance = moments(self.theta)
        total, shape = variance + np.zeros(mean.shape), (-1, mean.size)
        is_normal = np.isinf(self.least_df) or (self.least_df > _NORMAL and mean.size > _MANY)
        loadings, rises = [], []
        for i, axis in enumerate(self.axes):
            moved_mean, moved_variance = moments(self.theta + STEP * axis)
            loading = (moved_mean - mean) / STEP
            total += loading**2
            if is_normal:
                continue
            if i < len(self.coefficient_axes):
                loadings.append(loading.ravel())
            else:
                rises.append(np.broadcast_to(moved_variance - variance, mean.shape).ravel() / STEP)
        if is_normal:
            return Spread(total, np.array(self.least_df))
        given = np.broadcast_to(variance, mean.shape).ravel()
        df = self._df(np.reshape(loadings, shape), given, np.reshape(rises, shape))
        # Satterthwaite's formula falls to zero for a variance that is small beside its error, and
        # would make the interval endless. No prediction rests on fewer clusters than a coefficient.
        return Spread(total, np.maximum(df, self.least_df).reshape(mean.shape))

    def _df(self, loadings: np.ndarray, variance: Any = 0.0, rises: Any = 0.0) -> np.ndarray:
        """From ``loadings`` (coefficient axis, element), and a further ``variance`` and its slopes.

        What the other parameters' error adds to a variance is no better known than the rest of it,
        and so earns no degrees of freedom.
        """
        through_coefficients = ((self.slopes @ loadings) * loadings).sum(axis=1)
        return satterthwaite(variance + (loadings**2).sum(axis=0), through_coefficients + rises)


def axes_of(covariance: np.ndarray) -> np.ndarray:
    """Rows whose outer products add up to a covariance matrix, one for each unit of its rank."""
    is_free = covariance.diagonal() > 0
    if not (is_free.any() and np.isfinite(covariance).all()):
        return np.zeros((0, len(covariance)))
    own = covariance[np.ix_(is_free, is_free)]
    values, vectors = spectrum(own)
    kept = values > _EMPTY
    axes = np.zeros((kept.sum(), len(covariance)))
    axes[:, is_free] = (vectors[:, kept] * np.sqrt(values[kept])).T * own.diagonal()
    return axes
