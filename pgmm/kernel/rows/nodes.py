"""Sums over a rule's nodes in each cluster's frame: the integral, its moments and its derivatives.

A pack's rule is a run of rows in the table ``rules``. A row holds a point ``z``, a log weight
``a`` and a weight ``w``. The integral is ``|S| sum w exp(a + h(c + S z))``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pgmm.algebra.calculus import derivative, gradient
from pgmm.algebra.expression import BIG, ONE, ZERO, Expr, add, factors, product, scaled, summands
from pgmm.algebra.functions import exp, less, log, maximum, sqrt, switch
from pgmm.kernel.codegen.lowering import as_product
from pgmm.kernel.codegen.writer import Array, Cell, Index, Int
from pgmm.kernel.rows.matrices import (
    cholesky,
    held,
    load_frame,
    log_determinant,
    pairs,
    store,
    symmetric,
    triangle,
    vector,
)
from pgmm.kernel.rows.separable import NodeFactors, find_splits
from pgmm.kernel.rows.softmax import Softmax, find_softmaxes
from pgmm.kernel.rows.sweep import Row, Sweep

BLOCK = 64  # nodes at a time, so that their sums stay in the first-level cache
_MOST_FACTORS = 500  # in a product; each is at most 2, so a share divided by it cannot underflow


class Rule:
    """The present pack's rule."""

    def __init__(self, sweep: Sweep) -> None:
        w = self.writer = sweep.writer
        self.dimension = sweep.form.dimension
        self.first, self.count = (w.whole("spans", sweep.pack * 2 + i) for i in range(2))

    def _entry(self, k: Index, column: int) -> Expr:
        return self.writer.number("rules", (self.first + k) * (self.dimension + 2) + column)

    def point(self, k: Index) -> np.ndarray:
        return vector(self._entry(k, j) for j in range(self.dimension))

    def log_weight(self, k: Index) -> Expr:
        return self._entry(k, self.dimension)

    def weight(self, k: Index) -> Expr:
        return self._entry(k, self.dimension + 1)


class _Integrand:
    """A cluster's log density at many points, a block at a time."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.d = sweep, sweep.form.dimension
        self.points = sweep.writer.scratch(BLOCK * self.d)
        self.splits = {term: find_splits(term.density) for term in sweep.form.terms}
        self.softmaxes = {term: find_softmaxes(term.density) for term in sweep.form.terms}
        self._sums: dict[Softmax, tuple[Expr, Expr]] = {}  # as defined at the present point
        self.factors = NodeFactors(
            sweep.writer, [s for x in self.splits.values() for s in x], BLOCK
        )

    def blocks(
        self, rule: Rule, centre: np.ndarray, scale: np.ndarray
    ) -> Iterator[tuple[Int, Int]]:
        """A loop over (first node, number of nodes), with the block's points laid out."""
        w = self.sweep.writer
        for first in w.range(rule.count, step=BLOCK):
            count = (rule.count - first).at_most(BLOCK)
            for k in w.range(count):
                self.place(k, centre + scale @ rule.point(first + k))
            yield first, count

    def place(self, k: Int, point: np.ndarray) -> None:
        """Make this the block's point ``k``."""
        point = held(self.sweep.writer, point)
        store(self.points.at(k * self.d), point)
        self.sweep.bind(self.sweep.effects, point)
        self.factors.store(k)

    def each(self, row: Row, count: Int) -> Iterator[Int]:
        """For one row, a loop over the block's points, with the effects bound to each."""
        shortcuts = [self.factors.for_row(split) for split in self.splits[row.term]]
        for k in self.sweep.writer.range(count):
            self.sweep.bind(
                self.sweep.effects, [self.points[k * self.d + j] for j in range(self.d)]
            )
            for define in shortcuts:
                define(k)
            self._sums = {x: x.define(self.sweep.writer) for x in self.softmaxes[row.term]}
            yield k

    def evaluate(self, count: Int, into: Array, products: Array) -> None:
        """The part of the density that varies with the effects, as ``exp(into) / products``.

        An overflow counts as zero.
        """
        w = self.sweep.writer
        into.fill(count)
        products.fill(count, 1)
        factors, is_used = Cell(w), False

        def take_logs() -> None:
            for k in w.range(count):
                into[k] -= log(products[k])
                products[k] = 1
            factors.set(0)

        for row in self.sweep.rows():
            rest, parts = as_product(row.varying)
            choices = [x for x in self.softmaxes[row.term] if (x.whole, -1) in summands(rest)]
            rest += add(*(x.whole for x in choices))
            for k in self.each(row, count) if row.varying is not ZERO else ():
                tops, totals = ([self._sums[x][i] for x in choices] for i in range(2))
                into[k] += row.masked(rest - add(*tops))
                for part in (*parts, *totals):
                    products[k] *= switch(row.present, part, 1)
            if parts or choices:
                is_used = True
                factors.add(len(parts) + sum(math.log2(len(x.options)) for x in choices))
                with w.when(less(_MOST_FACTORS, factors.get())):
                    take_logs()
        if is_used:
            with w.when(self.sweep.shared):  # its lanes are added up as logs
                take_logs()
        self.sweep.gather(into, count)
        for k in self.sweep.writer.range(count):
            value = into[k]
            is_valid = w.hold(less(value + products[k], BIG))
            into[k], products[k] = (
                switch(is_valid, value, -math.inf),
                switch(is_valid, products[k], 1),
            )

    def weigh(
        self, rule: Rule, centre: np.ndarray, scale: np.ndarray, shares: Array, products: Array
    ) -> None:
        """Store the log integral in ``values``, and each node's share of the integral."""
        sweep, w = self.sweep, self.sweep.writer
        for first, count in self.blocks(rule, centre, scale):
            self.evaluate(count, shares.at(first), products.at(first))
        top, total = Cell(w, -math.inf), Cell(w)
        for k in w.range(rule.count):
            shares[k] = value = w.hold(shares[k] + rule.log_weight(k))
            top.set(maximum(top.get(), value))
        for k in w.range(rule.count):
            shares[k] = value = w.hold(exp(shares[k] - top.get()) * rule.weight(k) / products[k])
            total.add(value)
        inverse = w.hold(1 / total.get())
        for k in w.range(rule.count):
            shares[k] *= inverse
        (fixed,) = sweep.total(lambda row: [row.term.density - row.varying])
        sweep.lanes("values", 1)[0] = fixed + top.get() + log(total.get()) + log_determinant(scale)


