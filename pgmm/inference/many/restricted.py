"""The restricted likelihoods of many responses, as `inference.restricted` defines that of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from pgmm.inference.many.likelihood import Expansions, Likelihoods
from pgmm.inference.many.newton import Points, solve, whiten, without
from pgmm.inference.many.peaks import least_se, read
from pgmm.inference.restricted import likelihood, singular, top
from pgmm.inference.restricted.coefficients import Coefficients

_FINE_STEP = 2e-3  # in standard errors, where the information is exact
_SAME_POINT = 1e-14  # a squared distance in standard errors


class Restricted:
    """Each member's likelihood plus its adjustment, by differences of the information.

    Parameters
    ----------
    is_complete
        Whether the adjustment's mixed second derivatives are measured, or are only approximated.

    Attributes
    ----------
    slopes : (member, other parameter, coefficient, coefficient)
        As those of an `Adjustment`, at the last point of each member.
    """

    def __init__(self, inner: Likelihoods, coefficients: Coefficients, is_complete: bool) -> None:
        self.inner, self.coefficients, self.is_complete = inner, coefficients, is_complete
        self.structure = inner.structure
        self.which, self.others = map(np.flatnonzero, (coefficients.which, coefficients.others))
        self.slopes = np.zeros((len(inner), len(self.others), len(self.which), len(self.which)))

    def take(self, members: np.ndarray) -> Self:
        other = type(self)(self.inner.take(members), self.coefficients, self.is_complete)
        other.slopes = self.slopes[members]
        return other

    def expand(self, members: np.ndarray, thetas: np.ndarray) -> Expansions:
        return self.added(members, thetas, self.inner.expand(members, thetas))

    def added(self, members: np.ndarray, thetas: np.ndarray, own: Expansions) -> Expansions:
        """The inner likelihood's ``own`` expansions, with the adjustment."""
        which, others, count = self.which, self.others, len(self.others)
        axes = whiten(-own.hessian[:, which[:, None], which])
        centre, move = thetas.copy(), solve(axes, own.gradient[:, which])
        centre[:, which] += move
        # A short step in each other parameter, with the change in the best coefficients.
        se = np.abs(own.hessian[:, others, others]) ** -0.5
        reach = likelihood.LONGEST_STEP * np.maximum(1, np.abs(thetas[:, others]))
        share = _FINE_STEP if self.inner.rules is None else likelihood.STEP
        widths, steps = np.minimum(share * se, reach), np.zeros((*se.shape, thetas.shape[1]))
        steps[:, np.arange(count), others] = 1
        steps[..., which] = own.hessian[:, others[:, None], which] @ axes.mT @ axes
        steps *= widths[..., None]
        first, second = np.triu_indices(count * self.is_complete, 1)
        moves = np.hstack([0 * steps[:, :1], steps, -steps, steps[:, first] + steps[:, second]])
        values, rows, information = self._measure(members, centre[:, None] + moves, own, thetas)

        ups, downs = slice(1, 1 + count), slice(1 + count, 1 + 2 * count)
        rises = values - values[:, :1]
        changes = (information[:, downs] - information[:, ups]) / (2 * widths[..., None, None])
        self.slopes[members] = slopes = rows[:, :1] @ changes @ rows[:, :1].mT
        curvature = -np.einsum("riab,rjab->rij", slopes, slopes) / 2
        np.einsum("rii->ri", curvature)[:] = (rises[:, ups] + rises[:, downs]) / widths**2
        mixed = rises[:, 1 + 2 * count :] - rises[:, 1 + first] - rises[:, 1 + second]
        curvature[:, first, second] = mixed / (widths[:, first] * widths[:, second])
        curvature[:, second, first] = curvature[:, first, second]
        gradient, hessian = own.gradient.copy(), own.hessian.copy()
        gradient[:, others] += (rises[:, ups] - rises[:, downs]) / (2 * widths)
        hessian[:, others[:, None], others] += curvature
        return Expansions(own.value + values[:, 0], gradient, hessian)

    def _measure(
        self, members: np.ndarray, points: np.ndarray, own: Expansions, thetas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The adjustment, the coefficients' axes and their information at (member, point)."""
        hessians, which = own.hessian[:, None].repeat(points.shape[1], axis=1), self.which
        gaps = (points - thetas[:, None]) ** 2 * np.abs(np.einsum("rii->ri", own.hessian))[:, None]
        is_new = gaps.sum(axis=-1) > _SAME_POINT
        if is_new.any():
            owners = members[np.nonzero(is_new)[0]]
            hessians[is_new] = self.inner.expand(owners, points[is_new], is_aside=True).hessian
        information = -hessians[..., which[:, None], which]
        rows = whiten(information)
        return self.adjustment(points, rows), rows, information

    def adjustment(self, thetas: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """From the coefficients' ``axes``, and without its constant."""
        log_determinant = np.log(np.einsum("...ii->...i", axes)).sum(axis=-1)
        return log_determinant + thetas @ self.coefficients.log_scale_slope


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
    def at(cls, objective: Restricted, points: Points) -> Tops:
        """With the coefficients first, the Cholesky factor of the information has both parts."""
        order, size = np.concatenate([objective.which, objective.others]), len(objective.which)
        axes = np.empty(points.here.hessian.shape)
        axes[..., order] = whiten(points.information[:, order[:, None], order])
        axes *= ~points.is_held[:, None]
        own, others = axes[:, :size], axes[:, size:]
        slopes = np.einsum("rao,roij->raij", others[..., objective.others], objective.slopes)
        step = np.einsum("rai,ri->ra", others, points.here.gradient)
        change = np.einsum("ra,raij->rij", step, slopes)
        stays_zero = np.isfinite(whiten(without(-points.here.hessian, ~points.is_held)).sum((1, 2)))
        is_short = np.linalg.norm(step, axis=1) < top.SHORT_STEP
        is_slight = np.abs(change).max(axis=(1, 2)) < top.SMALL_CHANGE
        return cls(own + change @ own / 2, others, slopes, stays_zero & is_short & is_slight)


def singular_slopes(objective: Restricted, points: Points) -> np.ndarray:
    """The slopes that a covariance of partial rank adds, as `restricted.singular` explains them.

    They are (response, factor, coefficient, coefficient), and zero for any other covariance.
    """
    structure, which = objective.structure, objective.which
    information = points.information[:, which[:, None], which]
    shifts = np.zeros((len(information), len(structure.factors), len(which)))
    for i, (number, factor) in enumerate(structure.factors.items()):
        ranks = (~points.is_held[:, factor.diagonal()]).sum(axis=1)
        is_due = (ranks > 0) & (ranks < len(factor)) & np.isfinite(points.theta).all(axis=1)
        if structure.blocks[number].is_triangular and len(due := np.flatnonzero(is_due)):
            moves = _moves(objective.take(due), points.take(due), number, ranks[due])
            own = information[due]
            shifts[due, i] = (whiten(own) @ own @ moves[..., None])[..., 0]
    lengths = np.linalg.norm(shifts, axis=-1)[..., None, None]
    return shifts[..., None] * shifts[..., None, :] / np.where(lengths == 0, 1, lengths)


def _moves(objective: Restricted, points: Points, number: int, ranks: np.ndarray) -> np.ndarray:
    """In the coefficients, when the missing variance is raised to the end of its interval."""
    structure, which = objective.structure, objective.which
    factor, levels = structure.factors[number], len(structure.blocks[number].effects)
    roots, is_missing = read(factor, points.theta), np.arange(len(factor)) >= ranks[:, None]
    missing = np.linalg.svd(roots)[0] * is_missing[:, None]
    sizes = least_se(structure, points) * levels**0.5
    moves, active = np.zeros((len(ranks), len(which))), np.arange(len(ranks))
    for _ in range(singular.TRIALS):
        raised = (roots @ roots.mT + sizes[:, None, None] ** 2 * missing @ missing.mT)[active]
        theta = points.theta[active]
        theta[:, factor[factor >= 0]] = (raised @ whiten(raised).mT)[:, factor >= 0]
        own = objective.inner.expand(active, theta, is_aside=True)
        rows = whiten(-own.hessian[:, which[:, None], which])
        moves[active] = solve(rows, own.gradient[:, which])
        value = own.value + np.vecdot(moves[active], own.gradient[:, which]) / 2
        value += objective.adjustment(theta, rows)
        drop = np.maximum(points.here.value[active] - value, singular.DROP / 10)
        sizes[active] *= np.sqrt(singular.DROP / drop)
        if not len(active := active[np.abs(np.log(singular.DROP / drop)) >= singular.CLOSE]):
            break
    return moves
