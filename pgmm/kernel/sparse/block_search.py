"""Newton's method, and a few smaller steps, for each block of linked effects by itself."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from pgmm.algebra.expression import BIG, Expr
from pgmm.algebra.functions import absolute, apply, exp, less, log, maximum, minimum, switch
from pgmm.kernel.codegen.program import standalone
from pgmm.kernel.codegen.routine import Recorder, Runner, as_whole
from pgmm.kernel.codegen.writer import Cell, Int, Writer
from pgmm.kernel.rows.mode import MAX_ITERATIONS, NEAR
from pgmm.kernel.sparse.triplets import Scalars

_FIRST_RADIUS = 4.0  # the longest first step in any effect
_CUTS = 25  # of a step that does not climb
_STALLED = 3  # steps near the mode, after which only rounding error is left
_NOISE = 0.01  # a fall that the inner rules' error can explain, if the slope has flattened
_ROUNDING = 1e-14  # of a value, relative to its size
_SADDLE_ESCAPE = 1.0  # the fall that is allowed for a step off a saddle
_DEAD = -600.0  # a log weight below which a point, whose derivatives may overflow, is left out
# What the search remembers of a block: the least value that it will take, the gain that its step
# promised, its longest step, the share and the size of the step that is tried, and the cuts so far.
_BY_BLOCK = ("floor", "promised", "radius", "length", "moved", "cuts")


def _aside(size: int) -> np.ndarray:
    """A short step out of line, by which any saddle is left."""
    return 0.1 * np.cos(np.arange(size))


def _all(*conditions: Expr) -> Expr:
    return reduce(partial(apply, "and"), conditions)


def _any(*conditions: Expr) -> Expr:
    return reduce(partial(apply, "or"), conditions)


def _not(condition: Expr) -> Expr:
    return apply("eq", condition, 0)


def _newton(w: Writer) -> None:
    """Judge the ``trial`` point in each block, and put the next one in its place."""
    trial, here, step = (Scalars(w, name) for name in ("trial", "here", "step"))
    slope, newton, logs = (Scalars(w, name) for name in ("slope", "newton", "log pivots"))
    floor, promised, radius, length, moved, cuts = (Scalars(w, name) for name in _BY_BLOCK)
    count, near = Scalars(w, "count"), Scalars(w, "near")
    is_first = w.hold(_not(count[0]))
    largest, are_all_sound, is_any_lost = Cell(w), Cell(w, 1), Cell(w)

    def members(block: Int) -> Iterator[Int]:
        for i in w.range(w.whole("ends", block + 1), w.whole("ends", block)):
            yield w.whole("members", i)

    for block in w.range(w.argument("blocks")):
        decrement, along, longest, log_det = (Cell(w) for _ in range(4))
        for e in members(block):
            decrement.add(newton[e] * slope[e])
            along.add(step[e] * slope[e])
            longest.set(maximum(longest.get(), absolute(newton[e])))
            log_det.add(logs[e])
        value, gain = w.number("values", block), decrement.get()
        is_flatter = less(absolute(along.get()), promised[block] / 2)
        has_risen = apply("le", floor[block] - switch(is_flatter, _NOISE, 0), value)
        is_finite = less(absolute(value) + gain, BIG)
        is_taken = w.hold(_all(is_finite, _any(is_first, has_risen)))
        is_definite, is_near = less(log_det.get(), BIG), less(gain, NEAR)
        is_saddle = w.hold(_all(is_near, _not(is_definite)))
        cuts[block] = switch(is_taken, 0, cuts[block] + 1)
        with w.when(_not(is_taken)):
            length[block], moved[block] = length[block] / 4, moved[block] / 4
        with w.when(is_taken):
            radius[block] = maximum(maximum(radius[block], _FIRST_RADIUS), 2 * moved[block])
            moved[block] = minimum(longest.get(), radius[block])
            length[block] = minimum(1, radius[block] / (longest.get() + 1e-300))
            allowed_fall = switch(is_saddle, _SADDLE_ESCAPE, switch(is_near, NEAR, 0))
            floor[block] = value - _ROUNDING * absolute(value) - allowed_fall
            promised[block] = gain
            for e in members(block):
                here[e] = trial[e]
                step[e] = newton[e] + switch(is_saddle, w.number("aside", e), 0)
        largest.set(maximum(largest.get(), switch(is_taken, gain, BIG)))
        are_all_sound.set(_all(are_all_sound.get(), is_taken, is_definite))
        has_no_start = _all(is_first, _not(is_taken))
        is_any_lost.set(_any(is_any_lost.get(), has_no_start, less(_CUTS, cuts[block])))
    count[0] += 1
    near[0] = switch(less(largest.get(), NEAR), near[0] + 1, 0)
    is_settled = _any(less(largest.get(), w.number("tolerance")), less(_STALLED, near[0]))
    is_found = w.hold(_all(is_settled, are_all_sound.get()))
    is_late = _any(less(3 * _STALLED, near[0]), less(MAX_ITERATIONS, count[0]))
    goes_on = w.hold(_not(_any(is_found, is_any_lost.get(), is_late)))
    w.set_number("found", 0, is_found)
    w.set_number("again", 0, goes_on)
    with w.when(goes_on):
        for block in w.range(w.argument("blocks")):
            for e in members(block):
                trial[e] = here[e] + length[block] * step[e]


def _weighted(w: Writer) -> None:
    for i in w.range(w.argument("count")):
        weight = w.number("weights", w.whole("blocks", i))
        w.set_number("result", i, switch(weight, weight * w.number("x", i), 0))


def _next_row(w: Writer) -> None:
    count, result = Scalars(w, "count"), Scalars(w, "result")
    first = as_whole(w, count[0]) * w.argument("width")
    for i in w.range(w.argument("width")):
        result[i] = w.number("matrix", first + i)
    count[0] += 1
    w.set_number("again", 0, less(count[0], w.real(w.argument("rows"))))


class Search:
    """Newton's method in each block, each with its own length of step.

    In a ``run.loop(search.again)``, evaluate at ``trial`` and call `step`, which moves it on. The
    last point is the mode unless ``found[0]`` is zero.
    """

    def __init__(self, run: Runner, trial: np.ndarray, block: np.ndarray, blocks: int) -> None:
        self.run, self.again, self.found = run, run.empty(1), run.empty(1)
        sizes = dict.fromkeys(_BY_BLOCK, blocks) | dict.fromkeys(("here", "step"), len(trial))
        members = np.argsort(block, stable=True)
        self._arguments = {
            **{name: run.zeros(size) for name, size in (sizes | {"count": 1, "near": 1}).items()},
            **{
                "trial": trial,
                "again": self.again,
                "found": self.found,
                "aside": _aside(len(trial)),
            },
            "blocks": blocks,
            "members": members,
            "ends": np.searchsorted(block[members], np.arange(blocks + 1)),
        }

    def step(
        self,
        values: np.ndarray,
        slope: np.ndarray,
        newton: np.ndarray,
        log_pivots: np.ndarray,
        tolerance: np.ndarray,
    ) -> None:
        """NaN among a block's ``log_pivots`` says that its curvature is not definite."""
        own = {"values": values, "slope": slope, "newton": newton, "log pivots": log_pivots}
        self.run(standalone(_newton), self._arguments | own | {"tolerance": tolerance})


