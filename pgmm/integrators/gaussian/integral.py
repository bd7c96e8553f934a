"""The closed integral of a linear Gaussian model, with its exact derivatives.

With ``r = y - X beta``, the log likelihood is ``constant - (log det V + r' V^-1 r) / 2``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.abilities import ClosedIntegral
from pgmm.integrators.base import Expansion, Reference
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.gaussian.cluster_shares import Shares
from pgmm.integrators.gaussian.covariance import Covariance, Residuals
from pgmm.integrators.gaussian.effects import Conditional
from pgmm.integrators.gaussian.information import Information
from pgmm.integrators.gaussian.linear_model import LinearModel, linear_model
from pgmm.integrators.gaussian.linked_covariance import LinkedCovariance
from pgmm.integrators.gaussian.normal_form import mean_coefficients
from pgmm.integrators.gaussian.starts import Starts
from pgmm.integrators.gaussian.variance_point import Point, variance_coordinates
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain

_BATCH = 1 << 20  # numbers in the arrays for a batch of parameters
_DEAR = 2e8  # multiplications in an exact Hessian, from which the average information leads
_NOTABLE = 3e-4  # rounding in the log likelihood
_MANY_LEVELS = 200  # for each variance parameter, from which the likelihood is nearly quadratic


def has_closed_form(structure: Structure) -> bool:
    """Whether `GaussianIntegral` applies, and is the quickest way."""
    model = linear_model(structure)
    return model is not None and model.is_quick


class GaussianIntegral(ClosedIntegral):
    """It compiles nothing, and has no error but rounding."""

    engine = "closed form"

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        model = linear_model(structure)
        assert model is not None
        self.model: LinearModel = model
        jacobian = structure.inputs.jacobian(structure.generic_theta)
        self.coordinates = variance_coordinates(model, jacobian)
        self._varying = np.concatenate(self.coordinates)
        self._known: dict[str, tuple[bytes, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def _remembered[T](self, name: str, key: np.ndarray, find: Callable[[], T]) -> T:
        """The search, the restricted likelihood and the report all ask about the maximum."""
        known = self._known.get(name)
        if known is None or known[0] != key.tobytes():
            known = self._known[name] = key.tobytes(), find()
        return known[1]

    def point(self, theta: np.ndarray) -> Point:
        """The covariance at ``theta``, which the coefficients do not change."""
        find = partial(Point, self.model, self.structure.inputs, self.coordinates, theta)
        return self._remembered("point", theta[self._varying], find)

    def _information(self, theta: np.ndarray) -> Information:
        key = theta[self._varying]
        return self._remembered(
            "information", key, lambda: Information(self.point(theta), self.design(theta))
        )

    @cached_property
    def coefficients(self) -> np.ndarray:
        return self.structure.derived(mean_coefficients)

    @cached_property
    def _shares(self) -> Shares:
        return Shares(self.model)

    def _weights(self, inputs: np.ndarray) -> np.ndarray:
        return self.model.regression.weights(inputs[..., self.model.mean_inputs])

    @np.errstate(all="ignore")
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        with suppress(LinAlgError):
            find = partial(self._expand, theta, hessian, not self.is_dear)
            found = self._remembered("expansion", theta, find) if hessian else find()
            if np.isfinite(found.value):
                return found
        return Expansion(-np.inf, np.full(len(theta), np.nan))

    @np.errstate(all="ignore")
    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        with suppress(LinAlgError):
            return self._expand(theta, hessian=True, is_exact=True).hessian
        return None

    def information(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The average information is exact in the coefficients."""
        matrix = self.expand(theta).hessian
        if matrix is None or np.isin(np.arange(len(theta))[which], self._varying).any():
            return super().information(theta, which)
        return -matrix[np.ix_(which, which)]

    @np.errstate(all="ignore")
    def _total(self, theta: np.ndarray) -> float:
        with suppress(LinAlgError):
            point, inputs = self.point(theta), self.structure.inputs(theta)
            value = self._value(point, inputs, point.residuals.combined(self._weights(inputs)))
            return value if np.isfinite(value) else -np.inf
        return -np.inf

    def _value(self, point: Point, inputs: np.ndarray, residuals: Residuals) -> float:
        # Rounding can take a sum of squares below zero where there is no residual at all.
        deviance = point.log_determinant + abs(point.covariance.gram(residuals)[0, 0])
        return float(self.model.constants.sum() + self.model.checked(inputs) - deviance / 2)

    def _expand(self, theta: np.ndarray, hessian: bool, is_exact: bool) -> Expansion:
        point, mapping, mean = self.point(theta), self.structure.inputs, self.model.mean_inputs
        inputs, covariance = mapping(theta), point.covariance
        weights = self._weights(inputs)
        residuals = point.residuals.combined(weights)
        value = self._value(point, inputs, residuals)
        of_deviance = covariance.gradient(residuals, determinant=True)
        gradient = -point.in_inputs(of_deviance) / 2
        gradient[mean] += point.gram[:-1] @ weights[0]
        jacobian = mapping.jacobian(theta)
        slope, design = gradient @ jacobian, jacobian[mean]
        if not hessian:
            return Expansion(value, slope)

        matrix = mapping.curvature(theta, gradient)
        products = covariance.products(point.changes, point.residuals, weights)
        squares, place = products.traces(), point.placement
        mixed = place.T @ products.first[:, 0, :-1] @ design
        matrix = matrix - chain(design.T, point.gram[:-1, :-1], design) - mixed - mixed.T
        matrix -= place.T @ (squares + point.curvature(of_deviance) / 2) @ place
        # `squares` has the traces as its expectation, so it can stand in for the dear ones.
        if not is_exact and isinstance(covariance, LinkedCovariance):
            traces, outer = squares.copy(), slice(len(self.coordinates[0]), None)
            traces[outer, outer] = covariance.outer_traces(point.changes)
            return Expansion(value, slope, matrix + place.T @ traces @ place / 2)
        return Expansion(value, slope, matrix + place.T @ point.traces @ place / 2, exact=True)

    @cached_property
    def is_dear(self) -> bool:
        """Whether the exact Hessian costs much more than the average information, which is good."""
        layout, count = self.model.layout, len(self.coordinates[0])
        has_many_levels = self.model.design.levels[0] > _MANY_LEVELS * count
        return bool(layout and has_many_levels and count * layout.bins * layout.size**3 > _DEAR)

    def design(self, theta: np.ndarray) -> np.ndarray:
        """The mean's `coefficients`, as weights on ``[X y]``: (coefficient, column)."""
        jacobian = self.structure.inputs.jacobian(theta)[self.model.mean_inputs]
        weights = np.zeros((len(self.coefficients), len(jacobian) + 1))
        weights[:, :-1] = jacobian.T[self.coefficients]
        return weights

    @np.errstate(all="ignore")
    def log_det_information(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """``log det X' V^-1 X``, which the restricted likelihood takes half of."""
        try:
            found = self._information(theta)
        except LinAlgError:
            return Expansion(np.nan, np.full(len(theta), np.nan))
        if not hessian:
            return Expansion(found.value, found.gradient)
        if self.is_dear:  # the Hessian is then a small part of the whole
            return Expansion(found.value, found.gradient, np.zeros((len(theta), len(theta))))
        return Expansion(found.value, found.gradient, found.hessian, exact=True)

    def log_det_hessian(self, theta: np.ndarray) -> np.ndarray:
        return self._information(theta).hessian

    def information_slopes(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The derivative of ``X' V^-1 X``: (parameter, coefficient, coefficient)."""
        return self._information(theta).slopes(which)

    @cached_property
    def _starts(self) -> Starts | None:
        return Starts.of(self)

    @np.errstate(all="ignore")
    def first_guess(self, restricted: bool = False) -> np.ndarray | None:
        with suppress(LinAlgError):
            return self._starts.first(restricted) if self._starts else None
        return None

    @np.errstate(all="ignore")
    def scoring_step(self, theta: np.ndarray, restricted: bool = False) -> np.ndarray | None:
        design = self.model.design
        has_many_levels = min(design.levels) > _MANY_LEVELS * max(design.widths)
        if restricted and (self.is_dear or has_many_levels):
            return None  # the two maxima are so close that Newton's step is as good
        with suppress(LinAlgError):
            return self._starts.step(theta, restricted) if self._starts else None
        return None

    @np.errstate(all="ignore")
    def other_peaks(self, theta: np.ndarray, restricted: bool = False) -> list[np.ndarray] | None:
        with suppress(LinAlgError):
            return self._starts.other_peaks(theta, restricted) if self._starts else None
        return None

    def _solve(self, inputs: np.ndarray) -> tuple[Covariance, np.ndarray, Residuals]:
        """For every unit: the covariance, the residual's weights, and that residual."""
        model, weights = self.model, self._weights(inputs)
        factors = [block.factor(inputs) for block in model.blocks]
        covariance = model.design.covariance(factors, model.variances(inputs))
        return covariance, weights, covariance.residuals(model.regression.columns.combined(weights))

    def _batches(self, count: int) -> Iterator[slice]:
        units, layout = self.model.design.rotation.units, self.model.layout
        size = len(self.model.rows.cluster) + 4 * units.group.size * len(units.group)
        step = max(1, _BATCH // (size + (4 * layout.bins * layout.size**2 if layout else 0)))
        return (slice(start, start + step) for start in range(0, count, step))

    @np.errstate(all="ignore")
    def _evaluate(
        self, thetas: np.ndarray, draws: int = 0, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values of one batch, and ``draws`` of the effects for each of its members."""
        inputs, size = self.structure.inputs(thetas), self.structure.effects.size
        try:
            covariance, weights, residuals = self._solve(inputs)
        except LinAlgError:
            if len(thetas) == 1:
                return np.full((1, self.model.rows.clusters), -np.inf), np.full(
                    (draws, size), np.nan
                )
            parts = [self._evaluate(theta[None], draws, rng) for theta in thetas]
            return np.vstack([part[0] for part in parts]), np.vstack([part[1] for part in parts])
        values = self.model.constants - self._shares.deviances(covariance, weights, residuals) / 2
        values[:, 0] += self.model.checked(inputs)
        values[~np.isfinite(values)] = -np.inf
        if rng is None:
            return values, np.zeros((0, size))
        return values, Conditional(self.model, size, covariance, residuals).draws(draws, rng)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        if len(thetas) == 1 and self.model.rows.clusters == 1:
            return np.array([[self._total(thetas[0])]])
        if len(thetas) == 1:
            return self._remembered("values", thetas, lambda: self._evaluate(thetas)[0]).copy()
        return np.vstack([self._evaluate(thetas[at])[0] for at in self._batches(len(thetas))])

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if (thetas == thetas[0]).all():
            values, effects = self._evaluate(thetas[:1], len(thetas), rng)
            return values.repeat(len(thetas), axis=0), effects
        parts = [self._evaluate(thetas[at], 1, rng) for at in self._batches(len(thetas))]
        return np.vstack([part[0] for part in parts]), np.vstack([part[1] for part in parts])

    @np.errstate(all="ignore")
    def scores(self, theta: np.ndarray) -> np.ndarray:
        if self.model.rows.clusters == 1:
            return self.expand(theta, False).gradient[None]
        mapping = self.structure.inputs
        try:
            point = Point(self.model, mapping, self.coordinates, theta, is_pooled=False)
            coefficients, directions = self._shares.scores(point, self._weights(point.inputs))
        except LinAlgError:
            return np.full((self.model.rows.clusters, len(theta)), np.nan)
        design = mapping.jacobian(theta)[self.model.mean_inputs]
        return coefficients.T @ design + directions.T @ point.placement

    @np.errstate(all="ignore")
    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        size = self.structure.effects.size
        try:
            covariance, _, residuals = self._solve(self.structure.inputs(theta))
        except LinAlgError:
            return ConditionalDistribution(
                np.full(size, np.nan), lambda a, b: np.full(len(a), np.nan)
            )
        conditional = Conditional(self.model, size, covariance, residuals)
        return ConditionalDistribution(conditional.mean(), conditional.covariance)

    def _rounding(self, theta: np.ndarray) -> float:
        if (outer := self.model.design.outer) is None or not outer.has_within.any():
            return 0.0
        covariance = self.point(theta).covariance
        assert isinstance(covariance, LinkedCovariance)
        return float(covariance.rounding.sum())

    def has_lost_digits(self, theta: np.ndarray) -> bool:
        return self._rounding(theta) >= _NOTABLE

    @np.errstate(all="ignore")
    def reference(self, theta: np.ndarray) -> Reference:
        values = self.values(theta[None])[0]
        if not (np.isfinite(values).all() and self.has_lost_digits(theta)):
            return Reference(values)
        text = (
            "The residual sd is so small beside the crossed effects that rounding leaves their "
            "sds and the degrees of freedom in doubt. Their levels are all but known: make the "
            "smaller factor a fixed effect."
        )
        return Reference(values, self._rounding(theta), (text,))
