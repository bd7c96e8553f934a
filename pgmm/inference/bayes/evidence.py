"""Whether a model has an evidence: its priors must integrate to one."""

from __future__ import annotations

import math

import numpy as np
import pymc as pm
from pymc.distributions import transforms
from pymc.logprob.transforms import CircularTransform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import TensorType

from pgmm.arguments import Effects
from pgmm.compat import default_transform, has_same_bounds
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.pymc.roles import find_roles, quote

_FLAT = {"flat", "half_flat", "icar"}
_GRID = 1000  # points, over which the chance of an order is summed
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
        elif _is_ordered(rv, model):
            if _log_chance_of_order(rv, model) is None:
                faults[rv.name] = (
                    "is ordered, and the chance of that order under its prior is not known: give "
                    "its elements one and the same prior, or priors with fixed parameters"
                )
        elif _is_restricted(rv, model.rvs_to_transforms[rv]):
            faults[rv.name] = (
                "has a transform under which its prior does not integrate to one: use a "
                "distribution with that support, such as pm.Truncated"
            )
    for potential in _prior_potentials(model, effects):
        faults[potential.name] = (
            "is a Potential on the parameters, so the prior's total is unknown: write it as a "
            "distribution, or as an observed variable if it is likelihood"
        )
    return faults


def log_prior_mass(model: pm.Model) -> float:
    """The log of what proper priors integrate to, as PyMC leaves ordered ones unnormalised."""
    ordered = [rv for rv in model.free_RVs if _is_ordered(rv, model)]
    return sum(_log_chance_of_order(rv, model) or 0.0 for rv in ordered)


def _is_ordered(rv: Variable, model: pm.Model) -> bool:
    """Whether the order is all that its transform adds to the distribution's own support."""
    transform = model.rvs_to_transforms[rv]
    *others, last = getattr(transform, "transform_list", [transform])
    if hasattr(rv.type, "dims") or not isinstance(last, transforms.Ordered):
        return False
    default = default_transform(rv)
    if not others:
        is_whole = not last.positive or isinstance(default, _POSITIVE)
        return is_whole and not isinstance(default, transforms.Ordered)
    return len(others) == 1 and not last.positive and not _is_restricted(rv, others[0])


def _log_chance_of_order(rv: Variable, model: pm.Model) -> float | None:
    """That independent elements rise along the last axis, or fall if the transform says so."""
    if getattr(rv.owner.op, "ndim_supp", 1):
        return None
    arguments = [x for x in distribution(rv)[1] if isinstance(x.type, TensorType)]
    shape = tuple(rv.shape.eval(mode="FAST_COMPILE"))
    if all(x.ndim == 0 or x.broadcastable[-1] for x in arguments):
        return -math.prod(shape[:-1]) * math.lgamma(shape[-1] + 1)
    if not set(ancestors(rv.owner.inputs)).isdisjoint(model.free_RVs):
        return None
    # The grid is drawn, so that it follows every element's location and scale.
    grid = np.unique(pm.draw(rv, _GRID // shape[-1], random_seed=0, mode="FAST_COMPILE"))
    grid = grid[:: 1 + len(grid) // _GRID]
    try:
        cdfs = pm.logcdf(rv, grid.reshape(-1, *[1] * len(shape))).eval(mode="FAST_COMPILE")
    except NotImplementedError:
        return None
    masses = np.diff(np.exp(cdfs), axis=0, prepend=0, append=1)
    transform = model.rvs_to_transforms[rv]
    if not getattr(transform, "transform_list", [transform])[-1].ascending:
        masses = masses[..., ::-1]
    below = np.ones(masses.shape[:-1])  # the chance of the order so far, up to each cell's middle
    for own in np.moveaxis(masses, -1, 0):
        below = np.cumsum(joint := own * below, axis=0) - joint / 2
    return float(np.log(joint.sum(axis=0)).sum())


def _name(x: Variable) -> str | None:
    op = x.owner and x.owner.op
    return getattr(getattr(op, "core_op", op), "name", None)


def _is_restricted(rv: Variable, transform: object) -> bool:
    """Whether the transform may reach less than the whole support, or reach it more than once."""
    if transform is None or hasattr(rv.type, "dims"):
        return isinstance(transform, transforms.Ordered)
    if getattr(transform, "name", "") == "arcsinh":  # which reaches the whole line
        return False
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
