"""Turn traced densities into terms, the inputs that they share, and the parameters' roles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import is_affine, rebuild, substitute, transform
from pgmm.algebra.expression import (
    ONE,
    ZERO,
    Expr,
    factors,
    intercept,
    linear,
    product,
    scaled,
    summands,
    symbol,
    walk,
)
from pgmm.algebra.functions import stable_gamma, switch, without_complements
from pgmm.precision.base import Precision
from pgmm.structure.sparsity import WIDE, dense, is_sparse_enough, side_by_side
from pgmm.structure.terms.blocks import Block, BlockBuilder
from pgmm.structure.terms.hidden_intercept import centred, mean_row, measured_from
from pgmm.structure.terms.inputs import Inputs
from pgmm.structure.terms.loadings import (
    Predictors,
    find_predictors,
    linear_parameters,
    parameters_in,
)
from pgmm.structure.terms.prior import Prior
from pgmm.structure.terms.term import CONSTANT, Design, FreeColumn, Term, data_values
from pgmm.structure.terms.whitening import balanced, loses_digits, regressors, whiten
from pgmm.structure.tracing.arrays import FIELDS_START, Column, columns
from pgmm.structure.tracing.bases import Basis
from pgmm.structure.tracing.fields import Field, Fields
from pgmm.structure.variables import Vector


@dataclass(frozen=True)
class Reading:
    """What the densities say of a model. `Structure` describes these fields."""

    terms: tuple[Term, ...]
    inputs: Inputs
    blocks: tuple[Block, ...]
    fields: Fields | None
    priors: tuple[Prior, ...]
    aliased: tuple[int, ...]
    is_coefficient: np.ndarray
    is_covariance: np.ndarray


@dataclass(frozen=True)
class _Density:
    source: str
    role: str
    size: int
    positions: np.ndarray | None
    predictors: Predictors
    linear: Predictors  # the same, with any effect counted, which shows the parameters' roles


def _is_data(x: Expr) -> bool:
    return x.kinds <= {"data"}


def _stable_sum(x: Expr) -> Expr:
    return stable_gamma(without_complements(x), _is_data) if x.op == "sum" else x


def _support_apart(x: Expr) -> Expr:
    """A density that is zero for some values of the data, as one that is not plus a constant."""
    if x.op != "switch" or not _is_data(x.args[0]):
        return x
    condition, yes, no = x.args
    if yes.high == -np.inf:
        return _support_apart(no) + switch(condition, yes, 0)
    return _support_apart(yes) + switch(condition, 0, no) if no.high == -np.inf else x


class TermBuilder:
    """Collects the densities of a model.

    Parameters
    ----------
    is_untransformed
        Whether each parameter is untransformed, so that it can be a regression coefficient.
    effects, is_standard
        The effects' layout, and whether each is free of location and scale.
    """

    def __init__(
        self, is_untransformed: np.ndarray, effects: Vector, is_standard: np.ndarray
    ) -> None:
        self.is_untransformed, self.effects = is_untransformed, effects
        self.is_standard = is_standard
        self._densities: list[_Density] = []
        self._entries: list[Expr] = []
        self._scalars: dict[Expr, Expr] = {}
        self._fields: dict[Field | Basis, int] = {}  # the index of each one's first element
        self._priors: dict[str, Prior] = {}
        self._in_priors: set[int] = set()  # the parameters on which their precisions depend

    def add_prior(
        self, name: str, precision: Precision, effects: np.ndarray, parameters: Sequence[Expr]
    ) -> None:
        inputs = np.array([self.scalar(x).value.index for x in parameters], int)
        self._priors[name] = Prior(name, precision, effects, inputs)
        self._in_priors.update(*map(parameters_in, parameters))

    def add(
        self, source: str, role: str, piece: Expr, size: int, positions: np.ndarray | None
    ) -> None:
        if piece is ZERO or not size:
            return
        if role == "prior" and source in self._priors and _is_data(piece):
            prior, total = self._priors[source], np.broadcast_to(data_values(piece), size).sum()
            self._priors[source] = replace(prior, constant=prior.constant + total)
            return
        piece = _support_apart(piece)
        # Sums go first, so that two gamma functions are seen together before either is opened.
        (piece,) = transform([piece], _stable_sum)
        (piece,) = transform([piece], lambda x: stable_gamma(x, _is_data))

        def is_loaded(effect: Column) -> bool:
            if role == "prior" or isinstance(effect.matrix, Field):
                return False
            return self.is_standard[(effect.matrix.sources if effect.matrix else effect.array)[0]]

        predictors = linear = find_predictors(piece, is_loaded)
        if role != "prior" and not all(is_loaded(c) for c in columns(piece) if c.kind == "effect"):
            linear = find_predictors(piece, lambda effect: True)
        self._densities.append(_Density(source, role, size, positions, predictors, linear))

    def indices(self, effect: Column) -> np.ndarray:
        """Each row's effect. The elements of fields are numbered on from the last effect."""
        if effect.matrix is None:
            return effect.array
        end = self.effects.size + sum(field.size for field in self._fields)
        return effect.array - FIELDS_START + self._fields.setdefault(effect.matrix, end)

    def _with_fields(self, terms: list[Term]) -> tuple[list[Term], Fields | None]:
        if not self._fields:
            return terms, None
        inputs = (
            np.array([self.scalar(symbol("theta", int(j))).value.index for j in f.parameters], int)
            for f in self._fields
        )
        fields, size = Fields(tuple(self._fields), tuple(inputs)), self.effects.size
        return [
            replace(term, fields=fields) if any(e[0] >= size for e in term.effects) else term
            for term in terms
        ], fields

    def scalar(self, x: Expr) -> Expr:
        """The ``input`` symbol for an expression in the parameters."""
        return self._scalars.setdefault(self._in_parameters(x), symbol("input", len(self._scalars)))

    def _in_parameters(self, x: Expr) -> Expr:
        return self._entries[x.value.index] if x.kinds == {"entry"} else x

    def is_combination(self, x: Expr) -> bool:
        """Whether ``x`` is a linear combination of untransformed parameters."""
        return not intercept(x) and all(
            t.op == "symbol" and t.value.kind == "theta" and self.is_untransformed[t.value.index]
            for t, _ in summands(x)
        )

    def weights(self, coefficients: Sequence[Expr]) -> np.ndarray:
        """Linear ``coefficients`` as a matrix, (coefficient, parameter)."""
        matrix = np.zeros((len(coefficients), len(self.is_untransformed)))
        for row, x in zip(matrix, coefficients, strict=True):
            for term, weight in summands(x):
                row[term.value.index] = weight
        return matrix

    @staticmethod
    def combinations(weights: sparse.csr_array) -> tuple[Expr, ...]:
        """The inverse of `weights`."""
        rows = (slice(*ends) for ends in pairwise(weights.indptr))
        terms, numbers = (
            [symbol("theta", j) for j in weights.indices.tolist()],
            weights.data.tolist(),
        )
        return tuple(linear(zip(terms[at], numbers[at], strict=True)) for at in rows)

    def finish(self, basis: np.ndarray | None = None, intercept: int | None = None) -> Reading:
        """By default the regression coefficients get the ``basis`` that whitens their designs.

        ``intercept`` is the model's `hidden_intercept`, if it has one.
        """
        blocks = BlockBuilder([each.predictors.parts for each in self._densities], self.effects)
        self._entries, size = blocks.entries, len(self.is_untransformed)
        splitters = [_Splitter(self, each.size) for each in self._densities]
        terms, fields = self._with_fields(
            list(map(_term, self._densities, blocks.random, splitters))
        )
        mean = np.zeros(size) if intercept is None else _centre_regressions(splitters)
        pairs = [p for s in splitters for p in zip(s.designs, s.coefficients, strict=True)]
        regressions = [design for design, coefficients in pairs if coefficients is None]
        is_regressor = regressors(regressions, size)
        basis, aliased = whiten(regressions, size) if basis is None else (basis, [])

        # The inputs are the scalars, then the runs that other designs multiply, then those of the
        # sparse regressions, which whitening would fill in, and then the whitened coefficients.
        expressions, starts = list(self._scalars), dict[tuple[Expr, ...], int]()

        def start_of(coefficients: tuple[Expr, ...]) -> int:
            if coefficients not in starts:
                starts[coefficients] = len(expressions)
                expressions.extend(coefficients)
            return starts[coefficients]

        for _, coefficients in pairs:
            if coefficients is not None:
                start_of(coefficients)
        others = len(expressions)
        sparse_starts = {
            design: start_of(self.combinations(design.mixing))
            for design in regressions
            if design.is_sparse and not loses_digits(design, basis)
        }
        whitened = [design for design in regressions if design not in sparse_starts]
        is_whitened = basis[regressors(whitened, size)].any(axis=0)

        def place(design: Design, coefficients: tuple[Expr, ...] | None) -> Design:
            if coefficients is not None:
                return replace(design, start=starts[coefficients])
            if design in sparse_starts:
                return Design.of(design.blocks[0], sparse_starts[design])
            mixing = design.mixing @ basis[:, is_whitened]
            first, last = np.flatnonzero(mixing.any(axis=0))[[0, -1]] if mixing.any() else (0, -1)
            blocks = tuple(map(dense, design.blocks))
            return Design(blocks, mixing[:, first : last + 1], len(expressions) + first)

        places = {x: i for i, x in enumerate(expressions)}
        entries = [
            places.get(symbol("entry", i), places.get(x)) for i, x in enumerate(self._entries)
        ]
        inputs = Inputs(
            basis,
            list(map(self._in_parameters, expressions)),
            np.flatnonzero(is_whitened),
            len(self._scalars),
        )
        is_covariance, is_linear = self._roles()
        return Reading(
            terms=tuple(
                replace(term, designs=tuple(map(place, splitter.designs, splitter.coefficients)))
                for term, splitter in zip(terms, splitters, strict=True)
            ),
            inputs=inputs if intercept is None else measured_from(mean, intercept, inputs),
            fields=fields,
            priors=tuple(self._priors.values()),
            blocks=tuple(
                replace(b, entries=np.array([*entries, -1])[b.entries]) for b in blocks.blocks
            ),
            # A column may be a combination of others while its coefficient acts elsewhere too.
            aliased=tuple(j for j in aliased if not inputs.reaches_expressions(j, others)),
            is_coefficient=(is_regressor | is_linear) & ~is_covariance,
            is_covariance=is_covariance,
        )

    def _roles(self) -> tuple[np.ndarray, np.ndarray]:
        """Which parameters shape the effects' distribution, and which a predictor is linear in."""
        is_covariance, is_linear = np.zeros((2, len(self.is_untransformed)), bool)
        for density in self._densities:
            predictors = density.linear
            own = parameters_in(predictors.outer) if density.role == "prior" else predictors.scaling
            is_covariance[list(own)] = True
            for fixed in predictors.fixed:
                is_linear[list(linear_parameters(fixed))] = True
        is_covariance[list(self._in_priors)] = True
        for field in self._fields:
            is_covariance[field.scaling()] = True
        return is_covariance, is_linear


