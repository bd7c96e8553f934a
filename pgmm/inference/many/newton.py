"""Newton's method for many responses at once. Every array has a first axis of responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pgmm.inference.many.likelihood import Expansions
from pgmm.inference.maximum.newton import MAX_SHARE, SHORT_STEP, Forecast, max_steps
from pgmm.stacks import whiten
from pgmm.structure.structure import Structure

_MAX_STEPS = 40
_LEAST_SHARE = 1e-3  # of a step, below which a line search gives up
_TRUSTED = 1e-8  # a decrement from which a short step is the last, and is not checked

type Objective = Callable[[np.ndarray, np.ndarray], Expansions]


@dataclass
class Points:
    """Where searches stand. ``is_held`` marks the coordinates that they do not move."""

    theta: np.ndarray
    here: Expansions
    is_held: np.ndarray

    def take(self, which: np.ndarray) -> Points:
        return Points(self.theta[which], self.here.take(which), self.is_held[which])

    @property
    def information(self) -> np.ndarray:
        """With the identity in the rows and columns of the coordinates that are held."""
        return without(-self.here.hessian, self.is_held)

    @property
    def axes(self) -> np.ndarray:
        """Rows whose outer products add up to the covariance. NaN where this is no peak."""
        return whiten(self.information) * ~self.is_held[:, None]


def without(matrices: np.ndarray, is_held: np.ndarray) -> np.ndarray:
    if not is_held.any():
        return matrices
    return np.where(is_held[:, None] | is_held[:, :, None], np.eye(is_held.shape[1]), matrices)


def solve(axes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The product of the covariance that has these ``axes`` with a vector."""
    return np.einsum("rai,ra->ri", axes, np.einsum("rai,ri->ra", axes, vectors))


def climb(
    objective: Objective,
    structure: Structure,
    points: Points,
    members: np.ndarray,
    tolerance: float,
    should_stop: Callable[[np.ndarray, Forecast], np.ndarray] | None = None,
) -> np.ndarray:
    """Move some of the ``points`` uphill. Returns whether each reached a peak, or was stopped.

    The steps are limited as in `maximum.newton.maximise`.
    """
    has_ended, shares = np.zeros(len(points.theta), bool), np.ones(len(points.theta))
    active = members[points.here.is_finite[members]]
    for _ in range(_MAX_STEPS):
        now = points.take(active)
        step, decrement, is_concave = _steps(structure, now)
        is_done = is_concave & (decrement <= tolerance)
        is_last = is_concave & (decrement < _TRUSTED) & _is_short(structure, now.theta, step)
        points.theta[active[is_last]] += step[is_last]
        points.here.gradient[active[is_last]] = 0
        is_done |= is_last
        if should_stop:
            target = now.theta + step
            forecast = Forecast(now.theta, now.here.value, target, decrement / 2, is_concave)  # type: ignore[arg-type]
            is_done |= should_stop(active, forecast)
        has_ended[active[is_done]] = True
        is_active = ~is_done & (shares[active] > _LEAST_SHARE) & np.isfinite(decrement)
        if not len(active := active[is_active]):
            break
        here, step = now.here.take(is_active), step[is_active] * shares[active, None]
        there = objective(active, points.theta[active] + step)
        gain, rise = np.vecdot(here.gradient, step), there.value - here.value
        # Where rounding hides the rise, a fall in the slope shows the progress.
        is_flatter = np.abs(np.vecdot(there.gradient, step)) < 0.9 * gain
        is_hidden = (gain < 1e-3) & (rise > -1e-3) & is_flatter
        is_taken = there.is_finite & ((rise >= np.maximum(1e-4 * gain, 1e-9)) | is_hidden)
        points.theta[active[is_taken]] += step[is_taken]
        points.here.put(active[is_taken], there.take(is_taken))
        shrink = np.clip(np.nan_to_num(gain / (2 * (gain - rise))), 0.1, 0.5)
        shares[active] = np.where(is_taken, 1, shares[active] * shrink)
    return has_ended[members]


