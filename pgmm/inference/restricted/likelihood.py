"""The restricted likelihood, on top of any integral.

With ``b(phi)`` the best coefficients for the other parameters ``phi``, and ``H`` their information
there, it is ``l(b(phi), phi) - log det H / 2 + p log(2 pi) / 2``. That is REML for a linear
Gaussian model, and Cox and Reid's adjusted profile likelihood for any other.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.inference.restricted.adjustment import Adjustments, differenced
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.integrators.abilities import ClosedIntegral, OuterModeIntegral, OwnStarts, own_starts
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.factor_curvature import factor_curvature
from pgmm.stacks import whiten
from pgmm.structure.terms.dense_products import chain

_NEAR = 1e-2  # a Newton decrement from which one step takes the coefficients to their best
_MAX_STEPS = 6


class Restricted(OwnStarts, Integral):
    """``l(beta, phi)`` plus the adjustment at ``phi``, whose maximum over ``beta`` is the above.

    The adjustment is always taken at ``b(phi)``, so it leaves the best coefficients as they are.
    """

    def __init__(self, inner: Integral, coefficients: Coefficients) -> None:
        super().__init__(inner.structure)
        self.inner, self.coefficients = inner, coefficients
        self.is_steep, self.is_inaccurate = inner.is_steep, inner.is_inaccurate
        self.budget, self.resolution = inner.budget, inner.resolution

    def coarse(self) -> Integral | None:
        coarse = self.inner.coarse()
        return coarse and Restricted(coarse, self.coefficients)

    def refined(self, theta: np.ndarray) -> Self:
        inner = self.inner.refined(theta)
        return self if inner is self.inner else type(self)(inner, self.coefficients)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """Each cluster has an equal share of the adjustment."""
        values, added = self.inner.values(thetas), np.array([self._value(x) for x in thetas])
        return values + added[:, None] / values.shape[1]

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        added = self._closed_form(theta, hessian)
        own = self.inner.expand(theta, hessian or added is None)
        try:
            added = added or self._by_gradient(theta, own) or self._expansion(theta, own, False)
        except LinAlgError:
            return Expansion(-np.inf, np.full(len(theta), np.nan))
        value, gradient = own.value + added.value, own.gradient + added.gradient
        if own.hessian is None or added.hessian is None:
            return Expansion(value, gradient)
        return Expansion(value, gradient, own.hessian + added.hessian, own.exact and added.exact)

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        """The points are close, so one expansion of the adjustment serves them all."""
        centre = thetas.mean(axis=0)
        try:
            added = self._complete(centre)
        except LinAlgError:
            return np.full(thetas.shape, np.nan)
        return self.inner.gradients(thetas) + added.gradient + (thetas - centre) @ added.hessian

    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        if (own := self.inner.exact_hessian(theta)) is None:
            return None
        try:
            return own + self._complete(theta).hessian
        except LinAlgError:
            return None

    def first_guess(self, restricted: bool = False) -> np.ndarray | None:
        return own_starts(self.inner).first_guess(restricted=True)

    def other_peaks(self, theta: np.ndarray, restricted: bool = False) -> list[np.ndarray] | None:
        return own_starts(self.inner).other_peaks(theta, restricted=True)

    def scoring_step(self, theta: np.ndarray, restricted: bool = False) -> np.ndarray | None:
        return own_starts(self.inner).scoring_step(theta, restricted=True)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.inner.scores(theta)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        return self.inner.conditional(theta)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.values(thetas), self.inner.sample(thetas, rng)[1]

    def slopes(self, theta: np.ndarray) -> np.ndarray:
        """Of the coefficients' covariance, as in `Adjustments`."""
        if not isinstance(self.inner, ClosedIntegral):
            return self._differenced(theta, self.inner.expand(theta), False).slopes[0]
        slopes = self.inner.information_slopes(theta, self.coefficients.others)
        axes = whiten(self._information(theta))
        return -axes @ slopes @ axes.T

    def _complete(self, theta: np.ndarray) -> Expansion:
        """The adjustment with all its second derivatives."""
        if isinstance(self.inner, ClosedIntegral) and (closed := self._closed_form(theta, False)):
            return replace(closed, hessian=-self.inner.log_det_hessian(theta) / 2)
        return self._expansion(theta, self.inner.expand(theta), is_complete=True)

    def _closed_form(self, theta: np.ndarray, hessian: bool) -> Expansion | None:
        """The adjustment, if the inner integral knows the log determinant's derivatives."""
        if not isinstance(self.inner, ClosedIntegral):
            return None
        found = self.inner.log_det_information(theta, hessian)
        value = float(self.coefficients.constant(theta)) - found.value / 2
        matrix = None if found.hessian is None else -found.hessian / 2
        return Expansion(
            value if np.isfinite(value) else -np.inf, -found.gradient / 2, matrix, True
        )

    def _by_gradient(self, theta: np.ndarray, own: Expansion) -> Expansion | None:
        """The adjustment, if the inner integral can differentiate its information."""
        if not isinstance(self.inner, OuterModeIntegral):
            return None
        (theta, hessian), coefficients = self._at_best(theta, own), self.coefficients
        root, which = whiten(self._information(theta)), coefficients.which
        if not np.isfinite(root).all():
            raise LinAlgError
        axes = np.zeros((len(root), len(theta)))
        axes[:, which] = root @ coefficients.span.T
        if (slopes := self.inner.information_gradient(theta, axes)) is None:
            return None
        following = hessian[:, which] @ coefficients.covariance(-hessian[np.ix_(which, which)])
        gradient = -(slopes + following @ slopes[which]) / 2 * coefficients.others
        value = float(coefficients.constant(theta) + np.log(root.diagonal()).sum())
        return Expansion(value, gradient, factor_curvature(self.structure, theta, gradient))

    def _expansion(self, theta: np.ndarray, own: Expansion, is_complete: bool) -> Expansion:
        """The adjustment by differences, from the inner integral's ``own`` expansion."""
        found = self._differenced(theta, own, is_complete)
        is_exact = is_complete or self.coefficients.others.sum() < 2
        return Expansion(float(found.value[0]), found.gradient[0], found.hessian[0], is_exact)

    def _differenced(self, theta: np.ndarray, own: Expansion, is_complete: bool) -> Adjustments:
        def informations(points: np.ndarray) -> np.ndarray:
            return np.array([list(map(self._information, points[0]))])

        theta, hessian = self._at_best(theta, own)
        found = differenced(
            informations, theta[None], hessian[None], self.coefficients, is_complete
        )
        if not np.isfinite(found.value + found.hessian.sum()):
            raise LinAlgError
        return found

    def _information(self, theta: np.ndarray) -> np.ndarray:
        span = self.coefficients.span
        return chain(span.T, self.inner.information(theta, self.coefficients.which), span)

    def _value(self, theta: np.ndarray) -> float:
        """The adjustment alone."""
        if (added := self._closed_form(theta, False)) is not None:
            return added.value
        try:
            theta = self._at_best(theta, self.inner.expand(theta))[0]
            root = np.linalg.cholesky(self._information(theta))
        except LinAlgError:
            return -np.inf
        return float(self.coefficients.constant(theta) - np.log(root.diagonal()).sum())

    def _at_best(self, theta: np.ndarray, own: Expansion) -> tuple[np.ndarray, np.ndarray]:
        """``theta`` with the best coefficients, by Newton's method, and a Hessian near it."""
        which, theta = self.coefficients.which, theta.copy()
        for _ in range(_MAX_STEPS):
            if own.hessian is None or not np.isfinite(own.value + own.hessian.sum()):
                break
            covariance = self.coefficients.covariance(-own.hessian[np.ix_(which, which)])
            step = covariance @ own.gradient[which]
            theta[which] += step
            if step @ own.gradient[which] < _NEAR:
                return theta, own.hessian
            own = self.inner.expand(theta)
        raise LinAlgError
