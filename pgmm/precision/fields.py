"""The precision of a stationary field at some places: exact, or by Vecchia's approximation.

Vecchia's takes the places in order, and regresses each on its nearest earlier ones alone (Guinness,
Technometrics 60, 2018). The places may lie in several independent copies of the field.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, cholesky
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from pgmm.precision.base import Evaluated, Precision, Symmetric
from pgmm.precision.innovations import Innovations, Regressions

# Each place has this share of the variance to itself. A smooth field's correlations are otherwise
# singular in floating point wherever two places are close.
NUGGET = 1e-8
_AT_ONCE = 1 << 19  # numbers in a batch of small matrices

# The correlation at distances for a range, and its slope in that range.
type Correlation = Callable[[np.ndarray, float], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Places:
    """Distinct ``coordinates`` (place, axis), sorted by their ``copy``."""

    coordinates: np.ndarray
    copy: np.ndarray

    def __len__(self) -> int:
        return len(self.copy)

    @cached_property
    def spans(self) -> dict[int, slice]:
        """Where each copy's places are."""
        copies, starts, sizes = np.unique(self.copy, return_index=True, return_counts=True)
        return dict(zip(copies.tolist(), map(slice, starts, starts + sizes), strict=True))

    def apart(self, distance: float) -> np.ndarray:
        """The coordinates, with one more that sets the copies so far apart."""
        if not distance:
            return self.coordinates
        return np.column_stack([self.coordinates, distance * self.copy])


class ExactField(Precision):
    """The inverse of each copy's dense correlation matrix. Its one parameter is the range."""

    count = 1

    def __init__(self, places: Places, correlation: Correlation) -> None:
        self.places, self.correlation = places, correlation
        pairs = [at.start + np.array(np.tril_indices(at.stop - at.start)) for at in self.spans]
        rows, columns = np.hstack(pairs)
        self.pattern = Symmetric(rows, columns, len(places))

    @property
    def spans(self) -> list[slice]:
        return list(self.places.spans.values())

    def root(self, at: slice, length: float) -> tuple[np.ndarray, np.ndarray]:
        """The Cholesky factor of one copy's correlations, and their slopes."""
        own = self.places.coordinates[at]
        matrix, slopes = self.correlation(cdist(own, own), length)
        if not np.isfinite(matrix.sum()):
            raise np.linalg.LinAlgError
        return cholesky(matrix + NUGGET * np.eye(len(own)), lower=True), slopes

    def _evaluate(self, parameters: np.ndarray) -> _Inverses:
        return _Inverses(self.spans, [self.root(at, *parameters) for at in self.spans])

    def kriging(self, new: Places) -> Callable[[float], tuple[sparse.csr_array, np.ndarray]]:
        """For a range, the weights (new place, place) and the variance that they leave."""
        return partial(self._kriging, new)

    def _kriging(self, new: Places, length: float) -> tuple[sparse.csr_array, np.ndarray]:
        parts, variances = [], []
        for copy, own in new.spans.items():
            at = self.places.spans[copy]
            distances = cdist(self.places.coordinates[at], new.coordinates[own])
            across = self.correlation(distances, length)[0]
            weights = cho_solve((self.root(at, length)[0], True), across)
            placing = sparse.eye_array(len(weights), len(self.places), k=at.start, format="csr")
            parts.append(sparse.csr_array(weights.T) @ placing)
            variances.append(1 + NUGGET - (weights * across).sum(axis=0))
        return sparse.vstack(parts, format="csr"), np.concatenate(variances)


