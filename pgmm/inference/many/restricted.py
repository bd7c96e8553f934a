"""The restricted likelihoods of many responses, as `inference.restricted` defines that of one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pgmm.inference.many.likelihood import Expansions, Likelihoods
from pgmm.inference.many.newton import Points, solve, without
from pgmm.inference.restricted import top
from pgmm.inference.restricted.chart import Chart, Order
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.restricted.local import Local
from pgmm.inference.restricted.singular import Partial
from pgmm.inference.restricted.stacks import whiten

_SAME_POINT = 1e-8  # a squared distance in standard errors


class Restricted:
    """Each member's likelihood, plus the adjustment by a `Local` model of its own.

    Attributes
    ----------
    models
        Without them, a model is measured at every point.
    """

    def __init__(self, inner: Likelihoods, coefficients: Coefficients, chart: Chart) -> None:
        self.inner, self.coefficients, self.chart = inner, coefficients, chart
        self.structure, self.which = inner.structure, np.flatnonzero(coefficients.which)
        self.models: Local | None = None

    def take(self, members: np.ndarray) -> Self:
        other = type(self)(self.inner.take(members), self.coefficients, self.chart)
        other.models = self.models and self.models.take(members)
        return other

    def expand(self, members: np.ndarray, thetas: np.ndarray) -> Expansions:
        own = self.inner.expand(members, thetas)
        if self.models is None:
            return added(own, self.local(members, thetas, own, "linear"), thetas)
        return added(own, self.models.take(members), thetas)

    def local(
        self, members: np.ndarray, thetas: np.ndarray, own: Expansions, order: Order
    ) -> Local:
        """Measured at ``thetas``, where the inner likelihood has its ``own`` expansions."""
        source = _Source(self, members, thetas, own, order == "linear")
        return Local.measure(self.chart, source, self.coefficients.log_scale_slope, order)

    def partial(self, members: np.ndarray, thetas: np.ndarray) -> Partial:
        own, which = self.inner.expand(members, thetas, is_aside=True), self.which
        value = own.value + thetas @ self.coefficients.log_scale_slope
        return Partial(value, own.gradient[:, which], -own.hessian[:, which[:, None], which])


def added(own: Expansions, models: Local, thetas: np.ndarray, sign: int = 1) -> Expansions:
    """With the adjustment by these models, or with a negative ``sign`` without it again."""
    found, others = models.at(thetas), models.chart.others
    gradient, hessian = own.gradient.copy(), own.hessian.copy()
    gradient[:, others] += sign * found.gradient
    hessian[:, others[:, None], others] += sign * found.hessian
    return Expansions(own.value + sign * found.value, gradient, hessian)


class _Source:
    """Some members as a `Measurable`, from their ``own`` expansions at ``thetas``.

    A search does not check its last, short step. The information from before it ``is_close`` enough
    for a first difference, but not for a second.
    """

    def __init__(
        self,
        objective: Restricted,
        members: np.ndarray,
        thetas: np.ndarray,
        own: Expansions,
        is_close: bool,
    ) -> None:
        self.objective, self.members, which = objective, members, objective.which
        self.information = -own.hessian[:, which[:, None], which]
        axes = whiten(self.information)
        self.centres, self.curvatures, self.covariance = (
            thetas.copy(),
            own.curvatures,
            axes.mT @ axes,
        )
        self.centres[:, which] += (move := solve(axes, own.gradient[:, which]))
        crossed = own.hessian[:, objective.chart.others]
        self.following = np.zeros(crossed.shape)
        self.following[..., which] = crossed[..., which] @ self.covariance
        is_same = (
            np.vecdot(move, own.gradient[:, which]) < _SAME_POINT
        ) | objective.chart.is_linear
        if len(stale := np.flatnonzero(~(is_same & is_close))):
            self.information[stale] = self._at(stale, self.centres[stale, None]).information

    def informations(self, points: np.ndarray) -> np.ndarray:
        found = self._at(np.arange(len(points)), points).information
        return np.hstack(
            [self.information[:, None], found.reshape(len(points), -1, *found.shape[1:])]
        )

    def moves(self, members: np.ndarray, points: np.ndarray) -> np.ndarray:
        moves, gradients = np.zeros(points.shape), self._at(members, points).gradient
        gradients = gradients.reshape(*points.shape[:2], -1)
        moves[..., self.objective.which] = gradients @ self.covariance[members]
        return moves

    def _at(self, members: np.ndarray, points: np.ndarray) -> Partial:
        owners = self.members[members].repeat(points.shape[1])
        return self.objective.partial(owners, points.reshape(len(owners), -1))


@dataclass(frozen=True)
class Tops:
    """The fields of each response's `Errors`, in the search's coordinates.

    ``is_within_a_step`` is as in `Top`.
    """

    coefficient_axes: np.ndarray
    other_axes: np.ndarray
    slopes: np.ndarray
    is_within_a_step: np.ndarray

    @classmethod
    def at(cls, which: np.ndarray, models: Local, points: Points) -> Tops:
        """With the coefficients first, the Cholesky factor of the information has both parts."""
        order = np.concatenate([which, models.chart.others])
        axes = np.empty(points.here.hessian.shape)
        axes[..., order] = whiten(points.information[:, order[:, None], order])
        own, others = np.split(axes * ~points.is_held[:, None], [len(which)], axis=1)
        along = others[..., models.chart.others]
        slopes = np.einsum("rao,roij->raij", along, models.at(points.theta).slopes)
        step = np.einsum("rai,ri->ra", others, points.here.gradient)
        change = np.einsum("ra,raij->rij", step, slopes)
        stays_zero = np.isfinite(whiten(without(-points.here.hessian, ~points.is_held)).sum((1, 2)))
        is_short = np.linalg.norm(step, axis=1) < top.SHORT_STEP
        is_slight = np.abs(change).max(axis=(1, 2)) < top.SMALL_CHANGE
        return cls(own + change @ own / 2, others, slopes, stays_zero & is_short & is_slight)

    def extended(self, axes: np.ndarray, slopes: np.ndarray) -> Tops:
        """With further errors that change no covariance, and further ``slopes`` with no error."""
        count, size = len(axes), axes.shape[-1]
        no_axes = np.zeros((count, slopes.shape[1], size))
        no_slopes = np.zeros((count, axes.shape[1], *slopes.shape[2:]))
        return replace(
            self,
            other_axes=np.hstack([self.other_axes, no_axes, axes]),
            slopes=np.hstack([self.slopes, slopes, no_slopes]),
        )
