"""Outer effects and coefficients reach a row through a few linear *offsets*.

A row's log density is cut into a function of its offsets, which is compiled, and the linear map
``offsets = X coefficients + Z effects``, which is sparse algebra. So one program serves a family
whatever the random terms are. The entries of ``Z`` are the *loadings*; they depend on the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import Evaluator, derivative
from pgmm.algebra.expression import ZERO, Symbol, variable
from pgmm.integrators.linked.offsets.cut import Cut, KernelTerms, Slot, by_kinds, leaves
from pgmm.integrators.linked.offsets.priors import PriorCut, PriorLoadings
from pgmm.integrators.linked.pattern import Pattern
from pgmm.integrators.sums import Sums
from pgmm.kernel.codegen.routine import NOW, Recorder, Runner
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows.offsets import OffsetKernel
from pgmm.kernel.rows.packs import Packs
from pgmm.kernel.sparse.links import LinkSums
from pgmm.kernel.sparse.triplets import Pairs, Triplets, sampled_products
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term


def _transposed_sum(parts: list[tuple[Any, np.ndarray, Any]], shape: tuple[int, int]) -> Any:
    """(input, offset), from matrices (row, input), each with its first input and its offsets."""
    if not any(sparse.issparse(matrix) for *_, matrix in parts):
        total = np.zeros(shape)
        for start, offsets, matrix in parts:
            total[start : start + matrix.shape[1], offsets] += matrix.T
        return total
    total = sparse.csr_array(shape)
    for start, offsets, matrix in parts:
        own = sparse.coo_array(matrix)
        total += sparse.csr_array((own.data, (start + own.col, offsets[own.row])), shape)
    return total


class TermLoadings:
    """The loadings of one term's rows, which lie slot after slot from ``first`` on."""

    def __init__(self, term: Term, slots: list[Slot], first: int, sums: Sums) -> None:
        self.term, self.sums = term, sums
        self.places = slice(first, first + len(slots) * term.size)
        slopes = {
            (j, leaf): slope
            for j, slot in enumerate(slots)
            for leaf in leaves(slot.loading, "input", "predictor")
            if (slope := derivative(slot.loading, variable(leaf))) is not ZERO
        }
        self.expressions = [slot.loading for slot in slots]
        self._values = Evaluator(self.expressions)
        self._slopes, self._keys = Evaluator([*slopes.values()]), [*slopes]
        # What each symbol is, as a matrix times a run of the inputs.
        self.matrices = {
            leaf: term.designs[leaf.index].matrix
            if leaf.kind == "predictor"
            else np.ones((term.size, 1))
            for _, leaf in slopes
        }

    def _evaluate(self, evaluator: Evaluator, inputs: np.ndarray) -> list[np.ndarray]:
        def value(leaf: Symbol) -> np.ndarray:
            if leaf.kind == "column":
                return self.term.columns[leaf.index]
            own = inputs[self.term.inputs_of(leaf)]
            return self.matrices[leaf] @ own if leaf.kind == "predictor" else own

        return evaluator(value)

    def fill(self, inputs: np.ndarray, loadings: np.ndarray) -> None:
        rows = loadings[self.places].reshape(-1, self.term.size)
        for row, values in zip(rows, self._evaluate(self._values, inputs), strict=True):
            row[:] = values

    def add_scores(self, inputs: np.ndarray, of_loadings: np.ndarray, scores: np.ndarray) -> None:
        rows = of_loadings[self.places].reshape(-1, self.term.size)
        for (j, leaf), slope in zip(self._keys, self._evaluate(self._slopes, inputs), strict=True):
            scores[:, self.term.inputs_of(leaf)] += self.sums.weighted(
                rows[j] * slope, self.matrices[leaf]
            )


