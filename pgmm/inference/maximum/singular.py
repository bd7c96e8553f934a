"""The rank of a fitted covariance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pgmm.inference.maximum.records import Limit, Maximum
from pgmm.integrators.base import Integral

SUSPECT = 0.3  # a singular value, in standard errors, that may be zero
LOSS = 1e-6  # in the log likelihood, from removing it, unless the integral's own error is larger
_NOISE = 4.0  # times the resolution of fixed draws: how far two values of one covariance may differ


@dataclass(frozen=True)
class LowerRank:
    """The limits that hold some factors' columns at zero, and the point that has them so."""

    limits: tuple[Limit, ...]
    theta: np.ndarray


def allowed_loss(integral: Integral) -> float:
    return max(LOSS, integral.budget / 10)


def lower_rank(found: Maximum) -> LowerRank | None:
    """The covariance factors that are singular, among those not yet known to be."""
    integral, theta, value, limits = found.integral, found.theta, found.value, list[Limit]()
    known = {limit.block for limit in found.limits if limit.kind == "singular"}
    allowed = allowed_loss(integral)
    for number, factor in integral.structure.free_factors.items():
        if number in known or found.peak.is_held[0, factor.places].any():
            continue
        least_se = (found.peak.curvatures[0, factor.places].max() + 1e-300) ** -0.5
        root = factor.read(theta)
        for reduced, removed in _reductions(root, SUSPECT * least_se, factor.block.is_triangular):
            trial = factor.replaced(theta, reduced)
            reached = integral.values(trial[None]).sum()
            # A reduction may turn the factor, which changes the error of fixed draws.
            is_too_small_to_matter = (removed / least_se) ** 2 / 2 < allowed
            noise = _NOISE * integral.resolution * is_too_small_to_matter
            if reached > value - allowed - noise:
                is_zero = ~reduced.any(axis=0)
                zeros = np.eye(len(theta))[factor.coordinates[factor.used & is_zero]]
                rank = int((~is_zero).sum())
                limits.append(Limit("singular", zeros[0], zeros, block=number, rank=rank))
                theta, value = trial, reached
                break
    return LowerRank(tuple(limits), theta) if limits else None


def _reductions(
    root: np.ndarray, small: float, is_triangular: bool
) -> Iterator[tuple[np.ndarray, float]]:
    """The factor without its small parts, from the lowest rank up, and the largest of those."""
    if not is_triangular:
        lengths = np.linalg.norm(root, axis=0)
        yield from (
            (root * (lengths > cut), cut) for cut in np.sort(lengths[lengths < small])[::-1]
        )
        return
    vectors, values, _ = np.linalg.svd(root)
    for rank in range(np.count_nonzero(values >= small), len(values)):
        reduced = triangular(vectors[:, :rank] * values[:rank])
        # The columns keep their signs, in which a value from fixed draws is not quite even.
        yield reduced * np.copysign(1, np.vecdot(reduced.T, root.T)), values[rank]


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
