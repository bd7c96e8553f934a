"""What Stirling's approximation leaves of ``gammaln``, and the derivatives of that remainder.

They are functions of their own in the algebra. Written out first and differentiated afterwards,
they would make a beta likelihood's program many times longer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

# By the order of the derivative. The Hessian of Laplace's approximation needs the fourth.
NAMES = tuple(f"stirling{order}" for order in range(8))
# The coefficients of 1 / x, 1 / x^3 and so on. From x = 10 they leave only rounding error.
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_SHIFT = 10
_PAIRS = (0, 8, 14, 18, 20)  # (x + i) (x + 9 - i) is x (x + 9) plus these


def remainder(order: int, x: Any, log: Callable, less: Callable, where: Callable) -> Any:
    """For positive ``x``. The three functions suit its type: arrays, expressions or graphs."""
    is_small = less(x, _SHIFT)
    inverse = 1 / where(is_small, x + _SHIFT, x)
    series: Any = 0
    for n, coefficient in reversed(list(enumerate(_SERIES))):
        series = coefficient * (-1) ** order * math.perm(2 * n + order, order) + series * inverse**2
    return series * inverse ** (order + 1) + where(is_small, _step(order, x, log), 0)


def _step(order: int, x: Any, log: Callable) -> Any:
    """The remainder at ``x`` less that at ``x + 10``, as gamma(x + 1) = x gamma(x) gives it."""
    far, pairs = x + _SHIFT, [x * (x + 9) + gap for gap in _PAIRS]
    if order == 0:
        return (far - 0.5) * log(far) - (x - 0.5) * log(x) - _SHIFT - log(math.prod(pairs))

    def log_rate(k: int, t: Any) -> Any:
        return log(t) if k == 0 else _log_factor(k) * (1 / t) ** k

    ends = [log_rate(order - 1, t) - 0.5 * log_rate(order, t) for t in (far, x)]
    total = sum(_power_sum(order, (2 * x + 9) * (1 / pair), 1 / pair) for pair in pairs)
    return ends[0] - ends[1] - _log_factor(order) * total


def _log_factor(k: int) -> int:
    """The k-th derivative of log(t) is this over t^k."""
    return (-1) ** (k - 1) * math.factorial(k - 1)


def _power_sum(k: int, total: Any, product: Any) -> Any:
    """a^k + b^k from a + b and a b, by Newton's identities. It halves the divisions."""
    before, now = 2, total
    for _ in range(k - 1):
        before, now = now, total * now - product * before
    return now
