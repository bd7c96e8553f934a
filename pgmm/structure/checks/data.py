"""Checks of a model's data, with errors in the user's own names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pgmm.algebra.expression import factors, walk
from pgmm.structure.errors import DataError
from pgmm.structure.pymc.graphs import Graphs
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term
from pgmm.structure.tracing.operations import is_conversion
from pgmm.structure.tracing.tracer import Tracer


def bad_index(graphs: Graphs, array: Variable, index: Variable, value: int, size: int) -> DataError:
    def name(x: Variable, otherwise: str) -> str:
        names = [v.name for v in ancestors([x]) if v.name in graphs.model.named_vars]
        effects = [n for n in names if n in [rv.name for rv in graphs.roles.effects]]
        return repr((effects or names)[0]) if names else otherwise

    advice = "A missing label is coded -1: drop those rows" if value == -1 else "Count from 0"
    return DataError(
        f"The index {name(index, 'array')} into {name(array, 'an array')} holds {value}, which is "
        f"out of range for its {size} elements. {advice}, as pandas.factorize does."
    )


def bad_shapes(graphs: Graphs, subject: str) -> DataError:
    arrays = {x.name: v.shape for x, v in graphs.data.items() if x.name and np.ndim(v)}
    shapes = ", ".join(f"{name!r} {shape}" for name, shape in arrays.items())
    return DataError(
        f"{subject} combines arrays whose shapes do not match. If pm.set_data changed the number "
        f"of rows, give it every container that has them: {shapes}."
    )


def bad_data(graphs: Graphs, data: Mapping[Variable, np.ndarray]) -> DataError:
    return _not_a_number(graphs, data) or DataError(
        f"A covariate of {quote(graphs.roles.likelihood)} becomes NaN or infinite when it is "
        "transformed, as the log of zero does. Drop those rows, or change the transformation."
    )


def _not_a_number(graphs: Graphs, data: Mapping[Variable, np.ndarray]) -> DataError | None:
    """Names the first array behind the likelihood that holds a NaN or an infinity."""
    tracer, roles = Tracer(data), graphs.roles
    for test in (np.isnan, np.isinf):
        for target in (*roles.likelihood, *roles.effects):
            value = graphs.model.rvs_to_values.get(target, target)
            for x in ancestors([value, target]):
                values = tracer(x) if isinstance(x, Constant | SharedVariable) else None
                if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
                    continue
                if values.size > 1 and (bad := np.argwhere(test(values))).size:
                    what = repr(x.name) if x.name else f"A covariate of {target.name!r}"
                    return DataError(
                        f"{what} has {len(bad)} NaN or infinite value(s), the first at position "
                        f"{', '.join(map(str, bad[0]))}. Drop those rows, or fill them in."
                    )
    return None


def check_data(structure: Structure) -> None:
    """Refuse a response outside its support, and covariates that are not numbers."""
    graphs = structure.graphs
    for rv in structure.model.observed_RVs:
        y = observed(structure, rv)
        if np.dtype(rv.dtype).kind in "iu" and y.dtype.kind == "f" and (y != np.round(y)).any():
            raise _outside(structure, rv.name, np.flatnonzero(y != np.round(y)))
        value = structure.graphs.value(rv)
        if value.owner and np.dtype(rv.dtype).kind in "iu" and np.max(y, initial=0) >= 2**31:
            raise DataError(
                f"{rv.name!r} has counts up to {y.max():g}, and PyMC holds those of a pm.Data in "
                "32 bits. Count in larger units, or use a continuous family such as the gamma."
            )
    for term in structure.terms:
        slopes = {b for x in walk([term.density]) if x.op == "product" for b, _ in factors(x)}
        for j, column in enumerate(term.columns):
            if column.dtype.kind == "f" and not np.isfinite(column.sum()):
                is_slope = any(b.op == "symbol" and repr(b) == f"column{j}" for b in slopes)
                if is_slope or np.isnan(column).any():
                    raise bad_data(graphs, structure.data)
        if not np.isfinite(np.sum(term.constant)) or not _is_finite(term):
            explain_infinite(structure, [term])


def _is_finite(term: Term) -> bool:
    return all(x.op != "constant" or x.finite for x in walk([term.density])) or term.role == "check"


def explain_infinite(structure: Structure, terms: Any = None) -> None:
    """Raise if the data give some row a density of zero even at the initial point."""
    inputs = structure.inputs(structure.start)
    for term in terms or structure.terms:
        values = term.log_density(inputs, structure.effects_start)
        bad = np.flatnonzero(~np.isfinite(values))
        if bad.size and term.role == "likelihood":
            rows = bad if term.positions is None else term.positions[bad]
            is_odd = any(not np.isfinite(column[bad]).all() for column in term.columns)
            odd = _not_a_number(structure.graphs, structure.data) if is_odd else None
            raise odd or _outside(structure, term.source, rows)


def observed(structure: Structure, rv: Variable) -> np.ndarray:
    """The response as the user gave it, before any cast to integers."""
    value = structure.graphs.value(rv)
    while value not in structure.data and is_conversion(value):
        value = value.owner.inputs[0]
    return np.asarray(Tracer(structure.data)(structure.graphs.as_tensors([value])[0]))


def _outside(structure: Structure, name: str, rows: np.ndarray) -> DataError:
    rv, shown = structure.model[name], ""
    if rv in structure.model.observed_RVs and rows[0] < (y := observed(structure, rv)).size:
        shown = f" ({y.flat[rows[0]]:g})"
    return DataError(
        f"{name!r} has {len(rows)} value(s) outside the support of its distribution, the first at "
        f"position {rows[0]}{shown}. Correct them or their rows' covariates, or choose another "
        "distribution. If the support depends on the parameters, give them a possible initval."
    )
