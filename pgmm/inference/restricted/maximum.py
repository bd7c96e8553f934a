"""The maximum of the restricted likelihood."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.inference.maximum.locate import locate
from pgmm.inference.maximum.maximum import polished
from pgmm.inference.maximum.records import Limit
from pgmm.inference.maximum.solution import Solution, judged, solve
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.restricted.coefficients import Coefficients, absorbed
from pgmm.inference.restricted.likelihood import Restricted
from pgmm.integrators.abilities import ClosedIntegral
from pgmm.integrators.base import Integrator, Method
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.plan import closed_form
from pgmm.structure.structure import Structure


def check_restrictable(method: Method, structure: Structure) -> None:
    if not (method.has_likelihood or structure.derived(is_linear_gaussian)):
        raise ValueError(
            f"{method!r} has no likelihood to restrict. Leave out reml=True and "
            "ddf='satterthwaite', or fit with AGHQ()."
        )


def restricted(solution: Solution) -> Solution:
    """From the unrestricted maximum, by the whole search with its several starts."""
    check_restrictable(solution.method, solution.structure)
    if not solution.method.has_likelihood:  # a linear model is its own working model
        solution = solve(solution.structure, Laplace(), solution.theta)
    found = solution.maximum
    wrap = partial(Restricted, coefficients=Coefficients.of(found.integral.structure, found.held))
    # The restricted likelihood is level in those coordinates, so a search would wander.
    idle = [Limit("idle", np.eye(len(found.theta))[j]) for j in absorbed(found.integral.structure)]
    # A ridge is one of both likelihoods.
    if idle or any(limit.kind == "ridge" for limit in found.limits):
        top = polished(replace(found, limits=(*found.limits, *idle)), wrap(found.integral))
        if moved := solution.moved_to(replace(top, integral=found.integral.refined(top.theta))):
            return moved
    return solution.resolved(wrap)


def restricted_only(
    structure: Structure, method: Method, peak: np.ndarray | None = None
) -> Solution | None:
    """A linear Gaussian model's, found without the unrestricted maximum, or next to a ``peak``.

    ``None`` without a closed form, or with a fault that the unrestricted fit must explain.
    """
    if not (isinstance(method, Integrator) and closed_form(structure)):
        return None
    if not (method.has_likelihood and isinstance(method.bind(structure), ClosedIntegral)):
        return None
    if absorbed(structure.derived(SearchSpace.of).structure):
        return None
    with suppress(LinAlgError):
        wrap = partial(Restricted, coefficients=Coefficients.of(structure))
        found = locate(structure, method, peak, None if peak is None else (), wrap)
        if not found.optimum.converged:
            return None
        if {limit.kind for limit in found.limits} - {"aliased", "singular", "edge"}:
            return None
        solution, integral, top = judged(method, found), found.maximum.integral, found.maximum.theta
        assert isinstance(integral, ClosedIntegral)
        if solution.is_usable and not integral.has_lost_digits(top):
            return solution
    return None
