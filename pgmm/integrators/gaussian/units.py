"""Reduce the rows of each unit to as many as it has effects.

Rotate a unit's rows so that its covariates are zero in all but the first few. Those are its
*between* rows, which have a small dense covariance. The others, the *within* rows, are independent,
so only their cross-products matter. The two parts are never subtracted from each other, which keeps
all digits when the residual sd is tiny.

The unit is the last axis of every array, so that NumPy's inner loops are long.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

# A covariate that keeps less of its length than this, beside a unit's earlier ones, is rounding.
NEGLIGIBLE = 1e-12
_CANCELLED = 1e-4  # with less of its length left, it is made orthogonal a second time
ALL = slice(None)
_CHUNK = 1 << 14  # rows whose columns stay in the cache

type Index = np.ndarray | slice


@dataclass(frozen=True)
class Rows:
    """What is known of each row apart from its mean.

    Attributes
    ----------
    cluster, group : (row,)
        The row's independent cluster, and its group of rows with one residual variance.
    frequency : (row,) or None
        How many observations the row stands for.
    """

    cluster: np.ndarray
    clusters: int
    group: np.ndarray
    groups: int
    frequency: np.ndarray | None = None


@dataclass(frozen=True)
class Loadings:
    """A block's part of ``Z``: row ``rows[i]`` has ``covariates[i]`` at the level ``level[i]``.

    ``rows`` is ``None`` for all in order. ``cluster`` is that of each level.
    """

    rows: np.ndarray | None
    level: np.ndarray
    covariates: np.ndarray
    cluster: np.ndarray

    @property
    def width(self) -> int:
        return self.covariates.shape[1]


@dataclass(frozen=True)
class Units:
    """The between rows, and the number of within rows.

    Attributes
    ----------
    covariates : (slot, covariate, unit)
        Those of the between rows. A slot that a unit does not need holds zeros.
    group : (slot, unit)
        Each between row's group, or the number of groups in a spare slot.
    multiplicity : (unit,)
        How many units each stands for.
    within_counts : (group,)
    """

    covariates: np.ndarray
    group: np.ndarray
    multiplicity: np.ndarray
    within_counts: np.ndarray


class Rotation:
    """The rotation of the rows. It depends on the design alone, and not on the response.

    A *cell* holds the rows of one unit and one group. The rows that the block does not reach make
    one more unit for each cluster, with covariates of zero.

    Attributes
    ----------
    basis : (row, slot * unit)
        Sparse orthonormal columns, which give the between rows.
    cluster : (unit,)
    cell_cluster, cell_group, cell_count : (cell,)
        The last is the number of within rows.
    within_groups
        The groups that have within rows, and ``within_rows`` the rows of each, in chunks.
    """

    def __init__(self, rows: Rows, block: Loadings) -> None:
        self.rows = rows
        unit, covariates, self.cluster = _for_every_row(rows, block)
        units = len(self.cluster)
        if rows.groups == 1:
            cell, cell_unit, self.cell_group = unit, np.arange(units), np.zeros(units, int)
        else:
            keys, cell = np.unique(unit * rows.groups + rows.group, return_inverse=True)
            cell_unit, self.cell_group = np.divmod(keys, rows.groups)
        sizes = np.bincount(cell, minlength=len(cell_unit))
        vectors, roots = _orthonormalise(cell, sizes, covariates)

        is_kept = np.einsum("jjc->cj", roots) > 0
        rank = is_kept.sum(axis=1)
        kept_cell, kept_covariate = np.nonzero(is_kept)
        kept_unit = cell_unit[kept_cell]
        counts = np.bincount(kept_unit, minlength=units)
        slot = np.arange(len(kept_unit)) - (np.cumsum(counts) - counts)[kept_unit]
        slots = int(counts.max(initial=1))
        between = np.zeros((slots, block.width, units))
        between[slot, :, kept_unit] = roots[kept_covariate, :, kept_cell]
        group = np.full((slots, units), rows.groups)
        group[slot, kept_unit] = self.cell_group[kept_cell]

        place = np.zeros(is_kept.shape, np.int32)
        place[is_kept] = slot * units + kept_unit
        starts = np.arange(0, vectors.size + 1, block.width, dtype=np.int32)
        entries = vectors.T.ravel(), place.take(cell, axis=0).ravel(), starts
        self.basis = sparse.csr_array(entries, (len(cell), slots * units))

        total = sizes if rows.frequency is None else np.bincount(cell, rows.frequency, len(sizes))
        self.cell_cluster, self.cell_count = self.cluster[cell_unit], total - rank
        within_counts = np.bincount(self.cell_group, self.cell_count, rows.groups)
        self.units = Units(between, group, np.ones(units), within_counts)
        self.within_groups = np.flatnonzero(np.bincount(self.cell_group, sizes - rank))
        self.within_rows = _rows_of(rows, self.within_groups)

    def between(self, matrix: np.ndarray) -> np.ndarray:
        """The between rows (slot * unit, column) of (row, column)."""
        return self.basis.T @ matrix

    def within(self, part: np.ndarray, between: np.ndarray, rows: Index = ALL) -> np.ndarray:
        """What is left of these ``rows`` of a matrix, given its ``between`` rows."""
        rest = select(self.basis, rows) @ between
        return np.subtract(part, rest, out=rest)


def select(matrix: sparse.csr_array, rows: Index) -> sparse.csr_array:
    return matrix if rows is ALL else matrix[rows]


def _for_every_row(rows: Rows, block: Loadings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's unit and covariates, and each unit's cluster."""
    if block.rows is None:
        return block.level, block.covariates, block.cluster
    is_missed = np.ones(len(rows.cluster), bool)
    is_missed[block.rows] = False
    clusters, extra = np.unique(rows.cluster[is_missed], return_inverse=True)
    unit, covariates = np.empty(len(is_missed), int), np.zeros((len(is_missed), block.width))
    unit[is_missed] = len(block.cluster) + extra
    unit[block.rows], covariates[block.rows] = block.level, block.covariates
    return unit, covariates, np.concatenate([block.cluster, clusters])


