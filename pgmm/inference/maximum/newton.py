"""Newton's method for the parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmm.differences import MANY_DIRECTIONS, corrected, jacobian
from pgmm.inference.maximum.step import (
    is_progress,
    is_short,
    newton_steps,
    positive_inverse,
    shorter,
)
from pgmm.integrators.base import Expansion
from pgmm.structure.factors import FreeFactor
from pgmm.structure.terms.dense_products import chain, exceeds

MAX_ITERATIONS = 300
CONVERGED = 1e-10  # the Newton decrement: the squared distance to the maximum in standard errors
_CONVERGED_AT_LIMIT = 3e-7  # a decrement on the way to a limit, where going on only costs digits
_FAR_FROM_LIMIT = 3e-4  # a decrement above which steps toward a limit are lengthened
_STALLED = 1e-5  # a decrement that counts as converged once no step rises
_TOWARD_EDGE = 0.1  # a step in a log
TRUSTED = 1e-8  # a decrement from which a short step by an exact Hessian needs no check
_LEAST_INFORMATION = 0.04  # with less, 0.002 standard errors are too long a step for a difference

type Objective = Callable[[np.ndarray, bool], Expansion]


@dataclass(frozen=True)
class Optimum:
    """Where a search ended. ``gradient`` and ``hessian`` are along its ``directions``."""

    theta: np.ndarray
    value: float
    directions: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    exact: bool
    converged: bool
    last: Expansion

    def covariance(self) -> np.ndarray:
        """The inverse information, in ``theta``."""
        return self._covariance

    @cached_property
    def _covariance(self) -> np.ndarray:
        matrix = chain(self.directions, positive_inverse(-self.hessian), self.directions.T)
        matrix.flags.writeable = False
        return matrix

    def curvatures(self) -> np.ndarray:
        """The size of the second derivative in each coordinate, or 0 for one that is held."""
        return np.abs((chain(self.directions, self.hessian) * self.directions).sum(axis=1))


@dataclass(frozen=True)
class Forecast:
    """Where the quadratic at the present point ``theta`` has its maximum, if it has one.

    In a batch, each field has a first axis of members.
    """

    theta: np.ndarray
    value: Any
    target: np.ndarray
    gain: Any
    is_concave: Any


@np.errstate(over="ignore", invalid="ignore", divide="ignore")  # a wild trial is turned down
def maximise(
    objective: Objective,
    start: np.ndarray,
    bounded: np.ndarray,
    directions: np.ndarray | None = None,
    tolerance: float = CONVERGED,
    iterations: int = MAX_ITERATIONS,
    *,
    factors: Sequence[FreeFactor] = (),
    known: Expansion | None = None,
    trusted: float = 0.0,
    should_stop: Callable[[Forecast], bool] | None = None,
) -> Optimum:
    """Climb from ``start`` within the span of ``directions``, which are orthonormal columns.

    A Hessian that is not exact is used for as long as it makes good progress, and is updated by
    BFGS from then on.

    Parameters
    ----------
    bounded
        The transformed coordinates. The objective flattens out toward the edge of their support,
        where a long step would get lost, so their steps are limited.
    factors
        Those whose entries are coordinates. A column of zeros is always stationary, so the
        search steps off it if it is a saddle.
    known
        The objective at the start, if that is at hand.
    trusted
        The decrement below which a short step by an exact Hessian is the last, and is not checked.
    """

    def gradients(thetas: np.ndarray) -> np.ndarray:
        return np.array([objective(theta, False).gradient for theta in thetas])

    span = np.eye(len(start)) if directions is None else directions
    theta, here = start, known if known and known.hessian is not None else objective(start, True)
    slope, information = span.T @ here.gradient, np.eye(span.shape[1])
    last_step, last_decrement, stride = np.zeros(len(start)), np.inf, 1.0
    by_bfgs = converged = was_renewed = False
    for iteration in range(iterations if _is_finite(here) else 0):
        if here.hessian is not None and (here.exact or not by_bfgs):
            information = -chain(span.T, here.hessian, span)
        elif not iteration:
            information, by_bfgs = -numerical_hessian(gradients, theta, span, None), True
        newton = newton_steps(theta[None], slope[None], information[None], bounded, factors, span)
        step, decrement, room, is_concave, leaves_saddle = (x[0] for x in newton)
        if decrement <= tolerance and not leaves_saddle:
            converged = True
            break
        if decrement < trusted and here.exact and is_concave and is_short(theta, step, factors):
            top = here.value + decrement / 2
            return Optimum(theta + step, top, span, 0 * slope, -information, True, True, here)
        forecast = Forecast(theta, here.value, theta + step, decrement / 2, is_concave)
        if should_stop and should_stop(forecast):
            break
        # Toward an edge the progress is slow by any Hessian, and BFGS lags behind the curvature.
        is_settling = is_concave and np.abs(step[bounded]).max(initial=0) < _TOWARD_EDGE
        if not here.exact and is_settling and _is_slow(decrement, last_decrement, iteration):
            by_bfgs = True
        # Toward a limit, Newton's steps keep their length while the gains shrink: lengthen them.
        is_crawling = not leaves_saddle and _is_same_step(step, last_step)
        if is_crawling and decrement < _CONVERGED_AT_LIMIT:
            converged = True
            break
        stride = 2 * stride if is_crawling and decrement > _FAR_FROM_LIMIT else 1.0
        last_step, last_decrement = step, decrement
        step = step * min(stride, room)
        wants_hessian = here.exact or not by_bfgs
        found = _line_search(objective, theta, here, step, wants_hessian, leaves_saddle)
        if found is None:
            converged = decrement < max(_STALLED, 1e-11 * abs(here.value))
            if converged or here.exact or was_renewed:
                break
            information = -numerical_hessian(gradients, theta, span, information)
            by_bfgs = was_renewed = True
            continue
        was_renewed = False
        moved, here = found
        if moved @ moved < step @ step:
            stride = 1.0
            by_bfgs |= leaves_saddle and not here.exact  # a saddle of the rough Hessian alone
        theta, change = theta + moved, slope - span.T @ here.gradient
        slope = span.T @ here.gradient
        if by_bfgs:
            definite = positive_inverse(positive_inverse(information))
            information = _bfgs(definite, span.T @ moved, change)
    else:  # the objective's own noise can hold the decrement just above the tolerance
        converged = last_decrement < 10 * tolerance
    if here.exact and here.hessian is not None:
        information = -chain(span.T, here.hessian, span)
    return Optimum(theta, here.value, span, slope, -information, here.exact, converged, here)


def _is_slow(decrement: float, last_decrement: float, iteration: int) -> bool:
    """Whether a rough Hessian gains too little at each step, once it has had its chance."""
    has_had_its_chance = decrement < 1 or iteration > 12
    expected_ratio = 50 if decrement < 1e-3 else 4
    return has_had_its_chance and decrement > last_decrement / expected_ratio


def _is_same_step(step: np.ndarray, last: np.ndarray) -> bool:
    """Whether a step has about the direction of the last one, and is hardly shorter."""
    return bool(step @ last > 0.9 * max(last @ last, np.sqrt((step @ step) * (last @ last))))


def _is_finite(x: Expansion) -> bool:
    return bool(
        np.isfinite(x.value + x.gradient.sum() + (0 if x.hessian is None else x.hessian.sum()))
    )


def _line_search(
    objective: Objective,
    theta: np.ndarray,
    here: Expansion,
    step: np.ndarray,
    hessian: bool,
    leaves_saddle: bool,
) -> tuple[np.ndarray, Expansion] | None:
    for attempt in range(30):
        gain, there = here.gradient @ step, objective(theta + step, hessian)
        if not _is_finite(there):
            step = step / 10
            continue
        rise = there.value - here.value
        if is_progress(gain, rise, there.gradient @ step, 1e-9 * leaves_saddle):
            return step, there
        if leaves_saddle and attempt < 5:  # the slope promises nothing, but the curvature does
            step = step / 4
        elif gain < 1e-12 or (leaves_saddle and gain < 1e-8):
            break
        else:
            step = step * shorter(gain, rise)
    return None


def _bfgs(matrix: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Powell's damped update, which keeps the matrix positive definite."""
    pushed = matrix @ step
    expected, seen = step @ pushed, step @ change
    if seen < 0.2 * expected:
        weight = 0.8 * expected / (expected - seen)
        change, seen = weight * change + (1 - weight) * pushed, 0.2 * expected
    return matrix - np.outer(pushed, pushed) / expected + np.outer(change, change) / seen


def numerical_hessian(
    gradients: Callable[[np.ndarray], np.ndarray],
    theta: np.ndarray,
    span: np.ndarray,
    guide: np.ndarray | None,
) -> np.ndarray:
    """Central differences of the gradient, over about 0.002 standard errors by the ``guide``."""
    if not span.size:
        return np.zeros((0, 0))
    if guide is not None and len(guide) > MANY_DIRECTIONS:
        information = np.copysign(1, guide.trace()) * guide
        if exceeds(information, _LEAST_INFORMATION):

            def times(rows: np.ndarray) -> np.ndarray:
                slopes = jacobian(gradients, theta, 2e-3 * rows @ span.T).T @ span
                return -np.nan_to_num(slopes) * np.linalg.norm(rows, axis=1, keepdims=True)

            return -corrected(information, times)
    widths = np.full(span.shape[1], 1e-4)
    if guide is not None:
        reach = 1e-2 * np.maximum(1, np.abs(span.T @ theta))
        widths = np.minimum(2e-3 / np.sqrt(np.abs(guide.diagonal()) + 1e-300), reach)
    matrix = np.nan_to_num(span.T @ jacobian(gradients, theta, (span * widths).T))
    return (matrix + matrix.T) / 2
