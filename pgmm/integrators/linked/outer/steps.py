"""The steps of `density` and `mode`, recorded for a routine. The arrays here hold no values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmm.integrators.linked.factors.sparse import Cholesky, Ordered
from pgmm.integrators.linked.outer.density import Cotangent, OuterDensity
from pgmm.integrators.linked.pattern import Curvature, Selected
from pgmm.kernel.codegen.routine import Recorder
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows import mode, nodes, offsets, pullbacks
from pgmm.kernel.rows.kernel import TIGHT, Kernel, program
from pgmm.kernel.rows.sweep import Sweep
from pgmm.kernel.sparse.block_search import Search
from pgmm.kernel.sparse.triplets import Triplets, add_sampled

type Stage = Callable[[Sweep], None]

# Corrections for the nodes' motion in the mode's own equation. Each gains as many digits as the
# inner rules have.
_CORRECTIONS = 3


class Sweeps:
    """Records a kernel's programs, for one value of its ``inputs``."""

    def __init__(self, run: Recorder, kernel: Kernel, inputs: np.ndarray, options: dict) -> None:
        self.run, self.kernel, self.size = run, kernel, len(inputs)
        own = {"inputs": inputs, "tolerance": np.array([TIGHT])}
        self._arguments = kernel.arguments(self.size) | own | options
        self.clusters = kernel.packs.cluster

    def lanes(self, width: int) -> np.ndarray:
        return self.run.zeros(1, len(self.clusters), width, LANES)

    def places(self, width: int) -> np.ndarray:
        """Where each cluster's numbers lie in such lanes: (cluster, width)."""
        shape = len(self.clusters), width, LANES
        return self.kernel.packs.collect(np.arange(math.prod(shape)).reshape(shape))

    def __call__(self, stage: Stage, arrays: dict[str, Any]) -> None:
        code = program(stage, self.kernel.form)
        strides = dict.fromkeys((slot for slot in code.slots if slot.endswith(" stride")), 0)
        self.run(code, self._arguments | strides | arrays)

    def totals(self, values: np.ndarray, parent: np.ndarray, blocks: int) -> np.ndarray:
        """Sums of the clusters' ``values`` within their parents, with the constants."""
        result = constant(self.run, np.bincount(parent, self.kernel.packs.constants, blocks))
        sums = Triplets(np.ones(len(parent)), parent, self.places(1).ravel(), blocks)
        return sums.add_to(result, values, self.run)


def constant(run: Recorder, x: np.ndarray) -> np.ndarray:
    """One of the recorder's arrays that starts with these values."""
    result = run.zeros(*x.shape)
    run.add(result, np.array(x, float))
    return result


@dataclass(frozen=True)
class Rows:
    """``F`` by block at some outer ``effects``, and the kernel's ``arrays`` there, by name."""

    effects: np.ndarray
    values: np.ndarray
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class Found:
    """The end of a search. It is the mode unless ``is_mode[0]`` is zero."""

    rows: Rows
    slope: np.ndarray
    curvature: Curvature
    factor: Cholesky
    is_mode: np.ndarray


