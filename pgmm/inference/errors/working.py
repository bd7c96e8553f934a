"""The linear mixed model that stands for any other near its estimates.

Near the fitted effects, each row's log density is a quadratic in its predictors. That is the log
density of a working response with the covariance ``V = W^-1 + Z G Z'`` (Breslow and Clayton, 1993).
Only its cross-products are needed, and those are sums of the rows' second derivatives.

Every array has a first axis of *members*: one for a fit, or many responses on one design.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import Evaluator, derivative, substitute
from pgmm.algebra.expression import ZERO, Expr, Symbol, symbol, variable
from pgmm.inference.restricted.coefficients import moves_mean
from pgmm.stacks import whiten
from pgmm.structure.responses.response import responses
from pgmm.structure.sparsity import dense
from pgmm.structure.structure import Structure
from pgmm.structure.terms.blocks import Block
from pgmm.structure.terms.term import Term

_FLAT = 1e-12  # a curvature that is negative only by rounding
# Related levels are rotated into independent ones, which takes dense matrices. Past these sizes
# they stay as they were fitted, as a field does.
_MOST_RELATED, _MOST_SOLVED = 600, 2 * 10**7

type Pair = tuple[Symbol, Symbol]
type Column = Callable[[Term, int], np.ndarray]


class Related(NamedTuple):
    """The sorted ``levels`` of a block that have rows, and a ``root`` of their covariance."""

    levels: np.ndarray
    root: np.ndarray


@dataclass(frozen=True)
class Grouping:
    """The ``levels`` of one block of effects, each with ``width`` columns of ``Z``.

    Attributes
    ----------
    block
        ``None`` for a variable whose effects do not enter through a covariance factor.
    effects : (level,)
        The first of each level's, in the flat vector. Related levels all stand with one.
    start
        The first column of ``Z``.
    related
        If a known covariance joins the levels. They are then only those that have rows.
    """

    block: Block | None
    effects: np.ndarray
    width: int
    start: int
    related: Related | None = None

    @property
    def levels(self) -> int:
        return len(self.effects)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.levels * self.width)

    def part(self, x: np.ndarray) -> np.ndarray:
        """(member, level, covariate, ...) from (member, column of Z, ...)."""
        return x[:, self.columns].reshape(len(x), self.levels, self.width, *x.shape[2:])


@dataclass(frozen=True)
class Working:
    """The working model, with a column of ``X`` for each axis of the coefficients.

    Attributes
    ----------
    groupings
        Those with the most levels come first.
    zz, zx, xx
        ``Z'WZ``, ``Z'WX`` and ``X'WX``. The first is sparse, with a block for each member.
    covariances : (member, covariate, covariate)
        Each grouping's ``G``.
    directions : (member, direction, covariate, covariate)
        The ways in which each ``G`` can change. A variance of zero counts as estimated.
    """

    structure: Structure
    thetas: np.ndarray
    groupings: tuple[Grouping, ...]
    zz: Any
    zx: np.ndarray
    xx: np.ndarray
    covariances: list[np.ndarray]
    directions: list[np.ndarray]

    @classmethod
    def at(
        cls,
        structure: Structure,
        thetas: np.ndarray,
        effects: np.ndarray,
        axes: np.ndarray,
        variance_of: Callable[[np.ndarray], np.ndarray] | None = None,
        column: Column = lambda term, j: term.columns[j],
    ) -> Working:
        """At the parameters (member, parameter) and the fitted ``effects`` (member, effect).

        Parameters
        ----------
        axes : (member, axis, parameter)
            The changes in the coefficients that the columns of ``X`` stand for.
        variance_of
            The conditional variances of some effects. Only those without a block need them.
        column
            A term's column of data, which may have a row for each member.
        """
        groupings, inputs = structure.derived(_groupings), structure.inputs(thetas)
        moves = _jacobians(structure, thetas) @ axes.mT  # (member, input, axis)
        sums = _Sums(len(thetas), groupings[-1].columns.stop if groupings else 0, moves)
        for number, term in enumerate(structure.terms):
            if term.role == "likelihood":
                designs = dict(_designs(structure, groupings, number, sums))
                curvatures = _curvatures(term, tuple(designs), inputs, effects, column)
                sums.add(term, designs, curvatures)
        covariances = [
            (root := x.block.factor(inputs)) @ root.mT
            if x.block
            else np.full((len(thetas), 1, 1), _variance(structure, x.effects, effects, variance_of))
            for x in groupings
        ]
        directions = _tangents(structure, _of_full_rank(structure, thetas))
        return cls(structure, thetas, groupings, sums.zz, sums.zx, sums.xx, covariances, directions)

    @property
    def estimated(self) -> np.ndarray:
        """The combinations of the directions that leave a zero variance as it is.

        They are (member, combination, direction), with the scale of ``V`` last if it is one.
        """
        size = self.directions[0].shape[1] if self.groupings else 0
        found = np.tile(np.eye(size + has_dispersion(self.structure)), (len(self.thetas), 1, 1))
        if size and (is_singular := (self.thetas[:, self.structure.is_factor] == 0).any(1)).any():
            here, every = (
                np.concatenate([x.reshape(len(x), size, -1) for x in each], axis=-1)
                for each in (
                    _tangents(self.structure, self.thetas[is_singular]),
                    [x[is_singular] for x in self.directions],
                )
            )
            found[is_singular, :size, :size] = here @ np.linalg.pinv(every)
        return found

    def unrelated(self) -> Working:
        """The same model, with ``Z`` times the root of each known covariance between levels."""
        if not any(x.related for x in self.groupings):
            return self
        unit = sparse.eye_array
        roots = [
            sparse.kron(x.related.root if x.related else unit(x.levels), unit(x.width))
            for x in self.groupings
        ]
        root = sparse.block_diag(roots * len(self.zx), format="csr")
        zx = (root.T @ np.vstack(list(self.zx))).reshape(self.zx.shape)
        return replace(self, zz=sparse.csr_array(root.T @ self.zz @ root), zx=zx)

    def moved(self, step: np.ndarray) -> Working:
        """After a ``step`` (member, direction) in the variances, but for the scale of ``V``."""
        if has_dispersion(self.structure):
            step = step[:, :-1] / (1 + step[:, -1:].clip(0))
        pairs = zip(self.covariances, self.directions, strict=True)
        moved = [x + np.einsum("ma,majk->mjk", step, changes) for x, changes in pairs]
        return replace(self, covariances=moved)


def _of_full_rank(structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """Parameters at which no covariance is singular, and that change nothing else."""
    thetas = np.where(thetas == 0, structure.generic_theta, thetas)
    for factor in structure.free_factors.values():
        if factor.block.is_triangular:
            factor.write(thetas, factor.unit)
    return thetas


def _tangents(structure: Structure, thetas: np.ndarray) -> list[np.ndarray]:
    """The slopes of each ``G`` in the variance parameters. One without a block has its own."""
    groupings, inputs = structure.derived(_groupings), structure.inputs(thetas)
    rates = _jacobians(structure, thetas).mT[:, structure.is_covariance]
    own = [i for i, x in enumerate(groupings) if x.block is None and rates.shape[1]]
    found = [
        np.zeros((len(thetas), rates.shape[1] + len(own), x.width, x.width)) for x in groupings
    ]
    for x, changes in zip(groupings, found, strict=True):
        if x.block:
            half = x.block.factor(rates) @ x.block.factor(inputs).mT[:, None]
            changes[:, : rates.shape[1]] = half + half.mT
    for direction, i in enumerate(own, rates.shape[1]):
        found[i][:, direction] = 1
    return found


def has_dispersion(structure: Structure) -> bool:
    """Whether the rows' own variance is estimated, as by a residual sd or a share of zeros."""
    return bool((~structure.is_covariance & ~structure.derived(moves_mean)).any())


