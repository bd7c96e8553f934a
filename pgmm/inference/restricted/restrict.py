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
from pgmm.inference.maximum.quasi import Scored
from pgmm.inference.maximum.records import Limit
from pgmm.inference.maximum.solution import Solution, solve
from pgmm.inference.restricted.coefficients import Coefficients, absorbed
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.likelihood import Adjustment, Restricted
from pgmm.inference.restricted.top import Top
from pgmm.integrators.base import Integral
from pgmm.integrators.choice import has_exact
from pgmm.integrators.gaussian.reading import is_linear_gaussian
from pgmm.integrators.laplace import Laplace

# Newton decrements at which to stop, where passes over the rows are dear and where they are cheap.
# The first is a tenth of a standard error, which a last, linear step all but removes.
ROUGH, CLOSE = 1e-2, 1e-5
FEW_ROWS = 5000
# A sample that shows well enough how the information changes has this many rows and clusters, and
# several clusters for each coefficient.
_SAMPLE_ROWS, _SAMPLE_CLUSTERS, _SAMPLE_PER_COEFFICIENT = 20_000, 200, 5
_SHARP = 0.05  # a standard error of a log sd, below which no small set of clusters determines it
_NOISY = 3e-4  # a relative error in a Hessian, which second differences magnify ten thousand times
_NO_MAXIMUM = (
    "The restricted likelihood has no maximum, as when there are hardly more clusters than "
    "cluster-level terms. The estimates and their errors are by maximum likelihood, and the tests "
    "may reject too often. Use posterior(), whose priors allow for that."
)


def restrict(solution: Solution, reml: bool | None = None) -> Estimation:
    """The estimates and errors that `pgmm.fit` reports for this ``reml``, as plain arrays."""
    if reml is False or not is_usable(solution):
        return Estimation.asymptotic(solution)
    is_reml = bool(reml) or solution.structure.derived(is_linear_gaussian)
    with suppress(LinAlgError):
        base = solution if solution.method.has_likelihood else _working(solution, reml)
        coefficients = Coefficients.of(base.maximum.integral.structure, base.maximum.held)
        top = _exact_top(base, coefficients) if is_reml else _rough_top(base, coefficients)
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
    found, restricted = solution.maximum, None
    wrap = partial(Restricted, coefficients=coefficients, guide=_steadier(solution))
    if any(limit.kind == "ridge" for limit in found.limits):  # it is a ridge of both likelihoods
        top = polished(found, wrap(found.integral))
        restricted = solution.moved_to(replace(top, integral=found.integral.refined(top.theta)))
    restricted = restricted or solution.resolved(wrap)
    return Top.at(restricted, wrap(restricted.maximum.integral))


def _rough_top(solution: Solution, coefficients: Coefficients) -> Top:
    """The peak next to the unrestricted one, to within a short Newton step."""
    found = solution.maximum
    coarse = found.integral.coarse()
    guide = coarse.refined(found.theta) if coarse else _steadier(solution) or found.integral
    objective = Restricted(found.integral, coefficients, guide)
    if idle := absorbed(objective.structure):
        held = (Limit("idle", np.eye(len(found.theta))[j]) for j in idle)
        found = replace(found, limits=(*found.limits, *held))
    is_dear = coarse is not None or solution.structure.rows > FEW_ROWS
    with suppress(LinAlgError):
        near = (
            Top.beside(solution, objective, _sampled(solution, coefficients)) if is_dear else None
        )
        if near and near.is_within_a_step:
            return near
    found = polished(found, objective, ROUGH if is_dear else CLOSE)
    assert isinstance(found.integral, Restricted)
    moved = solution.moved_to(replace(found, integral=found.integral.inner))
    return Top.at(moved, found.integral) if moved else _exact_top(solution, coefficients)


def _steadier(solution: Solution) -> Integral | None:
    """Laplace's integral, if the quadrature's own Hessian is too noisy for second differences.

    That Hessian is a small difference of large terms where each cluster all but fixes its effects,
    and there Laplace's method is accurate.
    """
    found, optimum = solution.maximum, solution.maximum.optimum
    structure, span = found.integral.structure, optimum.directions
    if optimum.exact or not (found.integral.budget and has_exact(structure)):
        return None
    own = optimum.last.hessian
    own = found.integral.expand(found.theta).hessian if own is None else own
    gaps = np.linalg.eigvals(np.linalg.solve(optimum.hessian, span.T @ own @ span)) - 1
    return Laplace().at(structure, found.theta) if np.abs(gaps).max() > _NOISY else None


def _sampled(solution: Solution, coefficients: Coefficients) -> Adjustment | None:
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
        return Restricted(integral, coefficients, integral).adjustment(theta)
    return None
