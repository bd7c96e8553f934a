"""Newton's method for the mode of the outer effects, run at once or as a recorded routine."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.linked.factors.dense import Factor
from pgmm.integrators.linked.factors.elimination import Factorise
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.offsets.linear_map import LinearMap
from pgmm.integrators.linked.outer.density import Cotangent, OuterDensity, Point
from pgmm.kernel.codegen.routine import Runner
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.sparse.block_search import Search

_DAMPINGS = (0, *1e-3 * 4.0 ** np.arange(40))  # of the diagonal, until there is a factor


@dataclass(frozen=True, eq=False)
class Mode:
    point: Point
    factor: Factor

    def laplace_scores(self, density: OuterDensity) -> np.ndarray:
        """The gradient of Laplace's value: (cluster, input)."""
        return density.scores(self.point, density.laplace_gradient(self.point, self.factor))


@dataclass(frozen=True)
class Start:
    """Where a search begins, and the Newton decrement (1,) at which it ends."""

    effects: np.ndarray
    frames: np.ndarray | None  # of the inner clusters
    tolerance: np.ndarray


def search(
    density: OuterDensity, factorise: Factorise, map: LinearMap, start: Start
) -> tuple[Mode, np.ndarray]:
    """The last point of the search, and an array (1,) that is zero unless that is the mode."""
    run, pattern = density.run, density.layout.pattern
    effects, frames = run.copy(start.effects), None
    if start.frames is not None:
        frames = run.copy(start.frames)
    newton = Search(run, effects, pattern.block, pattern.blocks)
    for _ in run.loop(newton.again):
        point = density.at(map, effects, frames)
        if frames is not None and point.placed.frames is not None:
            run.assign(frames, point.placed.frames)
        factor, step, log_pivots = _newton_step(point, factorise, run)
        newton.step(point.values, point.slope, step, log_pivots, start.tolerance)
    return Mode(point, factor), newton.found


def _newton_step(
    point: Point, factorise: Factorise, run: Runner
) -> tuple[Any, np.ndarray, np.ndarray]:
    """A factor, its step uphill, and NaN for each effect whose curvature is not definite."""
    right, factor = point.slope[:, None], None
    if isinstance(factorise, Ordered):  # which flips the pivots that are negative
        own = factorise.factorise(point.curvature, run)
        return own, own.solve(right)[:, 0], own.log_pivots
    unknown = np.full(len(right), np.nan)
    for damping in _DAMPINGS if point.is_finite else ():
        with suppress(LinAlgError):
            factor = factorise(point.curvature.damped(damping) if damping else point.curvature)
            step = np.ascontiguousarray(factor.solve(right)[:, 0])
            return factor, step, unknown if damping else np.zeros(len(right))
    return factor, unknown, unknown


class RecordedSearch:
    """`search`, and Laplace's gradient at its end, as two routines that share a work vector.

    On a small model, calling each program from Python takes longer than running it.
    """

    def __init__(self, density: OuterDensity, ordered: Ordered) -> None:
        run, density, map = density.recording()
        kernel, frames = density.kernel, None
        if density.scheme:
            frames = run.empty(1, len(kernel.packs.cluster), kernel.form.frame, LANES)
        start = Start(run.empty(ordered.pattern.size), frames, run.empty(1))
        mode, is_found = search(density, ordered, map, start)
        self._search, self._search_size = run.routine(), run.size
        total = density.laplace_gradient(mode.point, mode.factor)
        self._gradient, self._size = run.routine(), run.size
        self._given = [run.reader(x) for x in _given(map, start)]
        self._point = run.reader(replace(mode.point, map=None))  # type: ignore[arg-type]
        self._factor = run.reader(mode.factor)
        self._is_found, self._total = run.reader(is_found), run.reader(total)

    def __call__(self, map: LinearMap, start: Start) -> tuple[Mode, np.ndarray]:
        work = np.empty(self._search_size)
        for read, x in zip(self._given, _given(map, start), strict=True):
            read(work)[...] = x
        self._search(work)
        point = replace(self._point(work), map=map)
        return _RecordedMode(point, self._factor(work), self, work), self._is_found(work)

    def laplace_gradient(self, searched: np.ndarray) -> Cotangent:
        work = np.empty(self._size)  # a copy, as other threads may hold the same mode
        work[: len(searched)] = searched
        self._gradient(work)
        return self._total(work)


def _given(map: LinearMap, start: Start) -> list[np.ndarray]:
    frames = [] if start.frames is None else [start.frames]
    return [map.fixed, map.loadings, map.kernel_inputs, start.effects, start.tolerance, *frames]


@dataclass(frozen=True, eq=False)
class _RecordedMode(Mode):
    """Its arrays are views of the ``work`` vector."""

    routines: RecordedSearch
    work: np.ndarray

    def laplace_scores(self, density: OuterDensity) -> np.ndarray:
        return density.scores(self.point, self.routines.laplace_gradient(self.work))
