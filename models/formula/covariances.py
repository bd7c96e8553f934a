"""The covariance structures of a random term, each as a closed-form Cholesky factor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable


@dataclass(frozen=True)
class Pattern:
    """A correlation matrix with one parameter, which lies between ``lowest(size)`` and 1."""

    factor: Callable[[TensorVariable, int], TensorVariable]
    lowest: Callable[[int], float]


@dataclass(frozen=True)
class Covariance:
    """Whether the effects share one sd, whether they are correlated, and in what pattern."""

    has_one_sd: bool
    is_correlated: bool
    pattern: Pattern | None = None


def _exchangeable_factor(corr: TensorVariable, size: int) -> TensorVariable:
    """Each pair has the same correlation, so a column is constant below the diagonal."""
    on, below = [], []
    for j in range(size):
        # Once j effects are known, the others have the variance (1 - corr) * after / before.
        before, after = 1 + (j - 1) * corr, 1 + j * corr
        on.append(pt.sqrt((1 - corr) * after / before) if j else pt.ones(()))
        below.append(on[-1] * corr / after)
    row, column = np.indices((size, size))
    return _lower([*on, *below], np.where(row == column, column, size + column))


def _autoregressive_factor(corr: TensorVariable, size: int) -> TensorVariable:
    """Effects k steps apart have the correlation corr^k: each is the last times corr, plus news."""
    first = [pt.ones(())]
    while len(first) < size:
        first.append(first[-1] * corr)
    news = pt.sqrt(1 - corr**2)
    row, column = np.indices((size, size))
    return _lower([*first, *(x * news for x in first)], row - column + size * (column > 0))


def _lower(entries: list[TensorVariable], positions: np.ndarray) -> TensorVariable:
    """A lower triangular matrix, from the position of each of its elements among ``entries``."""
    return pt.stack([pt.zeros(()), *entries])[np.tril(1 + positions)]


EXCHANGEABLE = Pattern(_exchangeable_factor, lambda size: -1 / (size - 1))
AUTOREGRESSIVE = Pattern(_autoregressive_factor, lambda size: -1.0)

# By their names in glmmTMB.
COVARIANCES = {
    "us": Covariance(has_one_sd=False, is_correlated=True),
    "diag": Covariance(has_one_sd=False, is_correlated=False),
    "homdiag": Covariance(has_one_sd=True, is_correlated=False),
    "cs": Covariance(has_one_sd=False, is_correlated=True, pattern=EXCHANGEABLE),
    "homcs": Covariance(has_one_sd=True, is_correlated=True, pattern=EXCHANGEABLE),
    "ar1": Covariance(has_one_sd=True, is_correlated=True, pattern=AUTOREGRESSIVE),
    "hetar1": Covariance(has_one_sd=False, is_correlated=True, pattern=AUTOREGRESSIVE),
}
