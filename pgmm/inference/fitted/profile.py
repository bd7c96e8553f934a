"""Profile likelihood intervals, for parameters and for any function of them.

An interval covers every value that the likelihood-ratio test would not reject. A profile can have
several peaks, so it is followed outward from the furthest point that is known to be inside.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
import scipy  # whose submodules load on first use

from pgmm.inference.fitted.penalised import Element, Penalised
from pgmm.inference.maximum.locate import Wrap
from pgmm.inference.maximum.search import free_directions, search
from pgmm.inference.maximum.solution import Solution
from pgmm.results.expressions import Expression

_STIFFNESS = 100.0  # the penalty's curvature, as a multiple of the profile's own
_CLOSE = 2e-3  # a miss in the root of the deviance that one linear step removes
_END = 10.0  # on a log or logit scale, a distance that stands for the end of the range
_NEAR_END = 7.0  # a logit at which the far end of a range is tried by itself


class _Lost(Exception):
    """A search along the profile did not converge."""


@dataclass(frozen=True)
class _Point:
    """A point of a profile: the element's ``value``, and the ``root`` of the deviance.

    If its search ``has_stalled`` outside the interval, the true root may be smaller.
    """

    theta: np.ndarray
    value: float
    root: float
    has_stalled: bool = False


class Profiles:
    """The profiles of one fit. They have an integral of their own, so the fit's stays as it is."""

    def __init__(self, solution: Solution, wrap: Wrap | None = None) -> None:
        """``wrap`` is what was made of the likelihood to get that solution, if anything."""
        found, self.solution = solution.maximum, solution
        self.structure = solution.space.structure
        integral = solution.method.at(self.structure, found.theta)
        self.integral = wrap(integral) if wrap else integral
        self.top = float(self.integral.values(found.theta[None]).sum())
        # A parameter at the end of its range may leave it once another has moved.
        freed = [limit for limit in found.limits if limit.is_boundary or limit.kind == "idle"]
        self.held = [row for x in found.limits if not any(x is y for y in freed) for row in x.held]
        self.anchor = found.theta.copy()
        for limit in sorted(freed, key=lambda limit: limit.kind != "idle"):
            if limit.kind == "singular":
                diagonal = self.structure.free_factors[limit.block].pivot_places
                self.anchor[diagonal[limit.null_space.any(axis=0)[diagonal]]] = found.least_se / 4
                continue
            self.anchor[limit.coordinate] = self.structure.start[limit.coordinate]
            for _ in range(20 if limit.kind == "edge" else 0):
                if self.root(self.anchor) ** 2 < len(freed):
                    break
                self.anchor += 0.5 * np.maximum(1, np.abs(self.anchor) / 4) * limit.direction

    def root(self, theta: np.ndarray) -> float:
        """Of the deviance at a point, with nothing maximised."""
        return float(np.sqrt(2 * max(self.top - self.integral.values(theta[None]).sum(), 0)))

    def interval(self, expression: Expression, positions: np.ndarray, z: float) -> np.ndarray:
        """Where twice the fall in the log likelihood is ``z**2``, or else the end of the range."""
        solution, ends = self.solution, np.full(2, np.nan)
        name, support = expression.text, expression.support
        estimate = expression(solution.verdict.values[positions])
        element = Element(solution, expression, positions)
        if np.isnan(estimate) or (np.isinf(estimate) and support.is_line):
            return ends
        slope = element.expand(self.anchor).gradient
        is_open = self._ends_without_an_effect(element, slope, z)
        scale = np.sqrt(slope @ solution.maximum.optimum.covariance() @ slope)
        has_se = not np.isnan(solution.se[positions]).all()
        if not (has_se and scale > 0 and (support.is_line or scale < 1)):
            scale = 1.0
        for i, (side, end) in enumerate([(-1, support.floor), (1, support.ceiling)]):
            if is_open[i] or np.isclose(estimate, end, rtol=1e-9, atol=0):
                ends[i] = end
                continue
            profile = _Profile(self, element, scale, z)
            try:
                ends[i] = support.back(profile.end(side))
            except _Lost:
                warnings.warn(
                    f"The profile of {name!r} could not be followed {('below', 'above')[i]} "
                    f"{support.back(profile.furthest_inside(side)):.4g}, which is still inside the "
                    "interval. That end is NaN.",
                    stacklevel=4,
                )
        return ends

    def _ends_without_an_effect(self, element: Element, slope: np.ndarray, z: float) -> np.ndarray:
        """Whether each end of the element's range is reached by an acceptable fit with an sd of 0.

        An effect's row of its factor is shrunk to nothing. A power of the row's size, such as the
        sd, then goes to one end. What depends on the row but not on its size, as a correlation
        does, can take any value on the way.
        """
        is_open, unit = np.zeros(2, bool), np.eye(len(self.anchor))
        for factor in self.solution.space.factors if not element.support.is_line else ():
            whitening = factor.block.whitening
            entries = np.where(factor.used[..., None], unit[factor.coordinates], 0)
            # For each row of the model's own factor: how to read its entries, and to move them.
            rows = np.einsum("ik,kjc->ijc", np.linalg.inv(whitening), entries)
            moves = np.einsum("ki,kjc,ij->ijc", whitening, entries, factor.used)
            for row, rates, used in zip(rows, moves @ slope, factor.used, strict=True):
                values = row @ self.anchor
                power, size = values @ rates, np.linalg.norm(values) * np.linalg.norm(rates)
                is_power = size > 1e-2 and abs(power - np.round(power)) < 1e-4 * size
                if is_power and self._root_without(row[used]) < z:
                    is_open |= [np.round(power) >= 0, np.round(power) <= 0]
        return is_open

    def _root_without(self, row: np.ndarray) -> float:
        """The root of the deviance of the best fit with ``row @ theta`` at zero."""
        span = free_directions(len(self.anchor), [*self.held, *row])
        start = self.anchor - np.linalg.lstsq(row, row @ self.anchor)[0]
        return float(np.sqrt(2 * max(self.top - search(self.integral, start, span, 1e-5).value, 0)))


