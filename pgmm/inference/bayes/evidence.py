"""Whether a model has an evidence: its priors must integrate to one."""

from __future__ import annotations

import pymc as pm
from pymc.distributions import transforms
from pymc.logprob.transforms import CircularTransform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pgmm.arguments import Effects
from pgmm.compat import default_transform, has_same_bounds
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import find_roles, quote

_FLAT = {"flat", "half_flat", "icar"}
_POSITIVE = (transforms.LogTransform, transforms.LogExpM1)


def improper(model: pm.Model, effects: Effects = None) -> list[str]:
    """The variables and Potentials that keep the prior from being a known, normalised density."""
    return list(_faults(model, effects))


def require_proper(model: pm.Model, effects: Effects = None) -> None:
    """Refuse a model that has no evidence, and say why."""
    if faults := _faults(model, effects):
        reasons = " ".join(f"{quote([name])} {why}." for name, why in faults.items())
        raise ValueError(f"log_evidence needs proper priors. {reasons}")


def _faults(model: pm.Model, effects: Effects) -> dict[str, str]:
    faults = {}
    for rv in model.free_RVs:
        inner = ancestors([rv], [other for other in model.free_RVs if other is not rv])
        if any(_name(x) in _FLAT for x in inner if x is rv or x not in model.free_RVs):
            faults[rv.name] = "has an improper prior: give it a proper one, such as pm.Normal"
        elif _is_restricted(rv, model.rvs_to_transforms[rv]):
            faults[rv.name] = (
                "has a transform under which its prior does not integrate to one: use a "
                "distribution with that support, such as pm.Truncated, or positive increments "
                "for ordered values"
            )
    for potential in _prior_potentials(model, effects):
        faults[potential.name] = (
            "is a Potential on the parameters, so the prior's total is unknown: write it as a "
            "distribution, or as an observed variable if it is likelihood"
        )
    return faults


def _name(x: Variable) -> str | None:
    op = x.owner and x.owner.op
    return getattr(getattr(op, "core_op", op), "name", None)


def _is_restricted(rv: Variable, transform: object) -> bool:
    """Whether the transform may reach less than the whole support, or reach it more than once."""
    if transform is None or hasattr(rv.type, "dims"):
        return isinstance(transform, transforms.Ordered)
    default = default_transform(rv)
    if isinstance(transform, CircularTransform):
        return True
    if isinstance(transform, _POSITIVE):
        return not isinstance(default, _POSITIVE)
    if isinstance(transform, transforms.IntervalTransform):
        is_interval = isinstance(default, transforms.IntervalTransform)
        return not (is_interval and has_same_bounds(default, transform))
    return type(transform) is not type(default)


def _prior_potentials(model: pm.Model, effects: Effects) -> list[Variable]:
    if not model.potentials:
        return []
    try:
        likelihood = find_roles(model, effects).likelihood
    except StructureError:
        likelihood = ()
    return [potential for potential in model.potentials if potential not in likelihood]