def is_grouped(structure: Structure, effect: int) -> bool:
    """Whether the effect at this place is one of a working model's independent levels."""
    groupings = (x for x in structure.derived(_groupings) if not x.related)
    return any(effect in (x.block.effects if x.block else x.effects) for x in groupings)


def observations(structure: Structure) -> float:
    """The rows, each counted as often as its frequency weight says."""
    known = responses(structure).values()
    return structure.rows + sum(x.rows - x.values.size for x in known)


class _Sums:
    """The cross-products, as each term adds its rows."""

    def __init__(self, members: int, size: int, moves: np.ndarray) -> None:
        self.members, self.size, self.moves = members, size, moves
        self.zz = sparse.csr_array((members * size, members * size))
        self.zx = np.zeros((members, size, moves.shape[-1]))
        self.xx = np.zeros((members, moves.shape[-1], moves.shape[-1]))

    def stacked(self, columns: np.ndarray, values: np.ndarray) -> Any:
        """A sparse design with these entries (row, entry), and a block for each member."""
        indices = columns + self.size * np.arange(self.members)[:, None, None]
        starts = np.arange(0, indices.size + 1, columns.shape[1])
        entries = np.broadcast_to(values, indices.shape).ravel()
        shape = self.members * len(columns), self.members * self.size
        return sparse.csr_array((entries, indices.ravel(), starts), shape)

    def add(self, term: Term, designs: dict[Symbol, Any], curvatures: dict[Pair, Any]) -> None:
        for (first, second), weights in curvatures.items():
            left, right = designs[first], designs[second]
            if _is_random(first):
                entries = left.data * weights.ravel().repeat(left.indptr[1])
                left = sparse.csc_array((entries, left.indices, left.indptr), left.shape[::-1])
            if _is_random(second):
                product = left @ right
                self.zz = self.zz + (product if first is second else product + product.T)
                continue
            moves = self.moves[:, term.inputs_of(second)]
            if _is_random(first):
                product = dense(left @ _repeated(right, self.members))
                self.zx += product.reshape(self.members, self.size, -1) @ moves
                continue
            product = self.moves[:, term.inputs_of(first)].mT @ _gram(left, weights, right) @ moves
            self.xx += product if first is second else product + product.mT


