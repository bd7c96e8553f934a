"""Gradients of the slope and the curvature of ``F``, in the notation of `offsets`.

Each program stores ``result``, in the offsets, and ``scores``, in the inputs. The first two hold
the nodes still. The others give what the nodes' motion adds, which is as small as the rules' error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pgmm.algebra.calculus import gradient
from pgmm.algebra.expression import ZERO, Expr, add
from pgmm.kernel.codegen.writer import Array, Cell
from pgmm.kernel.rows.matrices import hessian, load_frame, pairs, triangle, vector
from pgmm.kernel.rows.mode import through_frame
from pgmm.kernel.rows.nodes import Rule
from pgmm.kernel.rows.row_nodes import Gradient, Node, Nodes, has_nodes
from pgmm.kernel.rows.sweep import Row, Sweep, offsets_of

type _AtNode = Callable[[Node], Expr]


@dataclass(frozen=True)
class _Sum:
    """A sum of ``part`` over rows and nodes, whose gradient is that of ``linearised`` while the
    shares stand still.
    """

    part: _AtNode
    linearised: _AtNode


def _each_pack(nodes: Nodes, of: _Sum) -> Iterator[_AtNode]:
    """A loop over the packs, with a function that has the sum's gradient, shares and all.

    A share moves with its node's log density, less the mean of those.
    """
    sweep, w = nodes.sweep, nodes.sweep.writer
    sums = w.scratch("most nodes") if nodes.d else None

    def whole(node: Node) -> Expr:
        weight = ZERO if sums is None or node.index is None else sums[node.index]
        return weight * node.row.term.density + of.linearised(node)

    for _ in nodes.packs():
        if sums is not None:
            sums.fill(nodes.count)
            for row in sweep.rows():
                for node in nodes.of(row) if has_nodes(row) else ():
                    assert node.index is not None
                    sums[node.index] += node.masked(of.part(node))
            sweep.gather(sums, nodes.count)
            total = Cell(w)
            for k in w.range(nodes.count):
                total.add(sums[k])
            for k in w.range(nodes.count):
                sums[k] -= nodes.shares[k] * total.get()
        yield whole


def _pull(nodes: Nodes, x: _AtNode, nodes_of: Callable[[Row], Iterable[Node]]) -> None:
    """Store the gradient of the present pack's sum of ``x``."""
    sweep = nodes.sweep
    scores = sweep.lanes("scores", sweep.inputs)
    for row in sweep.rows():
        result = Gradient(nodes, row)
        for node in nodes_of(row) if result.leaves else ():
            result.add(node, x(node))
        result.store("result", scores)
    sweep.gather(scores, sweep.inputs)


def _pull_through_frame(nodes: Nodes, x: _AtNode, rates: Array, has_volume: bool = False) -> None:
    """The same for the frame's motion alone. ``rates`` has room for a gradient at each node."""
    sweep, w, d = nodes.sweep, nodes.sweep.writer, nodes.d
    rates.fill(nodes.count * d)
    for row in sweep.rows():
        for node in nodes.of(row) if has_nodes(row) else ():
            assert node.index is not None
            for j, rate in enumerate(gradient(x(node), sweep.effects)):
                rates[node.index * d + j] += node.masked(rate)
    sweep.gather(rates, nodes.count * d)
    rule, cells = Rule(sweep), [Cell(w) for _ in range(sweep.form.frame)]
    for k in w.range(nodes.count):
        at_node = vector(rates[k * d + j] for j in range(d))
        for cell, part in zip(
            cells, [*at_node, *triangle(np.outer(at_node, rule.point(k)))], strict=True
        ):
            cell.add(part)
    cotangents = vector(cell.get() for cell in cells)
    if has_volume:
        _, scale = load_frame(sweep.lanes("frames", sweep.form.frame), d)
        cotangents[d:] += vector(triangle(np.diag(1 / scale.diagonal())))
    through = through_frame(sweep, [*cotangents])
    _pull(nodes, lambda node: through(node.row), lambda row: [Node(row)] if has_nodes(row) else [])


def _slopes(row: Row) -> list[Expr]:
    return gradient(row.term.density, offsets_of(row.term.density))


def _slope(nodes: Nodes) -> _Sum:
    def part(node: Node) -> Expr:
        slopes = enumerate(_slopes(node.row))
        return node.share * add(*(nodes.own("direction", node.row, j)[0] * g for j, g in slopes))

    return _Sum(part, part)


def _curvature(nodes: Nodes) -> _Sum:
    def within(node: Node) -> Expr:
        density = node.row.term.density
        leaves = offsets_of(density)
        seconds = zip(pairs(len(leaves)), hessian(density, leaves), strict=True)
        return node.share * add(
            *(nodes.second("of seconds", node.row, at)[0] * x for at, x in seconds)
        )

    def between(node: Node, is_centred: bool) -> Expr:
        row, total = node.row, ZERO
        for j, slope in enumerate(_slopes(row)) if node.index is not None else ():
            assert node.index is not None
            mean = nodes.own("slopes", row, j)[0] if is_centred else 0
            total += nodes.by_node("of deviations", row, j)[node.index] * (slope - mean)
        return node.root * total

    return _Sum(
        lambda node: within(node) + between(node, True) / 2,
        lambda node: within(node) + between(node, False),
    )


def slope_vjp(sweep: Sweep) -> None:
    """The gradient of ``F'`` times ``direction``."""
    nodes = Nodes(sweep)
    for x in _each_pack(nodes, _slope(nodes)):
        _pull(nodes, x, nodes.of)


def curvature_vjp(sweep: Sweep) -> None:
    """The gradient of ``N : F''``, for a symmetric matrix ``N``.

    ``of seconds`` holds its entries within a row, and ``of deviations`` is ``2 N deviations``.
    """
    nodes = Nodes(sweep)
    for x in _each_pack(nodes, _curvature(nodes)):
        _pull(nodes, x, nodes.of)


def value_by_frames(sweep: Sweep) -> None:
    nodes, rates = Nodes(sweep), sweep.writer.scratch("most nodes", sweep.form.dimension)
    for _ in nodes.packs():
        _pull_through_frame(nodes, lambda node: node.share * node.row.varying, rates, True)


def slope_by_frames(sweep: Sweep) -> None:
    nodes, rates = Nodes(sweep), sweep.writer.scratch("most nodes", sweep.form.dimension)
    for x in _each_pack(nodes, _slope(nodes)):
        _pull_through_frame(nodes, x, rates)


def curvature_by_frames(sweep: Sweep) -> None:
    nodes, rates = Nodes(sweep), sweep.writer.scratch("most nodes", sweep.form.dimension)
    for x in _each_pack(nodes, _curvature(nodes)):
        _pull_through_frame(nodes, x, rates)
