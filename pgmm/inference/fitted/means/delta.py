"""The delta method for any function of the means, however they are transformed and combined.

A quantity is held as its values at a few `Points` round the estimates. A transform or a difference
is then plain arithmetic on that array, and the error is found once, at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pgmm.inference.errors.errors import Errors
from pgmm.inference.fitted.effects import equally_good_steps, has_moved
from pgmm.inference.maximum.solution import Solution

_STEP = 1e-4  # of a central difference, in standard errors


@dataclass(frozen=True)
class Estimated:
    """Some quantities with their errors. All is NaN for one that the data do not determine."""

    value: np.ndarray
    se: np.ndarray
    df: np.ndarray
    _errors: Errors
    _loadings: np.ndarray  # (quantity, axis): the parameters' axes, and then the smooths'

    def covariance(self, which: np.ndarray) -> np.ndarray:
        """That of some of them."""
        own, shared = np.hsplit(self._loadings[which], [len(self._errors.axes)])
        return self._errors.wald.of(own).covariance + shared @ shared.T


@dataclass(frozen=True)
class Points:
    """Values of the parameters, ``thetas``, and of the effects that are ``shared`` by all clusters.

    First come the estimates. Then come a small step up and one down along each axis of their error,
    and last any far points that fit the data as well.

    Attributes
    ----------
    is_near
        Whether each is within a small step of the estimates.
    is_separated
        Whether each lies further along a coefficient that has no finite estimate.
    """

    errors: Errors
    thetas: np.ndarray
    shared: np.ndarray
    axes: int
    is_near: np.ndarray
    is_separated: np.ndarray

    @classmethod
    def around(cls, solution: Solution, errors: Errors, is_shared: np.ndarray) -> Points:
        """A smooth follows the parameters, and has an error of its own beside theirs."""

        def shared_at(theta: np.ndarray) -> np.ndarray:
            return solution.integral.conditional(theta).mean[is_shared] if is_shared.any() else none

        none, far = np.zeros(0), equally_good_steps(solution)
        own = axes_of_effects(solution, errors.theta, np.flatnonzero(is_shared))
        first = [(solution.theta, shared_at(solution.theta))]
        centre, near = shared_at(errors.theta), []
        for step in (_STEP, -_STEP):
            near += [(theta, shared_at(theta)) for theta in errors.theta + step * errors.axes]
            near += [(errors.theta, centre + step * axis) for axis in own]
        last = [(theta, shared_at(theta)) for theta in (solution.theta + step for step, _ in far)]
        thetas, shared = map(np.array, zip(*first, *near, *last, strict=True))
        is_centred = np.array_equal(errors.theta, solution.theta)
        is_near = np.array([True] + [is_centred] * len(near) + [False] * len(far))
        is_separated = np.array([False] * (1 + len(near)) + [x == "separated" for _, x in far])
        return cls(errors, thetas, shared, len(near) // 2, is_near, is_separated)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(self.thetas, self.shared, strict=True)

    def where_determined(self, free: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A probability that settles at 0 while its log odds run off has no error to be found."""
        is_lost = has_moved(free[0], free[self.is_separated], 1.0).any(axis=0)
        return np.where(is_lost, np.nan, values)

    @np.errstate(invalid="ignore")
    def estimated(self, values: np.ndarray) -> Estimated:
        """From the values (point, quantity)."""
        (value,), up, down, far = np.split(values, [1, 1 + self.axes, 1 + 2 * self.axes])
        loadings = (up - down).T / (2 * _STEP)
        own, shared = np.hsplit(loadings, [len(self.errors.axes)])
        variance, df = self.errors.wald.each(own)
        se = np.sqrt(variance + (shared**2).sum(axis=1))
        if self.errors.is_missing.all():
            se, df = np.full((2, len(value)), np.nan)
        is_lost = has_moved(value, far, np.nan_to_num(se)).any(axis=0) | ~np.isfinite(value)
        value, se, df = np.where(is_lost, np.nan, [value, se, df])
        return Estimated(value, se, df, self.errors, loadings)


def axes_of_effects(solution: Solution, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
    """Rows whose outer products add up to the conditional covariance of these effects."""
    if not (size := len(which)):
        return np.zeros((0, 0))
    entries = solution.integral.conditional(theta).covariance(
        which.repeat(size), np.tile(which, size)
    )
    values, vectors = np.linalg.eigh(entries.reshape(size, size))
    return (vectors * np.sqrt(values.clip(0))).T