def integrate(sweep: Sweep) -> None:
    """The log integrals in ``frames``: ``values``.

    On request also ``moments``, a frame that holds the mean and the covariance's factor, and the
    nodes' ``shares`` of the integral.
    """
    w, form, d = sweep.writer, sweep.form, sweep.form.dimension
    integrand, shares, products = (
        _Integrand(sweep),
        w.scratch("most nodes"),
        w.scratch("most nodes"),
    )
    for _ in sweep.packs():
        centre, scale = load_frame(sweep.lanes("frames", form.frame), d)
        rule = Rule(sweep)
        integrand.weigh(rule, centre, scale, shares, products)
        with w.when(w.argument("moments")):
            sums = [Cell(w) for _ in range(form.frame)]
            for k in w.range(rule.count):
                z, share = rule.point(k), shares[k]
                for cell, x in zip(sums, [*z, *triangle(np.outer(z, z))], strict=True):
                    cell.add(share * x)
            mean, squares = np.split(vector(cell.get() for cell in sums), [d])
            root, _ = cholesky(w, symmetric(squares, d) - np.outer(mean, mean))
            store(
                sweep.lanes("moments", form.frame),
                [*(centre + scale @ mean), *triangle(scale @ root)],
            )
        with w.when(w.argument("shares")):
            kept = sweep.lanes("shares", w.argument("most nodes"))
            for k in w.range(rule.count):
                kept[k] = shares[k]


def _only_where(condition: Expr, x: Expr, weight: Expr = ONE) -> Expr:
    """``weight * x``, or else zero even if that has overflowed.

    Derivatives differ mostly by factors that are bare symbols. Left outside, they share the rest.
    """
    number, rest = scaled(x)
    symbols = product((base, p) for base, p in factors(rest) if base.op == "symbol" and p > 0)
    return number * symbols * switch(condition, weight * rest / symbols, 0)


def first_derivatives(sweep: Sweep) -> None:
    """`differentiate` without the rows' second derivatives, whose code grows as their square."""
    differentiate(sweep, has_curvature=False)


