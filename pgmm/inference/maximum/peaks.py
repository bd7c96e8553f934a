"""What the curvature at a peak says: how well each coordinate is determined, and what is suspect.

The arrays have a first axis of *members*: one for a fit, or many responses on one design. A fit
follows up each suspicion in `limits`. A batch hands such a response over to be fitted alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.inference.maximum.newton import Forecast
from pgmm.structure.factors import FreeFactor
from pgmm.structure.structure import Structure

SINGULAR = 1e-5  # an eigenvalue of the information, scaled to a unit diagonal
FAR_TRAVEL = 6  # in a transformed coordinate, after which rounding error may lead the search
_VAGUE = 8.0  # a standard error, in natural steps of its coordinate, that suggests no maximum
_FLAT = 1e-4  # the information on a unit change in the predictor
_SAME_COVARIANCE = 0.1  # as a share of it
_SAME_LOG = 0.3
_AT_EDGE = 5.0  # the travel of a log from which all points toward its edge are alike


@dataclass(frozen=True)
class Peaks:
    """``curvatures`` are the sizes of the Hessian's diagonal.

    They, and the ``covariance``, are zero for a coordinate that is held.
    """

    structure: Structure
    theta: np.ndarray
    value: np.ndarray
    covariance: np.ndarray
    curvatures: np.ndarray
    is_held: np.ndarray

    @cached_property
    def se(self) -> np.ndarray:
        return np.sqrt(np.einsum("rii->ri", self.covariance))

    @cached_property
    def least_se(self) -> np.ndarray:
        """The smallest standard error in the predictor's own unit, with all else held."""
        is_in_unit = self.structure.is_coefficient | self.structure.is_factor
        most = np.fmax.reduce(self.curvatures[:, is_in_unit], axis=1, initial=0)
        return np.where(most > 0, most, 1) ** -0.5

    @cached_property
    def row_noise(self) -> np.ndarray:
        """About how well one row determines its predictor: for a normal response, its sd."""
        return self.least_se * self.structure.rows**0.5

    @cached_property
    def travel(self) -> np.ndarray:
        """How far each free transformed coordinate has gone from the start."""
        is_free = self.structure.is_bounded & ~self.is_held
        return np.where(is_free, self.theta - self.structure.start, 0)

    def natural_step(self, factor: FreeFactor) -> np.ndarray:
        """A change in an entry of the factor that ought to matter."""
        return np.maximum(factor.size(self.theta), 0.6 * self.row_noise) / 2

    @cached_property
    def is_vague(self) -> np.ndarray:
        """Which transformed coordinates and entries of factors may have no estimate."""
        steps = np.where(self.structure.is_bounded, np.ones(self.theta.shape), np.inf)
        for factor in self.structure.free_factors.values():
            steps[:, factor.places] = self.natural_step(factor)[:, None]
        return self.se > _VAGUE * steps

    def includes(self, theta: np.ndarray, members: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Whether each point is, for all practical purposes, its member's peak."""
        return self.are_alike(theta, self.theta[members], members)

    def are_alike(
        self, theta: np.ndarray, peak: np.ndarray, members: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Whether each point has the variances of a ``peak``, as far as these data can tell."""
        start, resolution = self.structure.start, self.least_se[members] ** 2 / 4
        # A coordinate at its edge is the same once it has gone far the same way.
        progress = (theta - start) * np.sign(peak - start)
        has_followed = progress > np.minimum(np.abs(peak - start), _AT_EDGE) - _SAME_LOG
        is_near = np.abs(theta - peak) < _SAME_LOG
        is_same = is_near | (has_followed & (self.curvatures[members] < 1))
        are_alike = is_same[:, self.structure.is_bounded].all(axis=1)
        for factor in self.structure.free_factors.values():
            known = factor.covariance(peak)
            gap = np.abs(factor.covariance(theta) - known).max(axis=(-2, -1))
            are_alike &= gap <= _SAME_COVARIANCE * np.abs(known).max(axis=(-2, -1)) + resolution
        return are_alike

    def outranks(self, now: Forecast, members: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Whether each climb, if it is concave, is sure to end far below its member's peak."""
        return now.value + 3 * now.gain + 2 < self.value[members]


def flat_information(structure: Structure) -> float:
    """The information on the coefficients below which they may be separated.

    A unit step moves the few rows of a rare level far, so the bound grows with the rows.
    """
    return _FLAT * (1 + structure.rows / 10)
