"""From the maxima of many responses, in the search's coordinates, to the model's own variables."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.differences import RELATIVE_STEP, jacobians
from pgmm.inference.many.newton import Points
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.many.peaks import least_se
from pgmm.inference.maximum import space as single
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.maximum.verdict import ends_reached, is_tied

_NEWTON_STEPS = 25
_LONGEST_STEP = 4.0  # in one of the model's coordinates, as a multiple of its size


@dataclass(frozen=True)
class Natural:
    """The kept elements, as in a `Verdict`, but with a Jacobian in the search's coordinates.

    ``is_reached`` is False where the model's parameters were not found to give these factors.
    """

    values: np.ndarray
    jacobian: np.ndarray
    has_no_se: np.ndarray
    is_reached: np.ndarray
    theta: np.ndarray  # the model's own coordinates
    back: np.ndarray  # their Jacobian in the search's

    @classmethod
    def of(cls, space: SearchSpace, outcomes: Outcomes, points: Points) -> Natural:
        signs = _signs(space, points.theta)
        theta, is_reached = _to_own(space, points.theta * signs, least_se(space.structure, points))
        back = np.eye(theta.shape[1]) * signs[:, None]
        if len(at := space.replaced):
            forward = np.eye(theta.shape[1]) + 0 * back
            forward[:, at] = jacobians(space.from_own, theta, single.STEP)[:, at]
            back = _solve(forward, back)
        reached = outcomes.values(theta)
        jacobian = jacobians(outcomes.values, theta, RELATIVE_STEP) @ back
        values, has_no_se = reached.copy(), np.zeros(reached.shape, bool)
        if points.is_held.any():
            se = np.linalg.norm(jacobian @ points.axes.mT, axis=-1)
            stand_in = space.from_own(theta) * signs
        for factor in space.factors:
            is_zero = points.is_held & np.isin(np.arange(theta.shape[1]), factor.coordinates)
            if not len(rows := np.flatnonzero(is_zero.any(axis=1))):
                continue
            inward = stand_in[rows] * is_zero[rows]
            halfway = outcomes.values(theta[rows] + (back[rows] @ inward[..., None])[..., 0] / 2)
            has_ended, ends = ends_reached(reached[rows], halfway, outcomes.supports)
            values[rows] = np.where(has_ended, ends, values[rows])
            moves = jacobian[rows] * (is_zero[rows] * np.abs(inward).max(axis=1)[:, None])[:, None]
            has_no_se[rows] |= has_ended | is_tied(moves, se[rows], outcomes.supports)
        return cls(values, jacobian, has_no_se, is_reached, theta, back)


def _signs(space: SearchSpace, points: np.ndarray) -> np.ndarray:
    """As `SearchSpace.signs`."""
    signs = np.ones(points.shape)
    for factor in space.factors:
        for column, pivot, sign in zip(
            factor.coordinates.T, factor.pivots, factor.signs, strict=True
        ):
            is_reversed = points[:, column[pivot]] * (sign or 1) < 0
            signs[:, column[column >= 0]] = np.where(is_reversed, -1, 1)[:, None]
    return signs


def _to_own(
    space: SearchSpace, points: np.ndarray, se: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `SearchSpace.to_own`, with only its first stand-in for zero, and no line search."""
    at, almost_zero = space.replaced, single.ALMOST_ZERO[0]
    theta, target = points.copy(), points.copy()
    if not len(at):
        return theta, np.ones(len(theta), bool)
    for factor in space.factors:
        pivots = factor.coordinates[factor.pivots, np.arange(len(factor.pivots))]
        least = se[:, None] * (almost_zero if factor.used.size > 1 else single.ALMOST_ZERO_SD)
        target[:, pivots] = np.maximum(np.abs(points[:, pivots]), least) * np.where(
            factor.signs, factor.signs, 1
        )
    sizes = [np.abs(f.read(target)).max(axis=(1, 2), keepdims=True) for f in space.factors]

    def measure(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        pairs = zip(space.factors, sizes, strict=True)
        return np.concatenate([f.straightened(f.read(points), x[rows]) for f, x in pairs], axis=-1)

    theta[:, at], active = space.own.start[at], np.arange(len(theta))
    wanted = measure(target, active)
    for _ in range(_NEWTON_STEPS):
        miss = measure(space.from_own(theta[active]), active) - wanted[active]
        is_far = np.abs(miss).max(axis=1) > 1e-8
        if not len(active := active[is_far]):
            break
        slopes = jacobians(
            lambda x: measure(space.from_own(x), active), theta[active], single.STEP, at
        )
        step = _solve(slopes, miss[is_far, :, None])[..., 0]
        room = _LONGEST_STEP * np.maximum(1, np.abs(theta[active[:, None], at]))
        theta[active[:, None], at] -= step.clip(-room, room)
    gaps = np.abs(space.from_own(theta) - target)[:, at].max(axis=1)
    return theta, gaps <= single.MATCH * almost_zero * se + 1e-9 * np.abs(target).max(axis=1)


def _solve(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """NaN for a singular matrix, where NumPy's own would raise an error for the whole batch."""
    is_regular = np.isfinite(np.linalg.slogdet(matrices)[1])[:, None, None]
    found = np.linalg.solve(np.where(is_regular, matrices, np.eye(matrices.shape[1])), right)
    return np.where(is_regular, found, np.nan)
