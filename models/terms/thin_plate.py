"""Thin plate regression splines (Wood, JRSS B 2003).

A thin plate spline has a radial function at every distinct point. The leading eigenvectors of the
matrix of those functions give the best approximation to it of a given size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh
from scipy.spatial.distance import cdist
from scipy.special import comb, xlogy

from .splines import Basis

MOST_KNOTS = 2000
_CELLS_AT_ONCE = 2**20  # of the distances from rows to knots


def monomials(variables: int, order: int) -> list[tuple[int, ...]]:
    """Those of a degree below ``order``, each as the positions of the variables it multiplies."""
    positions = range(variables)
    return [x for degree in range(order) for x in combinations_with_replacement(positions, degree)]


def polynomial(points: np.ndarray, terms: list[tuple[int, ...]]) -> np.ndarray:
    """(row, monomial)."""
    columns = [points[:, list(term)].prod(axis=1) for term in terms]
    return np.reshape(columns, (len(terms), len(points))).T


def thin_plate(distinct: np.ndarray, size: int, order: int) -> Basis:
    """``size`` functions of the sorted ``distinct`` points, which are (point, variable).

    The penalty is the integral of the squares of the derivatives of this ``order``.
    """
    centre = (distinct.min(axis=0) + distinct.max(axis=0)) / 2
    knots, terms = _thinned(distinct) - centre, monomials(distinct.shape[1], order)
    radial = _Radial(knots, 2 * order - knots.shape[1])
    values, vectors = radial.leading(size)
    # The radial functions' weights must be orthogonal to the polynomials.
    spread = np.abs(knots).max(axis=0).clip(1e-300)
    overlap = vectors.T @ polynomial(knots / spread, terms)
    allowed = np.linalg.qr(overlap, mode="complete")[0][:, len(terms) :]
    penalty, rotation = np.linalg.eigh(allowed.T * values @ allowed)
    # Its sign depends on the order and the number of variables.
    penalty = np.abs(penalty).clip(np.finfo(float).eps * np.abs(penalty).max())
    weights = vectors @ allowed @ rotation / np.abs(values).max()
    root = np.eye(len(penalty), size) * np.sqrt(penalty / penalty.max())[:, None]
    return Basis(partial(_values, radial.times(weights), centre, spread, terms), root, order)


def _thinned(distinct: np.ndarray) -> np.ndarray:
    """At most `MOST_KNOTS` of the points: evenly through a line, or else a fixed sample."""
    if len(distinct) <= MOST_KNOTS:
        return distinct
    if distinct.shape[1] == 1:
        return distinct[np.linspace(0, len(distinct) - 1, MOST_KNOTS).round().astype(int)]
    return distinct[np.random.default_rng(0).choice(len(distinct), MOST_KNOTS, replace=False)]


@dataclass(frozen=True)
class _Radial:
    """The function r^power of the distance r from each knot, times log r if the power is even."""

    knots: np.ndarray
    power: int

    def matrix(self, points: np.ndarray) -> np.ndarray:
        distances = cdist(points, self.knots)
        powers = distances**self.power
        return powers if self.power % 2 else xlogy(powers, distances)

    def times(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The function ``matrix(points) @ weights``, which never holds all that matrix."""
        if self.knots.shape[1] > 1:
            return partial(self._in_parts, weights)
        # On a line, |x - knot|^power is a polynomial on each side of a knot. Running sums of its
        # binomial expansion give the coefficients between each two knots.
        factors = np.vander(-self.knots[:, 0], self.power + 1, increasing=True).T
        factors = factors * comb(self.power, np.arange(self.power + 1))[:, None]
        running = np.zeros((self.power + 1, len(self.knots) + 1, weights.shape[1]))
        np.cumsum(factors[:, :, None] * weights, axis=1, out=running[:, 1:])
        return partial(_piecewise, self.knots[:, 0], 2 * running - running[:, -1:])

    def _in_parts(self, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
        parts = np.array_split(points, 1 + len(points) * len(self.knots) // _CELLS_AT_ONCE)
        return np.concatenate([self.matrix(part) @ weights for part in parts])

    def leading(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The largest eigenvalues of the knots' own matrix, whatever their sign, and vectors."""
        knots, size = self.knots, len(self.knots)
        if size < 10 * count:
            values, vectors = np.linalg.eigh(self.matrix(knots))
            largest = np.argsort(-np.abs(values))[:count]
            return values[largest], vectors[:, largest]
        if knots.shape[1] == 1:
            matrix = LinearOperator(
                (size, size), lambda v: self.times(v[:, None])(knots), dtype=float
            )
        else:
            matrix = self.matrix(knots)
        return eigsh(matrix, count, v0=np.random.default_rng(0).normal(size=size))


def _piecewise(knots: np.ndarray, coefficients: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Horner's rule, for ``coefficients`` (falling power, piece, function)."""
    piece = np.searchsorted(knots, points[:, 0])
    total = coefficients[0].take(piece, axis=0)
    for each in coefficients[1:]:
        total *= points
        total += each.take(piece, axis=0)
    return total


def _values(
    radial: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    spread: np.ndarray,
    terms: list[tuple[int, ...]],
    points: np.ndarray,
) -> np.ndarray:
    points = points - centre
    return np.hstack([radial(points), polynomial(points / spread, terms)])
