"""Blocks of effects that share a grouping and a covariance factor, with whitened covariates.

The origin and the unit of a random slope's covariate then change nothing in the arithmetic that
follows, as those of a fixed effect's change nothing once its design is whitened.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from pgmm.algebra.expression import ZERO, Expr, add, linear, scaled, symbol, variable
from pgmm.structure.terms.loadings import RandomPart
from pgmm.structure.terms.term import data_values
from pgmm.structure.terms.whitening import whitening_basis
from pgmm.structure.tracing.arrays import FIELDS_START, Arrays, Column
from pgmm.structure.variables import Vector


@dataclass(frozen=True)
class Use:
    """Where a block reaches the symbol ``random part`` of one of the structure's terms.

    A row gains ``covariates[row] @ factor @ z[effects[level[row]]]``. With a ``basis``, the
    ``level`` picks a row of ``basis @ z[effects]`` instead.
    """

    term: int
    part: int
    level: np.ndarray
    covariates: np.ndarray
    basis: np.ndarray | None = None

    def in_rows(self, effects: np.ndarray) -> np.ndarray:
        """What the rows gain from ``effects`` (level, k) that have their factor already."""
        elements = effects if self.basis is None else self.basis @ effects
        return (self.covariates * elements[self.level]).sum(axis=1)


@dataclass(frozen=True)
class Block:
    """Effects ``z`` without location or scale, ``d`` to a level, that act through ``factor @ z``.

    Attributes
    ----------
    names
        The model's variables that hold them.
    effects : (level, d)
        Their places in the flat vector.
    entries : (k, d)
        The input that holds each entry of the factor, or -1 where it is zero.
    whitening : (k, k)
        Takes the model's own factor to this one, which is that of the whitened covariates.
    """

    names: tuple[str, ...]
    effects: np.ndarray
    entries: np.ndarray
    whitening: np.ndarray
    uses: tuple[Use, ...]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_triangular(self) -> bool:
        """Whether the factor has the pattern of a Cholesky factor."""
        return _is_triangular(self.entries >= 0)

    def factor(self, inputs: np.ndarray) -> np.ndarray:
        """(..., k, d) from (..., input)."""
        return np.where(self.entries >= 0, inputs[..., self.entries], 0)

    def select(self, rows: Sequence[np.ndarray], kept: np.ndarray) -> Block:
        """With these ``rows`` of each term, and the effects that are ``kept`` numbered afresh."""
        levels = kept[self.effects].all(axis=1)
        renumbered = (np.cumsum(levels) - 1).clip(0)
        uses = tuple(
            replace(
                use,
                level=renumbered[use.level[rows[use.term]]],
                covariates=use.covariates[rows[use.term]],
            )
            for use in self.uses
        )
        return replace(self, effects=(np.cumsum(kept) - 1)[self.effects[levels]], uses=uses)


@dataclass(frozen=True)
class Component:
    """The effects of a variable that play one part, such as the slopes: one for each level.

    ``place`` is their index along each of the variable's axes, or ``None`` along the levels.
    """

    name: str
    place: tuple[int | None, ...]


type FactorRow = frozenset[tuple[Component, Expr]]  # the entries that are not zero


@dataclass(frozen=True)
class _Grouping:
    """The effects of one random part that share each row's ``level``."""

    term: int
    part: int
    level: np.ndarray
    effects: dict[Component, Column]
    covariates: dict[FactorRow, Expr]
    basis: np.ndarray | None  # (element, level), if the rows' `level` is that of an element


