"""What a guide to the Hessian must add when a covariance factor's entries are the coordinates."""

from __future__ import annotations

import numpy as np
from scipy.linalg import solve_triangular

from pgmm.structure.structure import Structure

_SINGULAR = 1e-7  # a pivot, beside the size of its factor


def factor_curvature(structure: Structure, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The part of a Hessian that arises as ``G = L L'``, from the ``gradient`` in ``theta``.

    It is all the Hessian that there is at a variance of zero. With ``F`` the gradient in ``G``,
    that in ``L`` is ``2 F L``, which is known in the lower triangle. So is ``L'`` times it.
    """
    total = np.zeros((len(gradient), len(gradient)))
    for factor in structure.free_factors.values():
        if factor.coordinates.size == 1:
            at = factor.coordinates.item()
            total[at, at] = gradient[at] / (theta[at] or np.inf)
        elif factor.block.is_triangular:
            root, slopes = factor.read(theta), factor.read(gradient)
            lower, inverse = np.tril(root.T @ slopes), _inverse(root)
            twice = inverse.T @ (lower + np.tril(lower, -1).T) @ inverse
            for j, column in enumerate(factor.coordinates.T):
                total[np.ix_(column[j:], column[j:])] = twice[j:, j:]
    return total


def _inverse(root: np.ndarray) -> np.ndarray:
    """Without the rows of pivots that vanish. The last loses no digits, however small."""
    least = _SINGULAR * np.abs(root).max() * (np.arange(len(root)) < len(root) - 1)
    is_kept = np.abs(root.diagonal()) > least
    kept = np.where(is_kept[:, None], root, np.eye(len(root)))
    return solve_triangular(kept, np.diag(1.0 * is_kept), lower=True, check_finite=False)
