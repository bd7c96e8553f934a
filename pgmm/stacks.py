"""Factors of a stack of small matrices, in which any may be singular or indefinite."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from scipy.linalg import lapack

_LARGE = 64  # rows, from which the matrices are best taken one at a time
_TILE = 64  # rows that are transposed at once, within the cache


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
    return np.nan * matrix if failure else inverse_lower(root)


def inverse_lower(root: np.ndarray) -> np.ndarray:
    """Of one lower triangular matrix."""
    return lapack.dtrtri(root, lower=True)[0] if root.size else root


def mirrored(lower: np.ndarray) -> np.ndarray:
    """A symmetric matrix in place of its lower triangle, which LAPACK gives with zeros above."""
    for start in range(0, len(lower), _TILE):
        own, end = slice(start, start + _TILE), start + _TILE
        lower[own, end:] = lower[end:, own].T
        lower[own, own] += lower[own, own].T
    np.einsum("ii->i", lower)[:] /= 2
    return lower


def inverse_roots(matrices: np.ndarray, negligible: float) -> np.ndarray:
    """Rows that whiten each symmetric matrix, and a row of zeros for each rank that it lacks.

    An eigenvalue is ``negligible`` or not once the diagonal is scaled to one.
    """
    diagonals = np.einsum("...ii->...i", matrices)
    scales = np.where(diagonals > 0, diagonals, np.inf)[..., None, :] ** -0.5
    values, vectors = np.linalg.eigh(matrices * scales * scales.mT)
    return np.where(values > negligible, values, np.inf)[..., None] ** -0.5 * vectors.mT * scales


def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """``left @ right``. For a stack of single numbers, NumPy's product is ten times as slow."""
    return left * right if left.shape[-1] == 1 else left @ right
