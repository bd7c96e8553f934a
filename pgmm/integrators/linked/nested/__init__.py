"""Adaptive quadrature at both of two nested levels."""
