"""Scalar expressions in a canonical form.

Equal expressions are the same object, so common parts are shared, ``x - x`` vanishes, and an
expression can key a cache. Each node knows bounds on its value, which settle most of PyMC's checks.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

from pgmm.threads import fork_safe_lock

# As bounds, these two stand for "finite" and "strictly positive".
BIG = sys.float_info.max
TINY = math.ulp(0.0)

type Bounds = tuple[float, float]
type Operand = Expr | float


@dataclass(frozen=True)
class Symbol:
    """A free input. ``kind`` says what it stands for, and ``index`` which one."""

    kind: str
    index: int
    bounds: Bounds = (-BIG, BIG)


class Expr:
    """A node. Build one with the operators, `symbol`, `constant` or `functions.apply`.

    ``value`` is the number of a constant, the `Symbol` of a symbol, the (coefficients, constant)
    of a sum, the integer powers of a product, or the PyTensor op of a foreign function.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "high",
        "kinds",
        "low",
        "op",
        "rank",
        "rates",
        "symbols",
        "value",
    )
    op: str
    args: tuple[Expr, ...]
    value: Any
    low: float
    high: float
    # Orders arguments, the same way in every process: by their form, and then by their numbers.
    rank: tuple[int, int]
    symbols: frozenset[Symbol]
    kinds: frozenset[str]  # of those symbols
    rates: dict[Any, Expr]  # derivatives found so far, which go when the node does

    def __add__(self, other: Operand) -> Expr:
        return add(self, other) if _is_scalar(other) else NotImplemented

    def __sub__(self, other: Operand) -> Expr:
        return linear([(self, 1.0), (lift(other), -1.0)]) if _is_scalar(other) else NotImplemented

    def __rsub__(self, other: Operand) -> Expr:
        return -self + other

    def __mul__(self, other: Operand) -> Expr:
        return multiply(self, other) if _is_scalar(other) else NotImplemented

    def __truediv__(self, other: Operand) -> Expr:
        return product([(self, 1), (lift(other), -1)]) if _is_scalar(other) else NotImplemented

    def __rtruediv__(self, other: Operand) -> Expr:
        return product([(lift(other), 1), (self, -1)])

    def __pow__(self, power: int) -> Expr:
        return product([(self, power)])

    def __neg__(self) -> Expr:
        return linear([(self, -1.0)])

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        match self.op:
            case "constant":
                return f"{self.value:g}"
            case "symbol":
                return f"{self.value.kind}{self.value.index}"
            case "sum":
                terms = [f"{c:+g}*{a}" for a, c in summands(self)]
                return f"({' '.join(terms)} {self.value[1]:+g})"
            case "product":
                return "*".join(f"{a}^{p}" if p != 1 else f"{a}" for a, p in factors(self))
        return f"{self.value or self.op}({', '.join(map(repr, self.args))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.args, self.value, (self.low, self.high))

    @property
    def finite(self) -> bool:
        return self.low > -math.inf and self.high < math.inf


_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_rank = attrgetter("rank")
_adding = fork_safe_lock()
_NONE: frozenset[Any] = frozenset()


def _is_scalar(x: object) -> bool:
    return getattr(x, "ndim", 0) == 0


def node(op: str, args: tuple[Expr, ...], value: Any, bounds: Bounds) -> Expr:
    """The one node with these parts. No simplification is tried."""
    key = (op, args, value)
    found = _NODES.get(key)
    if found is None:
        found = Expr()
        found.op, found.args, found.value = op, args, value
        (found.low, found.high), found.rates = bounds, {}
        found.symbols, found.kinds = _NONE, _NONE
        if op == "symbol":
            found.symbols, found.kinds = frozenset([value]), frozenset([value.kind])
            form = text = f"{value.kind}{value.index}"
        else:
            text = f"{op}{value}"
            form = op if op in ("constant", "sum") else text
        forms, numbers = [crc32(form.encode())], [crc32(text.encode())]
        for a in args:
            forms.append(a.rank[0])
            numbers.append(a.rank[1])
        if len(args) == 1:
            found.symbols, found.kinds = args[0].symbols, args[0].kinds
        elif args:
            found.symbols = _NONE.union(*[a.symbols for a in args])
            found.kinds = _NONE.union(*[a.kinds for a in args])
        found.rank = hash(tuple(forms)), hash(tuple(numbers))
        with _adding:  # another thread may have made the same node meanwhile
            found = _NODES.setdefault(key, found)
    return found


def constant(value: float) -> Expr:
    value = float(value) + 0.0  # -0.0 and 0.0 are one node
    if math.isnan(value):
        return node("constant", (), math.nan, (-math.inf, math.inf))
    return node("constant", (), value, (value, value))


@lru_cache(maxsize=4096)
def symbol(kind: str, index: int) -> Expr:
    return variable(Symbol(kind, index))


def variable(leaf: Symbol) -> Expr:
    return node("symbol", (), leaf, leaf.bounds)


def lift(x: Operand) -> Expr:
    return x if isinstance(x, Expr) else constant(x)


