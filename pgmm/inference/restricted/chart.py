"""Coordinates in which the coefficients' covariance is nearly linear.

In a balanced linear model it is exactly linear in the variances and covariances of the effects. So
those take the places of each Cholesky factor's entries, and the other parameters stay as they are.
Differences in such coordinates hardly depend on how a slope's covariate was centred.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from pgmm.inference.restricted.stacks import widened
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian
from pgmm.structure.structure import Structure

# A step in a covariance is this share of the variance of one level's own estimates. One in another
# parameter is as many standard errors, and at most half that share of its size.
_STEP, _EXACT_STEP = 0.02, 0.002  # the latter where the information has no error of quadrature
_MOST_COMPLETE = 11  # coordinates, up to which every pair of them is worth a pass

# Which second differences are taken: only those without which a slope means nothing, or more.
type Order = Literal["linear", "diagonal", "complete"]


class Triangle(NamedTuple):
    """A Cholesky factor, or a lone sd: its ``places`` in ``theta``, with -1 above the diagonal."""

    places: np.ndarray
    levels: int

    def read(self, thetas: np.ndarray) -> np.ndarray:
        return np.where(self.places >= 0, thetas[..., self.places], 0)

    def write(self, thetas: np.ndarray, roots: np.ndarray) -> None:
        thetas[..., self.entries] = roots[..., self.places >= 0]

    @property
    def entries(self) -> np.ndarray:
        return self.places[self.places >= 0]


@dataclass(frozen=True)
class Chart:
    """For the coordinates of ``theta`` that are ``others`` than the coefficients."""

    structure: Structure
    others: np.ndarray

    @cached_property
    def triangles(self) -> list[Triangle]:
        found = []
        for number, factor in self.structure.factors.items():
            used, levels = factor >= 0, len(self.structure.blocks[number].effects)
            if np.array_equal(used, np.tri(len(used), dtype=bool)):
                found.append(Triangle(factor, levels))
            else:
                lone = factor[used & (used.sum(axis=0) == 1)]
                found += [Triangle(place, levels) for place in lone.reshape(-1, 1, 1)]
        return [x for x in found if np.isin(x.entries, self.others).all()]

    def position(self, places: np.ndarray) -> np.ndarray:
        """Among the ``others``."""
        return np.searchsorted(self.others, places)

    @cached_property
    def _products(self) -> np.ndarray:
        """Rows ``a``, ``i``, ``j``: coordinate ``a`` is a sum of ``theta[i] * theta[j]``."""
        triples = [
            (places[row, column], places[row, k], places[column, k])
            for places, _ in self.triangles
            for row, column in zip(*np.nonzero(places >= 0), strict=True)
            for k in range(column + 1)
        ]
        return self.position(np.reshape(triples, (-1, 3)).T)

    @cached_property
    def is_own(self) -> np.ndarray:
        """Which coordinates are those of ``theta`` itself."""
        return ~np.isin(np.arange(len(self.others)), self._products[0])

    @cached_property
    def is_correlated(self) -> np.ndarray:
        """Which coordinates belong to a covariance of several effects."""
        entries = [j for x in self.triangles if len(x.places) > 1 for j in x.entries]
        return np.isin(self.others, entries)

    def at(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates (member, coordinate), and their Jacobian in the ``others``."""
        own, (a, i, j) = thetas[:, self.others], self._products
        jacobian = np.tile(np.diag(1.0 * self.is_own), (len(own), 1, 1))
        jacobian[:, a, i] += own[:, j]
        jacobian[:, a, j] += own[:, i]
        return np.matvec(jacobian, own) / np.where(self.is_own, 1, 2), jacobian

    def curvature(self, gradients: np.ndarray) -> np.ndarray:
        """What a function's gradient in these coordinates adds to its Hessian in the ``others``."""
        (a, i, j), half = self._products, np.zeros((*gradients.shape, gradients.shape[1]))
        half[:, i, j] = gradients[:, a]
        return half + half.mT

    def pairs(self, order: Order) -> np.ndarray:
        """The two coordinates of each second difference: (2, pair)."""
        every = np.arange(len(self.others))
        if order == "complete":
            # A dispersion all but adds its part to the covariances'. Only REML needs the rest.
            kind = self.structure.is_covariance[self.others] | self.is_linear
            return np.array(np.nonzero(np.triu(kind[:, None] == kind)))
        is_bent = self.is_own & self.structure.is_covariance[self.others]
        return np.tile(every if order == "diagonal" else every[is_bent], (2, 1))

    @property
    def is_linear(self) -> bool:
        return self.structure.derived(is_linear_gaussian)

    @property
    def share(self) -> float:
        return _EXACT_STEP if self.is_linear else _STEP

    @property
    def best_order(self) -> Order:
        return "complete" if len(self.others) <= _MOST_COMPLETE else "diagonal"

    def noise(self, curvatures: np.ndarray, triangle: Triangle) -> np.ndarray:
        """About the sampling variance of one level's effects, from the Hessians' diagonals."""
        is_in_unit = self.structure.is_coefficient | self.structure.is_factor
        return triangle.levels / curvatures[:, is_in_unit].max(axis=1).clip(1e-300)

    def points(self, thetas: np.ndarray, curvatures: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The ``thetas`` after ``counts`` (point, coordinate) steps: (member, point, parameter).

        A covariance only takes steps that widen it, which it can even where it is singular.
        """
        points, own = thetas[:, None].repeat(len(counts), axis=1), self.others[self.is_own]
        se, size = (curvatures[:, own] + 1e-300) ** -0.5, np.abs(thetas[:, own]).clip(1)
        points[..., own] += self.share * np.minimum(se, size / 2)[:, None] * counts[:, self.is_own]
        # On the scale of a link, the information bends within a unit, however rare the events are.
        is_discrete = any(rv.dtype.startswith("int") for rv in self.structure.roles.likelihood)
        for triangle in self.triangles:
            roots, unit = triangle.read(points), np.eye(len(triangle.places))
            noise = self.noise(curvatures, triangle).clip(max=1 if is_discrete else np.inf)
            total = roots[:, 0] @ roots[:, 0].mT + noise[:, None, None] * unit
            scale = np.linalg.cholesky(np.where(np.isfinite(total), total, unit))
            for i, j in zip(*np.nonzero(triangle.places >= 0), strict=True):
                direction = (unit[i] + unit[j]) / np.linalg.norm(unit[i] + unit[j])
                lengths = np.sqrt(self.share * counts[:, self.position(triangle.places[i, j])])
                roots = widened(roots, lengths[:, None] * (scale @ direction)[:, None])
            triangle.write(points, roots)
        return points
