"""NUTS on the parameters and the outer effects, where weights cannot vouch for the latter.

The inner effects are integrated out, and the outer ones are free of location and scale where their
distribution allows. So the sampler meets fewer funnels than it would in the model as written.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pgmm.differences import jacobian
from pgmm.integrators.base import Integral
from pgmm.integrators.joint.density import with_gradient
from pgmm.integrators.linked.collapsed import CollapsedIntegral
from pgmm.integrators.linked.unbiased import GivenOuter
from pgmm.structure.fields import FlatGraph
from pgmm.structure.structure import Structure
from pgmm.structure.variables import Vector

_NOTHING = np.zeros(0)


class OuterPosterior(ABC):
    """The log density of ``theta`` followed by the outer effects, as NUTS takes one."""

    def __init__(self, integral: CollapsedIntegral, theta: np.ndarray) -> None:
        self.structure = structure = integral.structure
        self._given = GivenOuter(integral, theta)
        self.initial = np.append(theta, self._given.start)
        outer = {
            name: shape
            for name, shape in structure.effects.shapes.items()
            if structure.effects.slices[name].start in integral.pattern.outer
        }
        layout = Vector(structure.parameters.shapes | outer)
        self.slices, self.split, self.complete = layout.slices, layout.split, self._given.complete

    @abstractmethod
    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient."""

    def logp(self, x: np.ndarray) -> np.ndarray:
        return np.reshape([self(row)[0] for row in x.reshape(-1, x.shape[-1])], x.shape[:-1])

    def parts(self, x: np.ndarray) -> list[np.ndarray]:
        """``theta`` and the outer effects."""
        return np.split(x, [self.structure.parameters.size], axis=-1)


def outer_posterior(integral: Integral, theta: np.ndarray) -> OuterPosterior:
    """Its initial point is the mode of the outer effects at ``theta``."""
    assert isinstance(integral, CollapsedIntegral)
    return (_WithInner if integral.pattern.inner.count else _AllOuter)(integral, theta)


class _WithInner(OuterPosterior):
    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        theta, outer = self.parts(x)
        value, gradient = self._given.expand(theta, outer)
        priors = []

        def log_prior(points: np.ndarray) -> np.ndarray:
            priors.append(self.structure.log_prior(np.vstack([points, theta])))
            return priors[0][:-1]

        gradient[: len(theta)] += jacobian(log_prior, theta)
        is_finite = np.isfinite(value + gradient.sum())
        return value + priors[0][-1] if is_finite else -np.inf, gradient


class _AllOuter(OuterPosterior):
    """With nothing to integrate, PyTensor compiles the whole density."""

    def __init__(self, integral: CollapsedIntegral, theta: np.ndarray) -> None:
        super().__init__(integral, theta)
        x = pt.vector(shape=self.initial.shape, dtype="float64")
        value = _log_joint(self.structure, x[: len(theta)], x[len(theta) :])
        self._function = with_gradient(self.structure.model, [x, pt.dvector()], value)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        return self._function(x, _NOTHING)


def _log_joint(structure: Structure, theta: Any, effects: Any) -> Any:
    graphs, basis = structure.graphs, structure.inputs.basis
    priors = (form.log_density for form in graphs.standard.values())
    total = pt.add(*(graph.sum() for graph in (*graphs.likelihood, *priors, *graphs.prior)))
    flat = FlatGraph(total, structure.tracer().known)
    return flat.of(basis @ theta, effects) + np.linalg.slogdet(basis)[1]
