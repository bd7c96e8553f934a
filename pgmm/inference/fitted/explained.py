"""The share of the variance that a model explains (Nakagawa, Johnson and Schielzeth, 2017)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV
from scipy.special import expit, logit

from pgmm.inference.fitted.expectation import expectation, shared_effects
from pgmm.inference.fitted.link import INVERSES, Link, name_of_link
from pgmm.inference.fitted.shares import (
    LATENT,
    arguments_of,
    latent_variance,
    residual_effects,
    single_link,
    variance_over,
)
from pgmm.inference.maximum.solution import Solution
from pgmm.models.families.family import LINKS
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.pymc.distributions import HurdleRV, PositiveCountRV
from pgmm.structure.pymc.semicontinuous import OrderedBetaRV, TweedieRV
from pgmm.structure.responses.means import mean_of
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure

_STEP = 1e-5  # in a linear predictor


def r2(solution: Solution) -> pd.Series:
    """The shares of the fixed terms, smooths among them, and of those with the random ones."""
    structure, theta = solution.structure, solution.theta
    refusal = ValueError(
        "r2 needs normal effects in one linear predictor, and a response that is Gaussian, has a "
        "latent scale, is a proportion, or has a log link. Compare the aic."
    )
    link, is_shared = single_link(structure), shared_effects(structure)
    if link is None or not structure.is_standard[~is_shared].all():
        raise refusal
    response, is_residual = responses(structure)[link.name], residual_effects(solution)
    rows = expectation(solution, None, "zero", link.name, of_predictor=True)
    eta = rows.average(theta)
    random = variance_over(structure, rows.x, theta, ~is_shared & ~is_residual)

    def average(values: np.ndarray) -> float:
        return float(np.average(np.broadcast_to(values, eta.shape), weights=response.weights))

    residual: np.ndarray | None
    if is_residual.any():
        residual = variance_over(structure, rows.x, theta, is_residual)
    else:
        residual = latent_variance(structure, link, theta)
    if residual is None:
        residual = _variance_on_link(solution, link, average)
    if residual is None:
        raise refusal
    no_effects = np.zeros(structure.effects.size)
    offset = structure.evaluate(rows.x, np.where(structure.is_coefficient, 0, theta), no_effects)
    fixed = float(np.cov((eta - offset).ravel(), aweights=response.weights, ddof=0))
    fixed *= response.rows / max(response.rows - 1, 1)
    parts = np.cumsum([fixed, average(random), average(residual)])
    return pd.Series(parts[:2] / parts[2], ["marginal", "conditional"], name="r2")


def _variance_on_link(
    solution: Solution, link: Link, average: Callable[[np.ndarray], float]
) -> np.ndarray | None:
    """The variance that a response's own noise stands for on its link's scale, at its average.

    Adding or removing zeros multiplies both the mean and the mean square by one ``share``.
    """
    structure, theta = solution.structure, solution.theta
    response, name = responses(structure)[link.name], name_of_link(structure, link)
    if name not in ("log", *LATENT):
        return None
    rows = expectation(solution, None, "population", link.name, of_predictor=True)
    located = replace(link, mean=response.location, has_inverse=True)
    mean = average(replace(rows, link=located).mean(theta))
    rv = _without_zeros(response.distribution)
    if isinstance(rv.owner.op, OrderedBetaRV):
        return _of_ordered_beta(mean, *arguments_of(structure, rv, theta, 1, 2, 3))
    share = average(_at_location(structure, theta, link.mean, response.location, mean)) / mean
    if name == "log":
        square = _squared_variation(structure, rv, theta, mean)
        return None if square is None else np.log((1 + square) / share)
    family, inverse = distribution(rv)[0], INVERSES[name]
    if family not in ("beta", "betabinom", "beta_binomial", "binomial"):
        return None
    precision = np.inf if family == "binomial" else sum(arguments_of(structure, rv, theta, -2, -1))
    centre = LINKS[name].forward(mean)
    slope = (inverse(centre + _STEP) - inverse(centre - _STEP)) / (2 * _STEP)
    variance = (mean * (1 - mean) / (1 + precision) + mean**2) / share - mean**2
    return np.asarray(variance / slope**2 + (0 if family == "beta" else LATENT[name]))


def _of_ordered_beta(mean: float, low: Any, high: Any, phi: Any) -> np.ndarray:
    """The response's variance over the square of its slope, where its beta part has this mean."""

    def moments(eta: float) -> tuple[np.ndarray, np.ndarray]:
        share, ones = expit(eta), expit(eta - high)
        inside = expit(eta - low) - ones
        return ones + inside * share, ones + inside * share * (1 + phi * share) / (1 + phi)

    (below, _), (first, second), (above, _) = map(
        moments, logit(mean) + np.array([-_STEP, 0, _STEP])
    )
    return (second - first**2) / ((above - below) / (2 * _STEP)) ** 2


def _without_zeros(rv: Any) -> Any:
    """The distribution to which zeros were added, or from which they were removed."""
    if isinstance(rv.owner.op, MixtureRV):
        return _without_zeros(rv.owner.inputs[-1])
    if isinstance(rv.owner.op, HurdleRV | PositiveCountRV | CensoredRV):
        return _without_zeros(distribution(rv)[1][0])
    return rv


def _squared_variation(
    structure: Structure, rv: Any, theta: np.ndarray, mean: float
) -> np.ndarray | None:
    """The variance over the square of the mean, before any zeros are removed."""
    if isinstance(rv.owner.op, TweedieRV):
        phi, power = arguments_of(structure, rv, theta, 1, 2)
        return phi * mean ** (power - 2)
    family = distribution(rv)[0]
    if family == "poisson":
        return np.array(1 / mean)
    if family == "gamma":
        return 1 / arguments_of(structure, rv, theta, 0)[0]
    if family != "negative_binomial":
        return None
    # That of nb1 grows with its mean.
    size, location = structure.graphs.over_values([distribution(rv)[1][0], mean_of(rv).location])  # type: ignore[union-attr]
    return 1 / mean + 1 / _at_location(structure, theta, size, location, mean)


def _at_location(
    structure: Structure, theta: np.ndarray, graph: Any, location: Any, value: float
) -> np.ndarray:
    """A graph's values if each row's ``location`` is this one, and any other effects are zero."""
    tracer = structure.tracer()
    tracer.known[location] = np.full(structure.tracer()(location).shape, value)
    return structure.evaluate(tracer(graph), theta, np.zeros(structure.effects.size))
