"""From the maxima of many responses, in the search's coordinates, to the model's own variables."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.differences import RELATIVE_STEP, jacobians
from pgmm.inference.many.newton import Points
from pgmm.inference.many.outcomes import Outcomes
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.maximum.verdict import ends_reached, is_tied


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
        signs, peaks = space.signs(points.theta), points.peaks(space.structure)
        theta, is_reached = space.each_to_own(points.theta, peaks.least_se)
        back = space.derivative(theta) * signs[:, None]
        reached = outcomes.values(theta)
        jacobian = jacobians(outcomes.values, theta, RELATIVE_STEP) @ back
        values, has_no_se = reached.copy(), np.zeros(reached.shape, bool)
        if points.is_held.any():
            se = np.linalg.norm(jacobian @ points.axes.mT, axis=-1)
            stand_in = space.from_own(theta) * signs
        for factor in space.factors:
            is_zero = points.is_held & np.isin(np.arange(theta.shape[1]), factor.places)
            if not len(rows := np.flatnonzero(is_zero.any(axis=1))):
                continue
            inward = stand_in[rows] * is_zero[rows]
            halfway = outcomes.values(theta[rows] + (back[rows] @ inward[..., None])[..., 0] / 2)
            has_ended, ends = ends_reached(reached[rows], halfway, outcomes.supports)
            values[rows] = np.where(has_ended, ends, values[rows])
            moves = jacobian[rows] * (is_zero[rows] * np.abs(inward).max(axis=1)[:, None])[:, None]
            has_no_se[rows] |= has_ended | is_tied(moves, se[rows], outcomes.supports)
        return cls(values, jacobian, has_no_se, is_reached, theta, back)
