"""The constant design ``W`` of the effects, and the columns ``[X y]``, in few rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pgmm.integrators.gaussian.columns import Matrix
from pgmm.integrators.gaussian.responses import NotReducible, Responses
from pgmm.integrators.gaussian.units import distinct
from pgmm.precision.base import Symmetric
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block, Use

MAX_NUMBERS = 1.2e8  # in the dense columns, which is about a gigabyte
_CHUNK = 1 << 17  # numbers in a run of rows, which stays in the cache


@dataclass(frozen=True, eq=False)
class Design:
    """``W`` has sparse columns, and then the ``dense`` ones of the bases.

    Attributes
    ----------
    indices, values : (row, entry)
        Of the sparse columns, of which there are ``width``.
    columns : (row, column)
        ``[X y]``.
    group, cluster : (row,)
        Rows of one group share a residual variance.
    """

    indices: np.ndarray
    values: np.ndarray
    width: int
    dense: np.ndarray
    columns: np.ndarray
    group: np.ndarray
    cluster: np.ndarray

    @cached_property
    def _sparse(self) -> sparse.csr_array:
        starts = self.indices.shape[1] * np.arange(len(self.indices) + 1)
        shape = len(self.indices), self.width
        return sparse.csr_array((self.values.ravel(), self.indices.ravel(), starts), shape)

    @cached_property
    def _sparse_transposed(self) -> sparse.csc_array:
        return self._sparse.T

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """All of ``W``, without its zeros."""
        whole = sparse.hstack([self._sparse, sparse.csr_array(self.dense)], format="csr")
        whole.eliminate_zeros()
        return whole

    def times(self, x: np.ndarray) -> np.ndarray:
        """``W x``, for (column of W, n)."""
        product = self._sparse @ x[: self.width]
        return product + self.dense @ x[self.width :] if self.dense.size else product

    def transposed_times(self, x: np.ndarray) -> np.ndarray:
        """``W' x``, for (row, n)."""
        return np.concatenate([self._sparse_transposed @ x, self.dense.T @ x])

    @cached_property
    def _pairs(self) -> tuple[Symmetric, np.ndarray, np.ndarray]:
        """The pattern of the sparse columns' products, and the row and the value of each pair."""
        i, j = np.tril_indices(self.indices.shape[1])
        products = self.values[:, i] * self.values[:, j]
        rows, pairs = np.nonzero(products)
        a, b = self.indices[rows, i[pairs]], self.indices[rows, j[pairs]]
        twice = (a == b) & (i != j)[pairs]  # a row may hold one level twice
        return Symmetric(a, b, self.width), rows, products[rows, pairs] * (1 + twice)

    @cached_property
    def _reached(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.indices[self.values != 0], minlength=self.width))

    def gram_places(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the columns of the lower triangle of ``W' W``."""
        own, pattern = self.width + np.arange(self.dense.shape[1]), self._pairs[0]
        a, b = np.tril_indices(len(own))
        rows = pattern.rows, np.tile(own, len(self._reached)), own[a]
        columns = pattern.columns, self._reached.repeat(len(own)), own[b]
        return np.concatenate(rows), np.concatenate(columns)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """``W' diag(weights) W`` at those places."""
        (pattern, rows, products), weighted = self._pairs, weights[:, None] * self.dense
        return np.concatenate(
            [
                np.bincount(pattern.places, weights[rows] * products, len(pattern)),
                (self._sparse_transposed @ weighted)[self._reached].ravel(),
                (self.dense.T @ weighted)[np.tri(weighted.shape[1], dtype=bool)],
            ]
        )


def has_basis(block: Block) -> bool:
    return any(use.basis is not None for use in block.uses)


class Layout:
    """Which columns of ``W`` each block has: one for each level and covariate, from its start."""

    def __init__(self, structure: Structure, model: Responses) -> None:
        self.model, self.blocks = model, structure.blocks
        sizes = np.array([len(x.effects) * len(x.entries) for x in self.blocks], int)
        is_dense = np.array(list(map(has_basis, self.blocks)), bool)
        order = np.argsort(is_dense, stable=True)
        self.starts = (np.cumsum(sizes[order]) - sizes[order])[np.argsort(order)]
        self.size, self.width = int(sizes.sum()), int(sizes[~is_dense].sum())
        self._sparse_uses: list[tuple[Use, np.ndarray, Block, int]] = []
        self._dense_uses: list[tuple[Use, np.ndarray, Block, int]] = []
        for block, start in zip(self.blocks, self.starts, strict=True):
            uses = self._dense_uses if has_basis(block) else self._sparse_uses
            uses += [(use, model.covariates(use), block, start) for use in block.uses]

    def _sparse_rows(self) -> tuple[np.ndarray, np.ndarray]:
        responses, ends = self.model.responses, dict.fromkeys(self.model.responses, 0)
        for use, covariates, *_ in self._sparse_uses:
            ends[use.term] += covariates.shape[1]
        shape = len(self.model.rows.cluster), max(ends.values())
        indices, values = np.zeros(shape, int), np.zeros(shape)
        for use, covariates, _, start in self._sparse_uses:
            count, end = covariates.shape[1], ends[use.term]
            at, ends[use.term] = (responses[use.term].rows, slice(end - count, end)), end - count
            indices[at] = start + count * use.level[:, None] + np.arange(count)
            values[at] = covariates
        return indices, values

    def _dense_rows(self, matrix: Matrix, first: int, end: int) -> np.ndarray:
        """The dense columns of ``W``, and then ``[X y]``."""
        count = self.size - self.width
        result = np.zeros((end - first, count + matrix.mixing.shape[1] + 1))
        result[:, count:] = matrix.rows(slice(first, end))
        for use, covariates, block, start in self._dense_uses:
            span = self.model.responses[use.term].rows
            low, high = max(first, span.start), min(end, span.stop)
            if low < high:
                own = slice(low - span.start, high - span.start)
                part = _basis_rows(use, block, own)[:, :, None] * covariates[own, None]
                at = slice(start - self.width, start - self.width + part[0].size)
                result[low - first : high - first, at] += part.reshape(high - low, -1)
        return result

    def design(self, matrix: Matrix) -> Design:
        indices, values = self._sparse_rows()
        rows, count = self.model.rows, self.size - self.width
        size, total = len(rows.cluster), count + matrix.mixing.shape[1] + 1
        group, cluster, dense = rows.group, rows.cluster, None
        if count:
            first, cell = _alike([group, cluster, *indices.T, *values.T])
            heads, stratum = _alike([group[first], cluster[first]])
            if 2 * (len(first) + len(heads) * total) < size:
                sizes = np.bincount(cell)[:, None]
                dense = self._pooled(matrix, cell, stratum, total)
                kept = np.append(first, first[heads].repeat(total))
                indices, values, group, cluster = (
                    x[kept] for x in (indices, values, group, cluster)
                )
                values[: len(first)] *= np.sqrt(sizes)
                values[len(first) :] = 0
        if dense is None:
            _check_size(size * total)
            dense = self._dense_rows(matrix, 0, size)
        dense, columns = map(np.ascontiguousarray, np.hsplit(dense, [count]))
        return Design(indices, values, self.width, dense, columns, group, cluster)

    def _pooled(
        self, matrix: Matrix, cell: np.ndarray, stratum: np.ndarray, total: int
    ) -> np.ndarray:
        """Fewer dense rows with the same cross-products.

        The rows of a *cell* differ only in their dense columns, so each cell's scaled mean stands
        for it. What varies within cells is a root of its cross-products, for each ``stratum`` of
        cells with one residual variance.
        """
        _check_size((len(stratum) + (stratum.max() + 1) * total) * total)
        sums, grams = np.zeros((len(stratum), total)), np.zeros((stratum.max() + 1, total, total))
        step = max(_CHUNK // total, total, len(stratum) // 4)
        for first in range(0, len(cell), step):
            own = cell[first : first + step]
            part = self._dense_rows(matrix, first, first + len(own))
            summing = np.ones(len(own)), own, np.arange(len(own) + 1)
            sums += sparse.csc_array(summing, (len(sums), len(own))) @ part
            for number, gram in enumerate(grams):
                chosen = part if len(grams) == 1 else part[stratum[own] == number]
                gram += chosen.T @ chosen
        means = sums / np.sqrt(np.bincount(cell))[:, None]
        roots = (_root(gram, means[stratum == number]) for number, gram in enumerate(grams))
        return np.vstack([means, *roots])


def _basis_rows(use: Use, block: Block, rows: slice) -> np.ndarray:
    if use.basis is None:
        return 1.0 * (use.level[rows, None] == np.arange(len(block.effects)))
    return use.basis.take(use.level[rows], axis=0)


def _alike(features: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first of each kind of items with equal features, and each item's kind."""
    varying = [x for x in features if np.ptp(x)]
    if not varying:
        return np.zeros(1, int), np.zeros(len(features[0]), int)
    return distinct(np.array(varying, float))


def _root(gram: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Rows whose cross-products are the ``gram`` less those of the ``means``."""
    scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values, vectors = np.linalg.eigh((gram - means.T @ means) / scales / scales[:, None])
    return np.sqrt(values.clip(0))[:, None] * vectors.T * scales


def _check_size(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise NotReducible(f"its dense columns hold more than {MAX_NUMBERS:,.0f} numbers")
