"""Which maxima are ordinary, or merely singular, and have no rival.

These are the suspicions of `maximum.limits` and `maximum.rivals`. None is followed up here: a
response that raises one goes to the whole search.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from pgmm.inference.many.likelihood import Likelihoods
from pgmm.inference.many.newton import Points, climb
from pgmm.inference.maximum import limits, rivals, singular
from pgmm.inference.maximum.newton import Forecast
from pgmm.inference.maximum.records import CLEAR_DROP
from pgmm.stacks import whiten
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.structure import Structure

if TYPE_CHECKING:
    from pgmm.inference.many.restricted import Restricted


def read(factor: np.ndarray, theta: np.ndarray) -> np.ndarray:
    return np.where(factor >= 0, theta[:, factor], 0)


def is_aliased(structure: Structure, count: int) -> np.ndarray:
    """The coordinates that every search holds: (response, coordinate)."""
    return np.tile(np.isin(np.arange(len(structure.start)), structure.aliased), (count, 1))


def least_se(structure: Structure, points: Points) -> np.ndarray:
    """As `Maximum.least_se`."""
    curvatures = points.here.curvatures * ~points.is_held
    most = curvatures[:, structure.is_coefficient | structure.is_factor].max(axis=1, initial=0)
    return np.where(most > 0, most, 1) ** -0.5


def zero_columns(structure: Structure, points: Points, budget: float) -> np.ndarray:
    """The coordinates to hold: the aliased, and the factors' columns that can be zero at no loss.

    The likelihood is a parabola in a small variance, so that loss follows from the curvature.
    """
    is_zero, allowed = is_aliased(structure, len(points.theta)), max(singular.LOSS, budget / 10)
    curvatures = points.here.curvatures
    for factor in structure.factors.values():
        se = curvatures[:, factor[factor >= 0]].max(axis=1) ** -0.5
        for at in (column[column >= 0] for column in factor.T):
            squares = points.theta[:, at] ** 2
            is_small = squares.sum(axis=1) < (singular.SUSPECT * se) ** 2
            is_free = np.vecdot(squares, curvatures[:, at]) / 8 < allowed
            is_zero[:, at] = (is_small & is_free)[:, None]
    return is_zero


def is_ordinary(structure: Structure, points: Points, is_linear: bool) -> np.ndarray:
    """Whether the data determine every coordinate that is not held."""
    information, axes, theta = points.information, points.axes, points.theta
    variances = (axes**2).sum(axis=1)
    se, unit = np.sqrt(variances), np.eye(theta.shape[1])
    # This trace is at least one over the least eigenvalue of the scaled information.
    is_fine = np.vecdot(variances, np.einsum("rii->ri", information)) < 1 / limits.SINGULAR
    is_fine &= (se[:, structure.is_bounded] < limits.VAGUE).all(axis=1)
    noise = least_se(structure, points) * structure.rows**0.5
    for at in (factor[factor >= 0] for factor in structure.factors.values()):
        step = np.maximum(np.linalg.norm(theta[:, at], axis=1), 0.6 * noise) / 2
        is_fine &= se[:, at].max(axis=1) < limits.VAGUE * step
    if is_linear:  # which has no separation, and loses no digits far from the start
        return is_fine
    travel = np.abs(theta - structure.start)[:, structure.is_bounded]
    at = np.flatnonzero(structure.is_coefficient)
    excess = (information - limits.FLAT * unit)[:, at[:, None], at]
    is_informed = np.isfinite(whiten(excess).sum(axis=(1, 2))) if len(at) else True
    return is_fine & is_informed & (travel < limits.FAR_TRAVEL).all(axis=1)


def is_alone(likelihoods: Likelihoods, points: Points) -> np.ndarray:
    """Whether every climb from another start comes back to the peak, or stays far below it."""
    starts = [(np.flatnonzero(is_due), x[is_due]) for is_due, x in _starts(likelihoods, points)]
    if not any(len(members) for members, _ in starts):
        return np.ones(len(likelihoods), bool)
    members, theta = map(np.concatenate, zip(*starts, strict=True))
    return (
        np.bincount(members, ~comes_back(likelihoods, points, members, theta), len(likelihoods))
        == 0
    )


def comes_back(
    objective: Likelihoods | Restricted, peaks: Points, members: np.ndarray, theta: np.ndarray
) -> np.ndarray:
    structure, climbers, all_ = (
        objective.structure,
        objective.take(members),
        np.arange(len(members)),
    )
    resolution = least_se(structure, peaks) ** 2

    def is_peak(which: np.ndarray, theta: np.ndarray) -> np.ndarray:
        peak = peaks.theta[members[which]]
        gaps = np.abs(theta - peak)[:, structure.is_bounded]
        is_same = (gaps <= 3 * rivals.SAME_COVARIANCE).all(axis=1)
        for factor in structure.factors.values():
            ours, known = (x @ x.mT for x in (read(factor, theta), read(factor, peak)))
            allowed = rivals.SAME_COVARIANCE * np.abs(known).max(axis=(1, 2))
            is_same &= (
                np.abs(ours - known).max(axis=(1, 2)) <= allowed + resolution[members[which]] / 4
            )
        return is_same

    def is_pointless(which: np.ndarray, now: Forecast) -> np.ndarray:
        is_low = now.value + 3 * now.gain + 2 < peaks.here.value[members[which]]
        is_stopped = now.is_concave & (
            is_low | is_peak(which, now.theta) | is_peak(which, now.target)
        )
        has_stopped[which] = is_stopped
        return is_stopped

    has_stopped = np.zeros(len(members), bool)
    points = Points(theta, climbers.expand(all_, theta), is_aliased(structure, len(theta)))
    climb(climbers.expand, structure, points, all_, CLEAR_DROP / 10, is_pointless)
    return has_stopped


def _starts(likelihoods: Likelihoods, points: Points) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Which responses are due each kind of start, and that start for all."""
    structure, axes, theta = likelihoods.structure, points.axes, points.theta
    covariance = axes.mT @ axes
    se, least = np.sqrt(np.einsum("rii->ri", covariance)), least_se(structure, points)
    noise = least * structure.rows**0.5
    for number, factor in structure.factors.items():
        (rows, size), roots = factor.shape, read(factor, theta)
        due = rivals.due_rivals(structure, roots, se[:, factor[factor >= 0]].max(axis=1))
        if not due.wide.any():
            continue
        largest = np.linalg.svdvals(roots)[:, 0]
        shape = np.eye(size) if rows == size else (factor >= 0) / np.sqrt(rows)
        wide = rivals.VERY_WIDE * noise
        if not structure.derived(is_quadratic):
            wide = np.minimum(wide, rivals.WIDE_FOR_LINK)
        start = _with(theta, factor, np.maximum(wide, 3 * largest), shape)
        yield due.wide, _own_regressions(likelihoods, due.wide, start, number)
        narrow = _with(theta, factor, np.minimum(largest / 20, least), shape)
        is_attenuated = due.narrow & (largest > rivals.ATTENUATING)
        if is_attenuated.any() and not structure.derived(is_quadratic):
            narrow[is_attenuated] = _with_best_coefficients(
                likelihoods.take(np.flatnonzero(is_attenuated)), narrow[is_attenuated]
            )
        yield due.narrow, narrow
        for direction in rivals.directions(size) if due.turned.any() else ():
            root = singular.triangular(direction[:, None]) + 0.02 * shape
            yield due.turned, _with(theta, factor, np.maximum(largest, noise / 2), root)
    is_diagonal = np.isin(
        np.arange(theta.shape[1]), [j for x in structure.factors.values() for j in x.diagonal()]
    )
    released = np.where(points.is_held & is_diagonal, noise[:, None], theta)
    for j in np.flatnonzero(structure.is_bounded):
        move = covariance[:, j] * (np.minimum(2 * se[:, j], 2) / se[:, j] ** 2)[:, None]
        for sign in (-1, 1):
            yield se[:, j] > rivals.WIDE_SE, released + sign * move


