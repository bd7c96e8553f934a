"""Vectors of eight doubles in Numba's code generator, and their elementary functions.

``exp`` and ``log`` are polynomials, written out in place. A call to the C library would handle one
number at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from scipy import special

LANES = 8
DOUBLE, INT = ir.DoubleType(), ir.IntType(64)
DOUBLES, INTS = ir.VectorType(DOUBLE, LANES), ir.VectorType(INT, LANES)
_FUSE = ("contract",)  # fused multiply-add, and no other liberty with the arithmetic
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10


class Vector:
    """A value being computed. Arithmetic on it emits instructions."""

    def __init__(self, code: ir.IRBuilder, value: ir.Value) -> None:
        self.code, self.value = code, value

    def _of(self, other: Vector | float) -> ir.Value:
        return other.value if isinstance(other, Vector) else ir.Constant(DOUBLES, float(other))

    def _binary(self, name: str, a: Vector | float, b: Vector | float) -> Vector:
        return Vector(self.code, getattr(self.code, name)(self._of(a), self._of(b), flags=_FUSE))

    def __add__(self, other: Vector | float) -> Vector:
        return self._binary("fadd", self, other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._binary("fsub", self, other)

    def __rsub__(self, other: float) -> Vector:
        return self._binary("fsub", other, self)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._binary("fmul", self, other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> Vector:
        return self._binary("fdiv", other, self)

    def test(self, relation: str, other: Vector | float) -> ir.Value:
        compare = self.code.fcmp_unordered if relation == "!=" else self.code.fcmp_ordered
        return compare(relation, self.value, self._of(other))

    def where(self, mask: ir.Value, yes: Vector | float, no: Vector | float) -> Vector:
        return Vector(self.code, self.code.select(mask, self._of(yes), self._of(no)))

    def call(self, name: str) -> Vector:
        return Vector(self.code, call(self.code, f"llvm.{name}.v{LANES}f64", DOUBLES, self.value))

    def permuted(self, lanes: Sequence[int]) -> Vector:
        order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(lanes))
        return Vector(self.code, self.code.shuffle_vector(self.value, self.value, order))

    def total(self) -> Vector:
        """The sum of the lanes, in every lane."""
        x = self
        for bit in (4, 2, 1):
            x = x + x.permuted([lane ^ bit for lane in range(LANES)])
        return x

    def polynomial(self, coefficients: Sequence[float]) -> Vector:
        """Coefficients run upward. Even and odd powers are apart, to halve the latency."""
        square = self * self
        halves = []
        for part in (coefficients[0::2], coefficients[1::2]):
            value = square * part[-1] + part[-2]
            for coefficient in reversed(part[:-2]):
                value = value * square + coefficient
            halves.append(value)
        return halves[1] * self + halves[0]


def call(code: ir.IRBuilder, name: str, result: ir.Type, argument: ir.Value) -> ir.Value:
    """Call a function that is defined elsewhere."""
    if name not in code.module.globals:
        ir.Function(code.module, ir.FunctionType(result, [argument.type]), name)
    return code.call(code.module.get_global(name), [argument])


def splat(code: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    kind = ir.VectorType(scalar.type, LANES)
    first = code.insert_element(ir.Constant(kind, None), scalar, ir.IntType(32)(0))
    return code.shuffle_vector(
        first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
    )


def _ints(value: int) -> ir.Value:
    return ir.Constant(INTS, value - (value >> 63 << 64))


def exp(x: Vector) -> Vector:
    """Zero below -707, where the result would soon be subnormal."""
    code, magic = x.code, 1.5 * 2**52  # adding it rounds to an integer, kept in the low bits
    rounded = x * (1 / math.log(2)) + magic
    k = rounded - magic
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    bits = code.shl(code.add(code.bitcast(rounded.value, INTS), _ints(1022)), _ints(52))
    half_power = Vector(code, code.bitcast(bits, DOUBLES))
    value = (r.polynomial([2 / math.factorial(n) for n in range(1, 13)]) * r + 2) * half_power
    return x.where(x.test("<", -707), 0, x.where(x.test(">", 709.79), math.inf, value))


def expm1(x: Vector) -> Vector:
    series = x.polynomial([1 / math.factorial(n) for n in range(1, 16)]) * x
    return x.where(x.call("fabs").test("<", 0.5), series, exp(x) - 1)


def _log_ratio(s: Vector) -> Vector:
    """log((1 + s) / (1 - s)) for s within 0.172 of zero."""
    square = s * s
    return square.polynomial([2 / n for n in range(3, 21, 2)]) * (square * s) + (s + s)


def log(x: Vector) -> Vector:
    code = x.code
    subnormal = x.test("<", 2.0**-1022)
    bits = code.bitcast(x.where(subnormal, x * 2.0**54, x).value, INTS)
    power = code.ashr(code.sub(bits, _ints(0x3FE6A09E667F3BCD)), _ints(52))  # from sqrt(1/2)
    m = Vector(code, code.bitcast(code.sub(bits, code.shl(power, _ints(52))), DOUBLES))
    k = Vector(code, code.sitofp(code.trunc(power, ir.VectorType(ir.IntType(32), LANES)), DOUBLES))
    k = k - x.where(subnormal, 54, 0)
    value = k * _LN2_HIGH + (k * _LN2_LOW + _log_ratio((m - 1) / (m + 1)))
    edge = x.where(x.test("==", 0), -math.inf, x.where(x.test(">", 0), x, math.nan))
    return x.where(code.and_(x.test(">", 0), x.test("<", math.inf)), value, edge)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + x.where(lost.test("==", lost), lost, 0)


def log1p_unit(x: Vector) -> Vector:
    """log(1 + x) for x from 0 to 1, which needs no exponent and no special case."""
    high = x.test(">", math.sqrt(2) - 1)
    shift = x.where(high, 1, 0)
    return _log_ratio((x - shift) / (x + shift + 2)) + shift * math.log(2)


@cache
def _erfcx_series() -> list[float]:
    def flattened(t: np.ndarray) -> np.ndarray:
        x = 3.75 * (1 + t) / (1 - t)
        return (1 + 2 * x) * special.erfcx(x)

    chebyshev = np.polynomial.chebyshev
    t = chebyshev.chebpts1(200)
    return chebyshev.cheb2poly(chebyshev.chebfit(t, flattened(t), 23)).tolist()


def erfcx_positive(x: Vector) -> Vector:
    """exp(x^2) erfc(x) for x >= 0, by the change of variable of Shepherd and Laframboise (1981)."""
    return (1 - 7.5 / (x + 3.75)).polynomial(_erfcx_series()) / (x * 2 + 1)


def uniform(counter: Vector, seed: ir.Value) -> Vector:
    """Random numbers strictly between 0 and 1, one for each whole ``counter`` (SplitMix64)."""
    code = counter.code
    z = code.mul(code.fptosi(counter.value, INTS), _ints(0x9E3779B97F4A7C15))
    z = code.add(z, splat(code, seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = code.mul(code.xor(z, code.lshr(z, _ints(shift))), _ints(factor))
    mantissa = code.lshr(code.xor(z, code.lshr(z, _ints(31))), _ints(12))
    from_one = Vector(code, code.bitcast(code.or_(mantissa, _ints(0x3FF << 52)), DOUBLES))
    return from_one - (1 - 2.0**-53)
