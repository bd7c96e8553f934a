"""Profile likelihood intervals, for parameters and for any function of them.

The maximum of ``log_marginal - k (h - t)**2 / 2`` is also the maximum of ``log_marginal`` among
all parameters with that same value of ``h``. So moving ``t`` traces the profile of ``h`` exactly,
with no constraint to solve, even when ``h`` is a correlation or another Deterministic.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # whose submodules load on first use

from pgmm.inference.maximum.search import free_directions, search
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.base import Expansion, Integral
from pgmm.results.facts import Support
from pgmm.structure.arrays import Arrays, evaluate

_STIFF = 100.0  # the penalty's curvature, as a multiple of the profile's own
_CLOSE = 2e-3  # a miss in the root of the deviance that one linear step removes
_REACH = 16.0  # on a log or logit scale, a distance that stands for the end of the range
_CURVED = 30  # coordinates up to which the curvature of h is worth computing


class _Lost(Exception):
    """A search along the profile did not converge."""


class _Element:
    """One element of the estimates, on a scale without bounds."""

    def __init__(self, solution: Solution, position: int, support: Support) -> None:
        name, at = solution.natural.vector.owner(position)
        arrays, self.support = Arrays(), support
        self.x = arrays.small(arrays.take(solution.structure.estimands[name], np.array([at])))
        self.basis = solution.structure.inputs.basis
        self.used = sorted(leaf.index for leaf in self.x.item().symbols)  # type: ignore[union-attr]

    def _at(self, raw: np.ndarray) -> np.ndarray:
        return self.support.free(evaluate(self.x, raw)[..., 0])

    def __call__(self, theta: np.ndarray) -> float:
        return float(self._at(self.basis @ theta))

    @np.errstate(invalid="ignore")
    def derivatives(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raw, rows = self.basis @ theta, self.basis[self.used]
        widths = 1e-4 * np.maximum(np.abs(raw[self.used]), np.linalg.norm(rows, axis=1))
        steps, signs = np.eye(len(raw))[self.used] * widths[:, None], np.array([1, -1])
        points = raw + signs[:, None, None] * steps
        gradient, hessian = signs @ self._at(points) / (2 * widths), np.zeros((len(rows),) * 2)
        if len(rows) <= _CURVED:
            corners = self._at(points[:, :, None, None] + signs[:, None, None] * steps)
            hessian = (
                np.einsum("a,aibj,b->ij", signs, corners, signs) / np.outer(widths, widths) / 4
            )
        return gradient @ rows, rows.T @ hessian @ rows


class _Pulled:
    """An integral less the penalty, which is all that `search` needs to know."""

    def __init__(self, integral: Integral, element: _Element, target: float, stiffness: float):
        self.integral, self.element = integral, element
        self.target, self.stiffness = target, stiffness

    def __getattr__(self, name: str) -> Any:
        return getattr(self.integral, name)

    def penalty(self, theta: np.ndarray) -> float:
        return self.stiffness * (self.element(theta) - self.target) ** 2 / 2

    @np.errstate(invalid="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        own, (slope, bend) = self.integral.expand(theta, hessian), self.element.derivatives(theta)
        pull, matrix = self.stiffness * (self.element(theta) - self.target), own.hessian
        if matrix is not None:
            matrix = matrix - self.stiffness * np.outer(slope, slope) - pull * bend
        return Expansion(
            own.value - self.penalty(theta), own.gradient - pull * slope, matrix, own.exact
        )


class Profiles:
    """The profiles of one fit. They have an integral of their own, so the fit's stays as it is."""

    def __init__(self, solution: Solution) -> None:
        self.solution, structure = solution, solution.structure
        self.integral = solution.method.bind(structure)
        self.integral.refine(solution.theta)
        self.top = float(self.integral.values(solution.theta[None]).sum())
        # A parameter at the end of its range may leave it once another has moved.
        freed = [limit for limit in solution.limits if limit.kind in ("edge", "idle")]
        kept = [limit for limit in solution.limits if limit.kind not in ("edge", "idle")]
        self.directions = free_directions(len(solution.theta), [r for x in kept for r in x.held])
        self.anchor = solution.theta.copy()
        for limit in sorted(freed, key=lambda limit: limit.kind != "idle"):
            self.anchor[limit.coordinate] = structure.start[limit.coordinate]
            for _ in range(20 * (limit.kind == "edge")):
                if self.top - self.integral.values(self.anchor[None]).sum() < 0.5 * len(freed):
                    break
                self.anchor += 0.5 * np.maximum(1, np.abs(self.anchor) / 4) * limit.direction

    def interval(self, name: str, position: int, support: Support, z: float) -> np.ndarray:
        """Where twice the fall in the log likelihood is ``z**2``, or else the end of the range."""
        solution, ends = self.solution, np.full(2, np.nan)
        element, estimate = _Element(solution, position, support), solution.verdict.values[position]
        if np.isnan(estimate) or (np.isinf(estimate) and support.is_line):
            return ends
        slope = element.derivatives(solution.theta)[0]
        scale = np.sqrt(slope @ solution.covariance @ slope)
        if np.isnan(solution.se[position]) or not support.is_line:
            scale = scale if 0 < scale < 1 and not np.isnan(solution.se[position]) else 1.0
        for i, (side, end) in enumerate([(-1, support.floor), (1, support.ceiling)]):
            try:
                reached = np.isclose(estimate, end, rtol=1e-9, atol=0)
                ends[i] = end if reached else support.back(self._end(element, side, scale, z))
            except _Lost:
                warnings.warn(
                    f"The profile of {name!r} could not be followed {('down', 'up')[i]}ward, so "
                    "that end is NaN. Use method='bootstrap'.",
                    stacklevel=4,
                )
        return ends

    def _tracer(
        self, element: _Element, scale: float, z: float, points: dict[float, tuple[float, float]]
    ) -> Callable[[float], float]:
        """Gives the root of the deviance at a target, and keeps it in ``points`` with ``h``."""
        is_untransformed, thetas = (
            self.solution.structure.is_untransformed,
            {element(self.anchor): self.anchor},
        )
        slope = element.derivatives(self.anchor)[0]
        path = self.solution.covariance @ slope
        path = (
            path / (slope @ path) if np.array_equal(self.anchor, self.solution.theta) else 0 * path
        )

        def root(target: float) -> float:
            if target not in points:
                nearest = min(thetas, key=lambda known: abs(known - target))
                start = thetas[nearest] + np.clip(target - nearest, -3 * scale, 3 * scale) * path
                # Far out, a transformed coordinate feels no slope and could not come back.
                start = np.where(
                    is_untransformed, start, start.clip(self.anchor - 2, self.anchor + 2)
                )
                pulled: Any = _Pulled(self.integral, element, target, _STIFF / scale**2)
                optimum = search(pulled, np.nan_to_num(start), self.directions, 1e-4)
                fall = self.top - optimum.value - pulled.penalty(optimum.theta)
                # A search that stalls high enough still shows that its point is inside.
                if not (optimum.converged or 2 * fall < z**2) or not fall > -0.05:
                    raise _Lost
                thetas[target] = optimum.theta
                points[target] = element(optimum.theta), np.sqrt(2 * max(fall, 0))
            return points[target][1]

        return root

    def _end(self, element: _Element, side: int, scale: float, z: float) -> float:
        points: dict[float, tuple[float, float]] = {}
        root, centre = self._tracer(element, scale, z, points), element(self.anchor)
        is_line = element.support.is_line

        def miss(distance: float) -> float:
            gap = root(centre + side * distance) - z
            return 0 if abs(gap) < _CLOSE else gap

        inside, distance = 0.0, z * scale * (1 + 1 / _STIFF)
        while miss(distance) < 0:
            here = miss(distance) + z
            # Toward the end of a range the profile levels off, as it does not on the way in.
            is_level = inside >= 3 * scale and abs(miss(distance) - miss(inside)) < min(
                1e-2 * here, 1e-1 * (z - here)
            )
            if is_level or distance > (1e4 * scale if is_line else _REACH):
                return side * np.inf
            straight = 1.1 * distance * min(z / max(here, 1e-9) - 1, 2)
            step = max(straight, 2 * (distance - inside) * bool(inside))
            inside, distance = distance, distance + (step if is_line else min(step, 3))
        if miss(distance):
            if np.array_equal(self.anchor, self.solution.theta):
                points[centre] = centre, 0.0
            while miss(inside) > 0:  # an anchor off the boundary may lie beyond the end
                inside -= scale
                if inside < -_REACH * scale:
                    raise _Lost
            distance = scipy.optimize.brentq(miss, inside, distance, xtol=1e-4 * scale)
        target = centre + side * distance
        h, reached = points[target]
        # The penalty's pull is the profile's slope there.
        slope = _STIFF / scale**2 * abs(target - h) / reached
        return h + side * np.clip((z - reached) / max(slope, 1e-300), -scale / 50, scale / 50)