class _Profile:
    """One element's profile, as far as it has been traced. ``scale`` is about its error."""

    def __init__(self, profiles: Profiles, element: Element, scale: float, z: float) -> None:
        self.profiles, self.element, self.scale, self.z = profiles, element, scale, z
        self.integral, anchor = profiles.integral, profiles.anchor
        self.directions = free_directions(len(anchor), profiles.held)
        self.first = _Point(anchor, element(anchor), profiles.root(anchor))
        self.points: dict[float, _Point] = {}  # by target

    def at(self, target: float) -> _Point:
        if target not in self.points:
            known = [self.first, *(x for x in self.points.values() if not x.has_stalled)]
            start = min(known, key=lambda point: abs(point.value - target)).theta
            # Far out, a transformed coordinate feels no slope and could not come back.
            anchor, is_bounded = self.profiles.anchor, self.profiles.structure.is_bounded
            start = np.where(is_bounded, start.clip(anchor - 2, anchor + 2), start)
            pulled = Penalised(self.integral, self.element, target, _STIFFNESS / self.scale**2)
            found = search(pulled, start, self.directions, 1e-5)
            drop = self.profiles.top - found.value - pulled.penalty(found.theta)
            if not drop > -0.05:
                raise _Lost
            self.integral = found.integral.integral  # type: ignore[attr-defined]
            root = float(np.sqrt(2 * max(drop, 0)))
            # A search that stops high enough still shows that its point is inside.
            has_stalled = not found.optimum.converged and root >= self.z + _CLOSE
            self.points[target] = _Point(found.theta, self.element(found.theta), root, has_stalled)
        return self.points[target]

    def furthest_inside(self, side: int) -> float:
        values = [point.value for point in self.points.values() if point.root < self.z]
        return max([self.first.value, *values], key=lambda value: side * value)

    def end(self, side: int) -> float:
        """The interval's end on one side, on the element's scale without bounds."""
        for theta in self.profiles.solution.maximum.rivals:
            rival = _Point(theta, self.element(theta), self.profiles.root(theta))
            if rival.root < self.z and side * (rival.value - self.first.value) > 0:
                self.first = rival
        end = self._crossing(side)
        support = self.element.support
        is_bounded = np.isfinite(support.ceiling - support.floor) and self.element.has_bounded_part
        if is_bounded and side * end < _NEAR_END:
            # The profile of a correlation can rise again toward plus or minus one.
            for value in side * np.linspace(side * end, _NEAR_END, 4)[1:]:
                try:
                    point = self.at(value)
                except _Lost:
                    break
                if point.has_stalled:
                    break
                if point.root < self.z:
                    self.first, self.points = point, {}
                    return self._crossing(side)
        return end

    def _crossing(self, side: int) -> float:
        """Where the profile first reaches the cut-off, going outward from the point ``first``."""
        centre, scale, z = self.first.value, self.scale, self.z
        is_line = self.element.support.is_line

        def miss(distance: float) -> float:
            gap = (self.at(centre + side * distance) if distance else self.first).root - z
            return 0 if abs(gap) < _CLOSE else gap

        inside, distance = 0.0, z * scale * (1 + 1 / _STIFFNESS)
        while miss(distance) < 0:
            root, change = miss(distance) + z, abs(miss(distance) - miss(inside))
            # Toward the end of a range the profile levels off, as it does not on the way in.
            is_level = inside >= 3 * scale and change < min(1e-2 * root, 1e-1 * (z - root))
            if is_level or distance > (1e4 * scale if is_line else _END):
                return side * np.inf
            straight = 1.1 * distance * min(z / max(root, 1e-9) - 1, 2)
            step = max(straight, 2 * (distance - inside)) if inside else straight
            inside, distance = distance, distance + (step if is_line else min(step, 3))
        if miss(distance):
            while miss(inside) > 0:  # an anchor off the boundary may lie beyond the end
                inside -= scale
                if inside < -_END * scale:
                    raise _Lost
            distance = scipy.optimize.brentq(miss, inside, distance, xtol=1e-4 * scale)
        target = centre + side * distance
        point = self.at(target)
        # Searches stall where an sd is nearly zero. One may bracket the end, but not decide it.
        outside = [each for each, found in self.points.items() if found.root > z - _CLOSE]
        if self.points[min(outside, key=lambda x: abs(x - target), default=target)].has_stalled:
            raise _Lost
        # The penalty's pull is the profile's slope there.
        slope = _STIFFNESS / scale**2 * abs(target - point.value) / point.root
        last_step = np.clip((z - point.root) / max(slope, 1e-300), -scale / 50, scale / 50)
        return point.value + side * last_step
