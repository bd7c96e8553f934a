"""The log density ``F`` of the outer effects, with the inner ones integrated out by quadrature.

Without inner effects it is the joint log density. Its derivatives hold the nodes still, so they are
as accurate as the rules are.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.integrators.linked.factors.dense import Factor
from pgmm.integrators.linked.offsets.linear_map import LinearMap, Offsets
from pgmm.integrators.linked.pattern import Curvature, Selected
from pgmm.kernel.rows.kernel import TIGHT
from pgmm.kernel.rows.offsets import Placed, RowDerivatives
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.sparsity import WIDE, dense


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

    def __add__(self, other: Cotangent) -> Cotangent:
        return Cotangent(
            self.offsets + other.offsets, self.loadings + other.loadings, self.direct + other.direct
        )


@dataclass(frozen=True, eq=False)
class OuterDensity:
    """``F`` on these rows, with a ``scheme`` of rules if there are inner effects."""

    layout: Offsets
    scheme: Scheme | None = None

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
        kernel, inputs = self.layout.kernel, map.kernel_inputs
        offsets = np.add((map.z @ effects.T).T, map.fixed, order="C")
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
        rows = self.layout.kernel.differentiate_rows(placed, curvature)
        return self.total(rows.values if integrals is None else integrals), rows

    def total(self, integrals: np.ndarray) -> np.ndarray:
        """(batch, cluster) from the kernel's clusters."""
        return self.layout.by_cluster(integrals.T).T

    def slope(self, map: LinearMap, effects: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        _, rows = self.differentiate(*self.place(map, effects[None], start))
        return map.z_transposed @ rows.slopes[0]

    def at(self, map: LinearMap, effects: np.ndarray, start: np.ndarray | None) -> Point:
        placed, integrals = self.place(map, effects[None], start)
        values, rows = self.differentiate(placed, integrals, curvature=True)
        links = np.zeros((0, 0)) if self.scheme is None else map.links(rows.deviations)
        curvature = Curvature(self.layout.pattern, map.entries(rows.seconds), links)
        slope = map.z_transposed @ rows.slopes[0]
        return Point(map, effects, placed, rows, values[0], slope, curvature)

    def first_order(self, point: Point) -> Cotangent:
        """The gradient of ``F`` while the outer effects stand still."""
        return self._of_offsets(point, point.rows.slopes[0], point.rows.scores[0])

    def _of_offsets(self, point: Point, of_offsets: np.ndarray, direct: np.ndarray) -> Cotangent:
        of_loadings = point.map.z_vjp(of_offsets[None], point.effects[None])
        return Cotangent(of_offsets, of_loadings, direct)

    def _curvature_vjp(self, point: Point, matrix: Selected) -> Cotangent:
        """The gradient of ``matrix : F'' / 2`` while the outer effects stand still."""
        layout, rows = self.layout, point.rows
        of_entries = -0.5 * layout.pattern.multiplicity * matrix.entries
        of_seconds, of_loadings = point.map.entries_vjp(rows.seconds, of_entries)
        of_deviations = rows.deviations
        if self.scheme is not None:
            of_deviations, through_links = point.map.links_vjp(rows.deviations, matrix.links)
            of_loadings += through_links
        found = layout.kernel.curvature_vjp(point.placed, rows.slopes, of_seconds, of_deviations)
        result = self._of_offsets(point, *found)
        result.loadings[...] += of_loadings
        return result

    def _slope_vjp(self, point: Point, direction: np.ndarray) -> Cotangent:
        """The gradient of ``direction . F'`` while the outer effects stand still."""
        layout = self.layout
        found = layout.kernel.slope_vjp(point.placed, point.map.z @ direction)
        result = self._of_offsets(point, *found)
        result.loadings[...] += point.map.z_vjp(point.rows.slopes, direction[None])
        return result

    def through_mode(
        self, mode: Point, factor: Factor, matrix: Selected, of_mode: np.ndarray | float = 0.0
    ) -> tuple[Cotangent, np.ndarray]:
        """The gradient of ``of_mode . mode + matrix : F'' / 2``, as the mode moves with the inputs.

        By the implicit function theorem the move adds the gradient of ``multiplier . F'``, and that
        multiplier is returned too. For the inverse curvature it is about the mean less the mode.
        """
        still = self._curvature_vjp(mode, matrix)
        multiplier = factor.solve((of_mode + mode.map.z_transposed @ still.offsets)[:, None])[:, 0]
        return still + self._slope_vjp(mode, multiplier), multiplier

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
