"""Substitution, differentiation and NumPy evaluation of expressions."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps

from pgmm.algebra import stirling
from pgmm.algebra.expression import (
    ONE,
    ZERO,
    Expr,
    Symbol,
    add,
    factors,
    linear,
    product,
    summands,
    symbol,
    walk,
)
from pgmm.algebra.functions import (
    FUNCTIONS,
    HALF_LOG_2PI,
    absolute,
    apply,
    exp,
    minimum,
    sigmoid,
    sqrt,
    switch,
)
from pgmm.algebra.translate import SAME, foreign, numpy_function, partials
from pgmm.algebra.vectors import Element, VectorFunction

_STEPS = (1e-5, 2e-4, 2e-3, 1e-2)  # of a central difference, by its order


def rebuild(x: Expr, args: Sequence[Expr]) -> Expr:
    """The operation of ``x`` on other arguments."""
    if tuple(args) == x.args:
        return x
    if x.op == "sum":
        return linear(zip(args, x.value[0], strict=True), x.value[1])
    if x.op == "product":
        return product(zip(args, x.value, strict=True))
    return foreign(x.value, args) if x.op == "foreign" else apply(x.op, *args)


def transform(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Rewrite every node by ``rule``, arguments first."""
    done: dict[Expr, Expr] = {}
    for x in walk(roots):
        done[x] = rule(rebuild(x, [done[a] for a in x.args]))
    return [done[root] for root in roots]


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """``root`` with symbols replaced, all at once."""
    done = dict(values)
    for x in walk([root]):
        if x not in done:
            done[x] = rebuild(x, [done[a] for a in x.args])
    return done[root]


def derivative(x: Expr, wrt: Expr) -> Expr:
    return tangent(x, ((wrt, ONE),))


def gradient(x: Expr, wrt: Iterable[Expr]) -> list[Expr]:
    return [derivative(x, w) for w in wrt]


def tangent(x: Expr, seeds: tuple[tuple[Expr, Expr], ...]) -> Expr:
    """The derivative of ``x`` when each symbol moves at the rate paired with it.

    Forward mode, so an infinity in the unused branch of a switch stays there.
    """
    if x.op in ("lt", "le", "eq", "and", "or") or all(s.value not in x.symbols for s, _ in seeds):
        return ZERO
    if seeds not in x.rates:
        x.rates[seeds] = _tangent(x, seeds)
    return x.rates[seeds]


def _tangent(x: Expr, seeds: tuple[tuple[Expr, Expr], ...]) -> Expr:
    if x.op == "symbol":
        return dict(seeds)[x]
    if x.op == "sum":
        return linear((tangent(a, seeds), c) for a, c in summands(x))
    if x.op == "switch":
        return switch(x.args[0], tangent(x.args[1], seeds), tangent(x.args[2], seeds))
    if isinstance(x.value, VectorFunction):
        return foreign(x.value.tangent, [*x.args, *(tangent(a, seeds) for a in x.args)])
    if isinstance(x.value, Element):
        return foreign(x.value, [tangent(x.args[0], seeds)])
    rates = [(i, tangent(a, seeds)) for i, a in enumerate(x.args)]
    return add(*(_partial(x, i) * rate for i, rate in rates if rate is not ZERO))


def _partial(x: Expr, i: int) -> Expr:
    a = x.args[i]
    match x.op:
        case "product":
            return x.value[i] * product([*factors(x), (a, -1)])
        case "logaddexp":
            return sigmoid(a - x.args[1 - i])
        case "ndtr":
            return exp(-0.5 * a**2 - HALF_LOG_2PI)
        case "log_ndtr":
            return apply("mills", a)
        case "mills":
            return -x * (a + x)
        case name if name in stirling.NAMES:
            return apply(stirling.NAMES[stirling.NAMES.index(name) + 1], a)
        case "log_cloglog":
            capped = minimum(a, 10)  # the slope is exactly zero long before exp overflows
            return exp(capped - exp(capped) - x)
    function = x.value if x.op == "foreign" else SAME[x.op]
    if not isinstance(function, Difference):
        function = Difference(function, (0,) * len(x.args))
    return substitute(function.partial(i), dict(zip(function.arguments, x.args, strict=True)))


