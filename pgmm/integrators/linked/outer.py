"""Laplace's method on the outer effects: ``F - log det(-F'' / 2 pi) / 2`` at their mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.linked.algebra import Algebra
from pgmm.integrators.linked.density import OuterDensity, Point
from pgmm.integrators.linked.factors import Factor
from pgmm.integrators.linked.mode import Mode, find_mode
from pgmm.structure.structure import Structure

_STEP = 1e-6  # of the forward differences of the gradient
_AT_MAXIMUM = 1e-8  # a Newton decrement at which the search is about to end
_FAR_OUT = 10.0  # one beyond which the likelihood is far from quadratic
_LEAST_INFORMATION = 1e-2  # that forward differences are trusted to measure
_SAME_CURVATURE = 1e-2  # a squared shift in standard errors, from a correction that hardly bends
_LONGEST_PREDICTION = 2.0  # in any effect


def repeats(thetas: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct row with its places, so that its mode is found once."""
    distinct, which, counts = np.unique(thetas, axis=0, return_inverse=True, return_counts=True)
    return zip(distinct, np.split(np.argsort(which, stable=True), np.cumsum(counts)), strict=False)


def unknown_distribution(size: int) -> ConditionalDistribution:
    """That of effects that have no mode."""
    return ConditionalDistribution(np.full(size, np.nan), lambda a, b: np.full(len(a), np.nan))


@dataclass(frozen=True, eq=False)
class Solved:
    """The mode of a ``density`` at ``theta``, and what has been worked out from it so far."""

    theta: np.ndarray
    density: OuterDensity
    algebra: Algebra
    mode: Mode

    @cached_property
    def best(self) -> Mode:
        """The mode with the best factor of its curvature, in place of the quick one."""
        if self.algebra.best is self.algebra.quick:
            return self.mode
        return replace(self.mode, factor=self.algebra.best(self.mode.point.curvature))

    @cached_property
    def quick_scores(self) -> np.ndarray:
        return laplace_scores(self.density, self.mode.point, self.mode.factor)

    @cached_property
    def profile(self) -> tuple[np.ndarray, np.ndarray]:
        return self.density.profile(self.mode.point, self.mode.factor)


def laplace_values(mode: Mode) -> np.ndarray:
    pattern = mode.point.curvature.pattern
    return mode.point.values + pattern.by_block(HALF_LOG_2PI - mode.factor.log_pivots / 2)


def laplace_scores(density: OuterDensity, point: Point, factor: Factor) -> np.ndarray:
    """(cluster, input)."""
    through, _ = density.through_mode(point, factor, factor.inverse(point.curvature.links))
    return density.scores(point, density.first_order(point) + through)


def skew(density: OuterDensity, mode: Mode) -> np.ndarray:
    """The leading term of the outer effects' mean less their mode."""
    inverse = mode.factor.inverse(mode.point.curvature.links)
    return density.through_mode(mode.point, mode.factor, inverse)[1]


class _Warm:
    """The last mode, and its derivative (effect, parameter). Related integrals share them."""

    solved: Solved | None = None
    drift: np.ndarray | None = None


