"""The parts of the variance of a Gaussian or a latent response, and their shares."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pgmm.inference.fitted.expectation import shared_effects
from pgmm.inference.fitted.link import Link, find_link, name_of_link
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced, has_effects

# The variance of the latent error that each link of a probability implies.
LATENT = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}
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
    link = single_link(structure) if len(found) >= structure.rows else None
    if link is None or (sd := residual_sd(solution, link.name)) is None:
        return found
    x = structure.tracer()(link.predictor)
    for at in structure.effects.slices.values():
        variance = variance_over(structure, x, solution.theta, _mask(structure, at))
        is_enough = at.stop - at.start >= np.count_nonzero(variance)
        found[at] = is_enough and np.mean(sd**2) < _NEGLIGIBLE * variance.mean()
    return found


def variance_components(solution: Solution) -> Components | None:
    """``None`` unless each is one number for all rows."""
    structure, theta = solution.structure, solution.theta
    if not (solution.is_sound and (link := single_link(structure)) and link.has_inverse):
        return None
    is_residual, is_shared = residual_effects(solution), shared_effects(structure)
    if (residual := latent_variance(structure, link, theta)) is None:
        return None
    x, variances = structure.tracer()(link.predictor), {}
    if is_residual.any():
        residual = variance_over(structure, x, theta, is_residual)
    named = zip(structure.user_effects, structure.roles.effects, strict=True)
    for shown, rv in named:
        at = structure.effects.slices[str(rv.name)]
        if (is_residual | is_shared)[at].all():
            continue
        if distribution(rv)[0] != "normal":
            return None
        variances[shown] = variance_over(structure, x, theta, _mask(structure, at))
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
    is_latent = components.residual in LATENT.values()
    residual = repr(components.residual) if is_latent else spelt(components.residual, _ROLES)
    if residual is None or None in parts.values():
        return {}
    between = " + ".join(map(str, parts.values()))
    shares = {f"icc[{name}]": part for name, part in parts.items()} | {"icc": between}
    return {name: f"({part}) / ({between} + {residual})" for name, part in shares.items()}


def _mask(structure: Structure, at: slice) -> np.ndarray:
    mask = np.zeros(structure.effects.size, bool)
    mask[at] = True
    return mask


def variance_over(
    structure: Structure, x: Traced, theta: np.ndarray, varies: np.ndarray
) -> np.ndarray:
    """That of ``x`` if these effects are drawn anew, and all others are held."""

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        both, found = varies[a] & varies[b], np.zeros(len(a))
        found[both] = structure.prior_covariance(theta, a[both], b[both])
        return found

    return ConditionalDistribution(np.zeros(len(varies)), covariance).moments(structure, x, theta)[
        1
    ]


def single_link(structure: Structure) -> Link | None:
    """That of a model's only response, if it has one linear predictor."""
    try:
        link = find_link(structure)
    except StructureError:
        return None
    return link if link.predictor is not None and link.name in responses(structure) else None


def arguments_of(
    structure: Structure, rv: Any, theta: np.ndarray, *places: int
) -> list[np.ndarray]:
    """Some of PyMC's arguments of a distribution, in each row."""
    traced = (structure.trace(distribution(rv)[1][place]) for place in places)
    return [structure.evaluate(x, theta, np.zeros(structure.effects.size)) for x in traced]


def latent_variance(structure: Structure, link: Link, theta: np.ndarray) -> np.ndarray | None:
    """The variance of the error that is added to the predictor, if the model can be read so."""
    rv = responses(structure)[link.name].distribution
    if link.family not in ("lognormal", "normal", "bernoulli", "binomial", "categorical"):
        return None
    name = "identity" if link.family == "lognormal" else name_of_link(structure, link)
    if link.family in ("normal", "lognormal"):
        return arguments_of(structure, rv, theta, 1)[0] ** 2 if name == "identity" else None
    return np.array(LATENT[name]) if name in LATENT else None
