"""New rows for a fitted model, as values of its containers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from pgmm.frames import as_frame, is_foreign_frame
from pgmm.inference.fitted.link import Link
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
    frame: pd.DataFrame,
    cluster: str,
    given: Mapping[Any, np.ndarray] | None,
) -> Data:
    """A formula's data. A group's effects gain a level, past the fitted ones, for new clusters."""
    model, size = structure.model, structure.effects.size
    if not len(frame):
        raise ValueError("There are no rows to predict.")
    arrays = formula.encode(frame, given)
    for name, container in formula.clusters.items():
        at = structure.effects.slices[name]
        levels, *rest = shape = structure.effects.shapes[name]
        unseen = (arrays[container] < 0) | (arrays[container] == levels)
        if cluster == "known" and unseen.any():
            raise ValueError(
                f"Row {frame.index[unseen.argmax()]} has no fitted level of "
                f"{structure.labels.dims(name, shape)[0]!r}. Use cluster='either' to treat such "
                "rows as from new clusters, or cluster='new' or 'population' for all rows."
            )
        arrays[container] = np.where(unseen, levels, arrays[container])
        own = np.arange(at.start, at.stop)
        column = tracer.arrays.column("effect", np.append(own, size + own[: len(own) // levels]))
        variable = structure.graphs.standard[model[name]].variable
        tracer.known[variable] = Rows((levels + 1, *rest), (column,))
    return {model[name]: values for name, values in arrays.items()}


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
