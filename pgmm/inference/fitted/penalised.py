"""A likelihood that is pulled toward one value of a function of the parameters.

The maximum of ``log_marginal - k (h - t)**2 / 2`` is also the maximum of ``log_marginal`` among
all parameters with that same value of ``h``. So moving ``t`` traces the profile of ``h`` exactly,
with no constraint to solve, even when ``h`` is a correlation or another Deterministic.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, is_affine
from pgmm.algebra.expression import variable
from pgmm.algebra.functions import apply
from pgmm.differences import hessian
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.results.expressions import Expression
from pgmm.structure.tracing.arrays import Arrays

_CURVED = 40  # coordinates up to which an element's curvature is worth computing


class Element:
    """A function of the estimates, on a scale without bounds, in the search's coordinates."""

    def __init__(self, solution: Solution, expression: Expression, positions: np.ndarray) -> None:
        """``positions`` are those of the expression's rows along `Estimands`."""
        arrays, self.support, self.space = Arrays(), expression.support, solution.space
        parts = [
            arrays.small(arrays.take(solution.structure.estimands[name], np.array([at]))).item()
            for name, at in map(solution.estimands.vector.owner, positions)
        ]
        x = expression(parts, apply)
        self.has_bounded_part = np.isfinite(solution.estimands.supports[:, positions]).all(0).any()
        leaves = sorted(x.symbols, key=lambda leaf: leaf.index)
        self._evaluate = Evaluator([x, *(derivative(x, variable(leaf)) for leaf in leaves)])
        self._basis = solution.structure.inputs.basis
        self._used = [leaf.index for leaf in leaves]
        self.needs_factors = bool(self.space.structure.is_factor[self._used].any())
        self._is_linear = self.support.is_line and is_affine(x, "theta") and not self.needs_factors
        is_moving = self._basis[self._used].any(axis=0)
        for factor in self.space.factors:
            at = factor.coordinates[factor.used]
            is_moving[at] = is_moving[at].any()
        self._moving = np.flatnonzero(is_moving)
        self._near, self._se = solution.theta, solution.maximum.least_se

    def __call__(self, point: np.ndarray) -> float:
        """NaN where the model's own parameters cannot give the point."""
        theta = self._own(point)
        return np.nan if theta is None else float(self._at(theta))

    def _own(self, point: np.ndarray) -> np.ndarray | None:
        if not self.needs_factors:
            return point
        theta = self.space.to_own(point, self._se, self._near)
        self._near = self._near if theta is None else theta
        return theta

    def _at(self, thetas: np.ndarray) -> np.ndarray:
        raw = thetas @ self._basis.T
        return self.support.free(self._evaluate(lambda leaf: raw[..., leaf.index])[0])

    @np.errstate(all="ignore")
    def expand(self, point: np.ndarray) -> Expansion:
        size, at = len(point), self._moving
        if (theta := self._own(point)) is None:
            return Expansion(np.nan, np.full(size, np.nan), np.full((size, size), np.nan))
        raw = self._basis @ theta
        value, *slopes = self._evaluate(lambda leaf: raw[leaf.index])
        gradient = self.support.slope(value) * np.array(slopes) @ self._basis[self._used]
        back = np.eye(size)
        if self.needs_factors:
            back = self.space.derivative(theta)
            gradient = gradient @ back

        # The chain rule through an inverse: what is left of the curvature beside the factors' own.
        def beyond_linear(values: np.ndarray) -> np.ndarray:
            thetas = np.tile(theta, (len(values), 1))
            thetas[:, at] = values
            points = self.space.from_own(thetas) if self.needs_factors else thetas
            return self._at(thetas) - points @ gradient

        curvature = np.zeros((size, size))
        if len(at) <= _CURVED and not self._is_linear:
            widths = 3e-4 * np.maximum(1, np.abs(theta[at]))
            curvature = back[at].T @ hessian(beyond_linear, theta[at], widths) @ back[at]
        signs = self.space.signs(point) if self.needs_factors else np.ones(size)
        matrix = np.nan_to_num(curvature, posinf=0, neginf=0) * np.outer(signs, signs)
        return Expansion(float(self.support.free(value)), gradient * signs, matrix)


class Penalised(Integral):
    """An integral less ``stiffness * (element - target)**2 / 2``."""

    def __init__(self, integral: Integral, element: Element, target: float, stiffness: float):
        super().__init__(integral.structure)
        self.integral, self.element = integral, element
        self.target, self.stiffness = target, stiffness
        self.is_inaccurate = integral.is_inaccurate

    def refined(self, theta: np.ndarray) -> Self:
        finer = self.integral.refined(theta)
        if finer is self.integral:
            return self
        return type(self)(finer, self.element, self.target, self.stiffness)

    def penalty(self, theta: np.ndarray) -> float:
        return self.stiffness * (self.element(theta) - self.target) ** 2 / 2

    def values(self, thetas: np.ndarray) -> np.ndarray:
        values = self.integral.values(thetas)
        return values - np.array([[self.penalty(theta)] for theta in thetas]) / values.shape[1]

    @np.errstate(invalid="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        own, element = self.integral.expand(theta, hessian), self.element.expand(theta)
        slope, miss, matrix = element.gradient, element.value - self.target, own.hessian
        if matrix is not None and element.hessian is not None:
            matrix = matrix - self.stiffness * (np.outer(slope, slope) + miss * element.hessian)
        value = own.value - self.stiffness * miss**2 / 2
        return Expansion(value, own.gradient - self.stiffness * miss * slope, matrix, own.exact)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.integral.scores(theta)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        return self.integral.conditional(theta)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.integral.sample(thetas, rng)