def differentiate(sweep: Sweep, has_curvature: bool = True) -> None:
    """``values``, with their derivatives while the frames stand still.

    ``scores`` are in the inputs and ``cotangents`` in the frames. The Hessian, on request, is
    Louis's: the nodes' mean Hessian plus the covariance of their gradients.
    """
    w, form, d, inputs = sweep.writer, sweep.form, sweep.form.dimension, sweep.inputs
    integrand, shares, products = (
        _Integrand(sweep),
        w.scratch("most nodes"),
        w.scratch("most nodes"),
    )
    slopes, rates = w.scratch("inputs size", BLOCK), w.scratch(d * BLOCK)
    spare = [w.scratch(BLOCK) for _ in range(max(len(term.sparse) for term in form.terms))]
    wanted = w.argument("with hessian")

    def by_node() -> Iterator[Array]:
        """A loop over the derivatives in each input and each effect, at the block's nodes."""
        yield from (slopes.at(i * BLOCK) for i in sweep.reached())
        yield from (rates.at(j * BLOCK) for j in w.range(d))

    def visit(row: Row, count: Int, share: Array) -> None:
        density = row.term.density
        curvatures = row.curvatures(density) if has_curvature else {}
        means = [Cell(w) for _ in curvatures]
        designs = [run for run in row.runs if run.values is not None]
        for k in integrand.each(row, count):
            weight = share[k]
            # Where a node has no weight, its derivatives may have overflowed.
            live = w.hold(switch(row.present, weight, 0))
            for j, rate in enumerate(gradient(density, sweep.effects)):
                if rate is not ZERO:
                    rates[k + j * BLOCK] += _only_where(live, rate)
            for run in row.runs:
                slope = _only_where(live, derivative(density, run.leaf))
                if run in designs:
                    spare[designs.index(run)][k] = slope
                else:
                    slopes[k + run.start * BLOCK] += slope
            for cell, curvature in zip(means, curvatures.values(), strict=True):
                cell.add(_only_where(live, curvature, weight))
        for run, slope_of in zip(designs, spare, strict=False):
            for at, factor in run.each(w):
                for k in w.range(count):
                    slopes[k + at * BLOCK] += slope_of[k] * factor
        with w.when(wanted):
            sweep.curve({pair: cell.get() for pair, cell in zip(curvatures, means, strict=True)})

    for _ in sweep.packs(hessian=True):
        centre, scale = load_frame(sweep.lanes("frames", form.frame), d)
        rule, scores = Rule(sweep), sweep.lanes("scores", inputs)
        integrand.weigh(rule, centre, scale, shares, products)
        for i in sweep.reached():
            scores[i] = 0
        cotangents = [Cell(w) for _ in range(form.frame)]
        for first, count in integrand.blocks(rule, centre, scale):
            share = shares.at(first)
            for sums in by_node():
                sums.fill(count)
            for row in sweep.rows():
                visit(row, count, share)
            for sums in by_node():
                sweep.gather(sums, count)
            for k in w.range(count):
                z, rate = (
                    rule.point(first + k),
                    held(w, vector(rates[k + j * BLOCK] for j in range(d)) * share[k]),
                )
                for cell, x in zip(cotangents, [*rate, *triangle(np.outer(rate, z))], strict=True):
                    cell.add(x)

            def mean(*which: Int) -> Expr:
                total = Cell(w)
                for k in w.range(count):
                    total.add(math.prod(slopes[k + i * BLOCK] for i in which) * share[k])
                return total.get()

            for i in sweep.reached():
                scores[i] += mean(i)
            with w.when(wanted):
                sweep.curve_clusters(mean)
        with w.when(wanted):
            sweep.curve_clusters(lambda i, j: -scores[i] * scores[j])
        of_volume = [0] * d + [1 / scale[i, i] if i == j else 0 for i, j in pairs(d)]
        store(
            sweep.lanes("cotangents", form.frame),
            vector(c.get() for c in cotangents) + vector(of_volume),
        )


def draw(sweep: Sweep) -> None:
    """One of each cluster's effects from its exact conditional distribution: ``draws``.

    It is the end of an independence Metropolis chain, which forgets its start geometrically. The
    proposals are Student's t with two degrees of freedom, placed by the moments in ``frames``.
    """
    w, form, d = sweep.writer, sweep.form, sweep.form.dimension
    integrand, log_densities, corrections = _Integrand(sweep), w.scratch(BLOCK), w.scratch(BLOCK)
    products, length = w.scratch(BLOCK), w.argument("chain length")
    for _ in sweep.packs():
        mean, root = load_frame(sweep.lanes("frames", form.frame), d)
        stream = w.real(sweep.batch * w.argument("clusters")) + sweep.lanes("cluster", 1)[0]
        first = w.hold(stream * (BLOCK * (d + 1)))
        for k in w.range(length):
            chances = [w.uniform(first + w.real(k) * (d + 1) + j) for j in range(d)]
            spreads = [w.hold(sqrt(2 * p * (1 - p))) for p in chances]
            z = vector(0.9 * (2 * p - 1) / s for p, s in zip(chances, spreads, strict=True))
            integrand.place(k, mean + root @ held(w, z))
            corrections[k] = math.prod(spreads) ** -3  # one over the proposal's density
        integrand.evaluate(length, log_densities, products)
        for k in w.range(length):
            corrections[k] /= products[k]
        height, correction = Cell(w, -1e300), Cell(w, 1)
        state = [Cell(w, x) for x in mean]
        for k in w.range(length):
            chance = w.uniform(first + w.real(k) * (d + 1) + d)
            ratio = exp(log_densities[k] - height.get()) * corrections[k]
            moves = w.hold(less(chance * correction.get(), ratio))
            proposed = [
                log_densities[k],
                corrections[k],
                *(integrand.points[k * d + j] for j in range(d)),
            ]
            for cell, value in zip([height, correction, *state], proposed, strict=True):
                cell.set(switch(moves, value, cell.get()))
        store(sweep.lanes("draws", d), (cell.get() for cell in state))
