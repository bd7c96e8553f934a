"""Coordinates in which the regression coefficients have orthonormal columns.

A covariate's origin and unit then change nothing in the arithmetic that follows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular
from scipy.sparse.linalg import norm

from pgmm.structure.sparsity import colours, dense, is_sparse_enough
from pgmm.structure.terms.term import Design
from pgmm.threads import by_chunks

ALIASED = 1e-10  # what is left of a column, relative to its length, beside the earlier ones
_INDEPENDENT = 1e-10  # the same, squared, from which sparse cross-products keep five digits
_CANCELS = 1e5  # columns that are this much larger than their sum leave a Hessian as many
_BLOCK = 64  # columns that are made orthogonal to the earlier ones together


def whiten(designs: Sequence[Design], size: int) -> tuple[np.ndarray, list[int]]:
    """A ``basis`` with ``raw = basis @ theta``, and the aliased coordinates.

    A unit step in a coordinate moves the predictors by 1 in root mean square, or by nothing if
    its column is a combination of earlier ones. The basis is upper triangular, in the columns'
    own order or with a large factor's first.
    """
    if not designs:
        return np.eye(size), []
    rows = max(design.blocks[0].shape[0] for design in designs)
    if (found := _levels_first(designs, rows)) is not None:
        return found
    columns = np.vstack([_root(design) @ design.mixing for design in designs]) / np.sqrt(rows)
    lengths = np.linalg.norm(columns, axis=0)
    root = ordered_root(columns, ALIASED * lengths)
    is_lost = root.diagonal() == 0
    root[is_lost, is_lost] = np.where(lengths, lengths, 1)[is_lost]
    return inverse_of_upper(root), np.flatnonzero(is_lost & regressors(designs, size)).tolist()


def _levels_first(designs: Sequence[Design], rows: int) -> tuple[np.ndarray, list[int]] | None:
    """Columns that share no row are orthogonal as they are, so that most of this basis is zeros.

    There is none if a column with rows is aliased, since their own order must then say which.
    """
    if not any(design.is_sparse for design in designs):
        return None
    matrix = sparse.vstack([sparse.csr_array(x.matrix) for x in designs], "csr") / np.sqrt(rows)
    lengths, size = norm(matrix, axis=0), matrix.shape[1]
    is_level = (colours(abs(matrix).T @ abs(matrix)) == 0) & (lengths > 0)
    (levels,), (others,) = np.nonzero(is_level), np.nonzero(~is_level & (lengths > 0))
    if not is_sparse_enough(size, len(others)):
        return None
    units, rest = matrix[:, levels] / lengths[levels], matrix[:, others]
    units, overlap = units.tocsr(), dense(units.T @ rest)
    left = cross_root(lambda at: rest[at].toarray() - units[at] @ overlap, matrix.shape[0])
    root = ordered_root(left, lengths[others] / _CANCELS)
    if not root.diagonal().all():
        return None
    basis = np.diag(1 / np.where(is_level, lengths, 1))
    basis[np.ix_(others, others)] = inverse = inverse_of_upper(root)
    basis[np.ix_(levels, others)] = -overlap @ inverse / lengths[levels, None]
    return basis, np.flatnonzero((lengths == 0) & regressors(designs, size)).tolist()


def regressors(designs: Sequence[Design], size: int) -> np.ndarray:
    """Which parameters any of the designs multiplies."""
    return sum((abs(design.mixing).sum(axis=0) for design in designs), np.zeros(size)) > 0


def inverse_of_upper(root: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(lapack.dtrtri(root)[0]) if root.size else root


def ordered_root(columns: np.ndarray, negligible: np.ndarray) -> np.ndarray:
    """R of ``columns = QR``, with a row of zeros for each column that adds a ``negligible`` length.

    Gram-Schmidt, unlike Householder's method, leaves exact zeros between unrelated columns. Each
    projection is made twice, for accuracy.
    """
    vectors, size = np.array(columns.T, float, order="C"), columns.shape[1]
    root = np.zeros((size, size))

    def project(own: slice, earlier: slice) -> None:
        for _ in range(2 if earlier.stop > earlier.start else 0):
            overlap = vectors[own] @ vectors[earlier].T
            vectors[own] -= overlap @ vectors[earlier]
            root[earlier, own] += overlap.T

    for first in range(0, size, _BLOCK):
        project(slice(first, first + _BLOCK), slice(0, first))
        for j in range(first, min(first + _BLOCK, size)):
            project(slice(j, j + 1), slice(first, j))
            if (left := np.sqrt(vectors[j] @ vectors[j])) > negligible[j]:
                root[j, j] = left
                vectors[j] /= left
            else:
                vectors[j] = 0
    return root


def whitening_basis(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """`whiten` for matrices whose columns share their coefficients."""
    return whiten(list(map(Design.of, matrices)), matrices[0].shape[1])[0]


def _root(design: Design) -> np.ndarray:
    if design.is_sparse:
        return _pivoted_root(design.blocks[0])
    return cross_root(lambda at: design.raw(at).astype(float, copy=False), len(design.blocks[0]))


def balanced(matrix: sparse.csr_array) -> Design:
    """A sparse matrix as a design whose block has orthonormal columns in place of the full ones.

    Those are the covariates. Whitening all the columns would fill the matrix in.
    """
    (rows, size), matrix = matrix.shape, sparse.csr_array(matrix, dtype=float)
    is_full = np.bincount(matrix.indices, minlength=size) > rows / 2
    if not is_full.any():
        return Design.of(matrix)
    # A constant comes first, since a factor's columns may add up to one.
    full = np.column_stack([np.ones(rows), matrix[:, is_full].toarray()])
    columns = cross_root(full.__getitem__, rows) / np.sqrt(rows)
    root = ordered_root(columns, ALIASED * np.linalg.norm(columns, axis=0))
    is_kept, unit = root.diagonal() > 0, sparse.eye_array(size, format="csr")
    white = full[:, is_kept] @ inverse_of_upper(root[np.ix_(is_kept, is_kept)])
    block = sparse.hstack([sparse.csr_array(white), matrix[:, ~is_full]], format="csr")
    mixing = [sparse.csr_array(root[is_kept, 1:]) @ unit[is_full], unit[~is_full]]
    return Design((block,), sparse.vstack(mixing, format="csr"))


def sparse_root(matrix: sparse.csr_array) -> np.ndarray:
    """A dense matrix with the cross-product of a sparse one, and as many rows as its rank."""
    design = balanced(matrix)
    return _root(design) @ design.mixing


def _pivoted_root(matrix: sparse.csr_array) -> np.ndarray:
    """From the sparse cross-products, if each column is clearly independent or exactly aliased."""
    gram, rows = (matrix.T @ matrix).toarray(), matrix.shape[0]
    if not np.isfinite(gram).all():
        raise FloatingPointError
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    root, pivots, rank, _ = lapack.dpstrf(gram / lengths / lengths[:, None], _INDEPENDENT)
    root, order = np.triu(root[:rank]), np.argsort(pivots)
    # A few random combinations of the null vectors show as much as all of them.
    mixture = np.random.default_rng(0).normal(size=(len(order) - rank, 3))
    null = np.vstack([-solve_triangular(root[:, :rank], root[:, rank:] @ mixture), mixture])
    if np.linalg.norm(matrix @ (null[order] / lengths[:, None])) > ALIASED * np.linalg.norm(null):
        return cross_root(lambda at: matrix[at].toarray(), rows)
    return root[:, order] * lengths


def loses_digits(design: Design, basis: np.ndarray) -> bool:
    """Whether a whitened coordinate is a small difference of a sparse design's own columns."""
    block = design.blocks[0]
    sizes = np.sqrt((block**2).mean(axis=0))
    return bool(np.linalg.norm(sizes[:, None] * (design.mixing @ basis), axis=0).max() > _CANCELS)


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
