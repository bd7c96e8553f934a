"""The Gaussian variational bound (Ormerod and Wand, 2012), with a frame as each cluster's Gaussian.

The bound is ``E h(c + S Z) + log |S| + d (1 + log 2 pi) / 2``. Where a row sees the effects through
one linear combination, its expectation is one-dimensional whatever ``d`` is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from pgmm.algebra.calculus import gradient, is_affine, substitute
from pgmm.algebra.expression import ZERO, Expr, intercept, linear, summands, symbol
from pgmm.algebra.functions import HALF_LOG_2PI, sqrt
from pgmm.kernel.codegen.writer import Cell, Int
from pgmm.kernel.rows.matrices import (
    held,
    inverse_root,
    log_determinant,
    lower,
    store,
    symmetric,
    vector,
)
from pgmm.kernel.rows.mode import ascend, derivatives
from pgmm.kernel.rows.nodes import Rule
from pgmm.kernel.rows.packs import Form
from pgmm.kernel.rows.sweep import Average, Row, Sweep


def _direction(x: Expr, dimension: int) -> list[Expr] | None:
    """The one combination of the effects that ``x`` depends on, if there is only one."""
    effects = [symbol("effect", j) for j in range(dimension)]
    slopes = [gradient(a, effects) for a in _affine_parts(x)]
    shapes = {tuple(s / next(t for t in each if t is not ZERO) for s in each) for each in slopes}
    return slopes[0] if len(shapes) == 1 else None


def _affine_parts(x: Expr) -> Iterator[Expr]:
    """The affine functions of the effects of which ``x`` is a function."""
    if "effect" not in x.kinds:
        return
    if is_affine(x, "effect"):
        yield x
        return
    arguments = list(x.args)
    if x.op == "sum":
        straight = linear((t, c) for t, c in summands(x) if is_affine(t, "effect"))
        arguments = [straight, *(t for t in x.args if not is_affine(t, "effect"))]
    for argument in arguments:
        yield from _affine_parts(argument)


@cache
def is_single_index(form: Form) -> bool:
    """Whether a one-dimensional rule serves every row."""
    parts = (t for term in form.terms for t, _ in summands(term.density) if "effect" in t.kinds)
    return all(_direction(part, form.dimension) for part in parts)


def _frame(form: Form) -> list[Expr]:
    return [symbol("frame", i) for i in range(form.frame)]


@cache
def _at_node(density: Expr, form: Form) -> Expr:
    """The density at the rule's point ``node``, as a function of the ``frame``."""
    d, frame = form.dimension, _frame(form)
    centre, scale = vector(frame[:d]), lower(frame[d:], d)
    z = vector(symbol("node", j) for j in range(d))
    parts = []
    for part, weight in summands(density):
        point = centre + scale @ z
        if is_affine(part, "effect"):
            point = centre
        elif d > 1 and is_single_index(form):
            along = scale.T @ vector(_direction(part, d) or ())
            point = centre + scale @ along * (z[0] / sqrt(along @ along + 1e-100))
        names = (symbol("effect", j) for j in range(d))
        parts.append((substitute(part, dict(zip(names, point, strict=True))), weight))
    return linear(parts, intercept(density))


def _expectation(sweep: Sweep, rule: Rule) -> Average:
    w = sweep.writer

    def average(values: Sequence[Expr]) -> list[Expr]:
        cells = {x: Cell(w) for x in values if "node" in x.kinds}
        for k in w.range(rule.count) if cells else ():
            sweep.bind([symbol("node", j) for j in range(rule.dimension)], rule.point(k))
            weight = rule.weight(k)
            for x, cell in cells.items():
                cell.add(weight * w.hold(x))
        return [cells[x].get() if x in cells else x for x in values]

    return average


def _entropy(form: Form) -> list[Expr]:
    d, frame = form.dimension, _frame(form)
    return derivatives(log_determinant(lower(frame[d:], d)) + d * (HALF_LOG_2PI + 0.5), frame)


def maximise(sweep: Sweep) -> None:
    """From ``start``, find the ``frames`` that maximise each cluster's bound."""
    w, form, frame = sweep.writer, sweep.form, _frame(sweep.form)
    for _ in sweep.packs():
        average = _expectation(sweep, Rule(sweep))

        def objective(point: np.ndarray) -> np.ndarray:
            sweep.bind(frame, point)
            sums = sweep.total(
                lambda row: derivatives(_at_node(row.varying, form), frame),
                average=average,
            )
            return held(w, vector(sums) + vector(_entropy(form)))

        start = sweep.lanes("start", form.frame)
        best, root = ascend(w, vector(start[i] for i in range(form.frame)), objective)  # type: ignore[arg-type]
        failed = w.hold(root[0]) - w.hold(root[0])  # NaN, or else zero
        store(sweep.lanes("frames", form.frame), best + failed)


def evaluate(sweep: Sweep) -> None:
    """The bounds at ``frames``: ``values``."""
    form = sweep.form
    for _ in sweep.packs():
        _load(sweep)
        (mean,) = sweep.total(
            lambda row: [_at_node(row.term.density, form)], average=_expectation(sweep, Rule(sweep))
        )
        sweep.lanes("values", 1)[0] = mean + _entropy(form)[0]


def _load(sweep: Sweep) -> None:
    stored = sweep.lanes("frames", sweep.form.frame)
    sweep.bind(_frame(sweep.form), [stored[i] for i in range(sweep.form.frame)])


def bound(sweep: Sweep) -> None:
    """The bounds at ``frames``: ``values``, with the ``scores`` and Hessian of their maxima."""
    w, form, frame, inputs = sweep.writer, sweep.form, _frame(sweep.form), sweep.inputs
    size = form.frame
    rates = w.scratch("inputs size", 1 + size)

    def density(row: Row) -> Expr:
        return _at_node(row.term.density, form)

    for _ in sweep.packs(hessian=True):
        _load(sweep)
        sums = sweep.total(
            lambda row: derivatives(density(row), frame),
            pulled=lambda row: [density(row), *gradient(density(row), frame)],
            into=rates,
            curved=density,
            average=_expectation(sweep, Rule(sweep)),
        )
        value, *rest = vector(sums) + vector(_entropy(form))
        sweep.lanes("values", 1)[0] = value
        root, _ = inverse_root(w, -symmetric(rest[size:], size))
        scores = sweep.lanes("scores", inputs)
        for i in sweep.reached():
            scores[i] = rates[i]
            cross = root.T @ vector(rates[inputs * (1 + n) + i] for n in range(size))
            for n, entry in enumerate(cross):
                rates[inputs * (1 + n) + i] = entry

        def product(i: Int, j: Int) -> Expr:
            return sum(
                (rates[inputs * n + i] * rates[inputs * n + j] for n in range(1, 1 + size)), ZERO
            )

        sweep.curve_clusters(product)
