"""Each cluster's mode and curvature, which make its frame; their derivatives; and Laplace's method.

With ``h`` a cluster's log joint density, the frame is the centre ``c`` with ``h'(c) = 0`` and the
lower triangular scale ``S`` with ``S S' = -h''(c)^-1``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from pgmm.algebra.calculus import gradient, tangent
from pgmm.algebra.expression import BIG, Expr, add
from pgmm.algebra.functions import (
    HALF_LOG_2PI,
    absolute,
    apply,
    less,
    maximum,
    minimum,
    sqrt,
    switch,
)
from pgmm.kernel.codegen.writer import Array, Cell, Int, Writer
from pgmm.kernel.rows.matrices import (
    held,
    hessian,
    inverse_root,
    load_frame,
    log_determinant,
    pairs,
    store,
    symmetric,
    triangle,
    vector,
)
from pgmm.kernel.rows.sweep import Row, Sweep

MAX_ITERATIONS = 200
NEAR = 1e-6  # a Newton decrement below which the objective's rounding error may hide the gain

type Objective = Callable[[np.ndarray], Sequence[Expr]]


def _all(*conditions: Expr) -> Expr:
    return reduce(lambda a, b: apply("and", a, b), conditions)


def ascend(w: Writer, start: np.ndarray, objective: Objective) -> tuple[np.ndarray, np.ndarray]:
    """Maximise in every lane by Newton's method within a trust radius.

    ``objective`` gives the value, the gradient and the Hessian's lower triangle. A step to a lower
    or an overflowing value is taken back. Returns the maximum and the `inverse_root` of the
    negative Hessian; a lane that fails holds NaN.
    """
    size = len(start)
    point, step, previous = (
        [Cell(w, x) for x in values] for values in (start, [0] * size, [0] * size)
    )
    root = [Cell(w, math.nan) for _ in pairs(size)]
    best, radius, stride = Cell(w, -math.inf), Cell(w, 4), Cell(w, 1)
    near, running, count = Cell(w), Cell(w, 1), Cell(w)
    with w.repeat(running):
        old, move, last = (vector(c.get() for c in cells) for cells in (point, step, previous))
        trial = held(w, old + move)
        value, *rest = objective(trial)
        slope = vector(rest[:size])
        scale, definite = inverse_root(w, -symmetric(rest[size:], size))
        whitened = held(w, scale.T @ slope)
        newton, decrement = held(w, scale @ whitened), w.hold(whitened @ whitened)

        active, height = running.get(), best.get()
        finite = less(absolute(value) + decrement + add(*map(absolute, rest[size:])), BIG)
        rose = apply("or", apply("le", height - 1e-14 * absolute(height), value), near.get())
        taken = w.hold(_all(active, finite, rose))
        near.set(switch(_all(taken, definite, less(decrement, NEAR)), near.get() + 1, 0))
        is_small = apply("or", less(decrement, w.number("tolerance")), less(2, near.get()))
        found = w.hold(_all(taken, definite, is_small))

        # Down the steep side of an exponential, Newton's steps all have one length: lengthen them.
        crawling = _all(taken, less(0.8 * (last @ last), newton @ last), less(NEAR, decrement))
        stride.set(switch(crawling, 2 * stride.get(), 1))
        length = w.hold(sqrt(move @ move))
        radius.set(switch(taken, maximum(radius.get(), 2 * length), 0.25 * length))
        at_saddle = w.hold(_all(1 - definite, less(decrement, NEAR)))
        wanted = held(w, newton * stride.get() + at_saddle)
        shrink = w.hold(minimum(1, radius.get() / sqrt(wanted @ wanted + 1e-300)))
        # Where no point so far has had a finite value, look further out on either side.
        lost = w.hold(_all(active, 1 - taken, less(height, -BIG / 2)))
        radius.set(switch(lost, 4, radius.get()))
        for i in range(size):
            search = switch(count.get(), -1.6 * old[i] + 0.1, 0)
            settled = switch(found, trial[i] + newton[i], trial[i])
            point[i].set(switch(taken, settled, switch(lost, search, old[i])))
            step[i].set(switch(taken, shrink * wanted[i], 0.25 * move[i]))
            previous[i].set(switch(taken, newton[i], 0))
        for cell, entry in zip(root, triangle(scale), strict=True):
            cell.set(switch(taken, entry, cell.get()))
        best.set(switch(taken, value, height))
        count.add(1)
        stuck = less(radius.get(), 1e-13 * sqrt(old @ old + 1e-6))  # at a kink, or an edge
        ended = apply("or", apply("or", found, stuck), _all(lost, less(20, count.get())))
        late = w.hold(_all(active, 1 - ended, less(MAX_ITERATIONS, count.get())))
        root[0].set(switch(late, math.nan, root[0].get()))
        running.set(_all(active, 1 - ended, 1 - late))
    scale = vector(cell.get() for cell in root)
    return vector(cell.get() for cell in point), scale


def derivatives(x: Expr, leaves: Sequence[Expr]) -> list[Expr]:
    return [x, *gradient(x, leaves), *hessian(x, leaves)]


def adapt(sweep: Sweep) -> None:
    """From the centres in ``start``, find ``frames``."""
    w, form = sweep.writer, sweep.form

    def objective(point: np.ndarray) -> list[Expr]:
        sweep.bind(sweep.effects, point)
        return sweep.total(lambda row: derivatives(row.varying, sweep.effects), adapting=True)

    for _ in sweep.packs():
        start, _ = load_frame(sweep.lanes("start", form.frame), form.dimension)
        centre, scale = ascend(w, start, objective)
        store(sweep.lanes("frames", form.frame), [*centre, *scale])


def _along(sweep: Sweep, x: Expr, direction: np.ndarray) -> Expr:
    return tangent(x, tuple(zip(sweep.effects, direction, strict=True)))


def _contracted(sweep: Sweep, x: Expr, left: np.ndarray, right: np.ndarray) -> Expr:
    """The inner product of the Hessian of ``x`` with ``left @ right.T``."""
    return add(
        *(_along(sweep, _along(sweep, x, a), b) for a, b in zip(left.T, right.T, strict=True))
    )


def _multiplier(
    sweep: Sweep, scale: np.ndarray, left: np.ndarray, pull: np.ndarray
) -> Callable[[Row], Expr]:
    """A row's part of the function whose gradient in the inputs is that through the frame.

    ``pull`` is the cotangent of the centre, and ``left @ scale.T`` that of ``h''``. By the implicit
    function theorem the function is ``v . h' + (left scale') : h''``, where ``v`` also carries
    the change of ``h''`` along the moving centre.
    """

    def curvature(row: Row) -> Expr:
        return _contracted(sweep, row.varying, left, scale)

    third = vector(sweep.total(lambda row: gradient(curvature(row), sweep.effects), adapting=True))
    v = held(sweep.writer, scale @ held(sweep.writer, scale.T @ (pull + third)))
    return lambda row: _along(sweep, row.varying, v) + curvature(row)


def through_frame(sweep: Sweep, cotangents: Array | Sequence[Expr]) -> Callable[[Row], Expr]:
    """`_multiplier` for the present pack's frame, with the effects bound to its centre."""
    w, d = sweep.writer, sweep.form.dimension
    centre, scale = load_frame(sweep.lanes("frames", sweep.form.frame), d)
    of_centre, of_scale = load_frame(cotangents, d)
    sweep.bind(sweep.effects, centre)
    # dS = S tril(S' dh'' S), with the diagonal halved.
    mask = np.tri(d) - 0.5 * np.eye(d)
    return _multiplier(
        sweep, scale, held(w, scale @ held(w, (scale.T @ of_scale) * mask)), of_centre
    )


