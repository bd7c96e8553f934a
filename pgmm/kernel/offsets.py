"""Derivatives in each row's offsets: the few linear predictors through which outer effects act.

``F`` is the sum of the clusters' log integrals, as a function of all the offsets. With ``g`` a
row's gradient in them and ``E``, ``Cov`` taken over its cluster's nodes, ``F' = E g``, and
``F''`` is ``E g'`` within a row plus ``Cov(g, g)`` between any two rows of a cluster. A row that
holds no inner effect has a single node, and so do all rows of a form without dimensions.

Arrays are laid out as ``offsets`` is, with one or several vectors for each of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmm.algebra.calculus import gradient
from pgmm.algebra.expression import ONE, ZERO, Expr, add
from pgmm.algebra.functions import sqrt, switch
from pgmm.kernel.kernel import Kernel
from pgmm.kernel.matrices import hessian, load_frame, pairs, store
from pgmm.kernel.nodes import Rule
from pgmm.kernel.packs import Form, Packs
from pgmm.kernel.rules import Plan
from pgmm.kernel.simd import LANES
from pgmm.kernel.sweep import Row, Sweep, offsets_of
from pgmm.kernel.writer import Array, Cell, Index, Int


def most_offsets(form: Form) -> int:
    return max(len(offsets_of(term.density)) for term in form.terms)


def _has_nodes(row: Row) -> bool:
    return "effect" in row.term.density.kinds


@dataclass(frozen=True)
class _Node:
    """``share`` is its part of the cluster's integral, and ``root`` the square root of that."""

    row: Row
    index: Int | None = None
    share: Expr = ONE
    root: Expr = ONE

    def masked(self, x: Expr) -> Expr:
        """Zero where the node has no weight, for there its derivatives may have overflowed."""
        return switch(self.row.masked(self.share), x, 0)


class _Nodes:
    """The present pack's nodes, from its ``frames`` and their ``shares``."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.d = sweep, sweep.form.dimension
        if self.d:
            self.points = sweep.writer.scratch("most nodes", self.d)
            self.roots = sweep.writer.scratch("most nodes")

    def packs(self) -> Iterator[None]:
        sweep, w = self.sweep, self.sweep.writer
        for _ in sweep.packs():
            if self.d:
                rule = Rule(sweep)
                centre, scale = load_frame(sweep.lanes("frames", sweep.form.frame), self.d)
                self.count, self.shares = (
                    rule.count,
                    sweep.lanes("shares", w.argument("most nodes")),
                )
                for k in w.range(self.count):
                    store(self.points.at(k * self.d), centre + scale @ rule.point(k))
                    self.roots[k] = sqrt(self.shares[k])
            yield

    def of(self, row: Row) -> Iterator[_Node]:
        """A loop over a row's nodes, with the inner effects bound to each."""
        if not _has_nodes(row):
            yield _Node(row)
            return
        for k in self.sweep.writer.range(self.count):
            self.sweep.bind(
                self.sweep.effects, [self.points[k * self.d + j] for j in range(self.d)]
            )
            yield _Node(row, k, self.shares[k], self.roots[k])

    def own(self, name: str, row: Row, offset: int, width: Index = 1) -> Array:
        """The vectors of an array that belong to one of a row's offsets."""
        return self.sweep.lanes(name, 0).at((row.first_offset + offset) * width)

    def by_node(self, name: str, row: Row, offset: int) -> Array:
        return self.own(name, row, offset, self.sweep.writer.argument("most nodes"))

    def second(self, name: str, row: Row, pair: tuple[int, int]) -> Array:
        """The vector for a pair of a row's offsets, of which the first is the later."""
        return self.own(name, row, pair[0], most_offsets(self.sweep.form)).at(pair[1])


