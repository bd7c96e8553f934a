"""The frames of independent clusters and their gradient, by the sparse algebra of linked effects.

The sweep writes a cluster's algebra out, which for wide rows takes minutes to compile. These
programs are the same whatever the number of effects.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pgmm.integrators.linked.pattern import Selected
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.kernel.rows.kernel import Kernel, scale_order
from pgmm.structure.structure import Structure


class SparseFrames:
    """Stands in for the kernel's `adapt` and `frames_vjp`."""

    def __init__(self, structure: Structure) -> None:
        self.laplace, self.kernel = SparseLaplace(structure), structure.derived(Kernel.of)
        self.of, self.slot = structure.clusters.of, structure.clusters.slot

    def adapt(self, inputs: np.ndarray, start: np.ndarray) -> np.ndarray:
        modes, packs, d = self.laplace.modes, self.kernel.packs, self.kernel.form.dimension
        effects = self.kernel.unpack(start)[0][0, self.of, self.slot]
        frames = np.full((len(inputs), packs.count, self.kernel.form.frame), np.nan)
        for frame, own in zip(frames, inputs, strict=True):
            if mode := modes.search(modes.density.layout.at(own), effects, None, modes.tolerance):
                # The clusters are independent, so they share a solve. An empty slot is standard.
                centres, covariances = (
                    np.zeros((packs.count, d)),
                    np.tile(np.eye(d), (packs.count, 1, 1)),
                )
                centres[self.of, self.slot] = mode.point.effects
                covariances[self.of, self.slot] = mode.factor.solve(np.eye(d)[self.slot])
                with suppress(np.linalg.LinAlgError):
                    frame[:] = np.hstack(
                        [centres, np.linalg.cholesky(covariances)[:, *scale_order(d)]]
                    )
        return packs.spread(frames)

    def frames_vjp(
        self, inputs: np.ndarray, frames: np.ndarray, cotangents: np.ndarray
    ) -> np.ndarray:
        density, d = self.laplace.density, self.kernel.form.dimension
        a, b = self.laplace.pattern.row, self.laplace.pattern.column
        scores = np.full((len(inputs), self.kernel.packs.count, inputs.shape[1]), np.nan)
        parts = *self.kernel.unpack(frames), *self.kernel.unpack(cotangents)
        for row, own, centres, scale, of_centres, of_scale in zip(
            scores, inputs, *parts, strict=True
        ):
            point = density.at(density.layout.at(own), centres[self.of, self.slot], None)
            # dS = S tril(S' dh'' S), with the diagonal halved.
            rates = scale.mT @ of_scale * (np.tri(d) - np.eye(d) / 2)
            matrix = (scale @ (rates + rates.mT) @ scale.mT)[self.of[a], self.slot[a], self.slot[b]]
            selected, of_mode = (
                Selected(matrix, point.curvature.links),
                of_centres[self.of, self.slot],
            )
            with suppress(np.linalg.LinAlgError):
                factor = self.laplace.best_factor(point.curvature)
                row[:] = density.scores(
                    point, density.through_mode(point, factor, selected, of_mode)[0]
                )
        return self.kernel.packs.spread(scores)
