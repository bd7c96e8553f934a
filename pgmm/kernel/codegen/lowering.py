"""Each function of an expression in terms of the few that `simd` computes.

The forms are chosen to share their costly parts: ``softplus(x)``, ``sigmoid(x)`` and
``sigmoid(-x)`` together take one ``exp``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from pgmm.algebra import stirling
from pgmm.algebra.expression import Expr, add, node, summands
from pgmm.algebra.functions import ROOT2, absolute, less, log, maximum, switch
from pgmm.kernel.codegen import simd

NATIVE: dict[str, Callable[[simd.Vector], simd.Vector]] = {
    "exp": simd.exp,
    "expm1": simd.expm1,
    "log": simd.log,
    "log1p": simd.log1p,
    "log1p_unit": simd.log1p_unit,
    "erfcx_positive": simd.erfcx_positive,
    "sqrt": lambda x: x.call("sqrt"),
    "abs": lambda x: x.call("fabs"),
}


def raw(name: str, x: Expr) -> Expr:
    """A call that the rewrites leave alone, or they would undo the lowering."""
    return node(name, (x,), None, (-math.inf, math.inf))


def decay(x: Expr) -> Expr:
    return raw("exp", -absolute(x))


def _scaled_tail(x: Expr) -> Expr:
    return 0.5 * raw("erfcx_positive", absolute(x) / ROOT2)


def _bell(x: Expr) -> Expr:
    return raw("exp", -0.5 * absolute(x) ** 2)


def _tail(x: Expr) -> Expr:
    return _scaled_tail(x) * _bell(x)


def _log_ndtr(x: Expr) -> Expr:
    low = less(x, 0)
    return raw("log", switch(low, _scaled_tail(x), 1 - _tail(x))) - switch(low, 0.5 * x**2, 0)


def _mills(x: Expr) -> Expr:
    low = less(x, 0)
    ratio = switch(low, 1, _bell(x)) / switch(low, _scaled_tail(x), 1 - _tail(x))
    return ratio / math.sqrt(2 * math.pi)


def _erfcx(x: Expr) -> Expr:
    positive = raw("erfcx_positive", absolute(x))
    return switch(less(x, 0), 2 * raw("exp", x**2) - positive, positive)


def _log1mexp(x: Expr) -> Expr:
    return raw("log", -raw("expm1", x))


def as_product(x: Expr) -> tuple[Expr, list[Expr]]:
    """``x`` as ``rest - log(product of parts)``, each part between 1 and 2.

    A sum of logs is the log of a product, so a cluster's rows can share one ``log``.
    """
    logs = [term for term, weight in summands(x) if term.op == "softplus" and weight == -1]
    rest = x + add(*(term - maximum(term.args[0], 0) for term in logs))
    return rest, [1 + decay(term.args[0]) for term in logs]


LOWERED: dict[str, Callable[..., Expr]] = {
    "sigmoid": lambda x: switch(less(x, 0), decay(x), 1) / (1 + decay(x)),
    "softplus": lambda x: maximum(x, 0) + raw("log1p_unit", decay(x)),
    "logaddexp": lambda a, b: maximum(a, b) + raw("log1p_unit", decay(a - b)),
    "log1mexp": _log1mexp,
    "log_cloglog": lambda x: switch(less(x, -40), x, _log1mexp(-raw("exp", x))),
    "ndtr": lambda x: switch(less(x, 0), _tail(x), 1 - _tail(x)),
    "log_ndtr": _log_ndtr,
    "mills": _mills,
    "erfcx": _erfcx,
    **{
        name: partial(stirling.remainder, k, log=log, less=less, where=switch)
        for k, name in enumerate(stirling.NAMES)
    },
}
