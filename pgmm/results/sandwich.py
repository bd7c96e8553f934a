"""The degrees of freedom of a cluster-robust covariance (Bell and McCaffrey, 2002).

If the model is right, the fitted scores of clusters ``i`` and ``j`` have the covariance
``[i = j] P_i - P_i P_j``, for leverages ``P``. So ``(1 - P_i)^(-1/2)`` removes the bias of their
squares, and the sandwich is matched by a Wishart distribution with the same mean and total
variance (Tipton and Pustejovsky, 2015). For one contrast, that is a chi-squared.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from pgmm.results.wald import Map, Wald
from pgmm.stacks import inverse_roots

_WHOLE = 1 - 1e-4  # a leverage at which a cluster alone determines a contrast, and has no residual
_ROUNDING = 1e-18  # a share of a variance that is zero


@dataclass(frozen=True, eq=False)
class Sandwich(Wald):
    """With each cluster's leverage on the whitened coefficients.

    Attributes
    ----------
    values, vectors : (cluster, axis), (cluster, axis, axis)
        The leverages' eigenvalues and eigenvectors.
    loadings : (axis, estimate)
        Of the estimates on the whitened coefficients.
    """

    values: np.ndarray
    vectors: np.ndarray
    loadings: np.ndarray

    _vectors = ("loadings",)

    def reference(self) -> tuple[float, float]:
        """That of Hotelling's test."""
        count, wishart = self.loadings.shape[1], self._wishart_df(self.loadings)
        if not wishart > count - 1:
            return np.nan, np.nan
        return wishart - count + 1, 1 - (count - 1) / wishart

    def _df(self, contrasts: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        loadings = self.loadings if contrasts is None else self.loadings @ contrasts.T
        df = np.full(len(variance), np.inf)
        for i in np.flatnonzero((loadings**2).sum(axis=0) > _ROUNDING * variance):
            df[i] = self._wishart_df(loadings[:, [i]])
        return df

    def _wishart_df(self, contrasts: np.ndarray) -> float:
        """Of the sandwich of some contrasts (axis, contrast)."""
        along = inflation(self.values)[..., None] * (self.vectors.mT @ contrasts)
        weighted = self.values[..., None] * along
        whitening = inverse_roots((along.mT @ (weighted * (1 - self.values[..., None]))).sum(0), 0)
        along, weighted = along @ whitening.T, weighted @ whitening.T
        own, lost, shared = along.mT @ weighted, weighted.mT @ weighted, self.vectors @ weighted
        pairs = np.tensordot(shared, shared, (0, 0))
        total = (own * (own - 2 * lost)).sum() + (pairs * (pairs + pairs.swapaxes(1, 3))).sum()
        total += np.einsum("cii->c", own) @ np.einsum("cii->c", own - 2 * lost)
        count = contrasts.shape[1]
        return float(count * (count + 1) / total) if total > 0 else np.nan


@dataclass(frozen=True, eq=False)
class Listed(Wald):
    """Only the estimates' own ``counts`` of degrees of freedom, as a small file keeps them."""

    counts: np.ndarray

    def _mapped(self, of_matrix: Map, of_vectors: Map) -> Self:
        raise ValueError(
            "A robust test needs the model, or a fit that was made with robust=True before it was "
            "saved. Use pgmm.load(path, model=model)."
        )

    def _df(self, contrasts: np.ndarray | None, variance: np.ndarray) -> np.ndarray:
        return self.counts if contrasts is None else self.of(contrasts).df


def inflation(leverages: np.ndarray) -> np.ndarray:
    """``(1 - leverage)^(-1/2)``, or zero where a cluster has no residual to inflate."""
    return np.where(leverages < _WHOLE, 1 / np.sqrt(1 - leverages.clip(max=_WHOLE)), 0)
