"""Predictions with intervals, for the fitted rows or for new ones."""

from __future__ import annotations

from typing import Any, get_args

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice, check_probability
from pgmm.frames import as_frame
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.link import find_link
from pgmm.inference.fitted.new_data import Data, formula_data, given_data, traced
from pgmm.inference.fitted.prediction import Cluster, Prediction, Scale
from pgmm.models import Formula, formula_of
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import distribution
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.tracer import Tracer


def predict(
    estimation: Estimation, new: Any, scale: Scale, cluster: Cluster, prob: float, name: str | None
) -> pd.DataFrame:
    structure = estimation.solution.structure
    formula = formula_of(structure.model)
    if new is None or formula is None:
        prediction = prepare(estimation, new, scale, cluster, prob, name)
        columns = prediction.columns(scale)
        axes = row_index(
            structure, prediction.link.name, columns["mean"].shape or (1,), new is None
        )
        table = _table(columns, axes, formula)
    else:
        frame = as_frame(new)
        keep = formula.is_complete(frame, with_groups=cluster == "known")
        # If no row is complete, a fitted one shows the shape of the answer.
        rows = frame[keep] if keep.any() or not len(frame) else formula.first_row
        found = prepare(estimation, rows, scale, cluster, prob, name).columns(scale)
        columns = {key: np.full((len(frame), *x.shape[1:]), np.nan) for key, x in found.items()}
        for key, values in found.items():
            columns[key][keep] = values[: keep.sum()]
        axes = [frame.index, *map(pd.RangeIndex, columns["mean"].shape[1:])]
        table = _beside(_table(columns, axes, formula), frame)
    table.attrs = {"scale": scale, "cluster": cluster, "prob": prob}
    return table


def _table(
    columns: dict[str, np.ndarray], axes: list[pd.Index], formula: Formula | None
) -> pd.DataFrame:
    if formula and formula.levels is not None and len(axes) == 2:
        axes = [axes[0], formula.levels[-len(axes[1]) :].rename("level")]  # log odds skip the first
    return pd.DataFrame({key: values.ravel() for key, values in columns.items()}, flat_index(axes))


def _beside(table: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """The predictions, then the new rows' own columns. One called ``mean`` is ``mean_data``."""
    own = frame.take(np.arange(len(frame)).repeat(len(table) // len(frame)))
    own = own.rename(columns={name: f"{name}_data" for name in table.columns})
    return pd.concat([table, own.set_axis(table.index)], axis=1)


def prepare(
    estimation: Estimation,
    new: Any,
    scale: Scale,
    cluster: Cluster,
    prob: float,
    name: str | None = None,
    cells: int | None = None,
) -> Prediction:
    """Trace what is to be predicted. With ``cells``, a formula's rows are averaged into so many."""
    check_choice("scale", scale, get_args(Scale))
    check_choice("cluster", cluster, get_args(Cluster))
    check_probability(prob)
    solution = estimation.solution
    structure, link = solution.structure, find_link(solution.structure, name)
    if cluster in ("new", "either", "population"):
        _check_normal(structure, cluster)
    if scale == "link" and link.predictor is None:
        raise StructureError(
            f"{link.name!r} has no single linear predictor. Use scale='response', or name a "
            "pm.Deterministic in var_name=."
        )
    tracer = structure.tracer()
    if new is None:
        data: Data = {}
    elif formula := formula_of(structure.model):
        if structure.fields is None:  # a few rows of one cluster would pass for a field
            tracer = Tracer(tracer.known, tracer.arrays, tracer.theta)
        data = formula_data(structure, formula, tracer, as_frame(new), cluster)
    else:
        data = given_data(structure, link, new)
    if cells:
        data = {container: _averaged(values, cells) for container, values in data.items()}
    tracer.known |= data
    by_predictor = scale == "link" or link.has_inverse
    x = traced(structure, tracer, link.predictor if by_predictor else link.mean)
    data = structure.data | data
    return Prediction(solution, estimation.errors, link, tracer, x, data, cluster, prob)


def _averaged(values: np.ndarray, cells: int) -> np.ndarray:
    """The mean of each run of rows. Whole numbers, such as a new cluster's index, are all alike."""
    runs = values.reshape(cells, -1, *values.shape[1:])
    return runs.mean(axis=1) if values.dtype.kind == "f" else runs[:, 0]


def _check_normal(structure: Structure, cluster: str) -> None:
    for rv, form in structure.graphs.standard.items():
        is_normal = distribution(rv)[0] in ("normal", "multivariate_normal", "ZeroSumNormal")
        if not is_normal or form.variable is form.value:
            raise StructureError(
                f"cluster={cluster!r} is for normal effects, and {rv.name!r} is not. Average over "
                "fit.simulate(draws), which draws new effects from any distribution."
            )


def row_index(
    structure: Structure, name: str, shape: tuple[int, ...], fitted: bool
) -> list[pd.Index]:
    """The labels along each axis of a variable."""
    formula = formula_of(structure.model)
    if fitted and formula and shape[:1] == (len(rows := formula.index),):
        return [rows, *map(pd.RangeIndex, shape[1:])]
    dims = structure.labels.dims(name, shape)
    return [
        pd.Index(
            structure.labels.coords(dim, n) if fitted else range(n), name=dim, tupleize_cols=False
        )
        for dim, n in zip(dims, shape, strict=True)
    ]


def flat_index(axes: list[pd.Index]) -> pd.Index:
    if len(axes) == 1:
        return axes[0]
    return pd.MultiIndex.from_product([axis.to_flat_index() for axis in axes])
