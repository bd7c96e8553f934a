"""When a design is kept sparse, and its rows as two dense arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr, norm

# A sparse design has more columns than the first number, and more than the second for each entry
# of its fullest row. Short of either, dense arithmetic is as quick.
WIDE, COLUMNS_PER_ENTRY = 64, 6


def is_sparse_enough(columns: int, entries: int) -> bool:
    """Whether a design with at most so many ``entries`` in a row is better kept sparse."""
    return columns > max(WIDE, COLUMNS_PER_ENTRY * entries)


def dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def side_by_side(blocks: Sequence[Any]) -> Any:
    """``hstack``, which is sparse if any block is."""
    if any(map(sparse.issparse, blocks)):
        return sparse.hstack([sparse.csr_array(x, dtype=float) for x in blocks], format="csr")
    return np.hstack(blocks)


def least_squares(matrix: Any, y: np.ndarray) -> np.ndarray:
    if not sparse.issparse(matrix):
        return np.linalg.lstsq(matrix, y)[0]
    scales = 1 / norm(matrix, axis=0).clip(1e-300)
    return scales * lsqr(matrix * scales, y, atol=1e-12, btol=1e-12, conlim=0)[0]


def colours(meets: Any) -> np.ndarray:
    """A number for each column, which differs wherever the sparse matrix ``meets`` joins two.

    The columns that meet the fewest others get the lowest.

    Examples
    --------
    >>> colours(sparse.csr_array([[1, 1, 1], [1, 1, 0], [1, 0, 1]])).tolist()
    [1, 0, 0]
    """
    meets = sparse.csr_array(meets)
    found = np.full(size := meets.shape[0], size)
    for j in np.argsort(np.diff(meets.indptr), stable=True):
        is_taken = np.zeros(size + 1, bool)
        is_taken[found[meets.indices[meets.indptr[j] : meets.indptr[j + 1]]]] = True
        found[j] = is_taken.argmin()
    return found


class Entries(NamedTuple):
    """A matrix's ``values`` and their ``columns``, each (row, entry). Zeros fill up short rows."""

    values: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> Entries:
        counts = np.diff(matrix.indptr)
        is_entry = np.arange(counts.max(initial=1)) < counts[:, None]
        values, columns = np.zeros(is_entry.shape), np.zeros(is_entry.shape, int)
        values[is_entry], columns[is_entry] = matrix.data, matrix.indices
        return cls(values, columns)

    def matrix(self, width: int) -> sparse.csr_array:
        """Entries of one row and one column add up."""
        rows, entries = np.nonzero(self.values)
        places = rows, self.columns[rows, entries]
        return sparse.csr_array((self.values[rows, entries], places), (len(self.values), width))
