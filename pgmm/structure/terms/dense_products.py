"""Shortcuts for the dense matrices of a model with many parameters."""

from __future__ import annotations

from functools import reduce
from operator import matmul
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from pgmm.structure.sparsity import dense

# A matrix from this size, with less than this share of entries, is quicker as a sparse one.
_LARGE, _LEAN = 200, 0.02


def lean(matrix: Any) -> Any:
    """A matrix that is large and nearly all zeros as a sparse one, and any other as it is."""
    if sparse.issparse(matrix) or matrix.ndim != 2 or min(matrix.shape) <= _LARGE:
        return matrix
    if not matrix.flags.c_contiguous and matrix.flags.f_contiguous:
        return lean(matrix.T).T
    if np.count_nonzero(is_entry := matrix != 0) >= _LEAN * matrix.size:
        return matrix
    places = np.divmod(np.flatnonzero(is_entry), matrix.shape[1])
    return sparse.csr_array((matrix[places], places), matrix.shape)


def chain(*matrices: Any) -> np.ndarray:
    """Their product from the left, with each as `lean` as it can be. Any may be a stack."""
    stacks = {len(x) for x in matrices if x.ndim == 3}
    if stacks - {1}:
        return reduce(matmul, map(dense, matrices))
    found = dense(reduce(matmul, (lean(x[0] if x.ndim == 3 else x) for x in matrices)))
    return found[None] if stacks else found


def exceeds(matrix: np.ndarray, floor: float | np.ndarray = 0.0) -> bool:
    """Whether a matrix stays positive definite when ``floor`` is taken off its diagonal.

    That says as much as its least eigenvalue, in a twentieth of the time.
    """
    lowered = matrix - np.diag(floor + np.zeros(len(matrix)))
    return not matrix.size or (np.isfinite(lowered.sum()) and not lapack.dpotrf(lowered)[1])