class Steps:
    """The first arrays, ``fixed``, ``loadings`` and ``inputs``, are those of a `LinearMap`.

    Parameters
    ----------
    nodes_move
        Whether gradients include the motion of the inner nodes, and so are exact for any rule.
    """

    def __init__(self, density: OuterDensity, ordered: Ordered, nodes_move: bool = False) -> None:
        self.run = run = Recorder()
        self.layout = layout = density.layout
        self.scheme, self.ordered, self.pattern = density.scheme, ordered, layout.pattern
        self.nodes_move, kernel = nodes_move and self.scheme is not None, layout.kernel
        self.fixed, self.loadings = run.empty(kernel.size), run.empty(len(layout.offset))
        self.inputs = run.empty(len(layout.read))
        rules = self.scheme.arguments if self.scheme else {}
        self.sweep = Sweeps(run, kernel, self.inputs, kernel.given(np.zeros((1, 0))) | rules)
        self.z = Triplets(self.loadings, layout.offset, layout.effect, kernel.size)
        self.z_transposed = Triplets(self.loadings, layout.effect, layout.offset, self.pattern.size)

    def rows(self, effects: np.ndarray, frames: np.ndarray, curvature: bool) -> Rows:
        """The ``frames`` are where the inner modes are searched from, and are replaced by those."""
        run, sweep, kernel = self.run, self.sweep, self.layout.kernel
        most, values = self.scheme.most if self.scheme else 0, sweep.lanes(1)
        arrays = {"offsets": self.z.add_to(run.copy(self.fixed), effects, run)}
        if self.scheme:
            arrays |= {"frames": frames, "shares": sweep.lanes(most)}
            sweep(mode.adapt, arrays | {"start": frames})
            sweep(nodes.integrate, arrays | {"values": values})
        size, inner_size = (kernel.size, kernel.inner_size) if curvature else (0, 0)
        arrays |= {
            "slopes": run.empty(kernel.size),
            "scores": sweep.lanes(sweep.size),
            "seconds": run.zeros(size * kernel.width),
            "deviations": run.zeros(inner_size // LANES, most, LANES),
        }
        own = {
            "values": sweep.lanes(1) if self.scheme else values,
            "with curvature": int(curvature),
        }
        sweep(offsets.differentiate, arrays | own)
        return Rows(effects, sweep.totals(values, self.layout.parent, self.pattern.blocks), arrays)

    def search(self, effects: np.ndarray, frames: np.ndarray, tolerance: np.ndarray) -> Found:
        """From these outer ``effects`` and inner ``frames``, which it overwrites."""
        run, layout, pattern = self.run, self.layout, self.pattern
        search = Search(run, effects, pattern.block, pattern.blocks)
        self._linking = Triplets.taking(layout.linking).times(self.loadings, run)
        with run.repeat(search.again):
            rows = self.rows(effects, frames, curvature=True)
            seconds, deviations = rows.arrays["seconds"], rows.arrays["deviations"]
            entries = layout.pairs.entries(self.loadings, seconds, len(pattern.row), run)
            links = (
                layout.link_sums(self._linking, deviations, run) if self.scheme else run.empty(0, 0)
            )
            curvature = Curvature(pattern, entries, links)
            factor = self.ordered.factorise(curvature, run)
            slope = self.z_transposed.times(rows.arrays["slopes"], run)
            newton = factor.solve_in_place(run.copy(slope), run)
            search.step(rows.values, slope, newton, factor.log_pivots, tolerance)
        return Found(rows, slope, curvature, factor, search.found)

    def zero(self) -> Cotangent:
        run = self.run
        parts = run.zeros(len(self.fixed)), run.zeros(len(self.loadings))
        return Cotangent(*parts, self.sweep.lanes(self.sweep.size))

    def add(self, total: Cotangent, other: Cotangent) -> None:
        for name, x in vars(other).items():
            self.run.add(getattr(total, name), x)

    def first_order(self, rows: Rows) -> Cotangent:
        """The gradient of ``F``, as yet without the part that the loadings get from the offsets."""
        total = self.zero()
        self.run.add(total.offsets, rows.arrays["slopes"])
        self.run.add(total.direct, rows.arrays["scores"])
        if self.nodes_move:
            self._pull(total, rows, {}, pullbacks.value_by_frames)
        return total

    def _pull(self, total: Cotangent, rows: Rows, arrays: dict, stage: Stage) -> np.ndarray:
        """Add a program's gradient, and return the part of it that is in the offsets."""
        result, scores = self.run.empty(len(self.fixed)), self.sweep.lanes(self.sweep.size)
        self.sweep(stage, rows.arrays | arrays | {"result": result, "scores": scores})
        self.run.add(total.offsets, result)
        self.run.add(total.direct, scores)
        return result

    def add_products(self, total: Cotangent, of_offsets: np.ndarray, effects: np.ndarray) -> None:
        """Add the loadings' cotangent in ``Z effects``."""
        layout = self.layout
        add_sampled(total.loadings, of_offsets, layout.offset, effects, layout.effect, self.run)

    def through_mode(
        self, total: Cotangent, at: Found, matrix: Selected, of_mode: np.ndarray
    ) -> None:
        """Complete the ``total`` at the mode, as `OuterDensity.through_mode` would add to it."""
        run, layout, rows = self.run, self.layout, at.rows
        every = np.arange(len(self.pattern.row))
        halves = Triplets.taking(every, -0.5 * self.pattern.multiplicity)
        of_seconds, of_loadings = layout.pairs.entries_vjp(
            self.loadings, rows.arrays["seconds"], halves.times(matrix.entries, run), run
        )
        run.add(total.loadings, of_loadings)
        arrays = {"of seconds": of_seconds}
        if self.scheme:
            arrays["of deviations"], of_linking = layout.link_sums.vjp(
                self._linking, rows.arrays["deviations"], matrix.links, run
            )
            spread = Triplets.summing(layout.linking, len(self.loadings))
            spread.add_to(total.loadings, of_linking, run)
        self._pull(total, rows, arrays, pullbacks.curvature_vjp)
        if self.nodes_move:
            self._pull(total, rows, arrays, pullbacks.curvature_by_frames)
        for _ in range(_CORRECTIONS if self.nodes_move else 1):
            # What is left of the gradient in the outer effects, which the multipliers must cancel.
            left = self.z_transposed.add_to(run.copy(of_mode), total.offsets, run)
            multiplier = at.factor.solve_in_place(left, run)
            arrays = {"direction": self.z.times(multiplier, run)}
            self._pull(total, rows, arrays, pullbacks.slope_vjp)
            if self.nodes_move:
                self._pull(total, rows, arrays, pullbacks.slope_by_frames)
            self.add_products(total, rows.arrays["slopes"], multiplier)
        self.add_products(total, total.offsets, rows.effects)

    def laplace_gradient(self, at: Found) -> Cotangent:
        run, size, total = self.run, self.pattern.size, self.first_order(at.rows)
        inverse = at.factor.pull(
            run.zeros(self.ordered.size), np.ones(size), at.curvature.links, run
        )
        self.through_mode(total, at, inverse, run.zeros(size))
        return total
