"""The outer effects' mode at given parameters, searched for from the last one that was found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.linked.factors.elimination import Factorise
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.offsets.linear_map import LinearMap
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.newton import Mode, RecordedSearch, Start, search
from pgmm.structure.structure import Structure

if TYPE_CHECKING:
    from pgmm.integrators.linked.outer.hessian import Hessian


@dataclass(frozen=True, eq=False)
class Solved:
    """The mode of a ``density`` at ``theta``, and what has been worked out from it so far."""

    theta: np.ndarray
    density: OuterDensity
    mode: Mode
    _known: dict[Any, Any] = field(default_factory=dict)

    def derived[T](self, make: Callable[[OuterDensity, Mode], T]) -> T:
        if make not in self._known:
            self._known[make] = make(self.density, self.mode)
        return self._known[make]

    def factored_by(self, factorise: Factorise) -> Mode:
        if factorise not in self._known:
            self._known[factorise] = Mode(self.mode.point, factorise(self.mode.point.curvature))
        return self._known[factorise]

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


@dataclass
class WarmStart:
    """Where the last search ended. It only saves time, so related integrals share one."""

    last: tuple[np.ndarray, np.ndarray, np.ndarray | None] | None = None  # theta, effects, frames
    hessian: Hessian | None = None
    modes: Modes | None = None  # by the last rules


class Modes:
    """Finds the modes of one ``density``, to within the Newton decrement ``tolerance``."""

    def __init__(
        self,
        structure: Structure,
        density: OuterDensity,
        factorise: Factorise,
        tolerance: float,
        warm: WarmStart | None = None,
    ) -> None:
        self.structure, self.density, self.factorise = structure, density, factorise
        self.tolerance, self.pattern = tolerance, density.layout.pattern
        self.warm = warm or WarmStart()
        self._solved: Solved | None = None

    def of(self, density: OuterDensity) -> Modes:
        """For the same model by other rules. A fit's exact integral repeats its quick one's."""
        known = self.warm.modes
        if known is None or not known.density.has_rules_of(density):
            known = Modes(self.structure, density, self.factorise, self.tolerance, self.warm)
        self.warm.modes = known
        return known

    @cached_property
    def _recorded(self) -> RecordedSearch | None:
        if not isinstance(self.factorise, Ordered) or self.pattern.has_fields:
            return None
        if self.factorise not in (known := self.density.searches):
            known[self.factorise] = RecordedSearch(self.density, self.factorise)
        return known[self.factorise]

    @np.errstate(all="ignore")
    def search(
        self, map: LinearMap, effects: np.ndarray, frames: np.ndarray | None, tolerance: float
    ) -> Mode | None:
        """From these outer ``effects`` and inner ``frames``."""
        start = Start(effects, frames, np.array([tolerance]))
        if self._recorded:
            mode, is_found = self._recorded(map, start)
        else:
            mode, is_found = search(self.density, self.factorise, map, start)
        return mode if is_found[0] else None

    def split(self, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The outer ones among all ``effects``, and frames at the inner ones."""
        inner, kernel, frames = self.pattern.inner, self.density.kernel, None
        if inner.count:
            own, centres = inner.of >= 0, np.zeros((1, kernel.packs.count, inner.dimension))
            centres[0, inner.of[own], inner.slot[own]] = effects[own]
            frames = kernel.frames(centres)
        return effects[self.pattern.outer], frames

    def find(self, theta: np.ndarray, tolerance: float) -> Mode | None:
        map = self.density.layout.at(self.structure.inputs(theta))
        if (last := self.warm.last) and (mode := self.search(map, *last[1:], tolerance)):
            return mode
        return self.search(map, *self.split(self.structure.effects_start), tolerance)

    def solve(self, theta: np.ndarray, keep: bool = True) -> Solved | None:
        """The mode, if there is one. With ``keep`` the next search starts from it."""
        solved = self._solved
        if not (solved and np.array_equal(theta, solved.theta)):
            if (mode := self.find(theta, self.tolerance)) is None:
                return None
            solved = Solved(theta.copy(), self.density, mode)
        if keep or self.warm.last is None:
            self._solved, point = solved, solved.mode.point
            self.warm.last = solved.theta, point.effects, point.placed.frames
        return solved

    def last_solved(self) -> Solved | None:
        """The mode from which the next search would start."""
        last = self.warm.last
        return self.solve(self.structure.start if last is None else last[0])
