"""From the maximum of the likelihood to the restricted one, and the errors that it gives."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.inference.fitted.effects import is_usable
from pgmm.inference.maximum.maximum import polished
from pgmm.inference.maximum.newton import Forecast
from pgmm.inference.maximum.quasi import Scored
from pgmm.inference.maximum.records import Limit, Maximum
from pgmm.inference.maximum.search import climb, free_directions
from pgmm.inference.maximum.solution import Solution, solve
from pgmm.inference.restricted.coefficients import Coefficients, absorbed
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.likelihood import Modelled, Restricted
from pgmm.inference.restricted.local import FAR, NEAR, NEAR_LINEAR, Local
from pgmm.inference.restricted.top import Top, with_hessian
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.choice import exact_integral, has_exact
from pgmm.integrators.clusters.framed import RuleIntegral
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian
from pgmm.integrators.laplace import Laplace

# Newton decrements at which to stop, where passes over the rows are dear and where they are cheap.
ROUGH, CLOSE = 1e-3, 1e-7
ROUNDS = 8  # of measuring a local model and climbing it
FEW_ROWS = 5000
# A sample that shows well enough how the information changes has this many rows and clusters, and
# several clusters for each coefficient.
_SAMPLE_ROWS, _SAMPLE_CLUSTERS, _SAMPLE_PER_COEFFICIENT = 20_000, 200, 5
_SHARP = 0.05  # a standard error of a log sd, below which no small set of clusters determines it
_NOISY = 3e-4  # a relative error in a Hessian, which second differences magnify ten thousand times
_NO_MAXIMUM = (
    "No maximum of the restricted likelihood was found, as when there are hardly more clusters "
    "than cluster-level terms. The estimates and their errors are by maximum likelihood, and the "
    "tests may reject too often. Use posterior(), whose priors allow for that."
)


def restrict(solution: Solution, reml: bool | None = None) -> Estimation:
    """The estimates and errors that `pgmm.fit` reports for this ``reml``, as plain arrays."""
    if reml is False or not is_usable(solution):
        return Estimation.asymptotic(solution)
    is_reml = bool(reml) or solution.structure.derived(is_linear_gaussian)
    with suppress(LinAlgError):
        base = solution if solution.method.has_likelihood else _working(solution, reml)
        coefficients = Coefficients.of(base.maximum.integral.structure, base.maximum.held)
        top = _exact_top(base, coefficients) if is_reml else _nearest_top(base, coefficients)
        if is_usable(top.solution):
            return top.estimation(top.solution if is_reml else solution, solution)
    return Estimation.asymptotic(solution, _NO_MAXIMUM)


def _working(solution: Solution, reml: bool | None) -> Solution:
    """A quasi-likelihood fit as that of its working model, which for a linear one is the model."""
    structure, scored = solution.structure, cast(Scored, solution.integral)
    if structure.derived(is_linear_gaussian):
        return solve(structure, Laplace(), solution.theta)
    if reml:
        raise ValueError(
            f"{solution.method!r} has no likelihood to restrict. Leave reml= out, which takes the "
            "errors from the restricted likelihood of its working model, or fit with AGHQ()."
        )
    return solve(scored.model.working.structure, Laplace(), solution.theta)


def _exact_top(solution: Solution, coefficients: Coefficients) -> Top:
    """By the whole search, with its several starts."""
    found, restricted = _with_absorbed_held(solution.maximum), None
    wrap = partial(Restricted, coefficients=coefficients, guide=_steadier(solution))
    # A ridge is one of both likelihoods.
    if found is not solution.maximum or any(limit.kind == "ridge" for limit in found.limits):
        top = polished(found, wrap(found.integral))
        restricted = solution.moved_to(replace(top, integral=found.integral.refined(top.theta)))
    restricted = restricted or solution.resolved(wrap)
    return Top.at(restricted, wrap(restricted.maximum.integral))


def _nearest_top(solution: Solution, coefficients: Coefficients) -> Top:
    """The peak next to the unrestricted one, by local models of the adjustment."""
    found = solution.maximum
    coarse = found.integral.coarse()
    exact = Restricted(found.integral, coefficients, _guide(solution, coarse))
    found = _with_absorbed_held(found)
    is_dear, top = coarse is not None or solution.structure.rows > FEW_ROWS, None
    with suppress(LinAlgError):
        own = with_hessian(found.optimum.last, found.integral, found.theta)
        model = _sampled(solution, coefficients) if is_dear else None
        first = Modelled(exact, model or exact.local(found.theta, own, "linear"), found.theta, own)
        if is_dear and (near := Top.beside(solution, first)).is_within_a_step:
            return near
        # With cliffs the first model is the best: the sd is huge, and the Hessians are noisy.
        is_steep = found.integral.is_steep
        top = polished(found, first, ROUGH) if is_steep else _by_models(found, first, is_dear)
    top = top or polished(found, exact, ROUGH)
    assert isinstance(top.integral, Restricted)
    moved = solution.moved_to(replace(top, integral=top.integral.inner))
    return Top.at(moved, top.integral) if moved else _exact_top(solution, coefficients)


def _by_models(found: Maximum, objective: Modelled, is_dear: bool) -> Maximum | None:
    """Climb each model and measure the next there, until a peak lies where its model holds."""
    theta = found.theta
    held = [row for limit in found.limits if limit.kind != "singular" for row in limit.held]
    span = free_directions(len(theta), held)
    for count in range(ROUNDS):
        model = objective.model

        def is_far(now: Forecast, model: Local = model) -> bool:
            return bool(model.distance(now.theta[None])[0] > FAR)

        reach = NEAR if count else NEAR_LINEAR * is_dear
        theta = climb(objective, theta, span, ROUGH, should_stop=is_far).theta
        (distance,) = model.distance(theta[None])
        if distance < reach:
            start = replace(found, optimum=replace(found.optimum, theta=theta))
            top = polished(start, objective, ROUGH if is_dear else CLOSE)
            return top if model.distance(top.theta[None])[0] < 2 * NEAR else None
        objective = objective.measured_again(theta, not (count or is_dear))
    return None


def _guide(solution: Solution, coarse: Integral | None) -> Integral | None:
    """An integral whose information is quicker or smoother than that of the fit's own."""
    integral, theta = solution.maximum.integral, solution.maximum.theta
    if coarse and not isinstance(coarse, RuleIntegral):
        return coarse.refined(theta)
    if coarse:  # whose few nodes may not even give a Hessian that is definite
        return Laplace().at(integral.structure, theta)
    is_fixed_rule = isinstance(integral, RuleIntegral) and not integral.budget
    if is_fixed_rule and not solution.maximum.optimum.exact and has_exact(integral.structure):
        return exact_integral(integral).refined(theta)
    return _steadier(solution)


