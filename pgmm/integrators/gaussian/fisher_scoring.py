"""Fisher's scoring in the variances and covariances themselves, as a start for the search.

``V`` is linear in them, so one step gives the estimates of a balanced design exactly, and nearly
those of any other (Rao's MINQUE). Newton's method in a factor and a log sd takes about ten.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmm.integrators.gaussian.columns import Columns, flat
from pgmm.integrators.gaussian.covariance import Covariance, Directions, Residuals
from pgmm.integrators.gaussian.reduction import Regression
from pgmm.integrators.gaussian.units import Units
from pgmm.stacks import inverse_lower
from pgmm.structure.terms.dense_products import chain

_MAX_STEPS = 5
_SETTLED = 0.1  # a change after which Newton's method is the quicker
_UNMOVED = 1e-9  # a change that is only rounding
_LEAST_SHARE = 0.01  # of a level's sampling variance, in the least eigenvalue of a covariance
_ABOVE_FLOOR = 1e5  # an sd beside which the floor is nothing
_SAMPLE = 4000  # units that are enough for a start


@dataclass(frozen=True)
class Guess:
    """Each block's lower triangular factor, the residual variance, and the coefficients.

    The last are those of the chosen columns, as changes from the regression's centre.

    It ``is_explicit`` if a step ends there from any start, as in a balanced design (Szatrowski and
    Miller, 1980). The likelihood then rises all the way to it, and so has no other peak.
    """

    factors: Sequence[np.ndarray]
    variance: float
    coefficients: np.ndarray
    is_explicit: bool = False


class Scoring:
    """For a model with one residual variance.

    Parameters
    ----------
    patterns
        For each block, the entries of its covariance that are free.
    chosen : (coefficient, column)
        The combinations of the columns whose coefficients are free.
    floor
        The negligible residual variance of a model that has no parameter for one.
    """

    def __init__(
        self,
        regression: Regression,
        patterns: Sequence[np.ndarray],
        chosen: np.ndarray,
        floor: float | None = None,
    ) -> None:
        self.regression, self.design, self.chosen = regression, regression.design, chosen
        self.bases = [_basis(pattern) for pattern in patterns]
        self.floor, self.free = floor, int(floor is None)  # the residual's direction comes first
        inner = np.concatenate([np.zeros((self.free, *patterns[0].shape)), self.bases[0]])
        self.directions = Directions(inner, self.free * np.eye(len(inner), 1), self.bases[1:])
        ends = np.cumsum([self.free, *map(len, self.bases)])
        self.spans = list(map(slice, ends[:-1], ends[1:]))
        self.is_scalar = np.repeat(
            [False, *(b.size == 1 for b in self.bases)], np.diff(ends, prepend=0)
        )

    def first(self, is_dear: bool, restricted: bool) -> Guess:
        """From no start at all. If a step ``is_dear``, it is better not to take one."""
        widths, zeros = self.design.widths, np.zeros(len(self.chosen))
        if is_dear and self.free and max(widths) == 1 and (found := _moments(self.regression)):
            return Guess(*found, zeros)
        units, columns = self.regression.units, self.regression.pooled
        if self.design.outer is None:
            units, columns = _sample(units, columns)
        sd = 1.0 if self.floor is None else _ABOVE_FLOOR * self.floor**0.5
        guess = Guess([sd * np.eye(x) / x**0.5 for x in widths], self.floor or 1.0, zeros)
        for count in range(_MAX_STEPS):
            covariance = self.design.covariance(guess.factors, np.array([guess.variance]), units)
            residuals = covariance.residuals(columns)
            before, guess = guess, self.step(covariance, residuals, guess, restricted)
            if (change := _change(before, guess)) < _SETTLED:
                is_inside = all(factor.diagonal().all() for factor in guess.factors)
                return replace(guess, is_explicit=count == 1 and change < _UNMOVED and is_inside)
        return guess

    def step(
        self, covariance: Covariance, residuals: Residuals, here: Guess, restricted: bool = False
    ) -> Guess:
        """Its end depends only on the ratios of the variances, and not on their scale."""
        gram = covariance.gram(residuals)
        axes = inverse_lower(np.linalg.cholesky(chain(self.chosen, gram, self.chosen.T)))
        white = chain(axes, self.chosen)
        coefficients = white @ gram[-1] @ axes
        weights = np.eye(len(gram))[-1:] - coefficients @ self.chosen
        changes = covariance.changes(self.directions)
        information = covariance.traces(changes)
        if restricted:
            products = covariance.products(changes, residuals, white)
            first = flat(products.first @ white.T)
            information += first @ first.T - 2 * products.traces()
        # The step's end solves information @ end = r' V^-1 V_a V^-1 r.
        residual = residuals.combined(weights)
        slopes = covariance.gradient(residual, determinant=False)
        pairs = zip(self.bases, slopes.blocks, strict=True)
        squares = -np.concatenate(
            [slopes.variances[: self.free], *(flat(b) @ x.ravel() for b, x in pairs)]
        )
        end = self._solve(information, squares)

        variance = self.floor or end[0]
        if not variance > 0:
            variance = here.variance * covariance.gram(residual)[0, 0] / self.design.rows / 10
        factors = [self._factor(i, end[span], variance) for i, span in enumerate(self.spans)]
        return Guess(factors, variance, coefficients)

    def _solve(self, information: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """With any single variance that would be negative held at zero."""
        scales = 1 / np.sqrt(information.diagonal())
        scaled, is_free = information * scales * scales[:, None], np.ones(len(squares), bool)
        while True:
            end = np.zeros(len(squares))
            end[is_free] = np.linalg.solve(scaled[is_free][:, is_free], (squares * scales)[is_free])
            if not (end * self.is_scalar).min() < 0:
                return end * scales
            is_free[(end * self.is_scalar).argmin()] = False

    def _factor(self, block: int, entries: np.ndarray, variance: float) -> np.ndarray:
        basis = self.bases[block]
        matrix = (entries @ flat(basis)).reshape(basis.shape[1:])
        if matrix.size == 1:
            return np.sqrt(matrix)
        values, vectors = np.linalg.eigh(matrix)
        least = _LEAST_SHARE * variance * self.design.levels[block] / self.design.rows
        least = max(least, (1e-12 if self.free else 1e-6) * values[-1])
        return np.linalg.cholesky(vectors * values.clip(least) @ vectors.T)


def _basis(pattern: np.ndarray) -> np.ndarray:
    """A symmetric matrix for each free entry of the lower triangle."""
    rows, columns = np.nonzero(np.tril(pattern))
    basis = np.zeros((len(rows), *pattern.shape))
    basis[np.arange(len(rows)), rows, columns] = basis[np.arange(len(rows)), columns, rows] = 1
    return basis


def _change(before: Guess, after: Guess) -> float:
    """The largest change in a covariance over the residual variance, as a share of its size."""
    shares = []
    for a, b in zip(before.factors, after.factors, strict=True):
        a, b = a @ a.T / before.variance, b @ b.T / after.variance
        shares.append(np.abs(a - b).max() / (np.abs(a + b).max() + 1e-300))
    return max(shares)


def _sample(units: Units, columns: Columns) -> tuple[Units, Columns]:
    """Some of very many units, with their share of the within rows."""
    step = len(units.multiplicity) // _SAMPLE
    if step < 4 or (units.multiplicity != 1).any():
        return units, columns
    covariates, group, multiplicity, between = (
        x[..., ::step].copy()
        for x in (units.covariates, units.group, units.multiplicity, columns.between)
    )
    fewer = Units(covariates, group, multiplicity, units.within_counts / step)
    return fewer, Columns(between, columns.within / step)


def _moments(regression: Regression) -> tuple[list[np.ndarray], float] | None:
    """Crossed intercepts' sds and the residual variance, from the fit with fixed effects."""
    outer, columns, units = regression.design.outer, regression.columns, regression.units
    assert outer is not None and columns.removed is not None
    freedom = units.within_counts[0] - outer.has_within.sum()
    if not (freedom > 0 and len(columns.within) and columns.within[0, -1, -1] > 0):
        return None
    variance = columns.within[0, -1, -1] / freedom
    sizes = np.einsum("bii->bi", outer.within[0])
    pairs = [(columns.between[-1].ravel(), units.covariates.ravel() ** 2)]
    pairs += [
        ((columns.removed[-1] * sizes**0.5)[:, at], sizes[:, at]) for at in outer.layout.slices
    ]
    factors = []
    for sums, size in pairs:  # each sum has the variance `variance + size * spread`
        spread = variance
        for _ in range(_MAX_STEPS):
            weights = size / (variance + size * spread) ** 2
            spread = (weights * (sums**2 - variance)).sum() / (weights * size).sum()
            spread = spread if spread > _LEAST_SHARE * variance else _LEAST_SHARE * variance
        factors.append(np.full((1, 1), spread**0.5))
    return factors, variance