class _Gradient:
    """A row's sums over its nodes, for a gradient in its offsets and in the inputs."""

    def __init__(self, nodes: _Nodes, row: Row) -> None:
        self.nodes, self.row, self.offsets = nodes, row, offsets_of(row.term.density)
        self.leaves = [*self.offsets, *(run.leaf for run in row.runs)]
        self.cells = [Cell(nodes.sweep.writer) for _ in self.leaves]

    def add(self, node: _Node, x: Expr) -> None:
        for cell, slope in zip(self.cells, gradient(x, self.leaves), strict=True):
            if slope is not ZERO:
                cell.add(node.masked(slope))

    def store(self, name: str, scores: Array) -> None:
        for j in range(len(self.offsets)):
            self.nodes.own(name, self.row, j)[0] = self.cells[j].get()
        for run, cell in zip(self.row.runs, self.cells[len(self.offsets) :], strict=True):
            for at, factor in run.each(self.nodes.sweep.writer):
                scores[at] += cell.get() * factor


def differentiate(sweep: Sweep) -> None:
    """``slopes`` in the offsets and ``scores`` in the inputs; without dimensions, ``values`` too.

    ``with curvature``, also ``seconds``, which is ``E g'``, and ``deviations``, which is
    ``g - E g`` at each node times the root of its share.
    """
    w, nodes = sweep.writer, _Nodes(sweep)
    raw = w.scratch("most nodes", most_offsets(sweep.form)) if nodes.d else None
    for _ in nodes.packs():
        scores, value = sweep.lanes("scores", sweep.inputs), Cell(w)
        for row in sweep.rows():
            density, first = row.term.density, _Gradient(nodes, row)
            count = len(first.offsets)
            seconds = [Cell(w) for _ in pairs(count)]
            if not nodes.d:
                value.add(row.masked(density))
            for node in nodes.of(row) if first.leaves else ():
                first.add(node, node.share * density)
                for cell, x in zip(seconds, hessian(density, first.offsets), strict=True):
                    cell.add(node.masked(node.share * x))
                if raw is not None and node.index is not None:
                    slopes = gradient(density, first.offsets)
                    store(raw.at(node.index * count), map(node.masked, slopes))
            first.store("slopes", scores)
            with w.when(w.argument("with curvature")):
                for pair, cell in zip(pairs(count), seconds, strict=True):
                    nodes.second("seconds", row, pair)[0] = cell.get()
                for j in range(count) if raw is not None and _has_nodes(row) else ():
                    assert raw is not None
                    deviations, mean = nodes.by_node("deviations", row, j), first.cells[j].get()
                    for k in w.range(nodes.count):
                        deviations[k] = nodes.roots[k] * (raw[k * count + j] - mean)
        sweep.gather(scores, sweep.inputs)
        values = sweep.lanes("values", 1)
        values[0] = value.get()
        sweep.gather(values, 1)


def times_curvature(sweep: Sweep) -> None:
    """The ``result`` of ``F''`` times a vector, which is given in place of the offsets."""
    w, nodes = sweep.writer, _Nodes(sweep)
    sums = w.scratch("most nodes") if nodes.d else None
    for _ in sweep.packs():
        if sums is not None:
            count = Rule(sweep).count
            sums.fill(count)
            for row in sweep.rows():
                for j, x in enumerate(offsets_of(row.term.density) if _has_nodes(row) else ()):
                    for k in w.range(count):
                        sums[k] += nodes.by_node("deviations", row, j)[k] * x
            sweep.gather(sums, count)
        for row in sweep.rows():
            offsets = list(enumerate(offsets_of(row.term.density)))
            for j, _ in offsets:
                seconds = (nodes.second("seconds", row, (max(i, j), min(i, j))) for i, _ in offsets)
                total = Cell(
                    w, add(*(s[0] * x for s, (_, x) in zip(seconds, offsets, strict=True)))
                )
                for k in w.range(count) if sums is not None and _has_nodes(row) else ():
                    assert sums is not None
                    total.add(nodes.by_node("deviations", row, j)[k] * sums[k])
                nodes.own("result", row, j)[0] = total.get()


type _AtNode = Callable[[_Node], Expr]


