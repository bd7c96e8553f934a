"""The joint mode of all effects, its sparse curvature, and derivatives through both.

``h`` is the log joint density. Its rows come from the kernel, and are summed here.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError

from pgmm.integrators.linked.cholesky import Factor, Pattern
from pgmm.kernel.mode import MAX_ITERATIONS, NEAR
from pgmm.kernel.rows import RowKernel
from pgmm.structure.structure import Structure
from pgmm.threads import PerThread

_EMPTY = np.zeros(1)  # what an empty slot holds
_FOUND = 1e-20  # the Newton decrement at the mode; the log determinant's error is its root


def repeats(thetas: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct row with its places, so that its mode is found once."""
    distinct, which, counts = np.unique(thetas, axis=0, return_inverse=True, return_counts=True)
    return zip(distinct, np.split(np.argsort(which, stable=True), np.cumsum(counts)), strict=False)


@dataclass(frozen=True)
class Point:
    """``h`` by cluster, ``h'`` and the entries of ``-h''``, for one row of inputs."""

    inputs: np.ndarray
    effects: np.ndarray
    lanes: np.ndarray  # the effects as the rows hold them
    log_densities: np.ndarray
    slope: np.ndarray
    entries: np.ndarray


class Coupled:
    """A structure's rows, with the sums that make one sparse problem of them."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self.pattern = structure, structure.derived(Pattern)
        self.kernel = kernel = RowKernel(structure)
        self.count, n, entries = structure.cluster_count, self.pattern.size, len(self.pattern.keys)
        effects, packs = kernel.effects, kernel.packs
        i, j = np.tril_indices(kernel.form.dimension)
        a, b = effects[:, i], effects[:, j]
        self._entries = np.where((a < n) & (b < n), self.pattern.find(a, b), entries)
        # An effect that fills two slots of a row gets their mixed derivative twice.
        twice = 1 + (a == b) * (i != j)[:, None]
        owners = kernel.owners[packs.cluster][:, None]
        self._by_cluster = self._summing(owners, 1, self.count)
        self._by_effect = self._summing(effects, 1, n)
        self._by_entry = self._summing(self._entries, -twice, entries)
        # All three at once, reading the kernel's result as it lies.
        widths = np.cumsum([1, effects.shape[1], len(i)])
        cells = np.arange(len(effects) * widths[-1] * effects.shape[2])
        places = np.split(cells.reshape(len(effects), widths[-1], -1), widths[:-1], axis=1)
        parts = zip((self._by_cluster, self._by_effect, self._by_entry), places, strict=True)
        size = cells.size
        self._sums = sparse.vstack(
            [
                sparse.csr_array((s.data, c.take(s.indices), s.indptr), (s.shape[0], size))
                for s, c in parts
            ],
            "csr",
        )
        self._constants = np.bincount(kernel.owners, packs.constants, self.count)

    def _summing(self, bins: np.ndarray, weights: np.ndarray | int, size: int) -> sparse.csr_array:
        """The matrix that sums an array in lanes into bins, less spare lanes and empty slots."""
        weights = self.kernel.packs.real[:, None] * weights * (bins < size)
        kept = np.flatnonzero(weights)
        return sparse.csr_array((weights.take(kept), (bins.take(kept), kept)), (size, bins.size))

    def by_cluster(self, x: np.ndarray) -> np.ndarray:
        """Sums of (effect,) within the clusters."""
        return np.bincount(self.structure.clusters.of, x, self.count)

    def _spread(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, _EMPTY]).take(self.kernel.effects)

    def at(self, inputs: np.ndarray, effects: np.ndarray) -> Point:
        lanes, edge = self._spread(effects), self.count + len(effects)
        sums = self._sums @ self.kernel.expand(inputs, lanes).ravel()
        log_densities = sums[: self.count] + self._constants
        return Point(inputs, effects, lanes, log_densities, sums[self.count : edge], sums[edge:])

    def vjp(
        self, mode: Point, factor: Factor, height: float, of_mode: np.ndarray, matrix: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's gradient in the inputs of ``height h + of_mode . u + matrix : h''``.

        The mode ``u`` moves with the inputs. By the implicit function theorem that adds ``v . h'``,
        and ``v`` is returned too. The gradient is in lanes.
        """
        matrix = np.concatenate([matrix, _EMPTY]).take(self._entries)
        third = (
            self._by_effect
            @ self.kernel.curvature_gradient(mode.inputs, mode.lanes, matrix).ravel()
        )
        v = factor.solve((of_mode + third)[:, None])[:, 0]
        return self.kernel.vjp(mode.inputs, mode.lanes, height, self._spread(v), matrix), v

    def total(self, rows: np.ndarray) -> np.ndarray:
        """(input,) from the rows' parts."""
        whole = np.ones(len(rows) - 1) @ rows[:-1].reshape(len(rows) - 1, rows[0].size)
        return (whole.reshape(rows[0].shape) + rows[-1] * self.kernel.packs.real[-1]).sum(axis=1)

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """(cluster, input) from the rows' parts."""
        return self._by_cluster @ rows.mT.reshape(-1, rows.shape[1])

    def profile(self, mode: Point, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        """The mode's derivative (effect, input), and the Hessian of ``h`` along the moving mode."""
        rows, hessian = self.kernel.cross(mode.inputs, mode.lanes)
        cross = self._by_effect @ rows.mT.reshape(-1, len(hessian))
        drift = factor.solve(cross)
        return drift, hessian + cross.T @ drift


class ModeSearch:
    """Newton's method for the joint mode, with its warm start and its work space."""

    def __init__(self, structure: Structure) -> None:
        self.coupled = structure.derived(Coupled)
        self._factoriser = PerThread(self.coupled.pattern.factoriser)
        self.warm: Point | None = None
        self.drift: np.ndarray | None = None

    def factorise(self, entries: np.ndarray) -> Factor:
        return self._factoriser.value(entries)

    def __call__(self, inputs: np.ndarray, keep: bool = True) -> tuple[Point, Factor] | None:
        """The mode for one row of inputs and the factor of ``-h''`` there, if there is a mode."""
        if (warm := self.warm) is not None and np.array_equal(inputs, warm.inputs):
            return warm, self.factorise(warm.entries)
        found = None
        with np.errstate(all="ignore"):
            if warm is not None:
                found = self._ascend(inputs, self.predict(warm, inputs))
            found = found or self._ascend(inputs, self.coupled.structure.effects_start)
        if found and (keep or self.warm is None):
            self.warm = found[0]
        return found

    def predict(self, mode: Point, inputs: np.ndarray) -> np.ndarray:
        if self.drift is None:
            return mode.effects
        shift = self.drift @ (inputs - mode.inputs)[0]
        return mode.effects + shift / max(1, np.abs(shift).max() / 2)

    def _ascend(self, inputs: np.ndarray, start: np.ndarray) -> tuple[Point, Factor] | None:
        coupled, of = self.coupled, self.coupled.structure.clusters.of
        here, near, radius = coupled.at(inputs, start), 0, np.full(coupled.count, 4.0)
        for _ in range(MAX_ITERATIONS):
            if not np.isfinite(here.log_densities.sum() + here.slope.sum() + here.entries.sum()):
                return None
            factor, definite = self._damped(here.entries)
            step = factor.solve(here.slope[:, None])[:, 0]
            decrements = coupled.by_cluster(step * here.slope)
            near = near + 1 if decrements.max() < NEAR else 0
            if definite and (decrements.max() < _FOUND or near > 3):
                return here, factor
            if near > 10:
                return None
            if near and not definite:  # a saddle, which any step out of line leaves
                step = step + 0.1 * np.cos(np.arange(len(step)))
            # The clusters are independent, so each has its own length of step.
            longest = np.zeros(coupled.count)
            np.maximum.at(longest, of, np.abs(step))
            lengths = np.minimum(1, radius / longest)
            floor = (
                here.log_densities - 1e-14 * np.abs(here.log_densities) - NEAR * (decrements < NEAR)
            )
            for _ in range(25):
                there = coupled.at(inputs, here.effects + lengths[of] * step)
                fell = ~(there.log_densities >= floor - (near > 0 and not definite))
                if not fell.any():
                    break
                lengths[fell] /= 4
            else:
                return None
            here, radius = there, np.maximum(radius, 2 * lengths * longest)
        return None

    def _damped(self, entries: np.ndarray) -> tuple[Factor, bool]:
        """The factor, with the diagonal raised until there is one; and whether it was not."""
        diagonal, damping, raised = self.coupled.pattern.diagonal, 0.0, entries
        while True:
            try:
                return self.factorise(raised), not damping
            except LinAlgError:
                damping, raised = max(1e-3, 4 * damping), entries.copy()
                raised[diagonal] += damping * (1 + np.abs(entries[diagonal]))
