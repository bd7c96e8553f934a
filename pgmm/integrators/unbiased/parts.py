"""The joint density as terms and fields, and its terms as tables of rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError

from pgmm.algebra.calculus import Evaluator, substitute
from pgmm.algebra.expression import ONE, Expr, add, symbol, walk
from pgmm.integrators.unbiased.fields import Scaled, as_scaled
from pgmm.kernel.draws.steps import Table
from pgmm.kernel.draws.tape import Tape
from pgmm.structure.structure import Structure
from pgmm.structure.terms.prior import Prior
from pgmm.structure.terms.term import Design, Term

MAX_FIELD_ENTRIES = 3_000_000  # each takes about 250 bytes, with its copy in every lane
_NARROW = 2  # columns of a design, up to which they are multiplied where they are used


class NoMachineCode(Exception):
    """Only PyTensor's density of the model can be sampled. The text is a clause that says why."""


class Parts:
    """What both samplers compute. ``theta`` is any point of high density.

    Attributes
    ----------
    terms
        The structure's, and then its precisions as rows of pairs of effects.
    fields
        Each with its `Scaled` form, if it has one.
    varying
        The precisions that depend on the parameters. Their entries follow the structure's inputs.
    """

    def __init__(self, structure: Structure, theta: np.ndarray) -> None:
        self.structure, self.input_count = structure, structure.inputs.size
        members: Any = structure.fields.members if structure.fields else ()
        if sum(f.size * len(f.sources) for f in members) > MAX_FIELD_ENTRIES:
            raise NoMachineCode(f"its fields' matrices have over {MAX_FIELD_ENTRIES:,} entries")
        raw = structure.inputs.basis @ theta
        self.fields: dict[Any, Scaled | None] = {f: as_scaled(f, raw) for f in members}
        self.terms = [part for term in structure.terms for part in _by_branch(term)]
        self.varying = [prior for prior in structure.priors if _varies(prior, structure)]
        for prior in structure.priors:
            self._add_prior(prior, structure.inputs(theta))

    def _add_prior(self, prior: Prior, inputs: np.ndarray) -> None:
        """A row for each entry of the precision and each copy, and one for each normaliser."""
        numbers, copies = _numbers(prior, inputs), prior.effects.shape[1]
        first, entries = self.input_count, len(prior.precision.pattern)
        self.input_count += len(numbers) * (varies := prior in self.varying)
        pairs = symbol("effect", 0) * symbol("effect", 1), prior.links(), np.arange(entries)
        alone = ONE, (prior.effects,), np.arange(entries, len(numbers))
        for factor, linked, own in pairs, alone:
            own, effects = np.repeat(own, copies), tuple(e.ravel() for e in linked)
            term = Term(prior.name, "prior", len(own), factor, effects)
            if varies:
                picks = sparse.eye_array(len(numbers), format="csr")[own]
                term = replace(term, designs=(Design.of(picks, first),))
            else:
                term = replace(term, columns=(numbers[own],))
            weight = symbol("predictor" if varies else "column", 0)
            self.terms.append(replace(term, density=weight * factor))

    def inputs(self, thetas: np.ndarray) -> np.ndarray:
        inputs = self.structure.inputs(thetas)
        return np.hstack([inputs, *([_numbers(p, x) for x in inputs] for p in self.varying)])


def _varies(prior: Prior, structure: Structure) -> bool:
    return any(structure.inputs.expressions[i].symbols for i in prior.inputs)


def _numbers(prior: Prior, inputs: np.ndarray) -> np.ndarray:
    """The coefficient of each pair of effects in the log density, and then the normalisers."""
    pattern = prior.precision.pattern
    try:
        here = prior.at(inputs)
    except LinAlgError:
        return np.full(len(pattern) + pattern.size, np.nan)
    return np.append(-here.entries * pattern.multiplicity / 2, prior.normalisers(here))


def _by_branch(term: Term) -> list[Term]:
    """Rows apart, where the data choose whether a slow function is needed, as censoring does."""
    for x in walk([term.density]):
        is_by_data = x.op == "switch" and x.args[0].kinds == {"column"}
        if is_by_data and any(y.op == "foreign" for y in walk([x])):
            (holds,) = Evaluator(x.args[:1])(lambda leaf: term.columns[leaf.index])
            halves = (
                (np.flatnonzero(holds != 0), x.args[1]),
                (np.flatnonzero(holds == 0), x.args[2]),
            )
            return [
                part
                for rows, branch in halves
                if len(rows)
                for part in _by_branch(
                    replace(term.select(rows), density=substitute(term.density, {x: branch}))
                )
            ]
    return [term]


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
