"""Draws of each cluster's effects, as the ends of independence Metropolis chains."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_TAILS = 4  # degrees of freedom of the proposals


def chain_ends(
    log_density: Callable[[np.ndarray], np.ndarray],
    mean: np.ndarray,
    scale: np.ndarray,
    count: int,
    at_once: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """``count`` draws (draw, cluster, d). Such a chain forgets its start geometrically.

    Parameters
    ----------
    log_density
        Gives (point, cluster) for points (point, cluster, d), of which it gets about ``at_once``.
    mean, scale
        (cluster, d) and (cluster, d, d): the centre and the factor of Student t proposals.
    """
    length, ends = round(10 * mean.shape[1] ** 1.5), []
    step = max(1, at_once // length)
    for first in range(0, count, step):
        t = rng.standard_t(_TAILS, (length, min(step, count - first), *mean.shape))
        proposals = mean + np.einsum("cij,...cj->...ci", scale, t)
        weights = log_density(proposals.reshape(-1, *mean.shape)).reshape(t.shape[:-1])
        weights += (_TAILS + 1) / 2 * np.log1p(t**2 / _TAILS).sum(axis=-1)
        state, current = mean, np.full(weights.shape[1:], -np.inf)
        for proposed, weight in zip(proposals, weights, strict=True):
            moves = weight + rng.standard_exponential(weight.shape) > current
            state = np.where(moves[..., None], proposed, state)
            current = np.where(moves, weight, current)
        ends.append(state)
    return np.concatenate(ends)
