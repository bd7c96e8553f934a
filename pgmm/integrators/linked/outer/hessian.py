"""The Hessian of Laplace's value in the parameters, by forward differences of its gradient.

The log determinant hardly bends in the regression coefficients. So a *guide* for a search takes
their block from ``F`` alone, which has a closed form, and a *complete* Hessian adds the rest.
A guide also takes the average information for the sds of smooths, which needs no further mode.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.differences import corrected, forward_jacobian
from pgmm.integrators.base import Integral
from pgmm.integrators.factor_curvature import factor_curvature
from pgmm.integrators.linked.outer.modes import Modes, Solved
from pgmm.structure.factors import MANY_SDS
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import exceeds

_STEP = 1e-6
_FAR_OUT = 10.0  # a Newton decrement beyond which the likelihood is far from quadratic
_FAR_OUT_PER_EFFECT = 0.05  # the same for large data, whose standard errors are short
_LEAST_INFORMATION = 1e-2  # that forward differences are trusted to measure


def is_measurable(matrix: np.ndarray, which: np.ndarray) -> bool:
    """Whether a Hessian is far from flat in these coordinates, as it is not toward a limit."""
    return exceeds(-matrix[np.ix_(which, which)], _LEAST_INFORMATION)


def hessian_by_gradients(integral: Integral, theta: np.ndarray) -> np.ndarray | None:
    """The gradient is exact, so forward differences do, unless a direction is all but flat."""
    matrix = forward_jacobian(integral.gradients, theta, _STEP * np.eye(len(theta))) / _STEP
    matrix = (matrix + matrix.T) / 2
    is_sound = np.isfinite(matrix).all() and is_measurable(matrix, ~integral.structure.is_factor)
    return matrix if is_sound else None


@dataclass(frozen=True, eq=False)
class Hessian:
    """The ``matrix`` at a mode, and distances in the standard errors that it gives."""

    modes: Modes
    solved: Solved
    matrix: np.ndarray
    is_linear: np.ndarray  # the coefficients that reach the rows through a design alone
    is_averaged: np.ndarray  # the sds whose columns are those of the average information
    is_complete: bool

    @cached_property
    def metric(self) -> np.ndarray:
        """The information. A flat direction counts as having a standard error of one."""
        if exceeds(-self.matrix, 1):
            return -self.matrix
        values, vectors = np.linalg.eigh(-self.matrix)
        return vectors * np.maximum(np.abs(values), 1) @ vectors.T

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.linalg.inv(self.metric)

    def distance(self, step: np.ndarray) -> float:
        return float(np.sqrt(step @ self.metric @ step))

    def for_step(self, gradient: np.ndarray) -> np.ndarray:
        """Far from the maximum the mixed terms all but cancel the others, and make a step wild."""
        far_out = max(_FAR_OUT, _FAR_OUT_PER_EFFECT * self.modes.structure.effects.size)
        if gradient @ self.covariance @ gradient < far_out:
            return self.matrix
        return np.where(self.is_linear == self.is_linear[:, None], self.matrix, 0)

    def largest_shift(self, gradient: np.ndarray) -> float:
        """How far adding this to the gradient would move a parameter."""
        shifts = self.covariance @ gradient / np.sqrt(self.covariance.diagonal())
        return float(np.abs(shifts).max(initial=0))


def linear_coefficients(modes: Modes, jacobian: np.ndarray) -> np.ndarray:
    is_nonlinear = jacobian[~modes.density.layout.is_linear].any(axis=0)
    return modes.structure.is_coefficient & ~is_nonlinear


def guide(modes: Modes, solved: Solved) -> Hessian:
    jacobian = modes.structure.inputs.jacobian(solved.theta)
    is_linear, own = linear_coefficients(modes, jacobian), jacobian[modes.density.layout.designed]
    drift, matrix = solved.profile[0] @ own, own.T @ solved.profile[1] @ own
    if (is_averaged := _averaged_sds(modes.structure)).any():
        _average(modes, solved, is_averaged, matrix, drift)
        gradient = solved.quick_scores.sum(axis=0) @ jacobian
        matrix += is_averaged * factor_curvature(modes.structure, solved.theta, gradient)
        # An sd of zero has no mixed derivatives, so one step measures the curvature of all such.
        if (is_zero := is_averaged & (solved.theta == 0)).any():
            moved = _moved(modes, solved, is_zero, None)
            matrix[is_zero, is_zero] = (moved - gradient)[is_zero] / _STEP
    _difference(modes, solved, ~is_linear & ~is_averaged, matrix)
    return Hessian(
        modes, solved, matrix, is_linear, is_averaged, not (is_linear | is_averaged).any()
    )


def _averaged_sds(structure: Structure) -> np.ndarray:
    """The one sd of a smooth, or of effects with a precision; and any sd that is one of many."""
    found = np.zeros(len(structure.start), bool)
    single = [factor for factor in structure.free_factors.values() if len(factor.places) == 1]
    for factor in single:
        if len(single) >= MANY_SDS or not structure.has_independent_levels(factor.block):
            found[factor.places] = True
    return found


def _average(
    modes: Modes, solved: Solved, which: np.ndarray, matrix: np.ndarray, drift: np.ndarray
) -> None:
    """Fill in some sds' columns by the average information of the working linear model.

    An sd moves the offsets as a covariate would, and has twice that covariate's information.
    """
    layout, inputs = modes.density.layout, modes.structure.inputs
    point, factor = solved.mode.point, solved.mode.factor
    maps = [layout.at(inputs(solved.theta + unit)) for unit in np.eye(len(which))[which]]
    moves = np.array([x.z @ point.effects for x in maps]) - point.map.z @ point.effects
    bent = layout.kernel.times_curvature(point.placed, point.rows, moves).T
    cross = point.map.z_transposed @ bent
    own = factor.solve(cross)
    mixed = (
        inputs.jacobian(solved.theta)[layout.designed].T @ (layout.design @ bent) + drift.T @ cross
    )
    explained = mixed.T @ np.linalg.lstsq(matrix, mixed)[0]  # by the coefficients
    matrix[:, which], matrix[which] = 2 * mixed, 2 * mixed.T
    matrix[np.ix_(which, which)] = 2 * (moves @ bent + cross.T @ own + explained)


def _difference(modes: Modes, solved: Solved, which: np.ndarray, matrix: np.ndarray) -> None:
    """Fill in some columns by differences."""
    gradient = solved.quick_scores.sum(axis=0) @ modes.structure.inputs.jacobian(solved.theta)
    for j in np.flatnonzero(which):
        moved = _moved(modes, solved, np.arange(len(matrix)) == j, None)
        matrix[j] = matrix[:, j] = (moved - gradient) / _STEP


def completed(known: Hessian) -> Hessian:
    """With the log determinant in the coefficients' own block too."""
    if known.is_complete:
        return known
    modes, solved, is_linear = known.modes, known.solved, known.is_linear
    matrix = known.matrix.copy()
    jacobian = modes.structure.inputs.jacobian(solved.theta)
    gradient = solved.quick_scores.sum(axis=0) @ jacobian
    drift = solved.profile[0] @ jacobian[modes.density.layout.designed]

    def times(rows: np.ndarray) -> np.ndarray:
        """The information times each row."""
        lengths, steps = np.linalg.norm(rows, axis=1)[:, None], np.zeros((len(rows), len(matrix)))
        steps[:, is_linear] = rows / lengths
        moved = np.array([_moved(modes, solved, step, drift @ step) for step in steps])
        return (gradient - moved)[:, is_linear] * lengths / _STEP

    _difference(modes, solved, known.is_averaged, matrix)
    if is_linear.any():
        own = np.ix_(is_linear, is_linear)
        matrix[own] = -corrected(-matrix[own], times)
    return replace(known, matrix=matrix, is_complete=True)


def _moved(
    modes: Modes, solved: Solved, direction: np.ndarray, drift: np.ndarray | None
) -> np.ndarray:
    """The gradient a step along a ``direction``, in which the mode's derivative is ``drift``.

    The mode's first-order move is enough for a difference, which saves searching for it.
    """
    density, inputs, here = modes.density, modes.structure.inputs, solved.mode.point
    theta = solved.theta + _STEP * direction
    map = density.layout.at(inputs(theta))
    if drift is None:
        change = density.slope(map, here.effects, here.placed.frames) - here.slope
        drift = solved.mode.factor.solve(change[:, None] / _STEP)[:, 0]
    there = modes.search(map, here.effects + _STEP * drift, here.placed.frames, np.inf)
    if there is None:
        raise LinAlgError
    return there.laplace_scores(density).sum(axis=0) @ inputs.jacobian(theta)
