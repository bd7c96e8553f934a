"""Cholesky factors of symmetric matrices on a fixed pattern, with their selected inverses.

The pattern is analysed once. A small or full matrix is left to LAPACK, and a large sparse one is
ordered by minimum degree and factored in supernodes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError, lapack

MAX_STORED = 200_000_000  # numbers in a factor: with its inverse, that is 3.2 GB
_SMALL = 200  # rows, up to which a dense factor is as quick, and needs nothing compiled
_FULL = 8  # the whole matrix over the entries in its triangle, up to which it is as good as full
_SOLVED_AT_ONCE = 1 << 22  # numbers in a block of right sides


class TooDense(ValueError):
    def __init__(self, size: int) -> None:
        super().__init__(size)

    def __str__(self) -> str:
        return (
            f"The Cholesky factor of these {self.args[0]:,} linked effects would hold more than "
            f"the limit of {MAX_STORED:,} numbers. Leave out a crossed term, or the levels that "
            "have no rows and no descendants with rows."
        )


class Factor(ABC):
    """``C = L L'``, with the rows of ``L`` in the matrix's own order.

    Attributes
    ----------
    log_pivots : (row,)
        Their sum within a connected part of the matrix is that part's log determinant.
    """

    log_pivots: np.ndarray

    @abstractmethod
    def whiten(self, x: np.ndarray) -> np.ndarray:
        """``L^-1 x``, for (row, n)."""

    @abstractmethod
    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """``L'^-1 noise``, which turns standard normals into draws whose precision is ``C``."""

    def solve(self, x: np.ndarray) -> np.ndarray:
        """``C^-1 x``, for (row, n)."""
        return self.correlate(self.whiten(x))

    @property
    @abstractmethod
    def selected(self) -> np.ndarray:
        """The inverse, at the entries that were analysed."""

    @abstractmethod
    def inverse_at(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Any entries of the inverse."""

    def variances(self, combinations: Any) -> np.ndarray:
        """The diagonal of ``A C^-1 A'``, for a dense or sparse ``A`` (combination, row)."""
        step, parts = max(1, _SOLVED_AT_ONCE // len(self.log_pivots)), [np.zeros(0)]
        for first in range(0, combinations.shape[0], step):
            block = combinations[first : first + step].T
            white = self.whiten(block.toarray() if sparse.issparse(block) else block)
            parts.append(np.einsum("ij,ij->j", white, white))
        return np.concatenate(parts)


class Analysis(ABC):
    """How to factor the matrices that have entries at ``rows`` and ``columns``.

    Those name each entry of the lower triangle once, and include the whole diagonal.

    Attributes
    ----------
    work
        The multiplications in one factorisation.
    """

    work: float

    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        self.rows, self.columns, self.size = rows, columns, size

    def describe(self) -> str:
        kind = "dense" if isinstance(self, DenseAnalysis) else "sparse"
        return f"a {kind} Cholesky factor of {self.size:,} effects"

    @abstractmethod
    def factor(self, entries: np.ndarray) -> Factor:
        """Raises `LinAlgError` unless the matrix is positive definite."""


def analyse(rows: np.ndarray, columns: np.ndarray, size: int) -> Analysis:
    is_dense = size <= _SMALL or _FULL * len(rows) > size**2
    return (DenseAnalysis if is_dense else SparseAnalysis)(rows, columns, size)


class DenseAnalysis(Analysis):
    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        if size**2 > MAX_STORED:
            raise TooDense(size)
        super().__init__(rows, columns, size)
        self.work, self.places = size**3 / 6, columns * size + rows

    def factor(self, entries: np.ndarray) -> DenseFactor:
        return DenseFactor(self, entries)


class DenseFactor(Factor):
    def __init__(self, analysis: DenseAnalysis, entries: np.ndarray) -> None:
        self._places, size = analysis.places, analysis.size
        matrix = np.zeros(size * size)
        matrix[self._places] = entries
        self.root, failure = lapack.dpotrf(matrix.reshape(size, size).T, True, False, True)
        if failure or not np.isfinite(self.root.trace()):
            raise LinAlgError
        self.log_pivots = 2 * np.log(self.root.diagonal())

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return lapack.dtrtrs(self.root, x, lower=True)[0]

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return lapack.dtrtrs(self.root, noise, lower=True, trans=1)[0]

    @cached_property
    def _inverse(self) -> np.ndarray:
        return lapack.dpotri(self.root, lower=True)[0]

    @cached_property
    def selected(self) -> np.ndarray:
        return self._inverse.T.ravel()[self._places]

    def inverse_at(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._inverse[np.maximum(a, b), np.minimum(a, b)]


def _order(graph: sparse.csr_array) -> np.ndarray:
    """Rows that meet very many others would only slow the search for an order, and come last."""
    from pgmm.precision.ordering import minimum_degree

    is_crowded = np.diff(graph.indptr) > 10 * np.sqrt(graph.shape[0])
    kept = np.flatnonzero(~is_crowded)
    rest = graph[kept][:, kept] if is_crowded.any() else graph
    order = minimum_degree(rest.indptr.astype(np.int64), rest.indices.astype(np.int64))
    return np.append(kept[order], np.flatnonzero(is_crowded))


class SparseAnalysis(Analysis):
    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        from pgmm.precision import supernodes  # which imports Numba, as few fits need to

        super().__init__(rows, columns, size)
        is_off = rows != columns
        half = sparse.csr_array((is_off[is_off], (rows[is_off], columns[is_off])), (size, size))
        graph = half + half.T
        adjacency = graph.indptr.astype(np.int64), graph.indices.astype(np.int64)
        self.order = supernodes.postorder(*adjacency, _order(graph))
        self.rank = np.argsort(self.order)
        first, row_start, own = supernodes.find_supernodes(*adjacency, self.order, MAX_STORED // 4)
        widths, heights = np.diff(first), np.diff(row_start)
        if not len(first) or widths @ heights > MAX_STORED:
            raise TooDense(size)
        value_start = np.append(0, np.cumsum(widths * heights))
        owner = np.repeat(np.arange(len(widths)), widths)
        self.nodes = supernodes.Supernodes(first, row_start, own, value_start, owner)
        self.work = float((heights**3.0 - (heights - widths) ** 3.0).sum() / 6)
        self.places, self.diagonal = self.locate(rows, columns), self.locate(*[np.arange(size)] * 2)

    def locate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The places of entries among a factor's values, or -1."""
        from pgmm.precision.supernodes import locate

        return locate(self.nodes, self.rank[a], self.rank[b])

    def factor(self, entries: np.ndarray) -> SparseFactor:
        return SparseFactor(self, entries)


class SparseFactor(Factor):
    def __init__(self, analysis: SparseAnalysis, entries: np.ndarray) -> None:
        from pgmm.precision.supernodes import factorise

        self.analysis, self.values = analysis, np.zeros(analysis.nodes.value_start[-1])
        self.values[analysis.places] = entries
        if not factorise(analysis.nodes, self.values):
            raise LinAlgError
        self.log_pivots = 2 * np.log(self.values[analysis.diagonal])
        if not np.isfinite(self.log_pivots.sum()):
            raise LinAlgError

    def _substituted(self, x: np.ndarray, *directions: bool) -> np.ndarray:
        from pgmm.precision.supernodes import substitute

        ordered = np.ascontiguousarray(x.take(self.analysis.order, axis=0), float)
        for is_forward in directions if x.size else ():
            substitute(self.analysis.nodes, self.values, ordered, is_forward)
        return ordered.take(self.analysis.rank, axis=0)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return self._substituted(x, True)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self._substituted(noise, False)

    def solve(self, x: np.ndarray) -> np.ndarray:
        return self._substituted(x, True, False)

    def _inverted(self) -> np.ndarray:
        from pgmm.precision.supernodes import invert

        invert(self.analysis.nodes, values := self.values.copy())
        return values

    @cached_property
    def selected(self) -> np.ndarray:
        return self._inverted()[self.analysis.places]

    @cached_property
    def _inverse(self) -> np.ndarray:
        """It is as large as the factor, so it is kept only once other entries are asked for."""
        return self._inverted()

    def inverse_at(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        places, size = self.analysis.locate(a, b), self.analysis.size
        result, outside = self._inverse[places], np.flatnonzero(places < 0)
        few, many = sorted((a[outside], b[outside]), key=lambda x: len(np.unique(x)))
        columns, which = np.unique(few, return_inverse=True)
        step = max(1, _SOLVED_AT_ONCE // size)
        for first in range(0, len(columns), step):
            solved = self.solve(1.0 * (np.arange(size)[:, None] == columns[first : first + step]))
            own = which // step == first // step
            result[outside[own]] = solved[many[own], which[own] - first]
        return result
