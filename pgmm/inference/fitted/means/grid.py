"""The rows over which marginal means are taken, and the weight of each row in each mean."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from pgmm.arguments import check_choice
from pgmm.models import Formula
from pgmm.models.declare.covariates import Axis, Covariates
from pgmm.models.formula.parser import Node
from pgmm.structure.pymc.roles import quote

MAX_CELLS = 100_000_000  # rows of a grid times coefficients
MAX_DATA_ROWS = 50_000_000  # fitted rows, times the settings in which each is taken

Over = Literal["grid", "proportional", "data"]
type Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Grid:
    """Rows, each of which belongs to one cell: one combination of ``by`` and ``terms``.

    Attributes
    ----------
    rows
        The columns that the fixed terms read.
    given
        The rows' values of the variables that only effects multiply.
    cell, weights
        Each row's cell, and its weight there. A cell's weights add up to one.
    cells
        The labels of the cells, with a column for each of ``by`` and ``terms``.
    averaged, held
        The columns that vary within a cell, and the value of each of the others.
    """

    rows: pd.DataFrame
    given: dict[Node, np.ndarray]
    cell: np.ndarray
    weights: np.ndarray
    cells: pd.DataFrame
    by: list[str]
    terms: list[str]
    over: Over
    averaged: list[str]
    held: dict[str, Any]


def make_grid(
    formula: Formula,
    terms: Names,
    by: Names,
    at: Mapping[str, Any] | None,
    over: Over,
    with_slopes: bool,
) -> Grid:
    """``with_slopes``, the variables that only effects multiply are part of the grid too."""
    check_choice("over", over, get_args(Over))
    covariates = formula.covariates
    axes = {x: covariates.axis(x, covariates.fixed) for x in covariates.columns(covariates.fixed)}
    for name in covariates.columns(covariates.random) if with_slopes else ():
        axes.setdefault(name, covariates.axis(name, covariates.random))
    chosen, within = column_names("terms", terms, axes), column_names("by", by, axes)
    if both := set(chosen) & set(within):
        raise ValueError(f"{both.pop()!r} is both a term and in by=. Give it once.")
    if not isinstance({} if at is None else at, Mapping):
        raise ValueError(
            f"at must map variables to values, as {{'age': [30, 60]}} does, not {at!r}."
        )
    settings = {column_names("at", [key], axes)[0]: values for key, values in (at or {}).items()}
    natural, axes = (
        axes,
        axes | {name: _at(covariates, name, axes[name], x) for name, x in settings.items()},
    )
    shown, nesting = [*within, *chosen], covariates.nesting(natural)
    nesting = {
        name: [x for x in parents if axes[x].codes is not None]
        for name, parents in nesting.items()
        if axes[name].codes is not None
    }
    if over == "data":
        varied = [name for name in axes if name in chosen or name in settings]
        layout = _Layout(covariates, np.arange(len(covariates.rows)), MAX_DATA_ROWS)
        layout.weights = covariates.weights
    else:
        varied, width = list(axes), sum(len(part.names) for part in formula.fixed.values())
        layout = _Layout(covariates, np.zeros(1, int), MAX_CELLS // max(width, 1))
    for name in sorted(varied, key=lambda name: len(nesting.get(name, ()))):
        parents = [x for x in nesting.get(name, ()) if x in layout.codes]
        layout.cross(name, axes, parents, "shown" if name in shown else over)
    if over == "proportional":
        averaged = [x for x in varied if x not in shown and not nesting.get(x)]
        layout.weigh_by_shares([x for x in averaged if axes[x].codes is not None], axes)
    for name in (x for x in within if x not in varied):
        layout.split(name, axes[name])
    rows = layout.frame(axes, varied)
    given = layout.slopes(rows, over) if with_slopes else covariates.without_slopes(len(rows))
    rows = rows if len(rows) == len(layout.source) else layout.frame(axes, varied)
    cell, cells = layout.cells(axes, shown)
    weights = layout.weights / np.bincount(cell, layout.weights)[cell]
    others = [name for name in varied if name not in shown]
    held = {name: axes[name].labels[0] for name in others if len(axes[name].values) == 1}
    averaged = [name for name in others if name not in held]
    return Grid(rows, given, cell, weights, cells, within, chosen, over, averaged, held)


class _Layout:
    """Rows as they are built up: each has a ``source`` row of the data, and a code on some axes."""

    def __init__(self, covariates: Covariates, source: np.ndarray, most: int) -> None:
        self.covariates, self.source, self.most = covariates, source, most
        self.weights = np.ones(len(source))
        self.codes: dict[str, np.ndarray] = {}

    def take(self, rows: np.ndarray) -> None:
        if not len(rows):
            raise ValueError("No row of the data has the combination of levels that at= asks for.")
        self.source, self.weights = self.source[rows], self.weights[rows]
        self.codes = {name: codes[rows] for name, codes in self.codes.items()}

    def repeat(self, times: int) -> np.ndarray:
        """Repeat all rows, and give the number of each copy."""
        if (count := len(self.source)) * times > self.most:
            raise ValueError(
                f"The means would take at least {count * times:,} rows, which is too many. Hold "
                "some factors at chosen levels with at=."
            )
        self.take(np.tile(np.arange(count), times))
        return np.arange(times).repeat(count)

    def cross(self, name: str, axes: Mapping[str, Axis], parents: list[str], use: str) -> None:
        """Give each row each value of a column. A nested one takes only those that occur."""
        count = len(axes[name].values)
        self.codes[name] = self.repeat(count)
        if not parents:
            return
        shares = self._counts([*parents, name], axes).reshape(count, -1)
        shares = shares if use == "proportional" else 1.0 * (shares > 0)
        totals = 1 if use == "shown" else shares.sum(axis=0).clip(1e-300)
        self._weigh((shares / totals).ravel())

    def weigh_by_shares(self, names: list[str], axes: Mapping[str, Axis]) -> None:
        if names:
            self._weigh(self._counts(names, axes))

    def split(self, name: str, axis: Axis) -> None:
        """Sort the rows of the data by their own level of a column."""
        if axis.codes is None:
            raise ValueError(
                f"{name!r} is a number, so by= cannot sort the rows into its levels. Give its "
                f"values, as in at={{{name!r}: [...]}}."
            )
        self.codes[name] = axis.codes[self.source]
        self._weigh(np.ones(len(self.source)))

    def _weigh(self, factors: np.ndarray) -> None:
        self.weights = self.weights * factors
        self.take(np.flatnonzero(self.weights))

    def _counts(self, names: list[str], axes: Mapping[str, Axis]) -> np.ndarray:
        """For each row, the weight of the data that have its levels of these columns."""
        sizes, fitted = (
            [len(axes[x].values) for x in names],
            np.array([axes[x].codes for x in names]),
        )
        is_chosen = (fitted >= 0).all(axis=0)
        keys = np.ravel_multi_index(tuple(fitted[:, is_chosen]), sizes)
        counts = pd.Series(self.covariates.weights[is_chosen]).groupby(keys).sum()
        own = np.ravel_multi_index([self.codes[x] for x in names], sizes)
        return counts.reindex(own, fill_value=0.0).to_numpy()

    def frame(self, axes: Mapping[str, Axis], varied: list[str]) -> pd.DataFrame:
        columns = {}
        for name, fitted in self.covariates.rows.items():
            if name not in varied:
                columns[name] = fitted.array[self.source]
            elif isinstance(fitted.dtype, pd.CategoricalDtype):
                columns[name] = pd.Categorical(axes[name].values, dtype=fitted.dtype)[
                    self.codes[name]
                ]
            else:
                columns[name] = axes[name].values.to_numpy()[self.codes[name]]
        return pd.DataFrame(columns, pd.RangeIndex(len(self.source)), copy=False)

    def slopes(self, rows: pd.DataFrame, over: Over) -> dict[Node, np.ndarray]:
        """The values of the variables that only effects multiply.

        A number may be a factor there, as in ``t + us(0 + factor(t) | g)``. Between its levels it
        has no variance of its own, so the rows take all of its levels, or each row its own.
        """
        covariates = self.covariates
        for name in covariates.labels(covariates.random):
            levels, own = covariates.rows[name].unique(), covariates.rows[name].array[self.source]
            if rows[name].isin(levels).all():
                continue
            if over != "data":
                own = levels[self.repeat(len(levels))]
                rows = pd.concat([rows] * len(levels), ignore_index=True)
            rows = rows.assign(**{name: rows[name].where(rows[name].isin(levels), own)})
        return covariates.values(covariates.random, rows)

    def cells(self, axes: Mapping[str, Axis], shown: list[str]) -> tuple[np.ndarray, pd.DataFrame]:
        """Each row's cell, and the labels of the cells that have rows."""
        if not shown:
            return np.zeros(len(self.source), int), pd.DataFrame(index=pd.RangeIndex(1))
        sizes = [len(axes[name].values) for name in shown]
        keys = np.ravel_multi_index([self.codes[name] for name in shown], sizes)
        cell, present = pd.factorize(keys, sort=True)
        places = zip(shown, np.unravel_index(present, sizes), strict=True)
        return cell, pd.DataFrame({name: axes[name].labels[at] for name, at in places})


