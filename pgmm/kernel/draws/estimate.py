"""An unbiased estimate of each unit's integral, and a draw of its effects, from random points.

The outer effects get normal points in opposite pairs. Given each of those, every inner cluster gets
a lattice with a random shift. The mean weight is unbiased in any frame. One point, picked by its
weight, is a draw of the effects that is exact once theta is weighed by the estimate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from pgmm.algebra.expression import BIG, Expr, Operand
from pgmm.algebra.functions import HALF_LOG_2PI, absolute, exp, less, log, switch
from pgmm.kernel.codegen.writer import Int, Writer
from pgmm.kernel.draws.frames import Frames
from pgmm.kernel.draws.noise import Stream
from pgmm.kernel.draws.tape import run_steps


class _Sums:
    """Running sums of weights, ``exp(top) * total``, for as many as the argument ``count``."""

    def __init__(self, w: Writer, count: str) -> None:
        self.writer, self.count = w, w.argument(count)
        self.top, self.total = w.scratch(count), w.scratch(count)

    def reset(self) -> None:
        self.top.fill(self.count, -BIG)
        self.total.fill(self.count)

    def add(self, i: Int, log_weight: Expr, factor: Operand, chance: Expr) -> Expr:
        """Whether this point replaces the one picked so far. An overflow has no weight."""
        w, top = self.writer, self.top[i]
        log_weight = w.hold(switch(less(log_weight, BIG), log_weight, -math.inf))
        is_top, ratio = w.hold(less(top, log_weight)), w.hold(exp(-absolute(log_weight - top)))
        weight = w.hold(factor * switch(is_top, 1, ratio))
        self.total[i] = total = w.hold(self.total[i] * switch(is_top, ratio, 1) + weight)
        self.top[i] = switch(is_top, log_weight, top)
        return w.hold(less(chance * total, weight))

    def log_mean(self, i: Int, points: Int) -> Expr:
        return self.top[i] + log(self.total[i] * self.writer.hold(1 / self.writer.real(points)))


class _Points:
    """Writes the loops over the points, in the frame that has been found."""

    def __init__(self, frames: Frames) -> None:
        w = self.writer = frames.writer
        self.frames, self.on_lattice = frames, w.argument("effects on lattice")
        self.by_unit, self.by_cluster = _Sums(w, "units"), _Sums(w, "clusters")
        self.noise, self.steps, self.means, self.shifts, self.picked = (
            w.scratch("size") for _ in range(5)
        )
        self.volumes, self.is_picked = w.scratch("clusters"), w.scratch("units")

    def _members(self, cluster: Int) -> Iterator[tuple[Int, Int]]:
        """A loop over a cluster's effects, from the last, and their slots."""
        first, stop = (self.writer.whole("cluster ends", cluster + i) for i in range(2))
        for i in self.frames.backward(stop, first):
            yield i, i - first

    def average(self, stream: Stream) -> None:
        """Leave the log mean weights in the frames' heights, and the draw in their centre."""
        w, frames, draws = self.writer, self.frames, self.writer.argument("draws")
        drawn = w.scratch("size")
        self.by_unit.reset()
        for draw in w.range(draws):
            self._place_outer(draw, stream)
            run_steps(w, "outer rows")
            for i in w.range(frames.size, self.on_lattice):
                frames.unit_sums[frames.unit_of(i)] += self.noise[i] ** 2 / 2 + HALF_LOG_2PI
            with w.when(self.on_lattice):
                self._average_inner(stream)
            with w.when(1 - less(0, w.real(self.on_lattice))):
                run_steps(w, "inner rows")
            frames.add_cluster_sums()
            for unit in w.range(frames.units):
                height = frames.unit_sums[unit]
                self.is_picked[unit] = self.by_unit.add(unit, height, 1, stream.uniform())
            for i in w.range(frames.size):
                drawn[i] = switch(self.is_picked[frames.unit_of(i)], self.picked[i], drawn[i])
        for unit in w.range(frames.units):
            frames.heights[unit] = self.by_unit.log_mean(unit, draws)
        for i in w.range(frames.size):
            frames.centre[i] = drawn[i]

    def _place_outer(self, draw: Int, stream: Stream) -> None:
        """The effects on a lattice go to their means, given the others."""
        w, frames = self.writer, self.frames
        self.noise.fill(self.on_lattice)
        with w.when((draw + 1) % 2):
            for i in w.range(frames.size, self.on_lattice):
                self.noise[i] = stream.normal()
        for i in frames.backward(frames.size):
            self.noise[i] = value = w.hold(-self.noise[i])
            point = w.hold(frames.centre[i] + frames.substitute(self.steps, i, value))
            frames.effects[i] = self.means[i] = self.picked[i] = point

    def _average_inner(self, stream: Stream) -> None:
        w, frames, points = self.writer, self.frames, self.writer.argument("points")
        # The quantile function is tail * logit(p) + body * (p - 1/2), whose tails are exponential.
        tail, body = w.number("shape", 0), w.number("shape", 1)
        self.by_cluster.reset()
        for i in w.range(self.on_lattice):
            self.shifts[i] = stream.uniform()
        for point in w.range(points):
            sign = w.number("signs", point)
            for cluster in w.range(frames.clusters):
                self.volumes[cluster] = 1
                for i, slot in self._members(cluster):
                    p = w.hold(self.shifts[i] + w.number("lattice", slot * points + point))
                    p = w.hold(p - less(1, p))
                    stretch = w.hold(1 / (p * (1 - p) + 1e-100))
                    quantile = sign * (tail * log(w.hold(p**2 * stretch)) + body * (p - 0.5))
                    step = frames.substitute(self.steps, i, quantile, "column ends in cluster")
                    frames.effects[i] = self.means[i] + step
                    self.volumes[cluster] *= tail * stretch + body
            run_steps(w, "inner rows")
            for cluster in w.range(frames.clusters):
                height, volume = frames.cluster_sums[cluster], self.volumes[cluster]
                is_picked = self.by_cluster.add(cluster, height, volume, stream.uniform())
                for i, _ in self._members(cluster):
                    self.picked[i] = switch(is_picked, frames.effects[i], self.picked[i])
        for cluster in w.range(frames.clusters):
            frames.cluster_sums[cluster] = self.by_cluster.log_mean(cluster, points)


