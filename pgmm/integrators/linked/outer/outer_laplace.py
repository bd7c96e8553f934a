"""Laplace's method on the outer effects: ``F - log det(-F'' / 2 pi) / 2`` at their mode."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.differences import corrected
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.linked.factors.elimination import Factorise
from pgmm.integrators.linked.factors.selection import Algebra
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.offsets.linear_map import LinearMap
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.hessian import Bend, Hessian
from pgmm.integrators.linked.outer.newton import Mode, RecordedSearch, Start, search
from pgmm.structure.structure import Structure

_STEP = 1e-6  # of the forward differences of the gradient
_AT_MAXIMUM = 1e-8  # a Newton decrement at which the search is about to end
_CLOSE = 2.0  # one from which it would replace a Hessian that is not exact by its own guess
_FAR_OUT = 10.0  # one beyond which the likelihood is far from quadratic
# A correction that moves an estimate by some part of a standard error changes that by a far smaller
# part. Up to this shift the change is ignored, and the correction is extended along its gradient.
_SAME_CURVATURE = 0.3
_LONGEST_EXTENSION = 1.0  # in standard errors
_EXTENSION_ERROR = 0.01  # the shift times the length of the extension, which bounds its error
_SAME_DIGITS = 1e-3  # standard errors, over which a Hessian keeps four digits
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
    mode: Mode
    _others: dict[Factorise, Mode] = field(default_factory=dict)

    def factored_by(self, factorise: Factorise) -> Mode:
        if factorise not in self._others:
            self._others[factorise] = Mode(self.mode.point, factorise(self.mode.point.curvature))
        return self._others[factorise]

    @cached_property
    def quick_scores(self) -> np.ndarray:
        return self.mode.laplace_scores(self.density)

    @cached_property
    def profile(self) -> tuple[np.ndarray, np.ndarray]:
        return self.density.profile(self.mode.point, self.mode.factor)


def laplace_values(mode: Mode) -> np.ndarray:
    pattern = mode.point.curvature.pattern
    return mode.point.values + pattern.by_block(HALF_LOG_2PI - mode.factor.log_pivots / 2)


def skew(density: OuterDensity, mode: Mode) -> np.ndarray:
    """The leading term of the outer effects' mean less their mode."""
    inverse = mode.factor.inverse(mode.point.curvature.links)
    return density.through_mode(mode.point, mode.factor, inverse)[1]


@dataclass(frozen=True)
class _Start:
    """Where a search for the mode starts: outer effects, and the inner clusters' frames."""

    theta: np.ndarray
    effects: np.ndarray
    frames: np.ndarray | None


class _Memory:
    """The last mode, Hessian and routines. Related integrals share them."""

    solved: Solved | None = None
    start: _Start | None = None
    hessian: Hessian | None = None
    bend: Bend | None = None
    compiled: Mapping[tuple[OuterDensity, Ordered], RecordedSearch] = {}


@dataclass(frozen=True)
class _Evaluated:
    """Values (cluster,), their gradients (cluster, parameter), and the total."""

    theta: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    total: Expansion


@dataclass(frozen=True)
class _Correction:
    """What the best factor and the draws add to the quick values, where that hardly bends.

    It is dear to find, so it is extended along its gradient for a small part of a standard error.
    """

    theta: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    metric: np.ndarray  # in which that part is a unit of length
    mcse: float

    def covers(self, theta: np.ndarray) -> bool:
        step = theta - self.theta
        return bool(step @ self.metric @ step < 1)

    def at(self, theta: np.ndarray) -> np.ndarray:
        return self.values + self.scores @ (theta - self.theta)


