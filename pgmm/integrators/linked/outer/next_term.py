"""The next term of Laplace's expansion, for outer effects that cannot be sampled.

With a few rows for each of thousands of effects, every one is a little skewed. Importance weights
multiply those small errors until one draw has all the weight. The logs of the weights only add
them up, so their first two moments are steady, and those make the next term.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import LinAlgError, orth

from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.hessian import Hessian
from pgmm.integrators.linked.outer.importance import Draws, fixed_noise
from pgmm.integrators.linked.outer.modes import Modes, Solved
from pgmm.integrators.linked.outer.newton import Mode

# The terms after it come to about this share of it, against Gibbs sampling of crossed designs.
REMAINING_SHARE = 0.15
_LARGEST = 0.05  # of the term for each effect, beyond which the expansion says little
_PAIRS = 4
_STEP = 0.1  # of a forward difference, in standard errors
_NEAR_MODE = 1e-4  # a Newton decrement that is small enough for the term


def next_term(density: OuterDensity, mode: Mode) -> np.ndarray:
    """The term, as each of a few fixed pairs of draws estimates it: (pair, block).

    A log weight is a sum over many effects, so the log of its mean is about the mean of its even
    part plus half the variance of its odd part. That part is cubic, and the variance of a cubic
    follows from its gradient, whose square is far steadier than its own.
    """
    pattern, logs, slopes = density.layout.pattern, [], []
    for run in Draws(density, mode, fixed_noise(pattern.size, _PAIRS)).runs():
        _, rows = density.differentiate(run.placed, run.integrals)
        slopes.append(mode.point.map.z_transposed @ rows.slopes.T)
        logs.append(run.log_weights)
    even = np.vstack(logs).reshape(-1, 2, pattern.blocks).mean(axis=1)
    gradients = np.hstack(slopes).reshape(pattern.size, -1, 2).mean(axis=2)
    solved = mode.factor.solve(gradients)
    others = (solved.sum(axis=1, keepdims=True) - solved) / (len(even) - 1)
    return even + pattern.block_sums((gradients * (solved + 2 * others)).T) / 6


def is_small(terms: np.ndarray, effects: int) -> bool:
    """Whether the expansion can be trusted to improve on Laplace's value."""
    return bool(np.abs(terms.mean(axis=0)).sum() < _LARGEST * effects)


def monte_carlo_error(terms: np.ndarray) -> float:
    return float(terms.sum(axis=1).std(ddof=1) / np.sqrt(len(terms)))


def next_term_scores(
    modes: Modes, solved: Solved, here: np.ndarray, hessian: Hessian
) -> np.ndarray:
    """The gradient (block, parameter) of the term, which is ``here`` (block,) at the mode.

    The coefficients act on the term through the level and the spread of the linear predictors. So
    however many they are, two differences give their part.
    """
    theta, layout = solved.theta, modes.density.layout
    jacobian = modes.structure.inputs.jacobian(theta)[layout.designed] * hessian.is_linear
    by_row = np.column_stack([np.ones(layout.kernel.size), solved.mode.point.map.fixed])
    sums = jacobian.T @ (layout.design @ by_row)
    sums /= np.linalg.norm(sums, axis=0) + 1e-300
    basis = np.hstack([np.eye(len(theta))[:, ~hessian.is_linear], orth(sums, 1e-6)])
    # Along these steps, each of one standard error, the differences are uncorrelated.
    root = np.linalg.cholesky(basis.T @ hessian.covariance @ basis)
    duals = np.linalg.solve(root, basis.T)
    changes = []
    for step in _STEP * duals @ hessian.covariance:
        if (mode := modes.find(theta + step, _NEAR_MODE)) is None:
            raise LinAlgError
        changes.append(next_term(modes.density, mode).mean(axis=0) - here)
    return np.transpose(changes) @ duals / _STEP
