"""From a data frame to arrays, in the same way for the fitted rows and for new ones."""

import ast
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pgmm import threads

from .columns import (
    Values,
    check,
    coded,
    convert,
    drop_unused,
    evaluate,
    factor,
    lookalikes,
    plain_columns,
    require,
)
from .families import Response, read_response
from .matrix import Column, fill, layout
from .syntax import Syntax


@dataclass(frozen=True)
class Block:
    """The effects of one group that share a covariance matrix."""

    group: str
    index: np.ndarray  # (row,)
    effects: list[str]
    matrix: np.ndarray | None  # (row, effect); None for a lone intercept
    correlated: bool


@dataclass(frozen=True)
class Design:
    """The arrays of a model."""

    terms: list[str]
    matrix: np.ndarray  # (row, term)
    offset: np.ndarray | None
    blocks: list[Block]
    response: Response
    weights: np.ndarray | None


@dataclass
class Encoder:
    """Learns levels, clusters and transforms from the first data, and applies them to new rows."""

    syntax: Syntax
    family: str
    weights_column: str | None = None
    weighted: bool = False
    state: dict[str, dict] = field(default_factory=dict)
    is_factor: dict[str, bool] = field(default_factory=dict)
    levels: dict[str, pd.Index] = field(default_factory=dict)
    labels: dict[str, pd.Index] = field(default_factory=dict)
    clusters: dict[str, pd.Index] = field(default_factory=dict)
    response_levels: pd.Index | None = None

    def learn(self, data: pd.DataFrame, weights: Any) -> tuple[Design, pd.Index, str | None]:
        """The design of the complete rows, their index, and a note on the others."""
        syntax = self.syntax
        require(syntax.names, data.columns)
        plain = plain_columns(syntax)
        # Coding a group's labels takes long, so it waits until other work can go on beside it.
        later = _bare_groups(syntax)
        columns: dict[str, Any] = {
            name: data[name] if name in later else convert(data[name], name not in plain)
            for name in syntax.names
        }
        self.is_factor = {name: not isinstance(v, np.ndarray) for name, v in columns.items()}
        self.weights_column = weights if isinstance(weights, str) else None
        self.weighted = weights is not None
        missing = {name: np.asarray(pd.isna(values)) for name, values in columns.items()}
        if self.weighted:
            weights = _weights(weights, data)
            missing[self.weights_column or "the weights"] = np.isnan(weights)
        missing = {name: rows for name, rows in missing.items() if rows.any()}
        index, note = data.index, None
        if missing:
            keep = ~np.logical_or.reduce(list(missing.values()))
            columns = {name: values[keep] for name, values in columns.items()}
            index, weights = index[keep], weights[keep] if self.weighted else None
            where = ", ".join(f"{name} ({rows.sum()})" for name, rows in missing.items())
            note = f"Dropped {(~keep).sum()} of {len(data)} rows with missing values in {where}."
        if not len(index) or (self.weighted and not weights.any()):
            raise ValueError(f"There are no rows to fit. {note or ''}".strip())
        response = self._response(columns, index)
        self.response_levels = response.levels
        return self._design(columns, index, response, weights), index, note

    def doubts(self) -> list[str]:
        """Notes on the levels and the clusters that may be misspelt."""
        found = (
            lookalikes(self.syntax.variables[key].label, levels)
            for key, levels in (self.levels | self.labels).items()
        )
        return list(filter(None, found))

    def apply(self, data: pd.DataFrame) -> Design:
        """The design of new rows, which need no response, weights or clusters."""
        syntax, rows = self.syntax, len(data)
        needed = syntax.columns(syntax.covariates)
        require(needed, data.columns)
        columns: dict[str, Values] = {}
        for name, is_factor in self.is_factor.items():
            column = data[name] if name in data else pd.Series(np.nan, data.index)
            columns[name] = convert(column, is_factor)
            if isinstance(columns[name], pd.Categorical) and not is_factor:
                raise ValueError(f"Column {name!r} held numbers when the model was made, not text.")
            if name in needed:
                rule = f"New rows need a value of {name!r}"
                check(~pd.isna(columns[name]), columns[name], data.index, rule)
        if any(pd.isna(columns[name]).any() for name in syntax.response.columns):
            y = np.ones(rows, float if self.family in ("gaussian", "gamma") else np.int64)
            response = Response(y, self._trials(columns, data.index))
        else:
            response = self._response(columns, data.index)
        weights = np.ones(rows) if self.weighted else None
        if self.weights_column in data:
            weights = _weights(self.weights_column, data)
        return self._design(columns, data.index, response, weights)

    def _response(self, columns: dict[str, Values], index: pd.Index) -> Response:
        variable = self.syntax.response
        values = evaluate(variable, columns, self.state)
        return read_response(self.family, variable.label, values, index, self.response_levels)

    def _trials(self, columns: dict[str, Values], index: pd.Index) -> np.ndarray | None:
        """The trials of rows with no response: n in ``cbind(y, n - y)`` if it is given, else 1."""
        if self.family != "binomial":
            return None
        variable = self.syntax.response
        if variable.function != "cbind":
            return np.ones(len(index), np.int64)
        filled = {name: np.nan_to_num(columns[name]) for name in variable.columns}
        return np.maximum(np.rint(evaluate(variable, filled, self.state).sum(1)), 1).astype(int)

    def _design(
        self, columns: dict[str, Values], index: pd.Index, response: Response, weights: Any
    ) -> Design:
        syntax = self.syntax
        values = {key: self._covariate(key, columns, index) for key in syntax.covariates}
        fixed = layout(syntax.fixed, values)
        if self.family == "ordinal":
            # The cutpoints stand for the intercept, so factors are coded as if there were one.
            fixed = layout(((), *filter(None, syntax.fixed)), values)[1:]
        jobs: Any = partial(self._blocks, columns), partial(self._matrix, fixed)
        with nullcontext() if len(index) > threads.CHUNK else threads.alone():
            blocks, (terms, matrix) = threads.share(lambda job: job(values, len(index)), jobs)
        offsets = [values[key] for key in syntax.offsets]
        offset = np.sum(offsets, axis=0, dtype=float) if offsets else None
        return Design(terms, matrix, offset, blocks, response, weights)

    def _covariate(self, key: str, columns: dict[str, Values], index: pd.Index) -> Values:
        variable = self.syntax.variables[key]
        values = evaluate(variable, columns, self.state)
        if not isinstance(values, pd.Categorical):
            check(np.isfinite(values), values, index, f"{variable.label!r} must be finite")
            if values.ndim > 1 and key in self.syntax.offsets:
                raise ValueError(f"{variable.label!r} must be one column.")
            return values
        if key in self.syntax.offsets:
            raise ValueError(f"{variable.label!r} must be a number, but has {values[0]!r}.")
        if key not in self.levels:
            self.levels[key] = drop_unused(values).categories
        levels = self.levels[key]
        if len(levels) < 2:
            raise ValueError(f"{variable.label!r} has only the level {levels[0]!r}. Remove it.")
        codes = _recode(values, levels)
        rule = f"{variable.label!r} must be one of the fitted levels {levels.tolist()}"
        check(codes >= 0, values, index, rule)
        return pd.Categorical.from_codes(codes, range(len(levels)), validate=False)

    def _matrix(
        self, columns: list[Column], values: dict[str, Values], rows: int
    ) -> tuple[list[str], np.ndarray]:
        return list(map(self._label, columns)), fill(columns, values, rows)

    def _label(self, column: Column) -> str:
        parts = []
        for key, level in column:
            shown = spell(self.levels[key][level]) if key in self.levels else level
            parts.append(self.syntax.variables[key].label + ("" if level is None else f"[{shown}]"))
        return ":".join(parts) or "Intercept"

    def _blocks(
        self, columns: dict[str, Values], values: dict[str, Values], rows: int
    ) -> list[Block]:
        """A block for each correlated term, and one for all of a group's other terms."""
        names: dict[frozenset[str], tuple[str, np.ndarray]] = {}
        parts: dict[tuple[frozenset[str], int], tuple[list[str], list[np.ndarray | None]]] = {}
        for position, bar in enumerate(self.syntax.bars):
            if (group := frozenset(bar.group)) not in names:
                names[group] = self._clusters(bar.group, columns)
            effects, matrix = ["Intercept"], None
            if any(bar.terms):
                effects, matrix = self._matrix(layout(bar.terms, values), values, rows)
            earlier = [e for (g, _), (known, _) in parts.items() if g == group for e in known]
            if twice := set(effects) & set(earlier):
                raise ValueError(
                    f"Group {names[group][0]!r} has the effect {twice.pop()!r} twice. "
                    "Write (0 + x | g) for a slope without an intercept."
                )
            own = position if bar.correlated and len(effects) > 1 else -1
            known, matrices = parts.setdefault((group, own), ([], []))
            known += effects
            matrices.append(matrix)
        blocks = []
        for (group, own), (effects, matrices) in parts.items():
            matrix = matrices[0]
            if len(matrices) > 1:
                matrix = np.hstack([np.ones((rows, 1)) if m is None else m for m in matrices])
            blocks.append(Block(*names[group], effects, matrix, correlated=own >= 0))
        return blocks

    def _clusters(
        self, group: tuple[str, ...], columns: dict[str, Values]
    ) -> tuple[str, np.ndarray]:
        """The group's name and each row's cluster, which is -1 if that was not fitted."""
        name = ":".join(self.syntax.variables[key].label for key in group)
        codes = []
        for key in group:
            values = evaluate(self.syntax.variables[key], columns, self.state)
            if key in self.labels:
                codes.append(_recode(factor(values), self.labels[key]))
            else:
                own, self.labels[key] = coded(values)
                codes.append(own)
        levels = [self.labels[key] for key in group]
        if len(group) == 1:
            index, clusters = codes[0], self.clusters.setdefault(name, levels[0])
        else:
            pairs = pd.MultiIndex(levels, codes, verify_integrity=False)
            if name not in self.clusters:
                present = pd.MultiIndex.from_arrays(codes).unique().sort_values()
                known = [present.get_level_values(level) for level in range(len(group))]
                self.clusters[name] = pd.MultiIndex(levels, known)
            clusters = self.clusters[name]
            index = clusters.get_indexer(pairs)
        if len(clusters) < 2:
            raise ValueError(
                f"Group {name!r} has only one level, so its variance cannot be estimated. "
                "Remove the term, or use data with several clusters."
            )
        return name, index.astype(np.int32)