class BlockBuilder:
    """Sorts the terms' random parts into blocks, and writes them in the entries of the factors.

    Attributes
    ----------
    blocks
        Their ``entries`` are indices into ``self.entries``, until the inputs are laid out.
    entries
        What each symbol ``entry i`` stands for, in the parameters.
    random
        Each term's random parts, linear in those symbols.
    """

    def __init__(self, parts: Sequence[Sequence[RandomPart]], effects: Vector) -> None:
        self.layout, self.arrays = effects, Arrays()
        self.blocks: list[Block] = []
        self.entries: list[Expr] = []
        self.random = [[ZERO] * len(each) for each in parts]
        self._level_axes = self._find_level_axes([e for each in parts for p in each for e in p])
        self._groupings = [
            grouping
            for term, each in enumerate(parts)
            for number, part in enumerate(each)
            for grouping in self._group(term, number, part)
        ]
        self._reached = self._find_reached()
        for rows in self._linked_rows():
            self._add_block(rows)

    def _position(self, effect: Column) -> tuple[str, tuple[np.ndarray, ...]]:
        """An effect's variable, and each row's index along that variable's axes."""
        name, _ = self.layout.owner((own := _sources(effect))[0])
        shape, start = self.layout.shapes[name], self.layout.slices[name].start
        flat = own - start if start else own
        return name, np.unravel_index(flat, shape) if len(shape) > 1 else (flat,)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.layout.shapes[name] or (1,)

    def _find_level_axes(self, effects: Sequence[Column]) -> dict[str, np.ndarray]:
        """For each variable, whether each axis is one along which the rows differ."""
        self._positions = {effect: self._position(effect) for effect in effects}
        axes: dict[str, np.ndarray] = {}
        for name, indices in self._positions.values():
            varies = np.array([len(indices) == 1 or np.ptp(index) > 0 for index in indices])
            axes[name] = axes.get(name, False) | varies
        return axes

    def _locate(self, effect: Column) -> tuple[Component, np.ndarray]:
        """An effect's component, and the level of each of its `_sources`."""
        name, indices = self._positions[effect]
        axes = np.flatnonzero(self._level_axes[name])
        place = tuple(None if a in axes else int(index[0]) for a, index in enumerate(indices))
        level = indices[axes[0]] if len(axes) else 0 * _sources(effect)
        for axis in axes[1:]:
            level = level * self._shape(name)[axis] + indices[axis]
        return Component(name, place), level

    def _effects_of(self, component: Component) -> np.ndarray:
        at = self.layout.slices[component.name]
        flat = np.arange(at.start, at.stop).reshape(self._shape(component.name))
        return flat[tuple(slice(None) if i is None else i for i in component.place)].ravel()

    def _group(self, term: int, number: int, part: RandomPart) -> Iterator[_Grouping]:
        groups: list[tuple[np.ndarray, Any, dict[Component, Column]]] = []
        for effect in part:
            component, level = self._locate(effect)
            basis: Any = None
            if effect.matrix is not None:
                basis = _over_levels(effect.matrix.matrix, level, len(self._effects_of(component)))
                level = effect.array - FIELDS_START
            for levels, bases, members in groups:
                is_alike = np.array_equal(level, levels) and np.array_equal(basis, bases)
                if component not in members and is_alike:
                    members[component] = effect
                    break
            else:
                groups.append((level, basis, {component: effect}))
        for level, basis, members in groups:
            members = dict(sorted(members.items(), key=lambda pair: _sources(pair[1])[0]))
            loadings: dict[Expr, list[tuple[Component, Expr]]] = defaultdict(list)
            for component, effect in members.items():
                for covariate, loading in part[effect].items():
                    loadings[covariate].append((component, loading))
            covariates: dict[FactorRow, Expr] = defaultdict(lambda: ZERO)
            for covariate, entries in loadings.items():
                size = scaled(entries[0][1])[0]
                covariates[frozenset((c, x / size) for c, x in entries)] += size * covariate
            yield _Grouping(term, number, level, members, dict(covariates), basis)

    def _find_reached(self) -> dict[FactorRow, np.ndarray]:
        """For each row of a factor, whether it acts on each effect in some row of the data."""
        reached: dict[FactorRow, np.ndarray] = defaultdict(lambda: np.zeros(self.layout.size, bool))
        for grouping in self._groupings:
            for row, covariate in grouping.covariates.items():
                is_everywhere = covariate.op == "constant" or grouping.basis is not None
                acts = slice(None) if is_everywhere else data_values(covariate) != 0
                for component, _ in row:
                    reached[row][_sources(grouping.effects[component])[acts]] = True
        return dict(reached)

    def _linked_rows(self) -> list[list[FactorRow]]:
        """The rows of each factor: those that share effects, directly or through others."""
        rows, reached = list(self._reached), list(self._reached.values())
        overlaps = np.array([[np.any(a & b) for a in reached] for b in reached], bool, ndmin=2)
        labels = np.arange(len(rows))
        if overlaps.sum() > len(rows):
            labels = connected_components(overlaps, directed=False)[1]
        groups = ([rows[i] for i in np.flatnonzero(labels == label)] for label in np.unique(labels))
        return [sorted(group, key=len) for group in groups]

    def _add_block(self, rows: list[FactorRow]) -> None:
        members = [component for row in rows for component, _ in row]
        components = sorted(set(members), key=lambda c: (-members.count(c), self._effects_of(c)[0]))
        factor = np.array([[dict(row).get(c, ZERO) for c in components] for row in rows])
        pattern = factor != ZERO
        groupings = [g for g in self._groupings if not g.covariates.keys().isdisjoint(rows)]
        covariates = [[g.covariates.get(row, ZERO) for row in rows] for g in groupings]
        matrices = [
            _matrix(each, len(g.level)) for g, each in zip(groupings, covariates, strict=True)
        ]
        is_constant = all(x.op == "constant" for each in covariates for x in each)
        basis = np.eye(len(rows)) if is_constant else _basis(matrices, _is_triangular(pattern))
        whitening = np.tril(np.linalg.inv(basis))

        entries = np.full(factor.shape, -1)
        for j, i in zip(*np.nonzero(pattern.T), strict=True):
            entries[i, j] = len(self.entries)
            self.entries.append(linear(zip(factor[:, j], whitening[i].tolist(), strict=True)))
        effects, is_own = self._levels(rows, components)
        uses = []
        for grouping, own, matrix in zip(groupings, covariates, matrices, strict=True):
            matrix = matrix if is_constant else np.dot(matrix, basis)
            level, table = grouping.level, grouping.basis
            if not is_own.all():
                if table is None:
                    level = (np.cumsum(is_own) - 1).clip(0)[level]
                else:
                    table = np.compress(is_own, table, axis=1)
            uses.append(Use(grouping.term, grouping.part, level, matrix, table))
            for j, component in enumerate(components):
                if component in grouping.effects:
                    used = np.flatnonzero(pattern[:, j])
                    symbols = tuple(symbol("entry", int(i)) for i in entries[used, j])
                    constants = [own[i] for i in used] if is_constant else None
                    loading = self._loading(matrix[:, used], symbols, constants)
                    effect = variable(grouping.effects[component])
                    self.random[grouping.term][grouping.part] += effect * loading
        names = tuple(dict.fromkeys(component.name for component in components))
        self.blocks.append(Block(names, effects, entries, whitening, tuple(uses)))

    def _loading(
        self, covariates: np.ndarray, entries: tuple[Expr, ...], constants: list[Expr] | None
    ) -> Expr:
        """One effect's loading in each row: its covariates times its column of the factor."""
        if constants is not None:
            return add(*(c * entry for c, entry in zip(constants, entries, strict=True)))
        return self.arrays.column("design", None, entries, covariates)

    def _levels(
        self, rows: list[FactorRow], components: list[Component]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The block's effects, without the levels that another block has; and which those keep.

        One variable makes several blocks if, say, each arm of a trial has an sd of its own.
        """
        own = [self._effects_of(component) for component in components]
        effects = np.column_stack([each[: min(map(len, own))] for each in own])
        is_foreign = np.zeros(len(effects), bool)
        for row, reached in self._reached.items():
            if row not in rows:
                is_foreign |= reached[effects].any(axis=1)
        return (effects[~is_foreign] if is_foreign.any() else effects), ~is_foreign


def _sources(effect: Column) -> np.ndarray:
    """Each row's effect, or the effects that a basis multiplies."""
    return effect.array if effect.matrix is None else effect.matrix.sources


def _over_levels(matrix: np.ndarray, levels: np.ndarray, count: int) -> np.ndarray:
    """A basis whose columns are for these ``levels``, with a column for every level in order."""
    if np.array_equal(levels, np.arange(count)):
        return matrix
    whole = np.zeros((len(matrix), count))
    whole[:, levels] = matrix
    return whole


def _is_triangular(pattern: np.ndarray) -> bool:
    return np.array_equal(pattern, np.tri(len(pattern), dtype=bool))


def _matrix(covariates: Sequence[Expr], rows: int) -> np.ndarray:
    values = [data_values(x) for x in covariates]
    if all(x.op == "constant" for x in covariates):
        return np.broadcast_to(np.array(values), (rows, len(values)))
    return np.column_stack([np.broadcast_to(x, rows) for x in values]).astype(float, copy=False)


def _basis(covariates: Sequence[np.ndarray], is_triangular: bool) -> np.ndarray:
    """A lower triangular map to covariates of unit mean square that keeps the factor's zeros.

    Those of a Cholesky factor are made orthogonal too, from the last to the first.
    """
    if is_triangular:
        return whitening_basis([matrix[:, ::-1] for matrix in covariates])[::-1, ::-1]
    squares = sum((matrix**2).sum(axis=0) for matrix in covariates) / max(map(len, covariates))
    return np.diag(1 / np.sqrt(np.where(squares > 0, squares, 1)))
