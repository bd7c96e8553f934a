"""Coordinates in which the regression coefficients have orthonormal columns.

A covariate's origin and unit then change nothing in the arithmetic that follows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from pgmm.structure.terms import Design
from pgmm.threads import by_chunks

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


def whitening_basis(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """The same for matrices whose columns share their coefficients."""
    size = matrices[0].shape[1]
    return whiten([Design((matrix,), np.eye(size)) for matrix in matrices], size)[0]


def _root(design: Design) -> np.ndarray:
    return cross_root(lambda at: design.raw(at).astype(float, copy=False), len(design.blocks[0]))


def cross_root(chunk: Callable[[slice], np.ndarray], rows: int, least: float = 1e-8) -> np.ndarray:
    """An upper triangular matrix with the cross-product of a tall one, which comes in chunks.

    That product itself is quickest, but loses digits. It serves if the columns, scaled to unit
    length, leave it no eigenvalue below ``least``.
    """
    gram = np.sum(by_chunks(lambda at: np.dot((part := chunk(at)).T, part), rows), axis=0)
    if not np.isfinite(gram).all():
        raise FloatingPointError
    lengths = np.sqrt(np.diag(gram))
    at = np.ix_(*[lengths > 0] * 2)  # a column of zeros stays one
    if np.linalg.eigvalsh(gram[at] / np.outer(lengths, lengths)[at]).min(initial=1) > least:
        gram[at] = np.linalg.cholesky(gram[at]).T
        return gram
    roots = by_chunks(lambda at: np.linalg.qr(chunk(at), mode="r"), rows)
    return np.linalg.qr(np.vstack(roots), mode="r")
