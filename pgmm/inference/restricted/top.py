"""The errors and the degrees of freedom at the top of the restricted likelihood."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pgmm.inference.maximum.newton import spectrum
from pgmm.inference.maximum.records import Maximum
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.coefficients import OWN_SHARE, Coefficients, absorbed
from pgmm.inference.restricted.errors import Errors
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.likelihood import Adjustment, Modelled, Restricted, axes
from pgmm.inference.restricted.singular import singular_slopes
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian
from pgmm.structure.pymc.roles import quote
from pgmm.structure.terms.dense_products import chain, exceeds

# One Newton step from the unrestricted maximum is enough if it is this short, in standard errors,
# and changes the coefficients' variances by less than this share. What is left is its square.
SHORT_STEP, SMALL_CHANGE = 0.2, 0.04
_UNKNOWN = 1e3  # stands for the relative error of a variance that the data do not determine
_NO_DF = 0.01
_SLIGHT = 1e-2  # an error, in standard errors, that adds too little to a variance to be kept
_UNDERSTATED = 0.1  # the share of an error, at which a test rejects about 0.08 of the time for 0.05
_FEW_LEVELS, _MOST_CHECKED = 15, 200  # with more levels it falls short by less
_TOO_SMALL = (
    "The test of {!r} may reject too often, because it rests on correlations that so few groups "
    "estimate poorly. Use ddf='kenward-roger' in summary(), anova() and test(), which allows for "
    "that with an error that is {:.0%} larger."
)
_NO_ERRORS = (
    "There is no standard error for {}: the fixed terms leave no clusters from which to estimate "
    "the variance between clusters. That takes more clusters than cluster-level coefficients."
)


@dataclass(frozen=True)
class Top:
    """The restricted likelihood within a Newton step of its maximum, at a ``solution``.

    Attributes
    ----------
    log_likelihood
        The unrestricted one.
    gradient, information
        Of the restricted one, along the directions that the solution leaves free.
    hessian
        Of the restricted one in all the search's coordinates, perhaps only roughly.
    """

    solution: Solution
    objective: Restricted
    adjustment: Adjustment
    log_likelihood: float
    gradient: np.ndarray
    information: np.ndarray
    hessian: np.ndarray

    @classmethod
    def at(cls, restricted: Solution, objective: Restricted) -> Top:
        """From a search of the restricted likelihood."""
        optimum = restricted.maximum.optimum
        hessian = with_hessian(optimum.last, objective, optimum.theta).hessian
        added = objective.adjustment(optimum.theta)
        value = optimum.value - added.expansion.value
        parts = value, optimum.gradient, -optimum.hessian, hessian
        return cls(restricted, objective, added, *parts)

    @classmethod
    def beside(cls, solution: Solution, objective: Modelled) -> Top:
        """From the unrestricted maximum."""
        optimum, span = solution.maximum.optimum, solution.maximum.optimum.directions
        own, added = objective.own(optimum.theta), objective.adjustment(optimum.theta)
        assert own.hessian is not None and added.expansion.hessian is not None
        slope, curvature = added.expansion.gradient, added.expansion.hessian
        gradient = optimum.gradient + slope @ span
        information = -optimum.hessian - chain(span.T, curvature, span)
        parts = optimum.value, gradient, information, own.hessian + curvature
        return cls(solution, objective, added, *parts)

    @property
    def coefficients(self) -> Coefficients:
        return self.objective.coefficients

    @cached_property
    def coefficient_axes(self) -> np.ndarray:
        """In the free directions, as are the `other_axes`."""
        return chain(self._triangle, self._span.T)

    @cached_property
    def _span(self) -> np.ndarray:
        directions = self.solution.maximum.optimum.directions
        return chain(directions[self.coefficients.which].T, self.coefficients.span)

    @cached_property
    def _triangle(self) -> np.ndarray:
        return axes(chain(self._span.T, self.information, self._span))

    @cached_property
    def other_axes(self) -> np.ndarray:
        """The uncorrelated errors of the other parameters, with the coefficients following."""
        directions, own = self.solution.maximum.optimum.directions, self.coefficient_axes
        _, shares, rows = np.linalg.svd(directions[self.coefficients.others], full_matrices=False)
        rows = rows[shares > OWN_SHARE]
        rows = rows - rows @ self.information @ own.T @ own
        values, vectors = spectrum(rows @ self.information @ rows.T)
        return (vectors / np.sqrt(np.maximum(np.abs(values), 1e-14))).T @ rows

    @cached_property
    def slopes(self) -> np.ndarray:
        """As in `Errors`."""
        return self._slopes_along(self.other_axes @ self.solution.maximum.optimum.directions.T)

    def _slopes_along(self, steps: np.ndarray) -> np.ndarray:
        return np.tensordot(steps[:, self.coefficients.others], self.adjustment.slopes, 1)

    @cached_property
    def step(self) -> np.ndarray:
        """Newton's, along the `other_axes`."""
        return self.other_axes @ self.gradient

    @cached_property
    def change(self) -> np.ndarray:
        """What that step does to the coefficients' covariance, relative to it."""
        return np.tensordot(self.step, self.slopes, 1)

    @property
    def is_within_a_step(self) -> bool:
        """A variance of zero is stationary, so there the curvature tells whether it stays zero."""
        limits = self.solution.maximum.limits
        held = [row for limit in limits if limit.kind == "singular" for row in limit.held]
        zero = np.reshape(held, (-1, len(self.hessian)))
        curvatures = self.information, -zero @ self.hessian @ zero.T
        is_peak = all(map(exceeds, curvatures))
        is_short = np.linalg.norm(self.step) < SHORT_STEP
        return bool(is_peak and is_short and np.abs(self.change).max(initial=0) < SMALL_CHANGE)

    def estimation(self, estimates: Solution, unrestricted: Solution) -> Estimation:
        solution, which = self.solution, self.coefficients.which
        directions, rows = solution.optimum.directions, self.coefficient_axes
        coefficient_axes = chain(rows + self.change @ rows / 2, directions.T)
        other_axes = self.other_axes @ directions.T
        if solution.structure.derived(is_linear_gaussian):
            other_axes[:, which] = 0  # their expected cross-derivatives are zero
            shortfall = coefficient_axes[:0]
        else:
            shortfall = self._shortfall() @ coefficient_axes
        value = self.log_likelihood + self._added + self.step @ self.step / 2
        flat = self._unknown_parts(unrestricted.maximum)
        held = np.concatenate([flat, self._singular_parts()])
        no_slopes = np.zeros((len(shortfall), *self.slopes.shape[1:]))
        is_missing = np.isnan(estimates.verdict.jacobian).any(axis=1, keepdims=True)
        errors = Errors(
            theta=np.where(which, estimates.theta, solution.theta),
            jacobian=np.where(is_missing, np.nan, solution.verdict.jacobian),
            coefficient_axes=coefficient_axes,
            other_axes=np.vstack([other_axes, np.zeros((len(held), len(which))), shortfall]),
            slopes=np.concatenate([self.slopes, held, no_slopes]),
        )
        messages: tuple[str, ...] = ()
        if (is_lost := errors.df < _NO_DF).any() and len(flat):
            errors = replace(errors, jacobian=np.where(is_lost[:, None], np.nan, errors.jacobian))
            names = quote([solution.estimands.name(int(i)) for i in np.flatnonzero(is_lost)[:8]])
            messages = (_NO_ERRORS.format(names),)
        found = Estimation(estimates, unrestricted, errors, float(value), messages)
        return replace(found, messages=(*messages, *self._understated(found)))

    def _understated(self, found: Estimation) -> tuple[str, ...]:
        """A linear model's errors are lmerTest's, which take its correlations for known."""
        chart, solution = self.objective.chart, found.solution
        levels = [x.levels for x in chart.triangles if len(x.places) > 1]
        if not (chart.is_linear and min(levels, default=np.inf) < _FEW_LEVELS):
            return ()
        jacobian = np.nan_to_num(found.errors.jacobian[:, self.coefficients.which])
        positions = np.flatnonzero(jacobian.any(axis=1))[:_MOST_CHECKED]
        with suppress(ValueError):  # where there is no such adjustment, or no coefficient
            adjusted = replace(found, known_unrestricted=None).kenward_roger(positions)
            excess = adjusted.se / found.errors.se[positions] - 1
            if excess.max() > _UNDERSTATED:
                name = solution.estimands.name(int(positions[excess.argmax()]))
                return (_TOO_SMALL.format(name, excess.max()),)
        return ()

    @property
    def _added(self) -> float:
        """What the restriction adds to the log likelihood.

        A closed form is preferred, since the `information` may be from before a last short step.
        """
        if self.adjustment.local is None:
            return self.adjustment.expansion.value
        constant = self.coefficients.constant(self.solution.maximum.theta)
        return constant + np.log(self._triangle.diagonal()).sum()

    def _shortfall(self) -> np.ndarray:
        found, local = self.solution.maximum, self.adjustment.local
        if local is None or local.order != "complete" or not local.chart.is_correlated.any():
            return self._triangle[:0]
        errors = self.other_axes @ found.optimum.directions.T
        (rows,) = local.shortfall(found.theta[None], errors[None])
        return rows[np.linalg.norm(rows, axis=1) > _SLIGHT]

    def _singular_parts(self) -> np.ndarray:
        """Slopes for the variances that a singular covariance holds at zero."""
        found, objective = self.solution.maximum, self.objective
        if not any(limit.kind == "singular" for limit in found.limits):
            return self.slopes[:0]
        parts = found.theta[None], found.optimum.curvatures()[None], self.coefficients.count
        with np.errstate(all="ignore"):
            (slopes,) = np.nan_to_num(singular_slopes(objective.chart, objective.partial, *parts))
        return slopes[slopes.any(axis=(1, 2))]

    def _unknown_parts(self, unrestricted: Maximum) -> np.ndarray:
        """Slopes that leave no df to the contrasts whose variance differs between equal fits."""
        found = self.solution.maximum
        places, signs = np.arange(len(found.theta)), np.copysign(1, found.theta)
        idle = absorbed(self.objective.structure)
        steps = [(found.theta, found.row_noise * signs * (places == j)) for j in idle]
        for limit in found.limits:
            if limit.kind in ("ridge", "idle") and self.coefficients.others[limit.coordinate]:
                # A ridge is bent, so its step leads to an equal fit only from where it was found.
                is_kept = any(limit is other for other in unrestricted.limits)
                start = unrestricted.theta if is_kept else found.theta
                along = max(1, abs(start[limit.coordinate])) * limit.direction
                steps.append((start, limit.null_space[0] if limit.null_space.size else along))
        parts = []
        for start, step in steps:
            relative = self.objective.relative_covariance(start, start + step)
            values, vectors = np.linalg.eigh(relative)
            changed = vectors[:, np.abs(values - 1) > SMALL_CHANGE]
            parts.append(_UNKNOWN * changed @ changed.T)
        return np.reshape(parts, (len(parts), *self.slopes.shape[1:]))


def with_hessian(last: Expansion, integral: Integral, theta: np.ndarray) -> Any:
    return integral.expand(theta) if last.hessian is None else last
