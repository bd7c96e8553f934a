"""Precisions that are made of constant matrices."""

from __future__ import annotations

from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError
from scipy.sparse.csgraph import breadth_first_order, connected_components

from pgmm.precision.base import Evaluated, Precision, Symmetric
from pgmm.precision.cholesky import Factor, analyse

MAX_DENSE = 10_000  # levels of a dense covariance, whose eigenvectors then take some minutes
_ROUNDING = 1e-10  # beside a matrix's largest entry or eigenvalue
_NEGATIVE = 1e-6  # an eigenvalue, beside the largest, that single precision cannot explain


class Penalties(Precision):
    """``Q = sum of weight[j] * matrices[j]``, whose parameters are the weights.

    A single matrix is a constant precision, with no parameter.

    Parameters
    ----------
    matrices
        One symmetric matrix or a list of them, dense or sparse. Their weighted sum must be
        positive definite.
    sum_to_zero
        Whether the values sum to zero in each connected part whose rows do, as those of an
        intrinsic autoregression on a map. The sum need then be positive definite only there.

    Examples
    --------
    >>> line = [[1, -1, 0], [-1, 2, -1], [0, -1, 1]]
    >>> (9 * Penalties(line, sum_to_zero=True).variances()).round(9)
    array([5., 2., 5.])
    """

    def __init__(self, matrices: Any, *, sum_to_zero: bool = False) -> None:
        is_one = sparse.issparse(matrices) or np.ndim(matrices[0]) < 2
        given = [_symmetric(matrix) for matrix in ([matrices] if is_one else matrices)]
        if len({matrix.shape for matrix in given}) > 1:
            raise ValueError(f"The matrices differ in shape: {[x.shape for x in given]}.")
        self.count: int = 0 if is_one else len(given)
        if sum_to_zero:
            self.basis = _zero_sum_basis(given)
            given = [self.basis.T @ matrix @ self.basis for matrix in given]
        self.matrices = [sparse.csr_array(matrix) for matrix in given]
        lowers = [sparse.tril(matrix, format="coo") for matrix in given]
        rows, columns = np.hstack([x.coords for x in lowers])
        self.pattern = Symmetric(rows, columns, given[0].shape[0])
        self.table = np.zeros((len(given), len(self.pattern)))
        which = np.repeat(np.arange(len(given)), [x.nnz for x in lowers])
        self.table[which, self.pattern.places] = np.concatenate([x.data for x in lowers])
        if is_one:
            try:
                self.at()
            except LinAlgError:
                raise ValueError(
                    "The precision is not positive definite. If its rows sum to zero, pass "
                    "sum_to_zero=True. Otherwise make its null space ordinary coefficients."
                ) from None

    def _evaluate(self, parameters: np.ndarray) -> _WeightedSum:
        return _WeightedSum(self, parameters if self.count else np.ones(1))

    def variances(self, weights: Any = ()) -> np.ndarray:
        """The variance of each level's value."""
        factor = self._evaluate(np.asarray(weights, float)).factor
        if self.basis is None:
            return factor.selected[self.pattern.diagonal]
        columns, values = padded_rows(self.basis)
        pairs = np.ndindex(columns.shape[1], columns.shape[1])
        terms = (
            values[:, i] * values[:, j] * factor.inverse_at(columns[:, i], columns[:, j])
            for i, j in pairs
        )
        return reduce(np.add, terms)

    @cached_property
    def _gram(self) -> Factor:
        lower = sparse.tril(self.basis.T @ self.basis, format="coo")
        rows, columns = np.array(lower.coords, np.int64)
        return analyse(rows, columns, self.rank).factor(lower.data)

    def _over_gram(self, x: np.ndarray) -> np.ndarray:
        return self._gram.solve(x)


class _WeightedSum(Evaluated):
    def __init__(self, penalties: Penalties, weights: np.ndarray) -> None:
        self.penalties, self.weights = penalties, weights
        self.factor = penalties.analysis.factor(self.entries)

    @cached_property
    def entries(self) -> np.ndarray:
        return self.weights @ self.penalties.table

    @property
    def entry_slopes(self) -> np.ndarray:
        return self.penalties.table[: self.penalties.count]

    @property
    def log_pivots(self) -> np.ndarray:
        return self.factor.log_pivots

    @cached_property
    def log_pivot_slopes(self) -> np.ndarray:
        pattern = self.penalties.pattern
        traces = [pattern.traces(slopes, self.factor.selected) for slopes in self.entry_slopes]
        return np.reshape(traces, (-1, pattern.size))

    def times(self, x: np.ndarray) -> np.ndarray:
        pairs = zip(self.weights, self.penalties.matrices, strict=True)
        return reduce(np.add, (weight * (matrix @ x) for weight, matrix in pairs))

    def slopes_times(self, x: np.ndarray) -> np.ndarray:
        count = self.penalties.count
        return np.reshape([each @ x for each in self.penalties.matrices[:count]], (count, *x.shape))

    def solve(self, x: np.ndarray) -> np.ndarray:
        return self.factor.solve(x)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self.factor.correlate(noise)


