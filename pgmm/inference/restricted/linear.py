"""A linear Gaussian model's restricted maximum, found without the unrestricted one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from scipy.linalg import LinAlgError

from pgmm.inference.maximum.locate import locate
from pgmm.inference.maximum.solution import judged
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.restricted.coefficients import Coefficients, absorbed
from pgmm.inference.restricted.estimation import Estimation
from pgmm.inference.restricted.likelihood import Restricted
from pgmm.inference.restricted.top import Top
from pgmm.integrators.base import Integrator, Method
from pgmm.integrators.gaussian.integral import has_closed_form
from pgmm.structure.structure import Structure


def restricted_only(structure: Structure, method: Method) -> Estimation | None:
    """``None`` without a closed form, or with a fault that the unrestricted fit must explain."""
    if not (isinstance(method, Integrator) and has_closed_form(structure)):
        return None
    if not (method.has_likelihood and method.bind(structure).is_closed):
        return None
    if absorbed(structure.derived(SearchSpace.of).structure):
        return None
    with suppress(LinAlgError):
        wrap = partial(Restricted, coefficients=Coefficients.of(structure))
        found = locate(structure, method, wrap=wrap)
        if not found.optimum.converged:
            return None
        if {limit.kind for limit in found.limits} - {"aliased", "singular"}:
            return None
        solution, integral, top = judged(method, found), found.maximum.integral, found.maximum.theta
        if solution.verdict.status != "failed" and not integral.has_lost_digits(top):
            estimation = Top.at(solution, wrap(integral)).estimation(solution, solution)
            return replace(estimation, known_unrestricted=None)
    return None
