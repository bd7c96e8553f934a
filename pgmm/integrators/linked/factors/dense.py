"""What a factor of the outer effects' curvature can do, and LAPACK's in dense blocks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.linalg import LinAlgError, lapack

from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected
from pgmm.stacks import mirrored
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


def _squares(roots: np.ndarray) -> np.ndarray:
    """Each ``R'R``. LAPACK skips the zeros, which are two thirds of the work."""
    if len(roots) > 1:
        return roots.mT @ roots
    return mirrored(lapack.dlauum(roots[0].T)[0].T)[None]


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
        return self._select(list(map(_squares, self.roots)), links)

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
