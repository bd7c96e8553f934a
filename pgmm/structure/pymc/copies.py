"""Independent copies of a graph, and of a model or a part of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from types import MethodType
from typing import Any

import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pgmm.compat import holding, set_coords, shallow_copy

type Copies = dict[Variable, Any]


class GraphCopier:
    """Graphs to be copied. A copy's inputs have the same types, so no node is checked again."""

    def __init__(self, outputs: Sequence[Variable]) -> None:
        self.outputs, self.nodes = outputs, list(toposort(outputs))

    def __call__(self, copies: Copies) -> list[Variable]:
        """The outputs over the inputs that ``copies`` gives. It gains all the other copies."""
        for node in self.nodes:
            fresh = shallow_copy(node)
            fresh.inputs = [copies.get(x, x) for x in node.inputs]
            fresh.outputs = list(map(shallow_copy, node.outputs))
            for old, new in zip(node.outputs, fresh.outputs, strict=True):
                copies[old], new.owner = new, fresh
        return [copies.get(x, x) for x in self.outputs]


def copy_into(
    target: pm.Model,
    model: pm.Model,
    names: Collection[str],
    values: Mapping[Variable, Any] | None = None,
    others: Iterable[Variable] = (),
) -> Copies:
    """Give an empty model copies of the named variables, the data behind them, and the coords.

    Unlike PyMC's copies, they keep ``initval``. A container in ``values`` holds that value, itself
    and not a copy. The result maps each variable, and any ``others`` of the graph, to its copy.
    """
    named = [x for name, x in model.named_vars.items() if name in names]
    own = {x: model.rvs_to_values[x] for x in named if x in model.rvs_to_values}
    starts = {x: model.rvs_to_initial_values.get(x) for x in own}
    roots = [*named, *own.values(), *model.dim_lengths.values(), *starts.values(), *others]
    copier = GraphCopier([x for x in roots if isinstance(x, Variable)])
    seen = {*copier.outputs, *(x for node in copier.nodes for x in node.inputs)}
    copies = {x: _input(x, values or {}) for x in seen if x.owner is None}
    copier(copies)

    target.check_bounds = model.check_bounds
    set_coords(target, model.coords, {dim: copies[n] for dim, n in model.dim_lengths.items()})
    for group in ("free_RVs", "observed_RVs", "potentials", "deterministics", "data_vars"):
        getattr(target, group).extend(copies[x] for x in getattr(model, group) if x.name in names)
    for x, value in own.items():
        transform = model.rvs_to_transforms[x]
        target.create_value_var(
            copies[x], default_transform=None, transform=transform, value_var=copies[value]
        )
        if x in model.observed_RVs:
            copies[x].tag.observations = copies[value]
        if x in model.rvs_to_initial_values:
            start = starts[x]
            start = copies[start] if isinstance(start, Variable) else deepcopy(start)
            target.rvs_to_initial_values[copies[x]] = start
    for x in named:
        target.add_named_variable(copies[x], model.named_vars_to_dims.get(x.name))
        for name, method in vars(x).items():  # PyMC's ways to print it
            if isinstance(method, MethodType):
                setattr(copies[x], name, MethodType(method.__func__, copies[x]))
    return copies


def snapshot(model: pm.Model, kind: type[pm.Model] = pm.Model) -> pm.Model:
    """A copy that no later change to the model, or to the arrays it was made from, can reach."""
    formula = getattr(model, "formula", None)
    fields = vars(formula) if formula else {}
    graphs = {name: x for name, x in fields.items() if isinstance(x, Variable)}
    # A pm.Data owns its array, which pm.set_data replaces and never edits, so that can be shared.
    held = {x: x.get_value(borrow=True) for x in model.data_vars if isinstance(x, SharedVariable)}
    copy = kind(model=None)
    copies = copy_into(copy, model, model.named_vars, held, graphs.values())
    if formula:
        vars(copy)["formula"] = replace(formula, **{name: copies[x] for name, x in graphs.items()})
    return copy


def _input(x: Variable, values: Mapping[Variable, Any]) -> Variable:
    if isinstance(x, SharedVariable):
        if x in values:
            return holding(x, values[x])
        # A generator is slow to copy, and PyMC replaces it with a newly seeded one before it draws.
        value = x.get_value(borrow=True)
        return holding(x, value if isinstance(x.type, RandomType) else deepcopy(value))
    return detached(x) if isinstance(x, Constant) else shallow_copy(x)


def detached(x: Constant) -> Constant:
    """A constant that no one can edit: PyTensor's are views of the user's own arrays."""
    if not getattr(x.data, "ndim", 0):
        return x
    copy = shallow_copy(x)
    copy.data = deepcopy(x.data)
    return copy
