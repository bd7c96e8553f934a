"""Sums over lists of indices, each in one pass and with no temporary array.

SciPy's sparse matrices would do, but the values here change at every step of a search, and making
one of those costs more than a small model's product.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.routine import NOW, Runner
from pgmm.kernel.codegen.simd import DOUBLES, LANES
from pgmm.kernel.codegen.writer import Array, Cell, Index, Writer

_FULL = 6  # entries for each row and column, from which it pays to turn a batch into lanes


@dataclass(frozen=True)
class Scalars:
    """An array of single doubles, from its element ``first`` on."""

    writer: Writer
    name: str
    first: Index = 0

    def __getitem__(self, index: Index) -> Expr:
        return self.writer.number(self.name, index + self.first)

    def __setitem__(self, index: Index, x: Expr) -> None:
        self.writer.set_number(self.name, index + self.first, x)

    def vectors(self, index: Index) -> Array:
        """The elements from this one on, as vectors."""
        w = self.writer
        address = w.argument(self.name) + 8 * (index + self.first)
        return Array(w, w.code.inttoptr(address.value, DOUBLES.as_pointer()))


def add_to(w: Writer, name: str, index: Index, x: Expr) -> None:
    """Add to an element of an array of single doubles."""
    w.set_number(name, index, w.number(name, index) + x)


def _product(w: Writer) -> None:
    for j in w.range(w.argument("batch")):
        source, target = j * w.argument("columns size"), j * w.argument("rows size")
        for i in w.range(w.argument("count")):
            x = w.number("x", source + w.whole("columns", i))
            add_to(w, "result", target + w.whole("rows", i), w.number("values", i) * x)


def _sampled(w: Writer) -> None:
    for i in w.range(w.argument("count")):
        row, column, total = w.whole("rows", i), w.whole("columns", i), Cell(w)
        for j in w.range(w.argument("batch")):
            left = w.number("left", j * w.argument("rows size") + row)
            total.add(left * w.number("right", j * w.argument("columns size") + column))
        add_to(w, "result", i, total.get())


def _product_in_lanes(w: Writer) -> None:
    width = w.argument("width")
    for i in w.range(w.argument("count")):
        x = w.array("x").at(w.whole("columns", i) * width)
        result, value = w.array("result").at(w.whole("rows", i) * width), w.number("values", i)
        for j in w.range(width):
            result[j] += value * x[j]


def _sampled_in_lanes(w: Writer) -> None:
    width = w.argument("width")
    for i in w.range(w.argument("count")):
        left = w.array("left").at(w.whole("rows", i) * width)
        right, total = w.array("right").at(w.whole("columns", i) * width), Cell(w)
        for j in w.range(width):
            total.add(left[j] * right[j])
        add_to(w, "result", i, w.across(total.get()))


def _suits_lanes(run: Runner, batch: int, entries: int, sides: int) -> bool:
    return batch >= LANES and entries >= _FULL * sides and not run.is_recording


def _in_lanes(x: np.ndarray) -> np.ndarray:
    """(batch, n) as (n, batch), with zeros up to whole vectors."""
    turned = np.zeros((x.shape[1], len(x) + -len(x) % LANES))
    turned[:, : len(x)] = x.T
    return turned


def _entries(w: Writer) -> None:
    for i in w.range(w.argument("count")):
        a, b = (w.number("loadings", w.whole(name, i)) for name in "ab")
        second = w.number("sign", i) * w.number("seconds", w.whole("second", i))
        add_to(w, "result", w.whole("entry", i), a * b * second)


def _entries_vjp(w: Writer) -> None:
    for i in w.range(w.argument("count")):
        first, other, at = (w.whole(name, i) for name in ("a", "b", "second"))
        a, b = w.number("loadings", first), w.number("loadings", other)
        cotangent = w.hold(w.number("sign", i) * w.number("of entries", w.whole("entry", i)))
        of_product = w.hold(cotangent * w.number("seconds", at))
        add_to(w, "of seconds", at, cotangent * a * b)
        add_to(w, "of loadings", first, of_product * b)
        add_to(w, "of loadings", other, of_product * a)


@dataclass(frozen=True)
class Triplets:
    """The sparse matrix with ``size`` rows that has these ``values``. Repeated places add up."""

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    size: int
    run: Runner = NOW

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        """For a vector or (column, n). It is quickest if each column lies in one piece."""
        if x.ndim == 2 and _suits_lanes(self.run, x.shape[1], len(self.rows), self.size + len(x)):
            turned = _in_lanes(x.T)
            result = np.zeros((self.size, turned.shape[1]))
            arrays = {"values": self.values, "rows": self.rows, "columns": self.columns}
            sizes = {"count": len(self.rows), "width": turned.shape[1] // LANES}
            NOW(standalone(_product_in_lanes), arrays | sizes | {"x": turned, "result": result})
            return np.asfortranarray(result[:, : x.shape[1]])
        x = np.ascontiguousarray(x.T, float)
        return self.add_to(self.run.zeros(*x.shape[:-1], self.size), x, self.run).T

    def add_to(self, result: np.ndarray, x: np.ndarray, run: Runner = NOW) -> np.ndarray:
        """Add the product with each vector, of those that lie end to end in ``x``."""
        batch = result.size // self.size if self.size else 0
        sizes = {"rows size": self.size, "columns size": x.size // max(batch, 1), "batch": batch}
        arrays = {"values": self.values, "rows": self.rows, "columns": self.columns, "x": x}
        run(standalone(_product), sizes | arrays | {"result": result, "count": len(self.values)})
        return result

    def times(self, x: np.ndarray, run: Runner = NOW) -> np.ndarray:
        """The product with one vector."""
        return self.add_to(run.zeros(self.size), x, run)

    @classmethod
    def taking(cls, places: np.ndarray, times: np.ndarray | float = 1.0) -> Triplets:
        """The product is ``times * x[places]``."""
        return cls(np.full(len(places), times), np.arange(len(places)), places, len(places))

    @classmethod
    def summing(cls, places: np.ndarray, size: int, times: np.ndarray | float = 1.0) -> Triplets:
        """The product is ``bincount(places, times * x, size)``."""
        return cls(np.full(len(places), times), places, np.arange(len(places)), size)


def sampled_products(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray, run: Runner = NOW
) -> np.ndarray:
    """``(left.T @ right)[rows, columns]``."""
    if left.ndim == 2 and _suits_lanes(run, len(left), len(rows), left.shape[1] + right.shape[1]):
        left, right, result = _in_lanes(left), _in_lanes(right), np.zeros(len(rows))
        arrays = {"left": left, "right": right, "rows": rows, "columns": columns, "result": result}
        sizes = {"count": len(rows), "width": left.shape[1] // LANES}
        NOW(standalone(_sampled_in_lanes), arrays | sizes)
        return result
    left, right = np.ascontiguousarray(left, float), np.ascontiguousarray(right, float)
    return add_sampled(run.zeros(len(rows)), left, rows, right, columns, run)


def add_sampled(
    result: np.ndarray,
    left: np.ndarray,
    rows: np.ndarray,
    right: np.ndarray,
    columns: np.ndarray,
    run: Runner = NOW,
) -> np.ndarray:
    """Add `sampled_products`, of matrices or of single vectors."""
    sizes = {"rows size": left.shape[-1], "columns size": right.shape[-1], "count": len(rows)}
    arrays = {"left": left, "right": right, "rows": rows, "columns": columns, "result": result}
    run(standalone(_sampled), sizes | arrays | {"batch": left.size // left.shape[-1]})
    return result


@dataclass(frozen=True)
class Pairs:
    """The sums ``entries[entry] += sign * loadings[a] * loadings[b] * seconds[second]``."""

    a: np.ndarray
    b: np.ndarray
    entry: np.ndarray
    second: np.ndarray
    sign: np.ndarray

    def entries(
        self, loadings: np.ndarray, seconds: np.ndarray, size: int, run: Runner = NOW
    ) -> np.ndarray:
        result = run.zeros(size)
        arrays = {"loadings": loadings, "seconds": seconds, "result": result}
        run(standalone(_entries), vars(self) | arrays | {"count": len(self.a)})
        return result

    def entries_vjp(
        self, loadings: np.ndarray, seconds: np.ndarray, of_entries: np.ndarray, run: Runner = NOW
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of the ``seconds`` and of the ``loadings``."""
        found = {"of seconds": run.zeros(len(seconds)), "of loadings": run.zeros(len(loadings))}
        arrays = {"loadings": loadings, "seconds": seconds, "of entries": of_entries}
        run(standalone(_entries_vjp), vars(self) | arrays | found | {"count": len(self.a)})
        return found["of seconds"], found["of loadings"]
