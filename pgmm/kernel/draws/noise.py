"""Random numbers in machine code. Each depends only on its lane's key and on its own number."""

from __future__ import annotations

import math

from pgmm.algebra.expression import Expr, Operand, lift
from pgmm.algebra.functions import log, sqrt
from pgmm.kernel.codegen.writer import Cell, Writer

_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]


class Stream:
    """Uniform and normal numbers, from the counter ``start`` on."""

    def __init__(self, w: Writer, start: Operand) -> None:
        self.writer, self._counter = w, Cell(w, start)

    def uniform(self) -> Expr:
        self._counter.add(1)
        return self.writer.uniform(self._counter.get())

    def normal(self) -> Expr:
        """By Box and Muller's method, with a sine over half a turn."""
        w = self.writer
        radius = w.hold(sqrt(-2 * log(self.uniform())))
        angle, series = w.hold(math.pi * (self.uniform() - 0.5)), lift(0)
        for coefficient in reversed(_SINE):
            series = w.hold(series * angle**2 + coefficient)
        return w.hold(radius * angle * series)
