"""The fitted covariates, and the values at which a reference grid holds each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..formula.columns import label_uses
from ..formula.parser import Node
from .design import Encoder


@dataclass(frozen=True)
class Axis:
    """The ``values`` of a column in a reference grid, and their ``labels`` in a table.

    ``codes`` has the place among them of each fitted row. A number held at its mean has none.
    """

    values: pd.Index
    labels: pd.Index
    codes: np.ndarray | None = None


class Covariates:
    """A *variable* is what a term multiplies, such as ``log(dose)``, and it reads *columns*."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._syntax = encoder, encoder.syntax

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The columns that any term reads, in the fitted rows."""
        count = len(self.frequencies)
        return pd.DataFrame(self._encoder.fitted_columns, pd.RangeIndex(count), copy=False)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """How many observations each fitted row stands for."""
        found = self._encoder.frequencies
        return np.ones(int(self._encoder.is_kept.sum())) if found is None else found

    @property
    def weights(self) -> np.ndarray:
        """Each row's weight in an average over the data. A binomial row counts for its trials."""
        return self.frequencies * (1 if self._encoder.trials is None else self._encoder.trials)

    def in_part(self, part: str) -> list[Node]:
        """The variables of one predictor's fixed terms, offsets and smooths."""
        if (predictor := self._syntax.predictors.get(part)) is None:
            return []
        smooths = (call.covariates for call in predictor.calls if call.is_in_mean)
        terms = [*predictor.fixed, predictor.offsets, *smooths]
        return list(dict.fromkeys(variable for term in terms for variable in term))

    @cached_property
    def fixed(self) -> list[Node]:
        """Those of all predictors."""
        found = (x for part in self._syntax.predictors for x in self.in_part(part))
        return list(dict.fromkeys(found))

    @cached_property
    def random(self) -> list[Node]:
        """The variables that only the clusters' effects multiply."""
        return [x for x in self._syntax.covariates if x not in self.fixed]

    def columns(self, variables: Iterable[Node]) -> list[str]:
        return self._syntax.columns(variables)

    def is_factor(self, variable: Node) -> bool:
        return self._encoder.codings[variable].levels is not None

    def labels(self, variables: Iterable[Node]) -> list[str]:
        """The columns whose every value these variables take for a level, as ``factor`` does."""
        return list(dict.fromkeys(use.name for use in label_uses(variables)))

    def is_number(self, name: str) -> bool:
        """Whether the fixed terms, or else the random ones, can take any value of a column."""
        variables = self.fixed if name in self.columns(self.fixed) else self.random
        return self.rows[name].dtype.kind == "f" and name not in self.labels(variables)

    def values(self, variables: Iterable[Node], frame: pd.DataFrame) -> dict[Node, np.ndarray]:
        """Their numbers, or the codes of their levels, in new rows."""
        variables = list(variables)
        columns = self._encoder.columns(frame, variables)
        return {x: self._encoder.covariate(x, columns, frame.index) for x in variables}

    def without_slopes(self, count: int) -> dict[Node, np.ndarray]:
        """Values of the `random` variables for so many rows whose effects play no part."""
        first = self.values(self.random, self.rows[:1])
        return {x: values.repeat(count, axis=0) for x, values in first.items()}

    def axes(self, with_slopes: bool) -> dict[str, Axis]:
        """Those of the fixed terms' columns, and ``with_slopes`` of the random terms' too."""
        found = {name: self._axis(name, self.fixed) for name in self.columns(self.fixed)}
        others = [x for x in self.columns(self.random) if with_slopes and x not in found]
        return found | {name: self._axis(name, self.random) for name in others}

    def _axis(self, name: str, variables: Iterable[Node]) -> Axis:
        """That of a column, by the way in which these variables read it.

        A factor has its levels, and so has a number with two values. A number that is only cut
        into classes has one value in each class. Any other is held at its mean.
        """
        column, uses = self.rows[name], [x for x in variables if name in self.columns([x])]
        if isinstance(column.dtype, pd.CategoricalDtype):
            used = column.cat.remove_unused_categories().cat
            levels = used.categories.rename(name)
            return Axis(levels, levels, used.codes.to_numpy())
        numbers = column.to_numpy()
        has_two_values = ((numbers == numbers.min()) | (numbers == numbers.max())).all()
        if has_two_values or name in self.labels(uses):
            codes, values = pd.factorize(numbers, sort=True)
            levels = pd.Index(values, name=name)
            return Axis(levels, levels, codes)
        if all(self.is_factor(x) and self.columns([x]) == [name] for x in uses):
            return self._classes(name, uses)
        mean = pd.Index([np.average(numbers, weights=self.frequencies)], name=name)
        return Axis(mean, mean)

    def _classes(self, name: str, factors: list[Node]) -> Axis:
        codes = pd.DataFrame(list(self.values(factors, self.rows).values())).T
        classes = codes.groupby(list(codes)).ngroup().to_numpy()
        first = np.unique(classes, return_index=True)[1]
        values = pd.Index(self.rows[name].to_numpy()[first], name=name)
        names = [self._encoder.codings[x].levels[codes[i][first]] for i, x in enumerate(factors)]  # type: ignore[index]
        labels = (
            names[0]
            if len(names) == 1
            else [" ".join(map(str, x)) for x in zip(*names, strict=True)]
        )
        return Axis(values, pd.Index(labels, name=name), classes)

    def nesting(self, axes: Mapping[str, Axis]) -> dict[str, list[str]]:
        """For each factor, the others within whose levels it has levels of its own.

        That is so if each of its levels occurs with only one of the other's, if it has no term
        without the other, or if ``interaction()`` joins them.
        """
        in_factors = self.columns(x for x in self.fixed if self.is_factor(x))
        codes = {x: a.codes for x, a in axes.items() if x in in_factors and a.codes is not None}
        terms = [term for part in self._syntax.predictors.values() for term in part.fixed]
        read = [set(self.columns(term)) for term in terms]
        joined = [self.columns([x]) for x in self.fixed if self.is_factor(x)]

        def is_within(inner: str, outer: str) -> bool:
            size, count = len(axes[outer].values), len(axes[inner].values)
            pairs = codes[inner].astype(np.int64) * size + codes[outer]
            has_no_margin = all(outer in term for term in read if inner in term)
            is_in_terms = any(inner in term for term in read)
            return (has_no_margin and is_in_terms) or len(pd.unique(pairs)) == count

        def is_nested(inner: str, outer: str) -> bool:
            if is_within(inner, outer) != is_within(outer, inner):
                return is_within(inner, outer)
            return any(inner in x and outer in x[: x.index(inner)] for x in joined)

        return {x: [other for other in codes if other != x and is_nested(x, other)] for x in codes}

    def is_time(self, name: str) -> bool:
        """Whether a factor's levels are known to have an order."""
        column = self.rows[name]
        return bool(getattr(column.dtype, "ordered", False)) or name in self.columns(
            self._encoder.clocks
        )
