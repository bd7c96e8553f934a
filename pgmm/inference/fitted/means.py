"""Marginal means over a balanced grid, and their differences.

As in emmeans, the linear predictors are averaged over the grid before the link is inverted.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice, check_probability
from pgmm.inference.estimation import Estimation
from pgmm.inference.fitted.effects import undetermined
from pgmm.inference.fitted.grid import Grid
from pgmm.inference.fitted.predict import flat_index, prepare
from pgmm.inference.fitted.prediction import Prediction, Scale
from pgmm.results.multiplicity import ADJUSTMENTS, Adjust, adjusted
from pgmm.results.wald import t_quantile
from pgmm.structure.pymc.roles import quote

Over = Literal["zero", "population"]
MAX_CONTRASTS = 20_000

type Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Means:
    """``function`` gives the means (cell, level) from ``theta``. Most responses have one level."""

    prediction: Prediction
    function: Function
    levels: list[pd.Index]

    @classmethod
    def of(
        cls, estimation: Estimation, grid: Grid, scale: Scale, over: Over, prob: float
    ) -> _Means:
        check_choice("cluster", over, get_args(Over))
        prediction = prepare(estimation, grid.rows, scale, over, prob, cells=grid.cell_count)
        expected, structure = prediction.expectation(scale), estimation.solution.structure
        # An ordinal model has no intercept, so its latent scale is centred on the cutpoints.
        is_latent = scale == "link" and grid.formula.family == "ordinal"

        lost = _without_predictor(prediction, scale, grid.cell_count)

        def function(theta: np.ndarray) -> np.ndarray:
            origin = structure.values(theta)["cutpoints"].mean() if is_latent else 0
            return np.where(lost, np.nan, expected(theta).reshape(grid.cell_count, -1) - origin)

        count = function(estimation.solution.theta).shape[1]
        levels = [grid.formula.levels[-count:].rename("level")] if count > 1 else []
        return cls(prediction, function, levels)


def _without_predictor(prediction: Prediction, scale: Scale, cells: int) -> np.ndarray:
    """The cells whose linear predictor is undetermined, though their mean may seem to settle."""
    if not prediction.needs_inverse(scale):
        return np.zeros((cells, 1), bool)
    solution, predictor = prediction.solution, prediction.expectation("link")
    lost = undetermined(solution, predictor, np.ones_like(predictor(solution.theta)))
    return lost.reshape(cells, -1).any(axis=1, keepdims=True)


def means(
    estimation: Estimation, grid: Grid, scale: Scale, cluster: Over, prob: float
) -> pd.DataFrame:
    found = _Means.of(estimation, grid, scale, cluster, prob)
    mean, se, df = (x.ravel() for x in _estimated(estimation, found.function))
    half = t_quantile(prob, df) * se
    ends = {"lower": mean - half, "upper": mean + half}
    if scale == "response":
        columns = found.prediction.columns(scale)
        ends = {key: np.where(np.isnan(mean), np.nan, columns[key].ravel()) for key in ends}
    index = flat_index([*grid.by, *grid.terms, *found.levels])
    table = pd.DataFrame({"mean": mean, "se": se, "df": df} | ends, index)
    return _finished(table, estimation, grid, scale=scale, cluster=cluster, prob=prob)


def contrasts(
    estimation: Estimation,
    grid: Grid,
    against: Any,
    adjust: Adjust,
    scale: Scale,
    cluster: Over,
    prob: float,
) -> pd.DataFrame:
    check_choice("adjust", adjust, ADJUSTMENTS)
    check_probability(prob)
    cells, groups = list(product(*grid.terms)), math.prod(map(len, grid.by))
    first, second = _pairs(grid, cells, against)
    found = _Means.of(estimation, grid, scale, cluster, prob)

    def differences(theta: np.ndarray) -> np.ndarray:
        """(family, pair). The comparisons within one group and level are a family."""
        values = found.function(theta).reshape(groups, len(cells), -1).mT.reshape(-1, len(cells))
        return values[:, first] - values[:, second]

    estimate, se, df = _estimated(estimation, differences)
    p, half = np.empty((2, *estimate.shape))
    with np.errstate(divide="ignore", invalid="ignore"):
        for i, t in enumerate(estimate / se):
            compared = len({*first[np.isfinite(t)], *second[np.isfinite(t)]})
            p[i], half[i] = adjusted(t, df[i], max(compared, 2), adjust, prob)
    columns = {"estimate": estimate, "se": se, "df": df}
    columns |= {"lower": estimate - half * se, "upper": estimate + half * se, "p": p}
    labels = [" ".join(map(str, cell)) for cell in cells]
    names = [f"{labels[i]} - {labels[j]}" for i, j in zip(first, second, strict=True)]
    index = flat_index([*grid.by, *found.levels, pd.Index(names, name="contrast")])
    table = pd.DataFrame({key: values.ravel() for key, values in columns.items()}, index)
    return _finished(
        table, estimation, grid, scale=scale, cluster=cluster, prob=prob, adjust=adjust
    )


def as_ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Contrasts exponentiated, with standard errors by the delta method."""
    ratios = {key: np.exp(table[key]) for key in ("estimate", "lower", "upper")}
    return table.assign(**ratios, se=ratios["estimate"] * table["se"])


def _pairs(grid: Grid, cells: list[tuple[Any, ...]], against: Any) -> tuple[np.ndarray, np.ndarray]:
    """The places of the two means in each difference."""
    names, count = quote([str(axis.name) for axis in grid.terms]), len(cells)
    if count < 2:
        raise ValueError(f"{names} has one value, so nothing to compare. Give several with at=.")
    pairs = (count * (count - 1) // 2 if against is None else count - 1) * grid.cell_count // count
    if pairs > MAX_CONTRASTS:
        raise ValueError(
            f"That would be {pairs:,} contrasts, and the limit is {MAX_CONTRASTS:,}. Compare with "
            "one level by against=, or choose levels with at=."
        )
    if against is None:
        first, second = np.triu_indices(count, 1)
        return first, second
    cell = tuple(against) if isinstance(against, tuple | list) else (against,)
    if cell not in cells:
        shown = [each if len(each) > 1 else each[0] for each in cells[:30]]
        raise ValueError(f"against must be a level of {names}, one of {shown}, not {against!r}.")
    reference = cells.index(cell)
    return np.delete(np.arange(count), reference), np.full(count - 1, reference)


def _estimated(estimation: Estimation, function: Function) -> np.ndarray:
    """The values, their standard errors and their df. NaN where the data do not determine them."""
    variance, df = estimation.errors.spread(lambda theta: (function(theta), 0.0))
    found = np.broadcast_arrays(function(estimation.solution.theta), np.sqrt(variance), df)
    return np.where(undetermined(estimation.solution, function, found[1]), np.nan, found)


def _finished(
    table: pd.DataFrame, estimation: Estimation, grid: Grid, **settings: Any
) -> pd.DataFrame:
    """With its settings, and the reason for any row that is NaN."""
    messages: tuple[str, ...] = ()
    if len(lost := table.index[table["se"].isna()]):
        reasons = " ".join([*estimation.solution.verdict.messages, *estimation.messages])
        messages = (
            f"The data do not determine {len(lost)} of the {len(table)} rows, such as "
            f"{lost.tolist()[0]!r}, which are NaN. A combination of levels that has no rows, or "
            f"responses that are all alike, is the usual cause. {reasons}",
        )
        warnings.warn(messages[0], stacklevel=4)
    names = {"terms": [x.name for x in grid.terms], "by": [x.name for x in grid.by]}
    table.attrs = names | settings | {"messages": messages}
    return table