ZERO, ONE = constant(0), constant(1)


def summands(x: Expr) -> list[tuple[Expr, float]]:
    """(term, coefficient) pairs that make up ``x``, apart from its `intercept`."""
    if x.op == "sum":
        return list(zip(x.args, x.value[0], strict=True))
    return [] if x.op == "constant" else [(x, 1.0)]


def intercept(x: Expr) -> float:
    return x.value[1] if x.op == "sum" else x.value if x.op == "constant" else 0.0


def factors(x: Expr) -> list[tuple[Expr, int]]:
    """(base, power) pairs whose product is ``x``."""
    return list(zip(x.args, x.value, strict=True)) if x.op == "product" else [(x, 1)]


def scaled(x: Expr) -> tuple[float, Expr]:
    """``x`` as a number times an expression whose first coefficient is positive."""
    if x.op == "constant":
        return x.value, ONE
    if x.op == "sum":
        coefficients, offset = x.value
        if len(coefficients) == 1 and offset == 0:
            return coefficients[0], x.args[0]
        if coefficients[0] < 0:
            return -1.0, _sum({a: -c for a, c in summands(x)}, -offset)
    return 1.0, x


def add(*terms: Operand) -> Expr:
    return linear((lift(term), 1.0) for term in terms)


def multiply(*terms: Operand) -> Expr:
    return product((lift(term), 1) for term in terms)


def linear(pairs: Iterable[tuple[Expr, float]], offset: float = 0.0) -> Expr:
    """The sum of ``coefficient * term`` over the pairs, plus ``offset``."""
    terms: dict[Expr, float] = {}
    for x, weight in pairs:
        if weight:
            if own := intercept(x):
                offset += weight * own
            for term, coefficient in summands(x):
                terms[term] = terms.get(term, 0.0) + weight * coefficient
    return _sum(terms, offset)


def _sum(terms: dict[Expr, float], offset: float) -> Expr:
    args = tuple(sorted([a for a, c in terms.items() if c], key=_rank))
    if not args or not math.isfinite(offset):
        return constant(offset)
    coefficients = tuple(map(terms.__getitem__, args))
    if offset == 0 and coefficients == (1.0,):
        return args[0]
    low = high = offset
    for a, c in zip(args, coefficients, strict=True):
        ends = _times((a.low, a.high), (c, c))
        low, high = _plus(low, ends[0]), _plus(high, ends[1])
    return node("sum", args, (coefficients, offset + 0.0), (low, high))


def product(pairs: Iterable[tuple[Expr, int]]) -> Expr:
    """The product of ``base ** power`` over the pairs."""
    scale = 1.0
    powers: dict[Expr, int] = {}
    for x, power in pairs:
        number, rest = scaled(x)
        scale *= number**power if number or power >= 0 else math.inf
        if rest is not ONE:
            for base, inner in factors(rest):
                powers[base] = powers.get(base, 0) + inner * power
    if scale == 0:
        return ZERO
    for base, power in powers.items():
        if base.op == "sqrt" and abs(power) > 1 and base.args[0].low >= 0:
            others = [(b, p) for b, p in powers.items() if b is not base]
            return scale * product([*others, (base.args[0], power // 2), (base, power % 2)])
    args = tuple(sorted([a for a, p in powers.items() if p], key=_rank))
    exponents = tuple(map(powers.__getitem__, args))
    if not args:
        return constant(scale)
    if exponents == (1,):
        return linear([(args[0], scale)])
    bounds = (1.0, 1.0)
    for a, power in zip(args, exponents, strict=True):
        bounds = _times(bounds, _power((a.low, a.high), power))
    return _sum({node("product", args, exponents, bounds): scale}, 0.0)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every node under ``roots`` once, each after its arguments."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, ready = stack.pop()
        if ready:
            yield x
        elif x not in seen:
            seen.add(x)
            stack.append((x, True))
            stack += [(a, False) for a in reversed(x.args)]


def _plus(a: float, b: float) -> float:
    return a + b if math.isinf(a) or math.isinf(b) else max(-BIG, min(BIG, a + b))


@lru_cache(maxsize=1024)
def _times(a: Bounds, b: Bounds) -> Bounds:
    ends = []
    for x in a:
        for y in b:
            end = x * y if x and y else 0.0
            if x and y and math.isfinite(x) and math.isfinite(y):
                end = math.copysign(max(TINY, min(BIG, abs(end))), end)
            ends.append(end)
    return min(ends), max(ends)


@lru_cache(maxsize=1024)
def _power(bounds: Bounds, power: int) -> Bounds:
    low, high = bounds
    if power < 0:
        if low > 0:
            low, high = max(1 / high, TINY if high < math.inf else 0), min(1 / low, BIG)
        else:
            low, high = (0.0 if low == 0 else -math.inf), math.inf
    result = (1.0, 1.0)
    for _ in range(abs(power)):
        result = _times(result, (low, high))
    return (max(result[0], 0.0), result[1]) if power % 2 == 0 else result
