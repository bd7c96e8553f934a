"""The conditional distribution of the effects, which is normal."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse

from pgmm.integrators.gaussian.covariance import Covariance, Residuals, whiten
from pgmm.integrators.gaussian.linear_model import LinearModel
from pgmm.integrators.gaussian.linked_covariance import LinkedCovariance
from pgmm.integrators.gaussian.outer_effects import in_bins

_CHUNK = 1 << 22  # numbers in a temporary dense array


class Conditional:
    """Given one column of residuals, with any leading batch axes. Effects are flat vectors."""

    def __init__(
        self, model: LinearModel, size: int, covariance: Covariance, residuals: Residuals
    ) -> None:
        self.model, self.size, self.of, self.residuals = model, size, covariance, residuals

    @cached_property
    def _unit_roots(self) -> np.ndarray:
        """``W``, where ``W' W`` is a unit's covariance given the outer effects."""
        loadings = (self.of.scaled / self.of.sds[..., None, :]).swapaxes(-2, -3)
        return whiten(loadings, np.ones(loadings[..., 0, :].shape))[1]

    def _place(self, result: np.ndarray, inner: np.ndarray, outer: np.ndarray | None) -> np.ndarray:
        """Fill in (..., effect + 1) from (..., effect, unit) and (..., bin, column)."""
        units, *others = self.model.blocks
        result[..., units.effects.T] = inner[..., : len(units.effects)]
        if outer is not None and self.model.layout is not None:
            columns = outer.reshape(*outer.shape[:-2], -1)
            for block, place in zip(others, self.model.layout.places, strict=True):
                result[..., block.effects] = columns[..., place]
        return result[..., :-1]

    def mean(self) -> np.ndarray:
        between, modes = self.residuals.columns.between[0], self.residuals.modes
        inner = np.einsum("sdu,su->du", self.of.loadings, between)
        return self._place(np.zeros(self.size + 1), inner, None if modes is None else modes[0])

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(batch * count, effect), with ``count`` draws for each of a batch of parameters."""
        between, outer = self.residuals.columns.between, self.residuals.modes
        if isinstance(self.of, LinkedCovariance) and outer is not None:
            shape = len(outer), count, *outer.shape[2:]
            deviations = self.of.cholesky.correlate(rng.standard_normal(shape))
            moved = self.of.outer.spread(self.of.layout.times(deviations, self.of.transposes))
            between, outer = between - self.of.whitened(moved), outer + deviations
        roots = self._unit_roots
        noise = rng.standard_normal((len(roots), count, *roots.shape[2:]))
        inner = np.einsum("bedu,bceu->bcdu", roots, noise)
        inner += np.einsum("bsdu,bcsu->bcdu", self.of.loadings, between)
        result = np.zeros((len(roots), count, self.size + 1))
        result[..., self._unreached] = rng.standard_normal(
            (*result.shape[:2], len(self._unreached))
        )
        return self._place(result, inner, outer).reshape(len(roots) * count, self.size)

    @cached_property
    def _unreached(self) -> np.ndarray:
        """The effects that are in no block, and so keep their prior."""
        is_unreached = np.ones(self.size + 1, bool)
        for block in self.model.blocks:
            is_unreached[block.effects] = False
        return np.flatnonzero(is_unreached[:-1])

    @cached_property
    def _places(self) -> np.ndarray:
        """Each effect's unit and its index there, or -1 if it is in none."""
        places, effects = np.full((2, self.size + 1), -1), self.model.blocks[0].effects
        places[:, effects] = np.indices(effects.shape)
        return places

    def covariance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Entries of the covariance matrix, for any two arrays of effects."""
        (unit, i), (other, j) = self._places[:, a], self._places[:, b]
        roots = self._unit_roots
        own = np.einsum("edu,efu->dfu", roots, roots)[i, j, unit]
        result = np.where((unit == other) & (unit >= 0), own, 0.0)
        if self._unreached.size:
            result += (a == b) & np.isin(a, self._unreached)
        return result + self._through_outer(a, b) if self.model.layout else result

    @cached_property
    def _outer_loadings(self) -> sparse.csr_array:
        """How each effect's mean moves with the standardised outer effects: (effect, column)."""
        assert isinstance(self.of, LinkedCovariance)
        (inner, *others), layout = self.model.blocks, self.of.layout
        levels, (slots, units) = len(inner.effects), self.of.outer.shape
        gains = np.einsum("tdu,tsu->uds", self.of.loadings, self.of.whitener)[:levels]
        slot = np.arange(slots) * units + np.arange(levels)[:, None, None]
        on_rows = _sparse(gains, inner.effects[..., None], slot, (self.size, slots * units))
        columns = layout.bins * layout.size
        factor, picked = (
            sparse.csr_array((columns, columns)),
            sparse.csr_array((self.size, columns)),
        )
        for block, own, place in zip(others, self.of.factors, layout.places, strict=True):
            factor += _sparse(own, place[..., None], place[:, None], factor.shape)
            picked += _sparse(np.ones(1), block.effects, place, picked.shape)
        return picked - on_rows @ sparse.csr_array(self.of.outer.between) @ factor

    def _through_outer(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        assert isinstance(self.of, LinkedCovariance)
        size, loadings = self.of.layout.size, self._outer_loadings
        pairs, pair = np.unique(a.astype(np.int64) * self.size + b, return_inverse=True)
        a, b = np.divmod(pairs, self.size)
        firsts, first = np.unique(a, return_inverse=True)
        bins = np.append(loadings.indices, 0)[loadings.indptr[:-1]] // size
        result, step = np.zeros(len(pairs)), max(1, _CHUNK // size)
        for start in range(0, len(firsts), step):
            left = loadings[firsts[start : start + step]] @ self.of.inverse.reshape(-1, size)
            own = slice(*np.searchsorted(first, [start, start + step]))
            right = in_bins(loadings[b[own]], size).tocoo()
            terms = right.data * left[first[own][right.row] - start, right.col]
            result[own] = np.bincount(right.row, terms, right.shape[0])
        return (result * (bins[a] == bins[b]))[pair]


def _sparse(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """From arrays that broadcast. The row -1 is left out."""
    values, rows, columns = np.broadcast_arrays(values, rows, columns)
    kept = rows >= 0
    return sparse.csr_array((values[kept], (rows[kept], columns[kept])), shape)
