"""Find how the effects load on a density's linear predictors, however the model spells them.

The *random part* of a predictor is a sum of ``effect * covariate * loading``, in which a covariate
holds only data and a loading only parameters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pgmm.algebra.calculus import derivative, is_affine, rebuild, substitute
from pgmm.algebra.expression import (
    ONE,
    ZERO,
    Expr,
    constant,
    factors,
    linear,
    product,
    scaled,
    summands,
    symbol,
    variable,
    walk,
)
from pgmm.structure.tracing.arrays import Arrays, Column, columns

MAX_CHOICES = 64  # loadings that the rows choose among, each of which becomes a covariate

type Loadings = dict[Expr, Expr]  # by covariate
type RandomPart = dict[Column, Loadings]  # by effect


class _NotSeparable(Exception):
    """A loading mixes data and parameters, as ``exp(rate * time)`` does."""


@dataclass(frozen=True)
class Predictors:
    """A density as ``outer``, in which the symbol ``random k`` stands for ``parts[k]``.

    Attributes
    ----------
    fixed
        What is added to the random parts, where that is all that a predictor holds.
    scaling
        The parameters that multiply an effect, by their indices.
    """

    outer: Expr
    parts: tuple[RandomPart, ...]
    fixed: tuple[Expr, ...]
    scaling: frozenset[int]


def find_predictors(density: Expr, is_standard: Callable[[Column], bool]) -> Predictors:
    """Take out the random parts. Only the effects that are free of location and scale count."""
    effects = {c for c in columns(density) if c.kind == "effect" and is_standard(c)}
    finder = _Finder(density, effects)
    outer = finder.rewrite(density)
    return Predictors(outer, tuple(finder.parts), tuple(finder.fixed), frozenset(finder.scaling))


def parameters_in(x: Expr) -> set[int]:
    """The indices of the parameters that an expression depends on, through its columns too."""
    found = {leaf.index for leaf in x.symbols if leaf.kind == "theta"}
    return found.union(*(parameters_in(c) for column in columns(x) for c in column.coefficients))


class _Finder:
    def __init__(self, density: Expr, effects: set[Column]) -> None:
        self.effects, self.arrays = effects, Arrays()
        self.parts: list[RandomPart] = []
        self.fixed: list[Expr] = []
        self.scaling: set[int] = set()
        self._done: dict[Expr, Expr] = {}
        # What functions are applied to. A multiple of one, such as y * eta, is no new predictor.
        self._arguments = {
            self._core(argument)
            for x in walk([density])
            if x.op != "sum" and not is_affine(x, "effect")
            for argument in x.args
            if self._is_linear(argument)
        }

    def _is_linear(self, x: Expr) -> bool:
        return not self.effects.isdisjoint(x.symbols) and is_affine(x, "effect")

    def _without_effects(self, x: Expr) -> Expr:
        return substitute(x, {variable(effect): ZERO for effect in self.effects})

    def _core(self, x: Expr) -> Expr:
        """A linear expression without the factors that multiply its fixed part as well."""
        x = scaled(x)[1]
        if x.op == "product" and self._without_effects(x) is not ZERO:
            return self._core(next(base for base in x.args if "effect" in base.kinds))
        return x

    def _is_multiple(self, x: Expr) -> bool:
        """Whether it multiplies a known predictor, shifted or not, as a gamma's shape does."""
        if (core := self._core(x)) in self._arguments:
            return True
        has_factor = core is not scaled(x)[1]
        return has_factor and self._random_part(core) in map(self._random_part, self._arguments)

    def _random_part(self, x: Expr) -> Expr:
        return scaled(x - self._without_effects(x))[1]

    def rewrite(self, x: Expr) -> Expr:
        if x not in self._done:
            self._done[x] = self._rewrite(x)
        return self._done[x]

    def _rewrite(self, x: Expr) -> Expr:
        if self.effects.isdisjoint(x.symbols):
            return x
        if self._is_linear(x):
            if x.op == "switch" or self._core(x) is not scaled(x)[1]:
                return self._rewrite_arguments(x)
            self.fixed.append(self._without_effects(x))
            return self._split(x)
        if x.op != "sum":
            return self._rewrite_arguments(x)
        # A predictor that is added to other things has dissolved into their sum.
        dissolved = linear(
            (term, weight)
            for term, weight in summands(x)
            if self._is_linear(term) and not self._is_multiple(term)
        )
        rest = x - dissolved
        return self._split(dissolved) + (
            self._rewrite_arguments(rest) if rest.op == "sum" else self.rewrite(rest)
        )

    def _rewrite_arguments(self, x: Expr) -> Expr:
        return rebuild(x, [self.rewrite(argument) for argument in x.args])

    def _split(self, x: Expr) -> Expr:
        """A linear expression as its fixed part, plus a multiple of a ``random`` symbol."""
        slopes = {c: derivative(x, variable(c)) for c in columns(x) if c in self.effects}
        scaling = set[int]().union(*map(parameters_in, slopes.values()))
        try:
            part = {c: found for c, slope in slopes.items() if (found := self._separate(slope))}
        except _NotSeparable:
            # The parameters of a curve whose height is random belong to the mean.
            self.scaling |= scaling - parameters_in(self._without_effects(x))
            return x
        self.scaling |= scaling
        if not part:
            return x
        first = next(iter(part.values()))
        number = scaled(first[min(first, key=lambda covariate: covariate.rank)])[0]
        part = {
            effect: {covariate: loading / number for covariate, loading in loadings.items()}
            for effect, loadings in part.items()
        }
        if part not in self.parts:
            self.parts.append(part)
        return self._without_effects(x) + number * symbol("random", self.parts.index(part))

    def _separate(self, x: Expr) -> Loadings:
        """``x`` as a sum of covariates times loadings."""
        found: Loadings = defaultdict(lambda: ZERO)
        for covariate, loading in self._products(x):
            number, covariate = scaled(covariate)
            found[covariate] += number * loading
        return {covariate: loading for covariate, loading in found.items() if loading is not ZERO}

    def _products(self, x: Expr) -> Iterator[tuple[Expr, Expr]]:
        if x.kinds <= {"theta"}:
            yield ONE, x
        elif x.kinds == {"data"}:
            yield x, ONE
        elif x.kinds <= {"theta", "choice"}:
            yield from self._choices(x)
        elif x.op == "symbol" and x.value.matrix.shape[1] <= MAX_CHOICES:
            design = x.value
            matrix = design.matrix if design.array is None else design.matrix[design.array]
            for values, coefficient in zip(matrix.T, design.coefficients, strict=True):
                yield self._data(values), coefficient
        elif x.op == "sum":
            yield ONE, constant(x.value[1])
            for term, weight in summands(x):
                yield from ((c, weight * loading) for c, loading in self._products(term))
        elif x.op == "switch" and x.args[0].kinds == {"data"}:
            holds = rebuild(x, [x.args[0], ONE, ZERO])
            for mask, branch in zip((holds, 1 - holds), x.args[1:], strict=True):
                yield from ((mask * c, loading) for c, loading in self._products(branch))
        elif x.op == "product":
            yield from self._multiplied_out(x)
        else:
            raise _NotSeparable

    def _multiplied_out(self, x: Expr) -> Iterator[tuple[Expr, Expr]]:
        data = product((base, power) for base, power in factors(x) if base.kinds == {"data"})
        shared = product((base, power) for base, power in factors(x) if base.kinds == {"theta"})
        if data is ONE and shared is ONE:
            raise _NotSeparable
        for covariate, loading in self._products(x / data / shared):
            yield data * covariate, shared * loading

    def _choices(self, x: Expr) -> Iterator[tuple[Expr, Expr]]:
        """An indicator for each combination of parameters that the rows choose."""
        chosen = columns(x)
        picks, which = np.unique([c.array for c in chosen], axis=1, return_inverse=True)
        if picks.shape[1] > MAX_CHOICES:
            raise _NotSeparable
        for i, pick in enumerate(picks.T):
            values = {variable(c): c.coefficients[at] for c, at in zip(chosen, pick, strict=True)}
            yield self._data(1.0 * (which.ravel() == i)), substitute(x, values)

    def _data(self, values: np.ndarray) -> Expr:
        return self.arrays.column("data", values)


def linear_parameters(x: Expr) -> set[int]:
    """The parameters in which a predictor's fixed part is linear, whatever the others are."""
    parts = [x, *(c for column in columns(x) for c in column.coefficients)]
    found = parameters_in(x)
    for column in columns(x):
        if column.coefficients and parameters_in(derivative(x, variable(column))):
            found -= parameters_in(variable(column))
    for part in parts:
        for leaf in (leaf for leaf in part.symbols if leaf.kind == "theta"):
            if parameters_in(derivative(part, variable(leaf))):
                found.discard(leaf.index)
    return found
