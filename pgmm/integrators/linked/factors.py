"""Cholesky factors of the outer effects' curvature: in dense blocks, or sparse."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import LinAlgError, lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spsolve_triangular

from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected
from pgmm.structure.clusters import Clusters

_OWN_CALL = 24  # the size from which a matrix is worth a call of LAPACK to itself


class Factor(Protocol):
    """A positive definite curvature. Making or using one that is not raises `LinAlgError`."""

    @property
    def log_pivots(self) -> np.ndarray:
        """(effect,), whose sum within a block is its log determinant."""

    @property
    def mcse(self) -> float:
        """The Monte Carlo error of the whole log determinant."""

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The inverse times (effect, n)."""

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Standard normal (effect, n) as draws whose covariance is the inverse."""

    def inverse(self, links: np.ndarray) -> Selected:
        """The inverse, for a ``Y`` with these ``links``."""


def inverse_roots(matrices: np.ndarray) -> np.ndarray:
    """The inverse of each lower Cholesky factor, from the lower triangles (matrix, size, size)."""
    count, size, _ = matrices.shape
    if size == 1:
        if not matrices.min() > 0:
            raise LinAlgError
        return 1 / np.sqrt(matrices)
    if size < _OWN_CALL and count > 1:
        return np.linalg.inv(np.linalg.cholesky(matrices))
    for matrix in matrices:  # LAPACK sees the transpose, and works in place
        _, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
        if failed or lapack.dtrtri(matrix.T, overwrite_c=True)[1]:
            raise LinAlgError
    return matrices


@dataclass(frozen=True)
class _Stack:
    """Blocks of like size: their ``members`` (block, slot), and their place in the flat storage."""

    members: np.ndarray
    place: slice

    def view(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.place].reshape(*self.members.shape, -1)


class DenseLayout:
    """The blocks as stacks of dense matrices, end to end. An empty slot has a one on the diagonal.

    The entry for two effects of a block lies at ``rows[a] + columns[b]``.
    """

    def __init__(self, pattern: Pattern) -> None:
        n = pattern.size
        blocks = Clusters.from_labels(pattern.block, np.ones(n, bool))
        sizes = np.bincount(blocks.of)
        classes = np.ceil(2 * np.log2(sizes))  # so that padding no more than doubles a block
        self.stacks, self.length, rows, padding = [], 0, np.empty(n, np.int64), []
        for size_class in np.unique(classes):
            chosen = classes == size_class
            own, size = np.flatnonzero(chosen[blocks.of]), sizes[chosen].max()
            members = np.full((chosen.sum(), size), n)
            number = (np.cumsum(chosen) - 1)[blocks.of[own]]
            members[number, blocks.slot[own]] = own
            rows[own] = self.length + (number * size + blocks.slot[own]) * size
            empty = np.flatnonzero(members == n)
            padding.append(self.length + empty * size + empty % size)
            self.stacks.append(
                _Stack(members, slice(self.length, self.length + members.size * size))
            )
            self.length += members.size * size
        self.padding = np.concatenate(padding)
        self.entries = rows[pattern.row] + blocks.slot[pattern.column]
        self.links = rows[pattern.links.linked], blocks.slot[pattern.links.linked]


class Dense:
    """``C^-1 = R'R`` in each block, with ``R`` lower triangular."""

    mcse = 0.0

    def __init__(self, curvature: Curvature) -> None:
        self.pattern = pattern = curvature.pattern
        self.layout = layout = pattern.derived(DenseLayout)
        flat = np.zeros(layout.length)
        flat[layout.padding], flat[layout.entries] = 1, curvature.entries
        pattern.links.subtract_gram(curvature.links, flat, *layout.links)
        self.roots = [inverse_roots(stack.view(flat)) for stack in layout.stacks]

    def _split(self, x: np.ndarray) -> list[np.ndarray]:
        padded = np.concatenate([x, np.zeros_like(x[:1])])
        return [padded[stack.members] for stack in self.layout.stacks]

    def _join(self, parts: list[np.ndarray]) -> np.ndarray:
        whole = np.empty((self.pattern.size + 1, *parts[0].shape[2:]))
        for stack, part in zip(self.layout.stacks, parts, strict=True):
            whole[stack.members] = part
        return whole[:-1]

    @cached_property
    def log_pivots(self) -> np.ndarray:
        return -2 * np.log(self._join([root.diagonal(0, 1, 2) for root in self.roots]))

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self._join(
            [r.mT @ (r @ x) for r, x in zip(self.roots, self._split(right), strict=True)]
        )

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self._join([r.mT @ z for r, z in zip(self.roots, self._split(noise), strict=True)])

    def inverse(self, links: np.ndarray) -> Selected:
        return self._select([root.mT @ root for root in self.roots], links)

    def draws_vjp(self, noise: np.ndarray, of_draws: np.ndarray, links: np.ndarray) -> Selected:
        """The ``N`` by which ``of_draws : correlate(noise) - log det C / 2`` changes by
        ``-N : dC / 2``. Without draws it is the inverse.
        """
        matrices = []
        for root, z, x in zip(self.roots, self._split(noise), self._split(of_draws), strict=True):
            # dR = -tril(R dC R') R, with the diagonal of the triangle halved.
            lower = np.tril(z @ (root @ x).mT) + np.eye(root.shape[1])
            matrices.append(root.mT @ (lower + np.tril(lower, -1).mT) @ root)
        return self._select(matrices, links)

    def _select(self, matrices: list[np.ndarray], links: np.ndarray) -> Selected:
        flat = matrices[0].ravel() if len(matrices) == 1 else np.concatenate(matrices, axis=None)
        products = self.pattern.links.times_matrix(links, flat, *self.layout.links)
        return Selected(flat[self.layout.entries], products)


