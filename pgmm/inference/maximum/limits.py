"""Find where a likelihood has no ordinary maximum.

A flat Hessian only raises a suspicion. Each one is settled by walking along the likelihood.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from pgmm.inference.maximum.peaks import FAR_TRAVEL, SINGULAR, flat_information
from pgmm.inference.maximum.records import CLEAR_DROP, NEGLIGIBLE_DROP, Limit, Maximum, Supremum
from pgmm.inference.maximum.search import free_directions, search
from pgmm.inference.maximum.singular import lower_rank
from pgmm.inference.maximum.step import spectrum
from pgmm.inference.maximum.unbounded import exact_fit, magnified, outer_runaway, runaway
from pgmm.structure.factors import FreeFactor
from pgmm.structure.redundancy import redundant_directions
from pgmm.structure.terms.dense_products import chain, exceeds

_CLEARLY_REGULAR = 1e-2  # an eigenvalue of the scaled information that is no rounding error
_FAR_SD = 80.0  # on a link's scale, up to which a runaway sd is followed
_FAR_OUT = 4.0  # the travel of a log, past which one more step shows whether it is level
_ONE_SE = 0.5  # the fall in the log likelihood over one standard error
_HOPELESS = 0.05  # the share of a fall that a Newton step must promise back, to be worth a profile

_MOVED = 1e-3  # the share of a direction from which it moves a coefficient


@dataclass(frozen=True)
class Finding:
    """New ``limits`` to hold from now on, a ``start`` to search from, or both.

    A start alone is a point that is higher than the present one.
    """

    limits: tuple[Limit, ...] = ()
    start: np.ndarray | None = None

    @classmethod
    def of(cls, limit: Limit, start: np.ndarray | None = None) -> Finding:
        return cls((limit,), start)


@dataclass(frozen=True)
class _Side:
    """What lies to one side of a coordinate.

    It ``is_open`` if the likelihood does not fall there. If that takes a change in the other
    parameters, ``compensated`` is where they end.
    """

    is_open: bool
    compensated: np.ndarray | None = None
    higher: np.ndarray | None = None


def diagnose(found: Maximum) -> Finding | None:
    """The first thing that is wrong with a maximum, among the directions that are still free."""
    examine = _Examination(found)
    tests = (
        examine.exact_fit,
        examine.separation,
        examine.outer_runaway,
        examine.runaway,
        examine.redundant_variance,
        examine.overshoot,
        examine.vague_factor,
        examine.singular_factor,
        examine.vague_transformed,
        examine.singular_information,
    )
    findings = (test() for test in tests)
    return next((x for x in findings if x is not None and not _is_held(x, found)), None)


def _is_held(finding: Finding, found: Maximum) -> bool:
    """Whether its limit is known already, so that holding it again would change nothing."""
    return any(
        other.kind == limit.kind and np.array_equal(other.held, limit.held)
        for other in found.limits
        for limit in finding.limits
    )


def with_supremum(found: Maximum, limit: Limit) -> Limit:
    """An edge that was left early, with the limit of the likelihood by Aitken's extrapolation."""
    path = found.theta - np.arange(7.0)[::-1, None] * limit.direction
    values = np.array([found.integral.refined(x).values(x[None]).sum() for x in path])
    gains = np.diff(values)
    with np.errstate(all="ignore"):
        estimates = values[2:] - gains[1:] ** 2 / np.diff(gains)
        changes = np.nan_to_num(np.abs(np.diff(estimates)), nan=np.inf)
    if not np.isfinite(changes.min()):
        return replace(limit, supremum=Supremum(found.value, float(np.ptp(values[-2:]))))
    return replace(
        limit, supremum=Supremum(float(estimates[1 + changes.argmin()]), float(changes.min()))
    )