def _is_random(leaf: Symbol) -> bool:
    return leaf.kind in ("random", "effect")


def _repeated(design: Any, count: int) -> Any:
    stack = sparse.vstack if sparse.issparse(design) else np.vstack
    return design if count == 1 else stack([design] * count)


def _gram(left: Any, weights: np.ndarray, right: Any) -> np.ndarray:
    """``left' diag(w) right`` for each member's weights."""
    if sparse.issparse(left):
        return np.array([dense((left.T * w) @ right) for w in weights])
    return np.array([(left.T * w) @ right for w in weights])


def _jacobians(structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """Of the inputs: (member, input, parameter)."""
    return np.array([structure.inputs.jacobian(theta) for theta in thetas])


def _groupings(structure: Structure) -> tuple[Grouping, ...]:
    found = []
    for block in structure.blocks:
        first, width = block.effects[:, 0], len(block.entries)
        if structure.has_independent_levels(block):
            found.append(Grouping(block, first, width, 0))
        elif related := _related(structure, block):
            found.append(Grouping(block, first[:1].repeat(len(related.levels)), width, 0, related))
    loose = {
        structure.effects.owner(term.effects[leaf.index][0])[0]
        for term in structure.terms
        if term.role == "likelihood"
        for leaf in _loose_effects(structure, term)
    }
    slices = (at for name, at in structure.effects.slices.items() if name in loose)
    found += [Grouping(None, np.arange(at.start, at.stop), 1, 0) for at in slices]
    groupings: list[Grouping] = []
    for each in sorted(found, key=lambda each: -each.levels):
        groupings.append(replace(each, start=groupings[-1].columns.stop if groupings else 0))
    return tuple(groupings)


def _related(structure: Structure, block: Block) -> Related | None:
    """For a pedigree, a tree, a map or a matrix, whose precision has no parameters."""
    prior = next((x for x in structure.priors if x.name in block.names), None)
    if prior is None or len(prior.inputs) or len({id(use.basis) for use in block.uses}) > 1:
        return None
    levels, rank = np.unique(np.concatenate([use.level for use in block.uses])), len(block.effects)
    if len(levels) > min(_MOST_RELATED, _MOST_SOLVED / rank):
        return None
    basis = block.uses[0].basis
    columns = (
        1.0 * (np.arange(rank)[:, None] == levels) if basis is None else dense(basis[levels]).T
    )
    values, vectors = np.linalg.eigh(columns.T @ prior.precision.at().solve(columns))
    return Related(levels, vectors * np.sqrt(values.clip(0)))


def _loose_effects(structure: Structure, term: Term) -> list[Symbol]:
    """Those that reach its rows through no block. A field stays as it was fitted."""
    leaves = (leaf for leaf in (term.outer or term.density).symbols if leaf.kind == "effect")
    own = (leaf for leaf in leaves if term.effects[leaf.index][0] < structure.effects.size)
    return sorted(own, key=lambda leaf: leaf.index)


def _designs(
    structure: Structure, groupings: tuple[Grouping, ...], number: int, sums: _Sums
) -> Iterator[tuple[Symbol, Any]]:
    """The design behind each symbol of a term: first the effects', and then the coefficients'."""
    term, entries = structure.terms[number], defaultdict(list)
    for x in groupings:
        for use in x.block.uses if x.block else ():
            if use.term == number:
                level = np.searchsorted(x.related.levels, use.level) if x.related else use.level
                columns = x.start + x.width * level[:, None] + np.arange(x.width)
                entries[symbol("random", use.part).value].append((columns, use.covariates))
        for leaf in _loose_effects(structure, term) if x.block is None else ():
            if (own := term.effects[leaf.index])[0] in x.effects:
                columns = x.start + own[:, None] - x.effects[0]
                entries[leaf].append((columns, np.ones(columns.shape)))
    for leaf, parts in entries.items():
        yield leaf, sums.stacked(*map(np.hstack, zip(*parts, strict=True)))
    for leaf in sorted((term.outer or term.density).symbols, key=lambda x: (x.kind, x.index)):
        if sums.moves[:, term.inputs_of(leaf)].any():
            is_scalar = leaf.kind == "input"
            yield leaf, np.ones((term.size, 1)) if is_scalar else term.designs[leaf.index].matrix


def _curvatures(
    term: Term, leaves: tuple[Symbol, ...], inputs: np.ndarray, effects: np.ndarray, column: Column
) -> dict[Pair, np.ndarray]:
    """Minus the rows' second derivatives, (member, row).

    A row that is not concave in its effects, as an outlier of Student's t is not, has no weight.
    """
    pairs, evaluate = _second_derivatives(term.outer or term.density, term.random, leaves)
    known = term.lookup(inputs, effects)
    values = evaluate(lambda x: column(term, x.index) if x.kind == "column" else known(x))
    shape, random = (len(inputs), term.size), [leaf for leaf in leaves if _is_random(leaf)]
    found = {pair: np.broadcast_to(x, shape) for pair, x in zip(pairs, values, strict=True)}
    matrices = np.zeros((*shape, len(random), len(random)))
    for (i, first), (j, second) in combinations_with_replacement(enumerate(random), 2):
        matrices[..., i, j] = matrices[..., j, i] = found.get((first, second), 0) + _FLAT * (i == j)
    if len(random) > 1:
        matrices = whiten(matrices)[..., -1:, -1:]
    is_kept = (matrices > 0).all(axis=(-2, -1)) & np.isfinite(sum(values, np.zeros(shape)))
    return found if is_kept.all() else {k: np.where(is_kept, x, 0) for k, x in found.items()}


@lru_cache
def _second_derivatives(
    outer: Expr, random: tuple[Expr, ...], leaves: tuple[Symbol, ...]
) -> tuple[list[Pair], Evaluator]:
    parts = {symbol("random", k): x for k, x in enumerate(random)}
    found = {
        (a, b): substitute(-second, parts)
        for a, b in combinations_with_replacement(leaves, 2)
        if (second := derivative(derivative(outer, variable(a)), variable(b))) is not ZERO
    }
    return list(found), Evaluator(list(found.values()))


def _variance(
    structure: Structure,
    which: np.ndarray,
    effects: np.ndarray,
    variance_of: Callable[[np.ndarray], np.ndarray] | None,
) -> float:
    """Of a variable's effects: that of their conditional means, plus their mean variance."""
    if variance_of is None or structure.is_standard[which].all():
        return 1.0
    return float(effects[:, which].var() + variance_of(which).mean())
