"""Outer effects and coefficients reach a row through a few linear *offsets*.

A row's log density is cut into a function of its offsets, which is compiled, and the linear map
``offsets = X coefficients + Z effects``, which is sparse algebra. So one program serves a family
whatever the random terms are. The entries of ``Z`` are the *loadings*; they depend on the inputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from pgmm.algebra.calculus import Evaluator, derivative, rebuild, substitute
from pgmm.algebra.expression import (
    ZERO,
    Expr,
    Symbol,
    factors,
    intercept,
    linear,
    summands,
    symbol,
    variable,
)
from pgmm.integrators.linked.pattern import Pattern
from pgmm.kernel.links import LinkSums
from pgmm.kernel.offsets import OffsetKernel
from pgmm.kernel.packs import Packs
from pgmm.kernel.simd import LANES
from pgmm.kernel.sweep import offsets_of
from pgmm.structure.structure import Structure
from pgmm.structure.terms import Term

_NO_EFFECTS = np.zeros(0)


def by_kinds(term: Term, is_inner: np.ndarray) -> list[Term]:
    """The term in parts, in each of which every slot is wholly inner or wholly outer."""
    kinds = [is_inner[effects] for effects in term.effects]
    for kind in kinds:
        if kind.any() and not kind.all():
            halves = (term.select(np.flatnonzero(rows)) for rows in (kind, ~kind))
            return [part for half in halves for part in by_kinds(half, is_inner)]
    return [term]


def _leaves(x: Expr, kind: str) -> list[Symbol]:
    return sorted((leaf for leaf in x.symbols if leaf.kind == kind), key=lambda leaf: leaf.index)


class _Cut:
    """A term's ``density`` in ``offset`` symbols, and the expressions that those stand for."""

    def __init__(self, term: Term, is_inner: np.ndarray) -> None:
        self.term = term
        self.outer = {
            leaf
            for leaf in _leaves(term.density, "effect")
            if not is_inner[term.effects[leaf.index][0]]
        }
        self.offsets: dict[Expr, Expr] = {}
        self._done: dict[Expr, Expr] = {}
        self.density = self._cut(term.density)

    def _is_linear(self, x: Expr) -> bool:
        """Whether ``x`` is a combination of outer effects, by inputs and columns alone."""
        if x.op == "sum":
            return not intercept(x) and all(map(self._is_linear, x.args))
        if x.op == "product":
            rest = [(b, p) for b, p in factors(x) if not b.kinds <= {"input", "column"}]
            return len(rest) == 1 and rest[0][1] == 1 and self._is_linear(rest[0][0])
        return x.op == "symbol" and x.value in self.outer

    def _cut(self, x: Expr) -> Expr:
        if not x.symbols & self.outer and "predictor" not in x.kinds:
            return x
        if x not in self._done:
            self._done[x] = self._cut_anew(x)
        return self._done[x]

    def _cut_anew(self, x: Expr) -> Expr:
        group = [
            (t, c)
            for t, c in summands(x)
            if self._is_linear(t) or (t.op == "symbol" and t.value.kind == "predictor")
        ]
        # A lone multiple of a sum is left, as that sum is likely to be an offset elsewhere.
        is_multiple = len(group) == 1 and any(
            a.op == "sum" and a.symbols & self.outer for a in group[0][0].args
        )
        if not group or is_multiple:
            return rebuild(x, [self._cut(a) for a in x.args])
        unit = group[0][1]
        meaning = linear((t, c / unit) for t, c in group)
        offset = self.offsets.setdefault(meaning, symbol("offset", len(self.offsets)))
        return unit * offset + self._cut(x - linear(group))

    def compiled(self, inputs: dict[Expr, Expr], rows: np.ndarray) -> Term:
        """The term for the kernel, with only what it reads and with ``rows`` as a last column.

        ``inputs`` gathers the new names of the inputs, which all terms share.
        """
        term, effects, columns = (
            self.term,
            *(_leaves(self.density, k) for k in ("effect", "column")),
        )
        for leaf in _leaves(self.density, "input"):
            inputs.setdefault(variable(leaf), symbol("input", len(inputs)))
        names = {
            variable(leaf): variable(replace(leaf, index=j))
            for leaves in (effects, columns)
            for j, leaf in enumerate(leaves)
        }
        return replace(
            term,
            density=substitute(self.density, names | inputs),
            effects=tuple(term.effects[leaf.index] for leaf in effects),
            columns=(*(term.columns[leaf.index] for leaf in columns), rows),
            designs=(),
        )

    def slots(self) -> Iterator[tuple[int, np.ndarray, Expr]]:
        """Each outer effect in each offset: the offset's number, the effects and the loading."""
        for k, offset in enumerate(self.offsets):
            for leaf in _leaves(offset, "effect"):
                yield k, self.term.effects[leaf.index], derivative(offset, variable(leaf))


