"""Laplace's method: the Gaussian at the mode, with the observed curvature."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.framed import Framed
from pgmm.integrators.linked.laplace import SparseLaplace, check_size
from pgmm.kernel.kernel import Derivatives
from pgmm.structure.structure import Structure

MAX_DIMENSION = 4


@dataclass(frozen=True, repr=False)
class Laplace(Integrator):
    """``h(c) + log(sqrt(2 pi) s)`` at each cluster's mode ``c``: quadrature with one node.

    Crossed, nested and other linked effects have one joint mode and a sparse curvature.
    """

    def check(self, structure: Structure) -> None:
        if structure.clusters.dimension > MAX_DIMENSION:
            check_size(self, structure)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        fits_lanes = structure.clusters.dimension <= MAX_DIMENSION
        return ClusterLaplace(structure) if fits_lanes else SparseLaplace(structure)


class ClusterLaplace(Framed):
    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return self.kernel.integrate(inputs, frames, self.plan)[0]

    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        return self.kernel.laplace(inputs, self.frames(inputs)), True
