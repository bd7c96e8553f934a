"""Shares of the variance of a Gaussian or a latent response."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, ndtri

from pgmm.inference.fitted.identity import scattered_effects
from pgmm.inference.fitted.link import Link, find_link
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import distribution
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import has_effects

# Links with their inverses, and the variance of the latent error that each implies.
_LATENT = (
    (logit, expit, np.pi**2 / 3),
    (ndtri, ndtr, 1.0),
    (lambda p: np.log(-np.log1p(-p)), lambda eta: -np.expm1(-np.exp(eta)), np.pi**2 / 6),
)


def residual_sd(solution: Solution, name: str) -> np.ndarray | None:
    """That of each row of a Gaussian response, at the fitted effects. ``None`` for any other."""
    structure = solution.structure
    response = responses(structure).get(name)
    if response is None or response.family != "normal":
        return None
    sd = structure.trace(distribution(response.distribution)[1][1])
    effects = solution.integral.conditional(solution.theta).mean if has_effects(sd) else None
    return structure.evaluate(sd, solution.theta, effects)


def icc(solution: Solution) -> dict[str, float]:
    """Each random intercept's share of the variance of a Gaussian or a latent response."""
    structure, theta = solution.structure, solution.theta
    is_normal = all(distribution(rv)[0] == "normal" for rv in structure.roles.effects)
    if not (is_normal and solution.is_sound and (link := _single_link(structure))):
        return {}
    residual = _latent_variance(solution, link)
    if residual is None or np.ptp(residual):
        return {}
    x, variances = structure.tracer()(link.predictor), {}
    for shown, at in zip(structure.user_effects, structure.effects.slices.values(), strict=True):
        alone = ConditionalDistribution(0 * structure.effects_start, partial(_only, at))
        each = alone.moments(structure, x, theta)[1]
        if np.ptp(each) > 1e-9 * each.max():
            return {}
        variances[shown] = each.max()
    total = sum(variances.values()) + residual.max()
    return {name: round(float(variance / total), 9) for name, variance in variances.items()}


def r2(solution: Solution) -> pd.Series:
    """The shares of the fixed terms, and of those with the random ones."""
    structure, theta = solution.structure, solution.theta
    refusal = ValueError(
        "r2 needs normal effects in one linear predictor, and a response that is Gaussian, has a "
        "latent scale, or is Poisson, negative binomial or gamma with a log link. Compare the aic."
    )
    link = _single_link(structure)
    if link is None or not structure.is_standard.all() or link.name not in responses(structure):
        raise refusal
    x, weights = structure.tracer()(link.predictor), responses(structure)[link.name].weights
    new = ConditionalDistribution(
        0 * structure.effects_start, partial(structure.prior_covariance, theta)
    )
    eta, random = new.moments(structure, x, theta)

    def average(values: np.ndarray) -> float:
        return float(np.average(np.broadcast_to(values, eta.shape), weights=weights))

    residual = _latent_variance(solution, link)
    if residual is None and np.allclose(_mean_at(solution, link, eta), np.exp(eta)):
        residual = _log_variance(solution, link, average(np.exp(eta + random / 2)))
    if residual is None:
        raise refusal
    offset = structure.evaluate(x, np.where(structure.is_coefficient, 0, theta), new.mean)
    fixed = float(np.cov((eta - offset).ravel(), aweights=weights, ddof=0))
    rows = responses(structure)[link.name].rows
    parts = np.cumsum([fixed * rows / max(rows - 1, 1), average(random), average(residual)])
    return pd.Series(parts[:2] / parts[2], ["marginal", "conditional"], name="r2")


def _only(at: slice, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The covariance of standard effects if all outside ``at`` are held."""
    return (a == b) & (a >= at.start) & (a < at.stop)


def _single_link(structure: Structure) -> Link | None:
    """That of a model's only response, if its mean is a function of one linear predictor."""
    try:
        link = find_link(structure)
    except StructureError:
        return None
    return link if link.predictor is not None and link.has_inverse else None


def _mean_at(solution: Solution, link: Link, eta: np.ndarray) -> np.ndarray:
    return link.inverse(solution.structure, solution.structure.data, solution.theta, eta)


def _argument(solution: Solution, link: Link, place: int) -> np.ndarray:
    """One of PyMC's arguments of the response's distribution, in each row."""
    structure = solution.structure
    argument = distribution(responses(structure)[link.name].distribution)[1][place]
    return structure.evaluate(
        structure.trace(argument), solution.theta, scattered_effects(structure)
    )


def _latent_variance(solution: Solution, link: Link) -> np.ndarray | None:
    """The variance of the error that is added to the predictor, if the model can be read so."""
    if link.family == "lognormal":
        return _argument(solution, link, 1) ** 2
    if link.family not in ("normal", "bernoulli", "binomial", "categorical"):
        return None
    shape = solution.structure.tracer()(link.predictor).shape
    eta = np.linspace(-1, 1, int(np.prod(shape))).reshape(shape)
    mean = _mean_at(solution, link, eta)
    if mean.shape[: eta.ndim] != shape:
        return None
    if link.family == "normal":
        return _argument(solution, link, 1) ** 2 if np.allclose(mean, eta) else None
    for forward, inverse, variance in _LATENT:
        if link.family == "categorical":  # the lowest level has the probability F(cutpoint - eta)
            with np.errstate(all="ignore"):
                is_match = np.ptp(forward(mean[..., 0]) + eta) < 1e-6
        else:
            is_match = np.allclose(mean, inverse(eta))
        if is_match:
            return np.array(variance)
    return None


def _log_variance(solution: Solution, link: Link, mean: float) -> np.ndarray | None:
    """That of the log of a lognormal with the response's coefficient of variation at ``mean``."""
    match link.family:
        case "poisson":
            return np.log1p(np.array(1 / mean))
        case "negative_binomial":
            return np.log1p(1 / mean + 1 / _argument(solution, link, 0))
        case "gamma":
            return np.log1p(1 / _argument(solution, link, 0))
    return None
