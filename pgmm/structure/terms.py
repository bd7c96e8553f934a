"""Traced densities as terms: one expression each, with the columns that feed it.

A term's expression holds no data and no names, so it identifies a structure. Its symbols are

- ``effect j``: the row's ``j``-th effect;
- ``column j``: a data column;
- ``predictor j``: a design matrix times a run of the inputs;
- ``input j``: one of the first inputs, the same for every row.

The inputs are the few numbers through which the parameters reach the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmm import threads
from pgmm.algebra.calculus import Evaluator, rebuild, transform
from pgmm.algebra.expression import (
    ONE,
    ZERO,
    Expr,
    factors,
    intercept,
    linear,
    product,
    scaled,
    summands,
    symbol,
    walk,
)
from pgmm.algebra.functions import stable_gamma
from pgmm.structure.arrays import Column, columns


@dataclass(frozen=True)
class Design:
    """``hstack(blocks) @ mixing``, whose columns multiply the inputs from ``start`` on."""

    blocks: tuple[np.ndarray, ...]
    mixing: np.ndarray
    start: int = 0

    @property
    def width(self) -> int:
        return self.mixing.shape[1]

    def raw(self, rows: np.ndarray | slice) -> np.ndarray:
        parts = [b[rows] if isinstance(rows, slice) else b.take(rows, axis=0) for b in self.blocks]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def rows(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.dot(self.raw(rows), self.mixing)  # unlike @, it lets other threads run


@dataclass(frozen=True)
class Term:
    """Rows that share one log density: ``density`` plus ``constant``.

    ``source`` names the model variable. ``positions`` are the rows' flat indices in it, or
    ``None`` for all in order. ``role`` is ``likelihood``, ``prior`` (of effects) or ``check``.
    """

    source: str
    role: str
    size: int
    density: Expr
    effects: tuple[np.ndarray, ...] = ()
    columns: tuple[np.ndarray, ...] = ()
    designs: tuple[Design, ...] = ()
    constant: np.ndarray | float = 0.0
    positions: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> Term:
        """The term with only these rows."""
        return replace(
            self,
            size=len(rows),
            effects=tuple(e[rows] for e in self.effects),
            columns=tuple(c[rows] for c in self.columns),
            designs=tuple(replace(d, blocks=(d.raw(rows),)) for d in self.designs),
            constant=self.constant[rows]
            if isinstance(self.constant, np.ndarray)
            else self.constant,
            positions=rows if self.positions is None else self.positions[rows],
        )

    def lookup(self, inputs: np.ndarray, effects: np.ndarray) -> Any:
        """The values of the symbols, for `Evaluator`. Arrays are (..., input or effect)."""

        def value(leaf: Any) -> Any:
            if leaf.kind == "predictor":
                design = self.designs[leaf.index]
                own = inputs[..., design.start : design.start + design.width]
                return (own @ design.mixing.T) @ design.raw(slice(None)).T
            if leaf.kind == "effect":
                return np.take(effects, self.effects[leaf.index], axis=-1)
            return (
                inputs[..., leaf.index, None] if leaf.kind == "input" else self.columns[leaf.index]
            )

        return value

    def log_density(self, inputs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Each row's log density, by NumPy: (..., row)."""
        (values,) = Evaluator([self.density])(self.lookup(inputs, effects))
        batch = np.broadcast_shapes(inputs.shape[:-1], effects.shape[:-1])
        return np.broadcast_to(values + self.constant, (*batch, self.size))


def _is_data(x: Expr) -> bool:
    return x.kinds <= {"data"}


def _values(x: Expr) -> Any:
    if x.op in ("symbol", "constant"):
        return x.value.array if x.op == "symbol" else np.float64(x.value)
    leaves, evaluator = columns(x), Evaluator([x])

    def run(*parts: np.ndarray) -> np.ndarray:
        known: dict[Any, np.ndarray] = dict(zip(leaves, parts, strict=True))
        return evaluator(known.__getitem__)[0]

    return threads.elementwise(run, [leaf.array for leaf in leaves], float)


