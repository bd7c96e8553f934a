"""Predictions with intervals, for the fitted rows or for new ones."""

from __future__ import annotations

from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice, check_probability
from pgmm.frames import as_frame
from pgmm.inference.errors.errors import Errors
from pgmm.inference.fitted.expectation import CLUSTERS, Cluster, expectation
from pgmm.inference.fitted.link import find_link
from pgmm.inference.fitted.prediction import Prediction
from pgmm.inference.maximum.solution import Solution
from pgmm.models import Formula, formula_of
from pgmm.results.table import Table, captioned, intervals, sentences
from pgmm.structure.structure import Structure

Scale = Literal["response", "link", "original"]


def predict(
    solution: Solution,
    errors: Errors,
    new: Any,
    scale: Scale,
    cluster: Cluster,
    prob: float,
    name: str | None,
) -> Table:
    check_choice("scale", scale, get_args(Scale))
    check_choice("cluster", cluster, get_args(Cluster))
    check_probability(prob)
    structure, link = solution.structure, find_link(solution.structure, name)
    formula, quantity = formula_of(structure.model), f"expected {link.name}"
    transform = formula.transform if formula and scale == "original" else None

    def columns_of(rows: Any, given: Any = None) -> dict[str, np.ndarray]:
        expected = expectation(
            solution, rows, cluster, name, of_predictor=scale == "link", given=given
        )
        found = Prediction(expected, errors, prob).columns(scale == "link")
        if transform is None:
            return found
        lower, upper = np.sort([transform.undo(found[end]) for end in ("lower", "upper")], axis=0)
        return {"mean": transform.undo(found["mean"]), "lower": lower, "upper": upper}

    if new is None or formula is None:
        columns = columns_of(new)
        axes = row_index(structure, link.name, columns["mean"].shape or (1,), new is None)
        table = _table(columns, axes, formula)
    else:
        frame = as_frame(new)
        is_linear = scale == "link" or link.predictor is link.mean
        with_slopes = cluster != "zero" and not (cluster == "population" and is_linear)
        keep = formula.is_complete(frame, cluster == "known", with_slopes)
        # If no row is complete, a fitted one shows the shape of the answer.
        rows = frame[keep] if keep.any() or not len(frame) else formula.first_row
        found = columns_of(
            rows, None if with_slopes else formula.covariates.without_slopes(len(rows))
        )
        columns = {key: np.full((len(frame), *x.shape[1:]), np.nan) for key, x in found.items()}
        for key, values in found.items():
            columns[key][keep] = values[: keep.sum()]
        axes = [frame.index, *map(pd.RangeIndex, columns["mean"].shape[1:])]
        table = _beside(_table(columns, axes, formula), frame)
    if scale == "link":
        quantity = f"linear predictor of {link.name}"
    elif transform:
        quantity += f", transformed back to {transform.original}"
    which = f", {CLUSTERS[cluster]}" if structure.effects.size else ""
    caption = sentences(quantity + which, intervals(prob, errors.name))
    return captioned(table, caption, scale=scale, cluster=cluster, prob=prob)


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
