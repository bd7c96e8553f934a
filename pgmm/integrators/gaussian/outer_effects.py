"""Where the outer effects lie, and their products with the reduced rows.

Linked outer effects share a *bin*, and have a dense matrix there. A vector over them is
(..., bin, column), and a matrix is (..., bin, column, column). Every bin has the same number of
levels of each block, some of which may be empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.integrators.gaussian.units import NEGLIGIBLE, Loadings, Rotation

_FEW = 32  # so few columns are quickest in one bin
_DENSE_GAIN = 60  # about how many multiplications BLAS does in the time of a sparse one
_SMALL = 1e6  # multiplications that take less time than setting up a sparse matrix


class Layout:
    """The columns of the outer effects.

    Attributes
    ----------
    slices
        Each block's columns in a bin.
    places
        For each block, (level, covariate): the index in a flattened (bin, column).
    """

    def __init__(self, blocks: Sequence[Loadings], clusters: int) -> None:
        self.widths = [block.width for block in blocks]
        counts = np.array([np.bincount(block.cluster, minlength=clusters) for block in blocks])
        bin_of = min(_binnings(self.widths @ counts), key=lambda of: self._work(counts, of))
        self.bins, self.slices, places, end = int(bin_of.max()) + 1, [], [], 0
        for block in blocks:
            own = bin_of[block.cluster]
            order, sizes = np.argsort(own, stable=True), np.bincount(own)
            rank = np.empty(len(own), int)
            rank[order] = np.arange(len(own)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
            places.append((own, end + block.width * rank[:, None] + np.arange(block.width)))
            self.slices.append(slice(end, end := end + block.width * int(sizes.max())))
        self.size = end
        self.places = [own[:, None] * end + column for own, column in places]
        self.cluster = np.zeros(self.bins * end, int)  # an empty column adds nothing to it
        for block, place in zip(blocks, self.places, strict=True):
            self.cluster[place] = block.cluster[:, None]

    def _work(self, counts: np.ndarray, bin_of: np.ndarray) -> float:
        size = np.dot(self.widths, [np.bincount(bin_of, each).max() for each in counts])
        return (bin_of.max() + 1) * float(size) ** 3

    def by_level(self, x: np.ndarray, block: int) -> np.ndarray:
        """A block's part of (..., column), as (..., level, covariate)."""
        return x[..., self.slices[block]].reshape(*x.shape[:-1], -1, self.widths[block])

    def diagonal(self, matrix: np.ndarray, block: int) -> np.ndarray:
        """Each level's own part of a matrix: (bin, level, covariate, covariate)."""
        own = self.by_level(matrix[:, self.slices[block]], block)
        return np.einsum("bisit->bist", own.reshape(self.bins, *own.shape[-2:] * 2))

    def times(self, x: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
        """(..., a, b, column) times the matrix that has its block's factor at each level."""
        if max(self.widths) == 1:
            return x * self._scalars(factors)
        parts = [
            (self.by_level(x, i).reshape(*x.shape[:-2], -1, width) @ factor[..., None, :, :])
            for i, (factor, width) in enumerate(zip(factors, self.widths, strict=True))
        ]
        return np.concatenate([p.reshape(*p.shape[:-2], x.shape[-2], -1) for p in parts], axis=-1)

    def sandwich(self, matrix: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
        """``factor.T @ matrix @ factor`` of a symmetric matrix."""
        if max(self.widths) > 1:
            return self.times(self.times(matrix, factors).mT, factors)
        scalars = self._scalars(factors)
        result = matrix * scalars
        result *= scalars.mT
        return result

    def _scalars(self, factors: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(factors, axis=-1).take(self._block, axis=-1)[..., None, :]

    @cached_property
    def _block(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.slices)), [at.stop - at.start for at in self.slices])


def _binnings(sizes: np.ndarray) -> list[np.ndarray]:
    """Ways to put clusters of these sizes in bins: all in one, each alone, or packed evenly."""
    together = np.zeros(len(sizes), int)
    if sizes.sum() <= _FEW or len(sizes) == 1:
        return [together]
    order, packed = np.argsort(-sizes, stable=True), np.empty(len(sizes), int)
    packed[order] = (np.cumsum(sizes[order]) - sizes[order].clip(1)) // sizes.max()
    return [np.arange(len(sizes)), together, packed]


class Outer:
    """The outer blocks' part of ``Z``, in reduced rows.

    Attributes
    ----------
    rows : (row, bin * column), sparse
    between : (slot * unit, bin * column), sparse unless it is small or nearly full
    within : (group, bin, column, column)
        The cross-products of the within rows.
    has_within : (bin, column)
        False for a column that the units' covariates span, as in a nested design.
    """

    def __init__(self, rotation: Rotation, blocks: Sequence[Loadings], layout: Layout) -> None:
        self.layout, self.shape = layout, rotation.units.group.shape
        self.rows = _matrix(blocks, layout, len(rotation.rows.cluster))
        between = sparse.csr_array(rotation.basis.T @ self.rows)
        links = np.diff(between.indptr).reshape(self.shape).sum(axis=0, dtype=float)
        dense_work = between.shape[0] * float(layout.size) ** 2
        self.is_dense = layout.bins == 1 and dense_work < _DENSE_GAIN * links @ links + _SMALL
        self.between: Any = between.toarray() if self.is_dense else between
        self._transposed = self.between.T
        self._pairs = None if self.is_dense else _pairs(between, self.shape, layout.size)

        self.within = np.zeros((len(rotation.within_groups), layout.bins, layout.size, layout.size))
        squares = np.zeros((layout.bins, layout.size))
        for matrix, group, rows in zip(
            self.within, rotation.within_groups, rotation.within_rows, strict=True
        ):
            own = self.rows if rotation.rows.groups == 1 else self.rows[np.r_[*rows]]
            (own.T.tocsr() @ in_bins(own, layout.size)).toarray(out=matrix.reshape(-1, layout.size))
            squares += np.einsum("bii->bi", matrix)
            matrix -= self.gram(np.eye(self.shape[0])[..., None] * (rotation.units.group == group))
        self.has_within = np.einsum("gbii->bi", self.within) > NEGLIGIBLE * squares
        if not self.has_within.all():
            self.within *= self.has_within[:, None] & self.has_within[..., None]

    def spread(self, x: np.ndarray) -> np.ndarray:
        """``Z x`` in the between rows: (..., slot, unit) from (..., bin, column)."""
        return apply(self.between, x).reshape(*x.shape[:-2], *self.shape)

    def collect(self, x: np.ndarray) -> np.ndarray:
        """``Z' x`` over the between rows: (..., bin, column) from (..., slot, unit)."""
        return apply(self._transposed, x).reshape(*x.shape[:-2], self.layout.bins, -1)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """``Z' weights Z`` over the between rows, from weights (..., slot, slot, unit)."""
        shape = *weights.shape[:-3], self.layout.bins, self.layout.size, self.layout.size
        if self._pairs is not None:
            flat = weights.reshape(-1, self._pairs.shape[0])
            if len(flat) < self.layout.size:
                return _stack([self._pairs.T @ each for each in flat]).reshape(shape)
            return (flat @ self._pairs).reshape(shape)
        weighted = np.einsum("...stu,tuc->...suc", weights, self.between.reshape(*self.shape, -1))
        return (self._transposed @ weighted.reshape(*shape[:-3], -1, shape[-1])).reshape(shape)

    def unit_blocks(self, matrix: np.ndarray) -> np.ndarray:
        """Each unit's own part of ``Z matrix Z'``: (slot, slot, unit)."""
        if self._pairs is not None:
            return (self._pairs @ matrix.ravel()).reshape(-1, *self.shape)
        spread = (self.between @ matrix[0]).reshape(*self.shape, -1)
        return np.einsum("suc,tuc->stu", spread, self.between.reshape(spread.shape))


def _stack(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.array(arrays)


def times(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Row vectors (..., vector, bin, n) times matrices (..., bin, n, n)."""
    if matrix.shape[-1] == 1:
        return x * matrix[..., None, :, :, 0]
    return (x.swapaxes(-2, -3) @ matrix).swapaxes(-2, -3)


def apply(matrix: Any, x: np.ndarray) -> np.ndarray:
    """A dense or sparse matrix times the last two axes of ``x``, flattened: (batch, row)."""
    return (matrix @ x.reshape(-1, matrix.shape[1]).T).T


def in_bins(matrix: sparse.csr_array, size: int) -> sparse.csr_array:
    """With its columns numbered within their bins. Each row lies in one bin."""
    if matrix.shape[1] == size:
        return matrix
    entries = matrix.data, matrix.indices % size, matrix.indptr
    return sparse.csr_array(entries, (matrix.shape[0], size))


def _matrix(blocks: Sequence[Loadings], layout: Layout, rows: int) -> sparse.csr_array:
    columns = [place[block.level] for block, place in zip(blocks, layout.places, strict=True)]
    shape = rows, layout.bins * layout.size
    if all(block.rows is None for block in blocks):
        values = np.hstack([block.covariates for block in blocks], dtype=float)
        starts = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        indices = np.hstack(columns, dtype=np.int32).ravel()
        return sparse.csr_array((values.ravel(), indices, starts), shape)
    row = [np.repeat(np.arange(rows) if b.rows is None else b.rows, b.width) for b in blocks]
    values = np.concatenate([block.covariates for block in blocks], axis=None, dtype=float)
    return sparse.csr_array((values, (np.hstack(row), np.concatenate(columns, axis=None))), shape)


def _pairs(between: sparse.csr_array, shape: tuple[int, ...], size: int) -> sparse.csr_array:
    """The Kronecker products of each unit's between rows, two by two.

    They make `Outer.gram` one sparse product: (slot * slot * unit, bin * column * column).
    """
    slots, units = shape
    first, second, unit = np.indices((slots, slots, units)).reshape(3, -1)
    left = between if slots == 1 else between[first * units + unit]
    right = in_bins(between, size)[np.repeat(second * units + unit, np.diff(left.indptr))]
    lengths = np.diff(right.indptr)
    right.data *= np.repeat(left.data, lengths)
    right.indices += np.repeat(left.indices * size, lengths)
    entries = right.data, right.indices, right.indptr[left.indptr]
    return sparse.csr_array(entries, (left.shape[0], between.shape[1] * size))