def _vjp(nodes: _Nodes, part: _AtNode, linearised: _AtNode) -> None:
    """The gradient of a sum of ``part`` over rows and nodes: ``result`` and ``scores``.

    While the shares stand still, it is that of ``linearised``. A share moves with its node's log
    density, less the mean of those.
    """
    sweep, w = nodes.sweep, nodes.sweep.writer
    sums = w.scratch("most nodes") if nodes.d else None
    for _ in nodes.packs():
        if sums is not None:
            sums.fill(nodes.count)
            for row in sweep.rows():
                for node in nodes.of(row) if _has_nodes(row) else ():
                    assert node.index is not None
                    sums[node.index] += node.masked(part(node))
            sweep.gather(sums, nodes.count)
            total = Cell(w)
            for k in w.range(nodes.count):
                total.add(sums[k])
            for k in w.range(nodes.count):
                sums[k] -= nodes.shares[k] * total.get()
        scores = sweep.lanes("scores", sweep.inputs)
        for row in sweep.rows():
            result = _Gradient(nodes, row)
            for node in nodes.of(row) if result.leaves else ():
                weight = ZERO if sums is None or node.index is None else sums[node.index]
                result.add(node, weight * row.term.density + linearised(node))
            result.store("result", scores)
        sweep.gather(scores, sweep.inputs)


def _slopes(row: Row) -> list[Expr]:
    return gradient(row.term.density, offsets_of(row.term.density))


def slope_vjp(sweep: Sweep) -> None:
    """The gradient of ``F'`` times ``direction``."""
    nodes = _Nodes(sweep)

    def part(node: _Node) -> Expr:
        slopes = enumerate(_slopes(node.row))
        return node.share * add(*(nodes.own("direction", node.row, j)[0] * g for j, g in slopes))

    _vjp(nodes, part, part)


def curvature_vjp(sweep: Sweep) -> None:
    """The gradient of ``N : F''``, for a symmetric matrix ``N``.

    ``of seconds`` holds its entries within a row, and ``of deviations`` is ``2 N deviations``.
    """
    nodes = _Nodes(sweep)

    def within(node: _Node) -> Expr:
        density = node.row.term.density
        leaves = offsets_of(density)
        seconds = zip(pairs(len(leaves)), hessian(density, leaves), strict=True)
        return node.share * add(
            *(nodes.second("of seconds", node.row, at)[0] * x for at, x in seconds)
        )

    def between(node: _Node, is_centred: bool) -> Expr:
        row, total = node.row, ZERO
        for j, slope in enumerate(_slopes(row)) if node.index is not None else ():
            assert node.index is not None
            mean = nodes.own("slopes", row, j)[0] if is_centred else 0
            total += nodes.by_node("of deviations", row, j)[node.index] * (slope - mean)
        return node.root * total

    _vjp(
        nodes,
        lambda node: within(node) + between(node, True) / 2,
        lambda node: within(node) + between(node, False),
    )


@dataclass(frozen=True)
class Placed:
    """The rows at some offsets (batch, offset), and the inner clusters' nodes there, if any."""

    inputs: np.ndarray
    offsets: np.ndarray
    plan: Plan | None = None
    frames: np.ndarray | None = None
    shares: np.ndarray | None = None


@dataclass(frozen=True)
class RowDerivatives:
    """``slopes`` (batch, offset) and ``scores`` (batch, cluster, input), and the rest as named in
    `differentiate`. ``deviations`` are (vector of inner rows' offsets, node, lane).
    """

    values: np.ndarray
    slopes: np.ndarray
    scores: np.ndarray
    seconds: np.ndarray
    deviations: np.ndarray


