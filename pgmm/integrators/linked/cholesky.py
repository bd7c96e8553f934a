"""Cholesky factors of the effects' sparse precision matrix, and entries of its inverse.

A symmetric matrix is the vector of its ``entries`` on a `Pattern`. QDLDL factors any pattern. Where
two factors are crossed, eliminating the larger leaves a dense matrix, which goes to LAPACK.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import combinations
from typing import Any, Protocol

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import LinAlgError, lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spsolve_triangular

from pgmm.structure.clusters import Clusters, components
from pgmm.structure.structure import Structure

MAX_BORDER = 4000  # effects in the dense block
MAX_WORK = 4e9  # multiplications in one sparse factorisation
MAX_BLOCK = 4  # effects in a block of the leading diagonal
_DENSE_GAIN = 30  # about how many multiplications LAPACK does in the time of a sparse one
_CHUNK = 1 << 22  # numbers in a temporary dense array


class Pattern:
    """Where effects meet in a row: the lower triangle, row by row, with the whole diagonal.

    ``inner`` are the largest variables that fall into small clusters once the ``border`` is known.
    """

    def __init__(self, structure: Structure) -> None:
        n = self.size = structure.effects.size
        links = [self.key(a, b) for t in structure.terms for a, b in combinations(t.effects, 2)]
        keys = np.sort(np.concatenate([np.arange(n) * (n + 1), *links]))
        self.keys = keys[np.diff(keys, prepend=-1) > 0]  # np.unique hashes, which is far slower
        self.row, self.column = np.divmod(self.keys, n)
        self.diagonal = np.flatnonzero(self.row == self.column)
        chosen = np.zeros(n, bool)
        self.inner = Clusters(np.full(n, -1), np.full(n, -1), 0, 0)
        for at in sorted(structure.effects.slices.values(), key=lambda at: at.start - at.stop):
            chosen[at] = True
            found = components(structure.terms, chosen)
            if found.dimension <= MAX_BLOCK:
                self.inner = found
            else:
                chosen[at] = False
        self.border = np.flatnonzero(~chosen)
        self._within = np.flatnonzero(chosen[self.row] & chosen[self.column])

    def key(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.maximum(a, b).astype(np.int64) * self.size + np.minimum(a, b)

    def find(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The places of these pairs among the entries. An absent pair's is one past the last."""
        keys = self.key(a, b)
        at = np.searchsorted(self.keys, keys)
        return np.where(self.keys.take(at, mode="clip") == keys, at, len(self.keys))

    def matrix(self, entries: np.ndarray) -> sparse.csr_array:
        half = np.where(self.row == self.column, 0.5, 1) * entries
        lower = sparse.csr_array((half, (self.row, self.column)), (self.size, self.size))
        return lower + lower.T

    @cached_property
    def in_blocks(self) -> tuple[np.ndarray, ...]:
        """The entries between inner effects: their places, their cluster and their two slots."""
        a, b, inner = self.row[self._within], self.column[self._within], self.inner
        return self._within, inner.of[a], inner.slot[a], inner.slot[b]

    def whiteners(self, entries: np.ndarray) -> np.ndarray:
        """The inverse Cholesky factor of each inner cluster's block: (cluster, slot, slot)."""
        at, cluster, i, j = self.in_blocks
        if self.inner.dimension == 1 and entries[at].min() > 0:
            return 1 / np.sqrt(entries[at, None, None])
        blocks = np.tile(np.eye(self.inner.dimension), (self.inner.count, 1, 1))
        blocks[cluster, i, j] = entries[at]
        return np.linalg.inv(np.linalg.cholesky(blocks))

    @cached_property
    def work(self) -> float:
        """The multiplications in a banded factorisation, which QDLDL's ordering usually beats."""
        order = reverse_cuthill_mckee(self.matrix(np.ones(len(self.keys))), symmetric_mode=True)
        a, b = np.argsort(order)[[self.row, self.column]]
        first = np.arange(self.size)
        np.minimum.at(first, np.maximum(a, b), np.minimum(a, b))
        heights = np.cumsum(np.bincount(first, minlength=self.size) - 1.0)
        return float(heights @ heights / 2)

    @property
    def is_bordered(self) -> bool:
        m = len(self.border)
        return 0 < m <= MAX_BORDER and (m <= 64 or m**3 / 6 < _DENSE_GAIN * self.work)

    def factoriser(self) -> Callable[[np.ndarray], Factor]:
        """Factors entries, or raises `LinAlgError`. A factor is valid until the next is made."""
        return Bordered(self) if self.is_bordered else General(self)


