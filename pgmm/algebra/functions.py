"""The functions that expressions may hold, and the rewrites that keep them stable.

PyMC writes a density as the log of a probability, which rounds to 0 or 1 in the tails. The rules
here move such logs inside, whichever distribution or hand-written link they came from.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pgmm.algebra import stirling
from pgmm.algebra.expression import (
    BIG,
    ONE,
    TINY,
    ZERO,
    Bounds,
    Expr,
    Operand,
    add,
    constant,
    factors,
    intercept,
    lift,
    linear,
    node,
    product,
    scaled,
    summands,
)

ROOT2 = math.sqrt(2)
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_REAL, _POSITIVE, _UNIT, _ANY = (-BIG, BIG), (TINY, BIG), (0.0, 1.0), (-math.inf, math.inf)


def _log_of_sum(a: Any, b: Any) -> Any:
    """``np.logaddexp``, from functions that NumPy vectorises."""
    with np.errstate(invalid="ignore"):
        gap = np.fmin(-np.abs(a - b), 0)  # zero for equal infinities
    return np.maximum(a, b) + np.log1p(np.exp(gap))


def _log1mexp(x: Any) -> Any:
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


class Function(NamedTuple):
    numpy: Callable[..., Any]
    image: Bounds = _ANY  # of the finite numbers in its domain
    rising: bool = False


FUNCTIONS = {
    "exp": Function(np.exp, _POSITIVE, True),
    "expm1": Function(np.expm1, (-1.0, BIG), True),
    "log": Function(np.log, _REAL, True),
    "log1p": Function(np.log1p, _REAL, True),
    "sqrt": Function(np.sqrt, (0.0, BIG), True),
    "abs": Function(np.abs, (0.0, BIG)),
    "pow": Function(np.power),
    "sigmoid": Function(special.expit, (TINY, 1.0), True),
    "softplus": Function(lambda x: np.logaddexp(0, x), _POSITIVE, True),
    "logaddexp": Function(_log_of_sum),
    "log1mexp": Function(_log1mexp, (-math.inf, 0.0)),
    "ndtr": Function(special.ndtr, (TINY, 1.0), True),
    "log_ndtr": Function(special.log_ndtr, (-BIG, 0.0), True),
    # The inverse Mills ratio, the derivative of log_ndtr.
    "mills": Function(lambda x: math.sqrt(2 / math.pi) / special.erfcx(-x / ROOT2), _POSITIVE),
    "erfcx": Function(special.erfcx, _POSITIVE),
    # log(1 - exp(-exp(x)))
    "log_cloglog": Function(
        lambda x: np.where(x < -40, x, _log1mexp(-np.exp(x))), (-BIG, 0.0), True
    ),
    "gammaln": Function(special.gammaln),
    **{
        name: Function(partial(stirling.remainder, k, log=np.log, less=np.less, where=np.where))
        for k, name in enumerate(stirling.NAMES)
    },
    "lt": Function(np.less, _UNIT),
    "le": Function(np.less_equal, _UNIT),
    "eq": Function(np.equal, _UNIT),
    "and": Function(np.logical_and, _UNIT),
    "or": Function(np.logical_or, _UNIT),
    "switch": Function(np.where),
}


def apply(name: str, *operands: Operand) -> Expr:
    """``name(*operands)``, simplified."""
    args = tuple(map(lift, operands))
    if all(a.op == "constant" for a in args):
        with np.errstate(all="ignore"):
            return constant(FUNCTIONS[name].numpy(*(np.float64(a.value) for a in args)))
    simpler = _RULES[name](*args) if name in _RULES else None
    return simpler or node(name, args, None, _bounds(name, args))


def _bounds(name: str, args: tuple[Expr, ...]) -> Bounds:
    function, x = FUNCTIONS[name], args[0]
    if name == "switch":
        return min(args[1].low, args[2].low), max(args[1].high, args[2].high)
    if name == "logaddexp":
        return max(a.low for a in args), BIG if all(a.high <= BIG for a in args) else math.inf
    if name in ("gammaln", *stirling.NAMES) and x.low > 0 and x.finite:
        return _REAL
    if not function.rising:
        return function.image if function.image == _UNIT or x.finite else _ANY
    with np.errstate(all="ignore"):
        low, high = (float(function.numpy(np.float64(end))) for end in (x.low, x.high))
    if math.isnan(low):
        low = 0.0 if name == "sqrt" else -math.inf
    elif x.low > -math.inf and not (name in ("log", "log1p") and low == -math.inf):
        low = min(max(low, function.image[0]), BIG)
    if x.high < math.inf:
        high = max(min(high, function.image[1]), function.image[0])
    return low, math.inf if math.isnan(high) else high


def _unary(name: str) -> Callable[[Operand], Expr]:
    return lambda x: apply(name, x)


exp, log, log1p, sqrt, absolute = map(_unary, ("exp", "log", "log1p", "sqrt", "abs"))
sigmoid, softplus = map(_unary, ("sigmoid", "softplus"))


def switch(condition: Operand, yes: Operand, no: Operand) -> Expr:
    return apply("switch", condition, yes, no)


def less(a: Operand, b: Operand) -> Expr:
    return apply("lt", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return switch(less(a, b), b, a)


def minimum(a: Operand, b: Operand) -> Expr:
    return switch(less(b, a), b, a)


def settle(x: Expr) -> Expr:
    """``x``, or its stable form if it is a sum such as ``1 - sigmoid(a)``."""
    terms, offset = summands(x), intercept(x)
    chances = {term: weight for term, weight in terms if term.op in ("sigmoid", "ndtr")}
    for term, weight in chances.items() if len(chances) > 1 else ():
        if chances.get(other := apply(term.op, -term.args[0])) == weight:
            return settle(linear([(x, 1.0), (term, -weight), (other, -weight)], weight))
    if len(terms) == 1 and offset:
        ((term, weight),) = terms
        if weight == -offset and term.op in ("sigmoid", "ndtr"):
            return offset * apply(term.op, -term.args[0])
        if weight == -offset and term.op == "exp":
            return weight * apply("expm1", term.args[0])
        if weight == offset and term.op == "expm1":
            return weight * exp(term.args[0])
        if weight == offset and term.op == "exp":
            return weight / sigmoid(-term.args[0])
    return x


def _difference(x: Expr, name: str) -> tuple[Expr, Expr] | None:
    """(a, b) if ``x`` is ``name(a) - name(b)``."""
    terms = sorted(summands(x), key=lambda pair: -pair[1])
    if [(t.op, c) for t, c in terms] == [(name, 1.0), (name, -1.0)] and not intercept(x):
        return terms[0][0].args[0], terms[1][0].args[0]
    return None


def _log(x: Expr) -> Expr | None:
    terms, offset = summands(x), intercept(x)
    match x.op:
        case "exp":
            return x.args[0]
        case "sigmoid":
            return -softplus(-x.args[0])
        case "ndtr":
            return apply("log_ndtr", x.args[0])
        case "sqrt":
            return 0.5 * log(x.args[0])
        case "switch":
            return switch(x.args[0], log(x.args[1]), log(x.args[2]))
        case "product":
            inside = {"exp", "sigmoid", "ndtr", "sqrt"}
            apart = [(b, p) for b, p in factors(x) if b.op in inside]
            rest = product((b, p) for b, p in factors(x) if b.op not in inside)
            return linear((log(b), p) for b, p in apart) + log(rest) if apart else None
        case "sum" if len(terms) == 1 and not offset:
            ((term, weight),) = terms
            if weight > 0:
                return math.log(weight) + log(term)
            if term.op == "expm1":
                return math.log(-weight) + apply("log1mexp", term.args[0])
        case "sum" if settle(x) is not x:
            return log(settle(x))
        case "sum" if pair := _difference(x, "sigmoid"):
            a, b = pair
            return -softplus(-a) - softplus(b) + apply("log1mexp", b - a)
        case "sum" if pair := _difference(x, "ndtr"):
            flip = less(0, add(*pair))  # work in the tail where the probabilities are small
            upper = apply("log_ndtr", switch(flip, -pair[1], pair[0]))
            lower = apply("log_ndtr", switch(flip, -pair[0], pair[1]))
            return upper + apply("log1mexp", lower - upper)
        case "sum" if pair := _difference(x, "exp"):
            return pair[0] + apply("log1mexp", pair[1] - pair[0])
        case "sum" if offset == 1:
            return log1p(x - 1)
    return None


def _log1p(x: Expr) -> Expr | None:
    return log(settle(1 + x)) if settle(1 + x) is not 1 + x else None


def _log1mexp_rule(x: Expr) -> Expr | None:
    if x.op == "log":
        return log(settle(1 - x.args[0]))
    if x.op == "log_ndtr" or (-x).op == "softplus":
        return log(settle(1 - exp(x)))
    rate = -x
    if rate.low > 0 and any(base.op == "exp" for base, _ in factors(scaled(rate)[1])):
        return apply("log_cloglog", log(rate))
    return None


def _exp(x: Expr) -> Expr | None:
    if x.op == "log" and x.args[0].low >= 0:
        return x.args[0]
    if x.op == "log_ndtr":
        return apply("ndtr", x.args[0])
    return sigmoid(-(-x).args[0]) if (-x).op == "softplus" else None


def _sqrt(x: Expr) -> Expr | None:
    number, rest = scaled(x)
    if x.op == "exp":
        return exp(0.5 * x.args[0])
    if number > 0 and all(power % 2 == 0 for _, power in factors(rest)):
        return math.sqrt(number) * absolute(product((b, p // 2) for b, p in factors(rest)))
    return None


def _abs(x: Expr) -> Expr | None:
    if x.low >= 0 or x.high <= 0:
        return x if x.low >= 0 else -x
    number, rest = scaled(x)
    return None if number == 1 else abs(number) * absolute(rest)


def _pow(x: Expr, y: Expr) -> Expr | None:
    if y.op == "constant" and abs(y.value) <= 16 and (2 * y.value).is_integer():
        return x ** int(y.value) if y.value.is_integer() else sqrt(x) ** int(2 * y.value)
    return exp(y * log(x)) if x.low > 0 else None


def _logaddexp(a: Expr, b: Expr) -> Expr | None:
    return b if a.high == -math.inf else a if b.high == -math.inf else None


def _compare(name: str) -> Callable[[Expr, Expr], Expr | None]:
    def rule(a: Expr, b: Expr) -> Expr | None:
        if a is ZERO and (pair := _difference(b, "sigmoid") or _difference(b, "ndtr")):
            return apply(name, 0, pair[0] - pair[1])
        cases = [(a, b), (settle(a - b), ZERO)] if a.finite and b.finite else [(a, b)]
        for x, y in cases:
            if x.high < y.low:
                return ZERO if name == "eq" else ONE
            if x.low > y.high or (name == "lt" and x.low >= y.high):
                return ZERO
            if x.high <= y.low and (name == "le" or (name == "eq" and x.low >= y.high)):
                return ONE
        return None

    return rule


def _truth(x: Expr) -> bool | None:
    return True if x.low > 0 or x.high < 0 else False if x.low == x.high == 0 else None


def _and(a: Expr, b: Expr) -> Expr | None:
    if _truth(a) is False or _truth(b) is False:
        return ZERO
    return switch(b, 1, 0) if _truth(a) else switch(a, 1, 0) if _truth(b) else None


def _or(a: Expr, b: Expr) -> Expr | None:
    if _truth(a) or _truth(b):
        return ONE
    if _truth(a) is False or _truth(b) is False:
        return switch(b if _truth(a) is False else a, 1, 0)
    return None


def _switch(condition: Expr, yes: Expr, no: Expr) -> Expr | None:
    if _truth(condition) is not None or yes is no:
        return yes if _truth(condition) else no
    if yes is ONE and no is ZERO and condition.op in ("lt", "le", "eq", "and", "or"):
        return condition
    # PyMC's negative binomial turns into a Poisson past alpha = 1e10, where its own formula has
    # lost its digits. Ours has not (see `stable_gamma`), so one branch serves.
    if condition.op == "lt" and condition.args[0] is constant(1e10) and _has_gammaln(no):
        return no
    # PyMC's normal tail, whose two branches are one function.
    if condition.op == "lt" and condition.args[1] is ZERO and yes.op == "log1p":
        z = condition.args[0]
        scaled_tail = apply("erfcx", switch(condition, -z, z) / ROOT2)
        if no is log(scaled_tail) - z**2 / 2 - math.log(2):
            return apply("log_ndtr", -z)
    # One call of an expensive function instead of two, as in a Bernoulli density.
    (a, f), (b, g) = scaled(yes), scaled(no)
    if a == b and f.op == g.op and f.op in ("softplus", "log_ndtr") and f.args[0] is -g.args[0]:
        return a * apply(f.op, switch(condition, 1, -1) * f.args[0])
    return None


def _has_gammaln(x: Expr) -> bool:
    return any(term.op == "gammaln" for term, _ in summands(x))


_RULES: dict[str, Callable[..., Expr | None]] = {
    "log": _log,
    "log1p": _log1p,
    "log1mexp": _log1mexp_rule,
    "exp": _exp,
    "sqrt": _sqrt,
    "abs": _abs,
    "pow": _pow,
    "logaddexp": _logaddexp,
    "and": _and,
    "or": _or,
    "switch": _switch,
    **{name: _compare(name) for name in ("lt", "le", "eq")},
}


def without_complements(x: Expr) -> Expr:
    """A sum with ``w`` for ``w sigmoid(a) + w sigmoid(-a)``, as a beta's two shapes add up."""
    weights = dict(summands(x))
    for term, weight in weights.items():
        for base, power in factors(term):
            is_chance = base.op == "sigmoid" and power == 1
            if is_chance and weights.get(other := term / base * sigmoid(-base.args[0])) == weight:
                return without_complements(x + weight * (term / base - term - other))
    return x


def stable_gamma(x: Expr, is_data: Callable[[Expr], bool]) -> Expr:
    """``x`` with each ``gammaln`` among its summands written out by Stirling's formula.

    ``gammaln(b + y) - gammaln(b)`` is taken together, so it keeps its digits as ``b`` grows.
    """
    gammas = {t.args[0]: c for t, c in summands(x) if t.op == "gammaln" and not is_data(t)}
    if not gammas:
        return x
    parts = [x - linear((apply("gammaln", a), c) for a, c in gammas.items())]
    while gammas:
        a, weight = gammas.popitem()
        b = next((b for b, c in gammas.items() if c == -weight and is_data(a - b)), None)
        if b is None:
            # Term by term, so that each can cancel its like in the density.
            parts.append(weight * (a * log(a) - 0.5 * log(a) - a + HALF_LOG_2PI + _remainder(a)))
            continue
        del gammas[b]
        if (a - b).high <= 0:
            a, b, weight = b, a, -weight
        y = a - b
        gap = (b - 0.5) * log1p(y / b) + y * log(a) - y + _remainder(a) - _remainder(b)
        parts.append(weight * gap)
    return add(*parts)


def _remainder(x: Expr) -> Expr:
    return apply(stirling.NAMES[0], x)