@dataclass(frozen=True)
class Difference:
    """A derivative of a scalar op that has no closed form, with an order for each argument.

    It is one central difference, whose step suits its whole order. Differences of differences
    would leave nothing but rounding error by the fourth order, which Laplace's Hessian needs.
    """

    op: Any
    orders: tuple[int, ...]

    @property
    def arguments(self) -> list[Expr]:
        return [symbol("argument", i) for i in range(len(self.orders))]

    def partial(self, i: int) -> Expr:
        """Its derivative in one more argument, in closed form if the op's is."""
        if (closed := partials(self.op, len(self.orders))[i]) is None:
            orders = tuple(order + (j == i) for j, order in enumerate(self.orders))
            return foreign(Difference(self.op, orders), self.arguments)
        for argument, order in zip(self.arguments, self.orders, strict=True):
            for _ in range(order):
                closed = derivative(closed, argument)
        return closed

    def stencil(self, args: Sequence[Expr]) -> Expr:
        """Its value, as a weighted sum of the op's."""
        width = _STEPS[min(sum(self.orders), len(_STEPS)) - 1]
        # A distribution function changes over the square root of its shape, which stays positive.
        is_shape = isinstance(self.op, ps.BetaInc | ps.GammaInc | ps.GammaIncC)
        steps = [width * (a / sqrt(1 + a) if is_shape else 1 + absolute(a)) for a in args]
        terms = []
        for places in itertools.product(*(range(n + 1) for n in self.orders)):
            parts = list(zip(args, steps, self.orders, places, strict=True))
            point = [a + (n / 2 - k) * step for a, step, n, k in parts]
            weight = math.prod((-1) ** k * math.comb(n, k) for _, _, n, k in parts)
            terms.append((foreign(self.op, point), float(weight)))
        return linear(terms) / product(zip(steps, self.orders, strict=True))

    def __call__(self, *values: Any) -> Any:
        return Evaluator([self.stencil(self.arguments)])(lambda leaf: values[leaf.index])[0]


def is_affine(x: Expr, kind: str) -> bool:
    """Whether ``x`` is affine in the symbols of this kind, jointly."""
    if kind not in x.kinds or x.op == "symbol":
        return True
    if x.op == "sum":
        return all(is_affine(a, kind) for a in x.args)
    if x.op == "switch":
        return kind not in x.args[0].kinds and all(is_affine(a, kind) for a in x.args[1:])
    if x.op == "product":
        (base, power), *others = [(b, p) for b, p in factors(x) if kind in b.kinds]
        return not others and power == 1 and is_affine(base, kind)
    return False


class Evaluator:
    """Evaluates expressions with NumPy, keeping each array only while it is needed."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        self.roots = list(roots)
        self._order = list(walk(roots))
        self._uses = Counter([*roots, *(a for x in self._order for a in x.args)])

    def __call__(self, lookup: Callable[[Symbol], Any]) -> list[Any]:
        values: dict[Expr, Any] = {}
        uses = dict(self._uses)
        with np.errstate(all="ignore"):
            for x in self._order:
                if x.op == "symbol":
                    values[x] = np.asarray(lookup(x.value), float)
                    continue
                values[x] = _compute(x, [values[a] for a in x.args])
                for a in x.args:
                    uses[a] -= 1
                    if not uses[a]:
                        del values[a]
        return [values[root] for root in self.roots]


def _compute(x: Expr, args: list[Any]) -> Any:
    if x.op == "constant":
        return np.float64(x.value)
    if x.op == "sum":
        terms = (a if c == 1 else c * a for a, c in zip(args, x.value[0], strict=True))
        return sum(terms, x.value[1]) if x.value[1] else sum(terms, next(terms))
    if x.op == "product":
        terms = (a if p == 1 else a**p for a, p in zip(args, x.value, strict=True))
        return math.prod(terms, start=next(terms))
    function = numpy_function(x.value) if x.op == "foreign" else FUNCTIONS[x.op].numpy
    return np.asarray(function(*args), float)


def is_smooth(x: Expr) -> bool:
    """Whether no kink or step depends on the effects. Its derivatives would not show one."""
    return not any(y.op in ("lt", "le", "eq", "abs") and "effect" in y.kinds for y in walk([x]))
