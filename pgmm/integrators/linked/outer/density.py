"""The log density ``F`` of the outer effects, with the inner ones integrated out by quadrature.

Without inner effects it is the joint log density. All that a search and its gradient need is
written against a `Runner`, so the same code runs at once or is recorded as a routine.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmm.integrators.linked.factors.dense import Factor
from pgmm.integrators.linked.offsets.linear_map import LinearMap, Offsets
from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected
from pgmm.kernel.codegen.routine import NOW, Recorder, Runner
from pgmm.kernel.rows import pullbacks
from pgmm.kernel.rows.kernel import TIGHT
from pgmm.kernel.rows.offsets import OffsetKernel, Placed, RowDerivatives
from pgmm.kernel.rows.rules import Scheme
from pgmm.kernel.rows.sweep import Sweep
from pgmm.kernel.sparse.triplets import Triplets
from pgmm.structure.sparsity import WIDE, dense

# Corrections for the nodes' motion in the mode's own equation. Each gains as many digits as the
# inner rules have.
_CORRECTIONS = 3


@dataclass(frozen=True, eq=False)
class Point:
    """``F`` by cluster, its ``slope`` and its ``curvature``, at some outer ``effects``."""

    map: LinearMap
    effects: np.ndarray
    placed: Placed
    rows: RowDerivatives
    values: np.ndarray
    slope: np.ndarray
    curvature: Curvature

    @property
    def is_finite(self) -> bool:
        parts = self.values, self.slope, self.curvature.entries, self.curvature.links
        return bool(np.isfinite(sum(part.sum() for part in parts)))


@dataclass(frozen=True)
class Cotangent:
    """A gradient in the offsets, in the loadings, and in the inputs that the kernel reads."""

    offsets: np.ndarray
    loadings: np.ndarray
    direct: np.ndarray


def _halving(pattern: Pattern) -> Triplets:
    """From the entries of a symmetric ``N`` to the cotangent of ``B`` in ``-N : B / 2``."""
    return Triplets.taking(np.arange(len(pattern.row)), -0.5 * pattern.multiplicity)


@dataclass(frozen=True, eq=False)
class OuterDensity:
    """``F`` on these rows, with a ``scheme`` of rules if there are inner effects.

    Unless the ``nodes_move``, gradients hold the inner nodes still, and so are as accurate as the
    rules are. With it they are those of the very value, however coarse the rules.
    """

    layout: Offsets
    scheme: Scheme | None = None
    run: Runner = NOW
    nodes_move: bool = False

    def recording(self, nodes_move: bool = False) -> tuple[Recorder, OuterDensity, LinearMap]:
        """A recorder, this density on it, and a map whose values the routine must be given."""
        run = Recorder()
        density = replace(self, run=run, nodes_move=nodes_move and self.scheme is not None)
        return run, density, self.layout.unknown_map(run)

    @cached_property
    def kernel(self) -> OffsetKernel:
        return self.layout.kernel.on(self.run)

    @cached_property
    def searches(self) -> dict:
        """The searches for its mode that have been recorded, by their factor."""
        return {}

    def has_rules_of(self, other: OuterDensity) -> bool:
        assert self.scheme is not None and other.scheme is not None
        return np.array_equal(self.scheme.levels, other.scheme.levels)

    def place(
        self,
        map: LinearMap,
        effects: np.ndarray,
        start: np.ndarray | None,
        tolerance: float = TIGHT,
    ) -> tuple[Placed, np.ndarray | None]:
        """The nodes for outer effects (batch, effect), and the kernel's log integrals, if any.

        The inner clusters' modes are searched from the frames in ``start``.
        """
        kernel, inputs, offsets = self.kernel, map.kernel_inputs, map.offsets(effects)
        if self.scheme is None:
            return Placed(inputs, offsets), None
        assert start is not None
        given = kernel.given(offsets)
        frames = kernel.adapt(inputs, start, tolerance, **given)
        values, shares = kernel.integrate(inputs, frames, self.scheme, "shares", **given)
        return Placed(inputs, offsets, self.scheme, frames, shares), values

    def differentiate(
        self, placed: Placed, integrals: np.ndarray | None, curvature: bool = False
    ) -> tuple[np.ndarray, RowDerivatives]:
        """``F`` (batch, cluster) and the rows' derivatives, from what `place` gives."""
        rows = self.kernel.differentiate_rows(placed, curvature)
        return self.total(rows.values if integrals is None else integrals), rows

    def total(self, integrals: np.ndarray) -> np.ndarray:
        """(batch, cluster) from the kernel's clusters."""
        return self.layout.by_cluster(integrals, self.run)

    def slope(self, map: LinearMap, effects: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        _, rows = self.differentiate(*self.place(map, effects[None], start))
        return map.z_transposed @ rows.slopes[0]

    def at(self, map: LinearMap, effects: np.ndarray, start: np.ndarray | None) -> Point:
        placed, integrals = self.place(map, effects[None], start)
        values, rows = self.differentiate(placed, integrals, curvature=True)
        links = self.run.empty(0, 0) if self.scheme is None else map.links(rows.deviations)
        curvature = Curvature(self.layout.pattern, map.entries(rows.seconds), links)
        slope = map.z_transposed @ rows.slopes[0]
        return Point(map, effects, placed, rows, values[0], slope, curvature)

    def zero(self, map: LinearMap) -> Cotangent:
        zeros, layout = self.run.zeros, self.layout
        direct = zeros(len(layout.parent), len(layout.read))
        return Cotangent(zeros(self.kernel.size), zeros(map.cotangent_size), direct)

    def first_order(self, map: LinearMap, placed: Placed, rows: RowDerivatives) -> Cotangent:
        """The gradient of ``F`` in the offsets and the kernel's inputs."""
        total = self.zero(map)
        self.run.add(total.offsets, rows.slopes[0])
        self.run.add(total.direct, rows.scores[0])
        if self.nodes_move:
            self._pull(total, pullbacks.value_by_frames, placed, {})
        return total

    def _pull(
        self, total: Cotangent, stage: Callable[[Sweep], None], placed: Placed, vectors: dict
    ) -> None:
        of_offsets, direct = self.kernel.pull(stage, placed, vectors)
        self.run.add(total.offsets, of_offsets)
        self.run.add(total.direct, direct)

    def _add_curvature_vjp(self, total: Cotangent, point: Point, matrix: Selected) -> None:
        """The gradient of ``matrix : F'' / 2`` while the outer effects stand still."""
        run, map, rows = self.run, point.map, point.rows
        of_entries = self.layout.pattern.derived(_halving).times(matrix.entries, run)
        of_seconds, of_loadings = map.entries_vjp(rows.seconds, of_entries)
        run.add(total.loadings, of_loadings)
        vectors = {"slopes": rows.slopes, "of seconds": of_seconds}
        if self.scheme is not None:
            vectors["of deviations"], of_loadings = map.links_vjp(rows.deviations, matrix.links)
            run.add(total.loadings, of_loadings)
        self._pull(total, pullbacks.curvature_vjp, point.placed, vectors)
        if self.nodes_move:
            self._pull(total, pullbacks.curvature_by_frames, point.placed, vectors)

    def _add_slope_vjp(self, total: Cotangent, point: Point, direction: np.ndarray) -> None:
        """The gradient of ``direction . F'`` while the outer effects stand still."""
        vectors = {"direction": point.map.z @ direction, "slopes": point.rows.slopes}
        self._pull(total, pullbacks.slope_vjp, point.placed, vectors)
        if self.nodes_move:
            self._pull(total, pullbacks.slope_by_frames, point.placed, vectors)
        self.run.add(total.loadings, point.map.z_vjp(point.rows.slopes, direction[None]))

    def through_mode(
        self,
        mode: Point,
        factor: Factor,
        matrix: Selected,
        of_mode: np.ndarray | None = None,
        total: Cotangent | None = None,
    ) -> tuple[Cotangent, np.ndarray]:
        """The gradient of ``of_mode . mode + matrix : F'' / 2``, as the mode moves with the inputs.

        It is added to ``total``, a gradient at the mode's offsets, which then moves with them too.
        By the implicit function theorem the move adds the gradient of ``multiplier . F'``, and that
        multiplier is returned too. For the inverse curvature it is about the mean less the mode.
        """
        total = total or self.zero(mode.map)
        self._add_curvature_vjp(total, mode, matrix)
        return total, self._follow_mode(total, mode, factor, of_mode)

    def _follow_mode(
        self, total: Cotangent, mode: Point, factor: Factor, of_mode: np.ndarray | None = None
    ) -> np.ndarray:
        """Add what the mode's own move makes of a gradient, and return the multiplier."""
        run, map = self.run, mode.map
        for _ in range(_CORRECTIONS if self.nodes_move else 1):
            # What is left of the gradient in the outer effects, which the multiplier must cancel.
            left = map.z_transposed @ total.offsets
            if of_mode is not None:
                run.add(left, of_mode)
            multiplier = factor.solve(left[:, None])[:, 0]
            self._add_slope_vjp(total, mode, multiplier)
        run.add(total.loadings, map.z_vjp(total.offsets[None], mode.effects[None]))
        return multiplier

    def laplace_gradient(self, mode: Point, factor: Factor) -> Cotangent:
        """That of ``F - log det(-F'') / 2`` along the moving mode."""
        first = self.first_order(mode.map, mode.placed, mode.rows)
        return self.through_mode(mode, factor, factor.inverse(mode.curvature.links), None, first)[0]

    def scores(self, point: Point, cotangent: Cotangent) -> np.ndarray:
        """(cluster, input)."""
        return point.map.scores(cotangent.offsets, cotangent.loadings, cotangent.direct)

    def profile(self, mode: Point, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        """In the inputs that the designs multiply: the mode's derivative (effect, input), and the
        Hessian of ``F`` along the moving mode.
        """
        design, count = self.layout.design, len(self.layout.designed)
        cross, own = np.empty((self.layout.pattern.size, count)), np.empty((count, count))
        for at in (slice(start, start + WIDE) for start in range(0, count, WIDE)):
            rows = np.ascontiguousarray(dense(design[at]))
            bent = self.layout.kernel.times_curvature(mode.placed, mode.rows, rows).T
            cross[:, at], own[:, at] = mode.map.z_transposed @ bent, design @ bent
        drift = factor.solve(cross)
        return drift, own + cross.T @ drift

    def profile_vjp(
        self, mode: Point, factor: Factor, moves: np.ndarray, drift: np.ndarray
    ) -> Cotangent:
        """The gradient of half that Hessian, summed along some ``moves`` (designed input, n).

        The mode's ``drift`` along them is at a stationary point of it, and so may be held.
        """
        layout, map, rows = self.layout, mode.map, mode.rows
        along = np.ascontiguousarray((layout.design.T @ moves + map.z @ drift).T)
        vectors = {"slopes": rows.slopes, "of seconds": layout.half_squares(along)}
        if self.scheme is not None:
            vectors["of deviations"] = layout.through_clusters(rows.deviations, along)
        total = self.zero(map)
        self._pull(total, pullbacks.curvature_vjp, mode.placed, vectors)
        bent = self.kernel.times_curvature(mode.placed, rows, along)
        self.run.add(total.loadings, map.z_vjp(bent, np.ascontiguousarray(drift.T)))
        self._follow_mode(total, mode, factor)
        return total
