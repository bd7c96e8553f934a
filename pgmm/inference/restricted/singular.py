"""The degrees of freedom that a singular covariance costs.

Where a correlation is estimated as one, the fit takes one effect to be a known multiple of another,
and corrects the coefficients by it as if it were. Satterthwaite's formula sees none of that, since
the missing variance is held at zero, and with few clusters its tests reject far too often. So the
missing variance is raised to the end of its 95% interval, and the move in a contrast's estimate, in
standard errors, counts as a relative error in its variance.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.inference.maximum.records import Maximum
from pgmm.inference.maximum.singular import triangular
from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.inference.restricted.likelihood import axes

DROP = 2.0  # in the restricted log likelihood, at the end of that interval
CLOSE = 0.2  # the log of a ratio of two drops that is near enough
TRIALS = 5


def moves_off_singular(
    found: Maximum, coefficients: Coefficients, top: float
) -> Iterator[np.ndarray]:
    """The move in the coefficients along their span, for each covariance of partial rank.

    ``top`` is the restricted log likelihood at the maximum.
    """
    structure = found.integral.structure
    for limit in found.limits:
        if limit.kind != "singular" or not limit.rank:
            continue
        factor = structure.factors[limit.block]
        if not np.array_equal(used := factor >= 0, np.tri(len(factor), dtype=bool)):
            continue  # it has no correlations
        root = np.where(used, found.theta[factor], 0)
        missing = np.linalg.svd(root)[0][:, limit.rank :]
        size = found.row_noise / np.sqrt(
            structure.rows / len(structure.blocks[limit.block].effects)
        )
        theta, move = found.theta.copy(), None
        for _ in range(TRIALS):
            theta[factor[used]] = triangular(np.hstack([root, size * missing]))[used]
            try:
                value, move = _at_best(found, coefficients, theta)
            except LinAlgError:
                break
            miss = np.log(DROP / max(top - value, DROP / 10))
            if abs(miss) < CLOSE:
                break
            size *= np.exp(miss / 2)
        if move is not None:
            yield move


def _at_best(
    found: Maximum, coefficients: Coefficients, theta: np.ndarray
) -> tuple[float, np.ndarray]:
    """The restricted log likelihood and the move to the best coefficients, by one Newton step."""
    which, span = coefficients.which, coefficients.span
    own = found.integral.expand(theta, False)
    rows = axes(span.T @ found.integral.information(theta, which) @ span)
    step = rows @ span.T @ own.gradient[which]
    if not np.isfinite(own.value + step.sum()):
        raise LinAlgError
    value = own.value + step @ step / 2 + coefficients.constant(theta)
    return value + np.log(rows.diagonal()).sum(), step @ rows
