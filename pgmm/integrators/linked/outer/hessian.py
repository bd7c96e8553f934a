"""A Hessian in the parameters, and distances in the standard errors that it gives."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.structure.terms.dense_products import exceeds

_LEAST_INFORMATION = 1e-2  # that forward differences are trusted to measure
_NEGLIGIBLE_SHARE = 2e-3  # of the information, which changes a standard error by 0.1%
# Distances in standard errors: over which those change by under 1%; over which Newton's steps still
# converge quickly; and of a step that is among the last.
_SAME_POINT, _SAME_STEP, _LAST_STEP = 0.03, 0.5, 0.01


@dataclass(frozen=True, eq=False)
class Hessian:
    """The ``matrix`` at ``theta``, and the mode's derivative: ``drift`` (outer effect, parameter).

    Until it ``is_complete``, the coefficients' own block leaves out the log determinant.
    """

    theta: np.ndarray
    matrix: np.ndarray
    drift: np.ndarray
    is_complete: bool = False

    def is_measurable(self, which: np.ndarray) -> bool:
        """Whether it is far from flat in these coordinates, as it is not toward a limit."""
        return exceeds(-self.matrix[np.ix_(which, which)], _LEAST_INFORMATION)

    @cached_property
    def metric(self) -> np.ndarray:
        """The information. A flat direction counts as having a standard error of one."""
        if exceeds(-self.matrix, 1):
            return -self.matrix
        values, vectors = np.linalg.eigh(-self.matrix)
        return vectors * np.maximum(np.abs(values), 1) @ vectors.T

    @cached_property
    def _covariance(self) -> np.ndarray:
        return np.linalg.inv(self.metric)

    def serves(self, theta: np.ndarray, gradient: np.ndarray) -> bool:
        """Whether it will do at ``theta``: for a Newton step, or at a maximum for the errors."""
        is_last = self.decrement(gradient) < _LAST_STEP**2
        return self.is_near(theta, _SAME_POINT if is_last else _SAME_STEP)

    def is_near(self, theta: np.ndarray, distance: float = _SAME_POINT) -> bool:
        """Whether it was measured within so many standard errors of ``theta``."""
        step = theta - self.theta
        return bool(step @ self.metric @ step < distance**2)

    def decrement(self, gradient: np.ndarray) -> float:
        """The squared distance to the maximum."""
        return float(gradient @ self._covariance @ gradient)

    def largest_shift(self, gradient: np.ndarray) -> float:
        """How far adding this to the gradient would move a parameter."""
        shifts = self._covariance @ gradient / np.sqrt(self._covariance.diagonal())
        return float(np.abs(shifts).max(initial=0))


@dataclass(frozen=True, eq=False)
class Bend:
    """What the log determinant adds to the coefficients' Hessian, and its largest ``share``."""

    theta: np.ndarray
    matrix: np.ndarray
    share: float

    @classmethod
    def of(cls, theta: np.ndarray, matrix: np.ndarray, information: np.ndarray) -> Bend:
        """The share is of the information in any direction, and this norm bounds it."""
        try:
            return cls(theta, matrix, float(np.linalg.norm(np.linalg.solve(information, matrix))))
        except np.linalg.LinAlgError:
            return cls(theta, matrix, np.inf)

    def serves(self, here: Hessian) -> bool:
        """Over a standard error it changes by less than its own size."""
        return here.is_near(self.theta, min(_NEGLIGIBLE_SHARE / (self.share + 1e-300), 1.0))
