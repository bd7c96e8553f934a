"""The order in which the effects are eliminated, and where their Cholesky factor has entries."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

import numpy as np
import qdldl
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pgmm.integrators.unbiased.parts import NoMachineCode, Parts
from pgmm.structure.clusters import Clusters, components

MAX_INNER = 8  # effects in a cluster that gets a lattice
MAX_ENTRIES = 2e7  # of the factor; each takes 64 bytes


def inner_clusters(parts: Parts, is_free: np.ndarray) -> Clusters:
    """The largest variables that, given the rest, form clusters no larger than a row holds."""
    size, is_eligible = len(is_free), is_free.copy()
    for field in parts.fields:
        is_eligible[field.sources] = False
    terms = [replace(t, effects=tuple(e for e in t.effects if e[0] < size)) for t in parts.terms]
    chosen = np.zeros(size, bool)
    inner = Clusters(np.full(size, -1), np.full(size, -1), 0, 0)
    for at in sorted(parts.structure.effects.slices.values(), key=lambda at: at.start - at.stop):
        chosen[at] = is_eligible[at]
        if not chosen[at].any():
            continue
        found = components(terms, chosen)
        in_a_row = max(sum(int(chosen[e].any()) for e in term.effects) for term in terms)
        if found.dimension <= min(MAX_INNER, in_a_row):
            inner = found
        else:
            chosen[at] = False
    return inner


class Pattern:
    """The free effects in ``order``: the inner clusters one by one, and then the outer effects.

    Attributes
    ----------
    rank : (effect,)
        Each one's place in that order, or -1.
    lower
        The factor's pattern, by columns.
    """

    def __init__(self, parts: Parts, is_free: np.ndarray) -> None:
        self.inner = inner = inner_clusters(parts, is_free)
        members, outer = np.flatnonzero(inner.of >= 0), np.flatnonzero(is_free & (inner.of < 0))
        members = members[np.argsort(inner.of[members], kind="stable")]
        belongs = _marks(np.arange(len(members)), inner.of[members], (len(members), inner.count))
        blocks: list[list] = [[belongs @ belongs.T]]
        if len(outer):
            meets = _meetings(parts, is_free)[:, outer]
            links = belongs.T @ meets[members]  # (cluster, outer effect)
            _check_size(
                np.minimum(np.diff(links.tocsr().indptr) ** 2.0, len(outer) ** 2).max(initial=0)
            )
            order, fill = _fill(meets[outer] + links.T @ links)
            outer, across = outer[order], links.T.tocsr()[order] @ belongs.T
            blocks = [[blocks[0][0], None], [across, fill]]
        self.order = np.append(members, outer)
        self.size, self.inner_size = len(self.order), len(members)
        self.rank = np.full(len(is_free), -1)
        self.rank[self.order] = np.arange(self.size)
        self.lower = lower = sparse.tril(sparse.block_array(blocks), format="csc")
        lower.sort_indices()
        self._columns = np.repeat(np.arange(self.size), np.diff(lower.indptr))
        self._keys = self._columns * self.size + lower.indices

    def find(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The factor's entries for pairs of ranks."""
        return np.searchsorted(self._keys, np.minimum(a, b) * self.size + np.maximum(a, b))

    @property
    def cost(self) -> float:
        """About the time of a factorisation and a solve, in multiplications."""
        counts = np.diff(self.lower.indptr).astype(float)
        return float(1.5 * counts @ counts + 15 * counts.sum() + 70 * self.size)

    def arguments(self) -> dict[str, np.ndarray]:
        """What the programs read of it."""
        lower, columns = self.lower, self._columns
        below = np.flatnonzero(lower.indices != columns)
        by_row = below[np.argsort(lower.indices[below], kind="stable")]
        sizes = np.bincount(self.inner.of[self.order[: self.inner_size]])
        within = np.bincount(columns[lower.indices < self.inner_size], minlength=self.size)
        arrays = {
            "column ends": lower.indptr,
            "entry rows": lower.indices,
            "row ends": np.searchsorted(lower.indices[by_row], np.arange(self.size + 1)),
            "row entries": by_row,
            "row stops": lower.indptr[columns[by_row] + 1],
            "cluster ends": np.append(0, np.cumsum(sizes)),
            "column ends in cluster": np.append(0, lower.indptr[:-1] + within),
            "effect order": np.argsort(np.argsort(self.order)),
        }
        return {name: np.ascontiguousarray(x, np.int64) for name, x in arrays.items()}


def _marks(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _check_size(entries: float) -> None:
    if entries > MAX_ENTRIES:
        raise NoMachineCode(f"its effects' curvature has over {MAX_ENTRIES:,.0f} entries")


def _meetings(parts: Parts, is_free: np.ndarray) -> sparse.csr_array:
    """Which effects meet in a row. One that reads a field meets all the effects behind it."""
    size, fields = len(is_free), list(parts.fields)
    ends = size + np.cumsum([field.size for field in fields])
    count = size + len(fields)  # the elements of a field count as one

    def merged(effects: np.ndarray) -> np.ndarray:
        return effects if effects[0] < size else size + np.searchsorted(ends, effects, "right")

    pairs = [np.tile(np.arange(count), (2, 1))]
    pairs += [np.array(p) for t in parts.terms for p in combinations(map(merged, t.effects), 2)]
    meets = _marks(*np.hstack(pairs), (count, count))  # type: ignore[call-arg]
    behind = [np.tile(np.flatnonzero(is_free), (2, 1))]
    for i, field in enumerate(fields):
        sources = field.sources[is_free[field.sources]]
        _check_size(len(sources) ** 2)
        behind.append(np.array([np.full(len(sources), size + i), sources]))
    reaches = _marks(*np.hstack(behind), (count, size))  # type: ignore[call-arg]
    return sparse.csr_array(reaches.T @ (meets + meets.T) @ reaches)


def _fill(pattern: sparse.csr_array) -> tuple[np.ndarray, sparse.sparray]:
    """A minimum-degree order for a symmetric pattern, and the pattern of its factor then."""
    size, identity = pattern.shape[0], sparse.eye_array(pattern.shape[0])
    matrix = sparse.csc_matrix(pattern.astype(float) + size * identity)
    if size * size > 2 * MAX_ENTRIES:  # A banded order bounds the fill before it is computed.
        rank, entries = np.argsort(reverse_cuthill_mckee(matrix, True)), matrix.tocoo()
        first = np.arange(size)
        np.minimum.at(first, rank[entries.row], rank[entries.col])
        _check_size((np.arange(size) - first).sum() / 4)
    lower, _, order = qdldl.Solver(matrix).factors()
    _check_size(lower.nnz)
    lower.data[:] = 1
    return order, sparse.csc_array(lower + identity).astype(bool)
