"""The rank of a fitted covariance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.inference.maximum.records import Limit, Maximum

SUSPECT = 0.3  # a singular value, in standard errors, that may be zero
LOSS = 1e-6  # in the log likelihood, from removing it, unless the integral's own error is larger


@dataclass(frozen=True)
class LowerRank:
    """The limit that holds a factor's last columns at zero, and the point that has them so."""

    limit: Limit
    theta: np.ndarray


def lower_rank(found: Maximum) -> LowerRank | None:
    """The first covariance factor that is singular, among those not yet known to be."""
    structure = found.integral.structure
    known = {limit.block for limit in found.limits if limit.kind == "singular"}
    allowed = max(LOSS, found.integral.budget / 10)
    for number, factor in structure.free_factors.items():
        if number in known or found.peak.is_held[0, factor.places].any():
            continue
        least_se = (found.peak.curvatures[0, factor.places].max() + 1e-300) ** -0.5
        root = factor.read(found.theta)
        for reduced in _reductions(root, SUSPECT * least_se, factor.block.is_triangular):
            theta = factor.replaced(found.theta, reduced)
            if found.integral.values(theta[None]).sum() > found.value - allowed:
                is_zero = ~reduced.any(axis=0)
                zeros = np.eye(len(theta))[factor.coordinates[factor.used & is_zero]]
                limit = Limit("singular", zeros[0], zeros, block=number, rank=int((~is_zero).sum()))
                return LowerRank(limit, theta)
    return None


def _reductions(root: np.ndarray, small: float, is_triangular: bool) -> list[np.ndarray]:
    """The factor without its small parts, from the lowest rank up."""
    if not is_triangular:
        lengths = np.linalg.norm(root, axis=0)
        return [root * (lengths > cut) for cut in np.sort(lengths[lengths < small])[::-1]]
    vectors, values, _ = np.linalg.svd(root)
    ranks = range(np.count_nonzero(values >= small), len(values))
    return [triangular(vectors[:, :rank] * values[:rank]) for rank in ranks]


def triangular(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of ``root @ root.T``, with a column of zeros for each lost dimension."""
    rest, factor = root.copy(), np.zeros((len(root), len(root)))
    negligible = 1e-9 * np.abs(root).max(initial=0)
    for j in range(len(root)):
        length = np.linalg.norm(rest[j])
        if length > negligible and factor.any(axis=0).sum() < root.shape[1]:
            direction = rest[j] / length
            factor[j:, j] = rest[j:] @ direction
            rest -= np.outer(rest @ direction, direction)
    return factor
