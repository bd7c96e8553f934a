"""PyTensor's scalar ops as expressions, and their derivatives as PyTensor gives them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.gradient import DisconnectedType, NullType
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.elemwise import Elemwise

from pgmm.algebra.expression import (
    ONE,
    ZERO,
    Expr,
    add,
    constant,
    multiply,
    node,
    symbol,
)
from pgmm.algebra.functions import (
    FUNCTIONS,
    ROOT2,
    apply,
    exp,
    less,
    log,
    maximum,
    minimum,
    settle,
    sigmoid,
    switch,
)
from pgmm.algebra.vectors import Element, VectorFunction

# Functions that have the same meaning on both sides.
SAME = {
    "exp": ps.exp,
    "expm1": ps.expm1,
    "log": ps.log,
    "log1p": ps.log1p,
    "sqrt": ps.sqrt,
    "abs": ps.abs,
    "pow": ps.pow,
    "sigmoid": ps.sigmoid,
    "softplus": ps.softplus,
    "log1mexp": ps.log1mexp,
    "erfcx": ps.erfcx,
    "gammaln": ps.gammaln,
    "lt": ps.lt,
    "le": ps.le,
    "eq": ps.eq,
    "switch": ps.switch,
}
_NAMES = {type(op): name for name, op in SAME.items()}

_SPELLED: dict[type, Any] = {
    ps.Add: lambda *args: settle(add(*args)),
    ps.Sub: lambda a, b: settle(a - b),
    ps.Mul: multiply,
    ps.TrueDiv: lambda a, b: a / b,
    ps.Neg: lambda x: -x,
    ps.Reciprocal: lambda x: 1 / x,
    ps.Sqr: lambda x: x**2,
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.GT: lambda a, b: less(b, a),
    ps.GE: lambda a, b: apply("le", b, a),
    ps.NEQ: lambda a, b: 1 - apply("eq", a, b),
    ps.AND: lambda *args: reduce(lambda a, b: apply("and", a, b), args),
    ps.OR: lambda *args: reduce(lambda a, b: apply("or", a, b), args),
    ps.Invert: lambda x: 1 - x,
    ps.IsNan: lambda x: ZERO if x.finite else 1 - apply("eq", x, x),
    ps.IsInf: lambda x: apply("eq", apply("abs", x), math.inf),
    ps.Maximum: lambda *args: reduce(maximum, args),
    ps.Minimum: lambda *args: reduce(minimum, args),
    ps.Clip: lambda x, low, high: minimum(maximum(x, low), high),
    ps.Sign: lambda x: less(0, x) - less(x, 0),
    ps.Log2: lambda x: log(x) / math.log(2),
    ps.Log10: lambda x: log(x) / math.log(10),
    ps.Exp2: lambda x: exp(x * math.log(2)),
    ps.Tanh: lambda x: 2 * sigmoid(2 * x) - 1,
    ps.Erfc: lambda x: 2 * apply("ndtr", -ROOT2 * x),
    ps.Erf: lambda x: 2 * apply("ndtr", ROOT2 * x) - 1,
    ps.Gamma: lambda x: exp(apply("gammaln", x)) if x.low > 0 else foreign(ps.gamma, [x]),
    # A Poisson's chance of zero, which truncation subtracts from one.
    ps.GammaIncC: lambda k, x: exp(-x) if k.low == k.high == 1 else foreign(ps.gammaincc, [k, x]),
}


def from_scalar(op: Any, args: Sequence[Expr]) -> Expr:
    """The PyTensor scalar ``op`` applied to ``args``."""
    if type(op) in _NAMES:
        return apply(_NAMES[type(op)], *args)
    if type(op) in _SPELLED:
        return _SPELLED[type(op)](*args)
    if isinstance(op, ps.Cast):
        kind = np.dtype(op.o_type.dtype).kind
        if kind == "f" or args[0].op in ("lt", "le", "eq", "and", "or"):
            return args[0]
        return switch(args[0], 1, 0) if kind == "b" else foreign(ps.trunc, args)
    if isinstance(op, ps.Composite):
        return _from_graph(op.outputs[0], dict(zip(op.inputs, args, strict=True)))
    return foreign(op, args)


def foreign(op: Any, args: Sequence[Expr]) -> Expr:
    """A function with no rule here: a PyTensor scalar op, or one of `vectors`."""
    if isinstance(op, Element) and not args[0].symbols:
        return constant(op(args[0].value(*(a.value for a in args[0].args))))
    if not isinstance(op, VectorFunction) and all(a.op == "constant" for a in args):
        return constant(numpy_function(op)(*(np.float64(a.value) for a in args)))
    return node("foreign", tuple(args), op, (-math.inf, math.inf))


def numpy_function(op: Any) -> Callable[..., Any]:
    return _ufunc(op) if isinstance(op, ps.ScalarOp) else op


@cache
def _ufunc(op: Any) -> Callable[..., Any]:
    name, inputs, _ = getattr(op, "nfunc_spec", None) or (None, None, None)
    if isinstance(op, ps.Add | ps.Mul):
        return lambda *args: reduce(np.add if isinstance(op, ps.Add) else np.multiply, args)
    if isinstance(op, ps.Clip):
        return np.clip
    if name and inputs == op.nin:
        return resolve_name(name if "." in name else f"numpy.{name}")
    if type(op) in _NAMES:
        return FUNCTIONS[_NAMES[type(op)]].numpy
    return np.vectorize(op.impl, otypes=[float])


def _from_graph(output: Variable, known: dict[Variable, Expr]) -> Expr:
    if output not in known:
        if isinstance(output, Constant):
            return constant(output.data)
        op = output.owner.op
        args = [_from_graph(x, known) for x in output.owner.inputs]
        if isinstance(op, ps.ScalarOp | Elemwise):
            if len(output.owner.outputs) > 1:
                raise NotImplementedError
            known[output] = from_scalar(getattr(op, "scalar_op", op), args)
        else:  # a conversion between a scalar and a 0-d tensor
            (known[output],) = args
    return known[output]


@cache
def partials(op: Any, arity: int) -> tuple[Expr | None, ...]:
    """The derivative of ``op`` in each argument, over the symbols ``argument``.

    ``None`` marks one that PyTensor does not have in closed form.
    """
    if not isinstance(op, ps.ScalarOp):
        return (None,) * arity
    inputs, seed = [ps.float64() for _ in range(arity)], ps.float64()
    known = {x: symbol("argument", i) for i, x in enumerate(inputs)} | {seed: ONE}
    try:
        graphs = op.pullback(inputs, [op(*inputs)], [seed])
    except (MethodNotDefined, NotImplementedError):
        return (None,) * arity

    def convert(graph: Variable) -> Expr | None:
        if isinstance(graph.type, DisconnectedType):
            return ZERO
        try:
            return None if isinstance(graph.type, NullType) else _from_graph(graph, known)
        except NotImplementedError:
            return None

    return tuple(map(convert, graphs))
