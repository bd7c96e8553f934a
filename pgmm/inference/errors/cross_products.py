"""``Z'WZ``, ``Z'WX`` and ``X'WX`` of a working model, as sums of the rows' second derivatives.

Every array has a first axis of *members*: one for a fit, or many responses on one design.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import Evaluator, derivative, substitute
from pgmm.algebra.expression import ZERO, Expr, Symbol, symbol, variable
from pgmm.inference.errors.groupings import Grouping, groupings_of, loose_effects
from pgmm.stacks import whiten
from pgmm.structure.sparsity import dense
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain
from pgmm.structure.terms.term import Design, Term
from pgmm.threads import CHUNK, by_chunks

_FLAT = 1e-12  # a curvature that is negative only by rounding
_LEAST_ROWS = 256  # of each member in a chunk, so that NumPy's inner loops stay long

type Pair = tuple[Symbol, Symbol]
type Column = Callable[[Term, int], np.ndarray]


class _Rows(NamedTuple):
    """How some rows see the grouping of this ``number``: their ``level``, and their covariates."""

    number: int
    grouping: Grouping
    level: np.ndarray
    covariates: np.ndarray

    def sums(self, weights: np.ndarray, values: Any) -> np.ndarray:
        """Of each weighted covariate times the values: (member, level, covariate, column)."""
        members, levels = len(weights), self.grouping.levels
        places = (self.level[:, None] + levels * np.arange(members)).ravel()
        starts, shape = np.arange(0, places.size + 1, members), (members * levels, len(self.level))
        sums = [
            dense(sparse.csc_array(((weights * x).T.ravel(), places, starts), shape) @ values)
            for x in self.covariates.T
        ]
        return np.stack(sums, axis=1).reshape(members, levels, len(sums), -1)

    @property
    def columns(self) -> np.ndarray:
        """Those of ``Z``: (row, covariate)."""
        x = self.grouping
        return x.start + x.width * self.level[:, None] + np.arange(x.width)


class CrossProducts:
    """At the ``inputs`` and the fitted ``effects``, for coefficients that make these ``moves``.

    Parameters
    ----------
    moves : (member, input, axis)
    column
        Gives a term's column of data, which may have a row for each member.

    Attributes
    ----------
    own : (member, level, covariate, covariate)
        For each grouping, the part of ``Z'WZ`` that is within its levels.
    zx, xx : (member, column of Z or axis, axis)
    """

    def __init__(
        self,
        structure: Structure,
        inputs: np.ndarray,
        effects: np.ndarray,
        moves: np.ndarray,
        column: Column,
    ) -> None:
        self.groupings, (members, _, axes) = structure.derived(groupings_of), moves.shape
        self.own = [np.zeros((members, x.levels, x.width, x.width)) for x in self.groupings]
        self.zx = np.zeros((members, sum(x.levels * x.width for x in self.groupings), axes))
        self.xx = np.zeros((members, axes, axes))
        self._links: list[Any] = []  # the rest of Z'WZ, on one side of its diagonal
        for number, term in enumerate(structure.terms):
            if term.role == "likelihood":
                random, fixed = self._random(structure, number), _fixed(term, moves)
                curvatures = _curvatures(term, (*random, *fixed), inputs, effects, column)
                self._add(curvatures, random, fixed)

    @property
    def has_links(self) -> bool:
        """Whether any row joins two levels."""
        return bool(self._links)

    @cached_property
    def zz(self) -> Any:
        """``Z'WZ`` as one sparse matrix, with a block for each member."""
        return sum((x + x.T for x in self._links), block_diagonal(self.own))

    def _random(self, structure: Structure, number: int) -> dict[Symbol, list[_Rows]]:
        """The groupings behind each symbol of a term that holds effects."""
        term, found = structure.terms[number], defaultdict(list)
        for i, x in enumerate(self.groupings):
            for use in x.block.uses if x.block else ():
                if use.term == number:
                    level = np.searchsorted(x.related.levels, use.level) if x.related else use.level
                    found[symbol("random", use.part).value].append(
                        _Rows(i, x, level, use.covariates)
                    )
            for leaf in loose_effects(structure, term) if x.block is None else ():
                if (own := term.effects[leaf.index])[0] in x.effects:
                    found[leaf].append(_Rows(i, x, own - x.effects[0], np.ones((term.size, 1))))
        return dict(found)

    def _add(
        self,
        curvatures: dict[Pair, np.ndarray],
        random: dict[Symbol, list[_Rows]],
        fixed: dict[Symbol, tuple[Design, np.ndarray]],
    ) -> None:
        members = len(self.xx)
        for (first, second), weights in curvatures.items():
            if first in random and second is first:
                pairs: Any = combinations_with_replacement(random[first], 2)
            else:
                pairs = product(random.get(first, ()), random.get(second, ()))
            for left, right in pairs:
                self._add_effects(left, weights, right)
            if second in random:
                continue
            design, moves = fixed[second]
            for rows in random.get(first, ()):
                sums = rows.sums(weights, design.raw(slice(None)))
                mixed = chain(design.mixing, moves)
                self.zx[:, rows.grouping.columns] += chain(
                    sums.reshape(members, -1, mixed.shape[1]), mixed
                )
            if first in fixed:
                part = chain(fixed[first][1].mT, _gram(fixed[first][0], weights, design), moves)
                self.xx += part if first is second else part + part.mT

    def _add_effects(self, left: _Rows, weights: np.ndarray, right: _Rows) -> None:
        members, size = self.zx.shape[:2]
        if left.number == right.number and np.array_equal(left.level, right.level):
            part = left.sums(weights, right.covariates)
            self.own[left.number] += part if left is right else part + part.mT
            return
        starts = size * np.arange(members)[:, None, None, None]
        values, *places = np.broadcast_arrays(
            weights[..., None, None] * left.covariates[..., None] * right.covariates[:, None],
            starts + left.columns[..., None],
            starts + right.columns[:, None],
        )
        entries = values.ravel(), tuple(x.ravel() for x in places)
        self._links.append(sparse.csr_array(entries, (members * size, members * size)))


