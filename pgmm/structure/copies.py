"""Independent copies of a model, whole or in part. Unlike PyMC's, they keep ``initval``."""

from __future__ import annotations

from collections.abc import Collection
from copy import deepcopy
from typing import Any

import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable, clone_get_equiv
from pytensor.graph.traversal import graph_inputs


def copy_into[M: pm.Model](target: M, model: pm.Model, names: Collection[str]) -> M:
    """Give an empty model copies of the named variables, the data behind them, and the coords."""
    named = [x for name, x in model.named_vars.items() if name in names]
    values = {x: model.rvs_to_values[x] for x in named if x in model.rvs_to_values}
    starts = {x: model.rvs_to_initial_values.get(x) for x in values}
    roots = [*named, *values.values(), *model.dim_lengths.values(), *starts.values()]
    roots = [x for x in roots if isinstance(x, Variable)]
    inputs = list(graph_inputs(roots))
    copies: Any = {x: _unshared(x) for x in inputs if isinstance(x, SharedVariable)}
    copies = clone_get_equiv([], roots, copy_orphans=True, memo=copies)

    target.check_bounds = model.check_bounds
    target._coords = dict(model.coords)
    target._dim_lengths = {dim: copies[length] for dim, length in model.dim_lengths.items()}
    for group in ("free_RVs", "observed_RVs", "potentials", "deterministics", "data_vars"):
        getattr(target, group).extend(copies[x] for x in getattr(model, group) if x.name in names)
    for x, value in values.items():
        transform = model.rvs_to_transforms[x]
        target.create_value_var(
            copies[x], default_transform=None, transform=transform, value_var=copies[value]
        )
        if x in model.rvs_to_initial_values:
            start = starts[x]
            start = copies[start] if isinstance(start, Variable) else start
            target.rvs_to_initial_values[copies[x]] = start
    for x in named:
        target.add_named_variable(copies[x], model.named_vars_to_dims.get(x.name))
    return target


def _unshared(x: SharedVariable) -> SharedVariable:
    copy = x.clone()
    copy.container = deepcopy(x.container)
    return copy
