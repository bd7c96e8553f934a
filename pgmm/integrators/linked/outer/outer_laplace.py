"""Laplace's method on the outer effects: ``F - log det(-F'' / 2 pi) / 2`` at their mode.

The *quick* value takes the quick factor of the curvature. A better factor, and a subclass's draws,
add a *correction* to it. That is dear to find and hardly bends, so `refined` anchors it at one
point, near which it is continued along its gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.abilities import OuterModeIntegral
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.linked.factors.elimination import Factorise
from pgmm.integrators.linked.outer import hessian as hessians
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.hessian import Hessian
from pgmm.integrators.linked.outer.modes import Modes, Solved, laplace_values
from pgmm.integrators.linked.outer.newton import Mode
from pgmm.structure.structure import Structure

# All of these are in standard errors.
_SMALL_SHIFT = 0.3  # a correction that moves no estimate further leaves the Hessian as it is
_LONGEST_REACH = 1.0  # of a correction from its anchor
_REACH_TIMES_SHIFT = 0.01  # which bounds the error of continuing a correction along its gradient
# A Hessian that was measured elsewhere still serves within these distances.
_SAME_DIGITS = 1e-3  # for all the digits that differences have
_SAME_ERRORS = 0.03  # for standard errors to 1%
_SAME_STEP = 0.02  # for a Newton step, times the root of the effects: a few percent of an sd


def repeats(thetas: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct row with its places, so that its mode is found once."""
    distinct, which, counts = np.unique(thetas, axis=0, return_inverse=True, return_counts=True)
    return zip(distinct, np.split(np.argsort(which, stable=True), np.cumsum(counts)), strict=False)


def unknown_distribution(size: int) -> ConditionalDistribution:
    """That of effects that have no mode."""
    return ConditionalDistribution(np.full(size, np.nan), lambda a, b: np.full(len(a), np.nan))


@dataclass(frozen=True)
class Correction:
    """What is added to the quick ``values`` (cluster,) and ``scores`` (cluster, parameter)."""

    theta: np.ndarray
    values: np.ndarray
    scores: np.ndarray

    def at(self, theta: np.ndarray) -> np.ndarray:
        return self.values + self.scores @ (theta - self.theta)


@dataclass(frozen=True)
class Tangent:
    """A ``correction`` that holds within ``reach`` standard errors by the ``hessian``."""

    correction: Correction
    hessian: Hessian
    reach: float

    def covers(self, theta: np.ndarray) -> bool:
        return self.hessian.distance(theta - self.correction.theta) < self.reach