class Offsets:
    """The packed rows and the map to their offsets, for one choice of inner effects.

    Attributes
    ----------
    parent
        For each cluster of the kernel, that of the structure. The inner clusters come first. Then
        each of the structure's has one for its rows without an inner effect.
    owner : (offset,)
        The kernel's cluster that it belongs to.
    read, designed
        The inputs that the kernel reads, and those that ``X`` multiplies.
    is_linear : (input,)
        Whether it reaches the rows through ``X`` alone.
    design : (designed input, offset)
        The matrix ``X'``, which is sparse if any of its parts is.
    offset, effect : (loading,)
        Where each loading lies in ``Z``.
    """

    def __init__(self, structure: Structure, pattern: Pattern) -> None:
        self.pattern, self.count = pattern, structure.cluster_count
        inner, is_inner = pattern.inner, pattern.inner.of >= 0
        # The elements of a basis are numbered on from the effects, and are never inner.
        kinds = np.pad(is_inner, (0, structure.fields.size if structure.fields else 0))
        cuts = [Cut(part, kinds) for term in structure.terms for part in by_kinds(term, kinds)]
        cuts += map(PriorCut, structure.priors)
        ends = np.cumsum([cut.term.size for cut in cuts])
        own = KernelTerms.of(cuts, np.split(np.arange(ends[-1]), ends[:-1]))
        owners = [
            inner.of[term.effects[0]]
            if term.effects
            else inner.count + structure.cluster_of(cut.term)
            for term, cut in zip(own.terms, cuts, strict=True)
        ]
        self.parent = np.concatenate([np.zeros(inner.count, int), np.arange(self.count)])
        self.parent[inner.of[is_inner]] = structure.clusters.of[is_inner]
        filled = np.zeros((len(self.parent), inner.dimension), bool)
        filled[inner.of[is_inner], inner.slot[is_inner]] = True
        packs = Packs(own.terms, owners, inner.slot.clip(0), filled, own.scalars)
        self.kernel, self.read = OffsetKernel(packs), own.inputs
        firsts = np.split(self.kernel.first_offsets(ends[-1]), ends[:-1])
        self.owner = np.zeros(self.kernel.size, int)
        for cut, first, owner in zip(cuts, firsts, owners, strict=True):
            self.owner[first + LANES * np.arange(len(cut.offsets))[:, None]] = owner
        self._firsts = [(len(cut.offsets), first) for cut, first in zip(cuts, firsts, strict=True)]
        self.offset_sums = Sums(self.parent[self.owner], self.count)
        self._lay_design(cuts, firsts, structure.inputs.size)
        self._lay_loadings(structure, cuts, firsts)
        self.is_linear[self.read] = False
        for part in self.parts:
            for leaf in part.matrices:
                self.is_linear[part.term.inputs_of(leaf)] = False

    def _lay_design(self, cuts: list[Cut], firsts: list[np.ndarray], inputs: int) -> None:
        self.is_linear = np.zeros(inputs, bool)
        for _, _, design in (each for cut in cuts for each in cut.designs()):
            self.is_linear[design.start : design.start + design.width] = True
        self.designed = np.flatnonzero(self.is_linear)
        parts = [
            (
                np.searchsorted(self.designed, design.start),
                first + k * LANES,
                weight * design.matrix,
            )
            for cut, first in zip(cuts, firsts, strict=True)
            for k, weight, design in cut.designs()
        ]
        self.design = _transposed_sum(parts, (len(self.designed), self.kernel.size))

    def _lay_loadings(
        self, structure: Structure, cuts: list[Cut], firsts: list[np.ndarray]
    ) -> None:
        self.parts: list[TermLoadings] = []
        offsets, effects = [], []
        pairs: list = []
        for cut, first in zip(cuts, firsts, strict=True):
            if slots := [x for x in cut.slots() if x.effects[0] < structure.effects.size]:
                start = self.parts[-1].places.stop if self.parts else 0
                sums = Sums(self.offset_sums.owners[first], self.count)
                self.parts.append(TermLoadings(cut.term, slots, start, sums))
                offsets += [first + slot.offset * LANES for slot in slots]
                effects += [self.pattern.place[slot.effects] for slot in slots]
                pairs += self._pairs_of(slots, start, first)
        self.priors: list[PriorLoadings] = []
        for cut, first in zip(cuts, firsts, strict=True):
            if isinstance(cut, PriorCut):
                own = PriorLoadings(structure, cut.prior, sum(map(len, offsets)), first)
                self.priors.append(own)
                offsets.append(own.offset)
                effects.append(self.pattern.place[own.effect])
                pairs += own.pairs(self.kernel)
        self.offset, self.effect = np.concatenate(offsets), np.concatenate(effects)
        a, b, second = np.hstack(pairs)
        # An effect that has two loadings in a row gets their mixed derivative twice.
        sign = np.where((self.effect[a] == self.effect[b]) & (a != b), -2.0, -1.0)
        self.pairs = Pairs(a, b, self.pattern.find(self.effect[a], self.effect[b]), second, sign)
        # The loadings in rows that hold an inner effect, in the order of their offsets.
        linking = np.flatnonzero(self.offset < self.kernel.inner_size)
        self.linking = linking[np.argsort(self.offset[linking], stable=True)]
        places = self.offset[self.linking]
        links = self.pattern.find_link(self.owner[places], self.effect[self.linking])
        self.link_sums = LinkSums(places, links, len(self.pattern.link_cluster))

    def _pairs_of(
        self, slots: list[Slot], start: int, first: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        rows = start + np.arange(len(first))
        for i, j in combinations_with_replacement(range(len(slots)), 2):
            second = self.kernel.second_of(first, slots[j].offset, slots[i].offset)
            yield rows + j * len(first), rows + i * len(first), second

    def at(self, inputs: np.ndarray) -> LinearMap:
        """The map for one row of inputs: (input,)."""
        loadings = np.empty(len(self.offset))
        for part in self.parts + self.priors:
            part.fill(inputs, loadings)
        fixed = inputs[self.designed] @ self.design
        for prior in self.priors:
            prior.add_fixed(inputs, fixed)
        return LinearMap(self, inputs, inputs[None, self.read], fixed, loadings)

    def unknown_map(self, run: Recorder) -> LinearMap:
        """A map whose arrays are a recorder's."""
        arrays = (
            run.empty(1, len(self.read)),
            run.empty(self.kernel.size),
            run.empty(len(self.offset)),
        )
        return LinearMap(self, np.zeros(0), *arrays, run=run)

    def half_squares(self, x: np.ndarray) -> np.ndarray:
        """The cotangent of the rows' second derivatives in ``x' F'' x / 2``, for (n, offset)."""
        result = np.zeros(self.kernel.size * self.kernel.width)
        for count, first in self._firsts:
            parts = [x.take(first + k * LANES, axis=1) for k in range(count)]
            for i, j in combinations_with_replacement(range(count), 2):
                products = np.einsum("nr,nr->r", parts[i], parts[j])
                result[self.kernel.second_of(first, j, i)] = products / (1 + (i == j))
        return result

    def through_clusters(self, deviations: np.ndarray, x: np.ndarray) -> np.ndarray:
        """That of the ``deviations``, whose sums within an inner cluster are squared in it."""
        size, by_row = self.kernel.inner_size, deviations.swapaxes(1, 2)
        owner, result = self.owner[:size], np.zeros((size, deviations.shape[1]))
        for own in x[:, :size]:
            summing = sparse.csc_array((own, owner, np.arange(size + 1)), (len(self.parent), size))
            result += summing.T @ (summing @ by_row.reshape(result.shape))
        return np.ascontiguousarray(result.reshape(by_row.shape).swapaxes(1, 2))

    def by_cluster(self, x: np.ndarray, run: Runner = NOW) -> np.ndarray:
        """Sums along the last axis, from the kernel's clusters to the structure's."""
        result = run.zeros(*x.shape[:-1], self.count)
        return self._to_parent.add_to(result, np.ascontiguousarray(x), run)

    @cached_property
    def _to_parent(self) -> Triplets:
        return Triplets.summing(self.parent, self.count)

    @cached_property
    def from_linking(self) -> Triplets:
        """Puts values for the ``linking`` loadings in their places among all."""
        return Triplets.summing(self.linking, len(self.offset))


@dataclass(frozen=True)
class Operator:
    times: Callable[[np.ndarray], np.ndarray]

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        return self.times(x)


@dataclass(frozen=True, eq=False)
class LinearMap:
    """``offsets = fixed + Z effects`` at some ``inputs``, where ``fixed`` is ``X coefficients``."""

    layout: Offsets
    inputs: np.ndarray
    kernel_inputs: np.ndarray
    fixed: np.ndarray
    loadings: np.ndarray
    run: Runner = field(default=NOW, kw_only=True)

    @property
    def cotangent_size(self) -> int:
        """The length of a cotangent of the loadings."""
        return len(self.loadings)

    @property
    def z(self) -> Triplets:
        own = self.layout
        return Triplets(self.loadings, own.offset, own.effect, own.kernel.size, self.run)

    @property
    def z_transposed(self) -> Triplets:
        own = self.layout
        return Triplets(self.loadings, own.effect, own.offset, own.pattern.size, self.run)

    def offsets(self, effects: np.ndarray) -> np.ndarray:
        """(batch, offset) from (batch, effect)."""
        result = (self.z @ effects.T).T
        self.run.add(result, self.fixed)
        return result

    def z_vjp(self, of_offsets: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The loadings' cotangent in ``Z effects``, summed over a leading batch axis."""
        own = self.layout
        return sampled_products(of_offsets, own.offset, effects, own.effect, self.run)

    @cached_property
    def _linking(self) -> np.ndarray:
        return self.run.take(self.loadings, self.layout.linking)

    def links(self, deviations: np.ndarray) -> np.ndarray:
        """``Y`` (link, node), from the inner rows' ``deviations``."""
        return self.layout.link_sums(self._linking, deviations, self.run)

    def links_vjp(
        self, deviations: np.ndarray, of_links: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of the ``deviations`` and of the loadings."""
        own, run = self.layout, self.run
        of_deviations, of_linking = own.link_sums.vjp(self._linking, deviations, of_links, run)
        return of_deviations, own.from_linking.times(of_linking, run)

    def entries(self, seconds: np.ndarray) -> np.ndarray:
        """``B = -Z' seconds Z`` on its pattern."""
        own = self.layout
        return own.pairs.entries(self.loadings, seconds, len(own.pattern.row), self.run)

    def entries_vjp(
        self, seconds: np.ndarray, of_entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of the ``seconds`` and of the loadings."""
        return self.layout.pairs.entries_vjp(self.loadings, seconds, of_entries, self.run)

    def scores(
        self, of_offsets: np.ndarray, of_loadings: np.ndarray, direct: np.ndarray
    ) -> np.ndarray:
        """(cluster, input), from the cotangents and the kernel's ``direct`` scores."""
        own = self.layout
        scores = np.zeros((own.count, len(self.inputs)))
        scores[:, own.designed] = own.offset_sums.weighted(of_offsets, own.design.T)
        np.add.at(scores.T, own.read, own.by_cluster(direct.T))
        for part in own.parts:
            part.add_scores(self.inputs, of_loadings, scores)
        for prior in own.priors:
            prior.add_scores(self.inputs, of_offsets, of_loadings, scores)
        return scores