class TermBuilder:
    """Collects the terms of a model, and the inputs that they share.

    Parameters
    ----------
    is_untransformed
        Whether each parameter is untransformed, so that it can be a regression coefficient.
    """

    def __init__(self, is_untransformed: np.ndarray) -> None:
        self.is_untransformed = is_untransformed
        self.scalars: dict[Expr, Expr] = {}
        self._terms: list[Term] = []
        self._coefficients: list[list[tuple[Expr, ...] | None]] = []  # None for a regression

    def add(
        self, source: str, role: str, piece: Expr, size: int, positions: np.ndarray | None
    ) -> None:
        if piece is ZERO or not size:
            return
        # Sums go first, so that two gamma functions are seen together before either is opened.
        (piece,) = transform([piece], lambda x: stable_gamma(x, _is_data) if x.op == "sum" else x)
        (piece,) = transform([piece], lambda x: stable_gamma(x, _is_data))
        fixed = linear([(t, c) for t, c in summands(piece) if _is_data(t)], intercept(piece))
        varying = linear((t, c) for t, c in summands(piece) if not _is_data(t))
        cut = _Cut(self, size)
        density = cut(varying)
        constant = (
            fixed.value if fixed.op == "constant" else _values(fixed).astype(float, copy=False)
        )
        parts = tuple(cut.effects), tuple(cut.columns), tuple(cut.designs)
        self._terms.append(Term(source, role, size, density, *parts, constant, positions))
        self._coefficients.append(cut.coefficients)

    def is_linear(self, x: Expr) -> bool:
        """Whether ``x`` is a linear combination of untransformed parameters."""
        return not intercept(x) and all(
            t.op == "symbol" and t.value.kind == "theta" and self.is_untransformed[t.value.index]
            for t, _ in summands(x)
        )

    def weights(self, coefficients: Sequence[Expr]) -> np.ndarray:
        """Linear ``coefficients`` as a matrix, (coefficient, parameter)."""
        matrix = np.zeros((len(coefficients), len(self.is_untransformed)))
        for row, x in zip(matrix, coefficients, strict=True):
            for term, weight in summands(x):
                row[term.value.index] = weight
        return matrix

    def regressions(self) -> list[Design]:
        """The designs that are linear in the parameters, mixed onto them."""
        return [
            design
            for term, kinds in zip(self._terms, self._coefficients, strict=True)
            for design, kind in zip(term.designs, kinds, strict=True)
            if kind is None
        ]

    def finish(self, basis: np.ndarray) -> tuple[list[Term], list[Expr], np.ndarray]:
        """The terms, the inputs that are expressions, and the coordinates that follow them.

        The regression coefficients are inputs in the coordinates of ``basis``.
        """
        inputs = list(self.scalars)
        starts: dict[tuple[Expr, ...], int] = {}
        for coefficients in (c for kinds in self._coefficients for c in kinds):
            if coefficients is not None and coefficients not in starts:
                starts[coefficients] = len(inputs)
                inputs += coefficients
        used = np.flatnonzero(
            sum((d.mixing.any(axis=0) for d in self.regressions()), 0 * self.is_untransformed)
        )

        def place(design: Design, coefficients: tuple[Expr, ...] | None) -> Design:
            if coefficients is not None:
                return replace(design, start=starts[coefficients])
            mixing = design.mixing @ basis[:, used]
            first, last = np.flatnonzero(mixing.any(axis=0))[[0, -1]] if mixing.any() else (0, -1)
            return Design(design.blocks, mixing[:, first : last + 1], len(inputs) + first)

        terms = [
            replace(term, designs=tuple(map(place, term.designs, kinds)))
            for term, kinds in zip(self._terms, self._coefficients, strict=True)
        ]
        return terms, inputs, used


class _Cut:
    """Splits one traced expression into what the kernel computes and what it is given."""

    def __init__(self, builder: TermBuilder, size: int) -> None:
        self.builder, self.size = builder, size
        self.effects: list[np.ndarray] = []
        self.columns: list[np.ndarray] = []
        self.designs: list[Design] = []
        self.coefficients: list[tuple[Expr, ...] | None] = []
        self._done: dict[Expr, Expr] = {}
        self._predictors: dict[Expr, Expr] = {}

    def __call__(self, x: Expr) -> Expr:
        if x not in self._done:
            self._done[x] = self._cut(x)
        return self._done[x]

    def _cut(self, x: Expr) -> Expr:
        if not x.symbols:
            return x
        if _is_data(x):
            self.columns.append(_values(x))
            return symbol("column", len(self.columns) - 1)
        if x.kinds == {"theta"} and (x.op == "symbol" or not _is_simple(x)):
            number, rest = scaled(x)
            scalars = self.builder.scalars
            return number * scalars.setdefault(rest, symbol("input", len(scalars)))
        if x.op == "symbol" and x.value.kind == "effect":
            self.effects.append(x.value.array)
            return symbol("effect", len(self.effects) - 1)
        if x.op == "symbol" and not self._is_regression(x):
            return self._predictor([self._block(x.value)], None, x.value.coefficients)
        regression = [(t, c) for t, c in summands(x) if self._is_regression(t)]
        if any(t.kinds != {"theta"} for t, _ in regression):
            whole = linear(regression)
            rest = x - whole
            return self._regression(whole) + self(rest)
        if x.op == "product":
            shared = product((b, p) for b, p in factors(x) if b.kinds == {"theta"})
            if shared is not ONE and shared is not x:
                return self(shared) * self(x / shared)
        return rebuild(x, [self(a) for a in x.args])

    def _is_regression(self, x: Expr) -> bool:
        """Whether ``x`` is data times a linear combination of untransformed parameters."""
        rest = product((b, p) for b, p in factors(x) if not _is_data(b))
        if rest.op == "symbol" and rest.value.kind in ("design", "choice"):
            return rest is x and all(map(self.builder.is_linear, rest.value.coefficients))
        return self.builder.is_linear(rest)

    def _regression(self, x: Expr) -> Expr:
        number, x = scaled(x)
        if x not in self._predictors:
            blocks, weights = [], []
            for term, weight in summands(x):
                if term.op == "symbol" and isinstance(term.value, Column):
                    blocks.append(self._block(term.value))
                    weights.append(weight * self.builder.weights(term.value.coefficients))
                else:
                    data = product((b, p) for b, p in factors(term) if _is_data(b))
                    blocks.append(np.broadcast_to(_values(data), self.size)[:, None])
                    weights.append(weight * self.builder.weights([term / data]))
            self._predictors[x] = self._predictor(blocks, np.vstack(weights), None)
        return number * self._predictors[x]

    def _block(self, column: Column) -> np.ndarray:
        if column.kind == "choice":
            return column.array[:, None] == np.arange(len(column.coefficients))
        return column.matrix if column.array is None else column.matrix[column.array]

    def _predictor(
        self,
        blocks: list[np.ndarray],
        mixing: np.ndarray | None,
        coefficients: tuple[Expr, ...] | None,
    ) -> Expr:
        mixing = np.eye(len(coefficients or ())) if mixing is None else mixing
        self.designs.append(Design(tuple(blocks), mixing))
        self.coefficients.append(coefficients)
        return symbol("predictor", len(self.designs) - 1)


def _is_simple(x: Expr) -> bool:
    """A function of one parameter stays in the kernel, so its parts cancel exactly there."""
    return len(x.symbols) == 1 and all(n.op != "foreign" for n in walk([x]))
