"""The joint density as terms and fields, and its terms as tables of rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.algebra.calculus import substitute
from pgmm.algebra.expression import Expr, add, symbol
from pgmm.integrators.unbiased.fields import Scaled, as_scaled
from pgmm.kernel.draws.steps import Table
from pgmm.kernel.draws.tape import Tape
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term
from pgmm.structure.tracing.fields import Field

_NARROW = 2  # columns of a design, up to which they are multiplied where they are used


class Parts:
    """What both samplers compute. ``theta`` is any point of high density.

    Attributes
    ----------
    fields
        Each with its `Scaled` form, if it has one.
    """

    def __init__(self, structure: Structure, theta: np.ndarray) -> None:
        self.structure, self.terms = structure, structure.terms
        members = structure.fields.members if structure.fields else ()
        raw = structure.inputs.basis @ theta
        self.fields: dict[Field, Scaled | None] = {f: as_scaled(f, raw) for f in members}
        self.input_count = structure.inputs.size

    def inputs(self, thetas: np.ndarray) -> np.ndarray:
        return self.structure.inputs(thetas)


def as_table(term: Term, tape: Tape, inputs: np.ndarray, effects: np.ndarray) -> Table:
    """A term's rows, without targets. Its wide predictors become steps of the ``tape``.

    ``inputs`` and ``effects`` are places, and the latter go on to the fields' elements.
    """
    table = Table(term.density, np.zeros(0, int), [effects[e] for e in term.effects])
    table.columns.extend(term.columns)

    def shared(index: int) -> Expr:
        if inputs[index] not in table.shared:
            table.shared.append(int(inputs[index]))
        return symbol("shared", table.shared.index(inputs[index]))

    used = sorted(leaf.index for leaf in term.density.symbols if leaf.kind == "input")
    names = {symbol("input", i): shared(i) for i in used}
    for j, design in enumerate(term.designs):
        own = range(design.start, design.start + design.width)
        if design.width > _NARROW or design.is_sparse:
            names[symbol("predictor", j)] = symbol("operand", len(table.operands))
            table.operands.append(tape.affine(design.matrix, inputs[own]))
        else:
            first = len(table.columns)
            table.columns.extend(design.matrix.T)
            products = (symbol("column", first + k) * shared(i) for k, i in enumerate(own))
            names[symbol("predictor", j)] = add(*products)
    return replace(table, expression=substitute(term.density, names))


def select(table: Table, rows: np.ndarray) -> Table:
    """The table with the rows that a mask marks."""
    if rows.all():
        return table
    effects, operands, columns = (
        [x[rows] for x in arrays] for arrays in (table.effects, table.operands, table.columns)
    )
    return Table(table.expression, table.targets[rows], effects, operands, table.shared, columns)
