"""The coordinates in which a maximum is sought.

A model's own coordinates put a variance of zero, or a correlation of one, infinitely far away.
So wherever its parameters can give a covariance factor any value, the search takes the factor's
entries as coordinates. The likelihood is even in each column, so a boundary is then an ordinary
maximum at a column of zeros. The model's own parameters are solved for afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse.csgraph import connected_components

from pgmm.algebra.expression import scaled, symbol
from pgmm.algebra.functions import exp
from pgmm.differences import jacobians
from pgmm.structure.factors import FreeFactor
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.inputs import Inputs

# What stands in for a zero on a factor's diagonal, in standard errors. A model's own arithmetic
# loses digits near a singular covariance, as sqrt(1 - rho**2) does, and may need a later size.
_ALMOST_ZERO = (1e-3, 1e-2, 1e-1)
_ALMOST_ZERO_SD = 1e-6  # a single sd loses none
_MATCH = 0.1  # as a share of that size, within which the model's factor must be the search's
_STEP = 1e-4  # of a difference, relative to a coordinate: long enough to outlast that loss
_NEWTON_STEPS = 60
_STEP_LENGTHS = np.array([1, 3, 10, 50, 0.5, 0.2, 0.05, 0.01])[:, None, None]

type _Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points, given their targets


@dataclass(frozen=True)
class SearchSpace:
    """A model's ``own`` structure, and the same ``structure`` in the search's coordinates.

    The two differ only in the coordinates that the ``factors`` have taken over.
    """

    own: Structure
    structure: Structure
    factors: tuple[FreeFactor, ...] = ()

    @classmethod
    def of(cls, own: Structure) -> SearchSpace:
        numbered = _free_factors(own)
        if not (factors := tuple(numbered.values())):
            return cls(own, own)
        expressions, inputs = list(own.inputs.expressions), own.inputs
        for factor in factors:
            for entry, j in zip(factor.block.entries[factor.used], factor.places, strict=True):
                expressions[entry] = symbol("theta", int(j))
        replaced = Inputs(inputs.basis, expressions, inputs.coordinates, inputs.scalars)
        start = _from_own(own, factors, own.start)
        return cls(own, own.in_factors(replaced, numbered, start), factors)

    @cached_property
    def replaced(self) -> np.ndarray:
        return np.flatnonzero(self.structure.is_factor)

    def from_own(self, theta: np.ndarray) -> np.ndarray:
        """The search's coordinates (..., coordinate) from the model's own."""
        return _from_own(self.own, self.factors, theta)

    @cached_property
    def _moving(self) -> np.ndarray:
        """Whether each of the model's own coordinates moves some factor."""
        inputs = self.own.inputs
        entries = (inputs.expressions[i] for f in self.factors for i in f.block.entries[f.used])
        return inputs.basis[[leaf.index for x in entries for leaf in x.symbols]].any(axis=0)

    def derivative(self, theta: np.ndarray) -> np.ndarray:
        """Of the model's own coordinates in the search's, at the model's ``theta`` (..., own)."""
        size, at = theta.shape[-1], self.replaced
        thetas = theta.reshape(-1, size)
        back = np.tile(np.eye(size), (len(thetas), 1, 1))
        if self.factors:
            forward = np.zeros((len(thetas), len(at), size))
            forward[..., self._moving] = jacobians(self.from_own, thetas, _STEP, self._moving)[
                :, at
            ]
            own, forward[..., at] = np.nan_to_num(forward[..., at]), -np.eye(len(at))
            units = np.abs(own).max(axis=1, keepdims=True).clip(1e-300)
            back[:, at] = -np.linalg.pinv(own / units, 1e-15) / units.mT @ forward
        return back.reshape(*theta.shape, size)

    def signs(self, points: np.ndarray) -> np.ndarray:
        """What to multiply the coordinates by, so that each column has the model's own sign."""
        signs = np.ones(points.shape)
        for factor in self.factors:
            is_reversed = points[..., factor.pivot_places] * _pivot_signs(factor) < 0
            factor.write(signs, np.where(is_reversed[..., None, :] & factor.used, -1, 1))
        return signs

    def to_own(
        self, point: np.ndarray, se: float, near: np.ndarray | None = None
    ) -> np.ndarray | None:
        """The model's own coordinates, or ``None`` if its parameters cannot give these factors.

        ``se`` is about the standard error of an entry, and ``near`` is a start for the solution.
        """
        (theta,), (is_reached,) = self.each_to_own(point[None], np.array([se]), near)
        return theta if is_reached else None

    @np.errstate(all="ignore")
    def each_to_own(
        self, points: np.ndarray, se: np.ndarray, near: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`to_own` for (point, coordinate), and whether each was reached."""
        points, at = points * self.signs(points), self.replaced
        thetas, is_reached = points.copy(), np.full(len(points), not self.factors)
        for almost_zero in _ALMOST_ZERO:
            targets = self._off_zero(points, almost_zero, se)
            allowed = _MATCH * almost_zero * se + 1e-9 * np.abs(targets).max(axis=1, initial=0)
            thetas[np.ix_(~is_reached, at)] = (self.own.start if near is None else near)[at]
            logs, scales = self._log_sds
            thetas[np.ix_(~is_reached, logs)] = np.log(targets[~is_reached][:, logs] / scales)
            if len(logs) == len(at):
                return thetas, np.isfinite(thetas[:, logs]).all(axis=1)
            # The second measure only removes the rounding error that the first may leave.
            for measure in (self._straightened, self._entries):
                if not len(left := np.flatnonzero(~is_reached)):
                    return thetas, is_reached
                thetas[left] = self._solve(measure, targets[left], thetas[left])
                gaps = np.abs(self.from_own(thetas[left]) - targets[left])[:, at]
                is_reached[left] = gaps.max(axis=1) <= allowed[left]
        return thetas, is_reached

    @cached_property
    def _log_sds(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates whose entry is a number times their own exponential, and the numbers."""
        scales = {}
        for factor in self.factors:
            for entry, j in zip(factor.block.entries[factor.used], factor.places, strict=True):
                number, rest = scaled(self.own.inputs.expressions[entry])
                if rest is exp(symbol("theta", int(j))):
                    scales[j] = number
        return np.array(list(scales), int), np.array(list(scales.values()))

    def _off_zero(self, points: np.ndarray, almost_zero: float, se: np.ndarray) -> np.ndarray:
        """The points, with something in place of each zero on a factor's diagonal."""
        points = points.copy()
        for factor in self.factors:
            least = se[:, None] * (almost_zero if factor.used.size > 1 else _ALMOST_ZERO_SD)
            sizes = np.maximum(np.abs(points[:, factor.pivot_places]), least)
            points[:, factor.pivot_places] = sizes * _pivot_signs(factor)
        return points

    def _entries(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return points[..., self.replaced]

    def _straightened(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        parts = [
            f.straightened(f.read(points), np.abs(targets[:, f.places]).max(axis=1)[:, None, None])
            for f in self.factors
        ]
        return np.concatenate(parts, axis=-1)

    def _solve(self, measure: _Measure, targets: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        """Newton's method for the parameters whose factors have the ``measure`` of ``targets``."""
        wanted, at, active = measure(targets, targets), self.replaced, np.arange(len(thetas))
        close_enough = 1e-11 * np.abs(wanted).max(axis=1)

        def misses(points: np.ndarray) -> np.ndarray:
            return measure(self.from_own(points), targets[active]) - wanted[active]

        miss = misses(thetas)
        for _ in range(_NEWTON_STEPS):
            if not len(active := active[np.abs(miss[active]).max(axis=1) > close_enough[active]]):
                break
            units = np.maximum(1, np.abs(thetas[active][:, at]))
            slopes = jacobians(misses, thetas[active], _STEP, at) * units[:, None]
            inverse = np.linalg.pinv(np.where(np.isfinite(slopes), slopes, 0), 1e-9)
            trials = np.tile(thetas[active], (len(_STEP_LENGTHS), 1, 1))
            trials[..., at] -= _STEP_LENGTHS * units * np.matvec(inverse, miss[active])
            found = misses(trials)
            squares = np.fmin(np.vecdot(found, found), np.inf)
            (better,) = np.nonzero(squares.min(axis=0) < np.vecdot(miss[active], miss[active]))
            best, active = (squares.argmin(axis=0)[better], better), active[better]
            thetas[active], miss[active] = trials[best], found[best]
        return thetas


def _pivot_signs(factor: FreeFactor) -> np.ndarray:
    return np.where(factor.signs, factor.signs, 1)


def _from_own(own: Structure, factors: tuple[FreeFactor, ...], theta: np.ndarray) -> np.ndarray:
    point, inputs = theta.copy(), own.inputs(theta)
    for factor in factors:
        point[..., factor.places] = inputs[..., factor.block.entries[factor.used]]
    return point


def _free_factors(structure: Structure) -> dict[int, FreeFactor]:
    """By number, the blocks with as many parameters to themselves as they have entries."""
    inputs = structure.inputs
    # Two blocks with the same entries, as when two factors share an sd, have one factor.
    numbers = list(
        {block.entries.tobytes(): i for i, block in enumerate(structure.blocks)}.values()
    )
    blocks = [structure.blocks[i] for i in numbers]
    needs = np.zeros((len(inputs.expressions), len(structure.start)), bool)  # (input, parameter)
    for i, x in enumerate(inputs.expressions):
        needs[i, [leaf.index for leaf in x.symbols]] = True
    entries = [block.entries[block.entries >= 0] for block in blocks]
    reach = np.array([needs[each].any(axis=0) for each in entries], ndmin=2)
    labels = np.arange(len(blocks))
    if (reach.sum(axis=0) > 1).any():
        labels = connected_components(reach @ reach.T, directed=False)[1]
    factors = {}
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        own = np.concatenate([entries[i] for i in members])
        is_private = needs[own].any(axis=0) & ~np.delete(needs, own, axis=0).any(axis=0)
        is_private[[*inputs.coordinates, *structure.aliased]] = False
        if not (is_private.sum() == len(own) == len(set(own)) and needs[own].any(axis=1).all()):
            continue
        coordinate_of = np.full(len(needs) + 1, -1)
        coordinate_of[own] = np.flatnonzero(is_private)
        for i in members.tolist():
            factors[numbers[i]] = _free(blocks[i], coordinate_of[blocks[i].entries], inputs)
    return factors


def _free(block: Block, coordinates: np.ndarray, inputs: Inputs) -> FreeFactor:
    signs = np.zeros(coordinates.shape)
    for at in zip(*np.nonzero(coordinates >= 0), strict=True):
        entry = inputs.expressions[block.entries[at]]
        signs[at] = (entry.low >= 0) - (entry.high <= 0)
    columns = np.arange(coordinates.shape[1])
    pivots = columns if block.is_triangular else ((coordinates >= 0) + np.abs(signs)).argmax(axis=0)
    return FreeFactor(block, coordinates, pivots, signs[pivots, columns])
