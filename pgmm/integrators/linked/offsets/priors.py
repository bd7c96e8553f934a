"""A prior with a sparse precision, as rows with offsets like any others.

``z' Q z / 2`` is the sum over ``i`` of ``z[i]`` times the lower half of row ``i`` of ``Q z``. Those
two are offsets, whose loadings are one and the entries of ``Q``. A third holds that effect's share
of the normalising constant. So the mode, the factors and the draws know nothing of priors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.algebra.expression import symbol
from pgmm.integrators.linked.offsets.cut import Cut
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows.offsets import OffsetKernel
from pgmm.structure.structure import Structure
from pgmm.structure.terms.prior import Prior
from pgmm.structure.terms.term import Term

_OWN, _HALF_ROW, _NORMALISER = _OFFSETS = [symbol("offset", k) for k in range(3)]


class PriorCut(Cut):
    """A row for each effect. Its offsets are laid by `PriorLoadings`."""

    def __init__(self, prior: Prior) -> None:
        self.prior, self.density = prior, _NORMALISER - _OWN * _HALF_ROW
        effects = prior.effects.ravel()
        self.term = Term(prior.name, "prior", len(effects), self.density, (effects,))
        self.offsets = {offset: offset for offset in _OFFSETS}


class PriorLoadings:
    """The ones, and then the entries of ``Q`` for each copy, from the loading ``start`` on.

    Attributes
    ----------
    offset, effect : (loading,)
        Where each lies in ``Z``, by the effect's index among all.
    """

    def __init__(self, structure: Structure, prior: Prior, start: int, first: np.ndarray) -> None:
        self.prior, self.pattern = prior, prior.precision.pattern
        self.first = first.reshape(prior.effects.shape)
        self.offset = np.append(self.first, self.first[self.pattern.rows] + LANES)
        self.effect = np.append(prior.effects, prior.links()[1])
        self.ones = slice(start, start + prior.effects.size)
        self.places = slice(self.ones.stop, start + len(self.offset))
        self._cluster = structure.clusters.of[prior.effects]

    def pairs(self, kernel: OffsetKernel) -> Iterator[tuple[np.ndarray, ...]]:
        """The two loadings and the second derivative that make each entry of the curvature."""
        ones = np.arange(self.ones.start, self.ones.stop).reshape(self.first.shape)
        seconds = kernel.second_of(self.first, 1, 0)
        entries = np.arange(self.places.start, self.places.stop)
        yield entries, ones[self.pattern.rows].ravel(), seconds[self.pattern.rows].ravel()

    def fill(self, inputs: np.ndarray, loadings: np.ndarray) -> None:
        loadings[self.ones], own = 1, loadings[self.places].reshape(len(self.pattern), -1)
        try:
            own[:] = (self.prior.at(inputs).entries * self.pattern.multiplicity / 2)[:, None]
        except LinAlgError:
            own[:] = np.nan

    def add_fixed(self, inputs: np.ndarray, fixed: np.ndarray) -> None:
        try:
            fixed[self.first + 2 * LANES] = self.prior.normalisers(self.prior.at(inputs))
        except LinAlgError:
            fixed[self.first + 2 * LANES] = np.nan

    def add_scores(
        self, inputs: np.ndarray, of_offsets: np.ndarray, of_loadings: np.ndarray, scores: Any
    ) -> None:
        if not len(self.prior.inputs):
            return
        here, rows = self.prior.at(inputs), self.pattern.rows
        of_entries = of_loadings[self.places].reshape(len(rows), -1).T * self.pattern.multiplicity
        slopes = zip(self.prior.inputs, here.entry_slopes, here.log_pivot_slopes, strict=True)
        for j, entries, log_pivots in slopes:
            shares = np.column_stack([np.bincount(rows, each * entries) for each in of_entries])
            shares += of_offsets[self.first + 2 * LANES] * log_pivots[:, None]
            scores[:, j] += np.bincount(self._cluster.ravel(), shares.ravel(), len(scores)) / 2
