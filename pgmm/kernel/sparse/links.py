"""Products with a sparse matrix ``Y`` that has a dense block for each cluster.

A cluster's *links* are the columns that it touches, a run of the array ``linked`` that begins at
its entry of ``starts``. ``Y`` is stored as (link, rank). There is a program for each rank, so that
the compiler can unroll the loops over it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.routine import NOW, Runner
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.codegen.writer import Cell, Index, Int, Writer
from pgmm.kernel.sparse.triplets import add_to


def padded_rank(rank: int) -> int:
    """Whole vectors, unless the rank is so small that its numbers are taken one by one."""
    return rank if rank <= LANES // 2 else rank + -rank % LANES


class _Rows:
    """Reads and writes arrays (link, rank) in ``units``, which are vectors or single numbers."""

    def __init__(self, writer: Writer, rank: int) -> None:
        self.w, self.is_vector = writer, not rank % LANES
        self.units = rank // LANES if self.is_vector else rank

    def get(self, name: str, link: Int, unit: Index) -> Expr:
        at = link * self.units + unit
        return self.w.array(name)[at] if self.is_vector else self.w.number(name, at)

    def set(self, name: str, link: Int, unit: Index, x: Expr) -> None:
        if self.is_vector:
            self.w.array(name)[link * self.units + unit] = x
        else:
            self.w.set_number(name, link * self.units + unit, x)

    def projected(self, name: str, first: Int, end: Int, column: Int, unit: Int) -> Expr:
        """A unit of one cluster's part of ``Y x``, for a column of the matrix of this name."""
        w, total = self.w, Cell(self.w)
        for link in w.range(end, first):
            x = w.number(name, w.whole("linked", link) * w.argument("width") + column)
            total.add(self.get("y", link, unit) * x)
        return total.get()

    def total(self, part: Callable[[Int], Expr]) -> Expr:
        """The sum over the rank."""
        total = Cell(self.w)
        for unit in self.w.range(self.units):
            total.add(part(unit))
        return self.w.across(total.get()) if self.is_vector else total.get()


def _clusters(w: Writer) -> Iterator[tuple[Int, Int]]:
    """A loop over (first link, end of the links)."""
    for cluster in w.range(w.argument("clusters")):
        yield w.whole("starts", cluster), w.whole("starts", cluster + 1)


def _gram(w: Writer, rank: int) -> None:
    rows = _Rows(w, rank)
    for first, end in _clusters(w):
        for a in w.range(end, first):
            row = w.whole("rows", a)
            for b in w.range(a + 1, first):
                product = rows.total(lambda unit: rows.get("y", a, unit) * rows.get("y", b, unit))
                add_to(w, "matrix", row + w.whole("columns", b), -product)


def _times_matrix(w: Writer, rank: int) -> None:
    rows = _Rows(w, rank)
    together = next(n for n in (4, 3, 2, 1) if not rows.units % n)  # sums that share each entry
    for first, end in _clusters(w):
        for a in w.range(end, first):
            row = w.whole("rows", a)
            for unit in w.range(rows.units, step=together):
                totals = [Cell(w) for _ in range(together)]
                for b in w.range(end, first):
                    entry = w.number("matrix", row + w.whole("columns", b))
                    for i, total in enumerate(totals):
                        total.add(entry * rows.get("y", b, unit + i))
                for i, total in enumerate(totals):
                    rows.set("result", a, unit + i, total.get())


def _normal_product(w: Writer, rank: int) -> None:
    rows, width = _Rows(w, rank), w.argument("width")
    products = w.scratch(rows.units)
    for first, end in _clusters(w):
        for j in w.range(width):
            for unit in w.range(rows.units):
                products[unit] = rows.projected("x", first, end, j, unit)
            for link in w.range(end, first):
                product = rows.total(lambda unit: rows.get("y", link, unit) * products[unit])
                add_to(w, "result", w.whole("linked", link) * width + j, product)


def _times_factors(w: Writer, rank: int) -> None:
    """The vectors run along the rank."""
    rows, width = _Rows(w, rank), w.argument("width")
    for first, end in _clusters(w):
        for j in w.range(width):
            for unit in w.range(rows.units):
                total = rows.projected("left", first, end, j, unit)
                for link in w.range(end, first):
                    x = w.number("right", w.whole("linked", link) * width + j)
                    rows.set("result", link, unit, rows.get("result", link, unit) + total * x)


def _times_factors_by_column(w: Writer, rank: int) -> None:
    """For a rank that fills no vector, they run along the factors' columns."""
    vectors, products = w.argument("vectors"), w.scratch("vectors")
    for first, end in _clusters(w):
        for r in w.range(rank):
            products.fill(vectors)
            for link in w.range(end, first):
                entry, at = w.number("y", link * rank + r), w.whole("linked", link) * vectors
                for k in w.range(vectors):
                    products[k] += entry * w.array("left")[at + k]
            for link in w.range(end, first):
                total, at = Cell(w), w.whole("linked", link) * vectors
                for k in w.range(vectors):
                    total.add(products[k] * w.array("right")[at + k])
                w.set_number("result", link * rank + r, w.across(total.get()))


