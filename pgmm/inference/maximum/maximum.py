"""The highest point of any integral, with what keeps it from being an ordinary maximum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmm.inference.maximum.limits import diagnose, with_supremum
from pgmm.inference.maximum.newton import CONVERGED
from pgmm.inference.maximum.records import Limit, Maximum
from pgmm.inference.maximum.rivals import higher_peak
from pgmm.inference.maximum.search import free_directions, search, with_hessian
from pgmm.inference.maximum.singular import lower_rank
from pgmm.inference.maximum.unbounded import runaway
from pgmm.integrators.base import Integral
from pgmm.structure.terms.dense_products import chain

_RESTARTS = 5
_SAME_HESSIAN = 1e-3  # a distance in standard errors


def find_maximum(
    integral: Integral, start: np.ndarray | None = None, rivals: Sequence[np.ndarray] | None = None
) -> Maximum:
    """Climb from ``start``, hold each limit that is met, and look for a higher peak.

    ``rivals`` are the points from which to look. By default they are chosen from the first peak.
    """
    if coarse := integral.coarse():
        return polished(find_maximum(coarse, start, rivals), integral)
    structure = integral.structure
    theta, unit = (structure.start if start is None else start).copy(), np.eye(len(structure.start))
    theta[list(structure.aliased)] = 0
    aliased = tuple(Limit("aliased", unit[j]) for j in structure.aliased)
    found, restarts, seen = _climb(integral, theta, aliased), _RESTARTS, list[np.ndarray]()
    while np.isfinite(found.value):
        finding = diagnose(found)
        if finding and finding.limits:
            limits = (*found.limits, *finding.limits)
            if limits[-1].kind == "runaway" and limits[-1].supremum:
                found = replace(found, limits=limits)
                break  # any further walk would take minutes
            start = found.theta if finding.start is None else finding.start
            found = _held(found, start, limits)
            continue
        if not restarts:
            break
        if finding and finding.start is not None:
            other = _climb(found.integral, finding.start, aliased)
        elif peak := higher_peak(found, rivals, seen):
            other = _climb(peak.integral, peak.theta, aliased)
        else:
            break
        if not other.value > found.value + 1e-7:
            break
        seen.append(found.theta)
        found, restarts = other, restarts - 1
    limits = tuple(
        with_supremum(found, limit) if limit.kind == "edge" and limit.supremum else limit
        for limit in found.limits
    )
    return replace(found, limits=limits, rivals=tuple(seen))


def polished(found: Maximum, integral: Integral, tolerance: float = CONVERGED) -> Maximum:
    """The maximum of a better integral, from that of a rough one, whose diagnosis it keeps.

    Only the covariances' ranks are decided again, as a small error can change them.
    """
    if not np.isfinite(found.value) or any(limit.supremum for limit in found.limits):
        return replace(found, integral=integral.refined(found.theta))
    limits = tuple(limit for limit in found.limits if limit.kind != "singular")
    better = _searched(integral.refined(found.theta), found.theta, limits, tolerance)
    while singular := lower_rank(better):
        limits += singular.limits
        better = _searched(better.integral, singular.theta, limits, tolerance)
    return replace(_measured(better, tolerance), rivals=found.rivals)


def _climb(integral: Integral, theta: np.ndarray, limits: tuple[Limit, ...]) -> Maximum:
    return _measured(_searched(integral, theta, limits, CONVERGED), CONVERGED)


def _held(before: Maximum, start: np.ndarray, limits: tuple[Limit, ...]) -> Maximum:
    """With further ``limits``. Holding what was all but zero leaves the Hessian as it was."""
    found, old = _searched(before.integral, start, limits, CONVERGED), before.optimum
    distance = np.sqrt(old.curvatures() @ (found.theta - old.theta) ** 2)
    is_near = distance < max(_SAME_HESSIAN, 2 * found.integral.resolution)
    if found.optimum.exact or limits[-1].kind != "singular" or not is_near:
        return _measured(found, CONVERGED)
    within = chain(old.directions.T, found.optimum.directions)
    hessian = chain(within.T, old.hessian, within)
    return replace(found, optimum=replace(found.optimum, hessian=hessian))


def _searched(
    integral: Integral, theta: np.ndarray, limits: tuple[Limit, ...], tolerance: float
) -> Maximum:
    span = free_directions(len(theta), [row for limit in limits for row in limit.held])
    return replace(search(integral, theta, span, tolerance), limits=limits)


def _measured(found: Maximum, tolerance: float) -> Maximum:
    """With an exact Hessian, unless the likelihood rises without end."""
    if runaway(found.integral, found.theta) is not None:
        return found
    return replace(with_hessian(found, tolerance), limits=found.limits)