class Covariance(Penalties):
    """A known dense covariance ``K``, such as a kinship matrix. It may be singular.

    The values are ``K``'s eigenvectors, times the roots of its eigenvalues, times independent
    standard normals.

    Examples
    --------
    >>> twins = Covariance([[1, 1, 0], [1, 1, 0], [0, 0, 1]])
    >>> twins.levels, twins.rank
    (3, 2)
    """

    def __init__(self, matrix: Any) -> None:
        if (size := np.shape(matrix)[0]) > MAX_DENSE:
            raise ValueError(
                f"The covariance has {size:,} levels, and the limit for a dense one is "
                f"{MAX_DENSE:,}. Give a pedigree, a tree or a sparse precision."
            )
        values, vectors = np.linalg.eigh(matrix := _symmetric(matrix).toarray())
        if not values[-1] > 0 or -values[0] > max(_NEGATIVE * values[-1], _rounded_by(matrix)):
            raise ValueError(
                "The covariance is not positive semi-definite: its eigenvalues run from "
                f"{values[0]:.3g} to {values[-1]:.3g}."
            )
        is_kept = values > _ROUNDING * values[-1]
        super().__init__(sparse.eye_array(is_kept.sum()))
        self._eigenvalues = values[is_kept]
        self.basis = vectors[:, is_kept] * np.sqrt(self._eigenvalues)

    def variances(self, weights: Any = ()) -> np.ndarray:
        return (self.basis**2).sum(axis=1)

    def _over_gram(self, x: np.ndarray) -> np.ndarray:
        return x / self._eigenvalues[:, None]


def _rounded_by(matrix: np.ndarray) -> float:
    """How far the eigenvalues may have moved, if the entries were saved with a few decimals."""
    fewest = int(np.ceil(2.5 - np.log10(np.abs(matrix).max())))  # three, for variances of one
    for decimals in range(fewest, fewest + 5):
        if (np.abs(matrix.round(decimals) - matrix) <= 1e-3 * 0.1**decimals).all():
            return 0.1**decimals * len(matrix) ** 0.5
    return 0.0


def _symmetric(given: Any) -> sparse.csr_array:
    matrix = sparse.csr_array(given if sparse.issparse(given) else np.asarray(given), dtype=float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"The matrix must be square, and its shape is {matrix.shape}.")
    if not np.isfinite(matrix.data).all():
        raise ValueError("The matrix has missing or infinite entries.")
    if abs(matrix - matrix.T).max() > _NEGATIVE * abs(matrix).max():
        raise ValueError("The matrix is not symmetric.")
    return (matrix + matrix.T) / 2


def padded_rows(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each row's columns and values, (row, most). A short row repeats a column, with a zero."""
    counts = np.diff(matrix.indptr)
    steps = np.arange(counts.max())
    is_entry = steps < counts[:, None]
    at = (matrix.indptr[:-1, None] + steps * is_entry).clip(max=matrix.nnz - 1)
    return matrix.indices[at].astype(np.int64), matrix.data[at] * is_entry


def _zero_sum_basis(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    """Sparse coordinates, (level, coordinate), for values that sum to zero where the rows do."""
    graph, size = sparse.csr_array(sum(map(abs, matrices))), matrices[0].shape[0]
    parts = connected_components(graph, directed=False)[1]
    row_sums = sum(abs(matrix @ np.ones(size)) for matrix in matrices)
    is_free = np.bincount(parts, row_sums > _ROUNDING * graph.diagonal()) > 0
    roots = np.unique(parts, return_index=True)[1]
    basis = subtree_basis(graph, roots)[:, np.delete(np.arange(size), roots[~is_free])]
    if not basis.shape[1]:
        raise ValueError("No two levels are neighbours, so values that sum to zero are all zero.")
    return basis


def subtree_basis(graph: sparse.csr_array, roots: np.ndarray) -> sparse.csr_array:
    """Values from their sums over the subtrees of binary trees that follow the ``graph``.

    A constraint on a sum would join every pair of values. But a value is its own subtree's sum less
    those of its two children, and the sum over a connected part is its root's coordinate. The
    children are a level's first child and its next sibling, in a breadth-first search.
    """
    size = graph.shape[0]
    stem = sparse.csr_array((np.ones(len(roots)), (0 * roots, roots)), (1, size))
    joined = sparse.block_array([[graph, stem.T], [stem, None]], format="csr")
    parents = breadth_first_order(joined, size, directed=False)[1][:size]
    levels = np.argsort(parents, stable=True)[: size - len(roots)]
    is_first = np.diff(parents[levels], prepend=-1) != 0
    above = np.where(is_first, parents[levels], np.roll(levels, 1))
    children = sparse.csr_array((np.ones(len(levels)), (above, levels)), (size, size))
    return sparse.eye_array(size, format="csr") - children