def opening_step(structure: Structure, points: Points) -> np.ndarray:
    """The end of a step from a poor start: of EM in the covariances, and Newton's in the rest.

    Far from its peak the likelihood is nothing like a quadratic in a factor's entries. But by
    Fisher's identity its gradient gives the effects' second moments, which are nearly the answer.
    """
    hessian = points.here.hessian
    step = _steps(structure, replace(points, is_held=points.is_held | structure.is_factor))[0]
    # A sum of squares falls by half its slope on the way to its minimum.
    gradient = points.here.gradient + np.matvec(hessian, step * structure.is_coefficient) / 2
    theta = points.theta + step
    for places, levels in _triangles(structure):
        roots, slopes = (np.where(places >= 0, x[:, places], 0) for x in (points.theta, gradient))
        rates = roots @ slopes / levels  # the roots are multiples of the identity
        moments = np.eye(len(places)) + rates + np.tril(rates, -1).mT
        moved = roots @ moments @ whiten(moments).mT
        moved = np.where(np.isfinite(moved.sum(axis=(1, 2), keepdims=True)), moved, roots)
        theta[:, places[places >= 0]] = moved[:, places >= 0]
    return np.where(np.isfinite(theta), theta, points.theta)


def _triangles(structure: Structure) -> Iterator[tuple[np.ndarray, int]]:
    """The places in ``theta`` of each Cholesky factor or lone sd, and its number of levels."""
    for number, factor in structure.factors.items():
        block, used = structure.blocks[number], factor >= 0
        lone = factor[used & (used.sum(axis=0) == 1)].reshape(-1, 1, 1)
        yield from ((x, len(block.effects)) for x in ([factor] if block.is_triangular else lone))


def _is_short(structure: Structure, theta: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Whether the Hessian hardly changes over a step. In a small factor it changes quickly."""
    units = np.where(structure.is_factor, np.abs(theta).clip(max=1), 1)
    for factor in structure.factors.values():
        units[:, factor[np.tril(factor >= 0, -1)]] = 1
    return (np.abs(step) <= SHORT_STEP * units).all(axis=1)


def _steps(structure: Structure, now: Points) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps, their Newton decrements, and whether the Hessians are negative definite."""
    slope, information = now.here.gradient * ~now.is_held, now.information
    step = solve(whiten(information), slope)
    is_concave, curvatures = (
        np.isfinite(step.sum(axis=1)),
        np.abs(np.einsum("rii->ri", information)),
    )
    definite, escapes = information.copy(), np.zeros(step.shape)
    if len(bent := np.flatnonzero(~is_concave)):
        parts = information[bent], slope[bent], structure.is_factor
        definite[bent], step[bent], escapes[bent] = _turned_uphill(*parts)
    decrement, limits = np.vecdot(step, slope), max_steps(now.theta, structure.is_bounded)
    # Where a factor's curvature changes sign, that of the coefficients still gives it a unit.
    least = curvatures[:, structure.is_coefficient].max(axis=1, initial=0, keepdims=True) / 16
    for at in (factor[factor >= 0] for factor in structure.factors.values()):
        size = np.linalg.norm(now.theta[:, at], axis=1, keepdims=True)
        limits[:, at] = np.maximum(
            MAX_SHARE * size, 2 / np.maximum(curvatures[:, at], least) ** 0.5
        )
    if len(long := np.flatnonzero((np.abs(step) > limits).any(axis=1))):
        damping = (np.abs(slope) / limits)[long, None] * np.eye(step.shape[1])
        step[long] = solve(whiten(definite[long] + damping), slope[long])
    step += escapes
    room = (limits / (np.abs(step) + 1e-300)).min(axis=1, keepdims=True)
    return step * np.minimum(1, room) * ~now.is_held, decrement, is_concave


def _turned_uphill(
    information: np.ndarray, slope: np.ndarray, is_factor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The information with positive eigenvalues, its step, and a step off a factor's saddle."""
    lengths = np.sqrt(np.abs(np.einsum("rii->ri", information)) + 1e-150)[..., None]
    values, vectors = np.linalg.eigh(information / lengths / lengths.mT)
    sizes, ways = np.maximum(np.abs(values), 1e-14)[:, None], vectors / lengths
    definite = (vectors * lengths * sizes) @ (vectors * lengths).mT
    axes = (ways / np.sqrt(sizes)).mT
    along = np.vecdot(axes[:, 0], slope)
    is_saddle = (np.abs(along) < 0.5) & ((vectors[:, is_factor, 0] ** 2).sum(axis=1) > 0.5)
    return definite, solve(axes, slope), (np.copysign(0.5, along) * is_saddle)[:, None] * axes[:, 0]
