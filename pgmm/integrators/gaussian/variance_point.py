"""All that depends on the variance parameters alone, and the chain rule to ``theta``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pgmm.integrators.gaussian.columns import flat
from pgmm.integrators.gaussian.covariance import (
    Changes,
    Covariance,
    Directions,
    Gradient,
    Residuals,
)
from pgmm.integrators.gaussian.linear_model import LinearModel
from pgmm.structure.terms.inputs import Inputs


def variance_coordinates(model: LinearModel, jacobian: np.ndarray) -> list[np.ndarray]:
    """Those of ``theta`` that move the units or the residuals, then those for each outer block."""
    inputs = [block.entries[block.entries >= 0] for block in model.blocks]
    inputs[0] = np.concatenate([inputs[0], model.variances.inputs])
    return [np.flatnonzero(jacobian[own].any(axis=0)) for own in inputs]


class Point:
    """The covariance at ``theta``, which serves for any other coefficients too.

    Its directions are the ``coordinates``, end to end. One that moves two blocks comes twice.
    """

    def __init__(
        self,
        model: LinearModel,
        inputs: Inputs,
        coordinates: Sequence[np.ndarray],
        theta: np.ndarray,
        is_pooled: bool = True,
    ) -> None:
        self.model, self.coordinates, self.theta = model, coordinates, theta.copy()
        self.mapping, self.inputs, self.is_pooled = inputs, inputs(theta), is_pooled
        self.factors = [block.factor(self.inputs) for block in model.blocks]
        self.variances = model.variances.expand(self.inputs)

    @cached_property
    def covariance(self) -> Covariance:
        units = self.model.regression.units if self.is_pooled else None
        return self.model.design.covariance(self.factors, self.variances.values, units)

    @cached_property
    def residuals(self) -> Residuals:
        """Of the columns ``[X y]``, as is the `gram`."""
        regression = self.model.regression
        return self.covariance.residuals(
            regression.pooled if self.is_pooled else regression.columns
        )

    @cached_property
    def gram(self) -> np.ndarray:
        return self.covariance.gram(self.residuals)

    @cached_property
    def log_determinant(self) -> float:
        return float(self.covariance.log_determinant())

    @cached_property
    def jacobian(self) -> np.ndarray:
        return self.mapping.jacobian(self.theta)

    @cached_property
    def _variance_inputs(self) -> np.ndarray:
        """The slopes of the variances' own inputs along the first directions."""
        return self.jacobian[self.model.variances.inputs][:, self.coordinates[0]]

    @cached_property
    def _factor_slopes(self) -> list[np.ndarray]:
        pairs = zip(self.model.blocks, self.coordinates, strict=True)
        return [block.factor(self.jacobian.T[own]) for block, own in pairs]

    @cached_property
    def directions(self) -> Directions:
        halves = (x @ f.T for x, f in zip(self._factor_slopes, self.factors, strict=True))
        inner, *outer = (half + half.mT for half in halves)
        return Directions(inner, (self.variances.jacobian @ self._variance_inputs).T, outer)

    @cached_property
    def placement(self) -> np.ndarray:
        """(direction, parameter): one where a direction is that parameter's."""
        return np.eye(len(self.theta))[np.concatenate(self.coordinates)]

    @cached_property
    def changes(self) -> Changes:
        return self.covariance.changes(self.directions)

    @cached_property
    def traces(self) -> np.ndarray:
        return self.covariance.traces(self.changes)

    def in_inputs(self, gradient: Gradient) -> np.ndarray:
        """A gradient in the variances and each ``G``, as one in the inputs."""
        result = np.zeros(len(self.inputs) + 1)  # the last is for the entries that are zero
        for block, factor, slope in zip(
            self.model.blocks, self.factors, gradient.blocks, strict=True
        ):
            np.add.at(result, block.entries, (slope + slope.T) @ factor)
        result[self.model.variances.inputs] += gradient.variances @ self.variances.jacobian
        return result[:-1]

    def curvature(self, gradient: Gradient) -> np.ndarray:
        """The part of a Hessian that arises because ``V`` is not linear in the inputs.

        It is (direction, direction).
        """
        total, end = np.zeros((len(self.placement), len(self.placement))), 0
        for slopes, slope in zip(self._factor_slopes, gradient.blocks, strict=True):
            own = slice(end, end := end + len(slopes))
            total[own, own] = flat(slopes) @ flat((slope + slope.T) @ slopes).T
        moved, own = self._variance_inputs, slice(len(self.coordinates[0]))
        total[own, own] += moved.T @ self.variances.curvature(gradient.variances) @ moved
        return total
