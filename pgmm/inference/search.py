"""Maximise an integral, refining its rules where the maximum turns out to be."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from pgmm.inference.newton import CONVERGED, Summit, maximise, numerical_hessian, positive_inverse
from pgmm.integrators.base import Integral

_ROUNDS = 25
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
    summit = maximise(integral.expand, start, bounded, directions, max(_ROUGH, tolerance), 15)
    known = None if integral.refine(summit.theta) else summit.last
    for _ in range(_ROUNDS):
        # A few steps at a time, so that a coarse rule cannot lead the search far astray.
        iterations = 2 if integral.strained else 25
        before = summit.theta
        summit = maximise(
            integral.expand, before, bounded, directions, tolerance, iterations, known
        )
        known = None
        if not integral.refine(summit.theta) and (summit.converged or summit.theta is before):
            return summit
        if integral.strained and running_away(integral, summit).size:
            break
    return replace(summit, converged=False)


def running_away(integral: Integral, summit: Summit) -> np.ndarray:
    """The transformed coordinates that have grown, and that Newton's method wants larger yet."""
    structure, span = integral.structure, summit.directions
    here = integral.expand(summit.theta)
    matrix = summit.hessian if here.hessian is None else span.T @ here.hessian @ span
    step = span @ positive_inverse(-matrix) @ (span.T @ here.gradient)
    travel = summit.theta - structure.start
    return np.flatnonzero(~structure.plain & (step * np.sign(travel) > 0.4) & (abs(travel) > 1))


def with_hessian(integral: Integral, summit: Summit) -> Summit:
    """The summit with an exact Hessian, and moved on if that shows it was not the top."""
    for _ in range(3):
        if summit.exact or not np.isfinite(summit.value):
            break
        span = summit.directions
        hessian = numerical_hessian(integral.expand, summit.theta, span, summit.hessian)
        summit = replace(summit, hessian=hessian)
        step = positive_inverse(-hessian) @ summit.gradient
        if not summit.converged or step @ summit.gradient < 1e-8:
            break
        trial = summit.theta + span @ step
        if not integral.expand(trial, False).value > summit.value:
            break
        summit = search(integral, trial, span)
    return summit