def frames_vjp(sweep: Sweep) -> None:
    """Each cluster's gradient in the inputs, ``scores``, from the ``cotangents`` of its frame."""
    for _ in sweep.packs():
        through = through_frame(sweep, sweep.lanes("cotangents", sweep.form.frame))
        scores = sweep.lanes("scores", sweep.inputs)
        sweep.total(lambda row: (), pulled=lambda row: [through(row)], into=scores, adapting=True)


def laplace(sweep: Sweep) -> None:
    """Laplace's ``values`` at the centres in ``frames``, with exact ``scores`` and Hessian.

    With ``R = h + v . h' + M : h''`` and ``M = -h''^-1 / 2``, the gradient is that of ``R``. The
    Hessian is that of ``R`` along the moving centre, plus ``tr(B B) / 2`` for ``B = S' dh'' S``.
    """
    w, form, u, inputs = sweep.writer, sweep.form, sweep.effects, sweep.inputs
    d, count = form.dimension, len(pairs(form.dimension))
    rates, work = (
        w.scratch("inputs size", 1 + 2 * d + count),
        w.scratch("inputs size", 2 * d + count),
    )
    for _ in sweep.packs(hessian=True):
        centre, _ = load_frame(sweep.lanes("frames", form.frame), d)
        sweep.bind(u, centre)
        height, *second = sweep.total(lambda row: [row.term.density, *hessian(row.varying, u)])
        scale, _ = inverse_root(w, -symmetric(second, d))
        sweep.lanes("values", 1)[0] = height + log_determinant(scale) + d * HALF_LOG_2PI
        through = _multiplier(sweep, scale, held(w, 0.5 * scale), vector([0] * d))

        def whole(row: Row) -> Expr:
            return row.term.density + through(row)

        def bends(row: Row) -> list[Expr]:
            columns = scale.T
            return [
                _along(sweep, _along(sweep, row.varying, columns[i]), columns[j])
                for i, j in pairs(d)
            ]

        sums = sweep.total(
            lambda row: [*hessian(whole(row), u), *(g for b in bends(row) for g in gradient(b, u))],
            pulled=lambda row: [
                whole(row),
                *gradient(whole(row), u),
                *gradient(row.varying, u),
                *bends(row),
            ],
            into=rates,
            curved=whole,
        )
        within, third = symmetric(sums[:count], d), vector(sums[count:]).reshape(count, d)
        doubled = np.array([0.5 if i == j else 1.0 for i, j in pairs(d)])
        scores = sweep.lanes("scores", inputs)
        for i in sweep.reached():
            score, *rest = (rates[inputs * n + i] for n in range(1 + 2 * d + count))
            scores[i] = score
            cross, pull, bend = np.split(vector(rest), [d, 2 * d])
            shift = held(w, scale @ held(w, scale.T @ pull))  # of the centre, for a unit of input i
            store(
                work.at(i * (2 * d + count)),
                [*shift, *(cross + 0.5 * within @ shift), *(bend + third @ shift)],
            )

        def entry(i: Int, j: Int) -> Expr:
            a, b = (
                vector(work[k * (2 * d + count) + n] for n in range(2 * d + count)) for k in (i, j)
            )
            return a[:d] @ b[d : 2 * d] + a[d : 2 * d] @ b[:d] + (a[2 * d :] * b[2 * d :]) @ doubled

        sweep.curve_clusters(entry)
