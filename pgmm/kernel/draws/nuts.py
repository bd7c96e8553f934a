"""A transition of the No-U-Turn sampler, for a chain in each lane.

It is the multinomial sampler of Betancourt (2017), with Stan's three checks for a turn. All lanes
double their trajectories together, until the last has turned. To go backward a lane reverses its
trajectory, so the leapfrog steps always go forward.
"""

from __future__ import annotations

import numpy as np

from pgmm.algebra.expression import Expr
from pgmm.algebra.functions import exp, less, minimum, switch
from pgmm.kernel.codegen.writer import Array, Cell, Index, Int, Writer
from pgmm.kernel.draws.noise import Stream
from pgmm.kernel.draws.tape import run_steps

MAX_DEPTH = 10
STATISTICS = ("lp", "energy", "acceptance_rate", "n_steps", "tree_depth", "diverging")
_DIVERGENT = 1000  # a rise in the energy
# The subtrees that end at each point of a trajectory, and the lengths of all.
COUNTS = {
    "completed": np.array([(~n & (n + 1)).bit_length() - 1 for n in range(2**MAX_DEPTH)], np.int64),
    "lengths": 2 ** np.arange(MAX_DEPTH, dtype=np.int64),
}


class _Subtree:
    """The momenta at the two ends of a stretch of the trajectory, and the sum of all its own."""

    def __init__(self, memory: Array, size: Int, level: Index) -> None:
        self.first, self.last, self.total = (memory.at(size * (level * 3 + j)) for j in range(3))


class _Trajectory:
    """Its front end is the density's own ``position`` and ``gradient``."""

    def __init__(self, w: Writer) -> None:
        self.writer, self.size, work = w, w.argument("size"), w.array("work")
        self.position, self.gradient, self._height = (
            work.at(w.argument(name)) for name in ("position", "gradient", "height")
        )
        self.momentum, self.back_position, self.back_gradient = (w.scratch("size") for _ in "pxg")
        self._memory = w.scratch("size", 3 * (MAX_DEPTH + 2))
        self.newest = self.waiting(MAX_DEPTH + 1)

    def waiting(self, level: Index) -> _Subtree:
        """The stretch of ``2**level`` points that waits for the next one of that length."""
        return _Subtree(self._memory, self.size, level)

    def start(self, stream: Stream) -> tuple[Expr, Expr]:
        """The log density and the energy, with a new momentum."""
        w, whole, kinetic = self.writer, self.waiting(0), Cell(self.writer)
        for i in w.range(self.size):
            self.position[i] = self.back_position[i] = w.array("draw")[i]
        run_steps(w, "steps")
        for i in w.range(self.size):
            self.back_gradient[i] = w.array("gradient before")[i] = self.gradient[i]
            whole.first[i] = whole.last[i] = whole.total[i] = p = stream.normal()
            kinetic.add(p**2 / 2)
        return self._height[0], w.hold(kinetic.get() - self._height[0])

    def reverse(self, whole: _Subtree, where: Expr) -> None:
        ends = (self.position, self.back_position, 1), (self.gradient, self.back_gradient, 1)
        for i in self.writer.range(self.size):
            for front, back, sign in (*ends, (whole.last, whole.first, -1)):
                a, b = front[i], back[i]
                front[i], back[i] = switch(where, sign * b, a), switch(where, sign * a, b)
            whole.total[i] *= 1 - 2 * where
            self.momentum[i] = whole.last[i]

    def leapfrog(self) -> tuple[Expr, Expr]:
        """The log density and the energy after one step."""
        w, newest, kinetic = self.writer, self.newest, Cell(self.writer)
        for i in w.range(self.size):
            step = w.number("step sizes", i)
            self.momentum[i] = p = w.hold(self.momentum[i] + step / 2 * self.gradient[i])
            self.position[i] += step * p
        run_steps(w, "steps")
        for i in w.range(self.size):
            p = w.hold(self.momentum[i] + w.number("step sizes", i) / 2 * self.gradient[i])
            self.momentum[i] = newest.first[i] = newest.last[i] = newest.total[i] = p
            kinetic.add(p**2 / 2)
        return self._height[0], w.hold(kinetic.get() - self._height[0])

    def merge(self, level: Int) -> Expr:
        """Join the newest stretch to the one before it. It is one if they have not turned."""
        w, old, new = self.writer, self.waiting(level), self.newest
        products = [Cell(w) for _ in range(6)]
        for i in w.range(self.size):
            a, b, c, d = old.first[i], old.last[i], new.first[i], new.last[i]
            left, right = old.total[i], new.total[i]
            spans = (left + right, a, d), (left + c, a, c), (right + b, b, d)
            terms = (w.hold(total) * end for total, *ends in spans for end in ends)
            for cell, term in zip(products, terms, strict=True):
                cell.add(term)
            new.first[i], new.total[i] = a, left + right
        return w.hold(np.prod([less(0, cell.get()) for cell in products]))

    def wait(self, level: Int) -> None:
        old, new = self.waiting(level), self.newest
        for i in self.writer.range(self.size):
            old.first[i], old.last[i], old.total[i] = new.first[i], new.last[i], new.total[i]


