"""Look for a higher peak than the one that was found.

A mixed model's likelihood has two kinds of rival peak. Where a few large clusters agree and some
small ones do not, one lies at a *narrow* covariance. Where one cluster is far from the others, one
lies at a *wide* covariance, which lets each cluster have its own regression.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from pgmm.inference.maximum.newton import Forecast
from pgmm.inference.maximum.records import CLEAR_DROP, Maximum
from pgmm.inference.maximum.search import climb, free_directions, search
from pgmm.inference.maximum.singular import triangular
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.structure import Structure

_SHARP = 6.0  # standard errors from singular, beyond which a covariance is well determined
# Standard errors from zero, beyond which no narrower peak, or one in another direction, is higher.
_NARROW_RIVAL, _TURNED_RIVAL = 4.0, 2.0
_FEW_ROWS = 20_000  # up to which even well determined slopes are checked
WIDE_SE = 0.4  # of a transformed coordinate, such as a log, that leaves room for a second peak
VERY_WIDE = 100.0  # an sd, as a multiple of a row's noise
WIDE_FOR_LINK = 4.0  # an sd on the scale of a link
ATTENUATING = 1.0  # one from which the coefficients are noticeably larger than without the effects
_RULE_ERROR = 0.05  # in the total, of rules that were chosen at another peak
_SCORING_STEPS = 3  # after which a start that has reached no known peak gets a full climb
SAME_COVARIANCE = 0.1  # as a share of it
_SAME_LOG = 0.3
_FAR_TRAVEL = 5.0  # of a log


def higher_peak(
    found: Maximum, starts: Sequence[np.ndarray] | None, seen: list[np.ndarray]
) -> Maximum | None:
    """A climb from one of the ``starts`` that ends higher. Other peaks are added to ``seen``."""
    if {limit.kind for limit in found.limits} - {"aliased", "singular", "edge", "idle"}:
        return None
    aliased = [limit.direction for limit in found.limits if limit.kind == "aliased"]
    span = free_directions(len(found.theta), aliased)
    peaks = _Peaks(found, seen)
    for start in _starts(found) if starts is None else starts:
        if peaks.attracts(start):
            continue
        end = climb(
            copy(found.integral), start, span, CLEAR_DROP / 10, 40, should_stop=peaks.is_pointless
        )
        if peaks.has(end.theta) or not end.value > found.value - _RULE_ERROR:
            if end.converged and not peaks.has(end.theta):
                seen.append(end.theta)
            continue
        other = search(copy(found.integral), end.theta, span, 1e-5)
        if other.value > found.value + CLEAR_DROP / 10:
            return other
        seen.append(other.theta)
    return None


class _Peaks:
    def __init__(self, best: Maximum, others: list[np.ndarray]) -> None:
        self.best, self.others, self.structure = best, others, best.integral.structure
        self.resolution = best.least_se**2
        self.is_at_edge = best.optimum.curvatures() < 1

    def is_pointless(self, now: Forecast) -> bool:
        """Whether a climb is sure to end far below the best peak, or on a known one."""
        is_low = now.value + 3 * now.gain + 2 < self.best.value
        return now.is_concave and (is_low or self.has(now.theta) or self.has(now.target))

    def attracts(self, start: np.ndarray) -> bool:
        """Whether the integral's own long steps lead from ``start`` to a known peak."""
        theta: np.ndarray | None = start
        for _ in range(_SCORING_STEPS):
            if theta is None or (theta := self.best.integral.scoring_step(theta)) is None:
                return False
            if self.has(theta):
                return True
        return False

    def has(self, theta: np.ndarray) -> bool:
        return any(self._is_same(theta, peak) for peak in [self.best.theta, *self.others])

    def _is_same(self, theta: np.ndarray, peak: np.ndarray) -> bool:
        for factor in self.structure.factors.values():
            ours, theirs = _read(factor, theta), _read(factor, peak)
            known = theirs @ theirs.T
            allowed = SAME_COVARIANCE * np.abs(known).max() + self.resolution / 4
            if np.abs(ours @ ours.T - known).max() > allowed:
                return False
        # A coordinate at its edge is the same once it has gone far the same way.
        travel = peak - self.structure.start
        progress = (theta - self.structure.start) * np.sign(travel)
        has_followed = progress > np.minimum(np.abs(travel), _FAR_TRAVEL) - _SAME_LOG
        is_same = (np.abs(theta - peak) < _SAME_LOG) | (self.is_at_edge & has_followed)
        return bool(is_same[self.structure.is_bounded].all())


def _read(factor: np.ndarray, theta: np.ndarray) -> np.ndarray:
    return np.where(factor >= 0, theta[factor], 0)


