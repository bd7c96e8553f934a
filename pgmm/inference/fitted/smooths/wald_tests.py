"""Tests of whether a smooth is zero everywhere."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

_NODES = 32
_ROUNDING = 1e-12  # an eigenvalue beside the largest


class Test(NamedTuple):
    """Under the hypothesis, the ``statistic`` is nearly chi-squared on ``df``."""

    statistic: float
    df: float
    p: float


def curve_test(values: np.ndarray, covariance: np.ndarray, rank: float, den_df: float) -> Test:
    """Wood's test (Biometrika 100, 221-228), of a smooth's ``values`` along orthonormal axes.

    It is Wald's, in the ``rank`` directions of largest variance: the others are so penalised that
    they would only cost power. A fraction of a direction is shared between the last two.
    """
    variances, axes = np.linalg.eigh(covariance)
    is_kept = variances > _ROUNDING * variances[-1].clip(1e-300)
    z = ((axes.T @ values)[is_kept] / np.sqrt(variances[is_kept]))[::-1]
    if not len(z):
        return Test(0.0, 0.0, 1.0)
    rank = float(np.clip(rank, 1, len(z)))
    whole, fraction = int(rank), rank % 1
    statistic = float(z[:whole] @ z[:whole])
    if not fraction:
        return Test(statistic, rank, float(_tail(statistic, whole, den_df)))
    statistic += fraction * z[whole] ** 2
    # The sign of this term is that of two eigenvectors, which is arbitrary, so both are averaged.
    shared = np.sqrt(2 * fraction * (1 - fraction)) * z[whole - 1] * z[whole]
    larger = (1 + fraction + np.sqrt(1 - fraction**2)) / 2
    scales, weights = _mixture(whole - 1, larger, 1 + fraction - larger)
    tails = [
        weights @ _tail((statistic + x) / scales, whole + 1, den_df) for x in (shared, -shared)
    ]
    return Test(statistic, rank, float(np.mean(tails)))


def variance_test(effects: np.ndarray, covariance: np.ndarray, den_df: float) -> Test:
    """Wood's test of a random effect (Biometrika 100, 1005-1010), for standard normal effects.

    The statistic is the effects' length in their information, with all else left free. Its
    distribution is a weighted sum of chi-squares, which is matched in its mean and variance.
    """
    left, axes = np.linalg.eigh(covariance)
    learnt = 1 - left.clip(_ROUNDING, 1)
    weights = learnt**2
    if weights.max(initial=0) < _ROUNDING:
        return Test(0.0, 0.0, 1.0)
    scale, df = weights @ weights / weights.sum(), weights.sum() ** 2 / (weights @ weights)
    statistic = float((axes.T @ effects) ** 2 @ (learnt / (1 - learnt)) / scale)
    return Test(statistic, float(df), float(_tail(statistic, df, den_df)))


def _mixture(ones: int, a: float, b: float) -> tuple[np.ndarray, np.ndarray]:
    """A sum of squared normals, with ``ones`` weights of 1 and then a and b, as a scale mixture.

    It is their plain sum times a scale that depends only on their direction, which is independent.
    """
    angles = (np.arange(_NODES) + 0.5) * np.pi / (2 * _NODES)
    pair = a * np.cos(angles) ** 2 + b * np.sin(angles) ** 2
    shares, weights = np.zeros(1), np.ones(1)
    if ones:  # their share of the plain sum is Beta(ones / 2, 1)
        shares, weights = special.roots_sh_jacobi(_NODES, ones / 2, ones / 2)
    scales = shares[:, None] + (1 - shares[:, None]) * pair
    return scales.ravel(), np.repeat(weights / weights.sum() / _NODES, _NODES)


def _tail(statistic: np.ndarray | float, df: float, den_df: float) -> np.ndarray:
    if np.isinf(den_df):
        return special.chdtrc(df, np.maximum(statistic, 0))
    return special.fdtrc(df, den_df, np.maximum(statistic, 0) / df)
