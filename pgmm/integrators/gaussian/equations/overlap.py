"""The equations where the rows have almost no residual.

That is so for a series with ``dispersion="~ 0"``, or near a heritability of one. One block then has
an effect for each row. Any other effect can be traded for those at little cost, and that cost is a
small difference of the huge entries of ``C``. So each row's own effect is replaced by the row's
whole random part: ``z = T z'``. The rows then see nothing else, the determinant is as it was, and

    T' C T = T' Q T + a diagonal

has no such differences.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from pgmm.precision.base import Symmetric
from pgmm.precision.cholesky import analyse

if TYPE_CHECKING:
    from pgmm.integrators.gaussian.equations.model import Equations


class Overlap:
    """The ``slot`` whose ``effects`` (row,) are the rows' own, with these ``covariates``."""

    def __init__(self, model: Equations, slot: int, own: sparse.csr_array) -> None:
        self.model, self.slot = model, slot
        self.effects, self.covariates = model.slot_effects[slot][own.indices], own.data
        places = self.effects, np.arange(len(self.effects))
        placing = sparse.csr_array((1 / self.covariates, places), (model.size, len(self.effects)))
        self._trades = placing @ model.design.matrix
        whole = abs(self._trades) @ self._others(np.ones(len(model.slots)))
        whole = whole + sparse.eye_array(model.size)
        joined = model.pattern.matrix(1.0 * model.is_in_prior)
        rows, columns = (whole.T @ joined @ whole).tocoo().coords
        self.pattern = Symmetric(rows, columns, model.size)
        self.analysis = analyse(self.pattern.rows, self.pattern.columns, model.size)

    @classmethod
    def of(cls, model: Equations) -> Overlap | None:
        """``None`` unless one block has an effect for each row, and there is another block."""
        for slot, columns in enumerate(model.slot_rows if len(model.slots) > 1 else ()):
            if len(columns) >= len(model.design.group) and model.is_lone[slot]:
                own = model.design.matrix[:, columns]
                if (np.diff(own.indptr) == 1).all() and np.bincount(own.indices).max() == 1:
                    return cls(model, slot, own)
        return None

    def _others(self, slots: np.ndarray) -> sparse.csr_array:
        """``L`` without the rows' own block."""
        return self.model.factor_matrix(np.where(np.arange(len(slots)) == self.slot, 0, slots))

    def trade(self, ratios: np.ndarray) -> sparse.csr_array:
        """``I - T``, from the slots over that of the rows' own block."""
        return self._trades @ self._others(ratios)


class Traded:
    """``T' C T``, from the ``slots``, the rows' ``variances`` and the entries of the ``prior``."""

    def __init__(
        self, overlap: Overlap, slots: np.ndarray, variances: np.ndarray, prior: np.ndarray
    ) -> None:
        self.overlap, self.slots, model = overlap, slots, overlap.model
        self.change = sparse.eye_array(model.size) - overlap.trade(slots / slots[overlap.slot])
        self._pulled = model.pattern.matrix(prior) @ self.change
        self.diagonal = (slots[overlap.slot] * overlap.covariates) ** 2 / variances
        entries = self._entries(self.change.T @ self._pulled, self.diagonal)
        self.factor = overlap.analysis.factor(entries)

    def solve(self, x: np.ndarray) -> np.ndarray:
        """``C^-1 x``."""
        return self.change @ self.factor.solve(self.change.T @ x)

    def _entries(self, matrix: Any, diagonal: np.ndarray) -> np.ndarray:
        pattern = self.overlap.pattern
        entries = sparse.csr_array(matrix)[pattern.rows, pattern.columns]
        entries[pattern.diagonal[self.overlap.effects]] += diagonal
        return entries

    def slope(self, slots: np.ndarray, rates: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Each effect's share of the log determinant's slope, from those of the arguments.

        The ``rates`` are the slopes of the logs of the rows' variances.
        """
        overlap, sd = self.overlap, self.slots[self.overlap.slot]
        rate = slots[overlap.slot] / sd
        matrix = sparse.csr_array(self.change.shape)
        if slots.any():
            half = overlap.trade((slots - rate * self.slots) / sd).T @ self._pulled
            matrix -= half + half.T
        if prior.any():
            matrix += self.change.T @ overlap.model.pattern.matrix(prior) @ self.change
        entries = self._entries(matrix, self.diagonal * (2 * rate - rates))
        return overlap.pattern.traces(self.factor.selected, entries)