def _each_node(w: Writer, rank: int) -> Iterator[tuple[Int, Expr, Iterator[tuple[Int, Int]]]]:
    """A loop over the loadings, each with a loop over (place in the lanes, place in ``Y``)."""
    nodes = w.argument("nodes")
    for i in w.range(w.argument("count")):
        start = w.whole("steps", i) * nodes * LANES + w.whole("lanes", i)
        link = w.whole("links", i) * rank
        yield i, w.number("loadings", i), ((start + k * LANES, link + k) for k in w.range(nodes))


def _from_lanes(w: Writer, rank: int) -> None:
    for _, loading, places in _each_node(w, rank):
        for in_lanes, in_links in places:
            add_to(w, "y", in_links, loading * w.number("x", in_lanes))


def _from_lanes_vjp(w: Writer, rank: int) -> None:
    for i, loading, places in _each_node(w, rank):
        total = Cell(w)
        for in_lanes, in_links in places:
            cotangent = w.number("of y", in_links)
            add_to(w, "of x", in_lanes, loading * cotangent)
            total.add(w.number("x", in_lanes) * cotangent)
        w.set_number("of loadings", i, total.get())


type _Write = Callable[[Writer, int], None]


def _padded(x: np.ndarray, width: int) -> np.ndarray:
    if width == x.shape[1]:
        return np.ascontiguousarray(x, float)
    return np.pad(x, ((0, 0), (0, width - x.shape[1])))


@dataclass(frozen=True, eq=False)
class Links:
    """The pattern of ``Y``. Within a cluster, ``linked`` rises."""

    starts: np.ndarray
    linked: np.ndarray

    def _run(self, write: _Write, y: np.ndarray, run: Runner = NOW, **arguments: Any) -> None:
        if len(self.linked):
            y = _padded(y, padded_rank(y.shape[1]))
            own = {"starts": self.starts, "linked": self.linked, "clusters": len(self.starts) - 1}
            run(standalone(write, y.shape[1]), own | arguments | {"y": y})

    def subtract_gram(
        self,
        y: np.ndarray,
        matrix: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        run: Runner = NOW,
    ) -> None:
        """Take ``Y'Y`` from the lower triangle of a flat ``matrix``, in place.

        The entry for the links ``a`` and ``b`` lies at ``rows[a] + columns[b]``.
        """
        self._run(_gram, y, run, matrix=matrix, rows=rows, columns=columns)

    def times_matrix(
        self,
        y: np.ndarray,
        matrix: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        run: Runner = NOW,
    ) -> np.ndarray:
        """``Y matrix`` on the links. The symmetric ``matrix`` lies as above, but whole."""
        result = run.empty(len(y), padded_rank(y.shape[1]))
        self._run(_times_matrix, y, run, result=result, matrix=matrix, rows=rows, columns=columns)
        return result[:, : y.shape[1]]

    def normal_product(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """``Y'Y x``, for ``x`` (column, n)."""
        x, result = np.ascontiguousarray(x, float), np.zeros(x.shape)
        self._run(_normal_product, y, x=x, result=result, width=x.shape[1])
        return result

    def times_factors(self, y: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """``Y left right'`` on the links, for factors (column, n)."""
        result, width = np.zeros((len(y), padded_rank(y.shape[1]))), left.shape[1]
        vectors, write = -(-width // LANES), _times_factors
        if result.shape[1] < min(width, LANES):
            width, write = vectors * LANES, _times_factors_by_column
        factors = {"left": _padded(left, width), "right": _padded(right, width)}
        self._run(write, y, NOW, result=result, width=width, vectors=vectors, **factors)
        return result[:, : y.shape[1]]


class LinkSums:
    """``Y`` as sums of loadings times rows of an array (step, node, lane).

    Each loading has one of the ``places``, which count (step, lane), and one of the ``links``.
    """

    def __init__(self, places: np.ndarray, links: np.ndarray, size: int) -> None:
        self.size, (steps, lanes) = size, np.divmod(places, LANES)
        self._places = {"steps": steps, "lanes": lanes, "links": links, "count": len(links)}

    def _run(
        self, write: _Write, x: np.ndarray, arguments: dict[str, np.ndarray], run: Runner
    ) -> None:
        arguments = {name: np.ascontiguousarray(array) for name, array in arguments.items()}
        table = self._places | arguments | {"x": x, "nodes": x.shape[1]}
        run(standalone(write, padded_rank(x.shape[1])), table)

    def __call__(self, loadings: np.ndarray, x: np.ndarray, run: Runner = NOW) -> np.ndarray:
        """Its rank is the nodes, padded."""
        y = run.zeros(self.size, padded_rank(x.shape[1]))
        self._run(_from_lanes, x, {"loadings": loadings, "y": y}, run)
        return y

    def vjp(
        self, loadings: np.ndarray, x: np.ndarray, of_y: np.ndarray, run: Runner = NOW
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of ``x`` and of the loadings."""
        of_x, of_loadings = run.zeros(*x.shape), run.empty(len(loadings))
        arguments = {"loadings": loadings, "of y": of_y, "of x": of_x, "of loadings": of_loadings}
        self._run(_from_lanes_vjp, x, arguments, run)
        return of_x, of_loadings