def _centre_regressions(splitters: Sequence[_Splitter]) -> np.ndarray:
    """Take their mean row off all of them, and return it."""
    places = [(s, i) for s in splitters for i, x in enumerate(s.coefficients) if x is None]
    mean = mean_row([split.designs[i] for split, i in places])
    for split, i in places:
        split.designs[i] = centred(split.designs[i], mean)
    return mean


def _term(density: _Density, random: Sequence[Expr], split: _Splitter) -> Term:
    whole = density.predictors.outer
    fixed = linear([(t, c) for t, c in summands(whole) if _is_data(t)], intercept(whole))
    outer = split(linear((t, c) for t, c in summands(whole) if not _is_data(t)))
    parts = {symbol("random", k): split(x) for k, x in enumerate(random)}
    data = {**dict(enumerate(split.data)), CONSTANT: fixed}
    return Term(
        source=density.source,
        role=density.role,
        size=density.size,
        density=substitute(outer, parts),
        effects=tuple(split.effects),
        columns=tuple(split.columns),
        designs=tuple(split.designs),
        constant=fixed.value if fixed.op == "constant" else np.asarray(data_values(fixed), float),
        positions=density.positions,
        outer=outer,
        random=tuple(parts.values()),
        free={j: x for j, x in data.items() if any(type(c) is FreeColumn for c in x.symbols)},
    )


