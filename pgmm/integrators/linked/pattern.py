"""Which effects are inner and which outer, and the sparse curvature of the outer ones.

Given the *outer* effects, the *inner* ones fall into small independent clusters. Once those are
integrated out, the curvature of the outer ones is ``B - Y'Y``. ``B`` joins effects that meet in a
row. ``Y`` has a few rows for each inner cluster, and a *link* to each outer effect that it meets.
A row that reads a field meets all the effects behind it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.integrators.sums import Sums
from pgmm.kernel.sparse.links import Links
from pgmm.structure.clusters import Clusters, components
from pgmm.structure.structure import Structure
from pgmm.structure.terms.term import Term

MAX_INNER = 4  # effects in a cluster that a product rule integrates


def no_clusters(size: int) -> Clusters:
    return Clusters(np.full(size, -1), np.full(size, -1), 0, 0)


def find_inner(structure: Structure, most: int) -> Clusters:
    """The largest variables that, given the rest, form clusters of at most ``most`` effects.

    Where all could be inner, none is.
    """
    size, fields = structure.effects.size, structure.fields
    chosen, inner = np.zeros(size, bool), no_clusters(size)
    terms = [without_fields(term, size) for term in structure.terms]
    joined = [prior.effects.min() for prior in structure.priors]
    for at in sorted(structure.effects.slices.values(), key=lambda at: at.start - at.stop):
        if at.start in joined or (fields is not None and at.start in fields.sources):
            continue
        chosen[at] = True
        found = components(terms, chosen)
        in_a_row = max(sum(int(chosen[e[0]]) for e in term.effects) for term in terms)
        if found.dimension <= min(most, in_a_row):
            inner = found
        else:
            chosen[at] = False
    return no_clusters(size) if chosen.all() else inner


def without_fields(term: Term, size: int) -> Term:
    """The term with the indices of true effects alone, of which there are ``size``."""
    return replace(term, effects=tuple(e for e in term.effects if e[0] < size))


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    keys = np.sort(np.concatenate([np.zeros(0, np.int64), *parts]))
    return keys[np.diff(keys, prepend=-1) > 0]  # np.unique hashes, which is far slower


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Places among sorted ``keys``. That of an absent one is -1."""
    if not len(keys):
        return np.full(wanted.shape, -1)
    at = np.searchsorted(keys, wanted)
    return np.where(keys.take(at, mode="clip") == wanted, at, -1)


