"""The covariance structures of a random term, each as a closed-form Cholesky factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

type Correlations = Literal["none", "free", "exchangeable", "autoregressive", "toeplitz"]

# The most effects that a cluster may have. Twenty with free correlations have 210 parameters.
MOST_EFFECTS = {"free": 20, "toeplitz": 20, "exchangeable": 40, "autoregressive": 40}


@dataclass(frozen=True)
class Covariance:
    """Whether the effects share one sd, and the pattern of their correlations."""

    has_one_sd: bool
    correlations: Correlations

    @property
    def has_times(self) -> bool:
        return self.correlations in ("autoregressive", "toeplitz")


# By their names in glmmTMB.
COVARIANCES = {
    "us": Covariance(has_one_sd=False, correlations="free"),
    "diag": Covariance(has_one_sd=False, correlations="none"),
    "homdiag": Covariance(has_one_sd=True, correlations="none"),
    "cs": Covariance(has_one_sd=False, correlations="exchangeable"),
    "homcs": Covariance(has_one_sd=True, correlations="exchangeable"),
    "ar1": Covariance(has_one_sd=True, correlations="autoregressive"),
    "hetar1": Covariance(has_one_sd=False, correlations="autoregressive"),
    "toep": Covariance(has_one_sd=False, correlations="toeplitz"),
    "homtoep": Covariance(has_one_sd=True, correlations="toeplitz"),
}


def exchangeable_factor(corr: TensorVariable, size: int) -> TensorVariable:
    """Each pair has the same correlation, so a column is constant below the diagonal."""
    on, below = [], []
    for j in range(size):
        # Once j effects are known, the others have the variance (1 - corr) * after / before.
        before, after = 1 + (j - 1) * corr, 1 + j * corr
        on.append(pt.sqrt((1 - corr) * after / before) if j else pt.ones(()))
        below.append(on[-1] * corr / after)
    row, column = np.indices((size, size))
    return _lower([*on, *below], np.where(row == column, column, size + column))


def autoregressive_factor(corr: TensorVariable, steps: Sequence[int]) -> TensorVariable:
    """Effects k steps apart have the correlation corr^k: each is the last times that, plus news."""
    gaps = np.diff(steps, prepend=steps[0])  # the first effect is all news
    lags = np.subtract.outer(steps, steps).clip(0)
    pairs = np.column_stack([lags.ravel(), np.tile(gaps, len(steps))])
    distinct, positions = np.unique(pairs, axis=0, return_inverse=True)
    powers = {k: corr**k for k in np.unique(pairs).tolist()}
    news = {gap: pt.sqrt(1 - powers[gap] ** 2) if gap else 1.0 for gap in set(gaps.tolist())}
    entries = [powers[lag] * news[gap] for lag, gap in distinct.tolist()]
    return _lower(entries, positions.reshape(lags.shape))


def toeplitz_factor(partial: TensorVariable, size: int) -> TensorVariable:
    """From the partial autocorrelations, which are free between -1 and 1.

    In the lattice form of Levinson's recursion each row is the one before, rotated once for each
    lag. The first column holds the autocorrelations.
    """
    sines = [partial[k] for k in range(size - 1)]
    cosines = [pt.sqrt(1 - sine**2) for sine in sines]
    rows = [[pt.ones(())]]
    for i in range(1, size):
        row, carried = [], 0.0
        for k in reversed(range(i)):
            row.append(cosines[k] * rows[-1][k] - sines[k] * carried)
            carried = cosines[k] * carried + sines[k] * rows[-1][k]
        rows.append([carried, *reversed(row)])
    positions = np.zeros((size, size), int)
    positions[np.tril_indices(size)] = np.arange(size * (size + 1) // 2)
    return _lower([entry for row in rows for entry in row], positions)


def independent_copies(factor: TensorVariable, size: int, copies: int) -> TensorVariable:
    """The factor several times along a diagonal."""
    if copies == 1:
        return factor
    positions = np.kron(np.eye(copies, dtype=int), 1 + np.arange(size**2).reshape(size, size))
    return pt.concatenate([pt.zeros(1), factor.ravel()])[positions]


def _lower(entries: list[TensorVariable], positions: np.ndarray) -> TensorVariable:
    """A lower triangular matrix, from the position of each of its elements among ``entries``."""
    return pt.stack([pt.zeros(()), *entries])[np.tril(1 + positions)]
