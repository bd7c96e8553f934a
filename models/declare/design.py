"""From a data frame to arrays, in the same way for the fitted rows and for new ones."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pgmm.structure.reading import MAX_COEFFICIENTS

from ..families.family import FAMILIES, Family
from ..families.observations import Given, Observations, shares_of_trials
from ..families.weights import Meaning, argument_of, read_weights
from ..formula import random_terms
from ..formula.columns import (
    Values,
    check,
    convert,
    drop_unused,
    is_logical,
    lookalikes,
    plain_columns,
    recode,
    require,
)
from ..formula.functions import evaluate
from ..formula.known import KnownCovariance, RelatedClusters
from ..formula.matrix import Coding, Layout, TooWide
from ..formula.parser import Call, Name, Node
from ..formula.random_terms import Block, Members
from ..formula.syntax import TIME, Bar, Syntax, Term, TermCall, function_of
from ..formula.times import Clock
from ..terms.contract import TermDesign, TermRows
from .penalised import Learnt, learn_terms

LOGICAL = pd.Index([False, True])


@dataclass(frozen=True)
class Linear:
    """The arrays of one linear predictor."""

    names: list[str]
    matrix: Any  # (row, coefficient), sparse if its layout is
    offset: np.ndarray | None
    blocks: list[Block]
    terms: list[tuple[Learnt, TermDesign]]


@dataclass(frozen=True)
class Design:
    """The arrays of a model. Its predictors have the keys of the `Syntax`."""

    predictors: dict[str, Linear]
    response: Observations
    weights: np.ndarray | None


class Encoder:
    """Learns levels, clusters and transforms from the first data, and applies them to new rows.

    Attributes
    ----------
    fitted_columns
        Each column that a covariate reads, in the fitted rows.
    frequencies, trials
        Each fitted row's frequency weight, and its binomial trials, if it has them.
    """

    def __init__(
        self,
        syntax: Syntax,
        family: str,
        weights_are: Meaning | None,
        known: Mapping[str, KnownCovariance],
    ) -> None:
        self.syntax, self.family_name, self.weights_are = syntax, family, weights_are
        self.weights_column: str | None = None
        self.response_levels: pd.Index | None = None
        self.is_censored = False
        self.is_kept = np.ones(0, bool)
        self.lack_only_response = 0
        self.state: dict[Node, dict] = {}
        self.is_factor: dict[str, bool] = {}
        self.logical: set[str] = set()
        self.fitted_columns: dict[str, Values] = {}
        self.frequencies: np.ndarray | None = None
        self.trials: np.ndarray | None = None
        self.codings: dict[Node, Coding] = {}
        self.clocks: dict[Node, Clock] = {}
        self.categoricals: set[str] = set()  # the columns that were given as such
        self.layouts: dict[str | Bar, Layout] = {}
        self.groups = RelatedClusters(known)
        self.terms: dict[str, list[Learnt]] = {}
        self._first: dict[str, np.ndarray] = {}

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def first_row(self) -> pd.DataFrame:
        return pd.DataFrame(self._first)

    @property
    def copies(self) -> int:
        """How many predictors the mean has: for a categorical response, its levels but one."""
        if self.response_levels is None or not self.family.has_predictor_for_each_level:
            return 1
        return len(self.response_levels) - 1

    def learn(self, data: pd.DataFrame, weights: Any) -> tuple[Design, pd.Index, list[str]]:
        """The design of the complete rows, their index, and notes on the others."""
        syntax = self.syntax
        require(syntax.names, data.columns)
        plain, bare = plain_columns(syntax), _bare_groups(syntax)
        # A group's labels are coded later, by a quicker way than a factor's.
        columns: dict[str, Any] = {
            name: data[name] if name in bare else convert(data[name], name not in plain)
            for name in syntax.names
        }
        self.is_factor = {name: not isinstance(v, np.ndarray) for name, v in columns.items()}
        self.logical = {name for name in plain if is_logical(data[name])}
        self.categoricals = {x for x in syntax.names if data[x].dtype.name == "category"}
        self.weights_column = weights if isinstance(weights, str) else None
        weights = None if weights is None else read_weights(weights, data, self.weights_are)
        keep, notes = self._rows_to_keep(columns, weights)
        index, self.is_kept = data.index, np.broadcast_to(keep, len(data))
        if notes:
            columns = {name: values[keep] for name, values in columns.items()}
            index, weights = index[keep], None if weights is None else weights[keep]
        if not len(index) or (weights is not None and not weights.any()):
            raise ValueError(" ".join(["There are no rows to fit.", *notes]))
        columns |= {name: columns[name].astype(bool) for name in self.logical}
        self._first = {name: np.array(values.take([0])) for name, values in columns.items()}
        given = self._given(columns, index)
        if weights is not None and self.family.has_trials and _is_share(given.values, self.family):
            self.weights_are = "trials"
        response = self._response(given, weights)
        self.response_levels, self.is_censored = response.levels, response.limit is not None
        design = self._design(columns, index, response, weights, {})
        self.frequencies = weights if self.weights_are == "frequency" else None
        self.trials = response.trials
        self.fitted_columns = {x: columns[x].copy() for x in syntax.columns(syntax.covariates)}
        return design, index, notes

    def _rows_to_keep(self, columns: dict[str, Any], weights: Any) -> tuple[Any, list[str]]:
        missing = {name: np.asarray(pd.isna(values)) for name, values in columns.items()}
        if weights is not None:
            missing[self.weights_column or f"the {argument_of(self.weights_are)}"] = np.isnan(
                weights
            )
        missing = {name: rows for name, rows in missing.items() if rows.any()}
        keep, notes = np.True_, []
        if missing:
            keep = ~np.logical_or.reduce(list(missing.values()))
            own = self.syntax.columns([self.syntax.response])
            others = [rows for name, rows in missing.items() if name not in own]
            self.lack_only_response = int((~keep & ~np.logical_or.reduce(others, dtype=bool)).sum())
            where = ", ".join(f"{name} ({rows.sum()})" for name, rows in missing.items())
            notes += [
                f"Dropped {(~keep).sum()} of {keep.size} rows with missing values in {where}."
            ]
        if self.weights_are == "precision" and (empty := keep & (weights == 0)).any():
            keep = keep & ~empty
            notes += [f"Dropped {empty.sum()} of {keep.size} rows whose precision is zero."]
        return keep, notes

    def doubts(self) -> list[str]:
        """Notes on the levels and the clusters that may be misspelt."""
        levels = {x: coding.levels for x, coding in self.codings.items()} | self.groups.labels
        found = (lookalikes(x.label, each) for x, each in levels.items() if each is not None)
        return list(filter(None, found))

    def is_complete(
        self, data: pd.DataFrame, variables: list[Node], with_groups: bool
    ) -> np.ndarray:
        """Which new rows have these variables, and ``with_groups`` the groups that are given."""
        needed = self.syntax.columns(variables)
        require(needed, data.columns)
        if with_groups:
            needed += [name for name in self.syntax.columns(self.syntax.groups) if name in data]
        return data[needed].notna().all(axis=1).to_numpy()

    def apply(self, data: pd.DataFrame, given: Mapping[Node, np.ndarray]) -> Design:
        """The design of new rows, which need no response, weights or clusters.

        The values of some variables may be ``given``, in place of those in the rows.
        """
        syntax, rows = self.syntax, len(data)
        columns = self.columns(data, (x for x in syntax.covariates if x not in given))
        for name in self.is_factor.keys() - columns.keys():
            column = data[name] if name in data else pd.Series(np.nan, data.index, name=name)
            columns[name] = self._convert(column)
        weights = None if self.weights_are is None else np.ones(rows)
        if self.weights_column in data:
            weights = np.nan_to_num(
                read_weights(self.weights_column, data, self.weights_are), nan=1
            )
        has_response = not any(pd.isna(columns[x]).any() for x in syntax.columns([syntax.response]))
        if has_response and (self.weights_are != "trials" or self.weights_column in data):
            response = self._response(self._given(columns, data.index), weights)
        else:
            response = self._no_response(columns, weights, rows)
        return self._design(columns, data.index, response, weights, given)

    def columns(self, data: pd.DataFrame, variables: Iterable[Node]) -> dict[str, Values]:
        """The columns of new rows that these variables read, which must be complete."""
        require(names := self.syntax.columns(variables), data.columns)
        columns = {name: self._convert(data[name]) for name in names}
        for name, values in columns.items():
            check(~pd.isna(values), values, data.index, f"New rows need a value of {name!r}")
            if name in self.logical:
                rule = f"{name!r} must be true or false"
                check((values == 0) | (values == 1), values, data.index, rule)
                columns[name] = np.asarray(values, bool)
        return columns

    def _convert(self, column: pd.Series) -> Values:
        name = str(column.name)
        if not self.is_factor[name] and isinstance(column.dtype, pd.CategoricalDtype):
            column = column.astype(object)
        values = convert(column, self.is_factor[name])
        if isinstance(values, pd.Categorical) and not self.is_factor[name]:
            raise ValueError(f"Column {name!r} held numbers when the model was made, not text.")
        return values

    def _given(self, columns: dict[str, Values], index: pd.Index) -> Given:
        variable, advice = self.syntax.response, None
        if "zero" not in self.syntax.predictors:
            advice = " (zeros need a hurdle, as with zero='~ 1')" if self.family.zeros else ""
        values, function = evaluate(variable, columns, self.state), function_of(variable)
        if not isinstance(values, pd.Categorical):
            values = values.astype(float, copy=False)
        levels = self.response_levels
        return Given(self.family_name, variable.label, function, values, index, levels, advice)

    def _response(self, given: Given, weights: Any) -> Observations:
        if self.weights_are == "trials":
            return shares_of_trials(given, weights)
        return self.family.read(given)

    def _no_response(self, columns: dict[str, Any], weights: Any, rows: int) -> Observations:
        """Ones. The trials are n in ``cbind(y, n - y)`` or the weights if given, and else 1."""
        variable, trials = self.syntax.response, None
        if self.family.has_trials:
            trials = weights if self.weights_are == "trials" else np.ones(rows)
            if function_of(variable) == "cbind":
                filled = {x: np.nan_to_num(columns[x]) for x in self.syntax.columns([variable])}
                trials = evaluate(variable, filled, self.state).sum(axis=1)
            trials = np.maximum(np.rint(trials), 1).astype(np.int64)
        y = np.ones(rows, float if self.family.is_continuous else np.int64)
        return Observations(y, trials, np.full(rows, np.inf) if self.is_censored else None)

    def _design(
        self,
        columns: dict[str, Values],
        index: pd.Index,
        response: Observations,
        weights: Any,
        given: Mapping[Node, np.ndarray],
    ) -> Design:
        syntax = self.syntax
        values = {x: self.covariate(x, columns, index) for x in syntax.covariates if x not in given}
        values |= given
        labels = {x: evaluate(x, columns, self.state) for x in syntax.groups}
        for variable in labels.keys() - self.groups.labels.keys():  # not yet fitted
            if not isinstance(variable, Name):
                rule = f"The group {variable.label!r} must have a label"
                check(~pd.isna(labels[variable]), labels[variable], index, rule)
        groups = dict.fromkeys(group for x in syntax.predictors.values() for group in x.groups)
        clusters = {group: self.groups.index(group, labels) for group in groups}
        if not self.layouts:
            self._choose_series(clusters)
            self._lay_out()
        frequencies = weights if self.weights_are == "frequency" else None

        def rows_of(call: TermCall) -> TermRows:
            group, cluster, _ = clusters.get(call.group, (None, None, None))
            fitted = self.groups.clusters[group] if group else None
            return TermRows(values, self.codings, group, fitted, cluster, frequencies, self.clocks)

        predictors = {}
        for part, predictor in self.syntax.predictors.items():
            blocks = [x for bar in predictor.bars for x in self._blocks(bar, values, clusters)]
            matrix = self.fixed_matrix(part, values, len(index), self.layouts[part].is_sparse)
            names = self.layouts[part].names[self.hidden_columns(part) :]
            blocks = random_terms.merge(blocks, self.copies)
            if part in self.terms:
                terms = [(each, each.design(rows_of(each.call))) for each in self.terms[part]]
            else:
                has_cutpoints = bool(self.hidden_columns(part))
                terms = learn_terms(predictor.calls, rows_of, matrix, has_cutpoints)
                self.terms[part] = [each for each, _ in terms]
            predictors[part] = Linear(names, matrix, self.offset(part, values), blocks, terms)
        return Design(predictors, response, None if self.weights_are == "trials" else weights)

    def _choose_series(self, clusters: Mapping[Term, Members]) -> None:
        """Make penalised terms of the long series. No other term may have only one cluster."""

        def is_long(bar: Bar) -> bool:
            times = len(self.clocks[bar.time].times) * self.copies if bar.time else 0
            count = len(self.groups.clusters[clusters[bar.group].group])
            return random_terms.is_sparse_series(bar, times, count)

        predictors = {}
        for part, whole in self.syntax.predictors.items():
            predictors[part] = predictor = whole.with_series(list(filter(is_long, whole.bars)))
            self.groups.check_terms(predictor)
            others = [call.group for call in predictor.calls if call.function not in ("ar1", "ou")]
            for group in filter(None, [*(bar.group for bar in predictor.bars), *others]):
                self.groups.check_several(clusters[group].group)
        self.syntax = replace(self.syntax, predictors=predictors)

    def _blocks(
        self, bar: Bar, values: Mapping[Node, np.ndarray], clusters: Mapping[Term, Members]
    ) -> Iterator[Block]:
        """A random term's block, or one for each level of its ``by``."""
        groups = [clusters[bar.group]]
        if bar.by:
            groups = self.groups.split(groups[0], self.codings[bar.by], values[bar.by])
        for rows in groups:
            if bar.time:
                count, clock = len(self.groups.clusters[rows.group]), self.clocks[bar.time]
                times = values[bar.time]
                yield random_terms.block_of_times(bar, clock, times, rows, count, self.copies)
            else:
                yield random_terms.block_of(bar, self.layouts[bar], values, rows)

    def hidden_columns(self, part: str) -> int:
        """Cutpoints stand for the intercept, so factors are coded as if there were one."""
        return int(part == "mean" and self.family.is_ordinal)

    def fixed_matrix(
        self, part: str, values: dict[Node, np.ndarray], rows: int, is_sparse: bool
    ) -> Any:
        layout, hidden = self.layouts[part], self.hidden_columns(part)
        if is_sparse:
            return layout.sparse(values, rows)[:, hidden:]
        return np.ascontiguousarray(layout.matrix(values, rows)[:, hidden:])

    def offset(self, part: str, values: dict[Node, np.ndarray]) -> np.ndarray | None:
        offsets = self.syntax.predictors[part].offsets
        for variable in offsets:
            coding = self.codings[variable]
            if coding.width or (coding.levels is not None and not coding.is_logical):
                raise ValueError(f"{variable.label!r} must be one column of numbers.")
        return np.sum([values[x] for x in offsets], axis=0, dtype=float) if offsets else None

    def _lay_out(self) -> None:
        """Choose the columns of each matrix, and refuse one that is too wide before it is made."""
        for part, predictor in self.syntax.predictors.items():
            terms = predictor.fixed
            if self.hidden_columns(part):
                terms = ((), *filter(None, terms))
            try:
                self.layouts[part] = Layout(terms, self.codings, MAX_COEFFICIENTS // self.copies)
            except TooWide as error:
                name, count = error.args
                raise ValueError(
                    f"With {name!r} the formula has at least {count * self.copies:,} coefficients, "
                    f"and the limit is {MAX_COEFFICIENTS:,}. Make a factor with so many levels a "
                    f"group, as in (1 | {name})."
                ) from None
            for bar in predictor.bars:
                most = random_terms.most_effects(bar) or MAX_COEFFICIENTS
                if bar.time:
                    random_terms.check_times(bar, len(self.clocks[bar.time].times) * self.copies)
                    continue
                try:
                    self.layouts[bar] = Layout(bar.terms, self.codings, most // self.copies)
                except TooWide as error:
                    name, count = error.args
                    group = ":".join(x.label for x in bar.group)
                    raise ValueError(
                        f"{bar.label!r} gives each cluster {count * self.copies:,} effects, and "
                        f"the limit is {most}. If {name!r} has so many levels, let them share a "
                        f"variance, as in (1 | {group}) + (1 | {group}:{name})."
                    ) from None

    def covariate(self, variable: Node, columns: dict[str, Values], index: pd.Index) -> np.ndarray:
        """A variable's numbers, or the codes of its levels."""
        if function_of(variable) == TIME:
            return self._times(variable, columns, index)
        values, label = evaluate(variable, columns, self.state), variable.label
        if isinstance(values, pd.Categorical):
            check(values.codes >= 0, values, index, f"{label!r} must have a level")
        if variable not in self.codings:
            self.codings[variable] = self._coding(variable, values)
        if not isinstance(values, pd.Categorical):
            check(np.isfinite(values), values, index, f"{label!r} must be finite")
            return values.astype(np.int8) if values.dtype == bool else values
        levels = self.codings[variable].levels
        assert levels is not None
        codes = recode(values, levels)
        if (codes < 0).any():
            rule = f"{label!r} must be one of the fitted levels {levels.tolist()}"
            check(codes >= 0, values, index, rule)
        return codes

    def _times(self, variable: Node, columns: dict[str, Values], index: pd.Index) -> np.ndarray:
        assert isinstance(variable, Call)
        values = evaluate(variable.arguments[0], columns, self.state)
        if variable not in self.clocks:
            check(~pd.isna(values), values, index, f"{variable.label!r} must have a value")
            self.clocks[variable] = Clock.of(variable, values, self.categoricals)
            self.codings[variable] = Coding(variable.label)
        times = self.clocks[variable].read(values)
        rule = f"{variable.label!r} must be a time like {self.clocks[variable].labels[0]}"
        check(np.isfinite(times), values, index, rule)
        return times

    def _coding(self, variable: Node, values: Values) -> Coding:
        coding = Coding(variable.label)
        if not isinstance(values, pd.Categorical):
            if values.ndim > 1:
                return replace(coding, width=values.shape[1])
            return (
                replace(coding, levels=LOGICAL, is_logical=True) if values.dtype == bool else coding
            )
        levels = drop_unused(values).categories
        if len(levels) < 2:
            raise ValueError(f"{variable.label!r} has only the level {levels[0]!r}. Remove it.")
        contrast = self.state.get(variable, {}).get("contrast", "treatment")
        return replace(coding, levels=levels, contrast=contrast, is_ordered=bool(values.ordered))


def _is_share(values: Values, family: Family) -> bool:
    """Whether a weighted binomial response is a proportion of trials.

    For a plain binomial whose proportions are all 0 or 1, frequencies give the same likelihood.
    """
    if isinstance(values, pd.Categorical) or values.ndim > 1:
        return False
    return bool(family.parameters) or bool((values % 1).any())


def _bare_groups(syntax: Syntax) -> set[str]:
    """The columns that are groups as they stand, and nothing else."""
    bare = [x for x in syntax.groups if isinstance(x, Name)]
    others = [syntax.response, *syntax.covariates, *(x for x in syntax.groups if x not in bare)]
    return set(syntax.columns(bare)) - set(syntax.columns(others))
