"""Look for a higher peak than the one that a fit has found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np

from pgmm.inference.maximum.newton import Forecast
from pgmm.inference.maximum.records import CLEAR_DROP, Maximum
from pgmm.inference.maximum.search import climb, free_directions, search
from pgmm.inference.maximum.singular import allowed_loss
from pgmm.inference.maximum.starts import FurtherStarts, may_have_rival
from pgmm.integrators.abilities import own_starts

_RULE_ERROR = 0.05  # in the total, of rules that were chosen at another peak
_SCORING_STEPS = 3  # after which a start that has reached no known peak gets a full climb


def higher_peak(
    found: Maximum, starts: Sequence[np.ndarray] | None, seen: list[np.ndarray]
) -> Maximum | None:
    """A climb from one of the ``starts`` that ends higher. Other peaks are added to ``seen``."""
    if {limit.kind for limit in found.limits} - {"aliased", "singular", "edge", "idle"}:
        return None
    aliased = [limit.direction for limit in found.limits if limit.kind == "aliased"]
    span = free_directions(len(found.theta), aliased)
    peaks = _KnownPeaks(found, seen)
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
        if other.value > found.value + _margin(found):
            return other
        seen.append(other.theta)
    return None


def _margin(found: Maximum) -> float:
    """What a climb can gain at the same peak: by its draws, or by letting go of a zero."""
    zeros = sum(limit.kind == "singular" for limit in found.limits)
    released = zeros * allowed_loss(found.integral)
    return max(CLEAR_DROP / 10, released) + found.integral.resolution / 2


class _KnownPeaks:
    def __init__(self, best: Maximum, others: list[np.ndarray]) -> None:
        self.best, self.others = best, others

    def is_pointless(self, now: Forecast) -> bool:
        """Whether a climb is sure to end far below the best peak, or on a known one."""
        if not now.is_concave:
            return False
        return self.best.peak.outranks(now).item() or self.has(now.theta) or self.has(now.target)

    def attracts(self, start: np.ndarray) -> bool:
        """Whether the integral's own long steps lead from ``start`` to a known peak."""
        theta: np.ndarray | None = start
        step = own_starts(self.best.integral).scoring_step
        for _ in range(_SCORING_STEPS):
            if theta is None or (theta := step(theta)) is None:
                return False
            if self.has(theta):
                return True
        return False

    def has(self, theta: np.ndarray) -> bool:
        peaks = self.best.theta, *self.others
        return any(self.best.peak.are_alike(theta[None], peak).item() for peak in peaks)


def _starts(found: Maximum) -> Iterator[np.ndarray]:
    integral, structure = found.integral, found.integral.structure
    is_open = any(may_have_rival(found.peak, factor) for factor in structure.free_factors.values())
    if is_open and (peaks := own_starts(integral).other_peaks(found.theta)) is not None:
        yield from peaks
        return

    def gradients(_: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        return copy(integral).expand(thetas[0], False).gradient[None]

    def with_best_coefficients(_: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        others = np.eye(len(found.theta))[~structure.is_coefficient]
        span = free_directions(len(found.theta), [*found.held, *others])
        return climb(copy(integral), thetas[0], span, CLEAR_DROP, 5).theta[None]

    for _, (theta,) in FurtherStarts(found.peak, gradients, with_best_coefficients):
        yield theta
    if edges := [limit.coordinate for limit in found.limits if limit.kind == "edge"]:
        theta = found.theta.copy()
        theta[edges] = structure.start[edges] + 0.5
        # An sd of zero may have left a correlation idle, with either sign.
        idle = [limit.coordinate for limit in found.limits if limit.kind == "idle"]
        theta[idle] = -np.sign(theta[idle])
        yield theta
