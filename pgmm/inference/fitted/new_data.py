"""New rows for a fitted model, as values of its containers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from pgmm.frames import as_frame, is_foreign_frame
from pgmm.inference.fitted.link import Link
from pgmm.inference.fitted.new_levels import Interpolated
from pgmm.models import Formula
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Rows, Traced
from pgmm.structure.tracing.tracer import BadIndex, Tracer

_HINT = "For a new cluster, use cluster='new' with the index of any fitted one."

type Data = dict[Variable, Any]


def formula_data(
    structure: Structure,
    formula: Formula,
    tracer: Tracer,
    graph: Variable,
    frame: pd.DataFrame,
    cluster: str,
    given: Mapping[Any, np.ndarray] | None,
) -> tuple[Data, list[Interpolated]]:
    """A formula's data, and the terms that have new places or times in them.

    The model's effects are followed by as many for new clusters, and then by those new levels.
    """
    model, size = structure.model, structure.effects.size
    if not len(frame):
        raise ValueError("There are no rows to predict.")
    arrays, new_levels = formula.encode_with_levels(frame, given)
    data, interpolated, start = {model[name]: x for name, x in arrays.items()}, [], 2 * size
    for name, container in formula.clusters.items():
        index, (levels, *rest) = arrays[container], structure.named[name].shape
        if cluster == "known" and (index < 0).any():
            group = next((x.term.group for x in formula.terms if x.effects == name), None)
            raise ValueError(
                f"Row {frame.index[index.argmin()]} has no fitted level of "
                f"{group or structure.labels.dims(name, (levels, *rest))[0]!r}. Use "
                "cluster='either' to treat such rows as from new clusters, or cluster='new' or "
                "'population' for all rows."
            )
        width, count = math.prod(rest), new_levels[name].size if name in new_levels else 0
        if count or (index < 0).any():
            of_new_cluster = size + structure.effects.slices[name].start + np.arange(width)
            effects = np.append(start + np.arange(count).repeat(width), of_new_cluster)
            added = Rows((count + 1, *rest), (tracer.arrays.column("effect", effects),))
            _add_levels(structure, tracer, graph, name, model[container], added)
            data[model[container]] = np.where(index < 0, levels + count, index)
        if count:
            interpolated.append(Interpolated(structure, name, new_levels[name]))
            start += count
    return data, interpolated


def _add_levels(
    structure: Structure, tracer: Tracer, graph: Variable, name: str, index: Variable, added: Rows
) -> None:
    """Where the ``graph`` picks from the variable ``name``, let it find these effects too."""
    rv = structure.model[name]
    form = structure.graphs.standard[rv]
    fresh = structure.tracer().known | {form.variable: added}
    scaled = Tracer(fresh, tracer.arrays, tracer.theta)(form.value)
    for node in (x.owner for x in ancestors([graph]) if x.owner):
        if isinstance(node.op, AdvancedSubtensor) and index in node.inputs[1:]:
            whole = node.inputs[0]
            if structure.graphs.value(rv) in ancestors([whole]):
                parts = [pt.tensor(shape=(None,) * whole.ndim, dtype=whole.dtype) for _ in range(2)]
                tracer.known |= {parts[0]: tracer(whole), parts[1]: scaled}
                tracer.known[whole] = tracer(pt.concatenate(parts))
                return


def given_data(structure: Structure, link: Link, new: Any) -> Data:
    """New values for the ``pm.Data`` of a model that was written by hand."""
    containers = {x.name: x for x in structure.model.data_vars}
    read = _containers(structure, link.mean)
    if not read:
        raise ValueError("The model holds its covariates as constants. Declare them as pm.Data.")
    new = as_frame(new) if is_foreign_frame(new) else new
    if not isinstance(new, Mapping | pd.DataFrame) or not set(new) & set(read):
        raise ValueError(
            f"New data must map some of the model's pm.Data, {quote(read)}, to values."
        )
    data = {}
    for name, given in new.items():
        if name not in containers:
            raise ValueError(f"{name!r} is not a pm.Data of the model. It reads {quote(read)}.")
        old, values = np.asarray(structure.data[containers[name]]), np.asarray(given)
        is_whole = old.dtype.kind in "iub"
        if values.dtype.kind not in "iubf" or not np.isfinite(values).all():
            raise ValueError(f"The new values of {name!r} must be finite numbers.")
        if values.ndim != old.ndim or not values.size:
            raise ValueError(f"{name!r} was fitted with the shape {old.shape}, not {values.shape}.")
        if is_whole and (values != values.astype(old.dtype)).any():
            raise ValueError(f"{name!r} holds whole numbers. Declare it as floats to give others.")
        # pandas codes an unseen label as -1, which as an index would pick the last level.
        if values.min() < 0 <= old.min() and containers[name] in _indices(link.mean):
            raise ValueError(f"The index {name!r} holds {values.min()}, which is no level. {_HINT}")
        data[containers[name]] = values.astype(old.dtype)
    return data


def _indices(graph: Variable) -> set[Variable]:
    nodes = (x.owner for x in ancestors([graph]) if x.owner)
    return {
        x for n in nodes if isinstance(n.op, AdvancedSubtensor) for x in ancestors(n.inputs[1:])
    }


def _containers(structure: Structure, graph: Variable) -> list[str]:
    values = [form.value for form in structure.graphs.standard.values()]
    read = set(ancestors([graph, *values]))
    return [x.name for x in structure.model.data_vars if x in read]


def traced(structure: Structure, tracer: Tracer, graph: Any) -> Traced:
    try:
        return tracer(graph)
    except BadIndex as error:
        _, source, value, size = error.args
        raise ValueError(
            f"The index {quote(_containers(structure, source)[:1])} holds {value}, and only {size} "
            f"levels were fitted. {_HINT}"
        ) from None
    except ValueError as error:
        names = _containers(structure, graph)
        shapes = {name: np.shape(tracer(structure.model[name])) for name in names}
        raise ValueError(
            f"The shapes of the data do not agree: {shapes}. Give new values for all that has a "
            "value in each row, and hold none of that as a constant."
        ) from error
