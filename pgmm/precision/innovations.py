"""Precisions of effects that are each a regression on a few others, plus an innovation."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError
from scipy.sparse.linalg import spsolve_triangular

from pgmm.precision.base import Evaluated, Precision, Symmetric


class Regressions(NamedTuple):
    """Each effect given its parents, for `Innovations`.

    Attributes
    ----------
    coefficients : (level, parent)
    variances : (level,)
    coefficient_slopes, variance_slopes
        Their derivatives in the parameters, along a first axis, if there are any parameters.

    Examples
    --------
    >>> Regressions([[0.0], [0.5]], [1.0, 0.75]).variances
    [1.0, 0.75]
    """

    coefficients: Any
    variances: Any
    coefficient_slopes: Any = None
    variance_slopes: Any = None


class Innovations(Precision):
    """``z[i] = sum of coefficients[i] * z[parents[i]] + Normal(0, sqrt(variances[i]))``.

    So ``Q = B' D^-1 B``, with ``B`` triangular. That is the form of a pedigree, of a tree, of an
    autoregression, and of Vecchia's approximation to a Gaussian process.

    Parameters
    ----------
    parents : (level, parent)
        Indices, with -1 for none.
    regressions
        `Regressions`, or a function that gives them, with their slopes, from the parameters.
    order
        The levels, with parents before their children. By default they are so already.

    Examples
    --------
    >>> family = Innovations([[-1, -1], [-1, -1], [0, 1]], Regressions(0.5, [1, 1, 0.5]))
    >>> family.at().solve(np.eye(3))
    array([[1. , 0. , 0.5],
           [0. , 1. , 0.5],
           [0.5, 0.5, 1. ]])
    """

    def __init__(
        self, parents: Any, regressions: Regressions | Callable[..., Regressions], order: Any = None
    ) -> None:
        self.parents, self.regressions = np.asarray(parents), regressions
        size = len(self.parents)
        if self.parents.ndim != 2 or self.parents.dtype.kind != "i" or not size:
            raise ValueError("parents must be whole numbers, with a row for each level.")
        if not ((self.parents >= -1) & (self.parents < size)).all():
            raise ValueError(f"parents must lie from 0 to {size - 1}, or be -1 for none.")
        self.order = np.arange(size) if order is None else np.asarray(order)
        if not np.array_equal(np.sort(self.order), np.arange(size)):
            raise ValueError(f"order must hold each level from 0 to {size - 1} once.")
        self.position, self.is_parent = np.argsort(self.order), self.parents >= 0
        is_late = self.is_parent & (self.position[self.parents] >= self.position[:, None])
        if is_late.any():
            raise ValueError(
                f"Level {is_late.any(axis=1).argmax()} does not come after all its parents. Pass "
                "an order= in which it does."
            )
        self.count = None if callable(regressions) else 0
        # A missing parent stands as the level itself, with a coefficient of zero.
        own = np.arange(size)[:, None]
        self.members = np.hstack([own, np.where(self.is_parent, self.parents, own)], dtype=np.int32)
        if not callable(regressions):
            try:
                self.at()
            except LinAlgError:
                raise ValueError("The variances must be positive, and all be finite.") from None

    @property
    def rank(self) -> int:
        return len(self.parents)

    @cached_property
    def pattern(self) -> Symmetric:  # type: ignore[override]
        a, b = np.tril_indices(self.members.shape[1])
        return Symmetric(self.members.T[a].ravel(), self.members.T[b].ravel(), self.rank)

    def gram(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The entries of ``(A' B + B' A) / 2``, from the rows of each on the `members`."""
        a, b = np.tril_indices(self.members.shape[1])
        left, right = np.ascontiguousarray(left.T), np.ascontiguousarray(right.T)
        places, entries = self.pattern.places.reshape(len(a), -1), np.zeros(len(self.pattern))
        for i, j, at in zip(a, b, places, strict=True):
            products = (left[i] * right[j] + left[j] * right[i]) / 2
            if i != j:  # both parents may be the same one
                products[self.members[:, i] == self.members[:, j]] *= 2
            np.add.at(entries, at, products)
        return entries

    def matrix(self, rows: np.ndarray) -> sparse.csr_array:
        """From each row's values on its `members`."""
        starts = self.members.shape[1] * np.arange(self.rank + 1, dtype=np.int32)
        return sparse.csr_array((rows.ravel(), self.members.ravel(), starts), (self.rank,) * 2)

    def _evaluate(self, parameters: np.ndarray) -> _Triangular:
        given = self.regressions(*parameters) if callable(self.regressions) else self.regressions
        return _Triangular(self, given, len(parameters))


class _Triangular(Evaluated):
    """``Q = R' R``, with ``R = D^(-1/2) B``."""

    def __init__(self, precision: Innovations, given: Regressions, count: int) -> None:
        self.precision, shape = precision, precision.parents.shape
        self.variances = np.broadcast_to(np.asarray(given.variances, float), shape[0])
        coefficients = np.where(precision.is_parent, given.coefficients, 0)
        if not (
            self.variances.min() > 0 and np.isfinite(self.variances.sum() + coefficients.sum())
        ):
            raise LinAlgError
        scales = self.variances[:, None] ** -0.5
        self.rows = np.hstack([scales, -coefficients * scales])
        self.root = precision.matrix(self.rows)
        self._rates = np.zeros((count, shape[0]))  # of the log variances
        self.row_slopes = np.zeros((count, *self.rows.shape))
        if count:
            if given.coefficient_slopes is None or given.variance_slopes is None:
                raise ValueError("Regressions that depend on parameters need both their slopes.")
            self._rates[:] = given.variance_slopes / self.variances
            self.row_slopes[..., 1:] -= np.where(precision.is_parent, given.coefficient_slopes, 0)
            self.row_slopes = self.row_slopes * scales - self._rates[..., None] * self.rows / 2

    @cached_property
    def entries(self) -> np.ndarray:
        return self.precision.gram(self.rows, self.rows)

    @cached_property
    def entry_slopes(self) -> np.ndarray:
        slopes = [2 * self.precision.gram(self.rows, each) for each in self.row_slopes]
        return np.reshape(slopes, (-1, len(self.precision.pattern)))

    @cached_property
    def log_pivots(self) -> np.ndarray:
        return -np.log(self.variances)

    @property
    def log_pivot_slopes(self) -> np.ndarray:
        return -self._rates

    def times(self, x: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ x)

    def slopes_times(self, x: np.ndarray) -> np.ndarray:
        slopes = map(self.precision.matrix, self.row_slopes)
        products = [each.T @ (self.root @ x) + self.root.T @ (each @ x) for each in slopes]
        return np.reshape(products, (len(products), *x.shape))

    @cached_property
    def _lower(self) -> sparse.csc_array:
        order = self.precision.order
        lower = self.precision.matrix(self.rows / self.rows[:, :1])[order][:, order].tocsc()
        lower.sum_duplicates()
        return lower

    def _substituted(self, x: np.ndarray, is_lower: bool) -> np.ndarray:
        """``B^-1 x``, or the same for its transpose."""
        matrix, own = self._lower if is_lower else self._lower.T, self.precision
        return spsolve_triangular(matrix, x[own.order], is_lower, unit_diagonal=True)[own.position]

    def solve(self, x: np.ndarray) -> np.ndarray:
        return self._substituted(self.variances[:, None] * self._substituted(x, False), True)

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self._substituted(np.sqrt(self.variances)[:, None] * noise, True)
