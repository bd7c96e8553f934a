"""Classical quadrature rules, and adaptive rules for any one-dimensional function."""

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