def _orthonormalise(
    cell: np.ndarray, sizes: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt in all cells at once: Q (covariate, row), and R (covariate, same, cell)."""
    width, cells = covariates.shape[1], len(sizes)
    vectors, roots = np.array(covariates.T, float, order="C"), np.zeros((width, width, cells))
    rank = np.zeros(cells, int)
    for j, vector in enumerate(vectors):
        for _ in range(2):
            for i in range(j):
                overlap = np.bincount(cell, vectors[i] * vector, cells)
                vector -= overlap.take(cell) * vectors[i]
                roots[i, j] += overlap
            left = np.sqrt(np.bincount(cell, vector * vector, cells))
            length = np.sqrt(left**2 + (roots[:j, j] ** 2).sum(axis=0))
            is_kept = (left > NEGLIGIBLE * length) & (rank < sizes)
            if not (is_kept & (left < _CANCELLED * length)).any():
                break
        roots[j, j] = left * is_kept
        vector *= np.divide(1, left, out=np.zeros(cells), where=is_kept).take(cell)
        rank += is_kept
    return vectors, roots


def _rows_of(rows: Rows, groups: np.ndarray) -> list[list[Index]]:
    size = len(rows.group)
    if rows.groups == 1:
        chunks: list[Index] = [slice(i, i + _CHUNK) for i in range(0, size, _CHUNK)]
        return [[ALL] if len(chunks) == 1 else chunks for _ in groups]
    order = np.argsort(rows.group, stable=True)
    edges = np.searchsorted(rows.group[order], [groups, groups + 1])
    return [[order[i : min(i + _CHUNK, b)] for i in range(a, b, _CHUNK)] for a, b in edges.T]


def distinct(table: np.ndarray, tolerance: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """The first of each kind of equal columns of (feature, item), and each item's kind.

    Sorting by one mixture of the features is far quicker than sorting by all of them in turn.
    """
    scales = np.abs(table).max(axis=1, keepdims=True)
    scales[scales == 0] = 1
    mixture = np.zeros(table.shape[1])
    for weight, feature in zip(np.cos(np.arange(len(table))) / scales[:, 0], table, strict=True):
        mixture += weight * feature
    order = np.argsort(mixture)
    ordered = table.take(order, axis=1)
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.abs(np.diff(ordered)) > tolerance * np.abs(ordered[:, 1:]).max(0)).any(axis=0)
    kind = np.empty(len(order), int)
    kind[order] = np.cumsum(is_new) - 1
    return order[is_new], kind
