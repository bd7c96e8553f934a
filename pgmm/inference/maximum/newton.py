"""Newton's method for the parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgmm.integrators.base import Expansion

MAX_ITERATIONS = 300
CONVERGED = 1e-10  # the Newton decrement: the squared distance to the maximum in standard errors
SURE = 1e-8  # one from which a step by an exact Hessian needs no check
_SPENT = 3e-7  # the same on the way to a limit, where going on would only cost digits
_SHORT = 2e-4  # a step over which the Hessian hardly changes
_STEP = 2.0  # the longest step in a transformed coordinate near zero, such as a log sd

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
        return self.directions @ positive_inverse(-self.hessian) @ self.directions.T


def spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues of the matrix scaled to a unit diagonal, and its vectors in its own units."""
    scale = 1 / np.sqrt(np.abs(matrix.diagonal()) + 1e-150)
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    return values, vectors * scale[:, None]


def positive_inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse with its eigenvalues made positive, so that a step leaves a saddle uphill."""
    values, vectors = spectrum(matrix)
    return (vectors / np.maximum(np.abs(values), 1e-14)) @ vectors.T


@np.errstate(over="ignore", invalid="ignore")  # a wild trial point is simply turned down
def maximise(
    objective: Objective,
    start: np.ndarray,
    bounded: np.ndarray,
    directions: np.ndarray | None = None,
    tolerance: float = CONVERGED,
    iterations: int = MAX_ITERATIONS,
    known: Expansion | None = None,
    max_travel: float = np.inf,
    sure: float = 0.0,
) -> Optimum:
    """Climb from ``start`` within the span of ``directions``, which are orthonormal columns.

    ``bounded`` marks the transformed coordinates. The objective flattens out toward the edge of
    their support, where a long step would get lost, so their steps are limited. A Hessian that is
    not exact is used for as long as it makes good progress, and updated by BFGS from then on.
    ``known`` is the objective at the start, if that is at hand. The search pauses once a
    transformed coordinate has moved by ``max_travel``. Below the decrement ``sure``, a short
    step by an exact Hessian is the last, and is not checked.
    """

    def gradients(thetas: np.ndarray) -> np.ndarray:
        return np.array([objective(theta, False).gradient for theta in thetas])

    span = np.eye(len(start)) if directions is None else directions
    theta, here = start, known or objective(start, True)
    slope, matrix = span.T @ here.gradient, np.eye(span.shape[1])
    last_step, last_decrement, stride = np.zeros(len(start)), np.inf, 1.0
    secant = converged = renewed = False
    for iteration in range(iterations if _is_finite(here) else 0):
        if here.hessian is not None and (here.exact or not secant):
            matrix = -span.T @ here.hessian @ span
        elif not iteration:
            matrix, secant = -numerical_hessian(gradients, theta, span, None), True
        limit = _reach(theta, bounded, _STEP)
        inverse = positive_inverse(matrix)
        decrement = slope @ inverse @ slope
        step = span @ inverse @ slope
        if decrement <= tolerance:
            converged = True
            break
        if decrement < sure and here.exact and np.abs(step).max() < _SHORT:
            top = here.value + decrement / 2
            return Optimum(theta + step, top, span, 0 * slope, -matrix, True, True, here)
        if (np.abs(theta - start) > _reach(start, bounded, max_travel)).any():
            break
        if (np.abs(step) > limit).any():
            damping = span.T * (np.abs(span @ slope) / limit) @ span
            step = span @ positive_inverse(positive_inverse(inverse) + damping) @ slope
        is_slow = decrement > last_decrement / (50 if decrement < 1e-3 else 4)
        if not here.exact and is_slow and (decrement < 1 or iteration > 12):
            secant = True
        # Toward a limit, Newton's steps keep their length while the gains shrink: lengthen them.
        crawling = step @ last_step > 0.9 * max(
            last_step @ last_step, np.linalg.norm(step) * np.linalg.norm(last_step)
        )
        if crawling and decrement < _SPENT:
            converged = True
            break
        stride = 2 * stride if crawling and decrement > 1e3 * _SPENT else 1.0
        last_step, last_decrement = step, decrement
        step = step * min(stride, (limit / (np.abs(step) + 1e-300)).min(initial=np.inf))
        found = _line_search(objective, theta, here, step, not secant or here.exact)
        if found is None:
            converged = decrement < max(1e-5, 1e-11 * abs(here.value))
            if converged or here.exact or renewed:
                break
            matrix, secant, renewed = -numerical_hessian(gradients, theta, span, matrix), True, True
            continue
        renewed = False
        moved, here = found
        if np.linalg.norm(moved) < np.linalg.norm(step):
            stride = 1.0
        theta, change = theta + moved, slope - span.T @ here.gradient
        slope = span.T @ here.gradient
        if secant:
            matrix = _bfgs(positive_inverse(positive_inverse(matrix)), span.T @ moved, change)
    if here.exact and here.hessian is not None:
        matrix = -span.T @ here.hessian @ span
    return Optimum(theta, here.value, span, slope, -matrix, here.exact, converged, here)


def _reach(theta: np.ndarray, bounded: np.ndarray, near_zero: float) -> np.ndarray:
    """How far each coordinate may move. Far out, where a correlation nears one, it is further."""
    return np.where(bounded, np.maximum(near_zero, np.abs(theta) / 2 - 3), np.inf)


def _is_finite(x: Expansion) -> bool:
    return bool(
        np.isfinite(x.value + x.gradient.sum() + (0 if x.hessian is None else x.hessian.sum()))
    )


def _line_search(
    objective: Objective, theta: np.ndarray, here: Expansion, step: np.ndarray, hessian: bool
) -> tuple[np.ndarray, Expansion] | None:
    for _ in range(30):
        gain, there = here.gradient @ step, objective(theta + step, hessian)
        if not _is_finite(there):
            step = step / 10
            continue
        rise = there.value - here.value
        # Where rounding hides the rise, a fall in the slope shows the progress.
        hidden = gain < 1e-3 and rise > -1e-3 and abs(there.gradient @ step) < 0.9 * gain
        if rise >= 1e-4 * gain or hidden:
            return step, there
        if gain < 1e-12:
            break
        step = step * np.clip(gain / (2 * (gain - rise)), 0.1, 0.5)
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
    widths = np.full(span.shape[1], 1e-4)
    if guide is not None:
        reach = 1e-2 * np.maximum(1, np.abs(span.T @ theta))
        widths = np.minimum(2e-3 / np.sqrt(np.abs(guide.diagonal()) + 1e-300), reach)
    if not (steps := (span * widths).T).size:
        return np.zeros((0, 0))
    up, down = np.split(gradients(theta + np.vstack([steps, -steps])) @ span, 2)
    matrix = np.nan_to_num((up - down) / (2 * widths[:, None]))
    return (matrix + matrix.T) / 2
