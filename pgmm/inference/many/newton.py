"""Newton's method for many responses at once. Every array has a first axis of responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pgmm.inference.maximum.newton import TRUSTED, Forecast
from pgmm.inference.maximum.peaks import Peaks
from pgmm.inference.maximum.step import Steps, is_progress, is_short, newton_steps, shorter
from pgmm.integrators.batched.likelihoods import Expansions
from pgmm.stacks import whiten
from pgmm.structure.structure import Structure

_MAX_STEPS = 40
_LEAST_SHARE = 1e-3  # of a step, below which a line search gives up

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

    def peaks(self, structure: Structure) -> Peaks:
        axes, curvatures = self.axes, self.here.curvatures * ~self.is_held
        return Peaks(
            structure, self.theta, self.here.value, axes.mT @ axes, curvatures, self.is_held
        )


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
    """Move some of the ``points`` uphill. Returns whether each reached a peak, or was stopped."""
    factors = list(structure.free_factors.values())
    has_ended, shares = np.zeros(len(points.theta), bool), np.ones(len(points.theta))
    active = members[points.here.is_finite[members]]
    for _ in range(_MAX_STEPS):
        now = points.take(active)
        step, decrement, _, is_concave, _ = _steps(structure, now)
        is_done = is_concave & (decrement <= tolerance)
        is_last = is_concave & (decrement < TRUSTED) & is_short(now.theta, step, factors)
        points.theta[active[is_last]] += step[is_last]
        points.here.gradient[active[is_last]] = 0
        is_done |= is_last
        if should_stop:
            target = now.theta + step
            forecast = Forecast(now.theta, now.here.value, target, decrement / 2, is_concave)
            is_done |= should_stop(active, forecast)
        has_ended[active[is_done]] = True
        is_active = ~is_done & (shares[active] > _LEAST_SHARE) & np.isfinite(decrement)
        if not len(active := active[is_active]):
            break
        here, step = now.here.take(is_active), step[is_active] * shares[active, None]
        there = objective(active, points.theta[active] + step)
        gain, rise = np.vecdot(here.gradient, step), there.value - here.value
        is_taken = there.is_finite & is_progress(gain, rise, np.vecdot(there.gradient, step), 1e-9)
        points.theta[active[is_taken]] += step[is_taken]
        points.here.put(active[is_taken], there.take(is_taken))
        shares[active] = np.where(is_taken, 1, shares[active] * shorter(gain, rise))
    return has_ended[members]


def opening_step(structure: Structure, points: Points) -> np.ndarray:
    """The end of a step from a poor start: of EM in the covariances, and Newton's in the rest.

    Far from its peak the likelihood is nothing like a quadratic in a factor's entries. But by
    Fisher's identity its gradient gives the effects' second moments, which are nearly the answer.
    """
    hessian = points.here.hessian
    step = _steps(structure, replace(points, is_held=points.is_held | structure.is_factor)).step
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
    for factor in structure.free_factors.values():
        block, places = factor.block, factor.coordinates
        lone = places[factor.used & (factor.used.sum(axis=0) == 1)].reshape(-1, 1, 1)
        yield from ((x, len(block.effects)) for x in ([places] if block.is_triangular else lone))


def _steps(structure: Structure, now: Points) -> Steps:
    """Within their limits. A coordinate that is held has no slope, and so does not move."""
    slope, span = now.here.gradient * ~now.is_held, np.eye(now.theta.shape[1])
    factors = list(structure.free_factors.values())
    steps = newton_steps(now.theta, slope, now.information, structure.is_bounded, factors, span)
    return steps._replace(step=steps.step * np.minimum(1, steps.room)[:, None] * ~now.is_held)
