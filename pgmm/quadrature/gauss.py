"""Gauss rules: ``nodes`` points, exact for polynomials of degree below ``2 * nodes``."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy import special
from scipy.special import gammaln

from pgmm.arguments import check_count
from pgmm.quadrature.rule import Rule

MAX_NODES = 10_000  # The work grows as the square.
MAX_LAGUERRE_NODES = 300  # SciPy's roots overflow a little further on.


def legendre(nodes: int) -> Rule:
    """Rule for the integral of ``f`` over a finite range.

    Examples
    --------
    >>> round(legendre(3).integrate(lambda x: x**5, 0, 1) * 6, 9)
    1.0
    """
    rule = jacobi(nodes, 0, 0)
    return replace(rule, name="legendre", arguments=(rule.nodes,))


def jacobi(nodes: int, p: float, q: float) -> Rule:
    """Rule for the integral of ``(b - x)**p * (x - a)**q * f(x)`` from ``a`` to ``b``.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.jacobi(2, 0, 1).integrate(lambda x: x, 0, 3), 9)  # of x * x
    9.0
    """
    n = check_count("nodes", nodes, MAX_NODES)
    for name, exponent in (("p", p), ("q", q)):
        if not -1 < exponent < np.inf:
            raise ValueError(
                f"The Jacobi exponent {name} must be finite and above -1, not {exponent}: "
                "otherwise the weight function has no integral."
            )
    p, q = float(p), float(q)
    with np.errstate(all="ignore"):
        points, weights = special.roots_jacobi(n, p, q)
        log_weights = np.log(weights)
    if not np.isfinite(log_weights).all():
        raise ValueError(f"jacobi({n}, {p}, {q}) overflows. Use fewer nodes or smaller exponents.")
    s = 2 * n + p + q + 1
    above = s * np.log(2) + gammaln(n + 1 + np.array([0, p, q, p + q])).sum()
    log_error = above - np.log(s) - 2 * gammaln(s) - gammaln(2 * n + 1)
    return Rule(
        "jacobi", (n, p, q), points, weights, log_weights, 2 * n - 1, log_error, exponents=(p, q)
    )


def laguerre(nodes: int) -> Rule:
    """Rule for the integral of ``exp(-x) * f(x)`` from zero to infinity.

    Examples
    --------
    >>> from pgmm import quadrature
    >>> round(quadrature.laguerre(2).integrate(lambda x: x**3), 9)
    6.0
    """
    n = check_count("nodes", nodes, MAX_LAGUERRE_NODES)
    points, weights = special.roots_laguerre(n)
    k = np.arange(n)
    log_weights = _log_weights(points, 2 * k + 1, k)
    log_error = 2 * gammaln(n + 1) - gammaln(2 * n + 1)
    return Rule("laguerre", (n,), points, weights, log_weights, 2 * n - 1, log_error, 0.0, np.inf)


@lru_cache(maxsize=256, typed=True)
def hermite(nodes: int) -> Rule:
    """Rule for E[f(Z)], Z ~ N(0, 1), exact for polynomials of degree below ``2 * nodes``.

    For the weight function ``exp(-x**2)``, divide the points by ``sqrt(2)`` and multiply the
    weights by ``sqrt(pi)``.

    Examples
    --------
    >>> round(hermite(3).expect(lambda z: z**4), 9)
    3.0
    """
    n = check_count("nodes", nodes, MAX_NODES)
    points, weights = special.roots_hermitenorm(n)
    weights = weights / weights.sum()
    log_weights = _log_weights(points, np.zeros(n), np.sqrt(np.arange(n)))
    log_error = gammaln(n + 1) - gammaln(2 * n + 1)
    return Rule(
        "hermite", (n,), points, weights, log_weights, 2 * n - 1, log_error, -np.inf, np.inf
    )


def _log_weights(points: np.ndarray, centres: np.ndarray, links: np.ndarray) -> np.ndarray:
    """``-log(sum_k P_k(points)**2)``, which holds where SciPy's weights underflow to zero.

    The orthonormal polynomials obey
    ``links[k+1] P_{k+1} = (x - centres[k]) P_k - links[k] P_{k-1}``, with ``P_0 = 1``.
    """
    before, now, log_sum = np.zeros_like(points), np.ones_like(points), np.zeros_like(points)
    for centre, link, next_link in zip(centres, links, links[1:], strict=False):
        after = ((points - centre) * now - link * before) / next_link
        # Rescaling keeps the running sum of squares at one, so nothing overflows.
        log_sum += np.log1p(after**2)
        before, now = np.array([now, after]) / np.hypot(1, after)
    return -log_sum