def column_names(argument: str, given: Names, known: Mapping[str, Any]) -> list[str]:
    """``"a:b"`` and ``"a * b"`` stand for both columns, and ``"factor(a)"`` for its own."""
    names = []
    for text in [given] if isinstance(given, str) else given or ():
        is_whole = not isinstance(text, str) or text in known
        for part in [text] if is_whole else map(str.strip, re.split(r"[:*](?![^(]*\))", text)):
            wrapped = (
                None if is_whole else re.fullmatch(r"(?:[\w.]+\()+\s*([^,()]*?)\s*[,)].*", part)
            )
            name = wrapped[1] if wrapped and part not in known else part
            if name not in known:
                raise ValueError(
                    f"{argument} names {part!r}, which is no variable of the formula's fixed "
                    f"terms. They have {quote(list(known)) or 'none'}."
                )
            names.append(name)
    return list(dict.fromkeys(names))


def _at(covariates: Covariates, name: str, axis: Axis, given: Any) -> Axis:
    """An axis with only the levels that are given, or for a number any values."""
    labels = pd.Index(given if np.ndim(given) else [given], name=name).unique()
    if axis.codes is not None and len(labels) and labels.isin(axis.labels).all():
        chosen = np.array([axis.labels.tolist().index(label) for label in labels])
        place = np.full(len(axis.labels), -1)
        place[chosen] = np.arange(len(chosen))
        return Axis(axis.values[chosen], axis.labels[chosen], place[axis.codes])
    if not covariates.is_number(name):
        raise ValueError(f"at[{name!r}] must be among {axis.labels.tolist()}, not {given!r}.")
    if labels.empty or not all(isinstance(x, Real) and math.isfinite(x) for x in labels):
        raise ValueError(f"at[{name!r}] must be finite numbers, not {given!r}.")
    return Axis(labels, labels)
