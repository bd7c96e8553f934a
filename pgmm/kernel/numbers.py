"""Take the numbers out of densities, so that one program serves every value of a constant."""

from __future__ import annotations

import math

import numpy as np

from pgmm.algebra.calculus import rebuild
from pgmm.algebra.expression import (
    BIG,
    TINY,
    Expr,
    Symbol,
    add,
    constant,
    intercept,
    summands,
    variable,
    walk,
)

# These come from the form of a density, and the algebra needs to see them cancel.
_STRUCTURAL = (0.0, 0.5, 1.0, math.inf)


def number_symbol(index: int) -> Expr:
    return variable(Symbol("number", index, (TINY, BIG)))


class Numbers:
    """Collects the sizes of the constants, such as a Student t's ``nu``, for ``number`` symbols."""

    def __init__(self) -> None:
        self._symbols: dict[float, Expr] = {}

    @property
    def values(self) -> np.ndarray:
        return np.array(list(self._symbols), float)

    def taken_from(self, density: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for x in walk([density]):
            if x.op == "constant":
                done[x] = self._symbol(x.value)
            elif x.op == "sum":
                terms = [self._symbol(c) * done[term] for term, c in summands(x)]
                done[x] = add(*terms, self._symbol(intercept(x)))
            else:
                done[x] = rebuild(x, [done[a] for a in x.args])
        return done[density]

    def _symbol(self, value: float) -> Expr:
        if abs(value) in _STRUCTURAL or math.isnan(value):
            return constant(value)
        size = self._symbols.setdefault(abs(value), number_symbol(len(self._symbols)))
        return size if value > 0 else -size