def weighted(run: Recorder, x: np.ndarray, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Each element times the weight of its block. One of no weight may have overflowed."""
    result = run.empty(*x.shape)
    own = {"result": result, "x": x, "weights": weights, "blocks": blocks, "count": x.size}
    run(standalone(_weighted), own)
    return result


def rows_of(run: Recorder, matrix: np.ndarray) -> Iterator[np.ndarray]:
    """A loop over the rows of a constant matrix: the body of a ``for`` over it is recorded once."""
    row, again, count = run.empty(matrix.shape[1]), run.empty(1), run.zeros(1)
    sizes = {"rows": len(matrix), "width": matrix.shape[1]}
    for _ in run.loop(again):
        own = {"matrix": matrix, "result": row, "again": again, "count": count}
        run(standalone(_next_row), sizes | own)
        yield row


_FUNCTIONS = (lambda x: switch(less(_DEAD, x), exp(x), 0), log, lambda x: 1 / x)
WEIGHT, LOG, INVERSE = range(len(_FUNCTIONS))


def _elementwise(w: Writer, function: int) -> None:
    for i in w.range(w.argument("count")):
        w.set_number("result", i, _FUNCTIONS[function](w.number("x", i)))


def elementwise(run: Recorder, function: int, x: np.ndarray) -> np.ndarray:
    """`WEIGHT` is the exponential, or zero where that is negligible or NaN."""
    result = run.empty(*x.shape)
    run(standalone(_elementwise, function), {"result": result, "x": x, "count": x.size})
    return result
