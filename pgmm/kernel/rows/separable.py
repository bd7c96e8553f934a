"""Exponentials that split into a row's factor and a node's: ``exp(a + b) = exp(a) exp(b)``.

With a random intercept, a pack then needs an ``exp`` for each row and one for each node, in place
of one for each pair of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pgmm.algebra.expression import ONE, Expr, factors, linear, product, scaled, summands, walk
from pgmm.algebra.functions import absolute, apply, less, minimum
from pgmm.kernel.codegen.lowering import decay, raw
from pgmm.kernel.codegen.writer import Array, Cell, Int, Writer

# Beyond this size of the row's part, a factor could overflow where the product does not.
_SAFE = 100.0
_SAME_IN_ALL_ROWS = {"effect", "input", "number"}


@dataclass(frozen=True)
class Split:
    """``whole`` is ``exp(row + node)``, or for a logistic function ``exp(-abs(row + node))``.

    The latter may have a ``sign`` from the data, which drops out where it is 1 or -1.
    """

    whole: Expr
    row: Expr
    node: Expr
    is_logistic: bool
    sign: Expr = ONE


def find_splits(density: Expr) -> list[Split]:
    found = (_split(x) for x in walk([density]) if x.op in ("exp", "softplus", "sigmoid"))
    return list({split.whole: split for split in found if split}.values())


def _split(x: Expr) -> Split | None:
    argument, sign, is_logistic = x.args[0], ONE, x.op != "exp"
    if is_logistic:
        size, rest = scaled(argument)
        sign = product((base, p) for base, p in factors(rest) if base.kinds == {"column"})
        argument = size * (rest / sign)
    node = linear((term, c) for term, c in summands(argument) if "effect" in term.kinds)
    if not node.kinds or not node.kinds <= _SAME_IN_ALL_ROWS:
        return None
    return Split(decay(x.args[0]) if is_logistic else x, argument - node, node, is_logistic, sign)


class NodeFactors:
    """The nodes' factors of some splits, for a block of up to ``size`` nodes."""

    def __init__(self, writer: Writer, splits: list[Split], size: int | str) -> None:
        self.writer = writer
        exponents = [s.node for s in splits] + [-s.node for s in splits if s.is_logistic]
        self.tables: dict[Expr, Array] = {x: writer.scratch(size) for x in dict.fromkeys(exponents)}

    def store(self, k: Int) -> None:
        """For the node whose effects are bound."""
        done: dict[Expr, Expr] = {}
        for x, table in self.tables.items():
            table[k] = done[x] = self.writer.hold(1 / done[-x] if -x in done else raw("exp", x))

    def for_row(self, split: Split) -> Callable[[Int], None]:
        """Computes the present row's factor. The result gives ``whole`` its value at a node."""
        w = self.writer
        rising = w.hold(raw("exp", split.row))
        falling = w.hold(1 / rising) if split.is_logistic else rising
        is_safe = apply(
            "and", less(absolute(split.row), _SAFE), apply("eq", absolute(split.sign), 1)
        )
        is_any_unsafe = w.any(1 - is_safe)

        def define(k: Int) -> None:
            value = rising * self.tables[split.node][k]
            if split.is_logistic:
                value = minimum(value, falling * self.tables[-split.node][k])
            result = Cell(w, value)
            with w.when(is_any_unsafe):
                result.set(split.whole)
            w.define(split.whole, result.get())

        return define
