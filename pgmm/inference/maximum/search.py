"""Maximise an integral, refining its rules where the maximum turns out to be."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from pgmm.inference.maximum.newton import (
    CONVERGED,
    SURE,
    Summit,
    maximise,
    numerical_hessian,
    positive_inverse,
)
from pgmm.integrators.base import Integral

_ROUNDS = 60
_MANY = 5000  # clusters from which a pass over the rows is worth saving
_LEASH = 1.0  # between checks of the rules, so that a coarse one cannot lead the search astray
_STEEP = 50.0  # a spread of the effects beside which a row's density is a step
_ROUGH = 1e-2  # a decrement at which the rules are first checked


def free_directions(size: int, held: list[np.ndarray]) -> np.ndarray:
    """Orthonormal columns that leave each ``held @ theta`` as it is."""
    if all(np.count_nonzero(row) == 1 for row in held):
        return np.eye(size)[:, ~np.any([np.zeros(size), *held], axis=0)]
    return null_space(np.array([row / np.linalg.norm(row) for row in held]))


def search(
    integral: Integral,
    start: np.ndarray,
    directions: np.ndarray | None = None,
    tolerance: float = CONVERGED,
) -> Summit:
    """The maximum from ``start``, with rules that are good enough there.

    It stops early, unconverged, if an sd runs away beyond the reach of every rule.
    """
    bounded = ~integral.structure.plain
    # The first rules' error moves the maximum by about 0.01, however many clusters there are.
    clusters = integral.structure.clusters.count
    rough = max(_ROUGH, tolerance, 1e-4 * clusters)
    sure = SURE * (clusters if clusters > _MANY else 1)
    summit = maximise(integral.expand, start, bounded, directions, rough, 15, leash=_LEASH)
    known = None if integral.refine(summit.theta) else summit.last
    strained = 0
    for _ in range(_ROUNDS):
        before = summit.theta
        summit = maximise(
            integral.expand, before, bounded, directions, tolerance, 25, known, _LEASH, sure
        )
        known = None if integral.refine(summit.theta) else summit.last
        if known and (summit.converged or summit.theta is before):
            return summit
        if integral.structure.nesting:
            now, then = integral.structure.spread(np.array([summit.theta, before])).max(axis=1)
            if now > 1.5 * then and nested_runaway(integral, summit.theta) is not None:
                break
            if now < max(_STEEP, 1.5 * then):
                continue  # nested rules are strained sooner, and well before they are wrong
        strained += integral.strained and not summit.converged
        if strained > 1:
            break
    return replace(summit, converged=False)


def nested_runaway(integral: Integral, theta: np.ndarray) -> np.ndarray | None:
    """The direction of an sd that strained nested rules need not follow further, if there is one.

    They cost too much, and soon err too much, to walk there. But when the whole predictor is
    magnified, a cluster with conflicting responses loses about the log of the factor. If none does
    and the total still rises, nothing will stop it.
    """
    structure, unit = integral.structure, np.eye(len(theta))
    if not (integral.strained and structure.nesting):
        return None
    spread = structure.spread(theta)
    if not spread.max() > _STEEP:
        return None
    steps = np.vstack([unit, -unit]) * ~structure.plain
    spreads = structure.spread(theta + steps)
    growing = steps[(spreads > 2 * spread).any(axis=1)].sum(axis=0)
    magnified = np.where(structure.plain, np.exp(1) * theta, theta + growing)
    rises = np.diff(integral.values(np.array([theta, magnified])), axis=0)
    if growing.any() and rises.sum() > 0 and rises.min() > -0.25:
        return steps[spreads.max(axis=1).argmax()]
    return None


def with_hessian(integral: Integral, summit: Summit) -> Summit:
    """The summit with an exact Hessian, and moved on if that shows it was not the top."""
    for _ in range(3):
        if summit.exact or not np.isfinite(summit.value):
            break
        span = summit.directions
        hessian = numerical_hessian(integral.gradients, summit.theta, span, summit.hessian)
        summit = replace(summit, hessian=hessian)
        step = positive_inverse(-hessian) @ summit.gradient
        if not summit.converged or step @ summit.gradient < 1e-8:
            break
        trial = summit.theta + span @ step
        if not integral.expand(trial, False).value > summit.value:
            break
        summit = search(integral, trial, span)
    return summit
