"""The coordinates in which a maximum is sought.

A model's own coordinates put a variance of zero, or a correlation of one, infinitely far away.
So wherever its parameters can give a covariance factor any value, the search takes the factor's
entries as coordinates. The likelihood is even in each column, so a boundary is then an ordinary
maximum at a column of zeros. The model's own parameters are solved for afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.sparse.csgraph import connected_components

from pgmm.algebra.expression import symbol
from pgmm.differences import Batched, jacobian
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.inputs import Inputs

# What stands in for a zero on a factor's diagonal, in standard errors. A model's own arithmetic
# loses digits near a singular covariance, as sqrt(1 - rho**2) does, and may need a later size.
ALMOST_ZERO = (1e-3, 1e-2, 1e-1)
ALMOST_ZERO_SD = 1e-6  # a single sd loses none
MATCH = 0.1  # as a share of that size, within which the model's factor must be the search's
STEP = 1e-4  # of a difference, relative to a coordinate: long enough to outlast that loss
_NEWTON_STEPS = 60
_STEP_LENGTHS = np.array([1, 3, 10, 50, 0.5, 0.2, 0.05, 0.01])[:, None]


@dataclass(frozen=True)
class FreeFactor:
    """A block's covariance factor, whose entries are the search's ``coordinates`` (k, d).

    Attributes
    ----------
    number
        The block's, among the structure's.
    coordinates
        -1 where the factor is zero.
    pivots : (d,)
        The row of the entry that gives each column its sign: in a Cholesky factor, the diagonal.
    signs : (d,)
        The sign that the model gives that entry, or 0 if it may have either.
    """

    number: int
    block: Block
    coordinates: np.ndarray
    pivots: np.ndarray
    signs: np.ndarray

    @cached_property
    def used(self) -> np.ndarray:
        return self.coordinates >= 0

    def read(self, point: np.ndarray) -> np.ndarray:
        """(..., k, d) from (..., coordinate)."""
        return np.where(self.used, point[..., self.coordinates], 0)

    def write(self, point: np.ndarray, factor: np.ndarray) -> None:
        point[self.coordinates[self.used]] = factor[self.used]

    def straightened(self, factors: np.ndarray, size: float) -> np.ndarray:
        """The model's own entries (..., entry), on scales on which they are nearly linear.

        That is the log of a signed pivot, and the others as multiples of their row's pivot.
        """
        own = np.linalg.solve(self.block.whitening, factors)
        columns = np.flatnonzero(self.signs)
        pivots = own[..., self.pivots[columns], columns] * self.signs[columns]
        units = np.empty((*own.shape[:-1], 1))
        units[...] = size / self.block.whitening.diagonal()[:, None]
        if self.block.is_triangular:
            units[..., columns, 0] = pivots
        result = np.arcsinh(own / units)
        result[..., self.pivots[columns], columns] = np.log(pivots)
        return result[..., self.used]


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
        factors = _free_factors(own)
        if not factors:
            return cls(own, own)
        expressions, inputs = list(own.inputs.expressions), own.inputs
        for factor in factors:
            for i, j in zip(*np.nonzero(factor.used), strict=True):
                expressions[factor.block.entries[i, j]] = symbol(
                    "theta", factor.coordinates[i, j].item()
                )
        replaced = Inputs(inputs.basis, expressions, inputs.coordinates, inputs.scalars)
        start = _from_own(own, factors, own.start)
        coordinates = {factor.number: factor.coordinates for factor in factors}
        return cls(own, own.in_factors(replaced, coordinates, start), factors)

    @cached_property
    def replaced(self) -> np.ndarray:
        return np.flatnonzero(self.structure.is_factor)

    def from_own(self, theta: np.ndarray) -> np.ndarray:
        """The search's coordinates (..., coordinate) from the model's own."""
        return _from_own(self.own, self.factors, theta)

    def derivative(self, theta: np.ndarray) -> np.ndarray:
        """Of the model's own coordinates in the search's, at the model's ``theta``."""
        back, at, inputs = np.eye(len(theta)), self.replaced, self.own.inputs
        symbols = {
            leaf.index
            for f in self.factors
            for i in f.block.entries[f.used]
            for leaf in inputs.expressions[i].symbols
        }
        moving = inputs.basis[sorted(symbols)].any(axis=0)
        forward = np.zeros((len(at), len(theta)))
        forward[:, moving] = jacobian(self.from_own, theta, _steps(theta)[moving])[at]
        own, forward[:, at] = forward[:, at], -np.eye(len(at))
        units = np.abs(own).max(axis=0, initial=0).clip(1e-300)
        back[at] = -np.linalg.pinv(own / units, 1e-15) / units[:, None] @ forward
        return back

    def signs(self, point: np.ndarray) -> np.ndarray:
        """What to multiply the coordinates by, so that each column has the model's own sign."""
        signs = np.ones(len(point))
        for factor in self.factors:
            pivots = factor.read(point)[factor.pivots, np.arange(len(factor.pivots))]
            is_reversed = pivots * np.where(factor.signs, factor.signs, 1) < 0
            factor.write(signs, np.broadcast_to(np.where(is_reversed, -1, 1), factor.used.shape))
        return signs

    def to_own(
        self, point: np.ndarray, se: float, near: np.ndarray | None = None
    ) -> np.ndarray | None:
        """The model's own coordinates, or ``None`` if its parameters cannot give these factors.

        ``se`` is about the standard error of an entry, and ``near`` is a start for the solution.
        """
        point = point * self.signs(point)
        theta = point.copy()
        theta[self.replaced] = (self.own.start if near is None else near)[self.replaced]
        for almost_zero in ALMOST_ZERO if self.factors else ():
            target = point.copy()
            for factor in self.factors:
                at = factor.coordinates[factor.pivots, np.arange(len(factor.pivots))]
                least = almost_zero if factor.used.size > 1 else ALMOST_ZERO_SD
                size = np.maximum(np.abs(point[at]), least * se)
                target[at] = size * np.where(factor.signs, factor.signs, 1)
            found = theta
            with np.errstate(all="ignore"):
                # The second measure only removes the rounding error that the first may leave.
                for measure in (partial(self._straightened, like=target), self._entries):
                    found = self._solve(measure, target, found)
                    gaps = np.abs(self.from_own(found) - target)[self.replaced]
                    if gaps.max() <= MATCH * almost_zero * se + 1e-9 * np.abs(target).max():
                        return found
        return None if self.factors else theta

    def _entries(self, points: np.ndarray) -> np.ndarray:
        return points[..., self.replaced]

    def _straightened(self, points: np.ndarray, like: np.ndarray) -> np.ndarray:
        parts = [f.straightened(f.read(points), np.abs(f.read(like)).max()) for f in self.factors]
        return np.concatenate(parts, axis=-1)

    def _solve(self, measure: Batched, target: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Newton's method for the parameters whose factors have the ``measure`` of ``target``."""
        wanted, at = measure(target), self.replaced

        def misses(thetas: np.ndarray) -> np.ndarray:
            return measure(self.from_own(thetas)) - wanted

        miss = misses(theta)
        for _ in range(_NEWTON_STEPS):
            if not np.abs(miss).max() > 1e-11 * np.abs(wanted).max():
                break
            units = np.maximum(1, np.abs(theta[at]))
            slopes = np.nan_to_num(jacobian(misses, theta, _steps(theta)[at]), posinf=0, neginf=0)
            trials = np.tile(theta, (len(_STEP_LENGTHS), 1))
            trials[:, at] -= _STEP_LENGTHS * units * np.linalg.lstsq(slopes * units, miss, 1e-9)[0]
            found = misses(trials)
            lengths = np.nan_to_num(np.linalg.norm(found, axis=1), nan=np.inf)
            if not lengths.min() < np.linalg.norm(miss):
                break
            theta, miss = trials[lengths.argmin()], found[lengths.argmin()]
        return theta


def _steps(theta: np.ndarray) -> np.ndarray:
    return np.diag(STEP * np.maximum(1, np.abs(theta)))


def _from_own(own: Structure, factors: tuple[FreeFactor, ...], theta: np.ndarray) -> np.ndarray:
    point, inputs = theta.copy(), own.inputs(theta)
    for factor in factors:
        point[..., factor.coordinates[factor.used]] = inputs[..., factor.block.entries[factor.used]]
    return point


def _free_factors(structure: Structure) -> tuple[FreeFactor, ...]:
    """The blocks whose entries have as many parameters to themselves as there are entries."""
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
    factors = []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        own = np.concatenate([entries[i] for i in members])
        is_private = needs[own].any(axis=0) & ~np.delete(needs, own, axis=0).any(axis=0)
        is_private[[*inputs.coordinates, *structure.aliased]] = False
        if not (is_private.sum() == len(own) == len(set(own)) and needs[own].any(axis=1).all()):
            continue
        coordinate_of = np.full(len(needs) + 1, -1)
        coordinate_of[own] = np.flatnonzero(is_private)
        factors += [
            _free(numbers[i], blocks[i], coordinate_of[blocks[i].entries], inputs) for i in members
        ]
    return tuple(factors)


def _free(number: int, block: Block, coordinates: np.ndarray, inputs: Inputs) -> FreeFactor:
    signs = np.zeros(coordinates.shape)
    for at in zip(*np.nonzero(coordinates >= 0), strict=True):
        entry = inputs.expressions[block.entries[at]]
        signs[at] = (entry.low >= 0) - (entry.high <= 0)
    columns = np.arange(coordinates.shape[1])
    pivots = columns if block.is_triangular else ((coordinates >= 0) + np.abs(signs)).argmax(axis=0)
    return FreeFactor(number, block, coordinates, pivots, signs[pivots, columns])
