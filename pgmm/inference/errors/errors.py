"""The error of the estimates, and what it does to any function of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmm.inference.errors.reach import Reach
from pgmm.inference.maximum.newton import Optimum
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.maximum.step import spectrum
from pgmm.inference.restricted.coefficients import OWN_SHARE, Coefficients
from pgmm.results.wald import Spread, Wald, forms, satterthwaite
from pgmm.stacks import whiten
from pgmm.structure.terms.dense_products import chain
from pgmm.threads import CHUNK

# Of a difference quotient, in standard errors. It is short because an uncentred slope bends the
# likelihood sharply in a model's own parameters.
STEP = 1e-5

type Function = Callable[[np.ndarray], tuple[np.ndarray, Any]]


@dataclass(frozen=True)
class Errors:
    """The errors of the estimates of ``theta``, by one rule.

    Attributes
    ----------
    name
        The rule, in a few words.
    theta
        Where functions of the parameters are linearised.
    jacobian : (element, parameter)
        Of `Estimands` there. It is NaN for an element that has no standard error.
    axes : (axis, parameter)
        Uncorrelated changes in ``theta``, each about a standard error long.
    wald
        The errors along those axes.
    """

    name: str
    theta: np.ndarray
    jacobian: np.ndarray
    axes: np.ndarray
    wald: Wald

    def of(self, jacobian: np.ndarray) -> Wald:
        """The covariance and the tests of the functions of ``theta`` that have this Jacobian."""
        return self.wald.of(self._loadings(jacobian))

    def each(self, jacobian: np.ndarray) -> Spread:
        """The variance and the df of each of them by itself, for any number of functions."""
        return self.wald.each(self._loadings(jacobian))

    @cached_property
    def se(self) -> np.ndarray:
        """Along `Estimands`. NaN where there is none."""
        return np.where(self.is_missing, np.nan, np.sqrt(self.each(self.jacobian).variance))

    @property
    def is_missing(self) -> np.ndarray:
        return np.isnan(self.jacobian).any(axis=1)

    @np.errstate(invalid="ignore", divide="ignore")
    def spread(self, moments: Function, reach: Reach | None = None) -> Spread:
        """The error in predicting an array that has these means and variances, given ``theta``.

        Its variance is ``Var(x | theta) + J Cov(theta) J'``, where ``J`` is the slope of the mean.
        """
        mean, given = moments(self.theta)

        def slopes(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            moved_mean, moved_given = moments(self.theta + STEP * step)
            of_given = np.broadcast_to(moved_given - given, mean.shape)
            return np.ravel(moved_mean - mean) / STEP, of_given.ravel() / STEP

        found = self._by_colours(slopes, reach) if reach else self._by_axes(slopes, mean.size)
        variance, df, doubt = found.reshape(3, *mean.shape)
        # Both parts rest on the same variance parameters, so their errors add.
        doubt = np.sqrt(doubt) + variance * np.sqrt(2 / df)
        total = given + variance
        # Satterthwaite's formula falls to zero for a variance that is small beside its error, and
        # would make the interval endless. No prediction rests on fewer clusters than a coefficient.
        df = np.maximum(satterthwaite(total, doubt**2), np.minimum(df, self.wald.least_df))
        return Spread(total, df)

    def _by_axes(self, slopes: Function, size: int) -> np.ndarray:
        """The variance and the df of each element's mean, and the variance of its variance."""
        loadings, found = np.empty((len(self.axes), size)), np.zeros((3, size))
        for i, axis in enumerate(self.axes):
            loadings[i], of_given = slopes(axis)
            found[2] += of_given**2
        for first in range(0, size, CHUNK):
            found[:2, first : first + CHUNK] = self.wald.each(loadings[:, first : first + CHUNK].T)
        return found

    def _by_colours(self, slopes: Function, reach: Reach) -> np.ndarray:
        """The same, from a step in all the coordinates of a colour at once."""
        colours, shared = reach.colours, np.flatnonzero(reach.is_shared)
        sizes = np.linalg.norm(self.axes, axis=0)
        steps = sizes * (colours == np.arange(colours.max() + 1)[:, None])
        loadings = self.axes / np.where(sizes > 0, sizes, 1)
        # The shared coordinates may be nearly collinear, so they take uncorrelated steps.
        loadings[:, shared], steps[np.ix_(colours[shared], shared)] = np.linalg.qr(
            self.axes[:, shared]
        )
        wald, plain = self.wald.of(loadings.T), loadings.T @ loadings
        changes, found = np.array(list(map(slopes, steps))), np.zeros((3, reach.uses.shape[0]))
        for elements, at, is_reached in reach.blocks():
            own = changes[colours[at, None], :, elements].T  # (mean or variance, element, at)
            of_mean, of_given = np.where(is_reached, own, 0)
            found[:2, elements] = wald.part(at).each(of_mean)
            found[2, elements] = forms(plain[np.ix_(at, at)], of_given).clip(0)
        return found

    def _loadings(self, jacobian: np.ndarray) -> np.ndarray:
        return chain(jacobian, self.axes.T)


class Axes(NamedTuple):
    """Rows whose outer products add up to the inverse information, along a search's directions.

    Attributes
    ----------
    coefficients
        The error that the coefficients would have if the other parameters were known.
    others
        The error of the other parameters, with what it adds to that of the coefficients.
    """

    coefficients: np.ndarray
    others: np.ndarray

    @classmethod
    def of(cls, optimum: Optimum, coefficients: Coefficients, is_apart: bool = False) -> Axes:
        """If ``is_apart``, as under a linear model's REML, the others leave the coefficients be."""
        directions, information = optimum.directions, -optimum.hessian
        span = chain(directions[coefficients.which].T, coefficients.span)
        own = chain(_whitening(chain(span.T, information, span)), span.T)
        _, shares, rows = np.linalg.svd(directions[coefficients.others], full_matrices=False)
        rows = rows[shares > OWN_SHARE]
        following = rows - rows @ information @ own.T @ own
        whitening = _whitening(following @ information @ following.T)
        return cls(own, whitening @ (rows if is_apart else following))

    def in_theta(self, solution: Solution) -> np.ndarray:
        """Both, in the model's own coordinates."""
        return chain(np.vstack(self), solution.optimum.directions.T)


def asymptotic(solution: Solution, split: Axes | None = None) -> Errors:
    """The inverse of the observed information, taken as known."""
    whole = _whitening(-solution.optimum.hessian) if split is None else np.vstack(split)
    axes = chain(whole, solution.optimum.directions.T)
    wald = Wald(np.eye(len(axes)))
    return Errors("z tests", solution.theta, solution.verdict.jacobian, axes, wald)


def padded(matrices: np.ndarray, size: int, diagonal: float = 0.0) -> np.ndarray:
    """Matrices of the coefficients' axes, in the corner of those of all ``size`` axes."""
    result, count = np.zeros((*matrices.shape[:-2], size, size)), matrices.shape[-1]
    np.einsum("...ii->...i", result)[..., count:] = diagonal
    result[..., :count, :count] = matrices
    return result


def _whitening(information: np.ndarray) -> np.ndarray:
    """The inverse of the Cholesky factor. A search that failed may have left none."""
    if not information.size or np.isfinite((rows := whiten(information)).sum()):
        return rows if information.size else information
    values, vectors = spectrum(np.nan_to_num(information))
    return (vectors / np.sqrt(np.maximum(np.abs(values), 1e-14))).T
