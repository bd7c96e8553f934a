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
from pgmm.integrators.linked.factors.sparse import Ordered
from pgmm.integrators.linked.nested.levels import Levels
from pgmm.integrators.linked.offsets.linear_map import TermLoadings
from pgmm.integrators.linked.outer.density import Cotangent, OuterDensity, Point
from pgmm.integrators.linked.outer.steps import Steps, Sweeps, constant
from pgmm.kernel.rows import mode, nodes
from pgmm.kernel.rows.rules import Scheme
from pgmm.kernel.sparse.block_search import INVERSE, LOG, WEIGHT, elementwise, rows_of, weighted
from pgmm.kernel.sparse.triplets import Triplets, add_sampled
from pgmm.structure.sparsity import dense

_TOLERANCE = np.array([1e-20])  # of the mode; the log determinant's error is its root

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
        self.steps = steps = Steps(density, ordered, nodes_move=True)
        self.run = run = steps.run
        self.pattern, self.size = layout.pattern, self.count + len(layout.offset)
        self.given = run.empty(self.size)
        x = sparse.coo_array(layout.design)
        offsets, inputs = x.col.astype(np.int64), layout.designed[x.row]
        loadings = np.arange(self.count, self.size)
        for array, matrix in (
            (steps.fixed, Triplets(x.data, offsets, inputs, layout.kernel.size)),
            (steps.loadings, Triplets.taking(loadings)),
            (steps.inputs, Triplets.taking(layout.read)),
        ):
            run.clear(array)
            matrix.add_to(array, self.given, run)
        frames = start.placed.frames
        self.frames = run.empty(0) if frames is None else constant(run, frames)
        self.found = steps.search(constant(run, start.effects), self.frames, _TOLERANCE)
        self.total, self.blocks = steps.zero(), layout.parent[layout.owner]
        self.parts = [
            _Part(self.total.offsets, self.blocks, Triplets(x.data, inputs, offsets, self.size)),
            _Part(
                self.total.loadings,
                self.blocks[layout.offset],
                Triplets.summing(loadings, self.size),
            ),
            self._scores(steps.sweep, self.total.direct, layout.parent, layout.read),
        ]

    def _scores(
        self, sweep: Sweeps, lanes: np.ndarray, parent: np.ndarray, inputs: np.ndarray
    ) -> _Part:
        """A kernel's scores, of which the first are in these ``inputs``."""
        places = sweep.places(sweep.size)[:, : len(inputs)]
        rows = np.tile(inputs, len(places))
        blocks = np.broadcast_to(parent[sweep.clusters][:, None], lanes.shape).ravel()
        return _Part(lanes, blocks, Triplets(np.ones(len(rows)), rows, places.ravel(), self.size))

    def _laplace(self, is_counted: np.ndarray) -> np.ndarray:
        """By block, with the volume of these effects alone."""
        pattern, run = self.pattern, self.run
        values = constant(run, pattern.by_block(HALF_LOG_2PI * is_counted))
        run.add(values, self.found.rows.values)
        halves = Triplets.summing(pattern.block, pattern.blocks, -0.5 * is_counted)
        return halves.add_to(values, self.found.factor.log_pivots, run)

    def result(self, points: Points | None) -> np.ndarray:
        """The total, followed by its gradient in what is given."""
        run, steps, found, pattern = self.run, self.steps, self.found, self.pattern
        values, of_factor = self._laplace(np.ones(pattern.size)), run.zeros(steps.ordered.size)
        is_drawn, of_mode = np.ones(pattern.size), run.zeros(pattern.size)
        if points is None:
            sums = constant(run, np.ones(pattern.blocks))
            steps.add(self.total, steps.first_order(found.rows))
        else:
            if points.levels is not None:
                is_drawn[points.levels.is_inner] = 0
            sums = self._sum_over(points, self._laplace(1 - is_drawn), of_factor, of_mode)
            run.add(values, elementwise(run, LOG, sums))
            run.add(values, constant(run, np.full(pattern.blocks, points.typical)))
        # The gradient is linear in the weights, so it is divided by their sums only at the end.
        of_logs = Triplets.taking(pattern.block, is_drawn).times(sums, run)
        matrix = found.factor.pull(of_factor, of_logs, found.curvature.links, run)
        steps.through_mode(self.total, found, matrix, of_mode)
        result, shares = run.zeros(1 + self.size), elementwise(run, INVERSE, sums)
        for x in (values, elementwise(run, LOG, found.is_mode)):
            Triplets.summing(np.zeros(len(x), np.int64), 1).add_to(result[:1], x, run)
        for part in self.parts:
            part.to_given.add_to(result[1:], weighted(run, part.values, shares, part.blocks), run)
        return result

    def _sum_over(
        self, points: Points, reference: np.ndarray, of_factor: np.ndarray, of_mode: np.ndarray
    ) -> np.ndarray:
        """The weights' sums. Their weighted gradients go to the parts and the two cotangents."""
        run, found, size, blocks = self.run, self.found, self.pattern.size, self.pattern.blocks
        triangle, sums = found.factor.ordered.triangle, run.zeros(blocks)
        density_at = self._own if points.levels is None else self._nested(points, of_mode)
        for row in rows_of(run, np.hstack([points.noise, points.logs - points.typical])):
            triangle.backward(found.factor.values, step := run.copy(row[:size]), run)
            run.add(move := constant(run, np.full(size, points.shift)), step)
            logs, weighted_slope = density_at(move)
            run.add(logs, row[size:])
            Triplets.taking(np.arange(blocks), -1.0).add_to(logs, reference, run)
            run.add(sums, weights := elementwise(run, WEIGHT, logs))
            triangle.forward(found.factor.values, slope := weighted_slope(weights), run)
            add_sampled(of_factor, step, triangle.rows, slope, triangle.columns, run)
        return sums

    def _own(self, move: np.ndarray) -> tuple[np.ndarray, _Slope]:
        """The density at a ``move`` from the mode, and a function for its weighted gradient."""
        run, steps = self.run, self.steps
        run.add(effects := run.copy(move), self.found.rows.effects)
        rows = steps.rows(effects, run.copy(self.frames), curvature=False)

        def weighted_slope(weights: np.ndarray) -> np.ndarray:
            own = steps.first_order(rows)
            of_offsets = weighted(run, own.offsets, weights, self.blocks)
            direct = weighted(run, own.direct, weights, self.parts[2].blocks)
            steps.add(self.total, Cotangent(of_offsets, own.loadings, direct))
            steps.add_products(self.total, of_offsets, move)
            return steps.z_transposed.times(of_offsets, run)

        return rows.values, weighted_slope

    def _nested(
        self, points: Points, of_mode: np.ndarray
    ) -> Callable[[np.ndarray], tuple[np.ndarray, _Slope]]:
        """As `_own`, by the programs that `Nested` runs."""
        run, levels, scheme, count = self.run, points.levels, points.scheme, self.count
        assert levels is not None and scheme is not None
        form, packs = levels.kernel.form, levels.kernel.packs
        inputs = run.zeros(count + form.given)
        Triplets.taking(np.arange(count)).add_to(inputs[:count], self.given, run)
        sweep = Sweeps(run, levels.kernel, inputs, scheme.arguments)
        scores = self._scores(sweep, sweep.lanes(sweep.size), levels.parent, np.arange(count))
        self.parts.append(scores)
        outer = levels.outer[levels.parent]
        is_real = outer < levels.size
        places = sweep.places(sweep.size)[:, count:][is_real]
        to_effects = Triplets(np.ones(len(places)), outer[is_real], places, levels.size)

        def in_lanes(effects: np.ndarray, slots: np.ndarray, width: int) -> np.ndarray:
            padded = np.pad(
                slots, ((0, 0), (0, width - slots.shape[1])), constant_values=levels.size
            )
            which = packs.spread(padded).astype(np.int64).ravel()
            at = np.flatnonzero(which < levels.size)
            matrix = Triplets(np.ones(len(at)), at, which[at], len(which))
            return matrix.add_to(sweep.lanes(width), effects, run)

        def density_at(move: np.ndarray) -> tuple[np.ndarray, _Slope]:
            run.add(effects := run.copy(move), self.found.rows.effects)
            frames = in_lanes(effects, levels.inner, form.frame)
            arrays = {"given": in_lanes(effects, outer, form.given), "frames": frames}
            sweep(mode.adapt, arrays | {"start": frames})
            values, still, moving = (sweep.lanes(n) for n in (1, sweep.size, sweep.size))
            arrays["cotangents"] = sweep.lanes(form.frame)
            unused = {"with hessian": 0, "weight": packs.real}
            unused["half hessian"] = run.zeros(sweep.size**2)
            sweep(nodes.differentiate, arrays | unused | {"values": values, "scores": still})
            sweep(mode.frames_vjp, arrays | {"scores": moving})

            def weighted_slope(weights: np.ndarray) -> np.ndarray:
                run.add(still, moving)
                run.add(scores.values, own := weighted(run, still, weights, scores.blocks))
                run.add(of_mode, slope := to_effects.times(own, run))
                return slope

            return sweep.totals(values, levels.parent, levels.count), weighted_slope

        return density_at


def compiled_graph(
    density: OuterDensity, ordered: Ordered, start: Point, inputs: Any, points: Points | None = None
) -> Any:
    """The total, from a graph of the ``inputs``. Every search for the mode begins at ``start``."""
    from pgmm.kernel.ops import RunRoutine  # which loads Numba

    total = _Total(density, ordered, start)
    result, run = total.result(points), total.run
    given = pt.concatenate(
        [inputs, *(x for p in density.layout.parts for x in _loadings(p, inputs))]
    )
    return RunRoutine.total(
        run.routine(), run.size, run.place(total.given), run.place(result), given
    )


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