def _with_absorbed_held(found: Maximum) -> Maximum:
    """The restricted likelihood is level in those coordinates, so a search would wander."""
    unit = np.eye(len(found.theta))
    held = [Limit("idle", unit[j]) for j in absorbed(found.integral.structure)]
    return replace(found, limits=(*found.limits, *held)) if held else found


def _steadier(solution: Solution) -> Integral | None:
    """Laplace's integral, if the quadrature's own Hessian is too noisy for second differences.

    That Hessian is a small difference of large terms where each cluster all but fixes its effects,
    and there Laplace's method is accurate.
    """
    found, optimum = solution.maximum, solution.maximum.optimum
    structure, span = found.integral.structure, optimum.directions
    if optimum.exact or not (found.integral.budget and has_exact(structure)):
        return None

    def gap(expansion: Expansion) -> float:
        ratios = np.linalg.eigvals(
            np.linalg.solve(optimum.hessian, span.T @ expansion.hessian @ span)
        )
        return np.abs(ratios - 1).max()

    if (noise := gap(with_hessian(optimum.last, found.integral, found.theta))) < _NOISY:
        return None
    laplace = Laplace().at(structure, found.theta)
    return laplace if gap(laplace.expand(found.theta)) < noise else None


def _sampled(solution: Solution, coefficients: Coefficients) -> Local | None:
    """On large data the adjustment is slight, and a sample of clusters gives its derivatives."""
    structure, theta = solution.maximum.integral.structure, solution.maximum.theta
    clusters = max(_SAMPLE_CLUSTERS, _SAMPLE_PER_COEFFICIENT * coefficients.count)
    step = min(structure.clusters.count // clusters, structure.rows // _SAMPLE_ROWS)
    is_sharp = (solution.covariance.diagonal()[coefficients.others] < _SHARP**2).all()
    if step < 3 or not is_sharp or solution.method.needs_own_parameters:
        return None
    if (sample := structure.thinned(step)) is None:
        return None
    integral = solution.method.at(sample, theta)
    with suppress(LinAlgError):  # the sample may lack a rare level
        local = Restricted(integral, coefficients).local(theta, integral.expand(theta), "linear")
        return local if np.isfinite(local.first.sum()) else None
    return None
