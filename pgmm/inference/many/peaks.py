"""Which maxima are ordinary, or merely singular, and have no rival.

No suspicion is followed up here: a response that raises one goes to the whole search.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pgmm.inference.many.newton import Points, climb
from pgmm.inference.maximum import singular
from pgmm.inference.maximum.newton import Forecast
from pgmm.inference.maximum.peaks import FAR_TRAVEL, SINGULAR, Peaks, flat_information
from pgmm.inference.maximum.records import CLEAR_DROP
from pgmm.inference.maximum.starts import FurtherStarts
from pgmm.integrators.batched.likelihoods import Likelihoods
from pgmm.stacks import whiten
from pgmm.structure.structure import Structure

if TYPE_CHECKING:
    from pgmm.inference.many.restricted import Restricted


def is_aliased(structure: Structure, count: int) -> np.ndarray:
    """The coordinates that every search holds: (response, coordinate)."""
    return np.tile(np.isin(np.arange(len(structure.start)), structure.aliased), (count, 1))


def zero_columns(structure: Structure, points: Points, budget: float) -> np.ndarray:
    """The coordinates to hold: the aliased, and the factors' columns that can be zero at no loss.

    The likelihood is a parabola in a small variance, so that loss follows from the curvature.
    """
    is_zero, allowed = is_aliased(structure, len(points.theta)), max(singular.LOSS, budget / 10)
    curvatures = points.here.curvatures
    for factor in structure.free_factors.values():
        se = curvatures[:, factor.places].max(axis=1) ** -0.5
        for at in (column[column >= 0] for column in factor.coordinates.T):
            squares = points.theta[:, at] ** 2
            is_small = squares.sum(axis=1) < (singular.SUSPECT * se) ** 2
            is_free = np.vecdot(squares, curvatures[:, at]) / 8 < allowed
            is_zero[:, at] = (is_small & is_free)[:, None]
    return is_zero


def is_ordinary(structure: Structure, points: Points, is_linear: bool) -> np.ndarray:
    """Whether the data determine every coordinate that is not held."""
    peaks = points.peaks(structure)
    # This trace is at least one over the least eigenvalue of the scaled information.
    is_fine = (np.vecdot(peaks.se**2, peaks.curvatures) < 1 / SINGULAR) & ~peaks.is_vague.any(
        axis=1
    )
    if is_linear:  # which has no separation, and loses no digits far from the start
        return is_fine
    if len(at := np.flatnonzero(structure.is_coefficient)):
        excess = points.information[:, at[:, None], at] - flat_information(structure) * np.eye(
            len(at)
        )
        is_fine &= np.isfinite(whiten(excess).sum(axis=(1, 2)))
    return is_fine & (np.abs(peaks.travel) < FAR_TRAVEL).all(axis=1)


def is_alone(likelihoods: Likelihoods, points: Points) -> np.ndarray:
    """Whether every climb from another start comes back to the peak, or stays far below it."""
    structure, peaks = likelihoods.structure, points.peaks(likelihoods.structure)

    def gradients(members: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return likelihoods.expand(members, theta, is_aside=True).gradient

    def with_best_coefficients(members: np.ndarray, theta: np.ndarray) -> np.ndarray:
        expand, each = likelihoods.take(members).expand, np.arange(len(members))
        is_held = is_aliased(structure, len(theta)) | ~structure.is_coefficient
        climb(expand, structure, Points(theta, expand(each, theta), is_held), each, CLEAR_DROP)
        return theta

    is_alone = np.ones(len(likelihoods), bool)
    if starts := list(FurtherStarts(peaks, gradients, with_best_coefficients)):
        members, theta = map(np.concatenate, zip(*starts, strict=True))
        is_alone[members[~comes_back(likelihoods, peaks, members, theta)]] = False
    return is_alone


def comes_back(
    objective: Likelihoods | Restricted, peaks: Peaks, members: np.ndarray, theta: np.ndarray
) -> np.ndarray:
    """Whether the climb from each row of ``theta`` finds nothing better than its member's peak."""
    expand, each = objective.take(members).expand, np.arange(len(members))
    has_stopped = np.zeros(len(members), bool)

    def is_pointless(which: np.ndarray, now: Forecast) -> np.ndarray:
        own = members[which]
        is_back = peaks.includes(now.theta, own) | peaks.includes(now.target, own)
        has_stopped[which] = now.is_concave & (is_back | peaks.outranks(now, own))
        return has_stopped[which]

    points = Points(theta, expand(each, theta), is_aliased(peaks.structure, len(theta)))
    climb(expand, peaks.structure, points, each, CLEAR_DROP / 10, is_pointless)
    return has_stopped
