"""Climb to the nearest maximum of an integral, refining its rules where that turns out to be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import null_space

from pgmm.inference.maximum.newton import (
    CONVERGED,
    TRUSTED,
    Forecast,
    Optimum,
    maximise,
    numerical_hessian,
)
from pgmm.inference.maximum.records import NEGLIGIBLE_DROP, Maximum
from pgmm.inference.maximum.step import max_steps, positive_inverse
from pgmm.inference.maximum.unbounded import exact_fit, outer_runaway, runaway
from pgmm.integrators.base import Integral
from pgmm.structure.structure import Structure

_ROUNDS = 60
_MANY_EFFECTS = 5000  # from which a pass over the rows is worth saving
_ROUGH = 1e-2  # a decrement at which the rules are first checked


def free_directions(size: int, held: Sequence[np.ndarray]) -> np.ndarray:
    """Orthonormal columns that leave each ``held @ theta`` as it is."""
    if all(np.count_nonzero(row) == 1 for row in held):
        return np.eye(size)[:, ~np.any([np.zeros(size), *held], axis=0)]
    return null_space(np.array([row / np.linalg.norm(row) for row in held]))


def climb(integral: Integral, start: np.ndarray, *arguments: Any, **options: Any) -> Optimum:
    """`maximise` with the integral's rules as they are."""
    structure = integral.structure
    options["factors"] = list(structure.free_factors.values())
    return maximise(integral.expand, start, structure.is_bounded, *arguments, **options)


def search(
    integral: Integral,
    start: np.ndarray,
    directions: np.ndarray | None = None,
    tolerance: float = CONVERGED,
) -> Maximum:
    """The maximum from ``start``, with rules that are good enough there.

    It stops early, unconverged, if the likelihood is seen to rise without end.
    """
    structure = integral.structure
    # The first rules' error moves the maximum by about 0.01, however many clusters there are.
    clusters = structure.clusters.count
    trusted = TRUSTED * (clusters if structure.effects.size > _MANY_EFFECTS else 1)
    theta, known, inaccurate_rounds = start, None, 0
    for count in range(_ROUNDS):
        tolerance = max(tolerance, (integral.resolution / 100) ** 2)
        enough = tolerance if count else max(_ROUGH, tolerance, 1e-4 * clusters)
        optimum = climb(
            integral,
            theta,
            directions,
            enough,
            max(25, 4 * len(theta)) if count else 15,
            known=known,
            trusted=trusted if count else 0.0,
            should_stop=_has_strayed(structure, theta),
        )
        before, integral = integral, integral.refined(optimum.theta)
        known = optimum.last if integral is before else None
        is_settled = optimum.converged or optimum.theta is theta
        if known and is_settled and enough == tolerance:
            return Maximum(integral, optimum)
        theta = optimum.theta
        is_rising = count and not optimum.converged
        if outer_runaway(integral, theta) is not None:
            break
        if is_rising and (runaway(integral, theta) is not None or exact_fit(integral, theta)):
            break
        inaccurate_rounds += bool(is_rising and integral.is_inaccurate)
        if inaccurate_rounds > 1:
            break
    last = known or integral.expand(theta, False)  # by the rules as they now are
    return Maximum(integral, replace(optimum, value=last.value, converged=False))


def _has_strayed(structure: Structure, start: np.ndarray) -> Callable[[Forecast], bool]:
    """Whether the rules must be checked again, so that coarse ones cannot lead the search astray.

    That is once an sd has grown by a factor of about e, or another log has moved by one.
    """
    limits = max_steps(start, structure.is_bounded, 1.0)
    for factor in structure.free_factors.values():
        limits[factor.places] = 1.7 * np.maximum(1, factor.size(start))
    return lambda now: bool((np.abs(now.theta - start) > limits).any())


def with_hessian(found: Maximum, tolerance: float = CONVERGED) -> Maximum:
    """The maximum with an exact Hessian, and moved on if that shows it was not the top."""
    for _ in range(3):
        integral, optimum = found.integral, found.optimum
        if optimum.exact or not np.isfinite(optimum.value):
            break
        span = optimum.directions
        if (whole := integral.exact_hessian(optimum.theta)) is not None:
            hessian = span.T @ whole @ span
        else:
            hessian = numerical_hessian(integral.gradients, optimum.theta, span, optimum.hessian)
        found = replace(found, optimum=replace(optimum, hessian=hessian))
        along = positive_inverse(-hessian) @ optimum.gradient
        step, decrement = span @ along, along @ optimum.gradient
        # Toward an edge the steps never shrink, and along a ridge they may be of any length.
        length = (np.abs(step) / max_steps(optimum.theta, integral.structure.is_bounded)).max(
            initial=0
        )
        enough = NEGLIGIBLE_DROP / 2 if length > 0.1 else TRUSTED
        enough = max(enough, tolerance, (integral.resolution / 10) ** 2)
        if not optimum.converged or decrement < enough:
            break
        trial = optimum.theta + step / max(1, length)
        if not integral.expand(trial, False).value > optimum.value:
            break
        found = search(integral, trial, span, tolerance)
    return found
