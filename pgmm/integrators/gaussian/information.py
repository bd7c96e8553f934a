"""The coefficients' information ``H = X' V^-1 X``, as a function of the variance parameters."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pgmm.integrators.gaussian.columns import flat
from pgmm.integrators.gaussian.covariance import Products
from pgmm.integrators.gaussian.entry_sums import EntryProducts
from pgmm.stacks import inverse_lower
from pgmm.structure.terms.dense_products import chain

if TYPE_CHECKING:
    from pgmm.integrators.gaussian.variance_point import Point


class Information:
    """At one point, for the coefficients whose weights on ``[X y]`` are the rows of ``design``.

    Attributes
    ----------
    value, gradient
        Of ``log det H``, in ``theta``.
    """

    def __init__(self, point: Point, design: np.ndarray) -> None:
        self.point, self.root = point, np.linalg.cholesky(chain(design, point.gram, design.T))
        self.white = chain(inverse_lower(self.root), design)  # whose information is the identity
        self.value = float(2 * np.log(self.root.diagonal()).sum())
        residuals = point.residuals.combined(self.white)
        self._slopes = point.covariance.gradient(residuals, determinant=False)
        self._in_inputs = point.in_inputs(self._slopes)
        self.gradient = self._in_inputs @ point.jacobian

    @cached_property
    def _products(self) -> Products | EntryProducts:
        return self.point.covariance.products(self.point.changes, self.point.residuals, self.white)

    @cached_property
    def hessian(self) -> np.ndarray:
        point, first = self.point, flat(self._products.first @ self.white.T)
        along = 2 * self._products.traces() - first @ first.T + point.curvature(self._slopes)
        through_inputs = point.mapping.curvature(point.theta, self._in_inputs)
        return through_inputs + point.placement.T @ along @ point.placement

    def slopes(self, which: np.ndarray) -> np.ndarray:
        """Those of ``H`` itself in ``theta[which]``: (parameter, coefficient, coefficient)."""
        along = self.root @ self._products.first @ self.white.T @ self.root.T
        return -np.tensordot(self.point.placement.T[which], along, 1)
