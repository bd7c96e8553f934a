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
    moving: list[str],
    with_slopes: bool,
) -> Grid:
    """The grid has the columns that are named, and those that are ``moving`` the means.

    ``with_slopes``, the columns that only effects multiply may be among them.
    """
    check_choice("over", over, get_args(Over))
    covariates = formula.covariates
    natural = covariates.axes(with_slopes)
    chosen, within = column_names("terms", terms, natural), column_names("by", by, natural)
    if both := set(chosen) & set(within):
        raise ValueError(f"{both.pop()!r} is both a term and in by=. Give it once.")
    shown, settings = [*within, *chosen], _settings(covariates, natural, at)
    axes = natural | settings
    if over == "data":
        varied = [name for name in axes if name in (*chosen, *settings)]
        layout = _Layout(covariates, axes, covariates.weights, MAX_DATA_ROWS)
    else:
        varied = [name for name in axes if name in (*moving, *shown, *settings)]
        width = sum(len(part.names) for part in formula.fixed.values())
        layout = _Layout(covariates, axes, np.ones(1), MAX_CELLS // max(width, 1))
    factors = {name: natural[name] for name in varied if axes[name].codes is not None}
    nesting = covariates.nesting(factors)
    for name in sorted(varied, key=lambda name: len(nesting.get(name, ()))):
        parents = [x for x in nesting.get(name, ()) if x in layout.codes]
        layout.cross(name, parents, "shown" if name in shown else over)
    if over == "proportional":
        layout.weigh_by_shares([x for x in factors if x not in shown and not nesting.get(x)])
    for name in (x for x in within if x not in varied):
        layout.split(name)
    given = (
        layout.slopes(varied, over)
        if with_slopes
        else covariates.without_slopes(len(layout.source))
    )
    cell, cells = layout.cells(shown)
    weights = layout.weights / np.bincount(cell, layout.weights)[cell]
    others = [name for name in varied if name not in shown]
    held = {name: axes[name].labels[0] for name in others if len(axes[name].values) == 1}
    averaged, rows = [name for name in others if name not in held], layout.frame(varied)
    return Grid(rows, given, cell, weights, cells, within, chosen, over, averaged, held)


class _Layout:
    """Rows as they are built up: each has a ``source`` row of the data, and a code on some axes."""

    def __init__(
        self, covariates: Covariates, axes: Mapping[str, Axis], weights: np.ndarray, most: int
    ) -> None:
        """It starts from the first rows of the data, one for each of the ``weights``."""
        self.covariates, self.axes, self.most = covariates, axes, most
        self.source, self.weights = np.arange(len(weights)), weights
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

    def cross(self, name: str, parents: list[str], use: str) -> None:
        """Give each row each value of a column. A nested one takes only those that occur."""
        count = len(self.axes[name].values)
        self.codes[name] = self.repeat(count)
        if not parents:
            return
        shares = self._counts([*parents, name]).reshape(count, -1)
        shares = shares if use == "proportional" else 1.0 * (shares > 0)
        totals = 1 if use == "shown" else shares.sum(axis=0).clip(1e-300)
        self._weigh((shares / totals).ravel())

    def weigh_by_shares(self, names: list[str]) -> None:
        if names:
            self._weigh(self._counts(names))

    def split(self, name: str) -> None:
        """Sort the rows of the data by their own level of a column."""
        if (codes := self.axes[name].codes) is None:
            raise ValueError(
                f"{name!r} is a number, so by= cannot sort the rows into its levels. Give its "
                f"values, as in at={{{name!r}: [...]}}."
            )
        self.codes[name] = codes[self.source]
        self._weigh(np.ones(len(self.source)))

    def _weigh(self, factors: np.ndarray) -> None:
        self.weights = self.weights * factors
        self.take(np.flatnonzero(self.weights))

    def _counts(self, names: list[str]) -> np.ndarray:
        """For each row, the weight of the data that have its levels of these columns."""
        sizes, fitted = (
            [len(self.axes[x].values) for x in names],
            np.array([self.axes[x].codes for x in names]),
        )
        is_chosen = (fitted >= 0).all(axis=0)
        keys = np.ravel_multi_index(tuple(fitted[:, is_chosen]), sizes)
        counts = pd.Series(self.covariates.weights[is_chosen]).groupby(keys).sum()
        own = np.ravel_multi_index([self.codes[x] for x in names], sizes)
        return counts.reindex(own, fill_value=0.0).to_numpy()

    def frame(self, varied: list[str]) -> pd.DataFrame:
        columns = {}
        for name, fitted in self.covariates.rows.items():
            if name not in varied:
                columns[name] = fitted.array[self.source]
            elif isinstance(fitted.dtype, pd.CategoricalDtype):
                columns[name] = pd.Categorical(self.axes[name].values, dtype=fitted.dtype)[
                    self.codes[name]
                ]
            else:
                columns[name] = self.axes[name].values.to_numpy()[self.codes[name]]
        return pd.DataFrame(columns, pd.RangeIndex(len(self.source)), copy=False)

    def slopes(self, varied: list[str], over: Over) -> dict[Node, np.ndarray]:
        """The values of the variables that only effects multiply.

        A number may be a factor there, as in ``t + us(0 + factor(t) | g)``. Between its levels it
        has no variance of its own, so the rows take all of its levels, or each row its own.
        """
        covariates, rows = self.covariates, self.frame(varied)
        for name in covariates.labels(covariates.random):
            levels, own = covariates.rows[name].unique(), covariates.rows[name].array[self.source]
            if rows[name].isin(levels).all():
                continue
            if over != "data":
                own = levels[self.repeat(len(levels))]
                rows = pd.concat([rows] * len(levels), ignore_index=True)
            rows = rows.assign(**{name: rows[name].where(rows[name].isin(levels), own)})
        return covariates.values(covariates.random, rows)

    def cells(self, shown: list[str]) -> tuple[np.ndarray, pd.DataFrame]:
        """Each row's cell, and the labels of the cells that have rows."""
        if not shown:
            return np.zeros(len(self.source), int), pd.DataFrame(index=pd.RangeIndex(1))
        sizes = [len(self.axes[name].values) for name in shown]
        keys = np.ravel_multi_index([self.codes[name] for name in shown], sizes)
        cell, present = pd.factorize(keys, sort=True)
        places = zip(shown, np.unravel_index(present, sizes), strict=True)
        return cell, pd.DataFrame({name: self.axes[name].labels[at] for name, at in places})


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


def _settings(covariates: Covariates, axes: Mapping[str, Axis], at: Any) -> dict[str, Axis]:
    """The axes that ``at`` gives."""
    if not isinstance({} if at is None else at, Mapping):
        raise ValueError(
            f"at must map variables to values, as {{'age': [30, 60]}} does, not {at!r}."
        )
    given = {column_names("at", [key], axes)[0]: values for key, values in (at or {}).items()}
    return {name: _at(covariates, name, axes[name], values) for name, values in given.items()}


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