class SparseLayout:
    """The pattern of the whole curvature, and each inner cluster's own square of links in it."""

    def __init__(self, pattern: Pattern) -> None:
        n, starts, linked = pattern.size, pattern.links.starts, pattern.links.linked
        first, widths = starts[pattern.link_cluster], np.diff(starts)[pattern.link_cluster]
        self.links = np.cumsum(widths) - widths, np.arange(len(linked)) - first
        a = np.repeat(linked, widths)
        b = linked[np.arange(len(a)) + np.repeat(first - self.links[0], widths)]
        wanted = [pattern.row * n + pattern.column, np.maximum(a, b) * n + np.minimum(a, b)]
        keys, places = np.unique(np.concatenate(wanted), return_inverse=True)
        self.entries, self.squares = np.split(places, [len(pattern.row)])
        self.row, self.column = np.divmod(keys, n)
        self.starts = np.searchsorted(self.row, np.arange(n + 1))

    def upper(self, entries: np.ndarray) -> sparse.csc_matrix:
        return sparse.csc_matrix((entries, self.column, self.starts), (len(self.starts) - 1,) * 2)

    @cached_property
    def work(self) -> float:
        """The multiplications in a banded factorisation, which QDLDL's ordering usually beats."""
        upper, n = self.upper(np.ones(len(self.row))), len(self.starts) - 1
        order = reverse_cuthill_mckee(upper + upper.T, symmetric_mode=True)
        a, b = np.argsort(order)[[self.row, self.column]]
        first = np.arange(n)
        np.minimum.at(first, np.maximum(a, b), np.minimum(a, b))
        heights = np.cumsum(np.bincount(first, minlength=n) - 1.0)
        return float(heights @ heights / 2)


class Sparse:
    """``(I + L) D (I + L)'`` in QDLDL's minimum-degree order."""

    mcse = 0.0

    def __init__(self, curvature: Curvature) -> None:
        self.pattern = pattern = curvature.pattern
        self.layout = layout = pattern.derived(SparseLayout)
        squares = np.zeros(len(layout.squares))
        pattern.links.subtract_gram(curvature.links, squares, *layout.links)
        entries = np.bincount(layout.squares, squares, len(layout.row)).astype(float)
        entries[layout.entries] += curvature.entries
        try:
            solver = qdldl.Solver(layout.upper(entries), upper=True)
        except RuntimeError:  # a pivot of zero
            raise LinAlgError from None
        self._lower, self._pivots, self._order = solver.factors()
        if not self._pivots.min() > 0:
            raise LinAlgError
        self._rank = np.argsort(self._order)
        self.log_pivots = np.log(self._pivots[self._rank])

    def _backward(self, x: np.ndarray) -> np.ndarray:
        return spsolve_triangular(self._lower.T, x, lower=False, unit_diagonal=True)[self._rank]

    def solve(self, right: np.ndarray) -> np.ndarray:
        forward = spsolve_triangular(self._lower, right[self._order], unit_diagonal=True)
        return self._backward(forward / self._pivots[:, None])

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self._backward(noise[self._order] / np.sqrt(self._pivots)[:, None])

    def inverse(self, links: np.ndarray) -> Selected:
        from pgmm.integrators.linked.takahashi import selected_inverse  # Numba is slow to import

        layout, lower, n = self.layout, self._lower, self.pattern.size
        a, b = np.sort(self._rank[[layout.row, layout.column]], axis=0)
        stored = np.repeat(np.arange(n), np.diff(lower.indptr)) * n + lower.indices
        places = np.where(a == b, len(stored) + a, np.searchsorted(stored, a * n + b))
        entries = selected_inverse(lower.indptr, lower.indices, lower.data, self._pivots)[places]
        products = self.pattern.links.times_matrix(links, entries[layout.squares], *layout.links)
        return Selected(entries[layout.entries], products)
