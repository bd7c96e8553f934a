"""Laplace's method: the Gaussian at the mode, with the observed curvature."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.integrators.base import Integral, Method, check_independent
from pgmm.integrators.framed import Framed
from pgmm.kernel.kernel import Derivatives
from pgmm.kernel.rules import Plan, hermite_rule
from pgmm.structure.structure import Structure

MAX_DIMENSION = 4


@dataclass(frozen=True, repr=False)
class Laplace(Method):
    """``h(c) + log(sqrt(2 pi) s)`` at each cluster's mode ``c``: quadrature with one node."""

    def check(self, structure: Structure) -> None:
        check_independent(self, structure, MAX_DIMENSION, "NUTS()")

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        return ClusterLaplace(structure)


class ClusterLaplace(Framed):
    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        plan = Plan.uniform(hermite_rule(1, self.kernel.form.dimension), len(self.packs.cluster))
        return self.kernel.integrate(inputs, frames, plan)[0]

    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        return self.kernel.laplace(inputs, self.frames(inputs)), True
