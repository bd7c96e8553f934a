"""Cluster-robust covariances."""

from __future__ import annotations

import numpy as np

from pgmm.differences import jacobian
from pgmm.inference.restricted.errors import Errors
from pgmm.integrators.base import Integral
from pgmm.results.wald import Sandwich

# Each cluster's leverage is a matrix, which takes two passes over the rows for each coefficient.
MAX_LEVERAGE_CELLS, MAX_LEVERAGE_COEFFICIENTS = 20_000_000, 200
_STEP = 1e-2  # in standard errors
_WHOLE = 1 - 1e-4  # a leverage at which a cluster alone determines a contrast, and has no residual


def sandwich(
    integral: Integral, errors: Errors, positions: np.ndarray, is_corrected: bool
) -> Sandwich | None:
    """The covariance of some of the `Estimands`, from the scatter of the clusters' scores.

    It is that scatter times ``m / (m - 1)``, with z tests. If it ``is_corrected``, each cluster's
    scores are instead inflated by its leverage, and there are degrees of freedom (Bell and
    McCaffrey, 2002). ``None`` without several independent clusters.
    """
    if integral.structure.clusters.count < 2:
        return None
    scores = integral.scores(errors.theta)
    has_rows = (np.abs(scores) > 1e-10).any(axis=1)
    if (count := int(has_rows.sum())) < 2:
        return None
    scores, loadings = scores[has_rows] @ errors.axes.T, errors.axes @ errors.jacobian[positions].T
    size, df = len(errors.coefficient_axes), np.full(len(positions), np.inf)
    if not is_corrected:
        influence = scores @ loadings * np.sqrt(count / (count - 1))
        return Sandwich(influence.T @ influence, df)

    # Away from the unrestricted maximum, the scores do not quite add up to zero.
    centred = scores - scores.mean(axis=0)
    others = centred[:, size:] * np.sqrt(count / (count - 1))
    if count * size**2 <= MAX_LEVERAGE_CELLS and size <= MAX_LEVERAGE_COEFFICIENTS:
        leverages = _leverages(integral, errors)[has_rows]
        at_best = scores[:, :size] - leverages @ scores[:, :size].sum(axis=0)
        own, df = _bell_mccaffrey(at_best, leverages, np.nan_to_num(loadings[:size]))
    elif count > size:
        own, df[:] = centred[:, :size] * np.sqrt(count / (count - size)), count - size
    else:
        return None
    influence = np.hstack([own, others]) @ loadings
    return Sandwich(influence.T @ influence, df)


def _leverages(integral: Integral, errors: Errors) -> np.ndarray:
    """Each cluster's share of the coefficients' information: (cluster, axis, axis)."""
    axes = errors.coefficient_axes

    def scores(moves: np.ndarray) -> np.ndarray:
        return np.array([integral.scores(errors.theta + move @ axes) @ axes.T for move in moves])

    slopes = jacobian(scores, np.zeros(len(axes)), _STEP * np.eye(len(axes)))
    return -(slopes + slopes.mT) / 2


def _bell_mccaffrey(
    scores: np.ndarray, leverages: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The inflated scores, and the degrees of freedom of each column of ``contrasts``.

    If the model is right, the fitted scores of clusters ``i`` and ``j`` have the covariance
    ``[i = j] P_i - P_i P_j``, for leverages ``P``. So ``(1 - P_i)^(-1/2)`` removes the bias of
    their squares, and the degrees of freedom are those of a chi-squared with the same two moments.
    """
    values, vectors = np.linalg.eigh(leverages)
    values = values.clip(0, 1)
    inflation = np.where(values < _WHOLE, 1 / np.sqrt(1 - values.clip(max=_WHOLE)), 0)
    inflated = np.einsum(
        "cij,cj->ci", vectors, inflation * np.einsum("cji,cj->ci", vectors, scores)
    )
    df = np.full(contrasts.shape[1], np.inf)
    for i in np.flatnonzero(contrasts.any(axis=0)):
        along = inflation * (contrasts[:, i] @ vectors)
        shared = np.einsum("cij,cj->ci", vectors, values * along)
        own, lost = (values * along**2).sum(axis=1), (shared**2).sum(axis=1)
        square = (own**2 - 2 * own * lost).sum() + ((shared.T @ shared) ** 2).sum()
        df[i] = (own - lost).sum() ** 2 / square if square > 0 else np.nan
    return inflated, df
