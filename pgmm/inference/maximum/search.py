"""Maximise an integral, refining its rules where the maximum turns out to be."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from pgmm.inference.maximum.newton import (
    CONVERGED,
    SURE,
    Optimum,
    maximise,
    numerical_hessian,
    positive_inverse,
)
from pgmm.inference.maximum.runaway import runaway
from pgmm.integrators.base import Integral

_ROUNDS = 60
_MANY = 5000  # clusters from which a pass over the rows is worth saving
_MAX_TRAVEL = 1.0  # between checks of the rules, so that a coarse one cannot lead the search astray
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
) -> Optimum:
    """The maximum from ``start``, with rules that are good enough there.

    It stops early, unconverged, if an sd runs away beyond the reach of every rule.
    """
    bounded = ~integral.structure.is_untransformed
    # The first rules' error moves the maximum by about 0.01, however many clusters there are.
    clusters = integral.structure.clusters.count
    rough = max(_ROUGH, tolerance, 1e-4 * clusters)
    sure = SURE * (clusters if clusters > _MANY else 1)
    optimum = maximise(
        integral.expand, start, bounded, directions, rough, 15, max_travel=_MAX_TRAVEL
    )
    known = None if integral.refine(optimum.theta) else optimum.last
    is_inaccurate = 0
    for _ in range(_ROUNDS):
        before = optimum.theta
        optimum = maximise(
            integral.expand, before, bounded, directions, tolerance, 25, known, _MAX_TRAVEL, sure
        )
        known = None if integral.refine(optimum.theta) else optimum.last
        if known and (optimum.converged or optimum.theta is before):
            return optimum
        if runaway(integral, optimum.theta) is not None:
            break
        is_inaccurate += integral.is_inaccurate and not optimum.converged
        if is_inaccurate > 1:
            break
    last = known or integral.expand(optimum.theta, False)  # by the rules as they now are
    return replace(optimum, value=last.value, converged=False)


def with_hessian(integral: Integral, optimum: Optimum) -> Optimum:
    """The summit with an exact Hessian, and moved on if that shows it was not the top."""
    for _ in range(3):
        if optimum.exact or not np.isfinite(optimum.value):
            break
        span = optimum.directions
        hessian = numerical_hessian(integral.gradients, optimum.theta, span, optimum.hessian)
        optimum = replace(optimum, hessian=hessian)
        step = positive_inverse(-hessian) @ optimum.gradient
        if not optimum.converged or step @ optimum.gradient < 1e-8:
            break
        trial = optimum.theta + span @ step
        if not integral.expand(trial, False).value > optimum.value:
            break
        optimum = search(integral, trial, span)
    return optimum
