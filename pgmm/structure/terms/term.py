"""A term: rows that share one expression for their log density, with the columns that feed it.

A term's expression holds no data and no names, so it identifies a structure. Its symbols are

- ``effect j``: the row's ``j``-th effect;
- ``column j``: a data column;
- ``predictor j``: a design matrix times a run of the inputs;
- ``input j``: one of the first inputs, the same for every row.

The inputs are the few numbers through which the parameters reach the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from pgmm import threads
from pgmm.algebra.calculus import Evaluator
from pgmm.algebra.expression import Expr, Symbol
from pgmm.structure.tracing.arrays import Column, columns, times_transposed
from pgmm.structure.tracing.fields import Fields

CONSTANT = -1  # stands for a term's constant among its columns


class FreeColumn(Column):
    """Data that will be replaced, such as a response. Only its bounds may shape the algebra."""


@dataclass(frozen=True, eq=False)
class Design:
    """``hstack(blocks) @ mixing``, whose columns multiply the inputs from ``start`` on.

    A sparse design has one sparse block, and a sparse ``mixing``.
    """

    blocks: tuple[Any, ...]
    mixing: Any
    start: int = 0

    @classmethod
    def of(cls, matrix: Any, start: int = 0) -> Design:
        width = matrix.shape[1]
        unit = sparse.eye_array(width, format="csr") if sparse.issparse(matrix) else np.eye(width)
        return cls((matrix,), unit, start)

    @classmethod
    def stacked(cls, designs: Sequence[Design]) -> Design:
        """The rows of several that multiply the same inputs."""
        stack = sparse.vstack if designs[0].is_sparse else np.vstack
        return cls.of(stack([design.matrix for design in designs]), designs[0].start)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.mixing, np.ndarray)

    @property
    def width(self) -> int:
        return self.mixing.shape[1]

    @property
    def matrix(self) -> Any:
        """All the rows, which stay sparse if they are."""
        return self.blocks[0] @ self.mixing if self.is_sparse else self.rows(slice(None))

    def raw(self, rows: np.ndarray | slice) -> Any:
        if self.is_sparse:
            return self.blocks[0][rows]
        parts = [b[rows] if isinstance(rows, slice) else b.take(rows, axis=0) for b in self.blocks]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def rows(self, rows: np.ndarray | slice) -> np.ndarray:
        if self.is_sparse:
            return (self.raw(rows) @ self.mixing).toarray()
        return np.dot(self.raw(rows), self.mixing)  # unlike @, it lets other threads run


@dataclass(frozen=True)
class Term:
    """Rows that share one log density: ``density`` plus ``constant``.

    ``source`` names the model variable. ``positions`` are the rows' flat indices in it, or
    ``None`` for all in order. ``role`` is ``likelihood``, ``prior`` (of effects) or ``check``.

    Where effects enter through linear predictors, ``outer`` is the same density with the symbol
    ``random k`` in place of ``random[k]``, the effects' part of a predictor. An index in
    ``effects`` beyond the last effect is that of an element of the ``fields``.

    ``free`` has the expression in the data of each column that is computed from a `FreeColumn`.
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
    outer: Expr | None = None
    random: tuple[Expr, ...] = ()
    fields: Fields | None = None
    free: dict[int, Expr] = field(default_factory=dict)

    def inputs_of(self, leaf: Symbol) -> slice:
        """The inputs that one of its symbols stands for."""
        if leaf.kind == "predictor":
            design = self.designs[leaf.index]
            return slice(design.start, design.start + design.width)
        return slice(leaf.index, leaf.index + 1) if leaf.kind == "input" else slice(0, 0)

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
        """The values of the symbols, for `Evaluator`: in all rows, or in a slice of them.

        Arrays are (..., input or effect).
        """
        extended = None  # the effects, and then the elements of the fields

        def value(leaf: Any, rows: slice = slice(None)) -> Any:
            nonlocal extended
            if leaf.kind == "predictor":
                design = self.designs[leaf.index]
                own = inputs[..., design.start : design.start + design.width]
                weights = times_transposed(own, design.mixing)
                return times_transposed(weights, design.raw(rows))
            if leaf.kind == "effect":
                places = self.effects[leaf.index]
                if self.fields is None or places[0] < effects.shape[-1]:
                    return np.take(effects, places[rows], axis=-1)
                if extended is None:
                    extended = self.fields.extend(inputs, effects)
                return np.take(extended, places[rows], axis=-1)
            if leaf.kind == "input":
                return inputs[..., leaf.index, None]
            return self.columns[leaf.index][rows]

        return value

    def log_density(self, inputs: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Each row's log density, by NumPy: (..., row)."""
        (values,) = Evaluator([self.density])(self.lookup(inputs, effects))
        batch = np.broadcast_shapes(inputs.shape[:-1], effects.shape[:-1])
        return np.broadcast_to(values + self.constant, (*batch, self.size))


def data_values(x: Expr) -> Any:
    """The rows of an expression in the data alone, or one number if it is a constant."""
    if x.op in ("symbol", "constant"):
        return x.value.array if x.op == "symbol" else np.float64(x.value)
    leaves, evaluator = columns(x), Evaluator([x])

    def run(*parts: np.ndarray) -> np.ndarray:
        known: dict[Any, np.ndarray] = dict(zip(leaves, parts, strict=True))
        return evaluator(known.__getitem__)[0]

    return threads.elementwise(run, [leaf.array for leaf in leaves], float)
