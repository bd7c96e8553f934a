"""What the restriction adds to a log likelihood, and its derivatives by central differences.

Every array has a first axis of *members*: one for a fit, or many responses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmm.inference.restricted.coefficients import Coefficients
from pgmm.stacks import whiten

_STEP = 0.02  # in standard errors: long enough to outlast the noise of a quadrature's Hessian


class Adjustments(NamedTuple):
    """``p log(2 pi) / 2 - log det H / 2``, with derivatives in all of ``theta``.

    ``slopes`` (member, other parameter, coefficient, coefficient) are the derivatives of ``H^-1``,
    in units in which it is the identity: those of the inverse of the Cholesky factor of ``H``.
    """

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    slopes: np.ndarray


@np.errstate(all="ignore")
def differenced(
    informations: Callable[[np.ndarray], np.ndarray],
    thetas: np.ndarray,
    hessians: np.ndarray,
    coefficients: Coefficients,
    is_complete: bool = True,
) -> Adjustments:
    """At ``thetas`` that have the best coefficients. NaN where those have no peak.

    Parameters
    ----------
    informations
        Gives ``H`` along the coefficients' span, from points (member, point, parameter).
    hessians
        Of the unrestricted likelihood, at or near the ``thetas``.
    is_complete
        Otherwise the Hessian has no mixed derivatives, which take a point for every pair.
    """
    (which,), (others,) = np.nonzero(coefficients.which), np.nonzero(coefficients.others)
    span, count = coefficients.span, len(others)
    se = np.abs(hessians[:, others, others]) ** -0.5
    widths = _STEP * np.minimum(se, np.maximum(1, np.abs(thetas[:, others])))
    # Along each step, the coefficients stay at their best.
    own = whiten(-span.T @ hessians[:, which[:, None], which] @ span) @ span.T
    steps = np.tile(np.eye(thetas.shape[1])[others], (len(thetas), 1, 1))
    steps[..., which] = hessians[:, others[:, None], which] @ own.mT @ own
    steps *= widths[..., None]
    i, j = np.triu_indices(count if is_complete else 0, 1)
    moves = np.hstack([0 * thetas[:, None], steps, -steps, steps[:, i] + steps[:, j]])

    found = informations(thetas[:, None] + moves)
    axes = whiten(found)
    values = np.log(np.einsum("mpii->mpi", axes)).sum(axis=-1)
    values += coefficients.constant(thetas[:, None] + moves)
    up, down, both = np.split(values[:, 1:] - values[:, :1], [count, 2 * count], axis=1)
    second = np.eye(count) * (up + down)[:, None]
    second[:, i, j] = second[:, j, i] = both - up[:, i] - up[:, j]
    gradient, hessian = np.zeros(thetas.shape), np.zeros(hessians.shape)
    gradient[:, others] = (up - down) / (2 * widths)
    hessian[:, others[:, None], others] = second / widths[:, None] / widths[..., None]
    changes = found[:, 1 + count : 1 + 2 * count] - found[:, 1 : 1 + count]
    slopes = axes[:, :1] @ changes @ axes[:, :1].mT / (2 * widths[..., None, None])
    return Adjustments(values[:, 0], gradient, hessian, slopes)
