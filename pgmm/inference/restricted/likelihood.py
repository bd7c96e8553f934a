"""The restricted likelihood, on top of any integral.

With ``b(phi)`` the best coefficients for the other parameters ``phi``, and ``H`` their information
there, it is ``l(b(phi), phi) - log det H / 2 + p log(2 pi) / 2``. That is REML for a linear
Gaussian model, and Cox and Reid's adjusted profile likelihood for any other.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.inference.restricted.chart import Chart, Order
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.restricted.local import SAME_RULES, Local
from pgmm.inference.restricted.singular import Partial
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.clusters.controlled import Controlled
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.structure.terms.dense_products import chain
from pgmm.structure.terms.whitening import inverse_of_upper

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
    local
        The model that these come from, unless they have a closed form.
    """

    expansion: Expansion
    slopes: np.ndarray
    local: Local | None = None


def axes(information: np.ndarray) -> np.ndarray:
    """Rows whose outer products add up to the inverse of the information."""
    if not np.isfinite(information).all():
        raise LinAlgError
    return inverse_of_upper(np.linalg.cholesky(information).T).T


class Restricted(Integral):
    """``l(beta, phi)`` plus the adjustment at ``phi``, whose maximum over ``beta`` is the above.

    The adjustment is always taken at ``b(phi)``, so it leaves the best coefficients as they are.

    Parameters
    ----------
    guide
        An integral whose information stands in for the inner one's.
    """

    def __init__(
        self, inner: Integral, coefficients: Coefficients, guide: Integral | None = None
    ) -> None:
        super().__init__(inner.structure)
        self.inner, self.coefficients, self.guide = inner, coefficients, guide
        self.is_steep, self.is_inaccurate = inner.is_steep, inner.is_inaccurate
        self.budget = inner.budget
        self.chart = Chart(inner.structure, np.flatnonzero(coefficients.others))
        self._last: tuple[np.ndarray, Adjustment] | None = None

    def coarse(self) -> Integral | None:
        coarse = self.inner.coarse()
        return coarse and Restricted(coarse, self.coefficients, self.guide)

    def refined(self, theta: np.ndarray) -> Self:
        inner, guide = self.inner.refined(theta), self.guide and self.guide.refined(theta)
        if inner is self.inner and guide is self.guide:
            return self
        other = copy(self)
        other.inner, other.guide, other._last = inner, guide, None
        other.is_steep, other.is_inaccurate = inner.is_steep, inner.is_inaccurate
        return other

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """Each cluster has an equal share of the adjustment."""
        values, added = self.inner.values(thetas), np.array([self._value(x) for x in thetas])
        return values + added[:, None] / values.shape[1]

    def own(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """The inner integral's expansion, with a Hessian also where the adjustment needs one."""
        return self.inner.expand(theta, hessian or self._closed_form(theta, False) is None)

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        added = self._closed_form(theta, hessian)
        own = self.own(theta, hessian)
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

    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        if (own := self.inner.exact_hessian(theta)) is None:
            return None
        try:
            return own + self.adjustment(theta, is_complete=True).expansion.hessian
        except LinAlgError:
            return None

    def first_guess(self, restricted: bool = False) -> np.ndarray | None:
        return self.inner.first_guess(restricted=True)

    def other_peaks(self, theta: np.ndarray, restricted: bool = False) -> list[np.ndarray] | None:
        return self.inner.other_peaks(theta, restricted=True)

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

        Unless it ``is_complete``, the Hessian is only a guide. That saves a pass for every pair.
        """
        last = self._last
        if last and np.array_equal(last[0], theta) and (last[1].expansion.exact or not is_complete):
            return last[1]
        own = own or self.inner.expand(theta)
        if (expansion := self._closed_form(theta, True)) is None:
            is_complete = is_complete or len(self.chart.others) < 2
            local = self.local(theta, own, "complete" if is_complete else "diagonal")
            found = self._by(local, theta, is_complete)
        else:
            which = self.coefficients.which
            slopes = self.inner.information_slopes(theta, self.coefficients.others)
            assert own.hessian is not None and slopes is not None
            rows = axes(-own.hessian[np.ix_(which, which)])
            found = Adjustment(expansion, -rows @ slopes @ rows.T)
        self._last = theta.copy(), found
        return found

    def relative_covariance(self, theta: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The coefficients' covariance at the ``other`` point, by its `axes` at ``theta``."""
        here, there = (
            self._measure(self._at_best(x, self.inner.expand(x))[0])[1] for x in (theta, other)
        )
        relative = there @ np.linalg.inv(here)
        return relative.T @ relative

    def local(self, theta: np.ndarray, own: Expansion, order: Order) -> Local:
        """The model of the coefficients' covariance, measured at ``theta``."""
        source = _Source(self, *self._at_best(theta, own))
        with np.errstate(all="ignore"):
            return Local.measure(self.chart, source, self.coefficients.log_scale_slope, order)

    def partial(self, _: np.ndarray, thetas: np.ndarray) -> Partial:
        """For `singular_slopes`."""
        (theta,), integral = thetas, self.guide or self.inner
        which, span = self.coefficients.which, self.coefficients.span
        own = integral.expand(theta, False)
        value = own.value + self.coefficients.constant(theta)
        information = chain(span.T, integral.information(theta, which), span)
        return Partial(np.array([value]), own.gradient[None, which] @ span, information[None])

    def _by(self, local: Local, theta: np.ndarray, is_exact: bool) -> Adjustment:
        with np.errstate(all="ignore"):
            found, others = local.at(theta[None]), self.chart.others
        if not np.isfinite(found.value + found.hessian.sum()):
            raise LinAlgError
        gradient, hessian = np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
        gradient[others], hessian[others[:, None], others] = found.gradient[0], found.hessian[0]
        value = float(found.value[0]) + self.coefficients.constant(0 * theta)
        return Adjustment(Expansion(value, gradient, hessian, is_exact), found.slopes[0], local)

    @property
    def _is_few(self) -> bool:
        return bool(self.coefficients.others.sum() <= _FEW)

    def _measure(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The adjustment and the coefficients' `axes`, if these are the best coefficients."""
        span, integral = self.coefficients.span, self.guide or self.inner
        rows = axes(chain(span.T, integral.information(theta, self.coefficients.which), span))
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


class Modelled(Restricted):
    """With the adjustment of a ``model``, which takes no pass over the rows but holds only nearby.

    It remembers the inner integral's last expansion, which the next model starts from.
    """

    def __init__(
        self, objective: Restricted, model: Local, theta: np.ndarray, own: Expansion
    ) -> None:
        vars(self).update(vars(objective))
        self.model, self._known, self._last = model, (self.inner, theta, own), None

    def coarse(self) -> None:
        return None

    def refined(self, theta: np.ndarray) -> Self:
        is_far = self.model.distance(theta[None])[0] > SAME_RULES
        return super().refined(theta) if is_far else self

    def measured_again(self, theta: np.ndarray, finer: bool) -> Modelled:
        """With the best model that can be had at ``theta``."""
        other = copy(self.refined(theta))
        # A rule that just gives the value has a Hessian whose error turns with the effects' axes.
        if finer and isinstance(other.inner, Controlled) and self.chart.is_correlated.any():
            other.inner = other.inner.finer()
        own = other.own(theta)
        return Modelled(other, other.local(theta, own, self.chart.best_order), theta, own)

    def own(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        inner, last, own = self._known
        is_enough = own.hessian is not None or not hessian
        if not (inner is self.inner and is_enough and np.array_equal(last, theta)):
            own = self.inner.expand(theta, hessian)
            self._known = self.inner, theta.copy(), own
        return own

    def adjustment(
        self, theta: np.ndarray, own: Expansion | None = None, is_complete: bool = False
    ) -> Adjustment:
        if self._last is None or not np.array_equal(self._last[0], theta):
            self._last = theta.copy(), self._by(self.model, theta, True)
        return self._last[1]

    def _value(self, theta: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            value = np.nan_to_num(self.model.at(theta[None]).value[0], nan=-np.inf)
        return value + self.coefficients.constant(0 * theta)


class _Source:
    """One integral as a `Measurable`, from its ``own`` expansion at or near the ``centre``."""

    def __init__(self, objective: Restricted, centre: np.ndarray, own: Expansion) -> None:
        assert own.hessian is not None
        self.integral, self.coefficients = (
            objective.guide or objective.inner,
            objective.coefficients,
        )
        which, others = self.coefficients.which, self.coefficients.others
        self.centres, self.curvatures = centre[None], np.abs(own.hessian.diagonal())[None]
        self.covariance = self.coefficients.covariance(-own.hessian[np.ix_(which, which)])
        self.following = np.zeros((1, others.sum(), len(centre)))
        self.following[..., which] = own.hessian[np.ix_(others, which)] @ self.covariance

    def informations(self, points: np.ndarray) -> np.ndarray:
        which, span = self.coefficients.which, self.coefficients.span
        thetas = np.vstack([self.centres, points[0]])
        return np.array(
            [[chain(span.T, self.integral.information(x, which), span) for x in thetas]]
        )

    def moves(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        which, moves = self.coefficients.which, np.zeros(points.shape)
        gradients = self.integral.gradients(np.vstack([self.centres, points[0]]))[:, which]
        moves[..., which] = (gradients[1:] - gradients[0]) @ self.covariance
        return moves
