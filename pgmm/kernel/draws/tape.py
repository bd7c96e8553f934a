"""Lists of steps: how they are laid out, differentiated, and called from machine code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from scipy import sparse

from pgmm.algebra.expression import Expr, intercept, node, summands, symbol, walk
from pgmm.kernel.codegen.simd import INT, LANES
from pgmm.kernel.codegen.writer import Writer
from pgmm.kernel.draws.steps import Step, Table, in_turn, linear
from pgmm.kernel.rows.packs import aligned

UNIT = 1  # the place that holds a one
FIRST_FREE = 2


class Tape:
    """Hands out places, and records the steps that fill them and the way back for derivatives."""

    def __init__(self) -> None:
        self.size = FIRST_FREE
        self.steps: list[Step] = []
        self._pullbacks: list[Callable[[int], Step]] = []

    def new(self, count: int) -> np.ndarray:
        self.size += count
        return np.arange(self.size - count, self.size)

    def pullbacks(self, to_slopes: int) -> list[Step]:
        """The steps in reverse, for derivatives that lie ``to_slopes`` after their variables."""
        return [make(to_slopes) for make in reversed(self._pullbacks)]

    def add(self, matrix: Any, sources: np.ndarray, targets: np.ndarray) -> None:
        """Add ``matrix @ sources`` to ``targets``."""
        if len(sources) and len(targets):
            self.steps.append(linear(matrix, sources, targets))
            self._pullbacks.append(lambda to: linear(matrix.T, targets + to, sources + to))

    def affine(self, matrix: Any, sources: np.ndarray, offset: Any = None) -> np.ndarray:
        """New places for ``offset + matrix @ sources``."""
        targets = self.new(matrix.shape[0])
        self.add(matrix, sources, targets)
        if offset is not None and np.any(offset):
            self.steps.append(in_turn(offset[:, None], np.array([UNIT]), targets))
        return targets

    def solve(self, lower: sparse.csc_array, places: np.ndarray) -> None:
        """Solve ``(I + lower.T) y = x`` in place, where ``lower`` is strictly triangular."""
        backward = sparse.csr_array(-lower.T)[::-1]
        self.steps.append(in_turn(backward, places, places[::-1]))
        self._pullbacks.append(lambda to: in_turn(-lower, places + to, places + to))

    def table(self, table: Table) -> None:
        self.steps.append(table.step("values"))
        self._pullbacks.append(lambda to: table.step("pullback", to))

    def expressions(self, roots: Sequence[Expr], variables: np.ndarray) -> np.ndarray:
        """Places for expressions whose symbols are numbers of the ``variables``.

        Like operations at the same depth share a step, so a new prior compiles next to nothing.
        """
        places: dict[Expr, int] = {}
        depths: dict[Expr, int] = {}
        groups: dict[tuple[int, Expr | None], list[Expr]] = defaultdict(list)
        for x in walk(roots):
            depths[x] = 1 + max((depths[a] for a in x.args), default=0)
            if x.op == "symbol":
                places[x] = variables[x.value.index]
            else:
                groups[depths[x], _operation(x)].append(x)
        for (_, operation), members in sorted(groups.items(), key=lambda pair: pair[0][0]):
            targets = self.new(len(members))
            places |= zip(members, targets, strict=True)
            if operation is None:
                self._sums(members, places, targets)
            else:
                operands = np.array([[places[a] for a in x.args] for x in members]).T
                self.table(Table(operation, targets, operands=list(operands)))
        return np.array([places[root] for root in roots], int)

    def _sums(self, sums: list[Expr], places: Mapping[Expr, int], targets: np.ndarray) -> None:
        entries = [(i, places[t], c) for i, x in enumerate(sums) for t, c in summands(x)]
        entries += [(i, UNIT, intercept(x)) for i, x in enumerate(sums)]
        rows, sources, weights = map(np.array, zip(*entries, strict=True))
        sources, columns = np.unique(sources, return_inverse=True)
        self.add(sparse.csr_array((weights, (rows, columns))), sources, targets)


def _operation(x: Expr) -> Expr | None:
    """The node's own operation on ``operand`` symbols, unless that is linear."""
    if x.op in ("sum", "constant"):
        return None
    operands = tuple(symbol("operand", j) for j in range(len(x.args)))
    return node(x.op, operands, x.value, (-np.inf, np.inf))


class Workspace:
    """A work vector (place, lane), and named lists of steps that are ready to run on it.

    ``arguments`` are what a program needs in order to `run_steps`. Each thread needs its own.
    """

    def __init__(self, size: int, lists: Mapping[str, Sequence[Step]]) -> None:
        self.work = aligned((size, LANES))
        self.work[:] = 0
        self.work[UNIT] = 1
        self._lists, self._tables = lists, list[np.ndarray]()  # which the addresses point into
        self.arguments: dict[str, Any] = {"work": self.work}
        for name, steps in lists.items():
            calls = [(step.program.address, self._table(step)) for step in steps]
            self.arguments |= {name: np.array(calls, np.int64), f"{name} count": len(calls)}

    def _table(self, step: Step) -> int:
        entries = step.program.entries({**step.arguments, "work": self.work})
        numbers = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in entries]
        self._tables.append(np.array(numbers, np.int64))
        return self._tables[-1].ctypes.data


def run_steps(w: Writer, name: str) -> None:
    """Write the calls of a `Workspace`'s list of steps."""
    kind = ir.FunctionType(INT, [INT]).as_pointer()
    for i in w.range(w.argument(f"{name} count")):
        address, table = (w.whole(name, 2 * i + j).value for j in range(2))
        w.code.call(w.code.inttoptr(address, kind), [table])


def in_lanes(rows: np.ndarray) -> np.ndarray:
    """(draw, n) as (block, n, lane). The last draw fills the spare lanes."""
    filled = np.vstack([rows, np.repeat(rows[-1:], -len(rows) % LANES, axis=0)])
    return np.ascontiguousarray(filled.reshape(len(filled) // LANES, LANES, -1).mT, float)


def from_lanes(blocks: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """These draws of (block, n, lane), as (draw, n)."""
    return blocks[draws // LANES, :, draws % LANES]
