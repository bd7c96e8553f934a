"""Whether one model is a special case of another, and whether it lies on that one's boundary.

It is, if the larger model can reproduce the smaller one's `Signature` at parameters where nothing
vanishes by chance. Least squares looks for such a match, which may be a limit, as at an sd of zero.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pgmm.differences import jacobian
from pgmm.inference.fitted.fit import Fit
from pgmm.inference.hypotheses.signature import Signature, has_signature, is_gaussian
from pgmm.inference.maximum.solution import Solution
from pgmm.structure.factors import FreeFactor
from pgmm.structure.structure import Structure

_MATCHED = 1e-5  # relative; a Student t's density, the worst, reaches its limit to about 1e-6
_VANISHED = 1e-3  # the most that is left of an sd, in a limit that matches so closely
_STEP = 1e-4  # for differences, which must still see a slope that has all but vanished
_LONG_STEP = 0.1  # which outlasts the rounding error of a density near its limit
_REACH = 25  # on a log or logit scale: any limit is reached by then, and nothing overflows
_FREE = 0.99  # the share of a coordinate that lies in the search's directions, unless it was held
_ROWS, _ROWS_PER_PARAMETER = 300, 4  # that the search starts on
_EVALUATIONS = 100  # a limit is approached by a constant factor in each, and takes some 40


@dataclass(frozen=True)
class Nesting:
    """``boundary`` counts the larger model's variances and other parameters that are at an end."""

    is_nested: bool
    boundary: int = 0
    messages: tuple[str, ...] = ()


def judge_nesting(small: Fit, large: Fit) -> Nesting:
    """From the two models, or where that cannot be done, from their numbers of parameters."""
    if not (small.has_model and large.has_model):
        return _by_counts(small, large, "a fit was loaded without its model")
    reason = "their effects are not all normal, with a few in each row"
    return _by_signature(small.solution, large.solution) or _by_counts(small, large, reason)


def _by_counts(small: Fit, large: Fit, reason: str) -> Nesting:
    """Each effect that a row loses is on the boundary, and each parameter that its family loses."""
    more = {key: count - small.facts.extent[key] for key, count in large.facts.extent.items()}
    boundary = more["effects"]
    if small.facts.response["families"] != large.facts.response["families"]:
        boundary += max(more["bounded"], 0)
    message = (
        f"pgmm could not check that one model is a special case of the other, since {reason}. "
        "Make sure of that, and of boundary=."
    )
    return Nesting(more["effects"] >= 0, boundary, (message,))


def _by_signature(small: Solution, large: Solution) -> Nesting | None:
    """``None`` if either model has effects whose covariance does not tell their distribution."""
    structures = small.space.structure, large.space.structure
    if not all(map(has_signature, structures)):
        return None
    both_gaussian = all(map(is_gaussian, structures))
    smaller, larger = (Signature.of(structure, both_gaussian) for structure in structures)
    if len(smaller.probe) != len(larger.probe):
        return None
    rows = len(larger.probe)
    wanted, units = _typical(small, _units(small, rows)), _units(large, rows)
    match = _Match(smaller, wanted, larger, units, large.space.factors)
    typical = _typical(large, units)
    start = _by_name(smaller.structure, wanted, larger.structure, typical)
    if match.errors(start).max() <= _MATCHED:
        return Nesting(True, _lost_variances(larger.structure, start, typical))
    for theta in (start, _typical(large, units, seed=1), larger.structure.generic_theta):
        if found := match.search(theta):
            sample, theta = found
            lost = _lost_variances(larger.structure, theta, typical)
            return Nesting(True, lost + sample.lost_parameters(theta, start))
    return Nesting(False)


