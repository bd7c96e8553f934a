"""Sums over lists of indices, each in one pass and with no temporary array.

SciPy's sparse matrices would do, but the values here change at every step of a search, and making
one of those costs more than a small model's product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.kernel.program import Program, build, words
from pgmm.kernel.writer import Cell, Index, Writer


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
        w.set_number("result", i, total.get())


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


@cache
def _program(write: Callable[[Writer], None]) -> Program:
    return build(f"{write.__module__}.{write.__name__}", write)


def _run(write: Callable[[Writer], None], arguments: dict[str, Any]) -> None:
    _program(write)(words(arguments))


@dataclass(frozen=True)
class Triplets:
    """The sparse matrix with ``size`` rows that has these ``values``. Repeated places add up."""

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    size: int

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        """For a vector or (column, n). It is quickest if each column lies in one piece."""
        x = np.ascontiguousarray(x.T, float)
        result = np.zeros((*x.shape[:-1], self.size))
        sizes = {"rows size": self.size, "columns size": x.shape[-1], "count": len(self.values)}
        arrays = {"values": self.values, "rows": self.rows, "columns": self.columns, "x": x}
        _run(_product, sizes | arrays | {"result": result, "batch": result.size // self.size})
        return result.T


def sampled_products(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """``(left.T @ right)[rows, columns]``."""
    left, right = np.ascontiguousarray(left, float), np.ascontiguousarray(right, float)
    result = np.empty(len(rows))
    sizes = {"rows size": left.shape[1], "columns size": right.shape[1], "batch": len(left)}
    arrays = {"left": left, "right": right, "rows": rows, "columns": columns, "result": result}
    _run(_sampled, sizes | arrays | {"count": len(rows)})
    return result


@dataclass(frozen=True)
class Pairs:
    """The sums ``entries[entry] += sign * loadings[a] * loadings[b] * seconds[second]``."""

    a: np.ndarray
    b: np.ndarray
    entry: np.ndarray
    second: np.ndarray
    sign: np.ndarray

    def entries(self, loadings: np.ndarray, seconds: np.ndarray, size: int) -> np.ndarray:
        result = np.zeros(size)
        arrays = {"loadings": loadings, "seconds": seconds, "result": result}
        _run(_entries, vars(self) | arrays | {"count": len(self.a)})
        return result

    def entries_vjp(
        self, loadings: np.ndarray, seconds: np.ndarray, of_entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of the ``seconds`` and of the ``loadings``."""
        found = {"of seconds": np.zeros(len(seconds)), "of loadings": np.zeros(len(loadings))}
        arrays = {"loadings": loadings, "seconds": seconds, "of entries": of_entries}
        _run(_entries_vjp, vars(self) | arrays | found | {"count": len(self.a)})
        return found["of seconds"], found["of loadings"]
