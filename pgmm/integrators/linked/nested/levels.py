"""Two nested levels laid out for the kernel: inner clusters in lanes, given their outer effects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.linked.factors.dense import Factor
from pgmm.integrators.linked.outer.density import Point
from pgmm.integrators.sums import Sums
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows.kernel import Kernel
from pgmm.kernel.rows.packs import Packs
from pgmm.kernel.sparse.triplets import Triplets
from pgmm.structure.structure import Structure

_BATCH = 1 << 21  # numbers in the largest array for a run of outer points


@dataclass(frozen=True)
class Outer:
    """The outer frames at the joint mode, in which a point has coordinates ``z``.

    Under Laplace's Gaussian, the mean of the effects given ``z`` is ``mode + loadings @ z``. The
    outer effects' own loadings are the frame's ``scale`` (cluster, slot, slot).
    """

    mode: Point
    factor: Factor
    loadings: np.ndarray
    scale: np.ndarray
    inputs: np.ndarray  # with room for the derivatives in the outer effects
    sums: dict[tuple[bytes, ...], Any] = field(default_factory=dict)  # by the rules, as found


class Levels:
    """An outer cluster is one of the structure's. Each holds at least one inner cluster.

    Attributes
    ----------
    outer, inner : (cluster, slot)
        The effect in each slot. An empty slot holds the number of effects, and a standard normal.
    parent
        Each inner cluster's outer one.
    """

    def __init__(self, structure: Structure) -> None:
        assert structure.nesting is not None
        outer, inner, of = structure.nesting.outer, structure.nesting.inner, structure.clusters.of
        self.of, self.size, self.count = of, len(of), structure.cluster_count
        self.is_inner = own = inner.of >= 0
        parent = np.zeros(inner.count, int)
        parent[inner.of[own]] = of[own]
        self.parent = np.concatenate([parent, np.setdiff1d(np.arange(self.count), parent)])
        self.outer = np.full((self.count, outer.dimension), self.size)
        self.outer[of[~own], outer.slot[~own]] = np.flatnonzero(~own)
        self.inner = np.full((len(self.parent), inner.dimension), self.size)
        self.inner[inner.of[own], inner.slot[own]] = np.flatnonzero(own)
        # Rows without an inner effect join the first inner cluster of their outer one.
        first, owners = np.unique(self.parent, return_index=True)[1], []
        for term in structure.terms:
            held = np.max([np.full(term.size, -1), *(inner.of[e] for e in term.effects)], axis=0)
            owners.append(np.where(held < 0, first[structure.cluster_of(term)], held))
        slots = np.where(own, inner.slot, inner.dimension + outer.slot)
        filled, scalars = self.inner < self.size, structure.inputs.scalars
        self.kernel = Kernel(
            Packs(structure.terms, owners, slots, filled, scalars, outer.dimension)
        )
        self._sums = Sums(self.parent, self.count)
        self._score_sums = self._sums_of_lanes(structure.inputs.size + outer.dimension)

    def _sums_of_lanes(self, width: int) -> Triplets:
        """From (pack, n, lane) to (outer, n), both flat."""
        packs = self.kernel.packs
        places = packs.collect(np.arange(packs.cluster.size * width).reshape(-1, width, LANES))
        totals = self.parent[:, None] * width + np.arange(width)
        return Triplets(np.ones(places.size), totals.ravel(), places.ravel(), self.count * width)

    def frame(self, mode: Point, factor: Factor) -> Outer:
        d = self.outer.shape[1]
        units = np.zeros((self.size + 1, d))
        units[self.outer, np.arange(d)] = 1  # the clusters are independent, so they share a solve
        columns = np.vstack([factor.solve(units[:-1]), np.zeros(d)])
        scale = np.linalg.cholesky(
            columns[self.outer] + np.eye(d) * (self.outer == self.size)[..., None]
        )
        loadings = np.einsum("eij,ej->ei", np.linalg.inv(scale)[self.of], columns[:-1])
        return Outer(mode, factor, loadings, scale, np.append(mode.map.inputs, np.zeros(d))[None])

    def means(self, outer: Outer, z: np.ndarray) -> np.ndarray:
        """(point, effect and an empty slot) from (point, cluster, slot)."""
        means = np.zeros((len(z), self.size + 1))
        means[:, :-1] = outer.mode.effects + np.einsum("ej,kej->ke", outer.loadings, z[:, self.of])
        return means

    def runs(
        self, outer: Outer, z: np.ndarray, tolerance: float
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Runs of the points ``z``, each with its outer effects and its inner frames, in lanes."""
        kernel, cluster = self.kernel, self.kernel.packs.cluster
        width = kernel.form.frame
        step = max(1, _BATCH // (cluster.size * max(width, outer.inputs.size)))
        inner, given = self.inner[cluster].mT, self.outer[self.parent[cluster]].mT
        for first in range(0, len(z), step):
            at = slice(first, first + step)
            means = self.means(outer, z[at])
            start = np.zeros((len(means), len(cluster), width, cluster.shape[1]))
            start[:, :, : inner.shape[1]] = means.take(inner, axis=1)
            known = means.take(given, axis=1)
            yield at, known, kernel.adapt(outer.inputs, start, tolerance, given=known)

    def total_scores(self, *parts: np.ndarray) -> np.ndarray:
        """(point, outer, input), from the kernel's scores of the inner clusters."""
        points, _, width, _ = parts[0].shape
        total = np.zeros((points, self.count, width))
        for part in parts:
            self._score_sums.add_to(total, part)
        return total

    def log_densities(self, outer: Outer, z: np.ndarray, values: np.ndarray) -> np.ndarray:
        """log p(y, z) (point, outer) from the inner clusters' log integrals (point, inner)."""
        empty = (self.outer == self.size) * (z**2 / 2 + HALF_LOG_2PI)
        volume = np.log(np.einsum("cii->ci", outer.scale))
        return self._sums(values) + (volume - empty).sum(axis=-1)
