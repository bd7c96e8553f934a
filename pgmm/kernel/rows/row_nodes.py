"""Loops over each row's nodes, for the programs that differentiate in the offsets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pgmm.algebra.calculus import gradient
from pgmm.algebra.expression import ONE, ZERO, Expr
from pgmm.algebra.functions import sqrt, switch
from pgmm.kernel.codegen.writer import Array, Cell, Index, Int
from pgmm.kernel.rows.matrices import held, load_frame, store
from pgmm.kernel.rows.nodes import Rule
from pgmm.kernel.rows.packs import Form
from pgmm.kernel.rows.separable import NodeFactors, find_splits
from pgmm.kernel.rows.sweep import Row, Sweep, offsets_of


def most_offsets(form: Form) -> int:
    return max(len(offsets_of(term.density)) for term in form.terms)


def has_nodes(row: Row) -> bool:
    return "effect" in row.term.density.kinds


@dataclass(frozen=True)
class Node:
    """``share`` is its part of the cluster's integral, and ``root`` the square root of that."""

    row: Row
    index: Int | None = None
    share: Expr = ONE
    root: Expr = ONE

    def masked(self, x: Expr) -> Expr:
        """Zero where the node has no weight, for there its derivatives may have overflowed."""
        return switch(self.row.masked(self.share), x, 0)


class Nodes:
    """The present pack's nodes, from its ``frames`` and their ``shares``."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.d = sweep, sweep.form.dimension
        if self.d:
            self.points = sweep.writer.scratch("most nodes", self.d)
            self.roots = sweep.writer.scratch("most nodes")
            self._splits = {term: find_splits(term.density) for term in sweep.form.terms}
            every = [split for splits in self._splits.values() for split in splits]
            self._factors = NodeFactors(sweep.writer, every, "most nodes")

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
                    point = held(w, centre + scale @ rule.point(k))
                    store(self.points.at(k * self.d), point)
                    sweep.bind(sweep.effects, point)
                    self._factors.store(k)
                    self.roots[k] = sqrt(self.shares[k])
            yield

    def of(self, row: Row) -> Iterator[Node]:
        """A loop over a row's nodes, with the inner effects bound to each."""
        if not has_nodes(row):
            yield Node(row)
            return
        shortcuts = [self._factors.for_row(split) for split in self._splits[row.term]]
        for k in self.sweep.writer.range(self.count):
            self.sweep.bind(
                self.sweep.effects, [self.points[k * self.d + j] for j in range(self.d)]
            )
            for define in shortcuts:
                define(k)
            yield Node(row, k, self.shares[k], self.roots[k])

    def own(self, name: str, row: Row, offset: int, width: Index = 1) -> Array:
        """The vectors of an array that belong to one of a row's offsets."""
        return self.sweep.lanes(name, 0).at((row.first_offset + offset) * width)

    def by_node(self, name: str, row: Row, offset: int) -> Array:
        return self.own(name, row, offset, self.sweep.writer.argument("most nodes"))

    def second(self, name: str, row: Row, pair: tuple[int, int]) -> Array:
        """The vector for a pair of a row's offsets, of which the first is the later."""
        return self.own(name, row, pair[0], most_offsets(self.sweep.form)).at(pair[1])


class Gradient:
    """A row's sums over its nodes, for a gradient in its offsets and in the inputs."""

    def __init__(self, nodes: Nodes, row: Row) -> None:
        self.nodes, self.row, self.offsets = nodes, row, offsets_of(row.term.density)
        self.leaves = [*self.offsets, *(run.leaf for run in row.runs)]
        self.cells = [Cell(nodes.sweep.writer) for _ in self.leaves]

    def add(self, node: Node, x: Expr) -> None:
        for cell, slope in zip(self.cells, gradient(x, self.leaves), strict=True):
            if slope is not ZERO:
                cell.add(node.masked(slope))

    def store(self, name: str, scores: Array) -> None:
        for j in range(len(self.offsets)):
            self.nodes.own(name, self.row, j)[0] = self.cells[j].get()
        for run, cell in zip(self.row.runs, self.cells[len(self.offsets) :], strict=True):
            for at, factor in run.each(self.nodes.sweep.writer):
                scores[at] += cell.get() * factor