@dataclass(frozen=True)
class _Part:
    """A term's loadings, which lie slot after slot from ``first`` on, and their derivatives."""

    term: Term
    first: int
    owners: np.ndarray
    loadings: Evaluator
    derivatives: Evaluator
    places: list[tuple[int, int]]  # the slot and the input of each derivative

    def slot(self, number: int) -> slice:
        return slice(
            self.first + number * self.term.size, self.first + (number + 1) * self.term.size
        )


class Offsets:
    """The packed rows and the map to their offsets, for one choice of inner effects.

    Attributes
    ----------
    parent
        For each cluster of the kernel, that of the structure. The inner clusters come first. Then
        each of the structure's has one for its rows without an inner effect.
    read
        The inputs that the kernel reads.
    design : (input after the scalars, offset)
        The matrix ``X'``.
    offset, effect : (loading,)
        Where each loading lies in ``Z``.
    owner : (offset,)
        The kernel's cluster that it belongs to.
    """

    def __init__(self, structure: Structure, pattern: Pattern) -> None:
        self.pattern, self.count = pattern, structure.cluster_count
        self.scalars, self.inputs = structure.inputs.scalars, structure.inputs.size
        inner, is_inner = pattern.inner, pattern.inner.of >= 0
        cuts = [_Cut(part, is_inner) for t in structure.terms for part in by_kinds(t, is_inner)]
        ends = np.cumsum([cut.term.size for cut in cuts])
        rows = np.split(np.arange(ends[-1]), ends[:-1])
        names: dict[Expr, Expr] = {}
        terms = [cut.compiled(names, own) for cut, own in zip(cuts, rows, strict=True)]
        self.read = np.array([name.value.index for name in names], int)
        owners = [
            inner.of[term.effects[0]]
            if term.effects
            else inner.count + structure.cluster_of(cut.term)
            for term, cut in zip(terms, cuts, strict=True)
        ]
        self.parent = np.concatenate([np.zeros(inner.count, int), np.arange(self.count)])
        self.parent[inner.of[is_inner]] = structure.clusters.of[is_inner]
        filled = np.zeros((len(self.parent), inner.dimension), bool)
        filled[inner.of[is_inner], inner.slot[is_inner]] = True
        self.kernel = OffsetKernel(Packs(terms, owners, inner.slot.clip(0), filled, len(names)))
        firsts = np.split(self._first_offsets(ends[-1]), ends[:-1])
        self.owner = np.zeros(self.kernel.size, int)
        self.design = np.zeros((self.inputs - self.scalars, self.kernel.size))
        for cut, first, owner in zip(cuts, firsts, owners, strict=True):
            for k, offset in enumerate(cut.offsets):
                self.owner[first + k * LANES] = owner
                self._add_designs(cut.term, offset, first + k * LANES)
        self._lay_loadings(cuts, firsts)

    def _first_offsets(self, rows: int) -> np.ndarray:
        """Where each row's first offset lies, from the numbers in its last column."""
        kernel, packs, firsts = self.kernel, self.kernel.packs, np.zeros(rows, int)
        for number, term in enumerate(kernel.form.terms):
            if not offsets_of(term.density):
                continue
            data, ends, counts = (
                packs.arguments[f"{x} {number}"] for x in ("data", "ends", "counts")
            )
            pack = np.repeat(np.arange(len(counts)), np.diff(ends))
            is_present = (np.arange(len(pack)) - ends[pack])[:, None] < (counts * packs.real)[pack]
            step, lane = np.nonzero(is_present)
            place = step * len(offsets_of(term.density)) * LANES + lane
            firsts[data[step, term.columns - 1, lane].astype(int)] = kernel.firsts[number] + place
        return firsts

    def _add_designs(self, term: Term, offset: Expr, places: np.ndarray) -> None:
        for leaf, weight in summands(offset):
            if leaf.kinds == {"predictor"}:
                design = term.designs[leaf.value.index]
                start = design.start - self.scalars
                rows = design.rows(slice(None))
                self.design[start : start + design.width, places] += weight * rows.T

    def _lay_loadings(self, cuts: list[_Cut], firsts: list[np.ndarray]) -> None:
        """List the loadings, and each pair of them in a row, which makes an entry of ``B``."""
        self._parts: list[_Part] = []
        offsets, effects, pairs, total = [], [], [], 0
        for cut, first in zip(cuts, firsts, strict=True):
            if not (slots := list(cut.slots())):
                continue
            slopes = {
                (j, leaf.index): slope
                for j, (*_, loading) in enumerate(slots)
                for leaf in _leaves(loading, "input")
                if (slope := derivative(loading, variable(leaf))) is not ZERO
            }
            evaluators = (
                Evaluator([loading for *_, loading in slots]),
                Evaluator([*slopes.values()]),
            )
            owners = self.parent[self.owner[first]]
            self._parts.append(_Part(cut.term, total, owners, *evaluators, [*slopes]))
            offsets += [first + k * LANES for k, *_ in slots]
            effects += [self.pattern.place[own] for _, own, _ in slots]
            places = total + np.arange(len(slots) * len(first)).reshape(len(slots), -1)
            pairs += [(b, a) for a, b in combinations_with_replacement(places, 2)]
            total += places.size
        self.offset, self.effect = np.concatenate(offsets), np.concatenate(effects)
        self._a, self._b = a, b = np.hstack(pairs)
        self._entry = self.pattern.find(self.effect[a], self.effect[b])
        self._second = self._second_of(self.offset[a], self.offset[b])
        # An effect that has two loadings in a row gets their mixed derivative twice.
        self._sign = -1 - ((self.effect[a] == self.effect[b]) & (a != b)).astype(np.int8)
        self._order = np.argsort(self.offset, stable=True)
        self._starts = np.searchsorted(self.offset[self._order], np.arange(self.kernel.size + 1))
        self._columns = self.effect[self._order]
        # The loadings in rows that hold an inner effect, each with its link.
        self.linking = self._order[: self._starts[self.kernel.inner_size]]
        clusters = self.owner[self.offset[self.linking]]
        links = self.pattern.find_link(clusters, self.effect[self.linking])
        self.link_sums = LinkSums(self.offset[self.linking], links, len(self.pattern.link_cluster))

    def _second_of(self, later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """The place in the kernel's ``seconds`` for two offsets of a row."""
        number = self._number[earlier // LANES]
        return (later // LANES * self.kernel.width + number) * LANES + later % LANES

    @cached_property
    def _number(self) -> np.ndarray:
        """For each vector of offsets, which of its rows' it holds."""
        kernel, numbers = self.kernel, np.zeros(self.kernel.size // LANES, int)
        for n, (term, first) in enumerate(zip(kernel.form.terms, kernel.firsts, strict=True)):
            own = np.tile(
                range(len(offsets_of(term.density))), kernel.packs.arguments[f"ends {n}"][-1]
            )
            numbers[first // LANES :][: len(own)] = own
        return numbers

    def at(self, inputs: np.ndarray) -> LinearMap:
        """The map for one row of inputs: (input,)."""
        loadings = np.empty(len(self.offset))
        for part in self._parts:
            for j, values in enumerate(part.loadings(part.term.lookup(inputs, _NO_EFFECTS))):
                loadings[part.slot(j)] = values
        return LinearMap(self, inputs, loadings)

    def by_cluster(self, x: np.ndarray) -> np.ndarray:
        """Sums along the first axis, from the kernel's clusters to the structure's."""
        return x.sum(axis=0)[None] if self.count == 1 else self._to_parent @ x

    @cached_property
    def _to_parent(self) -> sparse.csr_array:
        each = np.arange(len(self.parent))
        return sparse.csr_array((np.ones(len(each)), (self.parent, each)))


@dataclass(frozen=True, eq=False)
class LinearMap:
    """``offsets = X coefficients + Z effects`` at some inputs."""

    layout: Offsets
    inputs: np.ndarray
    loadings: np.ndarray

    @cached_property
    def kernel_inputs(self) -> np.ndarray:
        return self.inputs[None, self.layout.read]

    @cached_property
    def fixed(self) -> np.ndarray:
        return self.inputs[self.layout.scalars :] @ self.layout.design

    @cached_property
    def z(self) -> sparse.csr_array:
        own = self.layout
        arrays = self.loadings[own._order], own._columns, own._starts
        return sparse.csr_array(arrays, (own.kernel.size, own.pattern.size))

    @cached_property
    def z_transposed(self) -> sparse.csc_array:
        return self.z.T

    def z_vjp(self, of_offsets: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The loadings' cotangent in ``Z effects``, summed over a leading batch axis."""
        own = self.layout
        return np.einsum("dl,dl->l", of_offsets.take(own.offset, 1), effects.take(own.effect, 1))

    @cached_property
    def _linking(self) -> np.ndarray:
        return self.loadings[self.layout.linking]

    def links(self, deviations: np.ndarray) -> np.ndarray:
        """``Y`` (link, node), from the inner rows' ``deviations``."""
        return self.layout.link_sums(self._linking, deviations)

    def links_vjp(
        self, deviations: np.ndarray, of_links: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of the ``deviations`` and of the loadings."""
        own, of_loadings = self.layout, np.zeros(len(self.loadings))
        of_deviations, of_loadings[own.linking] = own.link_sums.vjp(
            self._linking, deviations, of_links
        )
        return of_deviations, of_loadings

    @cached_property
    def _products(self) -> np.ndarray:
        own = self.layout
        return own._sign * self.loadings[own._a] * self.loadings[own._b]

    def entries(self, seconds: np.ndarray) -> np.ndarray:
        """``B = -Z' seconds Z`` on its pattern."""
        own = self.layout
        return np.bincount(own._entry, self._products * seconds[own._second], len(own.pattern.row))

    def entries_vjp(
        self, seconds: np.ndarray, of_entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cotangents of the ``seconds`` and of the loadings."""
        own, loadings = self.layout, self.loadings
        of_pairs = of_entries[own._entry]
        of_seconds = np.bincount(own._second, of_pairs * self._products, len(seconds))
        of_products = of_pairs * own._sign * seconds[own._second]
        of_loadings = np.bincount(own._a, of_products * loadings[own._b], len(loadings))
        of_loadings += np.bincount(own._b, of_products * loadings[own._a], len(loadings))
        return of_seconds, of_loadings

    def scores(
        self, of_offsets: np.ndarray, of_loadings: np.ndarray, direct: np.ndarray
    ) -> np.ndarray:
        """(cluster, input), from the cotangents and the kernel's ``direct`` scores."""
        own = self.layout
        scores = np.zeros((own.count, own.inputs))
        scores[:, own.read] = own.by_cluster(direct)
        if own.count == 1:
            scores[0, own.scalars :] = own.design @ of_offsets
        else:
            arrays = of_offsets, own.parent[own.owner], np.arange(len(of_offsets) + 1)
            summing = sparse.csc_array(arrays, (own.count, len(of_offsets)))
            scores[:, own.scalars :] = summing @ own.design.T
        for part in own._parts:
            slopes = part.derivatives(part.term.lookup(self.inputs, _NO_EFFECTS))
            for (slot, i), slope in zip(part.places, slopes, strict=True):
                rows = of_loadings[part.slot(slot)] * slope
                scores[:, i] += (
                    rows.sum() if own.count == 1 else np.bincount(part.owners, rows, own.count)
                )
        return scores