def _lanes(x: np.ndarray) -> np.ndarray:
    """(batch, n) in the shape by which the kernel knows an array of vectors."""
    return x.reshape(len(x), x.shape[1] // LANES, 1, LANES)


class OffsetKernel(Kernel):
    """The programs above. The offsets of rows that hold inner effects come first.

    Attributes
    ----------
    firsts
        For each term of the form, where its offsets start. They lie as (step, offset, lane).
    """

    def __init__(self, packs: Packs) -> None:
        super().__init__(packs)
        terms = self.form.terms
        sizes = LANES * np.array(
            [
                packs.arguments[f"ends {number}"][-1] * len(offsets_of(term.density))
                for number, term in enumerate(terms)
            ]
        )
        is_inner = np.array(["effect" in term.density.kinds for term in terms])
        order = np.argsort(~is_inner, stable=True)
        self.firsts = (np.cumsum(sizes[order]) - sizes[order])[np.argsort(order)]
        self.size, self.inner_size = int(sizes.sum()), int(sizes[is_inner].sum())
        self.width = most_offsets(self.form)
        self._firsts = {f"first offset {n}": int(at) // LANES for n, at in enumerate(self.firsts)}

    def first_offsets(self, rows: int) -> np.ndarray:
        """Where each row's first offset lies, if the terms' last columns number the rows."""
        packs, firsts = self.packs, np.zeros(rows, int)
        for number, term in enumerate(self.form.terms):
            if count := len(offsets_of(term.density)):
                data, ends, counts = (
                    packs.arguments[f"{x} {number}"] for x in ("data", "ends", "counts")
                )
                pack = np.repeat(np.arange(len(counts)), np.diff(ends))
                steps = np.arange(len(pack)) - ends[pack]
                step, lane = np.nonzero(steps[:, None] < (counts * packs.real)[pack])
                numbers = data[step, term.columns - 1, lane].astype(int)
                firsts[numbers] = self.firsts[number] + step * count * LANES + lane
        return firsts

    def second_of(self, first: np.ndarray, later: int, earlier: int) -> np.ndarray:
        """The places in ``seconds`` for two offsets of the rows whose own start at ``first``."""
        step, lane = np.divmod(first, LANES)
        return ((step + later) * self.width + earlier) * LANES + lane

    def given(self, offsets: np.ndarray) -> dict[str, Any]:
        """The options with which any program of the sweep reads these offsets."""
        return self._firsts | {"offsets": _lanes(offsets)}

    def _options(self, at: Placed) -> tuple[float, dict[str, Any]]:
        """The cost of a row, and the options."""
        options = self.given(at.offsets)
        if at.plan is None:
            return 1, options
        return at.plan.mean, options | at.plan.arguments | {
            "frames": at.frames,
            "shares": at.shares,
        }

    def differentiate_rows(self, at: Placed, curvature: bool) -> RowDerivatives:
        """The ``curvature`` is for a batch of one."""
        (cost, options), nodes = self._options(at), at.plan.most if at.plan else 0
        size, inner_size = (self.size, self.inner_size) if curvature else (0, 0)
        slopes, seconds = np.empty(at.offsets.shape), np.zeros((1, size * self.width))
        deviations = np.zeros((1, inner_size // LANES, nodes, LANES))
        options |= {"slopes": _lanes(slopes), "seconds": _lanes(seconds)}
        options |= {"deviations": deviations, "with curvature": int(curvature)}
        outputs = {"values": 1, "scores": at.inputs.shape[1]}
        found = self._run(differentiate, at.inputs, outputs, cost, options)
        scores = self.packs.collect(found["scores"])
        return RowDerivatives(self._values(found), slopes, scores, seconds[0], deviations[0])

    def times_curvature(self, at: Placed, rows: RowDerivatives, x: np.ndarray) -> np.ndarray:
        """``F''`` times each row of ``x`` (n, offset)."""
        (cost, options), result = self._options(replace(at, offsets=x)), np.empty(x.shape)
        options |= {"seconds": _lanes(rows.seconds[None]), "deviations": rows.deviations[None]}
        if len(x):
            self._run(times_curvature, at.inputs, {}, cost, options | {"result": _lanes(result)})
        return result

    def slope_vjp(self, at: Placed, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient in the offsets, and that in the inputs for each cluster."""
        return self._vjp(slope_vjp, at, {"direction": _lanes(direction[None])})

    def curvature_vjp(
        self, at: Placed, slopes: np.ndarray, of_seconds: np.ndarray, of_deviations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `slope_vjp`. The arguments have the shapes of `RowDerivatives`."""
        options = {"slopes": _lanes(slopes), "of seconds": _lanes(of_seconds[None])}
        return self._vjp(curvature_vjp, at, options | {"of deviations": of_deviations[None]})

    def _vjp(
        self, stage: Callable[[Sweep], None], at: Placed, more: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        (cost, options), result = self._options(at), np.empty((1, self.size))
        options |= more | {"result": _lanes(result)}
        found = self._run(stage, at.inputs, {"scores": at.inputs.shape[1]}, 2 * cost, options)
        return result[0], self.packs.collect(found["scores"])[0]
