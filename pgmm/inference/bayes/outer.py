"""NUTS on the parameters and the outer effects, where weights cannot vouch for the latter.

The inner effects are integrated out, and the outer ones are free of location and scale where their
distribution allows. So the sampler meets fewer funnels than it would in the model as written.
"""

from __future__ import annotations

import numpy as np
import pytensor.tensor as pt

from pgmm.integrators.base import Integral
from pgmm.integrators.joint.density import with_gradient
from pgmm.integrators.linked.collapsed import CollapsedIntegral
from pgmm.integrators.linked.unbiased import GivenOuter
from pgmm.structure.tracing.fields import FlatGraph
from pgmm.structure.variables import Vector

_NOTHING = np.zeros(0)


class OuterPosterior:
    """The log density of ``theta`` followed by the outer effects, as NUTS takes one.

    PyTensor compiles the parameters' prior, and all the rest too if there is no inner effect. The
    initial point is the mode of the outer effects at ``theta``. A large sparse field is measured
    from that mode, in the units of Laplace's Gaussian there.
    """

    def __init__(self, integral: Integral, theta: np.ndarray) -> None:
        assert isinstance(integral, CollapsedIntegral)
        structure, graphs = integral.structure, integral.structure.graphs
        self._given, self._count = GivenOuter(integral, theta), len(theta)
        self._has_inner = bool(integral.pattern.inner.count)
        self._factor, self.complete = self._given.whitening, self._given.complete
        self.initial = np.append(theta, self._given.start * (self._factor is None))
        outer = {
            name: shape
            for name, shape in structure.effects.shapes.items()
            if structure.effects.slices[name].start in integral.pattern.outer
        }
        layout = Vector(structure.parameters.shapes | outer)
        self.slices, self.split = layout.slices, layout.split

        rest = [*graphs.likelihood, *(form.log_density for form in graphs.standard.values())]
        parts = graphs.prior if self._has_inner else [*graphs.prior, *rest]
        total = FlatGraph(
            sum((part.sum() for part in parts), pt.zeros(())), structure.tracer().known
        )
        x, basis = pt.vector(shape=self.initial.shape, dtype="float64"), structure.inputs.basis
        value = total.of(basis @ x[: len(theta)], x[len(theta) :]) + np.linalg.slogdet(basis)[1]
        self._compiled = with_gradient(structure.model, [x, pt.dvector()], value)

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient."""
        theta, outer = self.parts(x)
        value, gradient = self._compiled(np.append(theta, outer), _NOTHING)
        if self._has_inner and np.isfinite(value):
            rest, slope = self._given.expand(theta, outer)
            value, gradient = value + rest, gradient + slope
        if (factor := self._factor) is not None:
            value = value - factor.log_pivots.sum() / 2
            gradient = np.append(
                gradient[: self._count], factor.pull_draws(gradient[self._count :])
            )
        return value if np.isfinite(value + gradient.sum()) else -np.inf, gradient

    def logp(self, x: np.ndarray) -> np.ndarray:
        return np.reshape([self(row)[0] for row in x.reshape(-1, x.shape[-1])], x.shape[:-1])

    def parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``theta`` and the outer effects."""
        theta, outer = x[..., : self._count], x[..., self._count :]
        if self._factor is None:
            return theta, outer
        return theta, self._given.start + self._factor.correlate(outer.T).T
