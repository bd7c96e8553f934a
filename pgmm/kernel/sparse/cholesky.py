"""A sparse Cholesky factor on a fixed pattern: its values, its solves, and its derivative.

The factor ``L`` is stored by columns in the order of elimination, each with its diagonal first.
Rows keep the matrix's own numbers, so no vector is ever permuted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from pgmm.algebra.functions import absolute, less, log, maximum, sqrt, switch
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.routine import NOW, Runner
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.codegen.writer import Cell, Int, Writer
from pgmm.kernel.sparse.triplets import Scalars

_LEAST_PIVOT = 1e-2  # that stands in for one that is not positive, as a share of the diagonal


def _columns(w: Writer, backward: bool = False) -> Iterator[tuple[Int, Int, Int]]:
    """A loop over (column, the place of its diagonal, its end)."""
    size = w.argument("size")
    for i in w.range(size):
        j = size - 1 - i if backward else i
        yield j, w.whole("starts", j), w.whole("starts", j + 1)


def _earlier(w: Writer, j: Int) -> Iterator[tuple[Int, Int, Int]]:
    """A loop over the entries of a column's own row: (their place, vectors, their column's end).

    From such an entry on, so many vectors of entries lie in consecutive rows.
    """
    for i in w.range(w.whole("row starts", j + 1), w.whole("row starts", j)):
        yield w.whole("in row", i), w.whole("vectors", i), w.whole("column ends", i)


def _factorise(w: Writer) -> None:
    factor, x, logs = (Scalars(w, name) for name in ("factor", "x", "log pivots"))
    for j, first, end in _columns(w):
        for p in w.range(end, first):
            x[w.whole("rows", p)] = factor[p]
        own = w.whole("rows", first)
        for p, vectors, last in _earlier(w, j):
            multiple = factor[p]
            for k in w.range(vectors):
                x.vectors(own)[k] -= multiple * factor.vectors(p)[k]
            for q in w.range(last, p + LANES * vectors):
                x[w.whole("rows", q)] -= multiple * factor[q]
        pivot = x[own]
        logs[own] = switch(less(0, pivot), log(pivot), np.nan)
        least = _LEAST_PIVOT * (1 + absolute(factor[first]))
        root = w.hold(sqrt(switch(less(0, pivot), pivot, maximum(-pivot, least))))
        factor[first], inverse = root, w.hold(1 / root)
        for p in w.range(end, first + 1):
            factor[p] = inverse * x[w.whole("rows", p)]


def _factorise_vjp(w: Writer) -> None:
    """The steps of `_factorise` in reverse (Smith, 1995)."""
    factor, x, result = (Scalars(w, name) for name in ("factor", "x", "result"))
    for j, first, end in _columns(w, backward=True):
        own, inverse = w.whole("rows", first), w.hold(1 / factor[first])
        of_root = Cell(w, result[first] + w.number("of logs", own) * inverse)
        for p in w.range(end, first + 1):
            x[w.whole("rows", p)] = result[p] = of_entry = w.hold(inverse * result[p])
            of_root.add(-of_entry * factor[p])
        x[own] = result[first] = w.hold(0.5 * inverse * of_root.get())
        for p, vectors, last in _earlier(w, j):
            multiple, total = factor[p], Cell(w)
            with w.when(vectors):
                for k in w.range(vectors):
                    of_entries = x.vectors(own)[k]
                    result.vectors(p)[k] -= of_entries * multiple
                    total.add(of_entries * factor.vectors(p)[k])
                total.set(w.across(total.get()))
            for q in w.range(last, p + LANES * vectors):
                of_entry = x[w.whole("rows", q)]
                result[q] -= of_entry * multiple
                total.add(of_entry * factor[q])
            result[p] -= total.get()


def _each_vector(w: Writer) -> Iterator[Scalars]:
    for k in w.range(w.argument("batch")):
        yield Scalars(w, "x", k * w.argument("size"))


def _forward(w: Writer) -> None:
    factor = Scalars(w, "factor")
    for x in _each_vector(w):
        for _, first, end in _columns(w):
            own = w.whole("rows", first)
            x[own] = value = w.hold(x[own] / factor[first])
            for p in w.range(end, first + 1):
                x[w.whole("rows", p)] -= value * factor[p]


def _backward(w: Writer) -> None:
    factor = Scalars(w, "factor")
    for x in _each_vector(w):
        for _, first, end in _columns(w, backward=True):
            own = w.whole("rows", first)
            total = Cell(w, x[own])
            for p in w.range(end, first + 1):
                total.add(-factor[p] * x[w.whole("rows", p)])
            x[own] = total.get() / factor[first]


class Triangle:
    """The pattern of ``L``, for a symmetric matrix with entries at ``a, b`` and on its diagonal.

    Attributes
    ----------
    rows, columns : (entry,)
        Where each entry of ``L`` lies.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, order: np.ndarray) -> None:
        self.order, self._rank, self.size = order, np.argsort(order), len(order)
        self._keys = _filled(self._key(a, b), self.size)
        columns, rows = np.divmod(self._keys, self.size)
        starts = np.searchsorted(columns, np.arange(self.size + 1))
        self.rows, self.columns = order[rows], order[columns]
        below = np.flatnonzero(rows != columns)
        in_row = below[np.argsort(rows[below], stable=True)]
        run_ends = np.flatnonzero(
            (np.diff(self.rows, append=-1) != 1) | (np.diff(columns, append=-1) != 0)
        )
        self._arguments = {
            "vectors": (run_ends[np.searchsorted(run_ends, in_row)] + 1 - in_row) // LANES,
            "size": self.size,
            "starts": starts,
            "rows": self.rows,
            "in row": in_row,
            "row starts": np.searchsorted(rows[in_row], np.arange(self.size + 1)),
            "column ends": starts[columns[in_row] + 1],
        }

    def _key(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = self._rank[a], self._rank[b]
        return np.minimum(a, b) * self.size + np.maximum(a, b)

    def find(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The places of entries that lie within the pattern."""
        return np.searchsorted(self._keys, self._key(a, b))

    def _run(self, write: Callable[[Writer], None], run: Runner, own: dict[str, Any]) -> None:
        run(standalone(write), self._arguments | own)

    def factorise(self, matrix: np.ndarray, run: Runner = NOW) -> np.ndarray:
        """Turn the ``matrix`` into its factor, and return the logs of the pivots.

        A pivot that is not positive has NaN. A positive one stands in for it in the factor, so that
        a Newton step still climbs.
        """
        logs, x = run.empty(self.size), run.empty(self.size)
        self._run(_factorise, run, {"factor": matrix, "x": x, "log pivots": logs})
        return logs

    def factorise_vjp(
        self, factor: np.ndarray, cotangent: np.ndarray, of_logs: np.ndarray, run: Runner = NOW
    ) -> None:
        """From the factor's ``cotangent``, and its log diagonal's, to the matrix's, in place."""
        own = {"factor": factor, "result": cotangent, "of logs": of_logs, "x": run.empty(self.size)}
        self._run(_factorise_vjp, run, own)

    def forward(self, factor: np.ndarray, x: np.ndarray, run: Runner = NOW) -> None:
        """``L^-1 x`` in place, along the last axis."""
        self._run(_forward, run, {"factor": factor, "x": x, "batch": x.size // self.size})

    def backward(self, factor: np.ndarray, x: np.ndarray, run: Runner = NOW) -> None:
        """The same for ``L'``."""
        self._run(_backward, run, {"factor": factor, "x": x, "batch": x.size // self.size})


def _filled(keys: np.ndarray, size: int) -> np.ndarray:
    """Sorted keys ``column * size + row``, with those that elimination fills in.

    A column passes its other rows on to the column of its first row.
    """
    columns, rows = np.divmod(np.sort(keys[keys % (size + 1) > 0]), size)
    starts, listed = np.searchsorted(columns, np.arange(size + 1)).tolist(), rows.tolist()
    below = [set(listed[starts[j] : starts[j + 1]]) for j in range(size)]
    for own in below:
        if len(own) > 1:
            parent = min(own)
            below[parent] |= own
            below[parent].remove(parent)
    columns = np.repeat(np.arange(size), [len(own) for own in below])
    rows = np.fromiter(chain.from_iterable(below), np.int64, len(columns))
    return np.sort(np.concatenate([columns * size + rows, np.arange(size) * (size + 1)]))
