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
    factors,
    intercept,
    summands,
    variable,
    walk,
)

# These come from the form of a density, and the algebra needs to see them cancel.
_STRUCTURAL = (0.0, 0.5, 1.0, math.inf)


def number_symbol(index: int) -> Expr:
    return variable(Symbol("number", index, (TINY, BIG)))


def _is_linear(term: Expr) -> bool:
    return all(base.op == "symbol" and power == 1 for base, power in factors(term))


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
                terms = [self._symbol(c, _is_linear(t)) * done[t] for t, c in summands(x)]
                done[x] = add(*terms, self._symbol(intercept(x)))
            else:
                done[x] = rebuild(x, [done[a] for a in x.args])
        return done[density]

    def _symbol(self, value: float, is_slope: bool = False) -> Expr:
        """A slope of one half is the user's own number, such as one over a scale of 2."""
        is_own = is_slope and abs(value) == 0.5
        if (abs(value) in _STRUCTURAL and not is_own) or math.isnan(value):
            return constant(value)
        size = self._symbols.setdefault(abs(value), number_symbol(len(self._symbols)))
        return size if value > 0 else -size
