"""Shares of the variance of a Gaussian or a latent response."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV

from pgmm.inference.fitted.expectation import expectation, shared_effects
from pgmm.inference.fitted.link import INVERSES, Link, find_link, name_of_link
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.models.families.family import LINKS
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.distributions import HurdleRV, PositiveCountRV
from pgmm.structure.pymc.roles import distribution
from pgmm.structure.pymc.semicontinuous import TweedieRV
from pgmm.structure.responses.means import mean_of
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced, has_effects

# The variance of the latent error that each link of a probability implies.
_LATENT = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}
_NEGLIGIBLE = 1e-6  # a residual variance, beside that of the effects which take its place
_ROLES = ("random", "other", "fixed")
# A variance, from an sd, a variance, a precision or a log sd.
_FORMS = {
    "{}^2": np.square,
    "{}": np.positive,
    "1 / {}": np.reciprocal,
    "exp(2 * {})": lambda x: np.exp(2 * x),
}


class Components(NamedTuple):
    """The variances of the random intercepts, and of a Gaussian or a latent response's residual."""

    variances: dict[str, float]
    residual: float


def residual_sd(solution: Solution, name: str) -> np.ndarray | None:
    """That of each row of a Gaussian response, at the fitted effects. ``None`` for any other."""
    structure = solution.structure
    response = responses(structure).get(name)
    if response is None or response.family != "normal":
        return None
    sd = structure.trace(distribution(response.distribution)[1][1])
    effects = solution.integral.conditional(solution.theta).mean if has_effects(sd) else None
    return structure.evaluate(sd, solution.theta, effects)


def residual_effects(solution: Solution) -> np.ndarray:
    """Which effects are a Gaussian response's residuals, because it has no others.

    So are those of ``ar1(0 + time | g)`` with ``dispersion="~ 0"``: each row has one of its own.
    """
    structure, found = solution.structure, np.zeros(solution.structure.effects.size, bool)
    link = _single_link(structure) if len(found) >= structure.rows else None
    if link is None or (sd := residual_sd(solution, link.name)) is None:
        return found
    x = structure.tracer()(link.predictor)
    for at in structure.effects.slices.values():
        variance = _variance(structure, x, solution.theta, _mask(structure, at))
        is_enough = at.stop - at.start >= np.count_nonzero(variance)
        found[at] = is_enough and np.mean(sd**2) < _NEGLIGIBLE * variance.mean()
    return found


def variance_components(solution: Solution) -> Components | None:
    """``None`` unless each is one number for all rows."""
    structure, theta = solution.structure, solution.theta
    if not (solution.is_sound and (link := _single_link(structure)) and link.has_inverse):
        return None
    is_residual, is_shared = residual_effects(solution), shared_effects(structure)
    if (residual := _latent_variance(structure, link, theta)) is None:
        return None
    x, variances = structure.tracer()(link.predictor), {}
    if is_residual.any():
        residual = _variance(structure, x, theta, is_residual)
    named = zip(structure.user_effects, structure.roles.effects, strict=True)
    for shown, rv in named:
        at = structure.effects.slices[str(rv.name)]
        if (is_residual | is_shared)[at].all():
            continue
        if distribution(rv)[0] != "normal":
            return None
        variances[shown] = _variance(structure, x, theta, _mask(structure, at))
    if any(np.ptp(each) > 1e-9 * each.max() for each in (*variances.values(), residual)):
        return None
    return Components(
        {name: float(x.max()) for name, x in variances.items()}, float(residual.max())
    )


def icc(components: Components | None) -> dict[str, float]:
    """Each random intercept's share of the variance of a Gaussian or a latent response."""
    variances, residual = components or ({}, 0.0)
    total = sum(variances.values()) + residual
    return {name: round(variance / total, 9) for name, variance in variances.items()}


def icc_expressions(components: Components | None, table: pd.DataFrame) -> dict[str, str]:
    """Those shares and their sum as text, if each variance is a plain function of one estimate."""
    if components is None or not components.variances:
        return {}
    unused, roles = table["estimate"].to_dict(), table["role"].to_dict()
    rounding = 1e-12 * (sum(components.variances.values()) + components.residual)

    @np.errstate(all="ignore")
    def spelt(variance: float, among: tuple[str, ...]) -> str | None:
        for name, (form, function) in product(list(unused), _FORMS.items()):
            gap = abs(function(np.float64(unused[name])) - variance)
            if roles[name] in among and gap <= 1e-9 * variance + rounding:
                del unused[name]
                return form.format(f"`{name}`")
        return None

    parts = {name: spelt(x, ("random",)) for name, x in components.variances.items()}
    is_latent = components.residual in _LATENT.values()
    residual = repr(components.residual) if is_latent else spelt(components.residual, _ROLES)
    if residual is None or None in parts.values():
        return {}
    between = " + ".join(map(str, parts.values()))
    shares = {f"icc[{name}]": part for name, part in parts.items()} | {"icc": between}
    return {name: f"({part}) / ({between} + {residual})" for name, part in shares.items()}


