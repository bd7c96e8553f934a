"""The plan: which engine does what a method asks for, and why.

A method only says what it wants: a `fixed_rule`, a `controlled` error, or the `collapsed` integral.
Every choice of an engine is made here, and `plan_of` puts the result into words.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pgmm.integrators.base import Integral
from pgmm.integrators.clusters import sobol
from pgmm.integrators.clusters.controlled import Controlled
from pgmm.integrators.clusters.framed import ClusterLaplace, RuleIntegral
from pgmm.integrators.design import describe_design, has_small_clusters
from pgmm.integrators.gaussian.equations.integral import EquationsIntegral, has_equations
from pgmm.integrators.gaussian.equations.model import equations
from pgmm.integrators.gaussian.integral import GaussianIntegral, has_closed_form
from pgmm.integrators.gaussian.linear_model import obstacle
from pgmm.integrators.linked.collapsed import CollapsedIntegral
from pgmm.integrators.linked.factors.lanczos import Probed
from pgmm.integrators.linked.factors.selection import choose_algebra, describe_factor, is_direct
from pgmm.integrators.linked.nested.both_levels import NestedControlled
from pgmm.integrators.linked.nested.quadrature import Nested, is_nested
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.kernel.rows.rules import hermite_rule
from pgmm.results.plan import Plan
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure

TOLERANCE = 1e-4  # of quadrature, by default
ENGINES = ("kernel", "pytensor")

type Engine = Literal["kernel", "pytensor"]


def fixed_rule(structure: Structure, nodes: int, engine: Engine = "kernel") -> Integral:
    """Gauss-Hermite with so many nodes along each axis. One node is Laplace's method."""
    if engine == "pytensor":
        from pgmm.integrators.symbolic.integral import Symbolic  # which few fits need

        return Symbolic(structure, nodes)
    if nodes == 1:
        return closed_form(structure) or _laplace(structure)
    if is_nested(structure):
        return Nested(structure, nodes)
    return RuleIntegral(structure, hermite_rule(nodes, structure.clusters.dimension))


def closed_form(structure: Structure) -> Integral | None:
    """That of a linear Gaussian model, if an engine serves it."""
    if has_closed_form(structure):
        return ClosedForm(structure)
    return EquationsIntegral(structure) if has_equations(structure) else None


def _laplace(structure: Structure) -> Integral:
    return ClusterLaplace(structure) if has_small_clusters(structure) else SparseLaplace(structure)


def controlled(structure: Structure, tol: float) -> Integral:
    """The likelihood to within ``tol``, for small clusters or two nested levels."""
    if has_closed_form(structure):
        return ClosedForm(structure)
    if is_nested(structure):
        return NestedControlled(structure, tol)
    return Controlled(structure, tol)


def collapsed(structure: Structure, draws: int | None) -> Integral:
    """Quadrature for as many effects as it can take, and importance sampling for the rest."""
    if has_small_clusters(structure):
        return controlled(structure, TOLERANCE)
    if _takes_sobol_points(structure) and draws != 0:
        return sobol.SobolIntegral(structure, draws)
    return CollapsedIntegral(structure, draws)


def _takes_sobol_points(structure: Structure) -> bool:
    return structure.is_independent and structure.clusters.dimension <= sobol.MAX_DIMENSION


class ClosedForm(GaussianIntegral):
    """A sampler needs a compiled graph, which Laplace's engines have, and they are exact here."""

    def graph(self, raw: Any) -> Any:
        return _laplace(self.structure).graph(raw)


def plan_of(integral: Integral) -> Plan:
    """What an integral does, and why it was chosen."""
    plan = _plan_of_engine(integral)
    if approximations := [x for p in integral.structure.priors if (x := p.precision.approximation)]:
        points = "; ".join(filter(None, [plan.points, *approximations]))
        return replace(plan, accuracy="approximate", points=points)
    return plan


def _plan_of_engine(integral: Integral) -> Plan:
    structure = integral.structure
    reason = describe_design(structure)
    found = obstacle(structure) if structure.is_row_wise else structure.derived(equations)
    if found and isinstance(found, str):
        reason += f", and the closed form does not apply as {found}"
    plan = partial(Plan, integral.engine, reason)
    is_gaussian = structure.derived(is_quadratic)
    if not structure.effects.size:
        return Plan("no integration", reason, "exact")
    match integral:
        case GaussianIntegral():
            return Plan(integral.engine, "the model is linear Gaussian", "exact")
        case EquationsIntegral():
            factor = integral.model.analysis.describe()
            return Plan(
                integral.engine, f"the model is linear Gaussian, and {reason}", "exact", "", factor
            )
        case Controlled() | NestedControlled() if integral.is_inaccurate:
            return plan("approximate", "even the finest rule falls short")
        case Controlled() | NestedControlled():
            points = f"nodes for an error of {integral.budget:.2g}"
            return plan("exact" if is_gaussian else "controlled", points)
        case sobol.SobolIntegral() if integral.is_adaptive:
            return plan("sampled", f"Sobol points for an error of {integral.budget:.2g}")
        case sobol.SobolIntegral():
            return plan("sampled", f"{integral.scheme.most:,} Sobol points")
        case ClusterLaplace():
            return plan("exact" if is_gaussian else "approximate")
        case SparseLaplace():
            pattern = integral.joint.split
            factorise = pattern.derived(choose_algebra).best
            factor = describe_factor(pattern, factorise)
            if not is_gaussian:
                return plan("approximate", factorisation=factor)
            return plan("sampled" if factorise is Probed else "exact", factorisation=factor)
        case CollapsedIntegral():
            return _collapsed_plan(integral, reason)
    return plan("approximate")


def _collapsed_plan(integral: CollapsedIntegral, reason: str) -> Plan:
    pattern, effects = integral.pattern, integral.structure.effects.slices
    inner = [name for name, at in effects.items() if pattern.place[at.start] < 0]
    outer = quote([name for name in effects if name not in inner])
    can_draw = is_direct(pattern) and not integral.has_uneven_weights
    if integral.is_adaptive and can_draw:
        how, is_sampled = f"draws of {outer} for an error of {integral.target:g}", True
    elif integral.pairs:
        how, is_sampled = f"{2 * integral.pairs:,} draws of {outer}", True
    else:
        how, is_sampled = f"Laplace's approximation for {outer}", False
        if integral.is_adaptive:
            is_expanded = integral.has_next_term or not integral.has_uneven_weights
            how += " with its next term" * is_expanded
            how += ", as they are too many or too far from normal to draw"
    points = f"quadrature for {quote(inner)}; {how}" if inner else how
    factor = describe_factor(pattern, integral.best_factor)
    return Plan(integral.engine, reason, "sampled" if is_sampled else "approximate", points, factor)