def block_diagonal(blocks: list[np.ndarray]) -> Any:
    """A sparse matrix of each grouping's (member, level, covariate, covariate) in turn."""
    members, columns, widths, size = len(blocks[0]), [], [], 0
    for _, levels, width, _ in (x.shape for x in blocks):
        own = np.arange(size, size := size + levels * width).reshape(levels, width)
        columns.append(own.repeat(width, axis=0).ravel())
        widths.append(np.full(own.size, width))
    entries = np.hstack([x.reshape(members, -1) for x in blocks]).ravel()
    indices = np.concatenate(columns) + size * np.arange(members)[:, None]
    starts = np.append(0, np.tile(np.concatenate(widths), members).cumsum())
    return sparse.csr_array((entries, indices.ravel(), starts), (members * size, members * size))


def _fixed(term: Term, moves: np.ndarray) -> dict[Symbol, tuple[Design, np.ndarray]]:
    """The design behind each symbol that the coefficients move, and the moves of its inputs."""
    found = {}
    for leaf in sorted((term.outer or term.density).symbols, key=lambda x: (x.kind, x.index)):
        if (own := moves[:, term.inputs_of(leaf)]).any():
            is_scalar = leaf.kind == "input"
            design = Design.of(np.ones((term.size, 1))) if is_scalar else term.designs[leaf.index]
            found[leaf] = design, own
    return found


def _gram(left: Design, weights: np.ndarray, right: Design) -> np.ndarray:
    """``left' diag(w) right`` for each member's weights."""
    if left.is_sparse or right.is_sparse:
        return np.array([dense((left.matrix.T * w) @ right.matrix) for w in weights])

    def of_rows(at: slice) -> np.ndarray:
        rows = right.rows(at)
        return (weights[:, None, at] * (rows if left is right else left.rows(at)).T) @ rows

    return np.sum(by_chunks(of_rows, weights.shape[1], _rows_at_once(len(weights))), axis=0)


def _curvatures(
    term: Term, leaves: tuple[Symbol, ...], inputs: np.ndarray, effects: np.ndarray, column: Column
) -> dict[Pair, np.ndarray]:
    """Minus the rows' second derivatives, (member, row). Equal ones are one array."""
    seconds, evaluate = _second_derivatives(term.outer or term.density, term.random, leaves)
    random = [leaf for leaf in leaves if leaf.kind in ("random", "effect")]
    known = term.lookup(inputs, effects)
    needed = {leaf for x in evaluate.roots for leaf in x.symbols if leaf.kind == "column"}
    columns = {leaf: column(term, leaf.index) for leaf in needed}
    whole = {x: np.empty((len(inputs), term.size)) for x in evaluate.roots}
    found = {pair: whole[x] for pair, x in seconds.items()}

    def fill(at: slice) -> None:
        values = evaluate(lambda x: columns[x][..., at] if x in columns else known(x, at))
        parts = [x[:, at] for x in whole.values()]
        for part, value in zip(parts, values, strict=True):
            part[...] = value
        # A row that is not concave in its effects, as an outlier of Student's t, has no weight.
        is_kept = _is_concave({pair: x[:, at] for pair, x in found.items()}, random)
        for part in parts:
            is_kept = is_kept & np.isfinite(part)
        for part in parts if not is_kept.all() else ():
            part[~is_kept] = 0

    if found:
        by_chunks(fill, term.size, _rows_at_once(len(inputs)))
    return found


def _is_concave(curvatures: dict[Pair, np.ndarray], random: list[Symbol]) -> Any:
    if len(random) < 2:
        return np.greater(curvatures.get((*random, *random), 0), -_FLAT)  # type: ignore[arg-type]
    shape, size = next(iter(curvatures.values())).shape, len(random)
    matrices = np.full((*shape, size, size), _FLAT * np.eye(size))
    for (i, first), (j, second) in combinations_with_replacement(enumerate(random), 2):
        matrices[..., i, j] += curvatures.get((first, second), 0)
        matrices[..., j, i] = matrices[..., i, j]
    return np.isfinite(whiten(matrices)[..., -1, -1])


def _rows_at_once(members: int) -> int:
    return max(CHUNK // members, _LEAST_ROWS)


@lru_cache
def _second_derivatives(
    outer: Expr, random: tuple[Expr, ...], leaves: tuple[Symbol, ...]
) -> tuple[dict[Pair, Expr], Evaluator]:
    parts = {symbol("random", k): x for k, x in enumerate(random)}
    found = {
        (a, b): substitute(-second, parts)
        for a, b in combinations_with_replacement(leaves, 2)
        if (second := derivative(derivative(outer, variable(a)), variable(b))) is not ZERO
    }
    return found, Evaluator(list(dict.fromkeys(found.values())))
