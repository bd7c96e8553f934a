"""One step of Newton's method, and whether to take it: for one climb, or for many at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from pgmm.stacks import whiten
from pgmm.structure.factors import FreeFactor
from pgmm.structure.terms.dense_products import chain

_SHORT_STEP = 2e-4  # over which the Hessian hardly changes
_MAX_STEP = 2.0  # in a transformed coordinate near zero, such as a log sd
_MAX_SHARE = 0.8  # the longest step in a covariance factor, as a share of its size
_SADDLE = -1e-5  # an eigenvalue of the scaled information that is not rounding error
_CLEAR = 1e-9  # the share of a diagonal entry that its pivot keeps, far above rounding error


class Steps(NamedTuple):
    """A row for each climb. ``room`` is the multiple of ``step`` at which it meets a limit."""

    step: np.ndarray
    decrement: np.ndarray
    room: np.ndarray
    is_concave: np.ndarray
    leaves_saddle: np.ndarray


def newton_steps(
    theta: np.ndarray,
    slope: np.ndarray,
    information: np.ndarray,
    bounded: np.ndarray,
    factors: Sequence[FreeFactor],
    span: np.ndarray,
) -> Steps:
    """Uphill from each row of ``theta``, damped where it would be too long.

    The ``slope`` and the ``information`` are along the columns of ``span``.
    """
    along = _solve(information, slope)
    is_concave, leaves_saddle = np.isfinite(along.sum(axis=1)), np.zeros(len(theta), bool)
    limits, escape = max_steps(theta, bounded), np.zeros(theta.shape)
    is_factor, curvatures = np.zeros(len(span), bool), np.abs(_diagonals(span, information))
    for factor in factors:
        # Within two standard errors of zero, a step may go all the way there.
        near_zero = 2 / curvatures[:, factor.places] ** 0.5
        limits[:, factor.places] = np.maximum(_MAX_SHARE * factor.size(theta)[:, None], near_zero)
        is_factor[factor.places] = True

    if not is_concave.all() and span.size:
        (bent,), information = np.nonzero(~is_concave), information.copy()
        values, vectors = spectrum(information[bent])
        axes = vectors / np.maximum(np.abs(values), 1e-14)[:, None] ** 0.5  # of a standard error
        slopes, inverse = np.vecmat(slope[bent], axes), np.linalg.inv(axes)
        along[bent], information[bent] = np.matvec(axes, slopes), inverse.mT @ inverse
        is_concave[bent] = values[:, 0] > _SADDLE
        # A factor's column of zeros has no slope, so only a step along the curvature leaves it.
        way = vectors[:, :, 0] @ span.T
        is_in_factor = (way**2 * curvatures[bent])[:, is_factor].sum(axis=1) > 0.5
        leaves_saddle[bent] = ~is_concave[bent] & is_in_factor & (np.abs(slopes[:, 0]) < 0.5)
        length = np.copysign(0.5, slopes[:, :1]) * leaves_saddle[bent, None]
        escape[bent] = length * axes[:, :, 0] @ span.T

    decrement, step = np.vecdot(slope, along), along @ span.T
    if len(long := np.flatnonzero((np.abs(step) > limits).any(axis=1))):
        weights = np.abs(slope[long] @ span.T) / limits[long]
        damped = information[long] + _weighted_squares(span, weights)
        step[long] = _solve(damped, slope[long], is_forced=True) @ span.T
    step += escape
    room = (limits / (np.abs(step) + 1e-300)).min(axis=1, initial=np.inf)
    return Steps(step, decrement, room, is_concave, leaves_saddle)


def _solve(matrices: np.ndarray, vectors: np.ndarray, is_forced: bool = False) -> np.ndarray:
    """NaN for a matrix that is not clearly positive definite, unless one alone ``is_forced``."""
    if len(matrices) > 1 or not matrices.size:
        axes = whiten(matrices) if matrices.size else matrices
        return np.vecmat(np.matvec(axes, vectors), axes)
    if (root := _clear_root(matrices[0])) is not None:
        return lapack.dpotrs(root, vectors[0])[0][None]
    return vectors @ positive_inverse(matrices[0]) if is_forced else np.nan * vectors


def _diagonals(span: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Of each ``span @ matrix @ span.T``."""
    return np.vecdot(
        chain(span, matrices[0])[None] if len(matrices) == 1 else span @ matrices, span
    )


def _weighted_squares(span: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``span.T @ diag(w) @ span`` for each row of weights."""
    return (
        chain(span.T * weights[0], span) if len(weights) == 1 else span.T * weights[:, None] @ span
    )


def is_short(theta: np.ndarray, step: np.ndarray, factors: Sequence[FreeFactor]) -> Any:
    """Whether the Hessian hardly changes over a step. In a small factor it changes quickly."""
    units = np.ones(theta.shape)
    for factor in factors:
        units[..., factor.pivot_places] = np.abs(theta[..., factor.pivot_places]).clip(max=1)
    return (np.abs(step) <= _SHORT_STEP * units).all(axis=-1)


def is_progress(gain: Any, rise: Any, last_slope: Any, least: float) -> Any:
    """Whether a step rose by ``least`` or more, and by a share of the ``gain`` that it promised.

    Where rounding hides the rise, a fall in the slope along the step shows the progress.
    """
    is_hidden = (gain < 1e-3) & (rise > -1e-3) & (np.abs(last_slope) < 0.9 * gain)
    return (rise >= np.maximum(1e-4 * gain, least)) | is_hidden


def shorter(gain: Any, rise: Any) -> Any:
    """The share of a failed step to try next, by a parabola along it."""
    return np.clip(np.nan_to_num(gain / (2 * (gain - rise))), 0.1, 0.5)


def spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues of matrices scaled to a unit diagonal, and their vectors in their own units."""
    scale = 1 / np.sqrt(np.abs(matrix.diagonal(axis1=-2, axis2=-1))[..., None] + 1e-150)
    values, vectors = np.linalg.eigh(matrix * scale * scale.mT)
    return values, vectors * scale


def _clear_root(matrix: np.ndarray) -> np.ndarray | None:
    """The upper Cholesky factor of a matrix that is clearly positive definite."""
    if not matrix.size:
        return None
    root, failure = lapack.dpotrf(matrix)
    is_clear = not failure and (root.diagonal() ** 2 > _CLEAR * matrix.diagonal()).all()
    return root if is_clear else None


def positive_inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse with its eigenvalues made positive, so that a step leaves a saddle uphill."""
    if (root := _clear_root(matrix)) is not None:
        upper = lapack.dpotri(root)[0]
        return upper + upper.T - np.diag(upper.diagonal())
    values, vectors = spectrum(matrix)
    return (vectors / np.maximum(np.abs(values), 1e-14)) @ vectors.T


def max_steps(theta: np.ndarray, bounded: np.ndarray, near_zero: float = _MAX_STEP) -> np.ndarray:
    """How far each coordinate may move. Far out, where a correlation nears one, it is further."""
    return np.where(bounded, np.maximum(near_zero, np.abs(theta) / 2 - 3), np.inf)