@dataclass(frozen=True)
class _Match:
    """How far the ``larger`` signature is from the ``smaller`` one at the parameters ``wanted``.

    ``units`` are, for each parameter, about as much as changes a row's log density by one.
    """

    smaller: Signature
    wanted: np.ndarray
    larger: Signature
    units: np.ndarray
    factors: tuple[FreeFactor, ...]

    @cached_property
    def _target(self) -> tuple[np.ndarray, np.ndarray]:
        """The smaller signature, and the sizes that differences from it are relative to."""
        (target,) = self.smaller(self.wanted[None])
        typical = np.abs(target).mean(axis=1, keepdims=True)
        return target, np.abs(target) + np.where(typical > 0, typical, 1)

    def differences(self, thetas: np.ndarray) -> np.ndarray:
        """(point, kind and row) from (point, parameter)."""
        target, size = self._target
        return ((self.larger(thetas) - target) / size).reshape(len(thetas), -1)

    def errors(self, theta: np.ndarray) -> np.ndarray:
        """The largest difference in each row."""
        differences = self.differences(theta[None]).reshape(-1, len(self.larger.probe))
        return np.nan_to_num(np.abs(differences), nan=np.inf).max(axis=0)

    def slopes(self, theta: np.ndarray, step: float = _STEP) -> np.ndarray:
        """Of the `differences`, for a unit of each parameter."""
        steps = np.diag(step * np.maximum(self.units, 0.1 * np.abs(theta)))
        return (
            np.nan_to_num(jacobian(self.differences, theta, steps), posinf=0, neginf=0) * self.units
        )

    def search(self, start: np.ndarray) -> tuple[Self, np.ndarray] | None:
        """Parameters that match on all rows, with the sample of rows on which they were found.

        A sample may lack what pins a parameter down, so it gains the rows that its match misses.
        """
        count = len(self.larger.probe)
        rows = np.random.default_rng(0).permutation(count)[
            : _ROWS + _ROWS_PER_PARAMETER * len(start)
        ]
        while True:
            rows = np.sort(rows)
            sample = replace(
                self, smaller=self.smaller.select(rows), larger=self.larger.select(rows)
            )
            theta = sample._of_lowest_rank(sample._closest(start))
            if sample.errors(theta).max() > _MATCHED:
                return None
            if (errors := self.errors(theta)).max() <= _MATCHED:
                return sample, theta
            rows = np.union1d(rows, np.argsort(-errors)[: 2 * len(rows)])

    def _of_lowest_rank(self, theta: np.ndarray) -> np.ndarray:
        """Without the columns of factors that a match does not need.

        Least squares nears a singular covariance slowly, so each column is tried at zero.
        """
        for free in self.factors:
            for column in reversed(free.coordinates.T):
                trial = theta.copy()
                trial[column[column >= 0]] = 0
                if self.errors(trial := self._closest(trial)).max() > _MATCHED:
                    break
                theta = trial
        return theta

    def _closest(self, start: np.ndarray) -> np.ndarray:
        from scipy.optimize import least_squares  # which is slow to import

        if not np.isfinite(self.errors(start)).all():
            return start
        structure = self.larger.structure
        reach = np.where(structure.is_untransformed | structure.is_covariance, np.inf, _REACH)
        with np.errstate(all="ignore"):
            found = least_squares(
                lambda x: self.differences((start + self.units * x)[None])[0],
                np.zeros(len(start)),
                lambda x: self.slopes(start + self.units * x),
                bounds=(-reach, reach),
                ftol=1e-5,
                xtol=1e-12,
                gtol=None,
                max_nfev=_EVALUATIONS,
            )
        return start + self.units * found.x

    def lost_parameters(self, theta: np.ndarray, inside: np.ndarray) -> int:
        """How many parameters outside the covariances, which matter ``inside``, no longer do."""
        structure, least = self.larger.structure, 10 * _MATCHED * np.sqrt(len(self.larger.probe))

        def rank(point: np.ndarray) -> int:
            slopes = self.slopes(point, _LONG_STEP)[:, ~structure.is_covariance]
            return int(np.linalg.matrix_rank(slopes, tol=least))

        return max(rank(inside) - rank(theta), 0)


def _lost_variances(structure: Structure, theta: np.ndarray, typical: np.ndarray) -> int:
    """How far the ranks of the effects' covariances fall short of their typical ones."""
    lost, inputs = 0, structure.inputs(np.stack([typical, theta]))
    for block in structure.blocks:
        before, after = np.linalg.svd(block.factor(inputs), compute_uv=False)
        lost += int((after < _VANISHED * before).sum())
    return lost


def _typical(solution: Solution, units: np.ndarray, seed: int = 0) -> np.ndarray:
    """Parameters near the estimates at which nothing vanishes, and no covariance is singular."""
    structure, status = solution.space.structure, solution.verdict.status
    is_held = _variances(solution) == 0
    is_at_end = is_held | (structure.is_covariance & (status != "converged"))
    is_reset = (is_at_end & ~structure.is_factor) | (status == "diverged")
    theta = np.where(is_reset, structure.generic_theta, solution.maximum.theta)
    rng = np.random.default_rng(seed)
    nudges = 0.1 * units * rng.normal(size=len(theta))
    theta += np.where(structure.is_coefficient, nudges / np.sqrt(len(theta)), 0)
    for free in solution.space.factors:
        factor = free.read(theta)
        size = max(np.abs(factor).max(), free.read(units).max())
        factor = 0.3 * size * rng.uniform(-1, 1, factor.shape)
        pivots = free.pivots, np.arange(len(free.pivots))
        factor[pivots] = size * rng.uniform(0.7, 1, len(free.pivots))
        free.write(theta, factor)
    return theta


def _variances(solution: Solution) -> np.ndarray:
    """Of the estimates, or zero for those that the search held at a limit, wholly or in part."""
    optimum = solution.maximum.optimum
    is_free = (optimum.directions * np.linalg.pinv(optimum.directions).T).sum(axis=1) > _FREE
    return np.where(is_free, np.nan_to_num(optimum.covariance().diagonal(), posinf=0).clip(0), 0)


def _units(solution: Solution, rows: int) -> np.ndarray:
    """One, except for coefficients and factors, which may be in the units of the response."""
    structure, sds = solution.space.structure, np.sqrt(rows * _variances(solution))
    is_known = structure.is_coefficient & (sds > 0) & (solution.verdict.status != "diverged")
    usual = np.median(sds[is_known]) if is_known.any() else 1
    # A coefficient on its way to a limit has a vast standard error, which is no unit.
    own = np.where(is_known, np.minimum(sds, usual), usual)
    return np.where(structure.is_coefficient | structure.is_factor, own, 1)


def _by_name(
    small: Structure, wanted: np.ndarray, large: Structure, typical: np.ndarray
) -> np.ndarray:
    """A start: the smaller model's values where the names agree, and no other coefficient."""
    given = dict(zip(_names(small), small.inputs.basis @ wanted, strict=True))
    own = np.where(large.is_coefficient, 0, large.inputs.basis @ typical)
    raw = [given.get(name, value) for name, value in zip(_names(large), own, strict=True)]
    return np.linalg.solve(large.inputs.basis, raw)


def _names(structure: Structure) -> Iterator[tuple[str, int]]:
    """Each coordinate's name, with a count, since those of a correlation matrix share one."""
    seen: Counter[str] = Counter()
    for name in map(structure.coordinate_name, range(structure.parameters.size)):
        seen[name] += 1
        yield name, seen[name]
