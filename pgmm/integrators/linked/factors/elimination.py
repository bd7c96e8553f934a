"""A Gaussian for all effects: a factor for the outer ones, and the inner ones given those."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from pgmm.integrators.linked.factors.dense import Factor, inverse_roots
from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected

type Factorise = Callable[[Curvature], Factor]

_COLUMNS = 64  # of the inverse, solved for at once


class JointLayout:
    """A symmetric matrix on all effects, stored as the inner blocks (cluster, slot, slot), the
    links (link, slot) and the outer effects' entries, end to end.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, inner, links = pattern, pattern.inner, len(pattern.link_cluster)
        d = inner.dimension
        self.ends = np.cumsum([inner.count * d * d, links * d, len(pattern.row)])
        self.inner = np.flatnonzero(inner.of >= 0)
        self.slots = inner.of[self.inner] * d + inner.slot[self.inner]
        self.empty = np.flatnonzero(np.bincount(self.slots, minlength=inner.count * d) == 0)
        summing = np.ones(links), np.arange(links), pattern.links.starts
        self.by_cluster = sparse.csr_array(summing, (inner.count, links))
        # The entries of Y', effect by effect.
        self._order = np.argsort(pattern.links.linked, stable=True)
        self._columns = (pattern.link_cluster[self._order, None] * d + np.arange(d)).ravel()
        starts = np.searchsorted(pattern.links.linked[self._order], np.arange(pattern.size + 1))
        self._starts = d * starts

    def transposed(self, links: np.ndarray) -> sparse.csr_array:
        """``Y'``: (outer effect, inner cluster and slot)."""
        pattern = self.pattern
        shape = pattern.size, pattern.inner.count * pattern.inner.dimension
        return sparse.csr_array((links[self._order].ravel(), self._columns, self._starts), shape)

    def find(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The places of pairs of effects, or -1. Within a block it is the lower triangle's."""
        pattern, inner, d = self.pattern, self.pattern.inner, self.pattern.inner.dimension
        is_swapped = inner.slot[a] < inner.slot[b]  # so that a is inner if either is
        a, b = np.where(is_swapped, b, a), np.where(is_swapped, a, b)
        cluster, slot, places = inner.of[a], inner.slot[a], np.full(len(a), -1)
        within = (cluster >= 0) & (cluster == inner.of[b])
        places[within] = ((cluster * d + slot) * d + inner.slot[b])[within]
        across = np.flatnonzero((cluster >= 0) & (inner.of[b] < 0))
        link = pattern.find_link(cluster[across], pattern.place[b[across]])
        places[across] = np.where(link < 0, -1, self.ends[0] + link * d + slot[across])
        outer = np.flatnonzero(cluster < 0)
        entry = pattern.find(pattern.place[a[outer]], pattern.place[b[outer]])
        places[outer] = np.where(entry < 0, -1, self.ends[1] + entry)
        return places


class JointGaussian:
    """The precision ``[[A, G], [G', B]]``, with ``A`` block diagonal.

    It is held as ``roots`` with ``A^-1 = R'R``, the ``links`` of ``Y = R G``, and the ``outer``
    factor of ``B - Y'Y``. It is a `Factor` over all effects.
    """

    def __init__(
        self, pattern: Pattern, roots: np.ndarray, links: np.ndarray, outer: Factor
    ) -> None:
        self.pattern, self.layout = pattern, pattern.derived(JointLayout)
        self.roots, self.links, self.outer = roots, links, outer

    @cached_property
    def _y_transposed(self) -> sparse.csr_array:
        return self.layout.transposed(self.links)

    @cached_property
    def _y(self) -> sparse.csc_array:
        return self._y_transposed.T

    @property
    def mcse(self) -> float:
        return self.outer.mcse

    @cached_property
    def log_pivots(self) -> np.ndarray:
        return self._join(-2 * np.log(self.roots.diagonal(0, 1, 2)).ravel(), self.outer.log_pivots)

    def _split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inner = np.zeros((self.roots.shape[0] * self.roots.shape[1], x.shape[1]))
        inner[self.layout.slots] = x[self.layout.inner]
        return inner, x[self.pattern.outer]

    def _join(self, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
        whole = np.empty((len(self.pattern.place), *outer.shape[1:]))
        whole[self.layout.inner], whole[self.pattern.outer] = inner[self.layout.slots], outer
        return whole

    def _back(self, inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
        return self._join(_by_blocks(self.roots.mT, inner - self._y @ outer), outer)

    def solve(self, right: np.ndarray) -> np.ndarray:
        inner, outer = self._split(right)
        inner = _by_blocks(self.roots, inner)
        return self._back(inner, self.outer.solve(outer - self._y_transposed @ inner))

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        inner, outer = self._split(noise)
        return self._back(inner, self.outer.correlate(outer))

    def inner_means(self, outer: np.ndarray) -> np.ndarray:
        """All effects (effect, n), with the inner ones at their means given the ``outer`` ones."""
        return self._back(np.zeros((1, 1)), outer)

    @cached_property
    def stored_inverse(self) -> np.ndarray:
        """The inverse, as `JointLayout` stores a matrix."""
        roots, outer = self.roots, self.outer.inverse(self.links)
        products = self.links[:, :, None] * outer.links[:, None, :]
        sums = self.layout.by_cluster @ products.reshape(len(products), roots.shape[1] ** 2)
        middle = np.eye(roots.shape[1]) + sums.reshape(roots.shape)
        blocks = _product(roots.mT, _product(middle, roots))
        across = _product(outer.links[:, None], roots[self.pattern.link_cluster])
        return np.concatenate([blocks, -across, outer.entries], axis=None)

    def covariance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Entries of the inverse, for any pairs of effects."""
        places = self.layout.find(a, b)
        result = self.stored_inverse[places]
        # Effects that meet in no row, as in a prediction for a new pair of levels.
        apart = np.flatnonzero(places < 0)
        few, many = sorted((a[apart], b[apart]), key=lambda x: len(np.unique(x)))
        columns, which = np.unique(few, return_inverse=True)
        for first in range(0, len(columns), _COLUMNS):
            units = np.arange(len(self.pattern.place))[:, None] == columns[first : first + _COLUMNS]
            own = which // _COLUMNS == first // _COLUMNS
            result[apart[own]] = self.solve(1.0 * units)[many[own], which[own] - first]
        return result


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of stacks of matrices. NumPy's is slow for those with one column."""
    return a * b if a.shape[-1] == 1 else a @ b


def _by_blocks(blocks: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _product(blocks, x.reshape(*blocks.shape[:2], x.shape[1])).reshape(x.shape)


class Elimination:
    """Factors a curvature on the ``whole`` pattern, by eliminating the inner effects of another."""

    def __init__(self, whole: Pattern, pattern: Pattern) -> None:
        self.whole, self.pattern, self.layout = whole, pattern, pattern.derived(JointLayout)
        self.places = self.layout.find(whole.row, whole.column)

    def __call__(self, curvature: Curvature, factorise: Factorise) -> Eliminated:
        pattern, layout, d = self.pattern, self.layout, self.pattern.inner.dimension
        stored = np.zeros(layout.ends[-1])
        stored[self.places] = curvature.entries
        stored[layout.empty * d + layout.empty % max(d, 1)] = 1
        blocks, links, entries = (
            stored[: layout.ends[0]],
            stored[slice(*layout.ends[:2])],
            stored[layout.ends[1] :],
        )
        roots = inverse_roots(blocks.reshape(pattern.inner.count, d, d))
        links = _product(
            roots[pattern.link_cluster], links.reshape(len(pattern.link_cluster), d, 1)
        )[..., 0]
        return Eliminated(self, roots, links, factorise(Curvature(pattern, entries, links)))


class Eliminated(JointGaussian):
    def __init__(
        self, scheme: Elimination, roots: np.ndarray, links: np.ndarray, outer: Factor
    ) -> None:
        super().__init__(scheme.pattern, roots, links, outer)
        self._places = scheme.places

    def inverse(self, links: np.ndarray) -> Selected:
        return Selected(self.stored_inverse[self._places], links)