def _copy(w: Writer, where: Expr, source: Array, target: Array) -> None:
    with w.when(where):
        for i in w.range(w.argument("size")):
            target[i] = switch(where, source[i], target[i])


def transition(w: Writer) -> None:
    """Move ``draw`` on, and fill in its ``statistics`` and the ``gradient before`` the move."""
    path, stream, candidate = _Trajectory(w), Stream(w, w.array("keys")[0]), w.scratch("size")
    start_height, start_energy = path.start(stream)
    height, energy, weight = Cell(w, start_height), Cell(w, start_energy), Cell(w, 1)
    accepted, steps, depth, diverged, going = Cell(w), Cell(w), Cell(w), Cell(w), Cell(w, 1)
    for level in w.range(MAX_DEPTH):
        with w.when(going.get()):
            path.reverse(path.waiting(level), w.hold(less(stream.uniform(), 0.5)))
            new_height, new_energy, new_weight, goes_on = (Cell(w) for _ in range(4))
            depth.add(going.get())
            length = w.whole("lengths", level)
            for point in w.range(2 * length, length):
                with w.when(going.get()):
                    here, level_energy = path.leapfrog()
                    fall, is_live = w.hold(start_energy - level_energy), going.get()
                    is_sound = w.hold(less(-_DIVERGENT, fall) * less(fall, np.inf))
                    own = w.hold(switch(is_sound, exp(minimum(fall, 500)), 0))
                    steps.add(is_live)
                    accepted.add(is_live * minimum(own, 1))
                    diverged.add(is_live * (1 - is_sound))
                    going.set(is_live * is_sound)
                    new_weight.add(own)
                    takes = w.hold(less(stream.uniform() * new_weight.get(), own))
                    _copy(w, takes, path.position, candidate)
                    new_height.set(switch(takes, here, new_height.get()))
                    new_energy.set(switch(takes, level_energy, new_energy.get()))
                    completed = w.whole("completed", point)
                    for below in w.range(completed):
                        # A turn within the new half rejects it. One of the whole only ends it.
                        goes_on.set(path.merge(below))
                        going.set(going.get() * switch(w.real(level - below), goes_on.get(), 1))
                    path.wait(completed)
            takes = w.hold(going.get() * less(stream.uniform() * weight.get(), new_weight.get()))
            _copy(w, takes, candidate, w.array("draw"))
            height.set(switch(takes, new_height.get(), height.get()))
            energy.set(switch(takes, new_energy.get(), energy.get()))
            weight.add(new_weight.get())
            going.set(going.get() * goes_on.get())
    found = height.get(), energy.get(), accepted.get() / steps.get(), steps.get(), depth.get()
    for i, value in enumerate([*found, diverged.get()]):
        w.array("statistics")[i] = value


def evaluate(w: Writer) -> None:
    """For each block of ``points``, run the steps and keep the values at ``places``."""
    work, size, count = w.array("work"), w.argument("size"), w.argument("place count")
    for block in w.range(w.argument("blocks")):
        for i in w.range(size):
            work[w.argument("position") + i] = w.array("points")[block * size + i]
        run_steps(w, "steps")
        for i in w.range(count):
            w.array("results")[block * count + i] = work[w.whole("places", i)]
