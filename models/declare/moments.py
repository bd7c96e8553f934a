"""The means and the covariance of a design's columns."""

from typing import Any

import numpy as np
from scipy import sparse

from pgmm.structure.terms.whitening import cross_root, sparse_root


def moments(matrix: Any, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means, and a matrix S such that S'S is their covariance."""
    if sparse.issparse(matrix):
        shares = np.ones(matrix.shape[0]) if weights is None else weights
        shares = shares / shares.sum()
        whole = sparse.hstack([np.ones((len(shares), 1)), matrix])
        root, mean = sparse_root(sparse.diags_array(np.sqrt(shares)) @ whole), shares @ matrix
        return mean, root[:, 1:] - root[:, :1] * mean
    size = matrix.shape[1] + 1

    def chunk(rows: slice) -> np.ndarray:
        part = np.empty((size, len(matrix[rows])))
        part[0] = 1
        np.subtract(matrix[rows].T, matrix[0, :, None], out=part[1:])
        return (part if weights is None else part * np.sqrt(weights[rows])).T

    root = np.zeros((size, size))
    found = cross_root(chunk, len(matrix), least=1e-3)
    root[: len(found)] = found
    root /= root[0, 0]
    return matrix[0] + root[0, 1:], root[1:, 1:]
