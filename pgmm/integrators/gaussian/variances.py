"""The residual variance of each group of rows that share one, as a function of the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import Expr, variable
from pgmm.integrators.gaussian.normal_form import parameter_symbols
from pgmm.integrators.gaussian.units import distinct
from pgmm.structure.sparsity import Entries
from pgmm.structure.terms.term import Term

_NO_EFFECTS = np.zeros(0)


class _OfTerm:
    """One row of a term for each of its groups."""

    def __init__(self, term: Term, variance: Expr) -> None:
        leaves = parameter_symbols(variance)
        table = [term.columns[s.index] for s in variance.symbols if s.kind == "column"]
        for design in (term.designs[s.index] for s in leaves if s.kind == "predictor"):
            table += list(
                np.hstack(Entries.of(design.matrix)).T
                if design.is_sparse
                else design.raw(slice(None)).T
            )
        first, self.group = np.zeros(1, int), np.zeros(term.size, int)
        if table:
            first, self.group = distinct(np.array(table, float))
        self.term, self.leaves = term.select(first), leaves
        slopes = [derivative(variance, variable(s)) for s in leaves]
        seconds = [derivative(x, variable(s)) for x, s in product(slopes, leaves)]
        self.value, self.expansion = Evaluator([variance]), Evaluator([variance, *slopes, *seconds])

    def designs(self, size: int) -> np.ndarray:
        """The derivative of each symbol in the inputs: (symbol, group, input)."""
        result = np.zeros((len(self.leaves), self.term.size, size))
        for matrix, leaf in zip(result, self.leaves, strict=True):
            is_scalar = leaf.kind == "input"
            own = 1 if is_scalar else self.term.designs[leaf.index].rows(slice(None))
            matrix[:, self.term.inputs_of(leaf)] = own
        return result

    def evaluate(self, evaluator: Evaluator, inputs: np.ndarray) -> np.ndarray:
        """(expression, ..., group)."""
        result = np.empty((len(evaluator.roots), *inputs.shape[:-1], self.term.size))
        for i, values in enumerate(evaluator(self.term.lookup(inputs, _NO_EFFECTS))):
            result[i] = values
        return result


class Variances:
    """Of the rows of some terms, end to end.

    Attributes
    ----------
    group : (row,)
    inputs
        The indices of those that the variances depend on. Derivatives are in these alone.
    """

    def __init__(self, terms: Sequence[Term], variances: Sequence[Expr], size: int) -> None:
        self._parts = list(map(_OfTerm, terms, variances))
        ends = np.cumsum([part.term.size for part in self._parts])
        self.count = int(ends[-1])
        self._spans = [slice(e - p.term.size, e) for p, e in zip(self._parts, ends, strict=True)]
        self.group = self._parts[0].group
        if len(terms) > 1:
            pairs = zip(self._parts, self._spans, strict=True)
            self.group = np.concatenate([part.group + span.start for part, span in pairs])
        is_used = np.zeros(size, bool)
        for part in self._parts:
            for leaf in part.leaves:
                is_used[part.term.inputs_of(leaf)] = True
        self.inputs = np.flatnonzero(is_used)
        self._designs = [part.designs(size)[..., self.inputs] for part in self._parts]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(..., group) from (..., input)."""
        return np.concatenate([part.evaluate(part.value, inputs)[0] for part in self._parts], -1)

    def expand(self, inputs: np.ndarray) -> VarianceExpansion:
        values, slopes, seconds = [], [], []
        for part, designs, span in zip(self._parts, self._designs, self._spans, strict=True):
            found, count = part.evaluate(part.expansion, inputs), len(designs)
            values.append(found[0])
            slopes.append((found[1 : 1 + count, :, None] * designs).sum(axis=0))
            pairs = zip(found[1 + count :], product(designs, repeat=2), strict=True)
            seconds += [(span, left.T * second, right) for second, (left, right) in pairs]
        return VarianceExpansion(np.concatenate(values), np.concatenate(slopes), seconds)


@dataclass(frozen=True)
class VarianceExpansion:
    """The ``values`` (group,) and their ``jacobian`` (group, own input) at one point."""

    values: np.ndarray
    jacobian: np.ndarray
    _seconds: list[tuple[slice, np.ndarray, np.ndarray]]

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        """The Hessian of ``weights @ values``: (own input, own input)."""
        zeros = np.zeros((self.jacobian.shape[1], self.jacobian.shape[1]))
        return sum((left * weights[span] @ right for span, left, right in self._seconds), zeros)
