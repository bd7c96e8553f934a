"""Products with ``Z' V^-1`` in a working model.

With ``A = Z'WZ`` and ``G = L L'``, ``Z' V^-1 x`` is ``b - A L (I + L'AL)^-1 L' b`` for
``b = Z'Wx``. Arrays are (member, column of Z, ...).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pgmm.inference.errors.cross_products import block_diagonal
from pgmm.inference.errors.groupings import Grouping
from pgmm.inference.errors.working import Working
from pgmm.stacks import times, whiten

_SOLVED = 1e-16  # a squared residual of conjugate gradients, relative to the first
_MAX_ITERATIONS = 1000


def precision_of(working: Working) -> Independent | Linked:
    (first, *others), products = working.groupings, working.products
    return (
        Linked(working) if others or first.related or products.has_links else Independent(working)
    )


class Independent:
    """For one grouping whose levels share no row, so that every matrix is a stack of small ones."""

    def __init__(self, working: Working) -> None:
        (self.own,), (root,) = working.products.own, _roots(working)
        self.zx, self.xx = working.products.zx, working.products.xx
        matrices = times(root.mT, times(self.own, root)) + np.eye(root.shape[-1])
        self.half = times(whiten(matrices), root.mT)  # whose square is L (I + L'AL)^-1 L'
        self.loadings = times(self.own, self.half.mT)

    def times(self, effects: np.ndarray) -> np.ndarray:
        """``Z' V^-1 Z effects``."""
        matrices = self.own - times(self.loadings, self.loadings.mT)
        return times(matrices, self._by_level(effects)).reshape(effects.shape)

    def of_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """``Z' V^-1 X`` and ``X' V^-1 X``."""
        white = times(self.half, self._by_level(self.zx))
        explained, white = (x.reshape(self.zx.shape) for x in (times(self.loadings, white), white))
        return self.zx - explained, self.xx - white.mT @ white

    def _by_level(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(*self.own.shape[:3], x[0, 0].size)


class Linked:
    """For any groupings, by solves with one sparse matrix."""

    def __init__(self, working: Working) -> None:
        (self.zz, self.zx), self.xx = _unrelated(working), working.products.xx
        pairs = zip(_roots(working), working.groupings, strict=True)
        self.root = block_diagonal([root.repeat(x.levels, axis=1) for root, x in pairs])
        self.transposed = self.root.T
        self.loadings = (self.zz @ self.root).tocsr()
        self.matrix = self.transposed @ self.loadings + sparse.eye_array(self.root.shape[0])
        nested = _without_crossed_links(self.matrix, working.groupings)
        self._solve_nested = _solver(nested)
        self.is_exact = nested.nnz == self.matrix.nnz

    def times(self, effects: np.ndarray) -> np.ndarray:
        """``Z' V^-1 Z effects``."""
        products = self.zz @ self._flat(effects)
        solved = self._solve(self.transposed @ products)
        return (products - self.loadings @ solved).reshape(effects.shape)

    def of_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """``Z' V^-1 X`` and ``X' V^-1 X``."""
        zx, xx = self.zx, self.xx
        solved = self._solve(right := self.transposed @ self._flat(zx))
        explained = right.reshape(zx.shape).mT @ solved.reshape(zx.shape)
        return zx - (self.loadings @ solved).reshape(zx.shape), xx - explained

    def _flat(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.root.shape[0], x.size // self.root.shape[0])

    def _solve(self, right: np.ndarray) -> np.ndarray:
        """By conjugate gradients. The factor leaves only the links between crossed groupings."""
        step = self._solve_nested(right)
        if self.is_exact:
            return step
        solution, residual = np.zeros(right.shape), right.copy()
        first = size = np.einsum("ij,ij->j", residual, step)
        for _ in range(_MAX_ITERATIONS):
            product = self.matrix @ step
            length = size / np.einsum("ij,ij->j", step, product).clip(1e-300)
            solution += length * step
            residual -= length * product
            guess, before = self._solve_nested(residual), size
            if ((size := np.einsum("ij,ij->j", residual, guess)) <= _SOLVED * first).all():
                break
            step = guess + size / before.clip(1e-300) * step
        return solution


def _solver(matrix: Any) -> Callable[[np.ndarray], np.ndarray]:
    """For a matrix whose factor has no fill. That of crossed intercepts is diagonal."""
    if matrix.nnz == matrix.shape[0]:
        inverse = 1 / matrix.diagonal()[:, None]
        return lambda right: inverse * right
    return splu(matrix, permc_spec="NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1).solve


def _roots(working: Working) -> list[np.ndarray]:
    """Each grouping's ``L``: (member, 1, covariate, covariate)."""
    spectra = map(np.linalg.eigh, working.covariances)
    return [(vectors * np.sqrt(values.clip(0))[:, None])[:, None] for values, vectors in spectra]


def _unrelated(working: Working) -> tuple[Any, np.ndarray]:
    """``Z'WZ`` and ``Z'WX``, with ``Z`` times the root of each known covariance between levels."""
    zz, zx, unit = working.products.zz, working.products.zx, sparse.eye_array
    if not any(x.related for x in working.groupings):
        return zz, zx
    (inputs,) = working.structure.inputs(working.thetas)  # such a model is fitted by itself
    roots = [
        sparse.kron(x.related.root(inputs) if x.related else unit(x.levels), unit(x.width))
        for x in working.groupings
    ]
    root = sparse.block_diag(roots, format="csr")
    return sparse.csr_array(root.T @ zz @ root), (root.T @ zx[0])[None]


def _without_crossed_links(matrix: Any, groupings: tuple[Grouping, ...]) -> Any:
    """The links within each chain of nested groupings, whose factor has no fill."""
    if len(groupings) == 1:
        return matrix.tocsc()
    entries = matrix.tocoo()
    owner = np.repeat(np.arange(len(groupings)), [x.levels * x.width for x in groupings])
    of_row, of_column = (owner[at % len(owner)] for at in entries.coords)
    chain = np.arange(len(groupings))
    for coarse, grouping in enumerate(groupings):
        for fine in {chain[i]: i for i in range(coarse)}.values():  # the last of each chain
            rows = entries.row[(of_row == fine) & (of_column == coarse)]
            if np.bincount(rows).max(initial=0) <= grouping.width:
                chain[coarse] = chain[fine]
                break
    is_kept = chain[of_row] == chain[of_column]
    places = entries.row[is_kept], entries.col[is_kept]
    return sparse.csc_array((entries.data[is_kept], places), matrix.shape)
