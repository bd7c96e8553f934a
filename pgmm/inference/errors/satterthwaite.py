"""Errors from the top of the restricted likelihood, with Satterthwaite's degrees of freedom."""

from __future__ import annotations

import numpy as np

from pgmm.inference.errors.errors import Axes, Errors, padded
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.restricted.likelihood import Restricted
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.results.wald import Satterthwaite


def satterthwaite(restricted: Solution, estimates: Solution) -> Errors:
    """For the coefficients of ``estimates``, which may be those of the unrestricted maximum.

    As in lmerTest, a variance that is estimated at zero counts as known.
    """
    found = restricted.maximum
    coefficients = Coefficients.of(found.integral.structure, found.held)
    split = Axes.of(found.optimum, coefficients, restricted.structure.derived(is_linear_gaussian))
    steps = (split.others @ found.optimum.directions.T)[:, coefficients.others]
    slopes = Restricted(found.integral, coefficients).slopes(found.theta)
    is_missing = np.isnan(estimates.verdict.jacobian).any(axis=1, keepdims=True)
    return Errors(
        name="Satterthwaite",
        theta=np.where(coefficients.which, estimates.theta, restricted.theta),
        jacobian=np.where(is_missing, np.nan, restricted.verdict.jacobian),
        axes=(axes := split.in_theta(restricted)),
        wald=from_slopes(np.tensordot(steps, slopes, 1), len(axes)),
    )


def from_slopes(slopes: np.ndarray, size: int) -> Satterthwaite:
    """Along ``size`` axes, from the slopes (..., other axis, coefficient, coefficient)."""
    unit = np.eye(slopes.shape[-1]) + 0 * slopes.sum(axis=-3)
    return Satterthwaite(padded(unit, size, 1), padded(unit, size), padded(slopes, size))
