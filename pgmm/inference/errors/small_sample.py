"""The default errors: Kenward and Roger's, of a linear model or of any other's working model.

With the coefficients' covariance as the unit, ``P_a`` its slope in the variance parameter ``a``,
and ``W`` the inverse of the restricted likelihood's expected information,

    covariance = I + sum of d_a P_a + 2 sum of W_ab (Q_ab - P_a P_b)

``d = W tr(P) / 2`` is the step from maximum likelihood to REML, and is zero for estimates that are
restricted already. In a balanced design with ``m`` clusters and ``q`` cluster-level coefficients,
that step multiplies their variances by ``m / (m - q)``, and they have ``m - q`` degrees of freedom.
"""

from __future__ import annotations

import numpy as np

from pgmm.inference.errors.errors import Axes, Errors, padded
from pgmm.inference.errors.traces import Traces
from pgmm.inference.errors.working import Working
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.integrators.gaussian.kenward_roger import Terms, linear_terms
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian, linear_model
from pgmm.results.wald import KenwardRoger
from pgmm.stacks import inverse_roots
from pgmm.structure.terms.dense_products import chain

_ROUNDING = 1e-11  # an eigenvalue of the variances' information that shows a ridge among them
_NOTHING_LEFT = 1e-7  # stands for no share of that information, once the coefficients have theirs


def small_sample(solution: Solution, is_reml: bool) -> Errors:
    """At a maximum of the likelihood, or of the restricted one."""
    structure = solution.structure
    is_linear = is_reml and structure.derived(is_linear_gaussian)
    if is_linear and linear_model(structure):
        own, terms = linear_terms(structure, solution.theta)
        axes = np.vstack([own, _other_axes(solution)])
        wald = adjusted(terms, expected_axes(terms), is_reml, len(axes))
    else:
        split = Axes.of(solution, tested_coefficients(solution), is_reml)
        terms, axes = Traces(working_model(solution, split)).terms, split.in_theta(solution)
        wald = adjusted(terms, expected_axes(terms), is_reml, len(axes)).member(0)
    name = "Kenward-Roger" if is_linear else "Kenward-Roger, on the working linear model"
    return Errors(name, solution.theta, solution.verdict.jacobian, axes, wald)


def observed(solution: Solution) -> Errors:
    """A linear model's, with ``W`` from the observed information of its restricted maximum."""
    others = _other_axes(solution)
    own, terms = linear_terms(solution.structure, solution.theta, others)
    wald = adjusted(terms, np.eye(len(others)), True, len(own) + len(others))
    name, axes = "Kenward-Roger, with the observed information", np.vstack([own, others])
    return Errors(name, solution.theta, solution.verdict.jacobian, axes, wald)


def tested_coefficients(solution: Solution) -> Coefficients:
    return Coefficients.tested(solution.maximum.integral.structure, solution.maximum.held)


def working_model(solution: Solution, axes: Axes) -> Working:
    found = solution.maximum
    conditional = found.integral.conditional(found.theta)
    rows = chain(axes.coefficients, found.optimum.directions.T)
    arrays = found.theta[None], conditional.mean[None], rows[None]
    return Working.at(found.integral.structure, *arrays, lambda i: conditional.covariance(i, i))


def expected_axes(terms: Terms) -> np.ndarray:
    """Rows whose outer products add up to ``W``: (..., axis, variance parameter)."""
    whitening = inverse_roots(terms.traces / 2, _ROUNDING)
    shares, vectors = np.linalg.eigh(whitening @ terms.information @ whitening.mT)
    return shares.clip(_NOTHING_LEFT)[..., None] ** -0.5 * vectors.mT @ whitening


def adjusted(terms: Terms, variance_axes: np.ndarray, is_reml: bool, size: int) -> KenwardRoger:
    """Along ``size`` axes, of which the coefficients' come first."""
    unit = np.eye(terms.first.shape[-1])
    slopes = np.einsum("...ka,...aij->...kij", variance_axes, terms.first, optimize=True)
    inflation = terms.inflation(variance_axes.mT @ variance_axes)
    added = inflation + inflation.mT
    if not is_reml:
        added += np.einsum("...k,...kij->...ij", np.einsum("...kii->...k", slopes) / 2, slopes)
    conditional = padded(np.broadcast_to(unit, added.shape), size)
    return KenwardRoger(padded(unit + added, size, 1), conditional, padded(slopes, size))


def _other_axes(solution: Solution) -> np.ndarray:
    """The errors of a linear model's variance parameters, in the model's own coordinates."""
    found = solution.maximum
    split = Axes.of(solution, Coefficients.of(found.integral.structure, found.held), True)
    return split.others @ solution.optimum.directions.T
