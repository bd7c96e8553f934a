"""A covariance factor whose entries are coordinates of a search."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.structure.terms.blocks import Block

MANY_SDS = 8  # from which a search takes single sds together, where it would take each in turn


@dataclass(frozen=True, eq=False)
class FreeFactor:
    """A block's covariance factor, whose entries are the search's ``coordinates`` (k, d).

    Points are (..., coordinate) and factors are (..., k, d), for one fit or for many.

    Attributes
    ----------
    coordinates
        -1 where the factor is zero.
    pivots : (d,)
        The row of the entry that gives each column its sign: in a Cholesky factor, the diagonal.
    signs : (d,)
        The sign that the model gives that entry, or 0 if it may have either.
    """

    block: Block
    coordinates: np.ndarray
    pivots: np.ndarray
    signs: np.ndarray

    @cached_property
    def used(self) -> np.ndarray:
        return self.coordinates >= 0

    @cached_property
    def places(self) -> np.ndarray:
        """The coordinates of all its entries."""
        return self.coordinates[self.used]

    @cached_property
    def pivot_places(self) -> np.ndarray:
        return self.coordinates[self.pivots, np.arange(len(self.pivots))]

    @cached_property
    def unit(self) -> np.ndarray:
        """The factor of uncorrelated effects of equal size."""
        rows, columns = self.used.shape
        return np.eye(rows) * self.used if rows == columns else self.used / np.sqrt(rows)

    def read(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.used, points[..., self.coordinates], 0)

    def write(self, points: np.ndarray, factors: np.ndarray) -> None:
        points[..., self.places] = factors[..., self.used]

    def replaced(self, points: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """A copy of the points, with these factors."""
        self.write(points := points.copy(), factors)
        return points

    def covariance(self, points: np.ndarray) -> np.ndarray:
        return (factors := self.read(points)) @ factors.mT

    def size(self, points: np.ndarray) -> np.ndarray:
        """The sd that it gives a typical row."""
        entries = points[..., self.places]
        return np.sqrt(np.vecdot(entries, entries))

    def straightened(self, factors: np.ndarray, size: float | np.ndarray) -> np.ndarray:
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
