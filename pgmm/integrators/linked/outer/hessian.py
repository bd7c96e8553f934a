"""The Hessian of Laplace's value in the parameters, by forward differences of its gradient.

The log determinant hardly bends in the regression coefficients. So a *guide* for a search takes
their block from ``F`` alone, which has a closed form, and a *complete* Hessian adds the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.differences import corrected
from pgmm.integrators.linked.outer.modes import Modes, Solved
from pgmm.structure.terms.dense_products import exceeds

_STEP = 1e-6
_FAR_OUT = 10.0  # a Newton decrement beyond which the likelihood is far from quadratic
_LEAST_INFORMATION = 1e-2  # that forward differences are trusted to measure


def is_measurable(matrix: np.ndarray, which: np.ndarray) -> bool:
    """Whether a Hessian is far from flat in these coordinates, as it is not toward a limit."""
    return exceeds(-matrix[np.ix_(which, which)], _LEAST_INFORMATION)


@dataclass(frozen=True, eq=False)
class Hessian:
    """The ``matrix`` at a mode, and distances in the standard errors that it gives."""

    modes: Modes
    solved: Solved
    matrix: np.ndarray
    is_linear: np.ndarray  # the coefficients that reach the rows through a design alone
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
        if gradient @ self.covariance @ gradient < _FAR_OUT:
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
    gradient = solved.quick_scores.sum(axis=0) @ jacobian
    for j in np.flatnonzero(~is_linear):
        moved, drift[:, j] = _moved(modes, solved, np.arange(len(matrix)) == j, None)
        matrix[j] = matrix[:, j] = (moved - gradient) / _STEP
    modes.warm.drift = drift
    return Hessian(modes, solved, matrix, is_linear, not is_linear.any())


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
        moved = np.array([_moved(modes, solved, step, drift @ step)[0] for step in steps])
        return (gradient - moved)[:, is_linear] * lengths / _STEP

    own = np.ix_(is_linear, is_linear)
    matrix[own] = -corrected(-matrix[own], times)
    return replace(known, matrix=matrix, is_complete=True)


def _moved(
    modes: Modes, solved: Solved, direction: np.ndarray, drift: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient a step along a ``direction``, and the mode's derivative in that.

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
    return there.laplace_scores(density).sum(axis=0) @ inputs.jacobian(theta), drift