class OuterLaplace(Integral):
    """The value and its derivatives. A subclass says what the effects' distribution is.

    The Hessian is always that of the quick factor, and of no draws.
    """

    tolerance = 1e-20  # the Newton decrement at the mode; the log determinant's error is its root

    def __init__(self, structure: Structure, density: OuterDensity, algebra: Algebra) -> None:
        super().__init__(structure)
        self.density, self.algebra, self.pattern = density, algebra, density.layout.pattern
        self._warm = _Warm()
        self._last: tuple[np.ndarray, Expansion] | None = None

    def _copy(self) -> Self:
        """To be given other settings. It shares the warm start."""
        other = copy(self)
        other._last = None
        return other

    def coarse(self) -> Integral | None:
        if self.algebra.best is self.algebra.quick:
            return None
        other = self._copy()
        other.algebra = Algebra(self.algebra.quick, self.algebra.quick)
        return other

    def cold_frames(self) -> np.ndarray | None:
        """Where the inner clusters' search starts without a warm start."""
        return None

    def solve(self, theta: np.ndarray, keep: bool = True) -> Solved | None:
        """The mode, if there is one. With ``keep`` the next search starts from it."""
        warm, density, algebra = self._warm.solved, self.density, self.algebra
        if warm and warm.density is density and np.array_equal(theta, warm.theta):
            if warm.algebra is not algebra:
                warm = self._warm.solved = replace(warm, algebra=algebra)
            return warm
        map, mode = density.layout.at(self.structure.inputs(theta)), None
        if warm:
            start, frames = self._predict(warm, theta), warm.mode.point.placed.frames
            mode = find_mode(density, algebra.quick, map, start, frames, self.tolerance)
        if mode is None:
            start, frames = self.structure.effects_start[self.pattern.outer], self.cold_frames()
            mode = find_mode(density, algebra.quick, map, start, frames, self.tolerance)
        if mode is None:
            return None
        solved = Solved(theta.copy(), density, algebra, mode)
        if keep or warm is None:
            self._warm.solved = solved
        return solved

    def _predict(self, warm: Solved, theta: np.ndarray) -> np.ndarray:
        if (drift := self._warm.drift) is None:
            return warm.mode.point.effects
        shift = drift @ (theta - warm.theta)
        return warm.mode.point.effects + shift / max(1, np.abs(shift).max() / _LONGEST_PREDICTION)

    def values_at(self, solved: Solved) -> np.ndarray:
        """(cluster,)."""
        return laplace_values(solved.best)

    def scores_at(self, solved: Solved) -> tuple[np.ndarray, np.ndarray]:
        """The values, and their gradients (cluster, input)."""
        best = solved.best
        if best is solved.mode:
            return laplace_values(best), solved.quick_scores
        return laplace_values(best), laplace_scores(self.density, best.point, best.factor)

    @np.errstate(all="ignore")
    def values(self, thetas: np.ndarray) -> np.ndarray:
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        for row, theta in zip(values, thetas, strict=True):
            with suppress(LinAlgError):
                if solved := self.solve(theta, keep=len(thetas) == 1):
                    row[:] = self.values_at(solved)
        return values

    @np.errstate(all="ignore")
    def scores(self, theta: np.ndarray) -> np.ndarray:
        if (solved := self.solve(theta)) is None:
            return np.full((self.pattern.blocks, len(theta)), np.nan)
        return self.scores_at(solved)[1] @ self.structure.inputs.jacobian(theta)

    @np.errstate(all="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        last = self._last
        found = last[1] if last and np.array_equal(last[0], theta) else self._first_order(theta)
        if hessian and found.hessian is None and np.isfinite(found.value):
            solved = self.solve(theta)
            assert solved is not None
            matrix, exact = self._hessian(solved, found.gradient)
            found = replace(found, hessian=matrix, exact=exact)
        self._last = theta.copy(), found
        return found

    def _first_order(self, theta: np.ndarray) -> Expansion:
        with suppress(LinAlgError):
            if solved := self.solve(theta):
                values, scores = self.scores_at(solved)
                gradient = scores.sum(axis=0) @ self.structure.inputs.jacobian(theta)
                return Expansion(float(values.sum()), gradient)
        return Expansion(-np.inf, np.full(len(theta), np.nan))

    def _is_linear(self, jacobian: np.ndarray) -> np.ndarray:
        """The coefficients that reach the rows through a design alone."""
        return self.structure.is_coefficient & ~jacobian[: self.structure.inputs.scalars].any(
            axis=0
        )

    @np.errstate(all="ignore")
    def information(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """That of ``F`` along the moving mode, without the log determinant's small part."""
        jacobian = self.structure.inputs.jacobian(theta)
        if not self._is_linear(jacobian)[which].all() or (solved := self.solve(theta)) is None:
            return super().information(theta, which)
        own = jacobian[self.structure.inputs.scalars :, which]
        return -own.T @ solved.profile[1] @ own

    def _hessian(self, solved: Solved, gradient: np.ndarray) -> tuple[np.ndarray, bool]:
        """The Hessian, by forward differences of the gradient, and whether it is exact.

        The log determinant hardly bends in the regression coefficients. So their columns are those
        of ``F`` alone until the maximum is reached.
        """
        jacobian = self.structure.inputs.jacobian(solved.theta)
        of_designs, is_linear = jacobian[self.structure.inputs.scalars :], self._is_linear(jacobian)
        drift, hessian = (
            solved.profile[0] @ of_designs,
            of_designs.T @ solved.profile[1] @ of_designs,
        )
        quick = solved.quick_scores.sum(axis=0) @ jacobian

        def fill(columns: np.ndarray) -> None:
            for j in np.flatnonzero(columns):
                moved, drift[:, j] = self._moved(solved, j, drift[:, j] if is_linear[j] else None)
                hessian[j] = hessian[:, j] = (moved - quick) / _STEP

        try:
            fill(~is_linear)
            self._warm.drift = drift
            values, vectors = np.linalg.eigh(-hessian)
            decrement, shift = (
                (x @ vectors) ** 2 @ (1 / np.abs(values)) for x in (gradient, gradient - quick)
            )
            if decrement > _FAR_OUT:
                # Out here the mixed terms all but cancel the others, and would make the step wild.
                hessian[is_linear != is_linear[:, None]] = 0
            is_measurable = values[0] > _LEAST_INFORMATION and shift < _SAME_CURVATURE
            if exact := bool(is_measurable and decrement < _AT_MAXIMUM):
                fill(is_linear)
        except LinAlgError:
            return hessian, False
        return hessian, exact

    def _moved(
        self, solved: Solved, j: np.intp, drift: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The quick gradient a step along a parameter, and the mode's derivative in that.

        The mode's first-order move is enough for a difference, which saves searching for it.
        """
        density, inputs, here = self.density, self.structure.inputs, solved.mode.point
        theta = solved.theta + _STEP * (np.arange(len(solved.theta)) == j)
        map = density.layout.at(inputs(theta))
        if drift is None:
            change = density.slope(map, here.effects, here.placed.frames) - here.slope
            drift = solved.mode.factor.solve(change[:, None] / _STEP)[:, 0]
        there = density.at(map, here.effects + _STEP * drift, here.placed.frames)
        scores = laplace_scores(density, there, self.algebra.quick(there.curvature))
        return scores.sum(axis=0) @ inputs.jacobian(theta), drift
