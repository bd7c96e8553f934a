"""The steps of a computation on one work vector: tables of rows, and linear maps.

A *place* is an index into the work vector, which has a number in each lane. Every step adds to its
targets. All lanes use the same places, so crossed effects cost no more than independent ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement
from typing import Any, Literal

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import derivative
from pgmm.algebra.expression import ZERO, Expr, symbol, walk
from pgmm.algebra.functions import log, switch
from pgmm.kernel.codegen.lowering import as_product
from pgmm.kernel.codegen.program import Program, build, fingerprint, standalone
from pgmm.kernel.codegen.writer import Cell, Writer
from pgmm.kernel.rows.constants import Numbers, number_symbol

DISCARD = 0  # the place for what is not wanted
_BLOCK = 8  # rows of a dense matrix that are summed at once
_DENSE_SHARE = 0.25  # of a matrix's entries, from which its zeros are multiplied too
_LONGEST_RUN = 128  # rows whose factors, each at most 2, are multiplied before a log is taken
_MAX_LOADED = 512

# What a table adds: its values; those and their gradient; those and their first two derivatives in
# the effects; or the gradient of whatever was computed from its values.
type Task = Literal["values", "gradient", "curvature", "pullback"]


@dataclass(frozen=True, eq=False)
class Step:
    """A program with its arguments. ``cost`` is about its time, in multiplications."""

    program: Program
    arguments: Mapping[str, Any]
    cost: float = 0.0


@dataclass(frozen=True)
class Form:
    """A row's expression, with the number of its symbols of each kind.

    An ``effect`` or an ``operand`` has a place for each row, and a ``shared`` one for all rows.
    """

    expression: Expr
    effects: int
    operands: int
    shared: int
    columns: int
    numbers: int

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(self.effects), 2))


@dataclass(frozen=True, eq=False)
class Table:
    """Rows that share an ``expression``, each of which is added to its place in ``targets``."""

    expression: Expr
    targets: np.ndarray
    effects: list[np.ndarray] = field(default_factory=list)
    operands: list[np.ndarray] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)
    columns: list[np.ndarray] = field(default_factory=list)

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.targets, kind="stable")

    def _by_row(self, arrays: list[np.ndarray], dtype: type) -> np.ndarray:
        table: np.ndarray = np.empty((len(self.targets), len(arrays)), dtype)
        for j, array in enumerate(arrays):
            table[:, j] = array[self._order]
        return table

    @cached_property
    def _packed(self) -> tuple[Form, dict[str, Any]]:
        numbers, targets = Numbers(), self.targets[self._order]
        general = numbers.taken_from(self.expression)
        lists: list[Any] = [self.effects, self.operands, self.shared, self.columns, numbers.values]
        counts = map(len, lists)
        is_first = np.diff(targets, prepend=-1) > 0
        is_first[::_LONGEST_RUN] = True
        firsts = np.flatnonzero(is_first)
        return Form(general, *counts), {
            "runs": len(firsts),
            "run ends": np.append(firsts, len(targets)).astype(np.int64),
            "targets": targets[firsts].astype(np.int64),
            "places": self._by_row([*self.effects, *self.operands], np.int64),
            "columns": self._by_row(self.columns, float),
            "shared": np.array(self.shared, np.int64),
            "numbers": numbers.values,
        }

    def step(self, task: Task, to_slopes: int = 0, curvatures: Any = None) -> Step:
        """A derivative lies ``to_slopes`` places after its variable.

        ``curvatures`` gives the places for minus the second derivatives, from those of two effects.
        """
        form, arguments = self._packed
        arguments = arguments | {"to slopes": to_slopes}
        work = 4 + 2 * (form.effects + form.operands) + _work(form.expression)
        if task != "values":
            work += 6 + 3 * (form.effects + form.operands + form.shared)
        if task == "curvature":
            places = [curvatures(self.effects[a], self.effects[b]) for a, b in form.pairs]
            arguments["pairs"], work = self._by_row(places, np.int64), work + 4 * len(places)
        return Step(_program(form, task), arguments, work * len(self.targets))


def _work(expression: Expr) -> float:
    cheap = ("sum", "product", "switch", "lt", "le", "eq", "and", "or", "abs")
    nodes = [x for x in walk([expression]) if x.args]
    return sum(len(x.args) / 2 if x.op in cheap else 12 + 500 * (x.op == "foreign") for x in nodes)


@lru_cache(_MAX_LOADED)
def _program(form: Form, task: Task) -> Program:
    counts = form.effects, form.operands, form.shared, form.columns
    identity = f"{__name__} {task} {counts} {fingerprint([form.expression])}"
    return build(identity, lambda w: _write_table(w, form, task))


def _write_table(w: Writer, form: Form, task: Task) -> None:
    work, x = w.array("work"), form.expression
    slopes = work.at(w.argument("to slopes"))
    effects = [symbol("effect", j) for j in range(form.effects)]
    own = effects + [symbol("operand", j) for j in range(form.operands)]
    shared = [symbol("shared", j) for j in range(form.shared)]
    for i in range(form.numbers):
        w.bind(number_symbol(i), w.number("numbers", i))
    for j, leaf in enumerate(shared):
        w.bind(leaf, work[w.whole("shared", j)])
    varied = {"values": [], "curvature": effects}.get(task, own + shared)
    rates = {leaf: rate for leaf in varied if (rate := derivative(x, leaf)) is not ZERO}
    shared_sums = {leaf: Cell(w) for leaf in shared if leaf in rates}
    rest, factors = as_product(x)
    for run in w.range(w.argument("runs")):
        target, total, product = w.whole("targets", run), Cell(w), Cell(w, 1)
        for row in w.range(w.whole("run ends", run + 1), w.whole("run ends", run)):
            places = [w.whole("places", row * len(own) + j) for j in range(len(own))]
            for leaf, place in zip(own, places, strict=True):
                w.bind(leaf, work[place])
            for j in range(form.columns):
                w.bind(symbol("column", j), w.number("columns", row * form.columns + j))
            if task == "pullback":  # In the unused branch of a switch, a rate may be infinite.
                seed = slopes[target]
                found = {leaf: switch(seed, seed * rate, 0) for leaf, rate in rates.items()}
            else:
                found = rates
                total.add(w.hold(rest))
                for factor in factors:
                    product.set(product.get() * w.hold(factor))
            for leaf, rate in found.items():
                if leaf in shared_sums:
                    shared_sums[leaf].add(w.hold(rate))
                else:
                    slopes[places[own.index(leaf)]] += w.hold(rate)
            for n, (a, b) in enumerate(form.pairs if task == "curvature" else ()):
                if (second := derivative(derivative(x, own[a]), own[b])) is not ZERO:
                    # One effect may fill two slots of a row.
                    count = 1 if a == b else switch(w.real(places[a] - places[b]), 1, 2)
                    work[w.whole("pairs", row * len(form.pairs) + n)] -= count * w.hold(second)
        if task != "pullback":
            work[target] += total.get() - (log(product.get()) if factors else 0)
    for leaf, cell in shared_sums.items():
        slopes[w.whole("shared", leaf.value.index)] += cell.get()


def _write_clear(w: Writer) -> None:
    w.array("work").at(w.argument("first")).fill(w.argument("count"))


def clear(places: np.ndarray) -> Step:
    """Set consecutive places to zero."""
    arguments = {"first": int(places[0]) if len(places) else 0, "count": len(places)}
    return Step(standalone(_write_clear), arguments, len(places))


def _write_sparse(w: Writer) -> None:
    work = w.array("work")
    for row in w.range(w.argument("count")):
        total = Cell(w)
        for k in w.range(w.whole("ends", row + 1), w.whole("ends", row)):
            total.add(w.number("weights", k) * work[w.whole("sources", k)])
        work[w.whole("targets", row)] += total.get()


def _write_dense(w: Writer) -> None:
    work, width = w.array("work"), w.argument("width")
    for block in w.range(w.argument("count")):
        totals = [Cell(w) for _ in range(_BLOCK)]
        for k in w.range(width):
            value = work[w.whole("sources", k)]
            for i, total in enumerate(totals):
                total.add(w.number("weights", (block * width + k) * _BLOCK + i) * value)
        for i, total in enumerate(totals):
            work[w.whole("targets", block * _BLOCK + i)] += total.get()


def in_turn(matrix: Any, sources: np.ndarray, targets: np.ndarray) -> Step:
    """Add ``matrix @ sources`` to ``targets`` row by row, so a row may read an earlier result."""
    rows = sparse.csr_array(matrix)
    arguments = {
        "count": len(targets),
        "ends": rows.indptr.astype(np.int64),
        "sources": sources[rows.indices].astype(np.int64),
        "weights": rows.data.astype(float),
        "targets": targets.astype(np.int64),
    }
    return Step(standalone(_write_sparse), arguments, 3 * (rows.nnz + len(targets)))


def linear(matrix: Any, sources: np.ndarray, targets: np.ndarray) -> Step:
    """Add ``matrix @ sources`` to ``targets``."""
    if sparse.issparse(matrix) or np.count_nonzero(matrix) <= _DENSE_SHARE * matrix.size:
        return in_turn(matrix, sources, targets)
    spare = -len(targets) % _BLOCK
    blocks = np.vstack([matrix, np.zeros((spare, len(sources)))]).reshape(-1, _BLOCK, len(sources))
    arguments = {
        "count": len(blocks),
        "width": len(sources),
        "sources": sources.astype(np.int64),
        "weights": np.ascontiguousarray(blocks.mT, float),
        "targets": np.append(targets, [DISCARD] * spare).astype(np.int64),
    }
    return Step(standalone(_write_dense), arguments, 0.6 * blocks.size + 2 * len(targets))


def _write_dots(w: Writer) -> None:
    work = w.array("work")
    for row in w.range(w.argument("count")):
        target, left, right = (w.whole("places", row * 3 + j) for j in range(3))
        total = Cell(w)
        for k in w.range(w.argument("length")):
            total.add(work[left + k * w.argument("stride")] * work[right + k])
        work[target] += total.get()


def dots(targets: Any, left: Any, right: Any, length: int = 1, stride: int = 1) -> Step:
    """Add to each target the inner product of two runs of places, given by their first ones.

    The three arrays broadcast. The places of the ``left`` run are ``stride`` apart.
    """
    places = np.stack(np.broadcast_arrays(targets, left, right), axis=-1).astype(np.int64, "C")
    count = places.size // 3
    arguments = {"count": count, "places": places, "length": length, "stride": stride}
    return Step(standalone(_write_dots), arguments, 4 * count * length)
