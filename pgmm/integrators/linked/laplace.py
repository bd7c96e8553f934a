"""Laplace's method for all effects at once: crossed, nested, or linked in any other sparse way."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.integrators.base import Expansion, Integral, Method, Reference
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.linked.cholesky import MAX_BORDER, MAX_WORK, Factor, Pattern
from pgmm.integrators.linked.coupled import ModeSearch, Point, repeats
from pgmm.integrators.linked.importance import importance_reference
from pgmm.integrators.linked.nested import is_nested
from pgmm.structure.errors import StructureError
from pgmm.structure.roles import quote
from pgmm.structure.structure import Structure

_STEP = 1e-6  # of the forward differences of the gradient
_TOP = 1e-8  # a Newton decrement at which the search is about to end
_FAR = 10.0  # one at which a quadratic is a poor picture
_FIRM = 1e-2  # the least information that forward differences are trusted to measure
_COLUMNS = 64  # of the inverse, solved for at once


def check_size(method: Method, structure: Structure) -> None:
    pattern = structure.derived(Pattern)
    if not pattern.is_bordered and pattern.work > MAX_WORK:
        raise StructureError(
            f"The effects {quote(list(structure.effects.shapes))} are linked too densely for "
            f"{method!r}: {len(pattern.border):,} of them remain once the largest factor is "
            f"eliminated, and the limit is {MAX_BORDER:,}. Use posterior() with ADVI() or NUTS()."
        )


class SparseLaplace(Integral):
    """``h(u) - log det(-h''(u) / 2 pi) / 2`` at the joint mode ``u``."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        self.search = ModeSearch(structure)
        self.coupled = self.search.coupled
        self._last: tuple[np.ndarray, Expansion] | None = None

    def _mode(self, theta: np.ndarray, keep: bool = True) -> tuple[Point, Factor] | None:
        return self.search(self.structure.inputs(theta[None]), keep)

    def _values(self, found: tuple[Point, Factor] | None) -> np.ndarray:
        if found is None:
            return np.full(self.coupled.count, -np.inf)
        return found[0].log_densities + self.coupled.by_cluster(
            HALF_LOG_2PI - found[1].log_pivots / 2
        )

    def _vjp(self, mode: Point, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        return self.coupled.vjp(mode, factor, 1, 0 * mode.effects, factor.inverse() / 2)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        return np.array([self._values(self._mode(theta, len(thetas) == 1)) for theta in thetas])

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        if (last := self._last) is not None and np.array_equal(last[0], theta):
            return last[1]
        if (found := self._mode(theta)) is None:
            return Expansion(-np.inf, np.full(len(theta), np.nan))
        value, inputs = float(self._values(found).sum()), self.structure.inputs
        with np.errstate(all="ignore"):
            gradient = self.coupled.total(self._vjp(*found)[0])
            if not hessian:
                return Expansion(value, gradient @ inputs.jacobian(theta))
            self.search.drift, profile = self.coupled.profile(*found)
            slope, guide = inputs.pull_back(theta, gradient, profile)
            assert guide is not None
            exact = False
            with suppress(LinAlgError):
                exact = self._sharpen(theta, found[0], slope, guide)
        self._last = last = theta.copy(), Expansion(value, slope, guide, exact)
        return last[1]

    def _sharpen(
        self, theta: np.ndarray, mode: Point, slope: np.ndarray, hessian: np.ndarray
    ) -> bool:
        """Put the log determinant's curvature into ``hessian``, and return whether it is complete.

        It hardly bends in the regression coefficients, so their columns wait for the maximum. The
        mode's first-order prediction is enough for a difference, which saves searching for it.
        """
        inputs = self.structure.inputs

        def column(j: np.intp) -> np.ndarray:
            moved = theta + _STEP * (np.arange(len(theta)) == j)
            there = inputs(moved[None])
            point = self.coupled.at(there, self.search.predict(mode, there))
            rows, _ = self._vjp(point, self.search.factorise(point.entries))
            return (self.coupled.total(rows) @ inputs.jacobian(moved) - slope) / _STEP

        spreads = ~self.structure.is_untransformed | inputs.jacobian(theta)[: inputs.scalars].any(
            axis=0
        )
        for j in np.flatnonzero(spreads):
            hessian[j] = hessian[:, j] = column(j)
        values, vectors = np.linalg.eigh(-hessian)
        decrement = ((slope @ vectors) ** 2 / np.abs(values)).sum()
        if decrement > _FAR:
            # Out here the mixed terms all but cancel the others, and would make the step wild.
            hessian[spreads != spreads[:, None]] = 0
        if not (values[0] > _FIRM and decrement < _TOP):
            return False
        for j in np.flatnonzero(~spreads):
            hessian[j] = hessian[:, j] = column(j)
        return True

    def scores(self, theta: np.ndarray) -> np.ndarray:
        if (found := self._mode(theta)) is None:
            return np.full((self.coupled.count, len(theta)), np.nan)
        return self.coupled.scores(self._vjp(*found)[0]) @ self.structure.inputs.jacobian(theta)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        pattern, of = self.coupled.pattern, self.structure.clusters.of
        if (found := self._mode(theta)) is None:
            return ConditionalDistribution(
                np.full(pattern.size, np.nan), lambda a, b: np.full(len(a), np.nan)
            )
        mode, known = found[0], np.append(found[1].inverse(), 0)

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            at = pattern.find(a, b)
            result = known[at]
            # Effects that meet in no row, as in a prediction for a new pair of levels.
            apart = np.flatnonzero((at == len(pattern.keys)) & (of[a] == of[b]))
            if apart.size:
                factor = self.search.factorise(mode.entries)
                few, many = sorted((a[apart], b[apart]), key=lambda x: len(np.unique(x)))
                columns, which = np.unique(few, return_inverse=True)
                for first in range(0, len(columns), _COLUMNS):
                    units = np.arange(pattern.size)[:, None] == columns[first : first + _COLUMNS]
                    own = which // _COLUMNS == first // _COLUMNS
                    result[apart[own]] = factor.solve(1.0 * units)[many[own], which[own] - first]
            return result

        return ConditionalDistribution(mode.effects, covariance)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        size = self.coupled.pattern.size
        values = np.empty((len(thetas), self.coupled.count))
        effects = np.full((len(thetas), size), np.nan)
        for theta, at in repeats(thetas):
            values[at] = self._values(found := self._mode(theta, keep=False))
            if found is not None:
                noise = rng.standard_normal((size, len(at)))
                effects[at] = found[0].effects + found[1].correlate(noise).T
        return values, effects

    def reference(self, theta: np.ndarray) -> Reference | None:
        if is_nested(self.structure):
            return None
        values = self._values(found := self._mode(theta))
        if found is None:
            return Reference(values, np.inf)
        # The multiplier is also the leading term of the gap between the mean and the mode.
        return importance_reference(self.coupled, *found, self._vjp(*found)[1], values)
