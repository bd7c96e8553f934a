"""Which effects must be integrated together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pgmm.structure.terms.prior import Prior
from pgmm.structure.terms.term import Term
from pgmm.structure.variables import Vector


@dataclass(frozen=True)
class Clusters:
    """A partition of effects. ``of`` is each effect's cluster and ``slot`` its place there.

    Both are -1 for an effect that is left out.
    """

    of: np.ndarray
    slot: np.ndarray
    count: int
    dimension: int

    @classmethod
    def from_labels(cls, labels: np.ndarray, included: np.ndarray) -> Clusters:
        """Clusters are numbered, and filled, in the order of their effects."""
        members = np.flatnonzero(included)
        _, first, codes = np.unique(labels[members], return_index=True, return_inverse=True)
        codes = np.argsort(np.argsort(first))[codes]
        sizes = np.bincount(codes)
        order = np.argsort(codes, kind="stable")
        of, slot = np.full((2, len(labels)), -1)
        of[members] = codes
        slot[members[order]] = np.arange(len(members)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return cls(of, slot, len(sizes), int(sizes.max(initial=0)))


@dataclass(frozen=True)
class Nesting:
    """Two levels: given the ``outer`` effects, the ``inner`` clusters are independent."""

    outer: Clusters
    inner: Clusters


def components(
    terms: Sequence[Term], included: np.ndarray, priors: Sequence[Prior] = ()
) -> Clusters:
    """The included effects, joined wherever two of them meet in a row or in a precision."""
    size = len(included)
    links = [pair for term in terms for pair in combinations(term.effects, 2)]
    links += [(a.ravel(), b.ravel()) for a, b in map(Prior.links, priors)]
    if not links and included.all():
        return Clusters(np.arange(size), np.zeros(size, int), size, 1)
    a, b = np.hstack([np.zeros((2, 0), int), *map(np.array, links)])
    keep = included[a] & included[b]
    graph = sparse.coo_array((np.ones(keep.sum(), bool), (a[keep], b[keep])), (size, size))
    return Clusters.from_labels(connected_components(graph, directed=False)[1], included)


def find_nesting(terms: Sequence[Term], effects: Vector, whole: Clusters) -> Nesting | None:
    """A choice of outer variables that leaves no more effects in an integral than a row holds."""
    widest = max(len(term.effects) for term in terms)
    names = list(effects.shapes)
    for count in range(1, min(len(names), 4)):
        for chosen in combinations(names, count):
            is_outer = np.zeros(effects.size, bool)
            for name in chosen:
                is_outer[effects.slices[name]] = True
            outer = Clusters.from_labels(whole.of, is_outer)
            if outer.dimension >= widest:
                continue
            inner = components(terms, ~is_outer)
            if outer.dimension + inner.dimension <= widest:
                return Nesting(outer, inner)
    return None
