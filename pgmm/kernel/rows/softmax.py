"""A log of three or more exponentials, as a choice among several options has.

The algebra nests ``logaddexp``, and each of those must wait for the ``exp`` and the ``log`` of the
one inside it. Scaled by the largest, the exponentials are independent, and share one ``log``.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

from pgmm.algebra.expression import Expr, walk
from pgmm.algebra.functions import maximum, sigmoid
from pgmm.kernel.codegen.lowering import raw
from pgmm.kernel.codegen.writer import Writer

_TINY = 1e-300  # keeps a share finite among options that are all negligible


def _options(x: Expr) -> list[Expr]:
    return [leaf for a in x.args for leaf in _options(a)] if x.op == "logaddexp" else [x]


@dataclass(frozen=True)
class Softmax:
    """``whole`` is the log of the sum of the exponentials of its `options`."""

    whole: Expr

    @cached_property
    def options(self) -> list[Expr]:
        return _options(self.whole)

    def define(self, w: Writer) -> tuple[Expr, Expr]:
        """Give ``whole`` and its derivatives their values, with the symbols as they are bound.

        It is ``top + log(total)``, and these two are returned. The total is at most the number of
        options, and at least one.
        """
        held = {x: w.hold(x) for x in self.options}
        top = w.hold(reduce(lambda a, b: w.hold(maximum(a, b)), held.values()))
        powers = {x: w.hold(raw("exp", value - top)) for x, value in held.items()}

        def total(x: Expr) -> Expr:
            if x.op != "logaddexp":
                return powers[x]
            a, b = x.args
            first, second = total(a), total(b)
            both = w.hold(first + second)
            inverse = w.hold(1 / (both + _TINY))
            w.define(sigmoid(a - b), first * inverse)
            w.define(sigmoid(b - a), second * inverse)
            return both

        whole = total(self.whole)
        w.define(self.whole, top + raw("log", whole))
        return top, whole


def find_softmaxes(density: Expr) -> list[Softmax]:
    """The outermost that vary with the effects, and whose options are all finite."""
    found = [x for x in walk([density]) if x.op == "logaddexp" and "effect" in x.kinds]
    inner = {a for x in found for a in x.args}
    outermost = (Softmax(x) for x in found if x not in inner)
    return [x for x in outermost if len(x.options) > 2 and all(a.finite for a in x.options)]
