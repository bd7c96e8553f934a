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
from pgmm.inference.maximum.runaway import runaway
from pgmm.integrators.base import Integral

_ROUNDS = 60
_MANY = 5000  # clusters from which a pass over the rows is worth saving
_LEASH = 1.0  # between checks of the rules, so that a coarse one cannot lead the search astray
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
        if runaway(integral, summit.theta) is not None:
            break
        strained += integral.strained and not summit.converged
        if strained > 1:
            break
    last = known or integral.expand(summit.theta, False)  # by the rules as they now are
    return replace(summit, value=last.value, converged=False)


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
