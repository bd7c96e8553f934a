"""Compare what pgmm made of a model with the model's own log density."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pgmm.structure.checks.data import explain_infinite
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.tracer import Tracer

_ROUNDING = 1e-7  # of the log density, relative to its size
_SPREADS = np.append(0.2 / 20.0 ** np.arange(8), 0)
_NEAR = 0.1  # a relative change in the log density, within which a point is not in the tails
_compared: deque[Any] = deque(maxlen=256)  # the latest structures that agreed


def check_agreement(structure: Structure) -> None:
    """Refuse terms that do not add up to the model's log density at a random point.

    The same graph, read as the same expressions, is compared only once.
    """
    operations = (type(x.owner.op) for x in ancestors(structure.graphs.likelihood) if x.owner)
    key = (structure.graphs.kind or tuple(operations), *(term.density for term in structure.terms))
    if key in _compared.copy():
        return
    rng = np.random.default_rng(0)
    gaps = []
    # PyMC's own density loses digits in the tails, so a miss is tried again nearer the start, and
    # nearer still while the point is in them, as it is under a slope on a large covariate.
    for spread in _SPREADS:
        theta = structure.start + spread * rng.normal(size=structure.start.size)
        effects = structure.effects_start + spread * rng.normal(size=structure.effects_start.size)
        theirs, ours = (
            _pymc_log_joint(structure, theta, effects),
            structure.log_joint(theta, effects),
        )
        if np.isfinite(theirs):
            gaps.append(abs(ours - theirs))
            if gaps[-1] <= _ROUNDING * (1 + abs(theirs)):
                _compared.append(key)
                return
            at_start = structure.log_joint(structure.start, structure.effects_start)
            if spread < _SPREADS[0] and abs(ours - at_start) < _NEAR * (1 + abs(at_start)):
                break
    subject = quote(structure.roles.likelihood)
    if gaps:
        raise StructureError(
            f"pgmm's reading of {subject} differs from PyMC's log density by {min(gaps):.3g}, so "
            "it is refused. Use posterior(model, NUTS())."
        )
    explain_infinite(structure)
    raise StructureError(
        f"PyMC's log density of {subject} is not finite at or near the initial point, so pgmm "
        "cannot check its reading. Give the variables an initval at which it is finite."
    )


def _pymc_log_joint(structure: Structure, theta: np.ndarray, effects: np.ndarray) -> float:
    graphs = structure.graphs
    known: dict[Variable, Any] = dict(structure.data)
    raw = structure.parameters.split(structure.inputs.basis @ theta)
    standard = structure.effects.split(effects)
    known |= {graphs.value(rv): raw[rv.name] for rv in graphs.roles.parameters}
    for rv, form in graphs.standard.items():
        known |= {graphs.value(rv): form.value, form.variable: standard[rv.name]}
    jacobians = [form.log_jacobian for form in graphs.standard.values()]
    total, tracer = 0.0, Tracer(known)
    for graph in (*graphs.likelihood, *graphs.effect_priors, *jacobians):
        total += float(np.sum(tracer(graph)))
        if not all(np.all(guard.holds) for guard in tracer.guards):
            return -np.inf
    return total
