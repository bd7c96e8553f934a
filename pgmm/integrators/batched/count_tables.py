"""The parts of a log density that hold only a count and some scalars, summed over a table.

Counts repeat, so a negative binomial's gamma functions take one value for each distinct count.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import ZERO, Expr, linear, summands, symbol
from pgmm.integrators.batched.free_response import Free
from pgmm.structure.terms.term import CONSTANT, Term

_MANY_ROWS = 1000  # with fewer, the generated code is quicker than NumPy on the table


class Tabled:
    """A part of one term's ``density``, with its constant. ``rest`` is the term without them."""

    def __init__(self, free: Free, term: Term, leaf: Any) -> None:
        self.rows = free.spans[leaf]
        self.columns = {j: x for j, x in term.free.items() if x.symbols == {leaf}}
        known = {symbol("column", j).value for j in self.columns if j != CONSTANT}
        self.density = linear(
            (x, weight)
            for x, weight in summands(term.density)
            if all(s.kind == "input" or s in known for s in x.symbols)
        )
        kept = {j: x for j, x in term.free.items() if j != CONSTANT or j not in self.columns}
        constant = 0.0 if CONSTANT in self.columns else term.constant
        self.rest = replace(term, density=term.density - self.density, constant=constant, free=kept)
        self.inputs = sorted(s.index for s in self.density.symbols if s.kind == "input")
        self.pairs = list(combinations_with_replacement(self.inputs, 2))
        slopes = {i: derivative(self.density, symbol("input", i)) for i in self.inputs}
        curvatures = [derivative(slopes[i], symbol("input", j)) for i, j in self.pairs]
        self.evaluator = Evaluator([self.density, *slopes.values(), *curvatures])

    @classmethod
    def of(cls, free: Free, term: Term) -> Tabled | None:
        leaves: set[Any] = {s for x in term.free.values() for s in x.symbols if s in free.spans}
        if term.size < _MANY_ROWS or len(leaves) != 1:
            return None
        (leaf,) = leaves
        return (
            cls(free, term, leaf) if leaf.bounds[0] == 0 and leaf.array.size == term.size else None
        )


class Table:
    """Each response's distinct counts, end to end, with how often each comes."""

    def __init__(self, tabled: Tabled, responses: np.ndarray) -> None:
        self.tabled = tabled
        counts, frequencies = zip(*map(_distinct, responses[:, tabled.rows]), strict=True)
        self.sizes = np.array(list(map(len, counts)))
        self.starts, self.frequencies = (
            np.cumsum(self.sizes) - self.sizes,
            np.concatenate(frequencies),
        )
        expressions: list[Expr] = list(tabled.columns.values())
        found = Evaluator(expressions)(lambda leaf: np.concatenate(counts))
        self.columns = dict(zip(tabled.columns, found, strict=True))
        self.constants = np.add.reduceat(
            self.columns.get(CONSTANT, 0) * self.frequencies, self.starts
        )

    def add(
        self,
        which: np.ndarray,
        inputs: np.ndarray,
        value: np.ndarray,
        gradient: np.ndarray,
        hessian: np.ndarray,
    ) -> None:
        """Add its part of the density to these, for the responses ``which`` at their ``inputs``."""
        if self.tabled.density is ZERO:
            return
        sizes = self.sizes[which]
        starts = np.cumsum(sizes) - sizes
        at = np.arange(sizes.sum()) + np.repeat(self.starts[which] - starts, sizes)

        def lookup(leaf: Any) -> np.ndarray:
            is_input = leaf.kind == "input"
            return inputs[:, leaf.index].repeat(sizes) if is_input else self.columns[leaf.index][at]

        weights = self.frequencies[at]
        sums = (np.add.reduceat(x * weights, starts) for x in self.tabled.evaluator(lookup))
        value += next(sums)
        for i in self.tabled.inputs:
            gradient[:, i] += next(sums)
        for i, j in self.tabled.pairs:
            hessian[:, i, j] += next(sums)
            hessian[:, j, i] = hessian[:, i, j]


def _distinct(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if counts.max() > len(counts):
        return np.unique(counts, return_counts=True)
    frequencies = np.bincount(counts.astype(np.intp))
    present = np.flatnonzero(frequencies)
    return present, frequencies[present]
