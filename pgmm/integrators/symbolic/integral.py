"""The graphs of `quadrature` behind the interface that every verb uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from pgmm.differences import jacobian
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.linked.outer.outer_laplace import repeats
from pgmm.integrators.metropolis import chain_ends
from pgmm.integrators.symbolic.density import log_joint, start_by_cluster
from pgmm.integrators.symbolic.interpreter import compiled
from pgmm.integrators.symbolic.quadrature import (
    ModeAndHessian,
    Quadrature,
    adaptive_hermite,
)
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.threads import PerThread

_CELLS = 2_000_000  # points times rows that are evaluated at once


def _mode_op(structure: Structure) -> ModeAndHessian:
    """Refuses a structure whose terms are not those of its model, as a reduced one's are not."""
    joint, theta = log_joint(structure), structure.generic_theta
    at_start = compiled([joint.parameters, joint.effects], joint.value.sum())
    found = at_start(structure.inputs.basis @ theta, start_by_cluster(structure))
    spare = structure.cluster_count * structure.clusters.dimension - structure.effects.size
    expected = structure.log_joint(theta, structure.effects_start) - spare * np.log(2 * np.pi) / 2
    if not np.isclose(found, expected, 1e-5, 1e-5, equal_nan=True):
        raise StructureError(
            f"engine='pytensor' follows the model's own density of "
            f"{quote(structure.roles.likelihood)}, which is not the one needed here. Use the "
            "default engine."
        )
    return ModeAndHessian(joint)


class Symbolic(Integral):
    """Gauss-Hermite with so many ``nodes``. With one, the effects are Laplace's Gaussian."""

    engine = "a PyTensor graph of a fixed rule"

    def __init__(self, structure: Structure, nodes: int) -> None:
        super().__init__(structure)
        self.nodes, self.find_mode = nodes, _mode_op(structure)
        self.joint, self.start = self.find_mode.joint, start_by_cluster(structure)

    def graph(self, raw: Any) -> Any:
        raw = pt.specify_shape(raw, self.joint.parameters.type.shape).astype("float64")
        return adaptive_hermite(self.find_mode, raw, self.start, self.nodes).log_integral

    @cached_property
    def _graphs(self) -> Quadrature:
        return adaptive_hermite(self.find_mode, self.joint.parameters, self.start, self.nodes)

    @cached_property
    def _sum(self) -> PerThread[Callable[..., Any]]:
        return PerThread(partial(compiled, [self.joint.parameters], list(self._graphs)))

    @cached_property
    def _gradient(self) -> PerThread[Callable[..., Any]]:
        total, raw = self._graphs.log_integral.sum(), self.joint.parameters
        slope = pt.grad(total, raw, disconnected_inputs="ignore")
        return PerThread(partial(compiled, [raw], [total, slope]))

    @cached_property
    def _density(self) -> PerThread[Callable[..., Any]]:
        points = pt.tensor(dtype="float64", shape=(None, *self.start.shape))
        values = vectorize_graph(self.joint.value, {self.joint.effects: points})
        return PerThread(partial(compiled, [self.joint.parameters, points], values))

    @np.errstate(all="ignore")
    def _at(self, theta: np.ndarray) -> Quadrature:
        return Quadrature(*self._sum.value(self.structure.inputs.basis @ theta))

    def values(self, thetas: np.ndarray) -> np.ndarray:
        return np.array([self._at(theta).log_integral for theta in thetas])

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        basis = self.structure.inputs.basis
        with np.errstate(all="ignore"):
            value, slope = self._gradient.value(basis @ theta)
        if not (hessian and np.isfinite(value)):
            return Expansion(float(value), slope @ basis)
        # The graph of the Hessian takes longer to build than these differences take to run.
        matrix = jacobian(self.gradients, theta) if len(theta) else np.zeros((0, 0))
        return Expansion(float(value), slope @ basis, (matrix + matrix.T) / 2, exact=True)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return jacobian(self.values, theta)

    def _moments(self, found: Quadrature) -> tuple[np.ndarray, np.ndarray]:
        """The effects' means (cluster, d), and factors of their covariances (cluster, d, d)."""
        if self.nodes == 1:
            return found.mode, found.scale
        mean = np.einsum("kc,kci->ci", found.shares, found.points)
        gaps = np.sqrt(found.shares)[..., None] * (found.points - mean)
        return mean, np.linalg.qr(gaps.transpose(1, 0, 2), mode="r").mT

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        clusters, found = self.structure.clusters, self._at(theta)

        def nodes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for points, shares in zip(found.points, found.shares, strict=True):
                yield points[clusters.of, clusters.slot], shares[clusters.of]

        shape = None if self.nodes == 1 else nodes
        return ConditionalDistribution.from_frames(clusters, *self._moments(found), shape)

    @np.errstate(all="ignore")
    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        clusters = self.structure.clusters
        values = np.empty((len(thetas), len(self.start)))
        effects = np.empty((len(thetas), *self.start.shape))
        for theta, rows in repeats(thetas):
            found = self._at(theta)
            values[rows] = found.log_integral
            if self.nodes == 1:
                noise = rng.standard_normal((len(rows), *self.start.shape))
                effects[rows] = found.mode + np.einsum("cij,bcj->bci", found.scale, noise)
            else:
                density = partial(self._density.value, self.structure.inputs.basis @ theta)
                at_once = _CELLS // self.structure.rows
                effects[rows] = chain_ends(density, *self._moments(found), len(rows), at_once, rng)
        return values, effects[:, clusters.of, clusters.slot]
