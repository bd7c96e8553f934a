"""Find where a likelihood has no ordinary maximum, and name the cause.

A flat Hessian only raises a suspicion. Each one is settled by walking along the likelihood.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

import numpy as np

from pgmm.inference.maximum.newton import Optimum, spectrum
from pgmm.inference.maximum.runaway import runaway
from pgmm.inference.maximum.search import free_directions, search, with_hessian
from pgmm.integrators.base import Integral

_VAGUE = 8.0  # the standard error of a transformed coordinate, such as a log sd
_WIDE = 0.4  # such a standard error that leaves room for a second maximum
_FEW = 200  # clusters that do, beside a maximum on the boundary
_FLAT = 1e-4  # the information on a unit change in the predictor
_SINGULAR = 1e-6  # an eigenvalue of the information, scaled to a unit diagonal
_LEVEL = 2e-5  # a fall in the log likelihood that does not count
_RIDGE = 1e-3  # the same, once the other parameters have moved and the rules' errors with them
_FAR = 6  # travel in a transformed coordinate after which rounding error may lead the search
_FOLLOWED = 12  # unit steps along a profile


@dataclass(frozen=True)
class Limit:
    """A direction in ``theta`` along which the likelihood does not fall.

    - ``aliased``: a column that is a combination of earlier ones;
    - ``separated``: coefficients that grow without end, within the subspace ``null_space``;
    - ``edge``: a transformed coordinate whose best value is at the end of its range, alone or
      in a fixed ratio to others (``null_space``), as in a row of a singular correlation factor;
    - ``runaway``: the same, with the coefficients in ``null_space`` growing along with it;
    - ``ridge``: other parameters make up for this one, along ``null_space``;
    - ``idle``: it has no influence where the others stand.
    """

    kind: Literal["aliased", "separated", "edge", "runaway", "ridge", "idle"]
    direction: np.ndarray
    null_space: np.ndarray = field(
        default_factory=lambda: np.zeros((0, 0))
    )  # (direction, coordinate)
    supremum: tuple[float, float] | None = None  # with its error, where no rule can follow
    retreat: np.ndarray | None = None  # where to hold it, if the search has gone too far

    @property
    def held(self) -> list[np.ndarray]:
        return list(self.null_space) if self.kind == "separated" else [self.direction]

    @property
    def coordinate(self) -> int:
        return int(np.abs(self.direction).argmax())


def find_maximum(
    integral: Integral, start: np.ndarray | None = None
) -> tuple[Optimum, list[Limit]]:
    """The highest point, along the directions that its limits leave free."""
    structure = integral.structure
    theta, unit = (structure.start if start is None else start).copy(), np.eye(len(structure.start))
    theta[list(structure.aliased)] = 0
    aliased = [Limit("aliased", unit[j]) for j in structure.aliased]
    limits, restarts = list(aliased), 3

    def climb(theta: np.ndarray, limits: list[Limit]) -> Optimum:
        held = [row for limit in limits for row in limit.held]
        span = free_directions(len(unit), held)
        if coarse := integral.coarse():
            integral.refine(theta := search(coarse, theta, span, 1e-4).theta)
        optimum = search(integral, theta, span)
        is_lost = runaway(integral, optimum.theta) is not None
        return optimum if is_lost else with_hessian(integral, optimum)

    optimum = climb(theta, limits)
    while np.isfinite(optimum.value):
        walk = _Walk(integral, optimum, limits)
        tests = (
            walk.separation,
            walk.runaway,
            walk.overshoot,
            walk.ray,
            walk.transformed,
            walk.singular,
            walk.rival,
        )
        found = next((result for test in tests if (result := test()) is not None), None)
        if isinstance(found, Limit):
            limits.append(found)
            if found.supremum:  # any further walk would take minutes
                break
            optimum = climb(optimum.theta if found.retreat is None else found.retreat, limits)
            continue
        if found is None or not restarts:
            break
        restarts -= 1
        if (other := climb(found, aliased)).value < optimum.value + 1e-7:
            break
        optimum, limits = other, list(aliased)
    return optimum, limits


class _Walk:
    """Each test returns a limit, a point that is higher than this one, or nothing."""

    def __init__(self, integral: Integral, optimum: Optimum, limits: list[Limit]) -> None:
        self.integral, self.optimum, self.limits = integral, optimum, limits
        self.structure, self.theta = integral.structure, optimum.theta
        self.unit = np.eye(len(self.theta))
        self.held = [row for limit in limits for row in limit.held]
        self.sd = np.sqrt(optimum.covariance().diagonal())
        is_free = ~self.structure.is_untransformed & ((optimum.directions**2).sum(axis=1) > 0.5)
        self.travel = np.where(is_free, self.theta - self.structure.start, 0)

    def fall(self, theta: np.ndarray) -> float:
        return self.optimum.value - self.integral.values(theta[None]).sum()

    def profile(self, j: int, value: float, stretch: np.ndarray | float = 1.0) -> Optimum:
        theta = self.theta * stretch
        theta[j] = value
        directions = free_directions(len(theta), [*self.held, self.unit[j]])
        return search(self.integral, theta, directions, 1e-6)

    def separation(self) -> Limit | None:
        span = free_directions(
            len(self.theta), [*self.held, *self.unit[~self.structure.is_untransformed]]
        )
        inner = self.optimum.directions.T @ span
        values, vectors = np.linalg.eigh(-inner.T @ self.optimum.hessian @ inner)
        # A unit step moves the few rows of a rare level far, so its information is the larger.
        flat = _FLAT * (1 + sum(term.size for term in self.structure.terms) / 10)
        for count in range(np.count_nonzero(values < flat), 0, -1):
            null_space = (span @ vectors[:, :count]).T
            run = null_space.T @ null_space @ (self.theta - self.structure.start)
            if (
                -_RIDGE
                < self.fall(self.theta + run)
                < _LEVEL
                < _RIDGE
                < self.fall(self.theta - run)
            ):
                return Limit("separated", run, null_space)
        return None

    def runaway(self) -> Limit | np.ndarray | None:
        """The profile settles whether it has no end, a maximum far out, or no slope at all."""
        if (way := runaway(self.integral, self.theta)) is None:
            return None
        j = int(np.abs(way).argmax())
        # Further out the limit is nearer and the rules dearer, above all for several effects.
        spread = self.structure.spread(self.theta).max()
        first = np.clip(np.log(80 / spread), 0, 2) if self.structure.width == 1 else -0.5
        profile = [self._scaled_profile(j, way[j] * (first - step / 2)) for step in range(5)]
        best = max(profile, key=lambda point: point.value)
        if np.ptp([point.value for point in profile]) < _RIDGE / 4:
            return Limit("ridge", self.unit[j], (profile[0].theta - profile[-1].theta)[None])
        if best.value > profile[0].value + _RIDGE / 2:
            return best.theta
        # The search stopped early, so none of the other parameters has an estimate either.
        return Limit("runaway", way, self.unit, self._supremum(profile))

    def _scaled_profile(self, j: int, step: float) -> Optimum:
        """From a start whose coefficients have grown with the effects, as a runaway's do."""
        moved = self.theta + step * self.unit[j]
        before, after = self.structure.spread(np.array([self.theta, moved])).max(axis=1)
        return self.profile(
            j, moved[j], np.where(self.structure.is_untransformed, after / before, 1)
        )

    def _supremum(self, profile: list[Optimum]) -> tuple[float, float]:
        """Extrapolate a profile in one over the effects' spread, to zero."""
        x = 1 / self.structure.spread(np.array([point.theta for point in profile])).max(axis=1)
        y = [point.value for point in profile]
        cubic, quartic = (np.vander(x / x.max(), terms) for terms in (4, 5))
        rough, fine = (np.linalg.lstsq(powers, y)[0][-1] for powers in (cubic, quartic))
        return float(max(fine, *y)), float(abs(fine - rough))

    def overshoot(self) -> Limit | None:
        """An edge that the search has followed until rounding error took over.

        A beta or gamma density of a huge shape is a small difference of large terms. It is held at
        the last point to which the likelihood is seen to rise.
        """
        for j in np.flatnonzero(np.abs(self.travel) > _FAR):
            way = np.sign(self.travel[j]) * self.unit[j]
            if 0 < self._rise(self.theta, way)[1] < 1e-11 * (1 + abs(self.optimum.value)):
                continue
            for step in np.arange(_FAR - 2, 5 * _FAR, 0.5):
                theta = np.where(way, self.structure.start + step * way, self.theta)
                rise, noise = self._rise(theta, way)
                if abs(rise) < 10 * noise < 10 * _RIDGE:
                    if rise < 2 * noise:
                        return Limit("edge", way, retreat=theta - way / 2)
                elif not rise > 0:
                    break
        return None

    def _rise(self, theta: np.ndarray, way: np.ndarray) -> tuple[float, float]:
        """The gain in the last half step to ``theta``, and the rounding error in it."""
        steps = np.array([-0.5, *(1e-2 * np.arange(-3, 4))])
        before, *here = self.integral.values(theta + steps[:, None] * way).sum(axis=1)
        with np.errstate(invalid="ignore"):
            return np.mean(here) - before, np.abs(np.diff(here, 4)).max() / 5

    def _along(self, j: int) -> np.ndarray:
        """How all coordinates move with one, on its profile."""
        column = self.optimum.covariance()[j]
        return column[None] / column[j]

    def _suspects(self) -> np.ndarray:
        """The vague transformed coordinates, from the furthest travelled."""
        is_vague = ~self.structure.is_untransformed & (self.sd > _VAGUE)
        for limit in (
            limit for limit in self.limits if limit.kind == "edge" and limit.null_space.size
        ):
            is_vague &= limit.null_space[0] == 0
        suspects = np.flatnonzero(is_vague)
        return suspects[np.argsort(-np.abs(self.theta - self.structure.start)[suspects])]

    def ray(self) -> Limit | None:
        """An edge that several coordinates reach only by growing together."""
        for j in self._suspects():
            together = self.structure.companions(j)
            run = np.where(together, self.theta, 0)
            if together.sum() < 2 or abs(run[j]) < max(np.abs(run).max(), _VAGUE):
                continue
            if abs(self.fall(self.theta + 1e3 * run)) < _RIDGE / 10 < self.fall(self.theta - run):
                return Limit("edge", np.sign(run[j]) * self.unit[j], run[None] / abs(run[j]))
        return None

    def _is_trade(self, other: Optimum) -> bool:
        """Whether the way there only shifts variance among the effects, and adds none."""
        here, there = self.structure.loadings(np.array([self.theta, other.theta]))
        size, change = np.linalg.norm(here), np.linalg.norm(there - here)
        return bool(np.linalg.norm(there) - size < change / 2 > 1e-3 * size)

    def transformed(self) -> Limit | np.ndarray | None:
        idle = None
        for j in self._suspects():
            sides = {sign: self._side(j, sign) for sign in (-1, 1)}
            for side in sides.values():
                if isinstance(side, np.ndarray):
                    return side
            reached = [side for side in sides.values() if isinstance(side, Optimum)]
            if higher := [s.theta for s in reached if s.value > self.optimum.value + _RIDGE]:
                return higher[0]
            open_ = [sign for sign, side in sides.items() if side is not False]
            if reached and (len(open_) == 2 or self._is_trade(reached[0])):
                return Limit("ridge", self.unit[j], (reached[0].theta - self.theta)[None])
            if len(open_) == 2:
                idle = idle or Limit("idle", self.unit[j])
            elif reached:
                return Limit("runaway", open_[0] * self.unit[j], self._along(j))
            elif open_:
                return Limit("edge", open_[0] * self.unit[j])
        return idle

    def _side(self, j: int, sign: int) -> Optimum | np.ndarray | bool:
        """Walk one coordinate one way: True if nothing falls, and False if the profile does.

        Otherwise, the profile's summit, where the other parameters have made up for the step; or
        a point that is higher than the present one.
        """
        theta, worst = self.theta.copy(), 0.0
        place = np.arcsinh(theta[j])  # steps grow with the distance from zero
        outward = sign * (theta[j] - self.structure.start[j]) > 4
        for _ in range(1 if outward else int(4 * max(1, 4 - sign * place))):
            place += sign / 4
            theta[j] = np.sinh(place)
            fall = self.fall(theta)
            if fall < -_LEVEL and not outward:
                return theta
            if fall > 0.5:
                reached = self.profile(j, theta[j])
                if reached.value > self.optimum.value - _RIDGE:
                    return self._valley(j, reached)
                return False
            worst = max(worst, fall)
        return bool(worst < _LEVEL)

    def _valley(self, j: int, reached: Optimum) -> Optimum | np.ndarray | bool:
        """Follow a level profile further, if it has only led out of a covariance of zero.

        With a slope's covariate far from zero, as a calendar year is, small intercepts and slopes
        cancel. Their profile then looks like a ridge until they are large enough to matter.
        """
        roots = self.structure.loadings(np.array([self.theta, reached.theta]))
        before, after = np.linalg.norm(roots, axis=2)
        if self.theta[j] > self.structure.start[j] - 3 or len(after) < 2:
            return reached
        if reached.value > self.optimum.value + _RIDGE or (after > 3 * before).sum() < 2:
            return reached
        span, last = free_directions(len(self.theta), [self.unit[j]]), reached
        for _ in range(_FOLLOWED):
            last = search(self.integral, last.theta + self.unit[j], span, 1e-8)
            if last.value > self.optimum.value + _RIDGE:
                return last.theta
            if last.value < self.optimum.value - _RIDGE:
                return False
        return reached

    def singular(self) -> Limit | None:
        values, vectors = spectrum(-self.optimum.hessian)
        diagonal = np.abs(self.optimum.hessian.diagonal())
        for vector in vectors[:, np.abs(values) < _SINGULAR].T:
            loading = np.abs(self.optimum.directions @ (vector * np.sqrt(diagonal + 1e-150)))
            j = int(np.flatnonzero(loading > loading.max() / 2)[-1])
            step = max(1, abs(self.theta[j]) / 2)
            reached = self.profile(j, self.theta[j] + step) if self.sd[j] > 30 * step else None
            if reached and reached.value > self.optimum.value - _LEVEL:
                if self.fall(self.theta + step * self.unit[j]) < _LEVEL:
                    return Limit("idle", self.unit[j])
                return Limit("ridge", self.unit[j], (reached.theta - self.theta)[None])
        return None

    def rival(self) -> np.ndarray | None:
        """A higher maximum elsewhere, as a small data set can have."""
        aliased = [limit.direction for limit in self.limits if limit.kind == "aliased"]
        span = free_directions(len(self.theta), aliased)
        for start in self._starts():
            own = copy(self.integral)
            theta = search(self.integral.coarse() or own, start, span, 1e-4).theta
            own.refine(theta)
            if own.values(theta[None]).sum() > self.optimum.value + _RIDGE / 4:
                return theta
        return None

    def _starts(self) -> Iterator[np.ndarray]:
        structure, kinds = self.structure, {limit.kind for limit in self.limits}
        if kinds - {"aliased", "edge", "idle"}:
            return
        edges = [limit.coordinate for limit in self.limits if limit.kind == "edge"]
        if edges and (structure.clusters.dimension > 1 or structure.clusters.count < _FEW):
            # An sd of zero may have left a correlation idle, with either sign.
            theta = self.theta.copy()
            theta[edges] = structure.start[edges] + 0.5
            for j in (limit.coordinate for limit in self.limits if limit.kind == "idle"):
                theta[j] = -np.sign(theta[j])
            yield theta
        # Two vague spreads can trade against each other, with a maximum at each end of the trade.
        vague = np.flatnonzero(~structure.is_untransformed & (self.sd > _WIDE)).tolist()
        covariance = self.optimum.covariance()
        for j, sign in product(vague if len(vague) > 1 else (), (-1, 1)):
            theta = self.theta + sign * covariance[j] / self.sd[j] ** 2 * min(2 * self.sd[j], 2)
            if self.sd[j] > 1 or self.fall(theta) < 1.5:
                yield theta
