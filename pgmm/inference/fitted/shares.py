"""Shares of the variance of a Gaussian or a latent response."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.special import expit, ndtr

from pgmm.inference.fitted.identity import scattered_effects
from pgmm.inference.fitted.link import find_link
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.structure.arrays import has_effects
from pgmm.structure.errors import StructureError
from pgmm.structure.roles import distribution

# Inverse links, each with the variance of the latent error that it implies.
_LATENT = (
    (expit, np.pi**2 / 3),
    (ndtr, 1.0),
    (lambda eta: -np.expm1(-np.exp(eta)), np.pi**2 / 6),
)


def residual_sd(solution: Solution, name: str) -> np.ndarray | None:
    """That of each row of a Gaussian response, at the fitted effects. ``None`` for any other."""
    structure = solution.structure
    rv = structure.formula.response if structure.formula else structure.model[name]
    family, arguments = distribution(rv)
    if family != "normal":
        return None
    sd = structure.trace(arguments[1])
    effects = solution.integral.conditional(solution.theta).mean if has_effects(sd) else None
    return structure.evaluate(sd, solution.theta, effects)


def _only(at: slice, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The covariance of standard effects if all outside ``at`` are held."""
    return (a == b) & (a >= at.start) & (a < at.stop)


def icc(solution: Solution) -> dict[str, float]:
    """Each random intercept's share of the variance of a Gaussian or a latent response."""
    structure, theta = solution.structure, solution.theta
    is_normal = all(distribution(rv)[0] == "normal" for rv in structure.roles.effects)
    if not is_normal or not solution.is_sound:
        return {}
    try:
        link = find_link(structure)
    except StructureError:
        return {}
    if link.predictor is None or link.family not in (
        "normal",
        "bernoulli",
        "binomial",
        "categorical",
    ):
        return {}
    x, variances = structure.tracer()(link.predictor), {}
    eta = np.broadcast_to(np.linspace(-2, 2, x.size).reshape(x.shape), x.shape)
    mean = link.inverse(structure, structure.data, theta, eta)
    if mean.shape[: eta.ndim] != eta.shape:
        return {}
    if link.family == "normal":
        rv = structure.model[link.name]
        rv = structure.formula.response if structure.formula else rv
        sd = structure.trace(distribution(rv)[1][1])
        sd = structure.evaluate(sd, theta, scattered_effects(structure))
        errors = [sd.flat[0] ** 2] * int(np.allclose(mean, eta) and not np.ptp(sd))
    elif link.family == "categorical":  # the lowest level has the probability F(cutpoint - eta)
        shift = np.log(mean[..., 0] / (1 - mean[..., 0])) + eta
        errors = [np.pi**2 / 3] * int(np.ptp(shift) < 1e-6)
    else:
        errors = [variance for inverse, variance in _LATENT if np.allclose(mean, inverse(eta))]
    for shown, at in zip(structure.user_effects, structure.effects.slices.values(), strict=True):
        alone = ConditionalDistribution(0 * structure.effects_start, partial(_only, at))
        each = alone.moments(structure, x, theta)[1]
        if not errors or np.ptp(each) > 1e-9 * each.max():
            return {}
        variances[shown] = each.max()
    total = sum(variances.values()) + errors[0]
    return {name: round(float(variance / total), 9) for name, variance in variances.items()}