class OuterLaplace(OuterModeIntegral):
    """The value and its derivatives. A subclass says what the effects' distribution is.

    The Hessian is always that of the quick value.
    """

    def __init__(self, structure: Structure, modes: Modes, best: Factorise) -> None:
        super().__init__(structure)
        self.modes, self.best_factor, self.pattern = modes, best, modes.pattern
        self.anchor: Solved | None = None
        self._corrected: Correction | None = None  # the last that was worked out

    def _copy(self) -> Self:
        """To be given other settings."""
        other = copy(self)
        other.anchor = other._corrected = None
        vars(other).pop("tangent", None)
        return other

    @property
    def density(self) -> OuterDensity:
        return self.modes.density

    @property
    def is_quick(self) -> bool:
        """Whether there is no correction."""
        return self.best_factor is self.modes.factorise

    def coarse(self) -> Integral | None:
        if self.is_quick:
            return None
        other = self._copy()
        other.best_factor = self.modes.factorise
        return other

    def best(self, solved: Solved) -> Mode:
        """The mode with the best factor of its curvature, in place of the quick one."""
        if self.best_factor is self.modes.factorise:
            return solved.mode
        return solved.factored_by(self.best_factor)

    def best_values(self, solved: Solved) -> np.ndarray:
        """(cluster,)."""
        return laplace_values(self.best(solved))

    def best_scores(self, solved: Solved) -> tuple[np.ndarray, np.ndarray]:
        """The values, and their gradients (cluster, parameter)."""
        mode, jacobian = self.best(solved), self.structure.inputs.jacobian(solved.theta)
        scores = solved.quick_scores if mode is solved.mode else mode.laplace_scores(self.density)
        return laplace_values(mode), scores @ jacobian

    def best_mcse(self, solved: Solved) -> float:
        return self.best(solved).factor.mcse / 2

    def _quick_scores(self, solved: Solved) -> np.ndarray:
        return solved.quick_scores @ self.structure.inputs.jacobian(solved.theta)

    def _correction(self, solved: Solved) -> Correction:
        known = self._corrected
        if known is None or not np.array_equal(known.theta, solved.theta):
            values, scores = self.best_scores(solved)
            added = values - laplace_values(solved.mode), scores - self._quick_scores(solved)
            known = self._corrected = Correction(solved.theta, *added)
        return known

    def reach(self, shift: float) -> float:
        """How far from its anchor a correction is continued."""
        if not shift < _SMALL_SHIFT:
            return 0.0
        return min(_LONGEST_REACH, _REACH_TIMES_SHIFT / (shift + 1e-300))

    @cached_property
    @np.errstate(all="ignore")
    def tangent(self) -> Tangent | None:
        """The correction at the anchor."""
        with suppress(LinAlgError):
            if (anchor := self.anchor) is not None:
                correction, hessian = self._correction(anchor), self.hessian(anchor, _SAME_ERRORS)
                shift = hessian.largest_shift(correction.scores.sum(axis=0))
                return Tangent(correction, hessian, self.reach(shift))
        return None

    def is_anchored_near(self, theta: np.ndarray) -> bool:
        if self.anchor is None:
            return False
        is_anchor = np.array_equal(theta, self.anchor.theta)
        return is_anchor or (self.tangent is not None and self.tangent.covers(theta))

    def continued(self, theta: np.ndarray) -> Correction | None:
        """The anchor's correction, if it stands in for that at ``theta``."""
        if self.anchor is None or np.array_equal(theta, self.anchor.theta):
            return None
        return self.tangent.correction if self.tangent and self.tangent.covers(theta) else None

    def refined(self, theta: np.ndarray) -> Self:
        if self.is_quick or self.is_anchored_near(theta):
            return self
        if (solved := self.modes.solve(theta)) is None:
            return self
        other = self._copy()
        other.anchor, other._corrected = solved, self._corrected
        return other

    def values_at(self, solved: Solved) -> np.ndarray:
        if correction := self.continued(solved.theta):
            return laplace_values(solved.mode) + correction.at(solved.theta)
        return self.best_values(solved)

    @np.errstate(all="ignore")
    def values(self, thetas: np.ndarray) -> np.ndarray:
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        for row, theta in zip(values, thetas, strict=True):
            with suppress(LinAlgError):
                if solved := self.modes.solve(theta, keep=len(thetas) == 1):
                    row[:] = self.values_at(solved)
        return values

    @np.errstate(all="ignore")
    def _evaluate(self, theta: np.ndarray) -> tuple[Solved | None, np.ndarray, np.ndarray]:
        """The mode, the values (cluster,) and their gradients (cluster, parameter)."""
        with suppress(LinAlgError):
            if solved := self.modes.solve(theta):
                values, scores = laplace_values(solved.mode), self._quick_scores(solved)
                if self.is_quick:
                    return solved, values, scores
                added = self.continued(theta) or self._correction(solved)
                return solved, values + added.at(theta), scores + added.scores
        count = self.pattern.blocks
        return None, np.full(count, -np.inf), np.full((count, len(theta)), np.nan)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self._evaluate(theta)[2]

    def hessian(self, solved: Solved, within: float) -> Hessian:
        """A guide at this mode, or the last one if that is ``within`` so many standard errors."""
        known = self.modes.warm.hessian
        if known is None or not known.distance(solved.theta - known.solved.theta) <= within:
            known = self.modes.warm.hessian = hessians.guide(self.modes, solved)
        return known

    @np.errstate(all="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        solved, values, scores = self._evaluate(theta)
        value, gradient = float(values.sum()), scores.sum(axis=0)
        with suppress(LinAlgError):  # the curvature is all but singular
            if hessian and solved and np.isfinite(value):
                found = self.hessian(solved, _SAME_STEP * self.structure.effects.size**0.5)
                return Expansion(value, gradient, found.for_step(gradient))
        return Expansion(value, gradient)

    def bends_little(self, solved: Solved, found: Hessian) -> bool:
        """Whether the correction leaves the quick Hessian as it is."""
        if self.is_quick:
            return True
        added = self.continued(solved.theta) or self._correction(solved)
        return found.largest_shift(added.scores.sum(axis=0)) < _SMALL_SHIFT

    @np.errstate(all="ignore")
    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        with suppress(LinAlgError):
            if solved := self.modes.solve(theta):
                found = self.hessian(solved, _SAME_DIGITS if self.is_quick else _SAME_ERRORS)
                is_sound = hessians.is_measurable(found.matrix, ~self.structure.is_factor)
                if is_sound and self.bends_little(solved, found):
                    self.modes.warm.hessian = found = hessians.completed(found)
                    return found.matrix
        return None

    @np.errstate(all="ignore")
    def mcse(self, theta: np.ndarray) -> float:
        solved = self.anchor if self.continued(theta) else self.modes.solve(theta)
        return self.best_mcse(solved) if solved else 0.0

    @np.errstate(all="ignore")
    def information(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """That of ``F`` along the moving mode, without the log determinant's small part."""
        jacobian = self.structure.inputs.jacobian(theta)
        are_linear = hessians.linear_coefficients(self.modes, jacobian)[which].all()
        if (solved := self.modes.solve(theta)) is None:
            return super().information(theta, which)
        if not are_linear:  # as cutpoints are. `expand` may give the Hessian of a nearby point
            return -hessians.guide(self.modes, solved).matrix[np.ix_(which, which)]
        own = jacobian[self.density.layout.designed][:, which]
        return -own.T @ solved.profile[1] @ own

    @np.errstate(all="ignore")
    def information_gradient(self, theta: np.ndarray, axes: np.ndarray) -> np.ndarray | None:
        jacobian = self.structure.inputs.jacobian(theta)
        are_linear = hessians.linear_coefficients(self.modes, jacobian)[axes.any(axis=0)].all()
        if not are_linear or (solved := self.modes.solve(theta)) is None:
            return None
        moves, (point, factor) = (
            jacobian[self.density.layout.designed] @ axes.T,
            (solved.mode.point, solved.mode.factor),
        )
        total = self.density.profile_vjp(point, factor, moves, solved.profile[0] @ moves)
        return -2 * self.density.scores(point, total).sum(axis=0) @ jacobian