def r2(solution: Solution) -> pd.Series:
    """The shares of the fixed terms, smooths among them, and of those with the random ones."""
    structure, theta = solution.structure, solution.theta
    refusal = ValueError(
        "r2 needs normal effects in one linear predictor, and a response that is Gaussian, has a "
        "latent scale, is a proportion, or has a log link. Compare the aic."
    )
    link, is_shared = _single_link(structure), shared_effects(structure)
    if link is None or not structure.is_standard[~is_shared].all():
        raise refusal
    response, is_residual = responses(structure)[link.name], residual_effects(solution)
    rows = expectation(solution, None, "zero", link.name, of_predictor=True)
    eta = rows.average(theta)
    random = _variance(structure, rows.x, theta, ~is_shared & ~is_residual)

    def average(values: np.ndarray) -> float:
        return float(np.average(np.broadcast_to(values, eta.shape), weights=response.weights))

    if is_residual.any():
        residual = _variance(structure, rows.x, theta, is_residual)
    else:
        residual = _latent_variance(structure, link, theta)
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


def _mask(structure: Structure, at: slice) -> np.ndarray:
    mask = np.zeros(structure.effects.size, bool)
    mask[at] = True
    return mask


def _variance(structure: Structure, x: Traced, theta: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """That of ``x`` if these effects are drawn anew, and all others are held."""

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        both, found = varies[a] & varies[b], np.zeros(len(a))
        found[both] = structure.prior_covariance(theta, a[both], b[both])
        return found

    return ConditionalDistribution(np.zeros(len(varies)), covariance).moments(structure, x, theta)[
        1
    ]


def _single_link(structure: Structure) -> Link | None:
    """That of a model's only response, if it has one linear predictor."""
    try:
        link = find_link(structure)
    except StructureError:
        return None
    return link if link.predictor is not None and link.name in responses(structure) else None


def _arguments(structure: Structure, rv: Any, theta: np.ndarray, *places: int) -> list[np.ndarray]:
    """Some of PyMC's arguments of a distribution, in each row."""
    traced = (structure.trace(distribution(rv)[1][place]) for place in places)
    return [structure.evaluate(x, theta, np.zeros(structure.effects.size)) for x in traced]


def _latent_variance(structure: Structure, link: Link, theta: np.ndarray) -> np.ndarray | None:
    """The variance of the error that is added to the predictor, if the model can be read so."""
    rv = responses(structure)[link.name].distribution
    if link.family not in ("lognormal", "normal", "bernoulli", "binomial", "categorical"):
        return None
    name = "identity" if link.family == "lognormal" else name_of_link(structure, link)
    if link.family in ("normal", "lognormal"):
        return _arguments(structure, rv, theta, 1)[0] ** 2 if name == "identity" else None
    return np.array(_LATENT[name]) if name in _LATENT else None


def _variance_on_link(
    solution: Solution, link: Link, average: Callable[[np.ndarray], float]
) -> np.ndarray | None:
    """The variance that a response's own noise stands for on its link's scale, at its average.

    Adding or removing zeros multiplies both the mean and the mean square by one ``share``.
    """
    structure, theta = solution.structure, solution.theta
    response, name = responses(structure)[link.name], name_of_link(structure, link)
    if name not in ("log", *_LATENT):
        return None
    rows = expectation(solution, None, "population", link.name, of_predictor=True)
    located = replace(link, mean=response.location, has_inverse=True)
    mean, rv = (
        average(replace(rows, link=located).mean(theta)),
        _without_zeros(response.distribution),
    )
    share = average(_at_location(structure, theta, link.mean, response.location, mean)) / mean
    if name == "log":
        square = _squared_variation(structure, rv, theta, mean)
        return None if square is None else np.log((1 + square) / share)
    family, inverse = distribution(rv)[0], INVERSES[name]
    if family not in ("beta", "betabinom", "beta_binomial", "binomial"):
        return None
    precision = np.inf if family == "binomial" else sum(_arguments(structure, rv, theta, -2, -1))
    centre = LINKS[name].forward(mean)
    slope = (inverse(centre + 1e-5) - inverse(centre - 1e-5)) / 2e-5
    variance = (mean * (1 - mean) / (1 + precision) + mean**2) / share - mean**2
    return np.asarray(variance / slope**2 + (0 if family == "beta" else _LATENT[name]))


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
        phi, power = _arguments(structure, rv, theta, 1, 2)
        return phi * mean ** (power - 2)
    family = distribution(rv)[0]
    if family == "poisson":
        return np.array(1 / mean)
    if family == "gamma":
        return 1 / _arguments(structure, rv, theta, 0)[0]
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
