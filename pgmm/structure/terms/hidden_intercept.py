"""An intercept that hides in ordered cutpoints, whose first coordinate shifts them all.

A covariate far from zero is then nearly a constant that the cutpoints must undo, and the Hessian
loses its digits. So the design is centred, and the cutpoints are measured from its mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgmm.algebra.calculus import Evaluator, substitute
from pgmm.algebra.expression import Symbol, linear, symbol
from pgmm.structure.terms.inputs import Inputs
from pgmm.structure.terms.term import Design, Term

_NEARLY_CONSTANT = 1e-3  # the share of a constant's squares that the design leaves


def hidden_intercept(
    terms: Sequence[Term], inputs: Inputs, candidates: Sequence[int], raw: np.ndarray, effects: Any
) -> int | None:
    """The candidate that can undo any shift of the regressions, if that matters."""
    if not candidates or any(design.is_sparse for term in terms for design in term.designs):
        return None

    def is_regression(design: Design) -> bool:
        return design.start >= len(inputs.expressions)

    regressions = [x for term in terms for x in term.designs if is_regression(x)]
    if len({(x.start, x.width) for x in regressions}) != 1:
        return None
    rows = Design.stacked(regressions).matrix
    mean, squares = rows.mean(axis=0), rows.T @ rows / len(rows)
    if 1 - mean @ np.linalg.pinv(squares, hermitian=True) @ mean > _NEARLY_CONSTANT:
        return None

    def density(term: Term, shift: float, j: int) -> np.ndarray:
        moved = raw + shift * (np.arange(len(raw)) == j)
        known = term.lookup(inputs(np.linalg.solve(inputs.basis, moved)), effects)

        def shifted(leaf: Symbol) -> np.ndarray:
            is_shifted = leaf.kind == "predictor" and is_regression(term.designs[leaf.index])
            return known(leaf) + shift * is_shifted

        return Evaluator([term.density])(shifted)[0]

    for j in candidates:
        if all(np.allclose(density(term, 0, j), density(term, 1, j), 1e-6) for term in terms):
            return j
    return None


def mean_row(designs: Sequence[Design]) -> np.ndarray:
    """Over the rows of all of them."""
    sums = sum(design.raw(slice(None)).sum(axis=0) @ design.mixing for design in designs)
    return np.divide(sums, sum(len(design.blocks[0]) for design in designs))


def centred(design: Design, mean: np.ndarray) -> Design:
    ones = np.ones((len(design.blocks[0]), 1))
    return Design((*design.blocks, ones), np.vstack([design.mixing, -mean]))


def measured_from(row: np.ndarray, intercept: int, inputs: Inputs) -> Inputs:
    """With the ``intercept`` taken from the predictor's mean, in the inputs and in ``theta``."""
    mean = linear((symbol("theta", int(j)), float(row[j])) for j in np.flatnonzero(row))
    own, basis = symbol("theta", intercept), inputs.basis.copy()
    basis[intercept] += row @ inputs.basis
    expressions = [substitute(x, {own: own - mean}) for x in inputs.expressions]
    return Inputs(basis, expressions, inputs.coordinates, inputs.scalars)
