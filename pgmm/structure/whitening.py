"""Coordinates in which the regression coefficients have orthonormal columns.

A covariate's origin and unit then change nothing in the arithmetic that follows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pgmm.structure.terms import CHUNK, Design

ALIASED = 1e-10  # what is left of a column, relative to its length, beside the earlier ones


def whiten(designs: Sequence[Design], size: int) -> tuple[np.ndarray, list[int]]:
    """An upper triangular ``basis`` with ``raw = basis @ theta``, and the aliased coordinates.

    A unit step in a coordinate moves the predictors by 1 in root mean square, or by nothing if
    its column is a combination of earlier ones.
    """
    basis, aliased = np.eye(size), list[int]()
    if not designs:
        return basis, aliased
    rows = max(len(design.blocks[0]) for design in designs)
    root = np.vstack([_root(design) @ design.mixing for design in designs]) / np.sqrt(rows)
    kept: list[int] = []
    for j in np.flatnonzero(np.any([d.mixing.any(axis=0) for d in designs], axis=0)).tolist():
        length = np.linalg.norm(root[:, j])
        for _ in range(2):  # Gram-Schmidt, twice for accuracy
            overlap = root[:, kept].T @ root[:, j]
            root[:, j] -= root[:, kept] @ overlap
            basis[:, j] -= basis[:, kept] @ overlap
        left = np.linalg.norm(root[:, j])
        if left <= ALIASED * length:
            aliased.append(j)
            left = length or 1.0
        else:
            kept.append(j)
        root[:, j] /= left
        basis[:, j] /= left
    return basis, aliased


def _root(design: Design) -> np.ndarray:
    """A square matrix with the same cross-product as the design's raw columns."""
    starts = range(0, len(design.blocks[0]), CHUNK)

    def chunk(start: int) -> np.ndarray:
        return design.raw(slice(start, start + CHUNK)).astype(float, copy=False)

    gram = sum((part.T @ part for part in map(chunk, starts)), np.zeros((1, 1)))
    lengths = np.sqrt(np.diag(gram))
    if not np.isfinite(gram).all():
        raise FloatingPointError
    if lengths.all() and np.linalg.eigvalsh(gram / np.outer(lengths, lengths))[0] > 1e-8:
        return np.linalg.cholesky(gram).T
    return np.linalg.qr(np.vstack([np.linalg.qr(chunk(s), mode="r") for s in starts]), mode="r")
