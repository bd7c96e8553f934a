"""A linked integral as one routine, and so as a PyTensor graph that needs no interpreter.

It finds the mode, and corrects Laplace's value there by a weighted sum over fixed points, which
are `Collapsed`'s draws or the nodes of an outer rule. The gradient is that of this very value,
however coarse the rules are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy import sparse

from pgmm.algebra.expression import Symbol
from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.graph import expression_graphs
from pgmm.integrators.linked.factors.sparse import Cholesky, Ordered
from pgmm.integrators.linked.nested.levels import Levels
from pgmm.integrators.linked.offsets.linear_map import TermLoadings
from pgmm.integrators.linked.outer.density import OuterDensity, Point
from pgmm.integrators.linked.outer.newton import Start, search
from pgmm.kernel.rows.rules import Scheme
from pgmm.kernel.sparse.block_search import INVERSE, LOG, WEIGHT, elementwise, rows_of, weighted
from pgmm.kernel.sparse.triplets import Triplets, add_sampled
from pgmm.structure.sparsity import dense

TOLERANCE = 1e-20  # the Newton decrement at the mode; the log determinant's error is its root

type _Slope = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Points:
    """Each point is the mode, plus the ``shift``, plus its correlated ``noise`` (point, effect).

    Its weight is its density over the mode's, times the exponential of its ``logs`` (point, block).
    The weights' sum multiplies Laplace's value, and is about the exponential of ``typical``.

    With ``levels``, the density is that of their outer effects, whose inner ones the ``scheme``
    integrates out. The mode and the factor are then those of all effects.
    """

    noise: np.ndarray
    logs: np.ndarray
    shift: np.ndarray | float = 0.0
    typical: np.ndarray | float = 0.0
    levels: Levels | None = None
    scheme: Scheme | None = None


@dataclass(frozen=True)
class _Part:
    """Part of the gradient, with each element's block, and its matrix to the Op's input."""

    values: np.ndarray
    blocks: np.ndarray
    to_given: Triplets


class _Total:
    """Records the routine. It is ``given`` the inputs and then the loadings."""

    def __init__(self, density: OuterDensity, ordered: Ordered, start: Point) -> None:
        layout, self.count = density.layout, len(start.map.inputs)
        run, self.density, self.map = density.recording(nodes_move=True)
        self.run, self.pattern, self.size = run, layout.pattern, self.count + len(layout.offset)
        self.given = run.empty(self.size)
        x = sparse.coo_array(layout.design)
        offsets, inputs = x.col.astype(np.int64), layout.designed[x.row]
        loadings = np.arange(self.count, self.size)
        design = Triplets(x.data, offsets, inputs, layout.kernel.size)
        run.assign(self.map.fixed, design.times(self.given, run))
        run.assign(self.map.loadings, run.take(self.given, loadings))
        run.assign(self.map.kernel_inputs, run.take(self.given, layout.read))
        begin = Start(start.effects, start.placed.frames, np.array([TOLERANCE]))
        mode, self.is_mode = search(self.density, ordered, self.map, begin)
        assert isinstance(mode.factor, Cholesky)
        self.mode, self.factor = mode.point, mode.factor
        self.total, self.blocks = self.density.zero(self.map), layout.parent[layout.owner]
        to_loadings = Triplets.summing(loadings, self.size)
        self.parts = [
            _Part(self.total.offsets, self.blocks, Triplets(x.data, inputs, offsets, self.size)),
            _Part(self.total.loadings, self.blocks[layout.offset], to_loadings),
            self._scores(self.total.direct, layout.parent, layout.read),
        ]

    def _scores(self, scores: np.ndarray, parent: np.ndarray, inputs: np.ndarray) -> _Part:
        """A kernel's scores (cluster, n), of which the first are in these ``inputs``."""
        places = np.arange(scores.size).reshape(scores.shape)[:, : len(inputs)].flatten()
        to_given = Triplets(np.ones(len(places)), np.tile(inputs, len(parent)), places, self.size)
        return _Part(scores, parent.repeat(scores.shape[1]), to_given)

    def _laplace(self, is_counted: np.ndarray) -> np.ndarray:
        """By block, with the volume of these effects alone."""
        pattern, run = self.pattern, self.run
        values = run.copy(pattern.by_block(HALF_LOG_2PI * is_counted))
        run.add(values, self.mode.values)
        halves = Triplets.summing(pattern.block, pattern.blocks, -0.5 * is_counted)
        return halves.add_to(values, self.factor.log_pivots, run)

    def result(self, points: Points | None) -> np.ndarray:
        """The total, followed by its gradient in what is given."""
        run, mode, factor, pattern = self.run, self.mode, self.factor, self.pattern
        values, of_factor = self._laplace(np.ones(pattern.size)), run.zeros(len(factor.values))
        is_drawn, of_mode = np.ones(pattern.size), run.zeros(pattern.size)
        if points is None:
            sums = run.copy(np.ones(pattern.blocks))
            first = self.density.first_order(self.map, mode.placed, mode.rows)
            run.add(self.total.offsets, first.offsets)
            run.add(self.total.direct, first.direct)
        else:
            if points.levels is not None:
                is_drawn[points.levels.is_inner] = 0
            sums = self._sum_over(points, self._laplace(1 - is_drawn), of_factor, of_mode)
            run.add(values, elementwise(run, LOG, sums))
            run.add(values, np.full(pattern.blocks, points.typical))
        # The gradient is linear in the weights, so it is divided by their sums only at the end.
        of_logs = Triplets.taking(pattern.block, is_drawn).times(sums, run)
        matrix = factor.pull(of_factor, of_logs, mode.curvature.links)
        self.density.through_mode(mode, factor, matrix, of_mode, self.total)
        result, shares = run.zeros(1 + self.size), elementwise(run, INVERSE, sums)
        for x in (values, elementwise(run, LOG, self.is_mode)):
            Triplets.summing(np.zeros(len(x), np.int64), 1).add_to(result[:1], x, run)
        for part in self.parts:
            part.to_given.add_to(result[1:], weighted(run, part.values, shares, part.blocks), run)
        return result

    def _sum_over(
        self, points: Points, reference: np.ndarray, of_factor: np.ndarray, of_mode: np.ndarray
    ) -> np.ndarray:
        """The weights' sums. Their weighted gradients go to the parts and the two cotangents."""
        run, factor, size, blocks = self.run, self.factor, self.pattern.size, self.pattern.blocks
        triangle, sums = factor.ordered.triangle, run.zeros(blocks)
        density_at = self._own if points.levels is None else self._nested(points, of_mode)
        table = np.hstack([points.noise, points.logs - points.typical])
        for row in rows_of(run, np.ascontiguousarray(table)):
            triangle.backward(factor.values, step := run.copy(row[:size]), run)
            run.add(move := run.copy(np.full(size, points.shift)), step)
            logs, weighted_slope = density_at(move)
            run.add(logs, row[size:])
            Triplets.taking(np.arange(blocks), -1.0).add_to(logs, reference, run)
            run.add(sums, weights := elementwise(run, WEIGHT, logs))
            triangle.forward(factor.values, slope := weighted_slope(weights), run)
            add_sampled(of_factor, step, triangle.rows, slope, triangle.columns, run)
        return sums

    def _own(self, move: np.ndarray) -> tuple[np.ndarray, _Slope]:
        """The density at a ``move`` from the mode, and a function for its weighted gradient."""
        run, density, map, total = self.run, self.density, self.map, self.total
        run.add(effects := run.copy(move), self.mode.effects)
        placed, integrals = density.place(map, effects[None], self.mode.placed.frames)
        values, rows = density.differentiate(placed, integrals)

        def weighted_slope(weights: np.ndarray) -> np.ndarray:
            own = density.first_order(map, placed, rows)
            run.add(total.offsets, of_offsets := weighted(run, own.offsets, weights, self.blocks))
            run.add(total.direct, weighted(run, own.direct, weights, self.parts[2].blocks))
            run.add(total.loadings, map.z_vjp(of_offsets[None], move[None]))
            return map.z_transposed @ of_offsets

        return values[0], weighted_slope

    def _nested(
        self, points: Points, of_mode: np.ndarray
    ) -> Callable[[np.ndarray], tuple[np.ndarray, _Slope]]:
        """As `_own`, by the programs that `Nested` runs."""
        run, levels, scheme, count = self.run, points.levels, points.scheme, self.count
        assert levels is not None and scheme is not None
        kernel, form, packs = levels.kernel.on(run), levels.kernel.form, levels.kernel.packs
        inputs = run.zeros(1, count + form.given)
        Triplets.taking(np.arange(count)).add_to(inputs[0, :count], self.given, run)
        scores = self._scores(run.zeros(packs.count, inputs.size), levels.parent, np.arange(count))
        self.parts.append(scores)
        outer = levels.outer[levels.parent]
        is_real = outer < levels.size
        places = np.arange(scores.values.size).reshape(packs.count, -1)[:, count:][is_real]
        to_effects = Triplets(np.ones(len(places)), outer[is_real], places, levels.size)
        to_outer = Triplets.summing(levels.parent, levels.count)

        def in_lanes(effects: np.ndarray, slots: np.ndarray, width: int) -> np.ndarray:
            padding = (0, 0), (0, width - slots.shape[1])
            which = packs.spread(np.pad(slots, padding, constant_values=levels.size))[None]
            at = np.flatnonzero(which < levels.size)
            matrix = Triplets(np.ones(len(at)), at, which.take(at).astype(np.int64), which.size)
            return matrix.add_to(run.zeros(*which.shape), effects, run)

        def density_at(move: np.ndarray) -> tuple[np.ndarray, _Slope]:
            run.add(effects := run.copy(move), self.mode.effects)
            given = in_lanes(effects, outer, form.given)
            frames = kernel.adapt(inputs, in_lanes(effects, levels.inner, form.frame), given=given)
            found = kernel.differentiate(inputs, frames, scheme, hessian=False, given=given)
            assert found.cotangents is not None
            run.add(found.scores, kernel.frames_vjp(inputs, frames, found.cotangents, given=given))

            def weighted_slope(weights: np.ndarray) -> np.ndarray:
                own = weighted(run, kernel.collect(found.scores), weights, scores.blocks)
                run.add(scores.values, own)
                run.add(of_mode, slope := to_effects.times(own, run))
                return slope

            return to_outer.times(found.values, run), weighted_slope

        return density_at


def compiled_graph(
    density: OuterDensity, ordered: Ordered, start: Point, inputs: Any, points: Points | None = None
) -> Any:
    """The total, from a graph of the ``inputs``. Every search for the mode begins at ``start``."""
    from pgmm.kernel.ops import RunRoutine  # which loads Numba

    total = _Total(density, ordered, start)
    loadings = (x for part in density.layout.parts for x in _loadings(part, inputs))
    given = pt.concatenate([inputs, *loadings])
    return RunRoutine.values(total.run, total.given, total.result(points)[None], given)[0]


def _loadings(part: TermLoadings, inputs: Any) -> list[Any]:
    """Arrays are shared variables, so that other data of the same structure compile nothing."""
    term = part.term

    def value(leaf: Symbol) -> Any:
        if leaf.kind == "column":
            return pytensor.shared(np.asarray(term.columns[leaf.index], float))
        own = inputs[term.inputs_of(leaf)]
        if leaf.kind == "input":
            return own.sum()
        return (pytensor.shared(dense(part.matrices[leaf])) * own).sum(axis=1)

    zeros = pytensor.shared(np.zeros(term.size))
    return [x + zeros for x in expression_graphs(part.expressions, value)]