def _bare_groups(syntax: Syntax) -> set[str]:
    """The columns that are groups as they stand, and nothing else."""
    bare = [key for key in syntax.groups if isinstance(syntax.variables[key].tree, ast.Name)]
    others = [*syntax.covariates, *(key for key in syntax.groups if key not in bare)]
    return set(syntax.columns(bare)) - {*syntax.columns(others), *syntax.response.columns}


def spell(level: Any) -> str:
    """A level as text. Whole numbers lose the ".0" that a missing value gives their column."""
    return str(level).removesuffix(".0") if isinstance(level, float) else str(level)


def _recode(values: pd.Categorical, levels: pd.Index) -> np.ndarray:
    """Each value's position in `levels`, or -1."""
    if values.categories is levels:
        return values.codes
    found = values.categories
    if (found.dtype.kind in "iuf") != (levels.dtype.kind in "iuf"):
        # A label read from a file is text, and the same label typed by hand is a number.
        found, levels = found.map(spell), levels.map(spell)
    return np.append(levels.get_indexer(found), -1)[values.codes]


def _weights(weights: Any, data: pd.DataFrame) -> np.ndarray:
    if isinstance(weights, str):
        require([weights], data.columns)
        weights = data[weights]
    if np.shape(weights) != (len(data),):
        raise ValueError(f"weights must be a column name or {len(data)} numbers, one for each row.")
    if isinstance(weights, pd.Series) and not weights.index.equals(data.index):
        raise ValueError("weights has another index than the data. Give a column name or an array.")
    values = convert(pd.Series(weights, data.index, name="weights"), labels=False)
    if isinstance(values, pd.Categorical):
        raise ValueError(f"weights must be numbers, but row {data.index[0]} has {values[0]!r}.")
    valid = ~((values < 0) | np.isinf(values))
    check(valid, values, data.index, "weights must be finite and not negative")
    return values.copy()
