"""A Gaussian for the posterior round a spike of Laplace's likelihood.

Where a mode of the effects is about to vanish, its curvature goes to zero and Laplace's value to
infinity. Such a spike has no mass, but a search for the parameters' mode can end on it.
"""

from __future__ import annotations

import numpy as np

from pgmm.differences import Batched
from pgmm.inference.bayes.mode import Approximation
from pgmm.inference.bayes.targets import RandomTarget

_FAR, _LEAST_FALL = 6.0, 2.0  # sds, at which a Gaussian has fallen by 18
_MOST_PARAMETERS = 40  # beyond which a quadratic has too many coefficients
_ROUNDS = 20
_GROWTH = 3.0  # of an sd in one round, and the longest step in sds
_DEEP = 50.0  # a fall below the highest draw, past which values are all alike


def is_rough(target: RandomTarget, mode: Approximation) -> bool:
    """Whether the ``mode`` may be a spike, or a step where a cluster changes its highest mode."""
    if not 0 < len(mode.mean) <= _MOST_PARAMETERS:
        return False
    return target.likelihood.has_several_modes or is_spike(target, mode)


@np.errstate(all="ignore")
def is_spike(log_density: Batched, mode: Approximation) -> bool:
    """Whether along some axis the density is far wider than its curvature at the mode says."""
    mean, root = mode.mean, mode.root
    values = log_density(mean + _FAR * np.vstack([0 * mean, root.T, -root.T]))
    return bool((values[0] - values[1:].reshape(2, -1).mean(axis=0) < _LEAST_FALL).any())


@np.errstate(all="ignore")
def widened(log_density: Batched, start: Approximation) -> Approximation:
    """The Gaussian whose log is the least-squares quadratic across its own draws."""
    mean, root = start.mean, start.root
    size, rng = len(mean), np.random.default_rng(0)
    rows, columns = np.triu_indices(size)
    z = rng.standard_normal((len(rows) + 4 * size + 16, size))
    z = np.vstack([z, -z])
    fit = np.linalg.pinv(np.column_stack([z, z[:, rows] * z[:, columns], np.ones(len(z))]))
    for _ in range(_ROUNDS):
        values = log_density(mean + z @ root.T)
        if not np.isfinite(top := values.max()):
            return Approximation(start.integral, mean, root, converged=False)
        slope, bends = np.split(fit[:-1] @ np.maximum(values - top, -_DEEP), [size])
        half = np.zeros((size, size))
        half[rows, columns] = bends
        # Half a step in the precision, as whole ones swing to and fro on a skewed density.
        precisions, axes = np.linalg.eigh(-(half + half.T))
        sds = precisions.clip(_GROWTH**-4, _GROWTH**4) ** -0.25
        step = sds**2 * (slope @ axes) / 2
        step /= max(1, np.linalg.norm(step / sds) / _GROWTH)
        mean, root = mean + root @ axes @ step, root @ axes * sds
        if abs(np.log(sds)).max() < 0.15 and np.linalg.norm(step) < 0.3:
            break
    return Approximation(start.integral, mean, root, is_rough=True)
