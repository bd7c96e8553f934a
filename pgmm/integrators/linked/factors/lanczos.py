"""A curvature too large to factor, known by its products with vectors.

Solves are by conjugate gradients. The log determinant is either a quick approximation, or a
stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017) from fixed probes. Both are smooth
functions of the curvature, and come with their exact gradients in place of the inverse.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.linked.pattern import Curvature, Pattern, Selected

PROBES = 16
_MOST_MEANS = 4  # variables whose mean has a probe to itself
_SOLVED = 1e-7  # the relative residual of a solve
_CONVERGED = 1e-4  # the same for the quadrature, whose error is its square
_MAX_STEPS = 2000
_CHUNK = 1 << 20  # numbers in a temporary array


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("en,en->n", a, b)


def _members(pattern: Pattern) -> np.ndarray:
    """(effect, variable): which effects belong to each of the largest variables.

    A variable's mean can be traded against another's, or against the inner effects' mean. So the
    curvature is least like its diagonal in those directions.
    """
    numbers, sizes = np.unique(pattern.variable, return_counts=True)
    return 1.0 * (
        pattern.variable[:, None] == numbers[np.argsort(-sizes, stable=True)[:_MOST_MEANS]]
    )


class Probes:
    """``vectors`` (effect, probe), whose outer products times ``weights`` add up to the identity
    in expectation. The variables' means are probed exactly, and the random signs leave them out.
    """

    def __init__(self, pattern: Pattern) -> None:
        links = np.bincount(pattern.links.linked, minlength=pattern.size)
        means = pattern.derived(_members) * np.sqrt(1.0 + links)[:, None]
        means /= np.linalg.norm(means, axis=0)
        self.random = count = PROBES - means.shape[1]
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (pattern.size, count))
        self.vectors = np.hstack([signs - means @ (means.T @ signs), means])
        self.weights = np.where(np.arange(PROBES) < count, 1 / count, 1.0)


@dataclass(frozen=True)
class _Krylov:
    """For each start: Ritz ``vectors`` (start, effect, step), the matrix times those, their
    ``values`` (start, step), and the start's ``coordinates`` among them.
    """

    vectors: np.ndarray
    images: np.ndarray
    values: np.ndarray
    coordinates: np.ndarray

    def applied(self, values: np.ndarray) -> np.ndarray:
        """The matrix with these ``values`` in place of its own, times the starts."""
        return (self.vectors @ (values * self.coordinates)[..., None])[..., 0].T


class _Iterative:
    """``C = D^1/2 A D^1/2`` with ``D`` its diagonal, so ``log det C = log det D + tr log A``.

    As ``A - I`` has no trace, the last is that of ``log A - (A - I)``, which is far smaller.
    """

    def __init__(self, curvature: Curvature) -> None:
        self.curvature, self.pattern = curvature, curvature.pattern
        self._diagonal = curvature.diagonal()
        if not self._diagonal.min() > 0:
            raise LinAlgError
        self._scale = 1 / np.sqrt(self._diagonal)[:, None]

    def _times(self, x: np.ndarray) -> np.ndarray:
        return self._scale * self.curvature.times(self._scale * x)

    def solve(self, right: np.ndarray) -> np.ndarray:
        residual = direction = self._scale * right
        x, squares = np.zeros(right.shape), _dots(residual, residual)
        goal = _SOLVED**2 * squares
        for _ in range(_MAX_STEPS):
            if not (active := squares > goal).any():
                return self._scale * x
            image = self._times(direction)
            bends = np.where(active, _dots(direction, image), np.inf)
            if not bends.min() > 0:
                break
            x, residual = x + squares / bends * direction, residual - squares / bends * image
            before, squares = squares, _dots(residual, residual)
            direction = residual + squares / np.where(active, before, np.inf) * direction
        raise LinAlgError

    def _lanczos(self, starts: np.ndarray) -> _Krylov:
        norms = np.linalg.norm(starts, axis=0)
        previous, vector = np.zeros(starts.shape), starts / norms
        vectors, images, diagonal, beside = [], [], [], [np.zeros(len(norms))]
        pivots, residuals = np.ones((2, len(norms)))
        while residuals.max() > _CONVERGED:
            vectors.append(vector)
            images.append(self._times(vector))
            # A start whose space is used up goes on with vectors of zero.
            diagonal.append(np.where(vector.any(axis=0), _dots(vector, images[-1]), 1))
            rest = images[-1] - diagonal[-1] * vector - beside[-1] * previous
            pivots = diagonal[-1] - beside[-1] ** 2 / pivots
            if not pivots.min() > 0 or len(vectors) > _MAX_STEPS:
                raise LinAlgError
            lengths = np.linalg.norm(rest, axis=0)
            beside.append(np.where(lengths > _SOLVED, lengths, 0))
            residuals = residuals * beside[-1] / pivots  # as conjugate gradients would have them
            previous, vector = vector, rest / np.where(beside[-1] > 0, lengths, np.inf)
        steps = np.arange(len(vectors))
        tridiagonal = np.zeros((len(norms), len(steps), len(steps)))
        tridiagonal[:, steps, steps] = np.transpose(diagonal)
        tridiagonal[:, steps[1:], steps[:-1]] = np.transpose(beside)[:, 1:-1]
        values, rotations = np.linalg.eigh(tridiagonal)
        ritz, times_ritz = (np.transpose(x, (2, 1, 0)) @ rotations for x in (vectors, images))
        return _Krylov(ritz, times_ritz, values, norms[:, None] * rotations[:, 0])

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        spaces = map(self._lanczos, np.array_split(noise, -(-noise.shape[1] // PROBES), axis=1))
        return self._scale * np.hstack([space.applied(space.values**-0.5) for space in spaces])

    def _select(
        self, left: np.ndarray, right: np.ndarray, diagonal: np.ndarray, links: np.ndarray
    ) -> Selected:
        """The symmetric matrix ``left right'`` plus a ``diagonal``."""
        pattern, step = self.pattern, max(1, _CHUNK // left.shape[1])
        runs = (slice(first, first + step) for first in range(0, len(pattern.row), step))
        entries = np.concatenate(
            [np.einsum("ek,ek->e", left[pattern.row[at]], right[pattern.column[at]]) for at in runs]
        )
        entries[pattern.diagonal] += diagonal
        products = pattern.links.times_factors(links, left, right)
        products += links * diagonal[pattern.links.linked, None]
        return Selected(entries, products)


class Rough(_Iterative):
    """The trace is taken only in the directions of the variables' means, which hold most of it."""

    mcse = 0.0

    @cached_property
    def _means(self) -> tuple[np.ndarray, np.ndarray]:
        """Those directions, of unit length under ``D``, and the curvature among them."""
        members = self.pattern.derived(_members)
        directions = members / np.sqrt(self._diagonal @ members)
        return directions, directions.T @ self.curvature.times(directions)

    @property
    def log_pivots(self) -> np.ndarray:
        directions, matrix = self._means
        traces = 2 * np.log(np.linalg.cholesky(matrix).diagonal()) - matrix.diagonal() + 1
        return np.log(self._diagonal) + self._diagonal * (directions**2 @ traces)

    def inverse(self, links: np.ndarray) -> Selected:
        directions, matrix = self._means
        left = directions @ (np.linalg.inv(matrix) - np.eye(len(matrix)))
        diagonal = 1 / self._diagonal + directions**2 @ (matrix.diagonal() - 1)
        return self._select(left, directions, diagonal, links)


class Probed(_Iterative):
    """The trace is estimated without bias, from `Probes`."""

    @cached_property
    def _probed(self) -> _Krylov:
        return self._lanczos(self.pattern.derived(Probes).vectors)

    @cached_property
    def _traces(self) -> np.ndarray:
        """Each effect's part of each probe's estimate: (effect, probe)."""
        values = self._probed.values
        return self.pattern.derived(Probes).vectors * self._probed.applied(
            np.log(values) - values + 1
        )

    @property
    def log_pivots(self) -> np.ndarray:
        return np.log(self._diagonal) + self._traces @ self.pattern.derived(Probes).weights

    @property
    def mcse(self) -> float:
        count = self.pattern.derived(Probes).random
        return float(self._traces.sum(axis=0)[:count].std(ddof=1) / np.sqrt(count))

    def inverse(self, links: np.ndarray) -> Selected:
        """The exact gradient of the estimated log determinant, which estimates the inverse."""
        pattern, space = self.pattern, self._probed
        # The derivative of a function of a matrix is made of its divided differences.
        a, b = space.values[:, :, None], space.values[:, None, :]
        ratios = np.where(a == b, 1e-30, (a - b) / b)
        differences = np.log1p(ratios) / ratios / b - 1
        weighted = space.coordinates * np.sqrt(pattern.derived(Probes).weights)[:, None]
        left = space.vectors @ (differences * weighted[:, :, None] * weighted[:, None, :])
        diagonal = (1 - np.einsum("pek,pek->e", left, space.images)) / self._diagonal
        left, right = (
            self._scale * x.transpose(1, 0, 2).reshape(pattern.size, -1)
            for x in (left, space.vectors)
        )
        return self._select(left, right, diagonal, links)