class OuterLaplace(Integral):
    """The value and its derivatives. A subclass says what the effects' distribution is.

    The Hessian is always that of the *quick* values, which take the quick factor and no draws.
    """

    tolerance = 1e-20  # the Newton decrement at the mode; the log determinant's error is its root

    def __init__(self, structure: Structure, density: OuterDensity, algebra: Algebra) -> None:
        super().__init__(structure)
        self.density, self.algebra, self.pattern = density, algebra, density.layout.pattern
        self._memory = _Memory()
        self._last: _Evaluated | None = None
        self._correction: _Correction | None = None

    def _copy(self) -> Self:
        """To be given other settings."""
        other = copy(self)
        other._last = other._correction = None
        return other

    @property
    def is_quick(self) -> bool:
        return self.algebra.best is self.algebra.quick

    def coarse(self) -> Integral | None:
        if self.is_quick:
            return None
        other = self._copy()
        other.algebra = Algebra(self.algebra.quick, self.algebra.quick)
        return other

    def frames_at(self, effects: np.ndarray) -> np.ndarray | None:
        """Frames at the inner ones among all ``effects``."""
        return None

    def start_at(self, theta: np.ndarray, outer: np.ndarray, frames: np.ndarray | None) -> None:
        """Let the next search for the mode start from these outer effects and inner frames."""
        self._memory.start = _Start(theta, outer, frames)

    def search(
        self, map: LinearMap, start: np.ndarray, frames: np.ndarray | None, tolerance: float
    ) -> Mode | None:
        density, quick = self.density, self.algebra.quick
        begin = Start(start, frames, np.array([tolerance]))
        if isinstance(quick, Ordered) and not self.pattern.has_fields:
            if (key := (density, quick)) not in (known := self._memory.compiled):
                known = self._memory.compiled = {key: RecordedSearch(density, quick)}
            mode, is_found = known[key](map, begin)
        else:
            with np.errstate(all="ignore"):
                mode, is_found = search(density, quick, map, begin)
        return mode if is_found[0] else None

    def find_mode(self, theta: np.ndarray, tolerance: float) -> Mode | None:
        map = self.density.layout.at(self.structure.inputs(theta))
        if (start := self._memory.start) is not None:
            effects = start.effects
            if (known := self._memory.hessian) is not None:
                shift = known.drift @ (theta - start.theta)
                effects = effects + shift / max(1, np.abs(shift).max() / _LONGEST_PREDICTION)
            if mode := self.search(map, effects, start.frames, tolerance):
                return mode
        cold = self.structure.effects_start
        return self.search(map, cold[self.pattern.outer], self.frames_at(cold), tolerance)

    def solve(self, theta: np.ndarray, keep: bool = True) -> Solved | None:
        """The mode, if there is one. With ``keep`` the next search starts from it."""
        solved = self._memory.solved
        if not (solved and solved.density is self.density and np.array_equal(theta, solved.theta)):
            if (mode := self.find_mode(theta, self.tolerance)) is None:
                return None
            solved = Solved(theta.copy(), self.density, mode)
        if keep or self._memory.solved is None:
            self._memory.solved, point = solved, solved.mode.point
            self.start_at(solved.theta, point.effects, point.placed.frames)
        return solved

    def last_solved(self) -> Solved | None:
        """The mode from which the next search would start."""
        start = self._memory.start
        return self.solve(self.structure.start if start is None else start.theta)

    def best(self, solved: Solved) -> Mode:
        """The mode with the best factor of its curvature, in place of the quick one."""
        if self.algebra.best is self.algebra.quick:
            return solved.mode
        return solved.factored_by(self.algebra.best)

    def best_values(self, solved: Solved) -> np.ndarray:
        """(cluster,)."""
        return laplace_values(self.best(solved))

    def best_scores(self, solved: Solved) -> tuple[np.ndarray, np.ndarray]:
        """The values, and their gradients (cluster, input)."""
        mode = self.best(solved)
        scores = solved.quick_scores if mode is solved.mode else mode.laplace_scores(self.density)
        return laplace_values(mode), scores

    def _correction_at(self, theta: np.ndarray) -> _Correction | None:
        correction = self._correction
        return correction if correction and correction.covers(theta) else None

    def values_at(self, solved: Solved) -> np.ndarray:
        if correction := self._correction_at(solved.theta):
            return laplace_values(solved.mode) + correction.at(solved.theta)
        return self.best_values(solved)

    @np.errstate(all="ignore")
    def values(self, thetas: np.ndarray) -> np.ndarray:
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        for row, theta in zip(values, thetas, strict=True):
            with suppress(LinAlgError):
                if solved := self.solve(theta, keep=len(thetas) == 1):
                    row[:] = self.values_at(solved)
        return values

    def _evaluate(self, theta: np.ndarray) -> _Evaluated:
        if (last := self._last) is not None and np.array_equal(last.theta, theta):
            return last
        count, jacobian = self.pattern.blocks, self.structure.inputs.jacobian(theta)
        values, scores = np.full(count, -np.inf), np.full((count, len(theta)), np.nan)
        with np.errstate(all="ignore"), suppress(LinAlgError):
            solved, correction = self.solve(theta), self._correction_at(theta)
            if solved and correction:
                values, scores = (
                    self.values_at(solved),
                    solved.quick_scores @ jacobian + correction.scores,
                )
            elif solved:
                values, of_inputs = self.best_scores(solved)
                scores = of_inputs @ jacobian
        total = Expansion(float(values.sum()), scores.sum(axis=0))
        self._last = last = _Evaluated(theta.copy(), values, scores, total)
        return last

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self._evaluate(theta).scores

    @np.errstate(all="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        found = self._evaluate(theta)
        is_wanted = hessian and found.total.hessian is None and np.isfinite(found.total.value)
        if is_wanted and (solved := self.solve(theta)):
            try:
                matrix, exact = self._hessian(solved, found)
            except LinAlgError:  # the curvature is all but singular
                return found.total
            self._last = found = replace(
                found, total=replace(found.total, hessian=matrix, exact=exact)
            )
        return found.total

    @np.errstate(all="ignore")
    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        found = self._evaluate(theta)
        with suppress(LinAlgError):
            if np.isfinite(found.total.value) and (solved := self.solve(theta)):
                matrix, is_exact = self._hessian(solved, found, is_last=True)
                return matrix if is_exact else None
        return None

    @np.errstate(all="ignore")
    def mcse(self, theta: np.ndarray) -> float:
        if (known := self._correction_at(theta)) is not None:
            return known.mcse
        solved = self.solve(theta)
        return self.best_mcse(solved) if solved else 0.0

    def best_mcse(self, solved: Solved) -> float:
        return self.best(solved).factor.mcse / 2

    def _is_linear(self, jacobian: np.ndarray) -> np.ndarray:
        """The coefficients that reach the rows through a design alone."""
        is_nonlinear = jacobian[~self.density.layout.is_linear].any(axis=0)
        return self.structure.is_coefficient & ~is_nonlinear

    @np.errstate(all="ignore")
    def information(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """That of ``F`` along the moving mode, without the log determinant's small part."""
        jacobian = self.structure.inputs.jacobian(theta)
        if not self._is_linear(jacobian)[which].all() or (solved := self.solve(theta)) is None:
            return super().information(theta, which)
        own = jacobian[self.density.layout.designed][:, which]
        return -own.T @ solved.profile[1] @ own

    def _hessian(
        self, solved: Solved, found: _Evaluated, is_last: bool = False
    ) -> tuple[np.ndarray, bool]:
        """The Hessian, and whether it is exact.

        The log determinant hardly bends in the regression coefficients. So their columns are those
        of ``F`` alone until the maximum is reached, or is close if they are at most half the work.
        """
        jacobian = self.structure.inputs.jacobian(solved.theta)
        is_linear, known = self._is_linear(jacobian), self._memory.hessian
        # After a search on the quick values, most steps are too short to need a new Hessian.
        if known is None or not (
            known.is_near(solved.theta, _SAME_DIGITS)
            if self.is_quick
            else known.serves(solved.theta, found.total.gradient * (not is_last))
        ):
            own = jacobian[self.density.layout.designed]
            drift, matrix = solved.profile[0] @ own, own.T @ solved.profile[1] @ own
            known = self._differenced(solved, Hessian(solved.theta, matrix, drift), ~is_linear)
        decrement = known.decrement(found.total.gradient)
        if decrement > _FAR_OUT:
            # Out here the mixed terms all but cancel the others, and would make the step wild.
            return np.where(is_linear == is_linear[:, None], known.matrix, 0), False
        added = found.scores - solved.quick_scores @ jacobian
        if not (shift := known.largest_shift(added.sum(axis=0))) < _SAME_CURVATURE:
            return known.matrix, False
        if not self.is_quick and not self._correction_at(found.theta):
            radius = min(_LONGEST_EXTENSION, _EXTENSION_ERROR / (shift + 1e-300))
            gap, metric = found.values - laplace_values(solved.mode), known.metric / radius**2
            self._correction = _Correction(found.theta, gap, added, metric, self.best_mcse(solved))
        is_cheap = is_linear.sum() <= (~is_linear).sum()
        is_near = (
            is_last or decrement < (_CLOSE if is_cheap else _AT_MAXIMUM) or not is_linear.any()
        )
        is_measured = known.is_near(solved.theta) and known.is_measurable(~self.structure.is_factor)
        is_exact = bool(is_near and is_measured)
        if is_exact and not known.is_complete:
            known = self._completed(solved, known, is_linear)
        return known.matrix, is_exact

    def _differenced(self, solved: Solved, guide: Hessian, columns: np.ndarray) -> Hessian:
        """The ``guide``, with these columns from forward differences of the quick gradient."""
        gradient, matrix, drift = (
            self._quick_gradient(solved),
            guide.matrix.copy(),
            guide.drift.copy(),
        )
        for j in np.flatnonzero(columns):
            moved, drift[:, j] = self._moved(solved, np.arange(len(matrix)) == j, None)
            matrix[j] = matrix[:, j] = (moved - gradient) / _STEP
        self._memory.hessian = result = replace(guide, matrix=matrix, drift=drift)
        return result

    def _completed(self, solved: Solved, guide: Hessian, is_linear: np.ndarray) -> Hessian:
        """The ``guide``, with the log determinant in the coefficients' own block too."""
        gradient, jacobian = (
            self._quick_gradient(solved),
            self.structure.inputs.jacobian(solved.theta),
        )
        drift = solved.profile[0] @ jacobian[self.density.layout.designed]
        matrix, own = guide.matrix.copy(), np.ix_(is_linear, is_linear)

        def times(rows: np.ndarray) -> np.ndarray:
            """The information times each row."""
            lengths, steps = (
                np.linalg.norm(rows, axis=1)[:, None],
                np.zeros((len(rows), len(matrix))),
            )
            steps[:, is_linear] = rows / lengths
            moved = np.reshape([self._moved(solved, x, drift @ x)[0] for x in steps], steps.shape)
            return (gradient - moved)[:, is_linear] * lengths / _STEP

        if not ((bend := self._memory.bend) and bend.serves(guide)):
            added = -corrected(-matrix[own], times) - matrix[own]
            bend = self._memory.bend = Bend.of(guide.theta, added, -matrix[own])
        matrix[own] += bend.matrix
        self._memory.hessian = result = replace(guide, matrix=matrix, is_complete=True)
        return result

    def _quick_gradient(self, solved: Solved) -> np.ndarray:
        return solved.quick_scores.sum(axis=0) @ self.structure.inputs.jacobian(solved.theta)

    def _moved(
        self, solved: Solved, direction: np.ndarray, drift: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The quick gradient a step along a ``direction``, and the mode's derivative in that.

        The mode's first-order move is enough for a difference, which saves searching for it.
        """
        density, inputs, here = self.density, self.structure.inputs, solved.mode.point
        theta = solved.theta + _STEP * direction
        map = density.layout.at(inputs(theta))
        if drift is None:
            change = density.slope(map, here.effects, here.placed.frames) - here.slope
            drift = solved.mode.factor.solve(change[:, None] / _STEP)[:, 0]
        there = self.search(map, here.effects + _STEP * drift, here.placed.frames, np.inf)
        if there is None:
            raise LinAlgError
        return there.laplace_scores(density).sum(axis=0) @ inputs.jacobian(theta), drift