def estimate(w: Writer) -> None:
    """For each block of ``given`` values, the ``totals``; on request ``values`` and ``effects``.

    The search starts at ``start + start slopes @ offsets``. With no ``draws`` the results are
    Laplace's values and the mode.
    """
    frames, work = Frames(w), w.array("work")
    points, size, units = _Points(frames), frames.size, frames.units
    count, width = w.argument("given count"), w.argument("offset count")
    fixed_sums = work.at(w.argument("first fixed sum"))
    for block in w.range(w.argument("last block"), w.argument("first block")):
        for i in w.range(count):
            work[w.argument("first given") + i] = w.array("given")[block * count + i]
        run_steps(w, "fixed rows")
        for i in w.range(size):
            frames.effects[i] = w.number("start", i)
            for k in w.range(width):
                slope = w.number("start slopes", i * width + k)
                frames.effects[i] += slope * w.array("offsets")[block * width + k]
        frames.search()
        with w.when(w.argument("draws")):
            points.average(Stream(w, w.array("keys")[block]))
        for i in w.range(size):
            frames.heights[frames.unit_of(i)] += log(frames.scales[i])
        w.array("totals")[block] = 0
        for unit in w.range(units):
            value = frames.heights[unit] + fixed_sums[unit] + w.number("constants", unit)
            frames.heights[unit] = value = w.hold(switch(less(value, BIG), value, -math.inf))
            w.array("totals")[block] += value
        with w.when(w.argument("values")):
            for unit in w.range(units):
                w.array("values")[block * units + unit] = frames.heights[unit]
        with w.when(w.argument("effects")):
            for i in w.range(size):
                w.array("effects")[block * size + w.whole("effect order", i)] = frames.centre[i]