class Factor(Protocol):
    """A positive definite matrix. ``log_pivots`` (effect,) sum to its log determinant."""

    log_pivots: np.ndarray

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The inverse times (effect, n)."""

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Standard normal (effect, n) as draws whose covariance is the inverse."""

    def inverse(self) -> np.ndarray:
        """The entries of the inverse on the pattern."""


class General:
    """``(I + L) D (I + L)'`` in QDLDL's minimum-degree order."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, n = pattern, pattern.size
        dominant = np.where(pattern.row == pattern.column, float(n), -1.0)
        self._upper = sparse.csc_matrix((dominant, (pattern.column, pattern.row)), (n, n))
        self._solver = qdldl.Solver(self._upper, upper=True)
        lower, _, self._order = self._solver.factors()
        self._rank = np.argsort(self._order)
        a, b = np.sort(self._rank[[pattern.row, pattern.column]], axis=0)
        stored = np.repeat(np.arange(n), np.diff(lower.indptr)) * n + lower.indices
        self._places = np.where(a == b, len(stored) + a, np.searchsorted(stored, a * n + b))

    def __call__(self, entries: np.ndarray) -> General:
        self._upper.data[:] = entries
        self._solver.update(self._upper, upper=True)
        self._lower, self._pivots, _ = self._solver.factors()
        if not self._pivots.min() > 0:
            raise LinAlgError
        self.log_pivots = np.log(self._pivots[self._rank])
        return self

    def solve(self, right: np.ndarray) -> np.ndarray:
        return np.column_stack([self._solver.solve(column) for column in right.T])

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        scaled = noise[self._order] / np.sqrt(self._pivots)[:, None]
        found = spsolve_triangular(self._lower.T, scaled, lower=False, unit_diagonal=True)
        return found[self._rank]

    def inverse(self) -> np.ndarray:
        from pgmm.integrators.linked.takahashi import selected_inverse  # Numba is slow to import

        lower = self._lower
        return selected_inverse(lower.indptr, lower.indices, lower.data, self._pivots)[self._places]


class Bordered:
    """``[[A, C], [C', B]]`` with ``A`` block diagonal.

    With ``A^-1 = R'R`` and ``Y = RC``, the Schur complement ``B - Y'Y`` is factored densely.
    ``Y`` is stored by links, each between one inner cluster and one effect of the border.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, inner, m = pattern, pattern.inner, len(pattern.border)
        d, row, column = inner.dimension, pattern.row, pattern.column
        self._shape = inner.count * d, m
        self._place = inner.of * d + inner.slot  # with the border after the padded blocks
        self._place[pattern.border] = self._shape[0] + np.arange(m)
        a, b = np.sort(self._place[[row, column]], axis=0) - self._shape[0]
        corner, edge = np.flatnonzero(a >= 0), np.flatnonzero((a < 0) & (b >= 0))
        self._corner = corner, (b[corner], a[corner])
        cluster, slot = np.divmod(a[edge] + self._shape[0], d)
        links, link = np.unique(cluster * m + b[edge], return_inverse=True)
        self._edge = edge, link * d + slot
        self._cluster = links // m
        self._cells = (
            ((self._cluster * d)[:, None] + np.arange(d)) * m + links[:, None] % m
        ).ravel()
        self._is_dense = np.prod(self._shape) <= 6 * len(self._cells) + 10_000

    def __call__(self, entries: np.ndarray) -> Bordered:
        m, d = self._shape[1], self.pattern.inner.dimension
        self._roots = self.pattern.whiteners(entries)
        links = np.zeros(len(self._cells))
        links[self._edge[1]] = entries[self._edge[0]]
        links = np.einsum("lij,lj->li", self._roots[self._cluster], links.reshape(-1, max(d, 1)))
        self._y: Any
        if self._is_dense:
            self._y = np.zeros(self._shape)
            self._y.ravel()[self._cells] = links.ravel()
            schur = -(self._y.T @ self._y)
        else:
            self._y = sparse.csr_array((links.ravel(), np.divmod(self._cells, m)), self._shape)
            schur = (-(self._y.T @ self._y)).toarray(order="F")
        schur[self._corner[1]] += entries[self._corner[0]]
        self._lower, failed = lapack.dpotrf(schur, lower=True, overwrite_a=True)
        if failed:
            raise LinAlgError
        roots = [1 / np.einsum("cii->ci", self._roots).ravel(), self._lower.diagonal()]
        self.log_pivots = 2 * np.log(np.concatenate(roots))[self._place]
        return self

    def _whiten(self, x: np.ndarray, transposed: bool = False) -> np.ndarray:
        blocks = x.reshape(*self._roots.shape[:2], x.shape[1])
        subscripts = "cji,cjn->cin" if transposed else "cij,cjn->cin"
        return np.einsum(subscripts, self._roots, blocks).reshape(x.shape)

    def _split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.zeros((sum(self._shape), x.shape[1]))
        padded[self._place] = x
        return padded[: self._shape[0]], padded[self._shape[0] :]

    def _back(self, head: np.ndarray, tail: np.ndarray) -> np.ndarray:
        return np.concatenate([self._whiten(head - self._y @ tail, True), tail])[self._place]

    def solve(self, right: np.ndarray) -> np.ndarray:
        head, tail = self._split(right)
        head = self._whiten(head)
        return self._back(head, lapack.dpotrs(self._lower, tail - self._y.T @ head, lower=True)[0])

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        head, tail = self._split(noise)
        return self._back(head, lapack.dtrtrs(self._lower, tail, lower=True, trans=1)[0])

    def inverse(self) -> np.ndarray:
        (n, m), d = self._shape, max(self.pattern.inner.dimension, 1)
        corner = lapack.dpotri(self._lower, lower=True)[0].T
        corner = corner + corner.T  # LAPACK leaves one triangle zero
        corner.flat[:: m + 1] /= 2
        result = np.empty(len(self.pattern.keys))
        result[self._corner[0]] = corner[self._corner[1]]
        if not n:
            return result
        step, parts = max(1, _CHUNK // m // d), []
        for first in range(0, n // d, step):
            cells = self._cells[slice(*d * np.searchsorted(self._cluster, [first, first + step]))]
            parts.append(
                (self._y[first * d : (first + step) * d] @ corner).take(cells - first * d * m)
            )
        spread = np.concatenate(parts).reshape(-1, d)  # Y (B - Y'Y)^-1, by link
        y = self._y.take(self._cells) if self._is_dense else self._y[np.divmod(self._cells, m)]
        y, blocks = y.reshape(-1, d), np.empty(self._roots.shape)
        for i, j in np.ndindex(d, d):
            blocks[:, i, j] = (i == j) + np.bincount(self._cluster, spread[:, i] * y[:, j], n // d)
        at, cluster, *slots = self.pattern.in_blocks
        result[at] = (self._roots.mT @ blocks @ self._roots)[cluster, *slots]
        edge = np.einsum("lji,lj->li", self._roots[self._cluster], spread)
        result[self._edge[0]] = -edge.take(self._edge[1])
        return result
