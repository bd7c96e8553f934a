"""Any integral as a differentiable PyTensor graph of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.tensor.elemwise import Elemwise

from pgmm.algebra import stirling
from pgmm.algebra.calculus import Difference
from pgmm.algebra.expression import Expr, Symbol, factors, intercept, walk
from pgmm.algebra.functions import ROOT2
from pgmm.algebra.vectors import Element, VectorFunction
from pgmm.structure.terms.inputs import Inputs

if TYPE_CHECKING:
    from pgmm.integrators.base import Integral


def total_graph(integral: Integral, raw: Any) -> Any:
    """The integral's total from PyMC's unconstrained values of the parameters, by `Expand`."""
    theta = pt.dot(np.linalg.inv(integral.structure.inputs.basis), raw)
    return Expand(integral).make_node(theta).outputs[0]


class Expand(Op):
    """An integral's total and its gradient in ``theta``. Numba runs it in object mode."""

    itypes = [pt.dvector]  # noqa: RUF012
    otypes = [pt.dscalar, pt.dvector]  # noqa: RUF012

    def __init__(self, integral: Integral) -> None:
        self.integral = integral

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(), shapes[0]]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        (theta,), value, gradient = inputs, -np.inf, np.zeros_like(inputs[0])
        if np.isfinite(theta).all():
            with np.errstate(all="ignore"):
                found = self.integral.expand(theta.copy(), False)
            if np.isfinite(found.value):
                value, gradient = found.value, found.gradient
        output_storage[0][0], output_storage[1][0] = np.array(value), np.array(gradient)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            return [grad_not_implemented(self, 0, inputs[0])]
        return [cotangents[0] * outputs[1]]


def inputs_graph(inputs: Inputs, raw: Any) -> Any:
    """The kernel's inputs from the vector of PyMC's unconstrained values."""
    # The coefficients of a sparse design are too many to be taken one by one.
    single = inputs.expressions[: max(inputs.scalars, len(inputs.curved))]
    parts = [pt.stack(expression_graphs(single, lambda leaf: raw[leaf.index]))] if single else []
    if len(rest := inputs.linear[len(single) - len(inputs.curved) :]):
        parts.append((pytensor.shared(rest @ np.linalg.inv(inputs.basis)) * raw).sum(axis=1))
    return pt.concatenate(parts) if parts else pt.zeros(0)


def expression_graphs(expressions: Sequence[Expr], value: Callable[[Symbol], Any]) -> list[Any]:
    """A graph for each expression, given that of each symbol."""
    graphs: dict[Expr, Any] = {}
    for x in walk(expressions):
        args = [graphs[a] for a in x.args]
        graphs[x] = value(x.value) if x.op == "symbol" else _operation(x, args)
    return [graphs[x] for x in expressions]


def _operation(x: Expr, args: list[Any]) -> Any:
    match x.op:
        case "constant":
            return pt.constant(np.float64(x.value))
        case "sum":
            terms = [np.float64(c) * a for a, c in zip(args, x.value[0], strict=True)]
            return pt.add(np.float64(intercept(x)), *terms)
        case "product":
            return pt.mul(1, *(a**p for a, (_, p) in zip(args, factors(x), strict=True)))
        case "foreign" if isinstance(x.value, VectorFunction):
            return x.value.graph(pt.stack(args))
        case "foreign" if isinstance(x.value, Element):
            return x.value(*args)
        case "foreign" if isinstance(x.value, Difference):
            stencil = x.value.stencil(x.value.arguments)
            return expression_graphs([stencil], lambda leaf: args[leaf.index])[0]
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
    **{
        name: partial(stirling.remainder, k, log=pt.log, less=pt.lt, where=pt.switch)
        for k, name in enumerate(stirling.NAMES)
    },
    "and": lambda a, b: pt.neq(a, 0) & pt.neq(b, 0),
    "or": lambda a, b: pt.neq(a, 0) | pt.neq(b, 0),
}
