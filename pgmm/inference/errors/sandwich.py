"""Cluster-robust covariances."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmm.differences import forward_jacobian, jacobian
from pgmm.inference.errors.errors import Errors
from pgmm.integrators.abilities import ClosedIntegral
from pgmm.integrators.base import Integral
from pgmm.results.sandwich import Sandwich, inflation
from pgmm.results.wald import Strata, Wald
from pgmm.structure.errors import StructureError

# Each cluster's leverage is a matrix, which takes two passes over the rows for each coefficient.
MAX_LEVERAGE_CELLS, MAX_LEVERAGE_COEFFICIENTS = 20_000_000, 200
_STEP = 1e-2  # in standard errors
NO_CLUSTERS = (
    "Cluster-robust standard errors need a likelihood and several independent clusters. Crossed "
    "effects, smooths, known covariances, a model without effects, PQL and MQL have none. Leave "
    "robust= out, or use confint(method='bootstrap')."
)


def sandwich(integral: Integral, plain: Errors, size: int | None) -> Errors:
    """From the scatter of the clusters' scores.

    If the first ``size`` axes of the ``plain`` errors are the coefficients', each cluster's scores
    are inflated by its leverage, and there are degrees of freedom. With no ``size``, it is the
    scatter times ``m / (m - 1)``, with z tests.
    """
    scores = integral.scores(plain.theta) @ plain.axes.T
    has_rows = (np.abs(scores) > 1e-10).any(axis=1)
    if (count := int(has_rows.sum())) < 2:
        raise StructureError(NO_CLUSTERS)
    scores, unit = scores[has_rows], np.eye(len(plain.axes))
    if size is None:
        wald = Wald(scores.T @ scores * count / (count - 1))
        return replace(plain, name="cluster-robust, with z tests", wald=wald)

    # Away from the unrestricted maximum, the scores do not quite add up to zero.
    moves = (scores - scores.mean(axis=0)) * np.sqrt(count / (count - 1))
    if count * size**2 <= MAX_LEVERAGE_CELLS and size <= MAX_LEVERAGE_COEFFICIENTS:
        shares = leverages(integral, plain.theta, plain.axes[:size])[has_rows]
        at_best = scores[:, :size] - shares @ scores[:, :size].sum(axis=0)
        values, vectors = np.linalg.eigh(shares)
        values = values.clip(0, 1)
        moves[:, :size] = np.matvec(vectors, inflation(values) * np.vecmat(at_best, vectors))
        wald = Sandwich(moves.T @ moves, values, vectors, unit[:size])
    elif count > size:
        moves[:, :size] *= np.sqrt((count - 1) / (count - size))
        wald = Strata(moves.T @ moves, unit[:size], np.full(size, count - size))
    else:
        raise StructureError(NO_CLUSTERS)
    return replace(plain, name="cluster-robust", wald=wald)


def leverages(integral: Integral, theta: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Each cluster's share of the information along whitened ``axes``: (cluster, axis, axis)."""

    def scores(moves: np.ndarray) -> np.ndarray:
        return np.array([integral.scores(theta + move @ axes) @ axes.T for move in moves])

    origin, unit = np.zeros(len(axes)), np.eye(len(axes))
    if isinstance(integral, ClosedIntegral):  # a short step one way is then enough
        slopes = forward_jacobian(scores, origin, _STEP**3 * unit) / _STEP**3
    else:
        slopes = jacobian(scores, origin, _STEP * unit)
    return -(slopes + slopes.mT) / 2
