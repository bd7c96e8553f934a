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


def chain(*matrices: np.ndarray) -> np.ndarray:
    """Their product from the left. One that is wide and nearly all zeros is taken as sparse."""

    def lean(matrix: np.ndarray) -> Any:
        is_large = matrix.ndim == 2 and min(matrix.shape) > _LARGE
        is_lean = is_large and np.count_nonzero(matrix) < _LEAN * matrix.size
        return sparse.csr_array(matrix) if is_lean else matrix

    return dense(reduce(matmul, map(lean, matrices)))


def exceeds(matrix: np.ndarray, floor: float | np.ndarray = 0.0) -> bool:
    """Whether a matrix stays positive definite when ``floor`` is taken off its diagonal.

    That says as much as its least eigenvalue, in a twentieth of the time.
    """
    lowered = matrix - np.diag(floor + np.zeros(len(matrix)))
    return not matrix.size or (np.isfinite(lowered.sum()) and not lapack.dpotrf(lowered)[1])
