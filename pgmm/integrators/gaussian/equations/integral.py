"""The closed integral by the mixed model equations.

The search climbs by the average information (Gilmour, Thompson and Cullis, 1995), which takes one
solve for each variance parameter. The exact Hessian is by differences of the exact gradient.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.abilities import ClosedIntegral
from pgmm.integrators.base import Expansion, Reference
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.factor_curvature import factor_curvature
from pgmm.integrators.gaussian.equations.model import Equations, equations
from pgmm.integrators.gaussian.equations.system import Solved, System
from pgmm.integrators.gaussian.normal_form import mean_coefficients
from pgmm.structure.structure import Structure

_STEP = 2e-5  # of a forward difference, relative to a covariance factor or in a log


def has_equations(structure: Structure) -> bool:
    return isinstance(structure.derived(equations), Equations)


@dataclass(frozen=True)
class Slopes:
    """The derivatives of ``log det V``, and of the products of ``[X y]`` through ``V^-1``.

    Their first axes are those of the variance coordinates.
    """

    determinant: np.ndarray
    gram: np.ndarray


class Point:
    """The ``system`` at ``theta``, with its derivatives in the variance ``coordinates``."""

    def __init__(
        self, model: Equations, structure: Structure, coordinates: np.ndarray, theta: np.ndarray
    ) -> None:
        self.model, self.structure, self.coordinates = model, structure, coordinates
        self.theta, self.system = theta.copy(), System(model, structure.inputs(theta))

    @cached_property
    def directions(self) -> np.ndarray:
        return self.structure.inputs.jacobian(self.theta).T[self.coordinates]

    @cached_property
    def slopes(self) -> Slopes:
        system, directions = self.system, self.directions
        of_rows = system.group_slopes(directions) @ (self.model.counts / system.variances.values)
        determinant = of_rows + system.determinant_slopes(directions).sum(axis=1)
        return Slopes(determinant, -system.changes_between(directions, system.columns))

    @cached_property
    def seconds(self) -> Slopes:
        steps, here = np.full(len(self.theta), _STEP), self.slopes
        noise = np.sqrt(np.median(self.system.variances.values) / self.model.counts.sum())
        for factor in self.structure.free_factors.values():
            steps[factor.places] *= max(factor.size(self.theta), noise)
        parts = (
            np.zeros((len(here.gram), *here.determinant.shape)),
            np.zeros((len(here.gram), *here.gram.shape)),
        )
        for a, j in enumerate(self.coordinates):
            theta = self.theta + steps[j] * (np.arange(len(steps)) == j)
            there = Point(self.model, self.structure, self.coordinates, theta).slopes
            parts[0][a] = (there.determinant - here.determinant) / steps[j]
            parts[1][a] = (there.gram - here.gram) / steps[j]
        return Slopes(*((x + x.swapaxes(0, 1)) / 2 for x in parts))


class EquationsIntegral(ClosedIntegral):
    """It has no error but rounding."""

    engine = "the mixed model equations"

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        model = structure.derived(equations)
        assert isinstance(model, Equations)
        self.model, jacobian = model, structure.inputs.jacobian(structure.generic_theta)
        self.coordinates = np.flatnonzero(jacobian[model.varying].any(axis=0))
        self.coefficients = mean_coefficients(structure)
        self._own = np.ix_(self.coordinates, self.coordinates)
        self._last: Point | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def point(self, theta: np.ndarray) -> Point:
        """The coefficients do not change it."""
        last, at = self._last, self.coordinates
        if last is None or not np.array_equal(last.theta[at], theta[at]):
            last = self._last = None  # so that two large factors are not held at once
            last = self._last = Point(self.model, self.structure, at, theta)
        return last

    def _weights(self, theta: np.ndarray) -> np.ndarray:
        """Those of the residual ``y - X beta`` on the columns."""
        return np.append(
            self.model.origin - self.structure.inputs(theta)[self.model.mean_inputs], 1
        )

    def _mean_slopes(self, theta: np.ndarray) -> np.ndarray:
        """The weights on the columns of the mean's slope: (parameter, column)."""
        jacobian = self.structure.inputs.jacobian(theta)[self.model.mean_inputs]
        return np.vstack([jacobian, np.zeros(len(theta))]).T

    def design(self, theta: np.ndarray) -> np.ndarray:
        """The same for the mean's `coefficients` alone."""
        return self._mean_slopes(theta)[self.coefficients]

    def _residual(self, theta: np.ndarray) -> tuple[System, Solved]:
        system = self.point(theta).system
        return system, system.columns.combined(self._weights(theta)[:, None])

    def _total(self, theta: np.ndarray) -> float:
        system, weights = self.point(theta).system, self._weights(theta)
        deviance = system.log_determinant + abs(weights @ system.gram @ weights)
        checks = self.model.checked(self.structure.inputs(theta))
        return float(self.model.constants.sum() + checks - deviance / 2)

    @np.errstate(all="ignore")
    def values(self, thetas: np.ndarray) -> np.ndarray:
        values = np.full((len(thetas), self.model.rows.clusters), -np.inf)
        for row, theta in zip(values, thetas, strict=True):
            with suppress(LinAlgError):
                if len(row) == 1:
                    row[:] = self._total(theta)
                    continue
                system, residual = self._residual(theta)
                row[:] = self.model.constants - system.cluster_deviances(residual) / 2
                row[0] += self.model.checked(self.structure.inputs(theta))
        return np.where(np.isfinite(values), values, -np.inf)

    @np.errstate(all="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        with suppress(LinAlgError):
            value, gradient = self._total(theta), self._gradient(theta)
            if np.isfinite(value + gradient.sum()):
                return Expansion(
                    value, gradient, self._average(theta, gradient) if hessian else None
                )
        return Expansion(-np.inf, np.full(len(theta), np.nan))

    def _gradient(self, theta: np.ndarray) -> np.ndarray:
        point, weights = self.point(theta), self._weights(theta)
        gradient = self._mean_slopes(theta) @ point.system.gram @ weights
        slopes = point.slopes
        gradient[self.coordinates] -= (slopes.determinant + slopes.gram @ weights @ weights) / 2
        return gradient

    def _mean_hessian(self, theta: np.ndarray) -> np.ndarray:
        """All of the Hessian but its part in two variance coordinates."""
        point, weights, design = self.point(theta), self._weights(theta), self._mean_slopes(theta)
        mixed, in_inputs = np.zeros((len(theta), len(theta))), np.zeros(self.structure.inputs.size)
        mixed[self.coordinates] = point.slopes.gram @ weights @ design.T
        in_inputs[self.model.mean_inputs] = (point.system.gram @ weights)[:-1]
        curvature = self.structure.inputs.curvature(theta, in_inputs)
        return curvature - design @ point.system.gram @ design.T + mixed + mixed.T

    def _average(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Minus the average information. With the coefficients profiled out, it is REML's."""
        point, (system, residual) = self.point(theta), self._residual(theta)
        changes = system.changes(point.directions, residual.residuals, residual.effects)[..., 0]
        white = self._white(theta)
        mixed = point.slopes.gram @ self._weights(theta) @ white.T
        matrix = self._mean_hessian(theta) + factor_curvature(self.structure, theta, gradient)
        matrix[self._own] -= (system.products(system.solve(changes)) + mixed @ mixed.T) / 2
        return matrix - self._toward_edges(gradient)

    def _toward_edges(self, gradient: np.ndarray) -> np.ndarray:
        """As a log goes to its edge, the average information fades faster than the gradient does.

        The curvature there is about as large as the gradient, which vanishes at any other maximum.
        """
        return np.diag(np.abs(gradient) * self.structure.is_bounded)

    @np.errstate(all="ignore")
    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        with suppress(LinAlgError):
            seconds, weights = self.point(theta).seconds, self._weights(theta)
            matrix = self._mean_hessian(theta)
            matrix[self._own] -= (seconds.determinant + seconds.gram @ weights @ weights) / 2
            return matrix if np.isfinite(matrix).all() else None
        return None

    def information(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        return -self._mean_hessian(theta)[np.ix_(which, which)]

    def _root(self, theta: np.ndarray) -> np.ndarray:
        design = self.design(theta)
        return np.linalg.cholesky(design @ self.point(theta).system.gram @ design.T)

    def _white(self, theta: np.ndarray) -> np.ndarray:
        """The weights (coefficient, column) of columns whose information is the identity."""
        return np.linalg.solve(self._root(theta), self.design(theta))

    @np.errstate(all="ignore")
    def log_det_information(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """``log det X' V^-1 X``. Its Hessian is only a guide."""
        try:
            point, root, white = self.point(theta), self._root(theta), self._white(theta)
        except LinAlgError:
            return Expansion(np.nan, np.full(len(theta), np.nan))
        gradient = np.zeros(len(theta))
        gradient[self.coordinates] = (white @ point.slopes.gram * white).sum(axis=(1, 2))
        matrix = None
        if hessian:  # it takes the likelihood's own guide to that of the restricted likelihood
            own = self._gradient(theta)
            edges = self._toward_edges(own - gradient / 2) - self._toward_edges(own)
            matrix = factor_curvature(self.structure, theta, gradient) + 2 * edges
        return Expansion(float(2 * np.log(root.diagonal()).sum()), gradient, matrix)

    def log_det_hessian(self, theta: np.ndarray) -> np.ndarray:
        point, white = self.point(theta), self._white(theta)
        first, matrix = white @ point.slopes.gram @ white.T, np.zeros((len(theta), len(theta)))
        matrix[self._own] = (white @ point.seconds.gram * white).sum(axis=(2, 3))
        matrix[self._own] -= np.einsum("aij,bij->ab", first, first)
        return matrix

    def information_slopes(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        design = self.design(theta)
        slopes = np.zeros((len(theta), len(design), len(design)))
        slopes[self.coordinates] = design @ self.point(theta).slopes.gram @ design.T
        return slopes[which]

    @np.errstate(all="ignore")
    def first_guess(self, restricted: bool = False) -> np.ndarray | None:
        """The residual and each block share what the fixed terms leave."""
        structure, model, theta = self.structure, self.model, self.structure.start.copy()
        rows, inputs = model.counts.sum(), structure.inputs(theta)
        share = (model.design.columns[:, -1] ** 2).sum() / rows / (1 + len(structure.free_factors))
        if not share > 0:
            return None
        for number, factor in structure.free_factors.items():
            start, count = model.layout.starts[number], len(factor.block.effects) * len(factor.unit)
            size = model.squares[start : start + count].sum() / rows
            factor.write(theta, np.sqrt(share / (size or 1)) * factor.unit)
        variances, is_log = model.variances.expand(inputs), ~structure.is_covariance
        slopes = structure.inputs.jacobian(theta)[model.variances.inputs][:, is_log]
        rates = variances.jacobian @ slopes / variances.values[:, None]
        if not structure.is_untransformed[is_log][rates.any(axis=0)].any():
            theta[is_log] += np.linalg.lstsq(rates, np.log(share / variances.values))[0]
        with suppress(LinAlgError):
            root, white = self._root(theta), self._white(theta)
            pull = white @ self.point(theta).system.gram @ self._weights(theta)
            theta[self.coefficients] += np.linalg.solve(root.T, pull)
            return theta if np.isfinite(self._total(theta)) else None
        return None

    @np.errstate(all="ignore")
    def scores(self, theta: np.ndarray) -> np.ndarray:
        if (count := self.model.rows.clusters) == 1:
            return self.expand(theta, False).gradient[None]
        try:
            system, residual = self._residual(theta)
        except LinAlgError:
            return np.full((count, len(theta)), np.nan)
        design = self.model.design
        pulls = (
            np.bincount(design.cluster, x, count) for x in (design.columns * residual.residuals).T
        )
        scores = np.column_stack(list(pulls)) @ self._mean_slopes(theta).T
        slopes = system.cluster_slopes(self.point(theta).directions, residual)
        scores[:, self.coordinates] -= slopes.T / 2
        return scores

    @np.errstate(all="ignore")
    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        try:
            system, residual = self._residual(theta)
            return ConditionalDistribution(residual.effects[:, 0], system.factor.inverse_at)
        except LinAlgError:
            mean = np.full(self.model.size, np.nan)
            return ConditionalDistribution(mean, lambda a, b: np.full(len(a), np.nan))

    @np.errstate(all="ignore")
    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values, effects = [], np.full((len(thetas), self.model.size), np.nan)
        is_new = np.append(True, (thetas[1:] != thetas[:-1]).any(axis=1))
        for run in np.split(np.arange(len(thetas)), np.flatnonzero(is_new)[1:]):
            values += [self.values(thetas[run[:1]])] * len(run)
            with suppress(LinAlgError):
                system, residual = self._residual(thetas[run[0]])
                noise = rng.standard_normal((self.model.size, len(run)))
                effects[run] = (residual.effects + system.factor.correlate(noise)).T
        return np.vstack(values), effects

    def reference(self, theta: np.ndarray) -> Reference:
        return Reference(self.values(theta[None])[0])
