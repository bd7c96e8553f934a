"""What a precision ``Q(parameters)`` must give: a pattern, entries and a log determinant."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.precision.cholesky import Analysis, analyse


class Symmetric:
    """The pattern of a symmetric matrix: each entry of its lower triangle once, row by row.

    It has the whole diagonal, and the entries at ``a, b``, whose ``places`` it keeps.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, size: int) -> None:
        self.size = size
        high, low = np.maximum(a, b), np.minimum(a, b)
        lower = sparse.csr_array((np.ones(len(a), bool), (high, low)), (size, size))
        lower = lower + sparse.eye_array(size, dtype=bool, format="csr")
        lower.sort_indices()
        self._starts, self.columns = lower.indptr, lower.indices.astype(np.int64)
        self.rows = np.repeat(np.arange(size), np.diff(lower.indptr))
        self.diagonal = lower.indptr[1:] - 1
        numbers = sparse.csr_array((np.arange(lower.nnz), lower.indices, lower.indptr), lower.shape)
        self.places = numbers[high, low] if len(a) else np.zeros(0, int)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def multiplicity(self) -> np.ndarray:
        """How often each entry occurs in the whole matrix."""
        return np.where(self.rows == self.columns, 1.0, 2.0)

    def matrix(self, entries: np.ndarray) -> sparse.csr_array:
        halves = entries * self.multiplicity / 2, self.columns, self._starts
        lower = sparse.csr_array(halves, (self.size, self.size))
        return lower + lower.T

    def traces(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Each row's share of ``tr(A B)``, from the entries of both."""
        return np.add.reduceat(a * b * self.multiplicity, self._starts[:-1])


class Precision(ABC):
    """The precision of normal effects ``z``, as a function of a few parameters.

    Attributes
    ----------
    pattern
        Where it has entries.
    count
        The number of its parameters, unless a function of the user's decides that.
    basis : (level, coordinate) or None
        If the levels' values are bound to a subspace, they are ``basis @ z``.
    approximation
        In words, if it only stands in for the precision that is meant.
    may_be_refined
        Whether a fit may take the `refined` one in its place, if that moves the estimates.
    """

    pattern: Symmetric
    count: int | None
    basis: Any = None
    approximation: str = ""
    may_be_refined: bool = False
    _last: tuple[bytes, Evaluated] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    @property
    def rank(self) -> int:
        return self.pattern.size

    @property
    def levels(self) -> int:
        return self.rank if self.basis is None else self.basis.shape[0]

    @cached_property
    def analysis(self) -> Analysis:
        return analyse(self.pattern.rows, self.pattern.columns, self.rank)

    def at(self, parameters: Any = ()) -> Evaluated:
        """Raises `LinAlgError` where it is not positive definite."""
        parameters = np.asarray(parameters, float)
        if (last := self._last) is None or last[0] != parameters.tobytes():
            last = self._last = parameters.tobytes(), self._evaluate(parameters)
        return last[1]

    @abstractmethod
    def _evaluate(self, parameters: np.ndarray) -> Evaluated: ...

    def refined(self) -> Precision:
        """A closer `approximation`, by which the error of this one is measured."""
        return self

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        """The ``z`` (coordinate, n) of the levels' values (level, n)."""
        return values if self.basis is None else self._over_gram(self.basis.T @ values)

    def level_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in those `coordinates`, as one in the levels' values."""
        return gradient if self.basis is None else self.basis @ self._over_gram(gradient)

    def _over_gram(self, x: np.ndarray) -> np.ndarray:
        """``(basis' basis)^-1 x``."""
        raise NotImplementedError


class Evaluated(ABC):
    """A precision at some values of its parameters. Vectors are columns: (coordinate, n)."""

    @property
    @abstractmethod
    def entries(self) -> np.ndarray:
        """On its pattern."""

    @property
    @abstractmethod
    def entry_slopes(self) -> np.ndarray:
        """Their derivatives: (parameter, entry)."""

    @property
    @abstractmethod
    def log_pivots(self) -> np.ndarray:
        """(coordinate,), whose sum within a connected part is that part's log determinant."""

    @property
    @abstractmethod
    def log_pivot_slopes(self) -> np.ndarray:
        """(parameter, coordinate), whose sums are the derivatives of those."""

    @abstractmethod
    def times(self, x: np.ndarray) -> np.ndarray:
        """``Q x``."""

    @abstractmethod
    def slopes_times(self, x: np.ndarray) -> np.ndarray:
        """Its derivatives: (parameter, coordinate, n)."""

    @abstractmethod
    def solve(self, x: np.ndarray) -> np.ndarray:
        """``Q^-1 x``."""

    @abstractmethod
    def correlate(self, noise: np.ndarray) -> np.ndarray:
        """Standard normal ``noise`` as draws of the effects."""
