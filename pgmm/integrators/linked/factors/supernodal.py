"""The curvature of very many outer effects that a precision joins, as a supernodal factor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.integrators.linked.factors.sparse import Squares, curvature_places
from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected
from pgmm.precision import cholesky
from pgmm.precision.base import Symmetric


class Supernodal:
    """Factors the curvatures of a ``pattern``. Its draws have no derivative."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.squares = pattern, pattern.derived(Squares)
        whole = Symmetric(*curvature_places(pattern), pattern.size)
        self.entries, self.cells = np.split(whole.places, [len(pattern.row)])
        self.analysis = cholesky.analyse(whole.rows, whole.columns, pattern.size)

    def __call__(self, curvature: Curvature) -> SupernodalFactor:
        cells = np.zeros(len(self.cells))
        self.pattern.links.subtract_gram(curvature.links, cells, *self.squares.links)
        matrix = np.bincount(self.cells, cells, len(self.analysis.rows)).astype(float)
        matrix[self.entries] += curvature.entries
        return SupernodalFactor(self, self.analysis.factor(matrix))


@dataclass(frozen=True, eq=False)
class SupernodalFactor:
    layout: Supernodal
    factor: cholesky.Factor
    mcse = 0.0

    @property
    def log_pivots(self) -> np.ndarray:
        return self.factor.log_pivots

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.factor.solve(right)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self.factor.correlate(noise)

    def inverse(self, links: np.ndarray) -> Selected:
        own, inverse = self.layout, self.factor.selected
        if len(own.cells):
            links = own.pattern.links.times_matrix(links, inverse[own.cells], *own.squares.links)
        return Selected(inverse[own.entries], links)
