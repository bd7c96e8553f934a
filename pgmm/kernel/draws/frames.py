"""The effects' mode and the Cholesky factor of their curvature, for another theta in each lane.

The effects are numbered in their order of elimination: the inner clusters, then the outer effects.
A *unit* is a set of rows and effects that is independent of all others, and has its own integral.
"""

from __future__ import annotations

from collections.abc import Iterator

from pgmm.algebra.expression import BIG, Expr
from pgmm.algebra.functions import absolute, less, maximum, minimum, sqrt, switch
from pgmm.kernel.codegen.writer import Array, Cell, Int, Writer
from pgmm.kernel.draws.tape import run_steps

_CUT = 0.25  # of a step that went too far
_ROUNDING = 1e-11


class Frames:
    """Writes the search, after which ``centre``, ``factor`` and ``scales`` hold the frame.

    The factor is stored column by column, each with its diagonal first. ``scales`` are the
    reciprocals of that diagonal.
    """

    def __init__(self, w: Writer) -> None:
        self.writer, work = w, w.array("work")
        self.size, self.units, self.clusters = map(w.argument, ("size", "units", "clusters"))
        self.effects, self.slopes, self.factor, self.scales, self.cluster_sums, self.unit_sums = (
            work.at(w.argument(f"first {name}"))
            for name in ("effect", "slope", "entry", "scale", "cluster sum", "unit sum")
        )
        self.centre, self._column, self._diagonal = (w.scratch("size") for _ in range(3))
        self.heights = w.scratch("units")  # of the log density at the centre

    def unit_of(self, i: Int) -> Int:
        return self.writer.whole("unit of effect", i)

    def backward(self, stop: Int, start: Int | int = 0) -> Iterator[Int]:
        for n in self.writer.range(stop - start):
            yield stop - n - 1

    def below(self, j: Int, ends: str = "column ends") -> Iterator[tuple[Int, Int]]:
        """A loop over the entries under column ``j``'s diagonal, and their rows."""
        w = self.writer
        for entry in w.range(w.whole(ends, j + 1), w.whole("column ends", j) + 1):
            yield entry, w.whole("entry rows", entry)

    def substitute(self, x: Array, j: Int, value: Expr, ends: str = "column ends") -> Expr:
        """A step of solving ``factor.T @ x = values``, which goes from the last effect back."""
        total = Cell(self.writer, value)
        for entry, i in self.below(j, ends):
            total.add(-self.factor[entry] * x[i])
        x[j] = result = self.writer.hold(total.get() * self.scales[j])
        return result

    def add_cluster_sums(self) -> None:
        w = self.writer
        for cluster in w.range(self.clusters):
            self.unit_sums[w.whole("unit of cluster", cluster)] += self.cluster_sums[cluster]

    def _factorise(self) -> None:
        w, factor, column = self.writer, self.factor, self._column
        for j in w.range(self.size):
            self._diagonal[j] = absolute(factor[w.whole("column ends", j)])
        for j in w.range(self.size):
            first = w.whole("column ends", j)
            column[j] = factor[first]
            for entry, i in self.below(j):
                column[i] = factor[entry]
            for n in w.range(w.whole("row ends", j + 1), w.whole("row ends", j)):
                start = w.whole("row entries", n)
                multiple = factor[start]
                for entry in w.range(w.whole("row stops", n), start):
                    column[w.whole("entry rows", entry)] -= multiple * factor[entry]
            factor[first] = root = w.hold(sqrt(self._positive_pivot(j)))
            self.scales[j] = scale = w.hold(1 / root)
            for entry, i in self.below(j):
                factor[entry] = column[i] * scale

    def _positive_pivot(self, j: Int) -> Expr:
        """Where the density is not concave, one that keeps the column bounded (Gill and Murray)."""
        w, pivot = self.writer, self._column[j]
        is_bad = w.hold(less(pivot, 1e-13 * self._diagonal[j] + 1e-300))
        raised = Cell(w, pivot)
        with w.when(is_bad):
            least = Cell(w, maximum(absolute(pivot), 1e-3 * self._diagonal[j] + 1e-6))
            for _, i in self.below(j):
                least.set(maximum(least.get(), self._column[i] ** 2 / (self._diagonal[i] + 1e-6)))
            raised.set(switch(is_bad, least.get(), pivot))
        return raised.get()

    def _newton_step(self, decrements: Array) -> None:
        """Turn the slopes into Newton's step."""
        w, x = self.writer, self.slopes
        decrements.fill(self.units)
        for j in w.range(self.size):
            x[j] = value = w.hold(x[j] * self.scales[j])
            decrements[self.unit_of(j)] += value**2
            for entry, i in self.below(j):
                x[i] -= self.factor[entry] * value
        for j in self.backward(self.size):
            self.substitute(x, j, x[j])

    def search(self) -> None:
        """Newton's method from the present effects, with ``start`` to fall back on.

        A lane that has arrived stands still, so its frame does not depend on the other lanes.
        """
        w, effects, tolerance = self.writer, self.effects, self.writer.number("tolerance")
        base, move = w.scratch("size"), w.scratch("size")
        decrements, gains, rose, is_stuck = (w.scratch("units") for _ in range(4))
        for i in w.range(self.size):
            base[i], move[i] = w.number("start", i), 0
        self.heights.fill(self.units, -BIG)
        gains.fill(self.units, BIG)
        is_stuck.fill(self.units)
        running, left = Cell(w, 1), Cell(w, w.real(w.argument("iterations")))
        with w.repeat(running):
            run_steps(w, "curvature")
            self.add_cluster_sums()
            self._factorise()
            self._newton_step(decrements)
            left.add(-1)
            is_short = Cell(w)
            for unit in w.range(self.units):
                height, best, decrement = self.unit_sums[unit], self.heights[unit], decrements[unit]
                floor = best - _ROUNDING * (1 + absolute(height))
                rose[unit] = has_risen = w.hold(less(floor, height) * less(decrement, BIG))
                self.heights[unit] = switch(has_risen, height, best)
                gains[unit] = gain = w.hold(switch(has_risen, decrement, _CUT * gains[unit]))
                # At a kink no step rises. Nor does one where not even the start has a density.
                is_lost = less(best, -BIG / 2) * less(gain, BIG * _CUT / 2)
                gives_up = less(gain, tolerance) + less(left.get(), 2) + is_lost
                was_stuck = is_stuck[unit]
                is_stuck[unit] = was_stuck + (1 - has_risen) * gives_up
                goes_on = switch(has_risen, less(tolerance, gain), 1)
                is_short.add(switch(was_stuck, 0, goes_on))
            running.set(is_short.get() * less(0, left.get()))
            is_moving = running.get()
            for i in w.range(self.size):
                has_risen, stays = rose[self.unit_of(i)], is_stuck[self.unit_of(i)]
                step = w.hold(switch(stays, 0, switch(has_risen, self.slopes[i], _CUT * move[i])))
                base[i] = origin = w.hold(switch(has_risen, effects[i], base[i]))
                move[i], self.centre[i] = step, origin + step
                effects[i] = switch(is_moving, origin + step, effects[i])
        for unit in w.range(self.units):  # with what the last step can be trusted to add
            gain = minimum(gains[unit] / 2, w.number("most gain"))
            self.heights[unit] = self.unit_sums[unit] + switch(is_stuck[unit], 0, gain)
