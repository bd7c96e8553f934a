"""Thin plate regression splines (Wood, JRSS B 2003).

A thin plate spline has a radial function at every distinct point. The leading eigenvectors of the
matrix of those functions give the best approximation to it of a given size.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh
from scipy.spatial.distance import cdist
from scipy.special import xlogy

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
    return Basis(partial(_values, radial, weights, centre, spread, terms), root, order)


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

    def sums(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """``matrix(points) @ weights``, without that matrix."""
        if self.knots.shape[1] == 1:
            return self._sums_on_line(points[:, 0], weights)
        parts = np.array_split(points, 1 + len(points) * len(self.knots) // _CELLS_AT_ONCE)
        return np.concatenate([self.matrix(part) @ weights for part in parts])

    def _sums_on_line(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """|x - knot|^power is a polynomial on each side of a knot, so running sums serve all x."""
        knots = self.knots[:, 0]
        passed, total = np.searchsorted(knots, x), np.zeros((len(x), weights.shape[1]))
        for q in range(self.power + 1):  # Horner's rule, on the binomial expansion
            running = np.zeros((len(knots) + 1, weights.shape[1]))
            np.cumsum(
                math.comb(self.power, q) * (-knots[:, None]) ** q * weights, 0, out=running[1:]
            )
            total *= x[:, None]
            total += (2 * running - running[-1]).take(passed, axis=0)
        return total

    def leading(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The largest eigenvalues of the knots' own matrix, whatever their sign, and vectors."""
        knots, size = self.knots, len(self.knots)
        if size < 10 * count:
            values, vectors = np.linalg.eigh(self.matrix(knots))
            largest = np.argsort(-np.abs(values))[:count]
            return values[largest], vectors[:, largest]
        if knots.shape[1] == 1:
            matrix = LinearOperator(
                (size, size), lambda v: self.sums(knots, v[:, None]), dtype=float
            )
        else:
            matrix = self.matrix(knots)
        return eigsh(matrix, count, v0=np.random.default_rng(0).normal(size=size))


def _values(
    radial: _Radial,
    weights: np.ndarray,
    centre: np.ndarray,
    spread: np.ndarray,
    terms: list[tuple[int, ...]],
    points: np.ndarray,
) -> np.ndarray:
    points = points - centre
    return np.hstack([radial.sums(points, weights), polynomial(points / spread, terms)])
