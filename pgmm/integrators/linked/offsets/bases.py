"""The offsets of rows that read constant bases, such as smooths.

A basis gives each row a loading for every one of its effects, and their pairs would be far too many
to list. But those loadings are a constant dense design ``W`` with each column times one input. So
their part of ``Z`` is ``W`` times a few *scales*, and their part of ``B`` is one product by BLAS.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from pgmm.algebra.calculus import Evaluator, derivative, substitute
from pgmm.algebra.expression import ZERO, Expr, variable
from pgmm.integrators.linked.offsets.cut import Cut, Slot, leaves
from pgmm.integrators.linked.offsets.linear_map import LinearMap, Offsets, Operator
from pgmm.integrators.linked.pattern import Pattern
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.sparse.triplets import Triplets, sampled_products
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term

_CHUNK = 1 << 16  # numbers in a run of rows, which stays in the cache
_LONGEST_PIECE = 64  # rows
_ONE = -1  # stands for the input of a loading that is constant


def reads_only_bases(structure: Structure) -> bool:
    """Whether each field is a constant basis, whose loadings are linear in the inputs."""
    if not (structure.fields and structure.fields.are_constant):
        return False
    size = structure.effects.size
    blocks = {name for block in structure.blocks for name in block.names}
    owners = {structure.effects.owner(field.sources[0])[0] for field in structure.fields.members}
    is_loose = any(
        term.effects[leaf.index][0] >= size
        for term in structure.terms
        for leaf in leaves(term.outer or term.density, "effect")
    )
    return owners <= blocks and not is_loose


def _covariates(term: Term, loading: Expr) -> Iterator[tuple[int, Any]]:
    """Each input in a loading, with what it multiplies in the rows."""
    symbols = leaves(loading, "input", "predictor")

    def in_rows(x: Expr) -> Any:
        return Evaluator([x])(lambda leaf: term.columns[leaf.index])[0]

    if (constant := substitute(loading, {variable(leaf): ZERO for leaf in symbols})) is not ZERO:
        yield _ONE, in_rows(constant)
    for leaf in symbols:
        slope, at = in_rows(derivative(loading, variable(leaf))), term.inputs_of(leaf)
        matrix = term.designs[leaf.index].rows(slice(None)).T if leaf.kind == "predictor" else [1]
        yield from zip(range(at.start, at.stop), (slope * x for x in matrix), strict=True)


@dataclass(frozen=True, eq=False)
class Panel:
    """The part of ``W`` for one offset of one term's rows.

    Attributes
    ----------
    number, first : (row,)
        The offset's number in the term, and where each row's first offset lies.
    matrix : (column, row)
    columns
        Its place among all the columns of ``W``.
    effects : (column,)
        The outer effect that each multiplies.
    """

    term: Term
    number: int
    first: np.ndarray
    matrix: np.ndarray
    columns: slice
    effects: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.first + self.number * LANES

    @cached_property
    def distinct(self) -> list[slice]:
        """Runs of the columns, in none of which an effect comes twice."""
        ends = [0, *(np.flatnonzero(np.diff(self.effects) <= 0) + 1), len(self.effects)]
        is_one_run = len(set(self.effects.tolist())) == len(self.effects)
        return [slice(None)] if is_one_run else list(map(slice, ends, ends[1:]))

    def runs(self) -> Iterator[slice]:
        step = max(_CHUNK // len(self.matrix), len(self.matrix))
        return (slice(start, start + step) for start in range(0, len(self.first), step))


@dataclass(frozen=True, eq=False)
class _Square:
    """Two panels of one term, with the places of their second derivatives and of their entries.

    Each entry of their product adds to its place with this ``share``.
    """

    left: Panel
    right: Panel
    seconds: np.ndarray
    places: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True, eq=False)
class _Crossing:
    """A panel and an ordinary slot of its term, with each row's ``level`` among the slot's effects.

    The ``places`` and ``shares`` of the entries are (column, level).
    """

    panel: Panel
    loadings: slice
    seconds: np.ndarray
    level: np.ndarray
    places: np.ndarray
    shares: np.ndarray


class _Linking:
    """A panel whose rows hold inner effects, with each cluster's rows in pieces of one length.

    A sum over a cluster's rows, for every node and column, is then a few small matrix products.

    Attributes
    ----------
    matrix : (piece, row, column)
        The panel's rows, and zeros where a cluster's last piece is short.
    level : (piece,)
        Its cluster, among those of the ``places`` (level, column) of the links.
    """

    def __init__(self, panel: Panel, owner: np.ndarray, pattern: Pattern) -> None:
        self.panel, order = panel, np.argsort(owner[panel.first], stable=True)
        clusters, starts, sizes = np.unique(owner[panel.first[order]], True, return_counts=True)
        length = int(np.clip(sizes.mean() / 2, 1, _LONGEST_PIECE))
        pieces = -(-sizes // length)
        self.starts, self.level = np.cumsum(pieces) - pieces, np.arange(len(sizes)).repeat(pieces)
        self.slots = np.arange(len(order)) + (length * self.starts - starts).repeat(sizes)
        self.steps, self.lanes = np.divmod(panel.offsets[order], LANES)
        self.matrix = np.zeros((len(self.level), length, len(panel.matrix)))
        self.matrix.reshape(-1, len(panel.matrix))[self.slots] = panel.matrix.T[order]
        self.places = pattern.find_link(clusters[:, None], panel.effects)

    def sums(self, deviations: np.ndarray) -> np.ndarray:
        """Of the rows times their deviations: (level, column, node)."""
        padded = np.zeros((*self.matrix.shape[:2], deviations.shape[1]))
        padded.reshape(-1, deviations.shape[1])[self.slots] = deviations[self.steps, :, self.lanes]
        return np.add.reduceat(self.matrix.mT @ padded, self.starts)

    def add_vjp(self, of_sums: np.ndarray, of_deviations: np.ndarray) -> None:
        padded = (self.matrix @ of_sums[self.level]).reshape(-1, of_sums.shape[-1])
        of_deviations[self.steps, :, self.lanes] += padded[self.slots]


class BasisOffsets(Offsets):
    """``scale_inputs`` are the inputs that multiply the columns of ``W``."""

    def _lay_loadings(
        self, structure: Structure, cuts: list[Cut], firsts: list[np.ndarray]
    ) -> None:
        super()._lay_loadings(structure, cuts, firsts)
        self.panels: list[Panel] = []
        self.squares: list[_Square] = []
        self.crossings: list[_Crossing] = []
        self.linkings: list[_Linking] = []
        self.scale_inputs = np.zeros(0, int)
        for cut, first in zip(cuts, firsts, strict=True):
            slots = [slot for slot in cut.slots() if slot.effects[0] >= structure.effects.size]
            own = [
                self._panel(structure, cut.term, first, [x for x in slots if x.offset == number])
                for number in sorted({slot.offset for slot in slots})
            ]
            self.panels += own
            self.squares += [self._square(*x) for x in combinations_with_replacement(own, 2)]
            self.crossings += [x for panel in own for x in self._crossings(panel)]
            if first[0] < self.kernel.inner_size:
                self.linkings += [_Linking(x, self.owner, self.pattern) for x in own]

    def _panel(
        self, structure: Structure, term: Term, first: np.ndarray, slots: list[Slot]
    ) -> Panel:
        assert structure.fields is not None
        parts = [
            (*structure.fields.locate(slot.effects - structure.effects.size), *each)
            for slot in slots
            for each in _covariates(term, slot.loading)
        ]
        widths = [len(basis.sources) for basis, *_ in parts]
        matrix, start = np.empty((sum(widths), term.size)), len(self.scale_inputs)
        effects = self.pattern.place[np.concatenate([basis.sources for basis, *_ in parts])]
        panel = Panel(
            term, slots[0].offset, first, matrix, slice(start, start + len(matrix)), effects
        )
        views = np.split(matrix, np.cumsum(widths))
        for view, (basis, rows, _, covariate) in zip(views, parts, strict=False):
            scales = np.broadcast_to(covariate, term.size)
            for at in panel.runs():
                np.multiply(basis.matrix.take(rows[at], axis=0).T, scales[at], out=view[:, at])
        inputs = np.repeat([number for _, _, number, _ in parts], widths)
        self.scale_inputs = np.append(self.scale_inputs, inputs)
        return panel

    def _seconds(self, first: np.ndarray, a: int, b: int) -> np.ndarray:
        return self.kernel.second_of(first, max(a, b), min(a, b))

    def _square(self, left: Panel, right: Panel) -> _Square:
        places = self.pattern.find(left.effects[:, None], right.effects)
        shares = (1 if left is right else 2) / self.pattern.multiplicity[places]
        return _Square(
            left, right, self._seconds(left.first, left.number, right.number), places, shares
        )

    def _crossings(self, panel: Panel) -> Iterator[_Crossing]:
        for part in (part for part in self.parts if part.term is panel.term):
            for start in range(part.places.start, part.places.stop, panel.term.size):
                at, number = (
                    slice(start, start + panel.term.size),
                    self.offset[start] - panel.first[0],
                )
                effects, level = np.unique(self.effect[at], return_inverse=True)
                places = self.pattern.find(panel.effects[:, None], effects)
                seconds = self._seconds(panel.first, panel.number, number // LANES)
                yield _Crossing(
                    panel, at, seconds, level, places, 2 / self.pattern.multiplicity[places]
                )

    def at(self, inputs: np.ndarray) -> BasisMap:
        plain, scales = super().at(inputs), np.append(inputs, 1)[self.scale_inputs]
        arrays = inputs, plain.kernel_inputs, plain.fixed, plain.loadings
        return BasisMap(self, *arrays, plain, scales)


@dataclass(frozen=True, eq=False)
class BasisMap(LinearMap):
    """A cotangent of its loadings is that of the ``plain`` ones, then that of the ``scales``."""

    layout: BasisOffsets
    plain: LinearMap
    scales: np.ndarray

    @property
    def cotangent_size(self) -> int:
        return len(self.loadings) + len(self.scales)

    @property
    def z(self) -> Any:
        def times(x: np.ndarray) -> np.ndarray:
            result = self.plain.z @ x
            for panel in self.layout.panels:
                result.T[..., panel.offsets] += x[panel.effects].T * self._of(panel) @ panel.matrix
            return result

        return Operator(times)

    @property
    def z_transposed(self) -> Any:
        def times(x: np.ndarray) -> np.ndarray:
            result = self.plain.z_transposed @ x
            for panel in self.layout.panels:
                np.add.at(result, panel.effects, (_sums(panel, x.T) * self._of(panel)).T)
            return result

        return Operator(times)

    def _of(self, panel: Panel) -> np.ndarray:
        return self.scales[panel.columns]

    def z_vjp(self, of_offsets: np.ndarray, effects: np.ndarray) -> np.ndarray:
        parts = ((_sums(x, of_offsets) * effects[:, x.effects]).sum(0) for x in self.layout.panels)
        return np.concatenate([self.plain.z_vjp(of_offsets, effects), *parts])

    def links(self, deviations: np.ndarray) -> np.ndarray:
        links, nodes = self.plain.links(deviations), deviations.shape[1]
        for own in self.layout.linkings:
            sums = own.sums(deviations) * self._of(own.panel)[:, None]
            for columns in own.panel.distinct:
                links[own.places[:, columns], :nodes] += sums[:, columns]
        return links

    def links_vjp(
        self, deviations: np.ndarray, of_links: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        of_deviations, of_loadings = self.plain.links_vjp(deviations, of_links)
        of_scales = np.zeros(len(self.scales))
        for own in self.layout.linkings:
            of_sums = of_links[own.places, : deviations.shape[1]]
            of_scales[own.panel.columns] += np.einsum("lcn,lcn->c", of_sums, own.sums(deviations))
            own.add_vjp(of_sums * self._of(own.panel)[:, None], of_deviations)
        return of_deviations, np.append(of_loadings, of_scales)

    def _crossed(self, own: _Crossing, seconds: np.ndarray) -> np.ndarray:
        """Minus the product of the panel and the slot's part of ``Z``: (column, level)."""
        weights = -seconds[own.seconds] * self.loadings[own.loadings]
        summing = Triplets.summing(own.level, own.places.shape[1], weights)
        return (summing @ own.panel.matrix.T).T

    def entries(self, seconds: np.ndarray) -> np.ndarray:
        entries = self.plain.entries(seconds)
        for own in self.layout.squares:
            left, right, weights = own.left.matrix, own.right.matrix, -seconds[own.seconds]
            gram = sum(left[:, at] * weights[at] @ right[:, at].T for at in own.left.runs())
            gram *= np.outer(self._of(own.left), self._of(own.right)) * own.shares
            entries += np.bincount(own.places.ravel(), gram.ravel(), len(entries))
        for cross in self.layout.crossings:
            sums = self._crossed(cross, seconds) * self._of(cross.panel)[:, None] * cross.shares
            entries += np.bincount(cross.places.ravel(), sums.ravel(), len(entries))
        return entries

    def entries_vjp(
        self, seconds: np.ndarray, of_entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        of_seconds, of_loadings = self.plain.entries_vjp(seconds, of_entries)
        of_scales = np.zeros(len(self.scales))
        for own in self.layout.squares:
            of_gram, weights = of_entries[own.places] * own.shares, seconds[own.seconds]
            sides = (own.left, own.right, of_gram), (own.right, own.left, of_gram.T)
            for one, other, matrix in sides[: 1 if own.left is own.right else 2]:
                matrix, leverages = matrix * self._of(other), np.empty(len(weights))
                for at in one.runs():
                    products = one.matrix[:, at] * (matrix @ other.matrix[:, at])
                    of_scales[one.columns] -= products @ weights[at] * (1 + (one is other))
                    leverages[at] = self._of(one) @ products
            of_seconds[own.seconds] -= leverages
        for cross in self.layout.crossings:
            panel, of_sums = cross.panel, of_entries[cross.places] * cross.shares
            of_scales[panel.columns] += np.vecdot(of_sums, self._crossed(cross, seconds))
            of_sums *= self._of(panel)[:, None]
            rows = sampled_products(of_sums, cross.level, panel.matrix, np.arange(len(cross.level)))
            of_seconds[cross.seconds] -= rows * self.loadings[cross.loadings]
            of_loadings[cross.loadings] -= rows * seconds[cross.seconds]
        return of_seconds, np.append(of_loadings, of_scales)

    def scores(
        self, of_offsets: np.ndarray, of_loadings: np.ndarray, direct: np.ndarray
    ) -> np.ndarray:
        of_plain, of_scales = np.split(of_loadings, [len(self.loadings)])
        scores, inputs = self.plain.scores(of_offsets, of_plain, direct), self.layout.scale_inputs
        np.add.at(scores[0], inputs[inputs != _ONE], of_scales[inputs != _ONE])
        return scores


def _sums(panel: Panel, x: np.ndarray) -> np.ndarray:
    """``W' x``: (..., column) from (..., offset)."""
    return x.take(panel.offsets, axis=-1) @ panel.matrix.T
