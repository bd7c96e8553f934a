"""The marginal likelihood of any model whose predictors are jointly normal, by dense NumPy.

It needs only the rows' log density and the covariance of their predictors, and so knows nothing of
how pgmm reads a model or which engine it runs.
"""

from itertools import product

import numpy as np
from scipy import special, stats
from scipy.sparse.csgraph import connected_components

_NODES = {1: 40, 2: 20, 3: 12, 4: 9}  # along each axis, by the number of effects in a cluster
_STEP = 1e-3


def log_marginal(log_density, mean, covariance, is_laplace=False):
    """The value and its Monte Carlo error. ``log_density`` maps predictors (..., row) to rows."""
    count, cluster = connected_components(covariance != 0)
    member = 1.0 * (cluster == np.arange(count)[:, None])  # (cluster, row)
    loadings = _loadings(covariance, member > 0)
    mode, curvature = _modes(log_density, mean, loadings, member)
    scale = np.linalg.cholesky(np.linalg.inv(curvature))
    points, log_weights = _rule(loadings.shape[1], is_laplace)

    effects = mode + np.einsum("cij,pj->pci", scale, points)  # (point, cluster, effect)
    with np.errstate(all="ignore"):
        rows = log_density(mean + np.einsum("pri,ri->pr", effects[:, cluster], loadings))
    terms = np.nan_to_num(rows, nan=-1e300, neginf=-1e300) @ member.T - (effects**2).sum(-1) / 2
    terms += (log_weights + (points**2).sum(1) / 2)[:, None] + np.linalg.slogdet(scale)[1]
    value = special.logsumexp(terms, axis=0).sum()
    if is_laplace or loadings.shape[1] in _NODES:
        return value, 0.0
    eighths = special.logsumexp(terms.reshape(8, -1, count), axis=1).sum(1)
    return value, stats.sem(eighths)


def _loadings(covariance, members):
    """(row, effect), on the independent standard effects of the row's own cluster.

    They are a Cholesky factor's, so that fixed points give a smooth function of the covariance.
    """
    loadings = np.zeros(covariance.shape)
    for rows in members:
        rest, rank = covariance[np.ix_(rows, rows)], 0
        for j, variance in enumerate(rest.diagonal().copy()):
            if rest[j, j] > 1e-9 * variance:
                loadings[rows, rank] = column = rest[j] / np.sqrt(rest[j, j])
                rest, rank = rest - np.outer(column, column), rank + 1
    return loadings[:, loadings.any(axis=0)]


def _modes(log_density, mean, loadings, member):
    """Each cluster's mode and its curvature there, by Newton's method with short steps."""
    mode = np.zeros((len(member), loadings.shape[1]))
    by_cluster = member[:, :, None] * loadings  # (cluster, row, effect)
    for _ in range(200):
        eta = mean + np.einsum("cri,ci->r", by_cluster, mode)
        low, here, high = log_density(eta + _STEP * np.array([[-1], [0], [1]]))
        slope, bend = (high - low) / (2 * _STEP), (2 * here - low - high) / _STEP**2
        curvature = np.eye(mode.shape[1]) + by_cluster.mT * bend @ by_cluster
        values, vectors = np.linalg.eigh(curvature)
        step = np.matvec(vectors, np.vecmat(slope @ by_cluster - mode, vectors) / values.clip(0.5))
        mode += step / np.abs(step).max(axis=1, keepdims=True).clip(0.5) / 2
        if np.abs(step).max() < 1e-7:
            return mode, curvature
    raise ArithmeticError("The oracle found no mode.")


def _rule(dimension, is_laplace):
    """Points and log weights for a standard normal: a product rule, or eight sets of Sobol's."""
    if is_laplace:
        return np.zeros((1, dimension)), np.zeros(1)
    if dimension in _NODES:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES[dimension])
        places = np.array(list(product(range(len(nodes)), repeat=dimension)))
        return nodes[places], np.log(weights / weights.sum())[places].sum(axis=1)
    sets = [stats.qmc.Sobol(dimension, rng=seed).random(512) for seed in range(8)]
    return special.ndtri(np.concatenate(sets)), np.full(4096, -np.log(4096))
