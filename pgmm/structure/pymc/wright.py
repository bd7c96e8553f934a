"""The series in Tweedie's density, as a PyTensor operation with all its derivatives.

It is the log of Wright's function, ``W(x, shape) = sum over j >= 1 of exp(j x) / (j! gamma(j
shape))``. Its terms have one peak, so they are summed outwards from there until they no longer
count (Dunn and Smyth, Statistics and Computing 15, 2005).
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
import pytensor.scalar as ps
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.tensor.elemwise import Elemwise

_NEGLIGIBLE = -37.0  # the log of a term, beside the largest, that changes no digit
_FARTHEST_PEAK = 1e15  # beyond which the terms' logs have no digits left
_MOST_TERMS = 200  # on each side of the peak. About 30 are ever needed
_VERSION = "1"  # of the compiled code, for PyTensor's cache on disk


@numba.njit(cache=True, error_model="numpy")
def _digamma_and_trigamma(x: float) -> tuple[float, float]:
    """By their recurrences up to 10, and their asymptotic series from there."""
    first = second = 0.0
    while x < 10:
        first, second, x = first - 1 / x, second + 1 / x**2, x + 1
    r = 1 / x**2
    first -= r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r / 132))))
    second += r / x * (1 / 6 - r * (1 / 30 - r * (1 / 42 - r * (1 / 30 - r * 5 / 66))))
    return first + math.log(x) - 0.5 / x, second + 1 / x + r / 2


@numba.njit(cache=True, error_model="numpy")
def _log_term(j: float, x: float, shape: float) -> float:
    return j * x - math.lgamma(j + 1) - math.lgamma(j * shape)


@numba.njit(cache=True, error_model="numpy")
def _series(x: float, shape: float, in_x: int, in_shape: int) -> float:
    """``log W``, or a first or second derivative: a mean or a covariance over the terms."""
    peak = math.exp((x - shape * math.log(shape)) / (1 + shape))
    if not (peak < _FARTHEST_PEAK and shape > 0):
        return math.nan
    centre = max(np.floor(peak), 1.0)
    centre += _log_term(centre + 1, x, shape) > _log_term(centre, x, shape)
    top = _log_term(centre, x, shape)
    # A wide peak is so smooth that terms two thirds of its sd apart give the same sum.
    stride = max(np.floor(math.sqrt(peak / (1 + shape)) / 1.5), 1.0)

    # `a` and `b` are the slopes of a term's log in the two directions, less those at the centre.
    slope_at_centre = -centre * _digamma_and_trigamma(centre * shape)[0] if in_shape else 0.0
    total = sum_a = sum_b = sum_ab = 0.0
    for j, step in ((centre, stride), (centre - stride, -stride)):
        for _ in range(_MOST_TERMS):
            log_weight = _log_term(j, x, shape) - top if j >= 1 else -math.inf
            if log_weight < _NEGLIGIBLE:
                break
            a, b, curvature = j - centre, j - centre, 0.0
            if in_shape:
                digamma, trigamma = _digamma_and_trigamma(j * shape)
                a = -j * digamma - slope_at_centre
                if in_shape == 2:
                    b, curvature = a, -(j**2) * trigamma
            weight = math.exp(log_weight)
            total, sum_a, sum_b = total + weight, sum_a + weight * a, sum_b + weight * b
            sum_ab += weight * (a * b + curvature)
            j += step
    if in_x + in_shape == 0:
        return top + math.log(stride * total)
    if in_x + in_shape == 1:
        return (slope_at_centre if in_shape else centre) + sum_a / total
    return sum_ab / total - sum_a * sum_b / total**2


@numba.njit(cache=True, error_model="numpy")
def _derivative(x: float, shape: float, in_x: float, in_shape: float) -> float:
    """Of any order. Past the second, which only effects in a dispersion need, by differences."""
    exact_in_shape = min(int(in_shape), 2)
    exact_in_x = min(int(in_x), 2 - exact_in_shape)
    more_x, more_shape = int(in_x) - exact_in_x, int(in_shape) - exact_in_shape
    if more_x + more_shape == 0:
        return _series(x, shape, exact_in_x, exact_in_shape)
    step = 1e-14 ** (1 / (2 + more_x + more_shape))  # balances rounding against truncation
    total, weight_in_x = 0.0, step**-more_x
    for i in range(more_x + 1):
        weight = weight_in_x * (step * shape) ** -more_shape
        for k in range(more_shape + 1):
            moved_x, moved_shape = x + (more_x / 2 - i) * step, 1 + (more_shape / 2 - k) * step
            total += weight * _series(moved_x, shape * moved_shape, exact_in_x, exact_in_shape)
            weight *= (k - more_shape) / (k + 1)  # binomial coefficients, with alternating signs
        weight_in_x *= (i - more_x) / (i + 1)
    return total


@numba.vectorize(cache=True)
def _for_arrays(x: float, shape: float, in_x: float, in_shape: float) -> float:
    return _derivative(x, shape, in_x, in_shape)


class _LogWright(ps.ScalarOp):
    """Its last two arguments are the orders of the derivative, in ``x`` and in ``shape``."""

    name, nin = "log_wright", 4
    nfunc_spec = (f"{__name__}._for_arrays", 4, 1)

    def impl(self, *arguments: float) -> float:
        return _derivative(*map(float, arguments))

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        (x, shape, in_x, in_shape), (cotangent,) = inputs, cotangents
        slopes = self(x, shape, in_x + 1, in_shape), self(x, shape, in_x, in_shape + 1)
        return [*(cotangent * slope for slope in slopes), in_x.zeros_like(), in_shape.zeros_like()]

    def c_code(self, *arguments: Any, **options: Any) -> str:
        raise NotImplementedError


@register_funcify_and_cache_key(_LogWright)
def _for_numba(op: _LogWright, **options: Any) -> tuple[Any, str]:
    return _derivative, f"{__name__} {_VERSION}"


def log_wright(x: Any, shape: Any) -> Any:
    """``log W(x, shape)``, element by element, as a graph in double precision."""
    operation, zero = Elemwise(_LogWright()), np.float64(0)
    return operation(x.astype("float64"), shape.astype("float64"), zero, zero)
