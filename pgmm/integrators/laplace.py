"""Laplace's method: the Gaussian at the mode, with the observed curvature."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pgmm.arguments import check_choice
from pgmm.integrators.base import Integral, Integrator, check_independent, has_small_clusters
from pgmm.integrators.clusters.framed import Framed
from pgmm.integrators.gaussian.integral import GaussianIntegral, has_closed_form
from pgmm.integrators.linked.offsets.fields import check_fields
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.kernel.rows.kernel import Derivatives
from pgmm.structure.structure import Structure

MAX_DIMENSION = 4
ENGINES = ("kernel", "pytensor")

type Engine = Literal["kernel", "pytensor"]


@dataclass(frozen=True, repr=False)
class Laplace(Integrator):
    """``h(c) + log(sqrt(2 pi) s)`` at each cluster's mode ``c``: quadrature with one node.

    Crossed, nested and other linked effects have one joint mode and a sparse curvature. For a
    linear Gaussian model it is exact, and is computed from the cross-products of the rows.

    Parameters
    ----------
    engine
        ``"pytensor"`` is the same method as a plain PyTensor graph on the model's own log density,
        with an Op for the mode and the Hessian. It is slow, and needs independent clusters.
    """

    engine: Engine = "kernel"

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)

    @property
    def needs_own_parameters(self) -> bool:
        return self.engine == "pytensor"

    def check(self, structure: Structure) -> None:
        if self.engine == "pytensor":
            check_symbolic(self, structure)
        check_fields(self, structure)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        if self.engine == "pytensor":
            return symbolic(structure, nodes=1)
        if has_closed_form(structure):
            return ClosedForm(structure)
        fits_lanes = has_small_clusters(structure, MAX_DIMENSION)
        return ClusterLaplace(structure) if fits_lanes else SparseLaplace(structure)


def check_symbolic(method: Integrator, structure: Structure) -> None:
    most = max(MAX_DIMENSION, structure.width)
    check_independent(method, structure, most, "the default engine")


def symbolic(structure: Structure, nodes: int) -> Integral:
    from pgmm.integrators.symbolic.integral import Symbolic  # which few fits need

    return Symbolic(structure, nodes)


class ClusterLaplace(Framed):
    def integrate(self, inputs: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return self.kernel.integrate(inputs, frames, self.plan)[0]

    def derive(self, inputs: np.ndarray, hessian: bool) -> tuple[Derivatives, bool]:
        return self.kernel.laplace(inputs, self.frames(inputs)), True


class ClosedForm(GaussianIntegral):
    """A sampler needs a compiled graph, which the other engines have."""

    def graph(self, raw: Any) -> Any:
        if has_small_clusters(self.structure, MAX_DIMENSION):
            return ClusterLaplace(self.structure).graph(raw)
        return SparseLaplace(self.structure).graph(raw)