class _Splitter:
    """Splits one traced expression into what the kernel computes and what it is given."""

    def __init__(self, builder: TermBuilder, size: int) -> None:
        self.builder, self.size = builder, size
        self.effects: list[np.ndarray] = []
        self.columns: list[np.ndarray] = []
        self.data: list[Expr] = []  # what each column is computed from
        self.designs: list[Design] = []
        self.coefficients: list[tuple[Expr, ...] | None] = []  # None for a regression
        self._done: dict[Expr, Expr] = {}
        self._predictors: dict[Expr, Expr] = {}

    def __call__(self, x: Expr) -> Expr:
        if x not in self._done:
            self._done[x] = self._split(x)
        return self._done[x]

    def _split(self, x: Expr) -> Expr:
        if x.kinds <= {"random"}:
            return x
        if x.op == "symbol" and x.value.kind == "entry":
            return self.builder.scalar(x)
        if _is_data(x):
            self.columns.append(data_values(x))
            self.data.append(x)
            return symbol("column", len(self.columns) - 1)
        if x.kinds == {"theta"} and (x.op == "symbol" or not _is_simple(x)):
            number, rest = scaled(x)
            return number * self.builder.scalar(rest)
        if x.op == "symbol" and x.value.kind == "effect":
            self.effects.append(self.builder.indices(x.value))
            return symbol("effect", len(self.effects) - 1)
        if x.op == "symbol" and not self._is_regression(x):
            return self._predictor(
                Design.of(self._matrix([self._block(x.value)])), x.value.coefficients
            )
        regression = [(t, c) for t, c in summands(x) if self._is_regression(t)]
        is_predictor = "random" in x.kinds and is_affine(x, "random")
        if any(is_predictor or t.kinds != {"theta"} for t, _ in regression):
            whole = linear(regression)
            rest = x - whole
            return self._regression(whole) + self(rest)
        if x.op == "product":
            shared = product((b, p) for b, p in factors(x) if b.kinds == {"theta"})
            if shared is not ONE and shared is not x:
                return self(shared) * self(x / shared)
        return rebuild(x, [self(a) for a in x.args])

    def _is_regression(self, x: Expr) -> bool:
        """Whether ``x`` is data times a linear combination of untransformed parameters."""
        rest = product((b, p) for b, p in factors(x) if not _is_data(b))
        if rest.op == "symbol" and rest.value.kind in ("design", "choice"):
            return rest is x and all(map(self.builder.is_combination, rest.value.coefficients))
        return self.builder.is_combination(rest)

    def _regression(self, x: Expr) -> Expr:
        number, x = scaled(x)
        if x not in self._predictors:
            blocks, weights = [], []
            for term, weight in summands(x):
                if term.op == "symbol" and isinstance(term.value, Column):
                    blocks.append(self._block(term.value))
                    weights.append(weight * self.builder.weights(term.value.coefficients))
                else:
                    data = product((b, p) for b, p in factors(term) if _is_data(b))
                    blocks.append(np.broadcast_to(data_values(data), self.size)[:, None])
                    weights.append(weight * self.builder.weights([term / data]))
            self._predictors[x] = self._predictor(self._design(blocks, np.vstack(weights)), None)
        return number * self._predictors[x]

    def _design(self, blocks: list[Any], weights: np.ndarray) -> Design:
        if not any(map(sparse.issparse, blocks)):
            return Design(tuple(blocks), weights)
        if not sparse.issparse(matrix := self._matrix(blocks)):
            return Design((matrix,), weights)
        design = balanced(matrix)
        return replace(design, mixing=design.mixing @ sparse.csr_array(weights))

    def _block(self, column: Column) -> Any:
        """Its rows. They are sparse if they are wide and mostly zeros."""
        width, rows, matrix = len(column.coefficients), column.array, column.matrix
        if column.kind == "choice":
            matrix = sparse.eye_array(width, format="csr") if width > WIDE else np.eye(width) > 0
        is_wide = width > WIDE and not sparse.issparse(matrix)
        if is_wide and is_sparse_enough(width, np.count_nonzero(matrix, axis=1).max()):
            matrix = sparse.csr_array(matrix)
        return matrix if rows is None else matrix[rows]

    def _matrix(self, blocks: list[Any]) -> Any:
        """The blocks side by side, and sparse if that saves work."""
        if len(blocks) == 1 and not sparse.issparse(blocks[0]):
            return blocks[0]
        matrix = side_by_side(blocks)
        columns = min(matrix.shape[1], len(self.builder.is_untransformed))
        is_sparse = is_sparse_enough(columns, np.diff(matrix.indptr).max())
        return matrix if is_sparse else matrix.toarray()

    def _predictor(self, design: Design, coefficients: tuple[Expr, ...] | None) -> Expr:
        self.designs.append(design)
        self.coefficients.append(coefficients)
        return symbol("predictor", len(self.designs) - 1)


def _is_simple(x: Expr) -> bool:
    """A function of one parameter stays in the kernel, so its parts cancel exactly there."""
    return len(x.symbols) == 1 and all(n.op != "foreign" for n in walk([x]))