class _Inverses(Evaluated):
    def __init__(self, spans: list[slice], copies: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.spans = spans
        self.roots, self.slopes = zip(*copies, strict=True)

    @cached_property
    def inverses(self) -> list[np.ndarray]:
        return [cho_solve((root, True), np.eye(len(root))) for root in self.roots]

    @cached_property
    def inverse_slopes(self) -> list[np.ndarray]:
        return [-q @ slopes @ q for q, slopes in zip(self.inverses, self.slopes, strict=True)]

    def _by_copy(self, operation: Callable, matrices: list | tuple, x: np.ndarray) -> np.ndarray:
        return np.vstack([operation(m, x[at]) for m, at in zip(matrices, self.spans, strict=True)])

    @cached_property
    def entries(self) -> np.ndarray:
        return np.concatenate([q[np.tri(len(q), dtype=bool)] for q in self.inverses])

    @cached_property
    def entry_slopes(self) -> np.ndarray:
        return np.concatenate([q[np.tri(len(q), dtype=bool)] for q in self.inverse_slopes])[None]

    @cached_property
    def log_pivots(self) -> np.ndarray:
        return -2 * np.log(np.concatenate([root.diagonal() for root in self.roots]))

    @cached_property
    def log_pivot_slopes(self) -> np.ndarray:
        pairs = zip(self.inverses, self.slopes, strict=True)
        return -np.concatenate([(q * slopes).sum(axis=1) for q, slopes in pairs])[None]

    def times(self, x: np.ndarray) -> np.ndarray:
        return self._by_copy(lambda root, own: cho_solve((root, True), own), self.roots, x)

    def slopes_times(self, x: np.ndarray) -> np.ndarray:
        return -self.times(self._by_copy(np.matmul, self.slopes, self.times(x)))[None]

    def solve(self, x: np.ndarray) -> np.ndarray:
        return self._by_copy(lambda root, own: root @ (root.T @ own), self.roots, x)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self._by_copy(np.matmul, self.roots, noise)


class VecchiaField(Innovations):
    """Each place depends on so many earlier ``neighbours``, which a fit may raise to the ``most``.

    Its one parameter is the range.
    """

    def __init__(
        self, places: Places, correlation: Correlation, neighbours: int, most: int = 0
    ) -> None:
        self.places, self.correlation = places, correlation
        self.neighbours, self.most = neighbours, most
        self._more = neighbours + max(neighbours // 2, 5)
        others = int(np.bincount(places.copy).max()) - 1
        self.may_be_refined = self._more <= min(most, others - 1)
        order = _coarse_to_fine(places)
        earlier = _nearest_earlier(places.apart(_far(places, places))[order], neighbours)
        parents = np.empty_like(earlier)
        parents[order] = np.where(earlier >= 0, order[earlier], -1)
        parents[places.copy[parents] != places.copy[:, None]] = -1
        super().__init__(parents, self._on_neighbours(places, parents), order)
        if neighbours < others:
            self.approximation = f"Vecchia's approximation with {neighbours} neighbours"

    def refined(self) -> VecchiaField:
        """Half as many neighbours again remove most of the error."""
        if not self.approximation:
            return self
        return VecchiaField(self.places, self.correlation, self._more, self.most)

    def kriging(self, new: Places) -> Callable[[float], tuple[sparse.csr_array, np.ndarray]]:
        """For a range, the weights (new place, place) and the variance that they leave."""
        parents = self._nearest_family(new)
        return partial(_as_matrix, self._on_neighbours(new, parents), parents, len(self.places))

    def _nearest_family(self, new: Places) -> np.ndarray:
        """For each new place, the fitted place and parents that lie closest round it.

        They all meet in the precision, so their conditional covariances come with its factor.
        Those of the very nearest places would each need a solve.
        """
        far, count = _far(self.places, new), min(self.neighbours + 1, len(self.places))
        known, points = self.places.apart(far), new.apart(far)
        nearest = KDTree(known).query(points, [*range(1, count + 1)])[1]
        families = np.column_stack([np.arange(len(known)), self.parents])
        chosen = np.empty((len(points), families.shape[1]), int)
        for rows in _batches(len(points), _AT_ONCE // count**2):
            members = families[nearest[rows]]  # (new place, family, member)
            is_member = (members >= 0) & (self.places.copy[members] == new.copy[rows, None, None])
            squares = ((known[members] - points[rows, None, None]) ** 2).sum(axis=-1)
            closeness = (is_member / squares.clip(1e-100)).sum(axis=-1)
            best = np.arange(len(members)), closeness.argmax(axis=1)
            chosen[rows] = np.where(is_member[best], members[best], -1)
        return chosen

    def _on_neighbours(self, own: Places, parents: np.ndarray) -> Callable[[float], Regressions]:
        return partial(
            _regress, self.correlation, own.coordinates, self.places.coordinates, parents
        )


def _as_matrix(
    regress: Callable[[float], Regressions], parents: np.ndarray, size: int, length: float
) -> tuple[sparse.csr_array, np.ndarray]:
    found, starts = regress(length), parents.shape[1] * np.arange(len(parents) + 1)
    entries = (
        found.coefficients.ravel(),
        np.where(parents < 0, parents[:, :1], parents).ravel(),
        starts,
    )
    return sparse.csr_array(entries, (len(parents), size)), found.variances


def _regress(
    correlation: Correlation, own: np.ndarray, known: np.ndarray, parents: np.ndarray, length: float
) -> Regressions:
    """The regression of the field at each of its ``own`` places on its ``known`` parents."""
    size, count = parents.shape
    weights, weight_slopes = np.empty((2, size, count))
    variances, variance_slopes = np.empty((2, size))
    a, b = np.tril_indices(count + 1, -1)
    pair = np.full((count + 1, count + 1), len(a))  # the diagonal comes after the pairs
    pair[a, b] = pair[b, a] = np.arange(len(a))
    for rows in _batches(size, _AT_ONCE // pair.size):
        points = np.concatenate([own[rows, None], known[parents[rows]]], axis=1)
        is_present = np.insert(parents[rows] >= 0, 0, True, axis=1)
        squares = sum((axis[:, a] - axis[:, b]) ** 2 for axis in np.moveaxis(points, -1, 0))
        pairs = np.zeros((2, len(points), len(a) + 1))
        pairs[..., :-1] = correlation(np.sqrt(squares), length)
        pairs[..., :-1] *= is_present[:, a] & is_present[:, b]
        pairs[0, :, -1] = 1 + NUGGET
        matrix, slopes = pairs.take(pair, axis=-1)  # the place itself is the first
        found = np.linalg.solve(matrix[:, 1:, 1:], matrix[:, 1:, :1])
        moved = slopes[:, 1:, :1] - slopes[:, 1:, 1:] @ found
        weights[rows] = found[..., 0]
        weight_slopes[rows] = np.linalg.solve(matrix[:, 1:, 1:], moved)[..., 0]
        variances[rows] = 1 + NUGGET - (found * matrix[:, 1:, :1]).sum(axis=(1, 2))
        variance_slopes[rows] = -(found * (slopes[:, 1:, :1] + moved)).sum(axis=(1, 2))
    return Regressions(weights, variances, weight_slopes[None], variance_slopes[None])


def _batches(size: int, step: int) -> Iterator[slice]:
    return (slice(start, start + max(step, 1)) for start in range(0, size, max(step, 1)))


def _far(fitted: Places, others: Places) -> float:
    """Farther than any two places of one copy; or zero if there is only one."""
    both = np.vstack([fitted.coordinates, others.coordinates])
    return 2 * float(np.ptp(both, axis=0).sum()) * bool(fitted.copy.any())


def _coarse_to_fine(places: Places) -> np.ndarray:
    """An order in which each place is about as far as can be from the earlier ones.

    Each round halves the cells of a grid, and takes the place nearest to the centre of each cell
    that has none yet.
    """
    lowest = places.coordinates.min(axis=0)
    within = (places.coordinates - lowest) / np.ptp(places.coordinates, axis=0).max() * (1 - 1e-9)
    cell, rounds = places.copy.astype(np.int64), np.full(len(places), np.inf)
    for number in range(40):  # places that are closer still come last
        is_free = np.bincount(cell, rounds < np.inf)[cell] == 0
        free = np.flatnonzero(is_free)
        free = free[np.lexsort([((within[free] - 0.5) ** 2).sum(axis=1), cell[free]])]
        rounds[free[np.diff(cell[free], prepend=-1) > 0]] = number
        if rounds.max() < np.inf:
            break
        halves, within = np.divmod(2 * within, 1)
        corner = halves.astype(np.int64) @ 2 ** np.arange(within.shape[1])
        cell = np.unique(cell * 2 ** within.shape[1] + corner, return_inverse=True)[1]
    return np.lexsort([np.random.default_rng(0).random(len(places)), rounds])


def _nearest_earlier(points: np.ndarray, count: int) -> np.ndarray:
    """(point, count), with -1 where there are too few. Each search is among twice as many."""
    found = np.full((len(points), count), -1)
    start = 1
    while start < len(points):
        end = min(2 * start, len(points))
        tree, pending, asked = KDTree(points[:end]), np.arange(start, end), count
        while len(pending):
            asked = min(2 * asked + 1, end)
            nearest = tree.query(points[pending], asked)[1]
            is_earlier = nearest < pending[:, None]
            first = np.argsort(~is_earlier, axis=1, stable=True)[:, :count]
            nearest[~is_earlier] = -1
            found[pending, : first.shape[1]] = np.take_along_axis(nearest, first, axis=1)
            pending = pending[is_earlier.sum(axis=1) < np.minimum(count, pending)]
        start = end
    return found
