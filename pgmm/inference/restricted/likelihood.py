"""The restricted likelihood, on top of any integral.

With ``b(phi)`` the best coefficients for the other parameters ``phi``, and ``H`` their information
there, it is ``l(b(phi), phi) - log det H / 2 + p log(2 pi) / 2``. That is REML for a linear
Gaussian model, and Cox and Reid's adjusted profile likelihood for any other.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations, product
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution

# A difference spans this many standard errors, but no more than this part of a parameter's size.
STEP, LONGEST_STEP = 0.05, 0.01
_NEAR = 1e-2  # a Newton decrement from which one step takes the coefficients to their best
_MAX_STEPS = 6
_FEW = 3  # other parameters, up to which mixed second differences add little work


@dataclass(frozen=True)
class Adjustment:
    """What the restriction adds to the log likelihood, near a point.

    Attributes
    ----------
    expansion
        In all of ``theta``, though it does not depend on the coefficients.
    slopes : (other parameter, direction, direction)
        The derivatives of the coefficients' covariance along `Coefficients.span`, as they follow
        the other parameters. They are relative to that covariance, by its `axes`.
    """

    expansion: Expansion
    slopes: np.ndarray


def axes(information: np.ndarray) -> np.ndarray:
    """Rows whose outer products add up to the inverse of the information."""
    if not np.isfinite(information).all():
        raise LinAlgError
    return np.linalg.inv(np.linalg.cholesky(information))


class Restricted(Integral):
    """``l(beta, phi)`` plus the adjustment at ``phi``, whose maximum over ``beta`` is the above.

    The adjustment is always taken at ``b(phi)``, so it leaves the best coefficients as they are.

    Parameters
    ----------
    guide
        An integral whose information stands in for the inner one's, where only standard errors
        are wanted. It may be the inner one. The adjustment's Hessian is then never completed.
    """

    def __init__(
        self, inner: Integral, coefficients: Coefficients, guide: Integral | None = None
    ) -> None:
        super().__init__(inner.structure)
        self.inner, self.coefficients, self.guide = inner, coefficients, guide
        self.is_steep, self.is_inaccurate = inner.is_steep, inner.is_inaccurate
        self._last: tuple[np.ndarray, Adjustment] | None = None

    @property
    def is_rough(self) -> bool:
        return self.guide is not None

    def coarse(self) -> Integral | None:
        coarse = self.inner.coarse()
        return coarse and Restricted(coarse, self.coefficients, self.guide)

    def refined(self, theta: np.ndarray) -> Self:
        inner = self.inner.refined(theta)
        guide = inner if self.guide is self.inner else self.guide and self.guide.refined(theta)
        is_same = inner is self.inner and guide is self.guide
        return self if is_same else type(self)(inner, self.coefficients, guide)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """Each cluster has an equal share of the adjustment."""
        values, added = self.inner.values(thetas), np.array([self._value(x) for x in thetas])
        return values + added[:, None] / values.shape[1]

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        added = self._closed_form(theta, hessian)
        own = self.inner.expand(theta, hessian or added is None)
        try:
            added = added or self.adjustment(theta, own, hessian and self._is_few).expansion
        except LinAlgError:
            return Expansion(-np.inf, np.full(len(theta), np.nan))
        value, gradient = own.value + added.value, own.gradient + added.gradient
        if own.hessian is None or added.hessian is None:
            return Expansion(value, gradient)
        return Expansion(value, gradient, own.hessian + added.hessian, own.exact and added.exact)

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        """The points are close, so one expansion of the adjustment serves them all."""
        centre, last = thetas.mean(axis=0), self._last
        if last and np.allclose(centre, last[0], rtol=1e-12, atol=1e-12):
            centre = last[0]
        try:
            added = self._closed_form(centre, True)
            added = added or self.adjustment(centre, is_complete=True).expansion
        except LinAlgError:
            return np.full(thetas.shape, np.nan)
        return self.inner.gradients(thetas) + added.gradient + (thetas - centre) @ added.hessian

    def scoring_step(self, theta: np.ndarray, restricted: bool = False) -> np.ndarray | None:
        return self.inner.scoring_step(theta, restricted=True)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.inner.scores(theta)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        return self.inner.conditional(theta)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.values(thetas), self.inner.sample(thetas, rng)[1]

    def adjustment(
        self, theta: np.ndarray, own: Expansion | None = None, is_complete: bool = False
    ) -> Adjustment:
        """Near ``theta``. ``own`` is the inner integral's expansion there, if that is at hand.

        Unless it ``is_complete``, the Hessian takes the coefficients' covariance to be a sum of
        one part for each other parameter, as it nearly is. That saves a pass for every pair.
        """
        last = self._last
        if last and np.array_equal(last[0], theta) and (last[1].expansion.exact or not is_complete):
            return last[1]
        own = own or self.inner.expand(theta)
        if (expansion := self._closed_form(theta, True)) is None:
            found = self._differenced(*self._at_best(theta, own), is_complete)
        else:
            which, slopes = self.coefficients.which, self.inner.information_slopes(theta)
            assert own.hessian is not None and slopes is not None
            rows = axes(-own.hessian[np.ix_(which, which)])
            found = Adjustment(expansion, -rows @ slopes[self.coefficients.others] @ rows.T)
        self._last = theta.copy(), found
        return found

    def relative_covariance(self, theta: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The coefficients' covariance at the ``other`` point, by its `axes` at ``theta``."""
        here, there = (
            self._measure(self._at_best(x, self.inner.expand(x))[0])[1] for x in (theta, other)
        )
        relative = there @ np.linalg.inv(here)
        return relative.T @ relative

    def _differenced(self, centre: np.ndarray, own: Expansion, is_complete: bool) -> Adjustment:
        steps, others = self._steps(centre, own), np.flatnonzero(self.coefficients.others)
        widths, (value, rows) = steps[np.arange(len(others)), others], self._measure(centre)
        inverse = np.linalg.inv(rows)
        rises, slopes = np.empty((2, len(others))), np.zeros((len(others), *rows.shape))
        for (side, sign), (i, step) in product(enumerate((1, -1)), enumerate(steps)):
            moved_value, moved_rows = self._measure(centre + sign * step)
            relative = moved_rows @ inverse
            rises[side, i] = moved_value - value
            slopes[i] += sign * relative.T @ relative / (2 * widths[i])
        (up, down), curvature = rises, -np.einsum("iab,jab->ij", slopes, slopes) / 2
        np.fill_diagonal(curvature, (up + down) / widths**2)
        for i, j in combinations(
            range(len(others)) if is_complete and not self.is_rough else (), 2
        ):
            rise = self._measure(centre + steps[i] + steps[j])[0] - value
            curvature[i, j] = curvature[j, i] = (rise - up[i] - up[j]) / (widths[i] * widths[j])
        gradient, hessian = np.zeros(len(centre)), np.zeros((len(centre), len(centre)))
        gradient[others], hessian[np.ix_(others, others)] = (up - down) / (2 * widths), curvature
        is_exact = is_complete or self.is_rough or len(others) < 2
        return Adjustment(Expansion(value, gradient, hessian, is_exact), slopes)

    @property
    def _is_few(self) -> bool:
        return bool(self.coefficients.others.sum() <= _FEW)

    def _measure(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The adjustment and the coefficients' `axes`, if these are the best coefficients."""
        span, integral = self.coefficients.span, self.guide or self.inner
        rows = axes(span.T @ integral.information(theta, self.coefficients.which) @ span)
        return self.coefficients.constant(theta) + np.log(rows.diagonal()).sum(), rows

    def _closed_form(self, theta: np.ndarray, hessian: bool) -> Expansion | None:
        """The adjustment, if the inner integral knows the log determinant's derivatives."""
        if (found := self.inner.log_det_information(theta, hessian)) is None:
            return None
        value = self.coefficients.constant(theta) - found.value / 2
        matrix = None if found.hessian is None else -found.hessian / 2
        return Expansion(
            value if np.isfinite(value) else -np.inf, -found.gradient / 2, matrix, True
        )

    def _value(self, theta: np.ndarray) -> float:
        """The adjustment alone."""
        if (added := self._closed_form(theta, False)) is not None:
            return added.value
        try:
            return self._measure(self._at_best(theta, self.inner.expand(theta))[0])[0]
        except LinAlgError:
            return -np.inf

    def _at_best(self, theta: np.ndarray, own: Expansion) -> tuple[np.ndarray, Expansion]:
        """``theta`` with the best coefficients, by Newton's method, and an expansion near it."""
        which, theta = self.coefficients.which, theta.copy()
        for _ in range(_MAX_STEPS):
            if own.hessian is None or not np.isfinite(own.value + own.hessian.sum()):
                raise LinAlgError
            covariance = self.coefficients.covariance(-own.hessian[np.ix_(which, which)])
            step = covariance @ own.gradient[which]
            theta[which] += step
            if step @ own.gradient[which] < _NEAR:
                break
            own = self.inner.expand(theta)
        return theta, own

    def _steps(self, theta: np.ndarray, own: Expansion) -> np.ndarray:
        """A short step in each other parameter, with the change in the best coefficients."""
        assert own.hessian is not None
        which, others = self.coefficients.which, self.coefficients.others
        covariance = self.coefficients.covariance(-own.hessian[np.ix_(which, which)])
        directions = np.eye(len(theta))[others]
        directions[:, which] = own.hessian[np.ix_(others, which)] @ covariance
        se = 1 / np.sqrt(np.abs(own.hessian.diagonal()[others]) + 1e-300)
        widths = np.minimum(STEP * se, LONGEST_STEP * np.maximum(1, np.abs(theta[others])))
        return widths[:, None] * directions
