"""The default errors: Kenward and Roger's, of a linear model or of any other's working model.

With the coefficients' covariance as the unit, ``P_a`` its slope in the variance parameter ``a``,
and ``W`` the inverse of the restricted likelihood's expected information, theirs is

    I + 2 L,        L = sum of W_ab (Q_ab - P_a P_b)

One ``L`` is what the variances' error adds to the coefficients'. Any other model starts from its
observed information, which holds that part already, except for a variance that is held at zero.
If its variances are by maximum likelihood, they are too small by ``d = W tr(P) / 2``, the scoring
step to REML, and its covariance gains the sum of ``d_a P_a`` too. A zero takes no step.

In a balanced design with ``m`` clusters and ``q`` cluster-level coefficients, that multiplies their
variances by ``m / (m - q)``, and they have ``m - q`` degrees of freedom.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.inference.errors.errors import Axes, Errors, padded
from pgmm.inference.errors.traces import Traces
from pgmm.inference.errors.working import Working
from pgmm.inference.maximum.records import Maximum
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.integrators.gaussian.kenward_roger import Terms, has_linear_terms, linear_terms
from pgmm.integrators.gaussian.linear_model import is_linear_gaussian
from pgmm.results.wald import KenwardRoger
from pgmm.stacks import inverse_roots
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain

_ROUNDING = 1e-11  # an eigenvalue of the variances' information that shows a ridge among them
_NOTHING_LEFT = 1e-7  # stands for no share of that information, once the coefficients have theirs


def small_sample(solution: Solution, is_reml: bool) -> Errors:
    """At a maximum of the likelihood, or of the restricted one."""
    structure = solution.structure
    is_own = is_reml and structure.derived(is_linear_gaussian)
    if is_own and has_linear_terms(structure):
        own, terms = linear_terms(solution.maximum.integral, solution.maximum.theta)
        axes = np.vstack([own, _other_axes(solution) @ solution.optimum.directions.T])
        wald = kenward_roger(terms, expected_axes(terms), len(axes))
    else:
        split = tested_axes(solution, is_reml)
        axes = split.in_theta(solution)
        working = working_model(solution.maximum, split)
        wald = of_working_model(working, is_reml, len(axes)).member(0)
    name = "Kenward-Roger" if is_own else "Kenward-Roger, on the working linear model"
    return Errors(name, solution.theta, solution.verdict.jacobian, axes, wald)


def observed(solution: Solution) -> Errors:
    """A linear model's, with ``W`` from the observed information of its restricted maximum."""
    found, others = solution.maximum, _other_axes(solution)
    own, terms = linear_terms(found.integral, found.theta, others @ found.optimum.directions.T)
    others = others @ solution.optimum.directions.T
    wald = kenward_roger(terms, np.eye(len(others)), len(own) + len(others))
    name, axes = "Kenward-Roger, with the observed information", np.vstack([own, others])
    return Errors(name, solution.theta, solution.verdict.jacobian, axes, wald)


def tested_axes(solution: Solution, is_reml: bool) -> Axes:
    found, is_linear = solution.maximum, solution.structure.derived(is_linear_gaussian)
    coefficients = Coefficients.tested(found.integral.structure, found.held)
    return Axes.of(found.optimum, coefficients, is_apart=is_reml and is_linear)


def working_model(found: Maximum, axes: Axes, structure: Structure | None = None) -> Working:
    """By default, with the effects grouped as in the maximum's own ``structure``."""
    structure = structure or found.integral.structure
    conditional = found.integral.conditional(found.theta)
    rows = chain(axes.coefficients, found.optimum.directions.T)
    arrays = found.theta[None], conditional.mean[None], rows[None]
    return Working.at(structure, *arrays, lambda i: conditional.covariance(i, i))


def of_working_model(working: Working, is_reml: bool, size: int) -> KenwardRoger:
    """Along ``size`` axes, of which the coefficients' come first."""
    terms, estimated = Traces(working).terms, working.estimated
    if is_reml and working.structure.derived(is_linear_gaussian):
        return kenward_roger(terms, expected_axes(terms), size)
    if not is_reml:  # the clusters' weights depend on the variances, and are taken after the step
        step = _step(terms, _weights(terms, np.eye(estimated.shape[-1])))
        terms = Traces(working.moved(step)).terms
    weights = _weights(terms, estimated)
    change = -terms.inflation(weights)
    if not is_reml:
        change += np.einsum("ma,maij->mij", _step(terms, weights), terms.first)
    found = kenward_roger(terms, expected_axes(terms), size)
    return replace(found, covariance=found.covariance + padded((change + change.mT) / 2, size))


def kenward_roger(terms: Terms, variance_axes: np.ndarray, size: int) -> KenwardRoger:
    """Along ``size`` axes, from rows whose outer products add up to ``W``."""
    slopes = variance_axes @ terms.first.reshape(*terms.first.shape[:-2], terms.size**2)
    inflation = terms.inflation(variance_axes.mT @ variance_axes)
    unit = np.broadcast_to(np.eye(terms.size), inflation.shape)
    return KenwardRoger(
        covariance=padded(unit + inflation + inflation.mT, size, 1),
        conditional=padded(unit, size),
        slopes=padded(slopes.reshape(*slopes.shape[:-1], terms.size, terms.size), size),
    )


def expected_axes(terms: Terms) -> np.ndarray:
    """Rows whose outer products add up to ``W``: (..., axis, variance parameter)."""
    shares, axes = _information_shares(terms, np.eye(terms.traces.shape[-1]))
    return shares.clip(_NOTHING_LEFT)[..., None] ** -0.5 * axes


def _weights(terms: Terms, directions: np.ndarray) -> np.ndarray:
    """``W`` within the span of some ``directions``, less any of which the data say nothing."""
    shares, axes = _information_shares(terms, directions)
    return axes.mT / np.where(shares > _NOTHING_LEFT, shares, np.inf)[..., None, :] @ axes


def _step(terms: Terms, weights: np.ndarray) -> np.ndarray:
    return np.matvec(weights, np.einsum("...aii->...a", terms.first) / 2)


def _information_shares(terms: Terms, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the coefficients leave of the variances' information, along its whitened axes."""
    whitening = inverse_roots(directions @ terms.traces @ directions.mT / 2, _ROUNDING) @ directions
    shares, vectors = np.linalg.eigh(whitening @ terms.information @ whitening.mT)
    return shares, vectors.mT @ whitening


def _other_axes(solution: Solution) -> np.ndarray:
    """The errors of a linear model's variance parameters, along the search's directions."""
    found = solution.maximum
    split = Axes.of(found.optimum, Coefficients.of(found.integral.structure, found.held), True)
    return split.others
