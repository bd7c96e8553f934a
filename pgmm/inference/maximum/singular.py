"""The rank of a fitted covariance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.inference.maximum.records import Limit, Maximum

SUSPECT = 0.3  # a singular value, in standard errors, that may be zero
_CERTAIN = 1e-4  # one whose removal loses too little to be worth checking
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
    is_held = (found.optimum.directions**2).sum(axis=1) < 0.5
    se = (found.optimum.curvatures() + 1e-300) ** -0.5
    for number, factor in structure.factors.items():
        used = factor >= 0
        if number in known or is_held[factor[used]].any():
            continue
        root, least_se = np.where(used, found.theta[factor], 0), se[factor[used]].min()
        is_triangular = np.array_equal(used, np.tri(len(used), dtype=bool))
        for reduced in _reductions(root, SUSPECT * least_se, is_triangular):
            theta = found.theta.copy()
            theta[factor[used]] = reduced[used]
            change = np.abs(root @ root.T - reduced @ reduced.T).max() ** 0.5
            is_certain = change < _CERTAIN * least_se
            if is_certain or found.integral.values(theta[None]).sum() > found.value - allowed:
                is_zero = ~reduced.any(axis=0)
                null_space = np.eye(len(theta))[factor[used & is_zero]]
                rank = int((~is_zero).sum())
                return LowerRank(
                    Limit("singular", null_space[0], null_space, None, number, rank), theta
                )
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
