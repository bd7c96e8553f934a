"""Gather what a fit says of its parameters, its data and its model."""

from __future__ import annotations

from dataclasses import fields

import numpy as np

from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.identity import describe_response
from pgmm.inference.fitted.ratios import coefficient_ratios
from pgmm.inference.fitted.shares import icc, icc_expressions, variance_components
from pgmm.integrators.choice import has_exact
from pgmm.models import formula_of
from pgmm.results.facts import Estimates, Facts
from pgmm.structure.structure import Structure


def gather(estimation: Estimation, estimates: Estimates) -> Facts:
    solution, structure = estimation.solution, estimation.solution.structure
    formula = formula_of(structure.model)
    rows, response = describe_response(structure)
    if formula:
        heading = formula.heading
    else:
        pairs = zip(structure.roles.likelihood, response["families"], strict=True)
        heading = {"Likelihood": ", ".join(f"{x.name} ({family})" for x, family in pairs)}
    lost = sum(limit.kind in ("aliased", "ridge") for limit in estimation.unrestricted.limits)
    width = max(len(term.effects) for term in structure.terms if term.role == "likelihood")
    bounded = int((~structure.is_untransformed & ~structure.is_covariance).sum())
    notes = formula.notes if formula else ()
    if not solution.method.has_likelihood and not has_exact(structure):
        notes += ("No quadrature applies, so the log likelihood is Laplace's approximation.",)
    if solution.is_sound and estimation.unrestricted.verdict.status == "diverged":
        notes += ("Only the restricted likelihood has a maximum, so AIC and BIC mean nothing.",)
    components = variance_components(solution)
    names = [str(x.name) for x in structure.roles.likelihood]
    asymptotic = None
    if estimation.ddf != "asymptotic":
        asymptotic = estimation.unrestricted_covariance(estimates.table["position"].to_numpy(int))
    return Facts(
        **{f.name: getattr(estimates, f.name) for f in fields(estimates)},
        asymptotic=asymptotic,
        heading=heading,
        notes=notes,
        rows=rows,
        parameters=structure.parameters.size - lost,
        groups=_group_sizes(structure),
        smooths=formula.shared if formula else (),
        icc=icc(components),
        icc_expressions=icc_expressions(components, estimates.table),
        ratios=coefficient_ratios(structure),
        response_name=formula.response_label if formula else ", ".join(names),
        effects=tuple(structure.effects.shapes),
        response=response,
        extent={"effects": width, "bounded": bounded},
    )


def _group_sizes(structure: Structure) -> dict[str, tuple[int, int, int]]:
    """For each effect: its levels, and the fewest and the most rows in one that has any.

    Behind a field or a basis no row belongs to one level, so both are zero.
    """
    sizes = {}
    for shown, (name, at) in zip(
        structure.user_effects, structure.effects.slices.items(), strict=True
    ):
        shape = structure.effects.shapes[name] or (1,)
        axis = structure.level_axis(name)
        is_field = structure.fields is not None and at.start in structure.fields.sources
        if is_field or any(
            x.name == name and x.precision.basis is not None for x in structure.priors
        ):
            sizes[shown] = max(structure.user_effects[shown].shape, default=1), 0, 0
            continue
        counts = np.zeros(shape[axis], int)
        for term in (term for term in structure.terms if term.role == "likelihood"):
            for own in [e for e in term.effects if at.start <= e[0] < at.stop][:1]:
                levels = np.unravel_index(own - at.start, shape)[axis]
                counts += np.bincount(levels, minlength=len(counts))
        fewest = counts[counts > 0].min(initial=counts.max())
        sizes[shown] = len(counts), int(fewest), int(counts.max())
    return sizes