class Pattern:
    """Where ``B`` and ``Y`` have entries. ``B`` is stored as its lower triangle, row by row.

    Attributes
    ----------
    outer : (outer effect,)
        Their indices among all effects. ``place`` maps those back, with -1 for an inner effect.
    block : (outer effect,)
        Each one's cluster in the structure. The curvature is zero between two of those.
    variable : (outer effect,)
        The number of each one's variable.
    """

    def __init__(self, structure: Structure, inner: Clusters) -> None:
        self.inner, self.outer = inner, np.flatnonzero(inner.of < 0)
        n = self.size = len(self.outer)
        self.place = np.full(len(inner.of), -1)
        self.place[self.outer] = np.arange(n)
        self.block, self.blocks = structure.clusters.of[self.outer], structure.cluster_count
        ends = [at.stop for at in structure.effects.slices.values()]
        self.variable = np.searchsorted(ends, self.outer, "right")
        entries, links = [np.arange(n) * (n + 1)], []
        self.has_fields, self.has_priors = structure.fields is not None, bool(structure.priors)
        for prior in structure.priors:
            entries.append(self._key(*(self.place[x] for x in prior.links())).ravel())
        if structure.fields is not None:
            sources = self.place[structure.fields.sources]
            seen = [
                e for t in structure.terms if t.fields for e in t.effects if e[0] < len(inner.of)
            ]
            near = _distinct([*seen, structure.fields.sources])
            entries.append(self._key(self.place[near[inner.of[near] < 0], None], sources).ravel())
            links.append((inner.of[near[inner.of[near] >= 0], None] * n + sources).ravel())
        for term in (without_fields(term, len(inner.of)) for term in structure.terms):
            places = [self.place[effects] for effects in term.effects]
            places = [place for place in places if place.max() >= 0]
            for a, b in combinations(places, 2):
                entries.append(self._key(a, b)[np.minimum(a, b) >= 0])
            if inner.count and places:
                cluster = np.max([inner.of[effects] for effects in term.effects], axis=0)
                links += [(cluster * n + a)[np.minimum(cluster, a) >= 0] for a in places]
        self._entry_keys, self._link_keys = _distinct(entries), _distinct(links)
        self.row, self.column = np.divmod(self._entry_keys, n)
        self.diagonal = np.flatnonzero(self.row == self.column)
        self.link_cluster, linked = np.divmod(self._link_keys, n)
        self.links = Links(np.searchsorted(self.link_cluster, np.arange(inner.count + 1)), linked)
        self._derived: dict[Any, Any] = {}

    def derived[T](self, make: Callable[[Pattern], T]) -> T:
        """``make(self)``, made once."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    def _key(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.maximum(a, b).astype(np.int64) * self.size + np.minimum(a, b)

    def find(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The entries of ``B`` for pairs of outer effects, or -1."""
        return _find(self._entry_keys, self._key(a, b))

    def find_link(self, cluster: np.ndarray, effect: np.ndarray) -> np.ndarray:
        """The links between inner clusters and outer effects, or -1."""
        return _find(self._link_keys, cluster * self.size + effect)

    @cached_property
    def block_sums(self) -> Sums:
        return Sums(self.block, self.blocks)

    def by_block(self, x: np.ndarray) -> np.ndarray:
        """Sums of (outer effect,) within the structure's clusters."""
        return np.bincount(self.block, x, self.blocks)

    @cached_property
    def multiplicity(self) -> np.ndarray:
        """How often each entry of the triangle occurs in the whole matrix."""
        return np.where(self.row == self.column, 1.0, 2.0)

    @cached_property
    def link_pairs(self) -> float:
        """The pairs of links that share a cluster, which is the work of forming ``Y'Y``."""
        return float((np.diff(self.links.starts).astype(float) ** 2).sum())

    def matrix(self, entries: np.ndarray) -> sparse.csr_array:
        half = entries * self.multiplicity / 2
        lower = sparse.csr_array((half, (self.row, self.column)), (self.size, self.size))
        return lower + lower.T


def split_pattern(structure: Structure) -> Pattern:
    """The pattern whose inner clusters are small enough for quadrature."""
    return Pattern(structure, find_inner(structure, MAX_INNER))


@dataclass(frozen=True, eq=False)
class Curvature:
    """``B - Y'Y``, from the ``entries`` of ``B`` and from ``Y`` by ``links``: (link, rank)."""

    pattern: Pattern
    entries: np.ndarray
    links: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @cached_property
    def _rows(self) -> sparse.csr_array:
        return self.pattern.matrix(self.entries)

    def times(self, x: np.ndarray) -> np.ndarray:
        """The product with (outer effect, n)."""
        return self._rows @ x - self.pattern.links.normal_product(self.links, x)

    def diagonal(self) -> np.ndarray:
        pattern, squares = self.pattern, np.einsum("lr,lr->l", self.links, self.links)
        taken = np.bincount(pattern.links.linked, squares, pattern.size)
        return self.entries[pattern.diagonal] - taken

    def damped(self, damping: float) -> Curvature:
        """With the diagonal raised, in proportion to its size."""
        entries, diagonal = self.entries.copy(), self.pattern.diagonal
        entries[diagonal] += damping * (1 + np.abs(entries[diagonal]))
        return Curvature(self.pattern, entries, self.links)


@dataclass(frozen=True)
class Selected:
    """What is needed of a dense symmetric matrix ``N``: its ``entries`` on the pattern of ``B``,
    and ``Y N`` on the ``links``.
    """

    entries: np.ndarray
    links: np.ndarray