def _with(theta: np.ndarray, factor: np.ndarray, sizes: np.ndarray, root: np.ndarray) -> np.ndarray:
    other = theta.copy()
    other[:, factor[factor >= 0]] = sizes[:, None] * root[..., factor >= 0]
    return other


def _with_best_coefficients(likelihoods: Likelihoods, theta: np.ndarray) -> np.ndarray:
    structure, members = likelihoods.structure, np.arange(len(theta))
    is_held = is_aliased(structure, len(theta)) | ~structure.is_coefficient
    points = Points(theta, likelihoods.expand(members, theta), is_held)
    climb(likelihoods.expand, structure, points, members, CLEAR_DROP)
    return points.theta


def _own_regressions(
    likelihoods: Likelihoods, is_due: np.ndarray, wide: np.ndarray, number: int
) -> np.ndarray:
    """A step of EM from a ``wide`` covariance, as in `maximum.rivals`."""
    block, factor = likelihoods.structure.blocks[number], likelihoods.structure.factors[number]
    if not block.is_triangular:
        return _with(wide, factor, np.full(len(wide), 0.5), read(factor, wide))
    sizes, gradient = wide[:, factor[0, 0]], np.zeros(wide.shape)
    gradient[is_due] = likelihoods.expand(np.flatnonzero(is_due), wide[is_due], True).gradient
    rates = np.nan_to_num(
        sizes[:, None, None] * read(factor, gradient) / len(block.effects), posinf=0, neginf=0
    )
    values, vectors = np.linalg.eigh(np.eye(len(factor)) + rates)  # which reads the lower triangle
    values = values.clip(1e-4 * np.abs(values).max(axis=1, keepdims=True) + 1e-12)
    return _with(wide, factor, sizes, np.linalg.cholesky(vectors * values[:, None] @ vectors.mT))