class _Examination:
    """The tests of one maximum. Each gives a `Finding`, or ``None`` if it sees nothing wrong."""

    def __init__(self, found: Maximum) -> None:
        self.found, self.integral, self.theta = found, found.integral, found.theta
        self.structure, self.unit = found.integral.structure, np.eye(len(found.theta))
        peak = found.peak
        self.se, self.travel, self.is_free = peak.se[0], peak.travel[0], ~peak.is_held[0]

    def drop(self, theta: np.ndarray) -> float:
        return self.found.value - self.integral.values(theta[None]).sum()

    def profile(self, j: int, start: np.ndarray) -> Maximum:
        """The maximum with one more coordinate held, where ``start`` has it."""
        directions = free_directions(len(start), [*self.found.held, self.unit[j]])
        return search(self.integral, start, directions, 1e-6)

    def _side_at(self, j: int, start: np.ndarray) -> _Side:
        reached = self.profile(j, start)
        if reached.value > self.found.value + CLEAR_DROP:
            return _Side(True, higher=reached.theta)
        is_level = reached.value > self.found.value - CLEAR_DROP
        return _Side(is_level, reached.theta if is_level else None)

    def _ridge(self, j: int, other: np.ndarray) -> Finding:
        return Finding.of(Limit("ridge", self.unit[j], (other - self.theta)[None]))

    def exact_fit(self) -> Finding | None:
        is_known = any(limit.kind == "exact" for limit in self.found.limits)
        if is_known or (exact := exact_fit(self.integral, self.theta)) is None:
            return None
        return Finding.of(
            Limit("exact", exact.direction, supremum=Supremum(np.inf, 0.0)), exact.theta
        )

    def separation(self) -> Finding | None:
        others = self.unit[~self.structure.is_coefficient]
        span = free_directions(len(self.theta), [*self.found.held, *others])
        inner = chain(self.found.optimum.directions.T, span)
        information = -chain(inner.T, self.found.optimum.hessian, inner)
        flat = flat_information(self.structure)
        if exceeds(information, flat):
            return None
        values, vectors = np.linalg.eigh(information)
        for count in range(np.count_nonzero(values < flat), 0, -1):
            null_space = (span @ vectors[:, :count]).T
            run = null_space.T @ (null_space @ (self.theta - self.structure.start))
            is_level_outwards = -CLEAR_DROP < self.drop(self.theta + run) < NEGLIGIBLE_DROP
            if is_level_outwards and self.drop(self.theta - run) > CLEAR_DROP:
                return Finding.of(Limit("separated", self._needed(run, null_space), null_space))
        return None

    def _needed(self, run: np.ndarray, null_space: np.ndarray) -> np.ndarray:
        """The ``run`` without the coefficients that could as well stay finite, and have no sign.

        The interaction of an arm that has only zeros is one.
        """
        origin, span = self.theta - run, null_space
        for row in self.structure.inputs.basis[::-1] if len(null_space) > 1 else ():
            if np.linalg.norm(way := span @ row) > _MOVED * np.linalg.norm(row):
                rest = free_directions(len(span), [way]).T @ span
                trial = rest.T @ (rest @ run)
                if self.drop(origin + 2 * trial) < NEGLIGIBLE_DROP:
                    run, span = trial, rest
        return run

    def outer_runaway(self) -> Finding | None:
        """How far the likelihood would rise is not known."""
        if (way := outer_runaway(self.integral, self.theta)) is None:
            return None
        return Finding.of(Limit("runaway", way, self.unit, Supremum(self.found.value, np.nan)))

    def runaway(self) -> Finding | None:
        """The profile settles whether it has no end, a maximum far out, or no slope at all."""
        if (way := runaway(self.integral, self.theta)) is None:
            return None
        structure, j = self.structure, int(np.abs(way).argmax())
        # Further out the limit is nearer, but the rules need more nodes than several effects allow.
        first = -0.5
        if structure.width == 1:
            first = np.clip(np.log(_FAR_SD / structure.spread(self.theta).max()), 0, 2)
        profile = [
            self.profile(j, magnified(structure, self.theta, first - k / 2)) for k in range(5)
        ]
        best = max(profile, key=lambda point: point.value)
        if np.ptp([point.value for point in profile]) < CLEAR_DROP / 4:
            return Finding.of(
                Limit("ridge", self.unit[j], (profile[0].theta - profile[-1].theta)[None])
            )
        if best.value > profile[0].value + CLEAR_DROP / 2:
            return Finding(start=best.theta)
        # The search stopped early, so none of the other parameters has an estimate either.
        return Finding.of(Limit("runaway", way, self.unit, self._extrapolate(profile)))

    def _extrapolate(self, profile: list[Maximum]) -> Supremum:
        """A profile in one over the effects' spread, continued to zero."""
        x = 1 / self.structure.spread(np.array([point.theta for point in profile])).max(axis=1)
        y = [point.value for point in profile]
        cubic, quartic = (np.vander(x / x.max(), terms) for terms in (4, 5))
        rough, fine = (np.linalg.lstsq(powers, y)[0][-1] for powers in (cubic, quartic))
        return Supremum(float(max(fine, *y)), float(abs(fine - rough)))

    def redundant_variance(self) -> Finding | None:
        """A variance parameter for which others can stand in, by the rank of the covariances.

        The ridge may have ends, so the coordinate is held at a second point that is on it.
        """
        structure, theta = self.structure, self.theta
        if self._has_clear_variances() or not len(ways := structure.derived(redundant_directions)):
            return None
        held = [limit.direction for limit in self.found.limits if limit.kind == "ridge"]
        if held:
            ways = linalg.null_space(np.array(held) @ ways.T, 1e-6).T @ ways
        (involved,) = np.nonzero(self.is_free & (np.linalg.norm(ways, axis=0) > 1e-4))
        if not len(involved):
            return None
        # A residual sd can always give way, and so can the sd that contributes most.
        weights = self.found.optimum.curvatures() * np.where(structure.is_factor, theta**2, 1)
        j = max(involved, key=lambda j: (not structure.is_covariance[j], weights[j]))
        steps = [-0.3 * theta[j], -0.05 * theta[j], 0.05 * theta[j]]
        for step in steps if structure.is_factor[j] else [-0.5, 0.5]:
            side = self._side_at(j, theta + step * self.unit[j])
            if (there := side.compensated) is not None:
                return Finding.of(Limit("ridge", self.unit[j], (theta - there)[None]), there)
        return None

    def _has_clear_variances(self) -> bool:
        """Whether the information leaves no doubt of the rank, even at the end of a ridge."""
        structure, hessian = self.structure, self.found.optimum.hessian
        sizes = np.where(structure.is_bounded, 1.0, np.inf)
        for factor in structure.free_factors.values():
            sizes[factor.pivot_places] = np.abs(self.theta[factor.pivot_places])
        is_inside = (self.se < sizes)[self.is_free].all()
        return is_inside and exceeds(-hessian, _CLEARLY_REGULAR * np.abs(hessian.diagonal()))

    def overshoot(self) -> Finding | None:
        """An edge that the search has followed until rounding error took over.

        A beta or gamma density of a huge shape is a small difference of large terms. It is held at
        the last point to which the likelihood is seen to rise.
        """
        for j in np.flatnonzero(np.abs(self.travel) > FAR_TRAVEL):
            way = np.sign(self.travel[j]) * self.unit[j]
            noise, theta = self._rise(self.theta, way)[1], self.theta
            has_kept_its_digits = 0 < noise < 1e-11 * (1 + abs(self.found.value))
            if has_kept_its_digits:
                continue
            if not noise < CLEAR_DROP:  # then it has led the other parameters astray too
                theta = self.profile(int(j), self._at_travel(theta, way, FAR_TRAVEL)).theta
            if (end := self._end_of_rise(theta, way)) is not None:
                return Finding.of(Limit("edge", way, supremum=Supremum(np.nan, np.nan)), end)
        return None

    def _at_travel(self, theta: np.ndarray, way: np.ndarray, travel: float) -> np.ndarray:
        return np.where(way, self.structure.start + travel * way, theta)

    def _end_of_rise(self, theta: np.ndarray, way: np.ndarray) -> np.ndarray | None:
        """Where the gains along a coordinate fade into rounding error. At a peak they just stop."""
        last_rise = 0.0
        for travel in np.arange(FAR_TRAVEL - 2, 5 * FAR_TRAVEL, 0.5):
            rise, noise = self._rise(point := self._at_travel(theta, way, travel), way)
            if not rise > max(10 * noise, NEGLIGIBLE_DROP / 2):
                has_faded = rise + 3 * noise >= last_rise / 4
                return point if has_faded and noise < CLEAR_DROP else None
            last_rise = rise
        return None

    def _rise(self, theta: np.ndarray, way: np.ndarray) -> tuple[float, float]:
        """The gain in the last half step to ``theta``, and the rounding error in it."""
        steps = np.array([-0.5, *(1e-2 * np.arange(-3, 4))])
        before, *here = self.integral.values(theta + steps[:, None] * way).sum(axis=1)
        with np.errstate(invalid="ignore"):
            return np.mean(here) - before, np.abs(np.diff(here, 4)).max() / 5

    def vague_factor(self) -> Finding | None:
        """An entry of a covariance factor that other parameters can make up for."""
        peak = self.found.peak
        for factor in self.structure.free_factors.values():
            for j in factor.places[peak.is_vague[0, factor.places]]:
                step = peak.natural_step(factor).item()
                outward = np.copysign(step, self.theta[j]) * self.unit[j]
                starts = [self.theta + outward, self.theta - outward]
                for side in (self._side_at(j, start) for start in starts):
                    if side.higher is not None:
                        return Finding(start=side.higher)
                    # A singular factor can be turned without any change in the covariance.
                    there = side.compensated
                    if there is not None and _moves_covariance(factor, self.theta, there, step):
                        return self._ridge_or_runaway(j, there)
        return None

    def _ridge_or_runaway(self, j: int, there: np.ndarray) -> Finding:
        """A level profile is a runaway if it stays level as the predictor grows, but not back."""
        structure, theta = self.structure, self.theta
        before, after = structure.spread(np.array([theta, there])).max(axis=1, initial=0)

        def is_level(log_factor: float) -> bool:
            return self._side_at(j, magnified(structure, theta, log_factor)).is_open

        if after > 1.3 * before and is_level(1) and not is_level(-1.5):
            way = theta if structure.is_factor[j] else there - theta
            return Finding.of(Limit("runaway", way * self.unit[j], self.unit))
        return self._ridge(j, there)

    def singular_factor(self) -> Finding | None:
        found = lower_rank(self.found)
        return None if found is None else Finding(found.limits, found.theta)

    def vague_transformed(self) -> Finding | None:
        suspects = np.flatnonzero(self.structure.is_bounded & self.found.peak.is_vague[0])
        edges, idle = list[Limit](), None
        for j in suspects[np.argsort(-np.abs(self.travel[suspects]))]:
            sides = {sign: self._walk(j, sign) for sign in (-1, 1)}
            higher = [side.higher for side in sides.values() if side.higher is not None]
            level = [side.compensated for side in sides.values() if side.compensated is not None]
            open_signs = [sign for sign, side in sides.items() if side.is_open]
            if edges and (higher or level):  # which may be due to those edges, until they are held
                break
            if higher:
                return Finding(start=higher[0])
            if level:
                return self._ridge_or_runaway(j, level[0])
            if len(open_signs) == 1:
                edges.append(Limit("edge", open_signs[0] * self.unit[j]))
            elif open_signs:
                idle = idle or Finding.of(Limit("idle", self.unit[j]))
        return Finding(tuple(edges)) if edges else idle

    def _walk(self, j: int, sign: int) -> _Side:
        """Move a transformed coordinate one way, in steps that grow with its distance from zero."""
        theta, worst, place = self.theta.copy(), 0.0, np.arcsinh(self.theta[j])
        is_far_out = sign * self.travel[j] > _FAR_OUT
        # Each step is a quarter on the scale of arcsinh. They end at 4 on it, which is about 27.
        for _ in range(1 if is_far_out else int(4 * max(1, 4 - sign * place))):
            place += sign / 4
            theta[j] = np.sinh(place)
            drop = self.drop(theta)
            if drop < -NEGLIGIBLE_DROP and not is_far_out:
                return _Side(True, higher=theta)
            if drop > _ONE_SE:
                return (
                    self._side_at(j, theta) if self._may_recover(j, theta, drop) else _Side(False)
                )
            worst = max(worst, drop)
        return _Side(bool(worst < NEGLIGIBLE_DROP))

    def _may_recover(self, j: int, theta: np.ndarray, drop: float) -> bool:
        """Whether the other coordinates' slopes promise to win back a fair part of the ``drop``."""
        slope = np.where(self.unit[j], 0, self.integral.expand(theta, False).gradient)
        return not slope @ self.found.optimum.covariance() @ slope / 2 < _HOPELESS * drop < np.inf

    def singular_information(self) -> Finding | None:
        """Any other combination of the parameters that the data do not determine."""
        optimum = self.found.optimum
        if exceeds(-optimum.hessian, SINGULAR * np.abs(optimum.hessian.diagonal())):
            return None
        values, vectors = spectrum(-optimum.hessian)
        lengths = np.sqrt(np.abs(optimum.hessian.diagonal()) + 1e-150)
        for vector in vectors[:, np.abs(values) < SINGULAR].T:
            shares = np.abs(optimum.directions @ (vector * lengths)) * ~self.structure.is_factor
            if shares.max() < 0.1:
                continue
            j = int(np.flatnonzero(shares > shares.max() / 2)[-1])
            step = max(1, abs(self.theta[j]) / 2)
            if self.se[j] < 30 * step:
                continue
            moved = self.theta + step * self.unit[j]
            reached = self.profile(j, moved)
            if reached.value > self.found.value - NEGLIGIBLE_DROP:
                if self.drop(moved) < NEGLIGIBLE_DROP:
                    return Finding.of(Limit("idle", self.unit[j]))
                return self._ridge(j, reached.theta)
        return None


def _moves_covariance(factor: FreeFactor, here: np.ndarray, there: np.ndarray, step: float) -> bool:
    rows, columns = factor.used.shape
    change = np.abs(factor.covariance(here) - factor.covariance(there)).max()
    return rows != columns or change > 0.1 * step**2
