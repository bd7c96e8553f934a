"""Adaptive Gauss-Hermite quadrature as a PyTensor graph, on an Op for the mode and the Hessian.

With ``h`` a cluster's log joint density, ``c`` its mode, and ``S S' = inv(-h''(c))``::

    integral of exp(h) = det(S) * sum over k of w[k] * exp(h(c + S x[k])) / phi(x[k])

where ``x`` and ``w`` are the Gauss-Hermite rule for the standard normal density ``phi``. One node
gives Laplace's method. This module uses PyTensor and NumPy alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_grad, disconnected_type
from pytensor.graph import Apply, Op
from pytensor.graph.replace import graph_replace, vectorize_graph
from scipy.special import roots_hermitenorm

from pgmm.integrators.symbolic.interpreter import compiled
from pgmm.threads import PerThread

_FOUND = 1e-22  # the Newton decrement at a mode
_NEAR = 1e-8  # one below which rounding hides the gain of a step, and Newton's is safe
_ITERATIONS, _HALVINGS = 200, 60


@dataclass(frozen=True, eq=False)
class LogJoint:
    """Each cluster's log p(y, effects | parameters), as a graph of a vector and a matrix.

    ``effects`` is (cluster, d), and ``value`` (cluster,).
    """

    parameters: Any
    effects: Any
    value: Any

    @cached_property
    def slope(self) -> Any:
        """(cluster, d). The clusters are independent, so one gradient of the total serves all."""
        return pt.grad(self.value.sum(), self.effects)

    @cached_property
    def hessian(self) -> Any:
        """(cluster, d, d)."""
        columns = range(self.effects.type.shape[1])
        return pt.stack([_grad(self.slope[:, j].sum(), self.effects) for j in columns], axis=-1)


def _grad(total: Any, wrt: Any) -> Any:
    return pt.grad(total, wrt, disconnected_inputs="ignore")


def _inverse(matrices: Any) -> Any:
    """PyTensor takes a 1 x 1 matrix for a tridiagonal one, which its solver then fails on."""
    return 1 / matrices if matrices.type.shape[-1] == 1 else pt.linalg.inv(matrices)


def _root(matrices: Any) -> Any:
    return pt.sqrt(matrices) if matrices.type.shape[-1] == 1 else pt.linalg.cholesky(matrices)


class ModeAndHessian(Op):
    """Each cluster's mode and the Hessian there, from the parameters and a start for the search.

    Its derivatives are graphs of its own outputs, so they can be differentiated in turn.
    """

    def __init__(self, joint: LogJoint) -> None:
        self.joint = joint
        inputs, outputs = (
            [joint.parameters, joint.effects],
            [joint.value, joint.slope, joint.hessian],
        )
        self._expand = PerThread(partial(compiled, inputs, outputs))

    def make_node(self, parameters: Any, start: Any) -> Apply:  # type: ignore[override]
        shape = self.joint.effects.type.shape
        outputs = [pt.tensor(dtype="float64", shape=each) for each in (shape, (*shape, shape[1]))]
        return Apply(self, [pt.as_tensor(parameters), pt.as_tensor(start)], outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        parameters, start = inputs
        with np.errstate(all="ignore"):
            mode, hessian = _newton(partial(self._expand.value, parameters), start)
        output_storage[0][0], output_storage[1][0] = mode, hessian

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, True], [False, False]]  # the start does not matter

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        """The slope stays zero at the mode, so the mode moves by ``-inv(hessian) @ d slope``."""
        joint = self.joint
        of_mode, of_hessian = (
            y.zeros_like() if isinstance(given.type, DisconnectedType) else given
            for y, given in zip(outputs, cotangents, strict=True)
        )
        # Partial derivatives are taken on stand-ins, as the real values depend on the parameters.
        for_mode, for_hessian, multiplier = (
            joint.effects.type(),
            outputs[1].type(),
            outputs[0].type(),
        )
        through_hessian = (for_hessian * joint.hessian).sum()
        on_mode = for_mode + _grad(through_hessian, joint.effects)
        total = _grad(through_hessian - (multiplier * joint.slope).sum(), joint.parameters)
        real = {joint.parameters: inputs[0], joint.effects: outputs[0], for_hessian: of_hessian}
        on_mode = graph_replace(on_mode, real | {for_mode: of_mode}, strict=False)
        real[multiplier] = (_inverse(outputs[1]) * on_mode[:, None, :]).sum(axis=-1)
        return [graph_replace(total, real, strict=False), disconnected_type()]


def _newton(expand: Any, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Climb in all clusters at once. One that has no mode gets NaN."""
    point = np.array(start)
    value, slope, hessian = expand(point)
    for _ in range(_ITERATIONS):
        is_finite = np.isfinite(value + slope.sum(axis=1) + hessian.sum(axis=(1, 2)))
        curvatures, axes = np.linalg.eigh(np.where(is_finite[:, None, None], -hessian, 1))
        # Where the density is not concave, the size of its curvature still gives a step uphill.
        along = np.einsum("cij,ci->cj", axes, slope) / np.maximum(abs(curvatures), 1e-12)
        step = np.where(is_finite[:, None], np.einsum("cij,cj->ci", axes, along), 0)
        decrement = np.where(is_finite, (step * slope).sum(axis=1), 0)
        if decrement.max() < _FOUND:
            break
        for _ in range(_HALVINGS):
            there = expand(point + step)
            has_fallen = ~(there[0] >= value) & (decrement > _NEAR)
            if not has_fallen.any():
                break
            step[has_fallen] /= 2
        point, (value, slope, hessian) = point + step, there
    is_mode = is_finite & (decrement < _NEAR) & (curvatures[:, 0] > 0)
    identity = np.eye(point.shape[1])
    return np.where(is_mode[:, None], point, np.nan), np.where(
        is_mode[:, None, None], hessian, -identity
    )


