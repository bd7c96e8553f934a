"""Cholesky factors of a stack of small matrices, in which any may be singular or indefinite."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from scipy.linalg import lapack

_LARGE = 64  # rows, from which the matrices are best taken one at a time


def whiten(matrices: np.ndarray) -> np.ndarray:
    """The inverse of each Cholesky factor, with NaN for a matrix that is not positive definite.

    NumPy's own raises an error for the whole stack, and is slow for many small matrices.
    """
    size = matrices.shape[-1]
    if size > _LARGE:
        return np.reshape(list(map(_whiten_one, matrices.reshape(-1, size, size))), matrices.shape)
    if matrices.size <= size**4:
        with suppress(np.linalg.LinAlgError):
            return np.linalg.inv(np.linalg.cholesky(matrices))
    rest = np.moveaxis(matrices.reshape(-1, size, size), 0, -1).copy()
    rows = np.eye(size)[..., None].repeat(rest.shape[-1], axis=-1)
    for j in range(size):
        pivot = np.sqrt(np.where(rest[j, j] > 0, rest[j, j], np.nan))
        column = rest[j + 1 :, j, None] / pivot
        rows[j] /= pivot
        rest[j + 1 :, j + 1 :] -= column * column[:, 0]
        rows[j + 1 :, : j + 1] -= column * rows[j, : j + 1]
    return np.ascontiguousarray(np.moveaxis(rows, -1, 0)).reshape(matrices.shape)


def _whiten_one(matrix: np.ndarray) -> np.ndarray:
    root, failure = lapack.dpotrf(matrix, lower=True)
    return np.nan * matrix if failure else lapack.dtrtri(root, lower=True)[0]


def widened(roots: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The factors of ``root @ root.T + outer(vector, vector)``. Each column keeps its sign."""
    roots, rest = roots.copy(), vectors.copy()
    for j in range(roots.shape[-1]):
        column = roots[..., j:, j].copy()
        sign = np.copysign(1, column[..., :1])
        angle = np.arctan2(sign * rest[..., j, None], np.abs(column[..., :1]))
        roots[..., j:, j] = np.cos(angle) * column + np.sin(angle) * rest[..., j:]
        rest[..., j:] = np.cos(angle) * rest[..., j:] - np.sin(angle) * column
    return roots
