"""Any integral as a differentiable PyTensor graph of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_grad, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.tensor.elemwise import Elemwise

from pgmm.algebra.expression import Expr, factors, intercept, walk
from pgmm.algebra.functions import ROOT2
from pgmm.integrators.aghq import Controlled, Fixed
from pgmm.integrators.base import Integral
from pgmm.integrators.classical import Windowed
from pgmm.integrators.framed import Framed, OnNodes
from pgmm.integrators.gva import Variational
from pgmm.integrators.laplace import ClusterLaplace
from pgmm.kernel import ops
from pgmm.structure.inputs import Inputs

type Source = Callable[[], Integral]

# By exact type, since a subclass may compute something else.
_COMPILED = (ClusterLaplace, Fixed, Controlled, OnNodes, Windowed, Variational)
_LOCK = Lock()  # an integral keeps a warm start, so threads must take turns


def log_marginal_graph(source: Source, raw: Any) -> Any:
    """log p(y | parameters) from PyMC's unconstrained values of the parameters, end to end.

    For independent clusters it is a vector (cluster,) of compiled Ops, which hold a copy of the
    rules as they are now. For nested and crossed effects it is their total, by `Expand`, which
    keeps ``source`` and so needs one that can be pickled.
    """
    integral = source()
    inputs = integral.structure.inputs
    if isinstance(integral, Framed) and type(integral) in _COMPILED:
        return _by_cluster(integral, inputs_graph(inputs, raw))
    return Expand(source).make_node(pt.dot(np.linalg.inv(inputs.basis), raw)).outputs[0]


def _by_cluster(integral: Any, inputs: Any) -> Any:
    kernel, packs = integral.kernel, integral.packs
    options = (
        integral.options | integral.plan.arguments | {"tolerance": np.array([integral.tolerance])}
    )
    layout, memory = ops.freeze(kernel, integral.structure.inputs.size, options)
    # Arrays are shared variables, so that other data of the same structure compile nothing.
    start = pytensor.shared(packs.collect(integral.warm)[0])
    frames: Any = ops.Mode(layout)(memory, inputs, start)
    if isinstance(integral, Variational):
        best = disconnected_grad(ops.MaximiseBound(layout)(memory, inputs, frames))
        values: Any = ops.Bound(layout)(memory, inputs, best)
    else:
        if isinstance(integral, Windowed) and (window := integral.window) is not None:
            maps = packs.collect(window.reshape(len(window), -1, window.shape[-1]))
            maps = pytensor.shared(maps.reshape(-1, *window.shape[1:3]))
            frames = (maps * frames[:, None, :]).sum(axis=-1)
        values = ops.Integrate(layout)(memory, inputs, frames)
    values = values[:, 0] + pytensor.shared(packs.constants)
    return pt.switch(pt.isnan(values), -np.inf, values)


class Expand(Op):
    """An integral's total and its gradient in ``theta``. Numba runs it in object mode."""

    itypes = [pt.dvector]  # noqa: RUF012
    otypes = [pt.dscalar, pt.dvector]  # noqa: RUF012

    def __init__(self, source: Source) -> None:
        self.source = source

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(), shapes[0]]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        (theta,), value, gradient = inputs, -np.inf, np.zeros_like(inputs[0])
        if np.isfinite(theta).all():
            with _LOCK, np.errstate(all="ignore"):
                found = self.source().expand(theta.copy(), False)
            if np.isfinite(found.value):
                value, gradient = found.value, found.gradient
        output_storage[0][0], output_storage[1][0] = np.array(value), np.array(gradient)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            return [grad_not_implemented(self, 0, inputs[0])]
        return [cotangents[0] * outputs[1]]


def inputs_graph(inputs: Inputs, raw: Any) -> Any:
    """The kernel's inputs from the vector of PyMC's unconstrained values."""
    graphs: dict[Expr, Any] = {}
    for x in walk(inputs.expressions):
        args = [graphs[a] for a in x.args]
        graphs[x] = raw[x.value.index] if x.op == "symbol" else _operation(x, args)
    parts = [pt.stack([graphs[x] for x in inputs.expressions])] if inputs.expressions else []
    if len(inputs.coordinates):
        whitening = pytensor.shared(np.linalg.inv(inputs.basis)[inputs.coordinates])
        parts.append((whitening * raw).sum(axis=1))
    return pt.concatenate(parts) if parts else pt.zeros(0)


def _operation(x: Expr, args: list[Any]) -> Any:
    match x.op:
        case "constant":
            return pt.constant(np.float64(x.value))
        case "sum":
            terms = [np.float64(c) * a for a, c in zip(args, x.value[0], strict=True)]
            return pt.add(np.float64(intercept(x)), *terms)
        case "product":
            return pt.mul(1, *(a**p for a, (_, p) in zip(args, factors(x), strict=True)))
        case "foreign":
            return Elemwise(x.value)(*args).astype("float64")  # type: ignore[union-attr]
    return (_FUNCTIONS.get(x.op) or getattr(pt, x.op))(*args).astype("float64")


def _log_ndtr(x: Any) -> Any:
    low, high = pt.switch(x < 0, x, 0), pt.switch(x < 0, 0, x)  # the unused branch stays finite
    left = pt.log(pt.erfcx(-low / ROOT2) / 2) - low**2 / 2
    return pt.switch(x < 0, left, pt.log1p(-pt.erfc(high / ROOT2) / 2))


# The functions of `pgmm.algebra` that PyTensor does not have under the same name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ndtr": lambda x: pt.erfc(-x / ROOT2) / 2,
    "log_ndtr": _log_ndtr,
    "mills": lambda x: np.sqrt(2 / np.pi) / pt.erfcx(-x / ROOT2),
    "log_cloglog": lambda x: pt.switch(x < -40, x, pt.log1mexp(-pt.exp(pt.maximum(x, -41)))),
    "and": lambda a, b: pt.neq(a, 0) & pt.neq(b, 0),
    "or": lambda a, b: pt.neq(a, 0) | pt.neq(b, 0),
}
