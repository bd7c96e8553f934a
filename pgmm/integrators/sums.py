"""Sums within clusters."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.kernel.sparse.triplets import Triplets
from pgmm.structure.sparsity import dense


class Sums:
    """Sums of items within the ``count`` clusters that are their ``owners``."""

    def __init__(self, owners: np.ndarray, count: int) -> None:
        self.owners, self.count = owners, count

    def _matrix(self, weights: np.ndarray) -> sparse.csc_array:
        arrays = weights, self.owners, np.arange(len(weights) + 1)
        return sparse.csc_array(arrays, (self.count, len(weights)))

    @cached_property
    def _plain(self) -> sparse.csc_array:
        return self._matrix(np.ones(len(self.owners)))

    def __call__(self, x: Any) -> np.ndarray:
        """(batch, cluster) from (batch, item)."""
        if x.shape[0] == 1 and not sparse.issparse(x):
            return np.bincount(self.owners, x[0], self.count)[None]
        return dense(self._plain @ x.T).T

    def weighted(self, weights: np.ndarray, x: Any) -> np.ndarray:
        """(cluster, n), from (item,) times (item, n)."""
        if self.count == 1:
            return (weights @ x)[None]
        if sparse.issparse(x):
            return dense(self._matrix(weights) @ x)
        return Triplets(weights, self.owners, np.arange(len(weights)), self.count) @ x
