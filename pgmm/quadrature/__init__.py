"""Classical quadrature rules, and adaptive rules for any one-dimensional function.

The function takes and returns an array. A rule has at most 10 million panels, 10,000 Gauss nodes
(300 for Laguerre's), or a Newton-Cotes degree of 60. Newton-Cotes has negative weights at degree 8
and from 10, which magnify rounding, so add panels before degree. For a function that is infinite at
a limit, give `adaptive` the rule ``legendre(5)``.
"""

from pgmm.quadrature.adapt import HermiteIntegral, Integral, adaptive, adaptive_hermite
from pgmm.quadrature.gauss import hermite, jacobi, laguerre, legendre
from pgmm.quadrature.panels import (
    left,
    midpoint,
    newton_cotes,
    right,
    simpson,
    simpson38,
    trapezoid,
)
from pgmm.quadrature.rule import Rule

__all__ = [
    "HermiteIntegral",
    "Integral",
    "Rule",
    "adaptive",
    "adaptive_hermite",
    "hermite",
    "jacobi",
    "laguerre",
    "left",
    "legendre",
    "midpoint",
    "newton_cotes",
    "right",
    "simpson",
    "simpson38",
    "trapezoid",
]