class Quadrature(NamedTuple):
    """The graphs of one rule's sum."""

    log_integral: Any  # (cluster,)
    mode: Any  # (cluster, d)
    scale: Any  # (cluster, d, d)
    points: Any  # (node, cluster, d)
    shares: Any  # of the nodes in each integral: (node, cluster)


def adaptive_hermite(
    find_mode: ModeAndHessian, parameters: Any, start: Any, nodes: int
) -> Quadrature:
    """The rule with so many ``nodes`` along each axis, placed by each cluster's mode."""
    joint = find_mode.joint
    mode, hessian = find_mode(parameters, start)
    scale = _root(_inverse(-hessian))
    x, log_weights = _product_rule(nodes, joint.effects.type.shape[1])
    points = mode + (scale * x[:, None, None, :]).sum(axis=-1)
    at_points = vectorize_graph(joint.value, {joint.parameters: parameters, joint.effects: points})
    terms = pt.switch(pt.isnan(at_points), -np.inf, at_points) + log_weights[:, None]
    largest = disconnected_grad(terms.max(axis=0))  # so that exp cannot overflow
    log_sum = largest + pt.log(pt.exp(terms - largest).sum(axis=0))
    log_volume = pt.log(pt.diagonal(scale, axis1=1, axis2=2)).sum(axis=1)
    log_integral = pt.switch(pt.isnan(log_sum), -np.inf, log_sum + log_volume)
    return Quadrature(log_integral, mode, scale, points, pt.exp(terms - log_sum))


def _product_rule(nodes: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """The points (node, d), and the logs of their weights over the normal density."""
    x, weights = roots_hermitenorm(nodes)
    x, weights = x[weights > 0], weights[weights > 0]  # those of a long rule underflow
    chosen = np.array(list(product(range(len(x)), repeat=dimension)))
    return x[chosen], (np.log(weights) + x**2 / 2)[chosen].sum(axis=1)
