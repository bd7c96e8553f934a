"""Products with a sparse matrix ``Y`` that has a dense block for each cluster.

A cluster's ``links`` are the columns that it touches, a run of the array ``linked`` that begins at
its entry of ``starts``. ``Y`` is stored as (link, rank). Whichever axis runs along the vectors is
padded to whole ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pgmm.kernel.program import Program, build, words
from pgmm.kernel.simd import LANES
from pgmm.kernel.writer import Array, Cell, Int, Writer


def _clusters(w: Writer) -> Iterator[tuple[Int, Int]]:
    """A loop over (first link, end of the links)."""
    for cluster in w.range(w.argument("clusters")):
        yield w.whole("starts", cluster), w.whole("starts", cluster + 1)


def _row(w: Writer, name: str, index: Int) -> Array:
    return w.array(name).at(index * w.argument("vectors"))


def _gram(w: Writer) -> None:
    for first, end in _clusters(w):
        for a in w.range(end, first):
            left, row = _row(w, "y", a), w.whole("rows", a)
            for b in w.range(a + 1, first):
                right, total = _row(w, "y", b), Cell(w)
                for k in w.range(w.argument("vectors")):
                    total.add(left[k] * right[k])
                at = row + w.whole("columns", b)
                w.set_number("matrix", at, w.number("matrix", at) - w.across(total.get()))


def _times_matrix(w: Writer) -> None:
    for first, end in _clusters(w):
        for a in w.range(end, first):
            row = w.whole("rows", a)
            for k in w.range(w.argument("vectors")):
                total = Cell(w)
                for b in w.range(end, first):
                    entry = w.number("matrix", row + w.whole("columns", b))
                    total.add(entry * _row(w, "y", b)[k])
                _row(w, "result", a)[k] = total.get()


def _with_products(w: Writer) -> Iterator[tuple[Int, Int, Array]]:
    """A loop over each link and row of ``Y``, with that row times ``x``."""
    rank, vectors = w.argument("rank"), w.argument("vectors")
    products = w.scratch("rank", "vectors")
    for first, end in _clusters(w):
        products.fill(rank * vectors)
        for link in w.range(end, first):
            x = _row(w, "x", w.whole("linked", link))
            for r in w.range(rank):
                entry = w.number("y", link * rank + r)
                for k in w.range(vectors):
                    products[r * vectors + k] += entry * x[k]
        for link in w.range(end, first):
            for r in w.range(rank):
                yield link, link * rank + r, products.at(r * vectors)


def _normal_product(w: Writer) -> None:
    for link, at, product in _with_products(w):
        entry, result = w.number("y", at), _row(w, "result", w.whole("linked", link))
        for k in w.range(w.argument("vectors")):
            result[k] += entry * product[k]


def _times_factors(w: Writer) -> None:
    for link, at, product in _with_products(w):
        right, total = _row(w, "right", w.whole("linked", link)), Cell(w)
        for k in w.range(w.argument("vectors")):
            total.add(product[k] * right[k])
        w.set_number("result", at, w.across(total.get()))


@cache
def _program(write: Callable[[Writer], None]) -> Program:
    return build(f"{write.__module__}.{write.__name__}", write)


def _padded(x: np.ndarray) -> np.ndarray:
    if not x.shape[1] % LANES:
        return np.ascontiguousarray(x, float)
    padded = np.zeros((len(x), x.shape[1] + -x.shape[1] % LANES))
    padded[:, : x.shape[1]] = x
    return padded


@dataclass(frozen=True, eq=False)
class Links:
    """The pattern of ``Y``. Within a cluster, ``linked`` rises."""

    starts: np.ndarray
    linked: np.ndarray

    def _run(self, write: Callable[[Writer], None], **arguments: Any) -> None:
        if len(self.linked):
            own = {"starts": self.starts, "linked": self.linked, "clusters": len(self.starts) - 1}
            _program(write)(words(own | arguments))

    def subtract_gram(
        self, y: np.ndarray, matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> None:
        """Take ``Y'Y`` from the lower triangle of a flat ``matrix``, in place.

        The entry for the links ``a`` and ``b`` lies at ``rows[a] + columns[b]``.
        """
        y = _padded(y)
        self._run(
            _gram, y=y, matrix=matrix, rows=rows, columns=columns, vectors=y.shape[1] // LANES
        )

    def times_matrix(
        self, y: np.ndarray, matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """``Y matrix`` on the links. The symmetric ``matrix`` lies as above, but whole."""
        padded = _padded(y)
        result, vectors = np.empty(padded.shape), padded.shape[1] // LANES
        places = {"matrix": matrix, "rows": rows, "columns": columns}
        self._run(_times_matrix, y=padded, result=result, vectors=vectors, **places)
        return result[:, : y.shape[1]]

    def normal_product(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """``Y'Y x``, for ``x`` (column, n)."""
        y, padded = np.ascontiguousarray(y), _padded(x)
        result, vectors = np.zeros(padded.shape), padded.shape[1] // LANES
        self._run(_normal_product, y=y, x=padded, result=result, rank=y.shape[1], vectors=vectors)
        return result[:, : x.shape[1]]

    def times_factors(self, y: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """``Y left right'`` on the links, for factors (column, n)."""
        y, left, right = np.ascontiguousarray(y), _padded(left), _padded(right)
        result, sizes = np.empty(y.shape), {"rank": y.shape[1], "vectors": left.shape[1] // LANES}
        self._run(_times_factors, y=y, x=left, right=right, result=result, **sizes)
        return result
