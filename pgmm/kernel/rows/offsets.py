"""Derivatives in each row's offsets: the few linear predictors through which outer effects act.

``F`` is the sum of the clusters' log integrals, as a function of all the offsets. With ``g`` a
row's gradient in them and ``E``, ``Cov`` taken over its cluster's nodes, ``F' = E g``, and
``F''`` is ``E g'`` within a row plus ``Cov(g, g)`` between any two rows of a cluster. A row that
holds no inner effect has a single node, and so do all rows of a form without dimensions.

Arrays are laid out as ``offsets`` is, with one or several vectors for each of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmm.algebra.calculus import gradient
from pgmm.algebra.expression import add
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.codegen.writer import Cell
from pgmm.kernel.rows.kernel import Kernel
from pgmm.kernel.rows.matrices import hessian, pairs, store
from pgmm.kernel.rows.nodes import Rule
from pgmm.kernel.rows.packs import Packs
from pgmm.kernel.rows.row_nodes import Gradient, Nodes, has_nodes, most_offsets
from pgmm.kernel.rows.rules import Scheme
from pgmm.kernel.rows.sweep import Sweep, offsets_of


def differentiate(sweep: Sweep) -> None:
    """``slopes`` in the offsets and ``scores`` in the inputs; without dimensions, ``values`` too.

    ``with curvature``, also ``seconds``, which is ``E g'``, and ``deviations``, which is
    ``g - E g`` at each node times the root of its share.
    """
    w, nodes = sweep.writer, Nodes(sweep)
    raw = w.scratch("most nodes", most_offsets(sweep.form)) if nodes.d else None
    for _ in nodes.packs():
        scores, value = sweep.lanes("scores", sweep.inputs), Cell(w)
        for row in sweep.rows():
            density, first = row.term.density, Gradient(nodes, row)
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
                for j in range(count) if raw is not None and has_nodes(row) else ():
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
    w, nodes = sweep.writer, Nodes(sweep)
    sums = w.scratch("most nodes") if nodes.d else None
    for _ in sweep.packs():
        if sums is not None:
            count = Rule(sweep).count
            sums.fill(count)
            for row in sweep.rows():
                for j, x in enumerate(offsets_of(row.term.density) if has_nodes(row) else ()):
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
                for k in w.range(count) if sums is not None and has_nodes(row) else ():
                    assert sums is not None
                    total.add(nodes.by_node("deviations", row, j)[k] * sums[k])
                nodes.own("result", row, j)[0] = total.get()


@dataclass(frozen=True)
class Placed:
    """The rows at some offsets (batch, offset), and the inner clusters' nodes there, if any."""

    inputs: np.ndarray
    offsets: np.ndarray
    scheme: Scheme | None = None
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
        if at.scheme is None:
            return 1, options
        return at.scheme.mean, options | at.scheme.arguments | {
            "frames": at.frames,
            "shares": at.shares,
        }

    def differentiate_rows(self, at: Placed, curvature: bool) -> RowDerivatives:
        """The ``curvature`` is for a batch of one."""
        (cost, options), nodes = self._options(at), at.scheme.most if at.scheme else 0
        size, inner_size = (self.size, self.inner_size) if curvature else (0, 0)
        slopes = self.runner.empty(*at.offsets.shape)
        seconds = self.runner.zeros(1, size * self.width)
        deviations = self.runner.zeros(1, inner_size // LANES, nodes, LANES)
        options |= {"slopes": _lanes(slopes), "seconds": _lanes(seconds)}
        options |= {"deviations": deviations, "with curvature": int(curvature)}
        outputs = {"values": 1, "scores": at.inputs.shape[1]}
        found = self._run(differentiate, at.inputs, outputs, cost, options)
        scores = self.collect(found["scores"])
        return RowDerivatives(self._values(found), slopes, scores, seconds[0], deviations[0])

    def times_curvature(self, at: Placed, rows: RowDerivatives, x: np.ndarray) -> np.ndarray:
        """``F''`` times each row of ``x`` (n, offset)."""
        (cost, options), result = self._options(replace(at, offsets=x)), np.empty(x.shape)
        options |= {"seconds": _lanes(rows.seconds[None]), "deviations": rows.deviations[None]}
        if len(x):
            self._run(times_curvature, at.inputs, {}, cost, options | {"result": _lanes(result)})
        return result

    def pull(
        self, stage: Callable[[Sweep], None], at: Placed, vectors: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A stage of `pullbacks`: a gradient in the offsets, and by cluster in the inputs."""
        (cost, options), result = self._options(at), self.runner.empty(1, self.size)
        options |= {name: _lanes(x.reshape(1, x.size)) for name, x in vectors.items()}
        options["result"] = _lanes(result)
        found = self._run(stage, at.inputs, {"scores": at.inputs.shape[1]}, 2 * cost, options)
        return result[0], self.collect(found["scores"])[0]
