"""The terms of Kenward and Roger's adjustment, from a working model's cross-products.

With ``A = Z'WZ`` and ``G = L L'``, any product ``Z' V^-1 x`` is ``b - A L (I + L'AL)^-1 L' b`` for
``b = Z'Wx``. So all terms follow from solves with one sparse matrix, at any size.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pgmm.inference.errors.working import Grouping, Working, has_dispersion, observations
from pgmm.integrators.gaussian.kenward_roger import Terms
from pgmm.structure.clusters import Clusters

# A trace takes a solve for each level that is linked to others. Levels times solves stop at this,
# which is exact to 90 linked levels. Past that, levels share a solve with random signs, which
# changes their own hundreds of degrees of freedom by about a percent.
_MOST_PROBED = 8192
_SOLVED = 1e-18  # a squared residual of conjugate gradients, relative to the first
_MAX_ITERATIONS = 1000
_LEAST_INFORMATION = 1e-4  # of the working model, as a share of the likelihood's own


class Precision:
    """``Z' V^-1`` of a working model. Arrays are (member, column of Z, ...)."""

    def __init__(self, working: Working) -> None:
        self.working, self.root = working, _root(working)
        self.transposed = self.root.T
        self.loadings = (working.zz @ self.root).tocsr()
        self.matrix = self.transposed @ self.loadings + sparse.eye_array(self.root.shape[0])
        nested = _without_crossed_links(self.matrix, working.groupings)
        self.factor = splu(nested, permc_spec="NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)
        self.is_exact = nested.nnz == self.matrix.nnz

    def times(self, effects: np.ndarray) -> np.ndarray:
        """``Z' V^-1 Z effects``."""
        products = self.working.zz @ self._flat(effects)
        solved = self._solve(self.transposed @ products)
        return (products - self.loadings @ solved).reshape(effects.shape)

    def of_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """``Z' V^-1 X`` and ``X' V^-1 X``."""
        zx, xx = self.working.zx, self.working.xx
        solved = self._solve(right := self.transposed @ self._flat(zx))
        explained = right.reshape(zx.shape).mT @ solved.reshape(zx.shape)
        return zx - (self.loadings @ solved).reshape(zx.shape), xx - explained

    def _flat(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.root.shape[0], x.size // self.root.shape[0])

    def _solve(self, right: np.ndarray) -> np.ndarray:
        """By conjugate gradients. The factor leaves only the links between crossed groupings."""
        step = self.factor.solve(right)
        if self.is_exact:
            return step
        solution, residual = np.zeros(right.shape), right.copy()
        first = size = np.einsum("ij,ij->j", residual, step)
        for _ in range(_MAX_ITERATIONS):
            product = self.matrix @ step
            length = size / np.einsum("ij,ij->j", step, product).clip(1e-300)
            solution += length * step
            residual -= length * product
            guess, before = self.factor.solve(residual), size
            if ((size := np.einsum("ij,ij->j", residual, guess)) <= _SOLVED * first).all():
                break
            step = guess + size / before.clip(1e-300) * step
        return solution


class Traces:
    """For the ``directions`` in which each grouping's ``G`` can change, and then for V's scale.

    The scale is one of them if the rows' own variance is estimated.
    """

    def __init__(self, working: Working, directions: list[np.ndarray] | None = None) -> None:
        working = working.unrelated()
        self.working, self.groupings = working, working.groupings
        self.directions = working.directions if directions is None else directions
        self.precision = Precision(working) if self.groupings else None

    @cached_property
    def terms(self) -> Terms:
        members, _, size = self.working.zx.shape
        first, second = np.zeros((members, 0, size, size)), np.zeros((members, 0, 0))
        moved = solved = np.zeros((members, 0, 0, size))
        if self.precision:
            moved = self._changed(self._loadings)
            solved = self.precision.times(moved)
            first = np.moveaxis(moved, 1, -1) @ self._loadings[:, None]
            second = _by_direction(moved) @ _by_direction(solved).mT
        traces, count = self._squares, first.shape[1]

        def weighted(weights: np.ndarray) -> np.ndarray:
            own = weights[:, :count, :count]
            shape = members, moved.shape[1] * count, size
            products = first[:, :count] @ np.einsum("mab,mbij->maij", own, first[:, :count])
            return (own[:, None] @ moved).reshape(shape).mT @ solved.reshape(shape) - products.sum(
                1
            )

        if has_dispersion(self.working.structure):
            traces = _bordered(traces, self.sums, observations(self.working.structure))
            second = _bordered(second, np.einsum("maii->ma", first), size)
            first = np.hstack([first, np.broadcast_to(np.eye(size), (members, 1, size, size))])
        return Terms(first, traces, second, weighted)

    @cached_property
    def _loadings(self) -> np.ndarray:
        """``Z' V^-1 X``, for the nearest columns ``X`` whose information is the identity."""
        assert self.precision
        found, information = self.precision.of_coefficients()
        values, vectors = np.linalg.eigh(information)
        scales = np.abs(values).clip(_LEAST_INFORMATION) ** -0.5
        return found @ (vectors * scales[:, None] @ vectors.mT)

    def _changed(self, effects: np.ndarray) -> np.ndarray:
        """Each change in ``G`` times the effects: (member, column of Z, direction, axis)."""
        parts = (
            np.moveaxis(changes[:, :, None] @ x.part(effects)[:, None], 1, 3)
            for x, changes in zip(self.groupings, self.directions, strict=True)
        )
        return np.hstack([x.reshape(len(x), x.shape[1] * x.shape[2], *x.shape[3:]) for x in parts])

    @cached_property
    def _probed(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each grouping, its signs (level, probe), and ``Z' V^-1 Z`` times them.

        The latter is (member, column of Z, covariate, probe).
        """
        found = []
        for x in self.groupings:
            assert self.precision
            signs = _signs(x, self.working.structure.clusters)
            probes = np.zeros((*self.working.zx.shape[:2], x.width, signs.shape[1]))
            columns = np.einsum("lp,jk->ljkp", signs, np.eye(x.width))
            probes[:, x.columns] = columns.reshape(-1, *probes.shape[2:])
            found.append((signs, self.precision.times(probes)))
        return found

    @cached_property
    def sums(self) -> np.ndarray:
        """``tr(V^-1 V_a)``: (member, direction)."""
        total = np.zeros(self._squares.shape[:2])
        for x, changes, (signs, found) in zip(
            self.groupings, self.directions, self._probed, strict=True
        ):
            total += np.einsum(
                "majk,mjk->ma", changes, np.einsum("mljkp,lp->mjk", x.part(found), signs)
            )
        return total

    @cached_property
    def _squares(self) -> np.ndarray:
        """``tr(V^-1 V_a V^-1 V_b)``. A pair of groupings is probed by the one with fewer levels."""
        members, count = (
            self.directions[0].shape[:2] if self.groupings else (len(self.working.zx), 0)
        )
        total = np.zeros((members, count, count))
        for i, (coarse, (_, found)) in enumerate(zip(self.groupings, self._probed, strict=True)):
            for j, fine in enumerate(self.groupings[: i + 1]):
                rows = np.moveaxis(fine.part(found), 1, 3).reshape(
                    members, fine.width * coarse.width, -1
                )
                shape = members, fine.width, coarse.width, fine.width, coarse.width
                pairs = (rows @ rows.mT).reshape(shape).swapaxes(2, 3)
                left, right = (
                    self.directions[k].reshape(members, count, self.groupings[k].width ** 2)
                    for k in (j, i)
                )
                part = left @ pairs.reshape(members, fine.width**2, -1) @ right.mT
                total += part if i == j else part + part.mT
        return total


def _by_direction(x: np.ndarray) -> np.ndarray:
    """(member, direction, all else) from (member, column of Z, direction, axis)."""
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _bordered(matrices: np.ndarray, border: np.ndarray, corner: float) -> np.ndarray:
    result = np.full((len(matrices), border.shape[1] + 1, border.shape[1] + 1), float(corner))
    result[:, :-1, :-1], result[:, :-1, -1], result[:, -1, :-1] = matrices, border, border
    return result


def _signs(grouping: Grouping, clusters: Clusters) -> np.ndarray:
    """(level, probe), with one entry in each row. Levels of different clusters never meet."""
    if clusters.dimension <= grouping.width and not grouping.related:
        return np.ones((grouping.levels, 1))
    slots = Clusters.from_labels(clusters.of[grouping.effects], np.ones(grouping.levels, bool))
    count = min(slots.dimension, -(-_MOST_PROBED // grouping.levels))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], grouping.levels)
    return signs[:, None] * (slots.slot[:, None] % count == np.arange(count))


def _root(working: Working) -> Any:
    """``L``, with a small block for each member and level."""
    members, size = working.zx.shape[:2]
    entries, columns, widths = [], [], []
    for x, covariance in zip(working.groupings, working.covariances, strict=True):
        values, vectors = np.linalg.eigh(covariance)
        root = vectors * np.sqrt(values.clip(0))[:, None]
        entries.append(np.tile(root.reshape(members, -1), x.levels))
        own = np.arange(x.columns.start, x.columns.stop).reshape(x.levels, x.width)
        columns.append(own.repeat(x.width, axis=0).ravel())
        widths.append(np.full(own.size, x.width))
    indices = np.concatenate(columns) + size * np.arange(members)[:, None]
    starts = np.append(0, np.tile(np.concatenate(widths), members).cumsum())
    shape = members * size, members * size
    return sparse.csr_array((np.hstack(entries).ravel(), indices.ravel(), starts), shape)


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