def _starts(found: Maximum) -> Iterator[np.ndarray]:
    structure, covariance = found.integral.structure, found.optimum.covariance()
    se = np.sqrt(covariance.diagonal())
    is_vague = [not _is_sharp(found, factor, se) for factor in structure.factors.values()]
    if any(is_vague) and (peaks := found.integral.other_peaks(found.theta)) is not None:
        yield from peaks
        return
    for number in structure.factors:
        yield from _other_factors(found, number, se)
    edges = [limit.coordinate for limit in found.limits if limit.kind == "edge"]
    if edges:
        theta = found.theta.copy()
        theta[edges] = structure.start[edges] + 0.5
        # An sd of zero may have left a correlation idle, with either sign.
        idle = [limit.coordinate for limit in found.limits if limit.kind == "idle"]
        theta[idle] = -np.sign(theta[idle])
        yield theta
    # A vague spread can trade against another, with a peak at each end of the trade.
    released = found.theta.copy()
    for limit in (limit for limit in found.limits if limit.kind == "singular"):
        diagonal = structure.factors[limit.block].diagonal()
        released[diagonal[limit.null_space.any(axis=0)[diagonal]]] = found.row_noise
    for j in np.flatnonzero(structure.is_bounded & (se > WIDE_SE)):
        for sign in (-1, 1):
            yield released + sign * covariance[j] / se[j] ** 2 * min(2 * se[j], 2)


def _is_sharp(found: Maximum, factor: np.ndarray, se: np.ndarray) -> bool:
    error = se[factor[factor >= 0]].max()
    return bool(error > 0 and np.linalg.norm(_read(factor, found.theta), -2) > _SHARP * error)


class Due(NamedTuple):
    """Which kinds of rival are looked for."""

    wide: np.ndarray
    narrow: np.ndarray
    turned: np.ndarray


def due_rivals(structure: Structure, roots: np.ndarray, error: np.ndarray) -> Due:
    """For fitted factors (..., k, d), by the largest standard ``error`` (...) of their entries."""
    (rows, size), values = roots.shape[-2:], np.linalg.svdvals(roots)
    is_sharp = (values[..., -1] > _SHARP * error) & (error > 0)
    wide = ~is_sharp | (size > 1 and structure.rows <= _FEW_ROWS)
    narrow, turned = (
        wide & (values[..., 0] > 0) & (values[..., 0] < distance * error)
        for distance in (_NARROW_RIVAL, _TURNED_RIVAL)
    )
    return Due(wide, narrow, turned & (size > 1 and rows == size))


def _other_factors(found: Maximum, number: int, se: np.ndarray) -> Iterator[np.ndarray]:
    """Starts with other values of one covariance factor."""
    structure = found.integral.structure
    factor = structure.factors[number]
    root = _read(factor, found.theta)
    (rows, size), largest = root.shape, np.linalg.norm(root, 2)
    due = due_rivals(structure, root, se[factor[factor >= 0]].max())
    shape = np.eye(size) if rows == size else (factor >= 0) / np.sqrt(rows)

    def start(root: np.ndarray) -> np.ndarray:
        theta = found.theta.copy()
        theta[factor[factor >= 0]] = root[factor >= 0]
        return theta

    if due.wide:
        yield start(_own_regressions(found, number, shape))
    if due.narrow:
        narrow = start(min(largest / 20, found.least_se) * shape)
        is_attenuated = largest > ATTENUATING and not structure.derived(is_quadratic)
        yield _with_best_coefficients(found, narrow) if is_attenuated else narrow
    if due.turned:
        length = max(largest, found.row_noise / 2)
        for direction in directions(size):
            yield start(length * (triangular(direction[:, None]) + 0.02 * shape))


def _with_best_coefficients(found: Maximum, theta: np.ndarray) -> np.ndarray:
    """Under a link, a wide peak's coefficients would pull a narrow start straight back to it."""
    others = np.eye(len(theta))[~found.integral.structure.is_coefficient]
    span = free_directions(len(theta), [*found.held, *others])
    return climb(copy(found.integral), theta, span, CLEAR_DROP, 5).theta


def _own_regressions(found: Maximum, number: int, shape: np.ndarray) -> np.ndarray:
    """The factor of the second moments of the levels' own regressions.

    Under a very wide covariance those are the effects' conditional moments, and by Fisher's
    identity they follow from the gradient, as in a step of EM.
    """
    structure, theta = found.integral.structure, found.theta.copy()
    factor, levels = structure.factors[number], len(structure.blocks[number].effects)
    wide = VERY_WIDE * found.row_noise
    if not structure.derived(is_quadratic):  # a link's cliffs would defeat the rules
        wide = min(wide, WIDE_FOR_LINK)
    wide = max(wide, 3 * np.linalg.norm(_read(factor, theta), 2))
    theta[factor[factor >= 0]] = wide * shape[factor >= 0]
    rates = wide * _read(factor, copy(found.integral).expand(theta, False).gradient) / levels
    if not structure.blocks[number].is_triangular or not np.isfinite(rates).all():
        return wide * shape / 2
    values, vectors = np.linalg.eigh(np.eye(len(factor)) + rates)  # which reads the lower triangle
    return wide * triangular(vectors * np.sqrt(values.clip(1e-4 * abs(values).max())))


def directions(size: int) -> np.ndarray:
    """Unit vectors that are spread over the sphere, for covariances of rank one."""
    if size == 2:
        angles = np.pi * (np.arange(3) + 0.25) / 3
        return np.column_stack([np.cos(angles), np.sin(angles)])
    return np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0][:3]
