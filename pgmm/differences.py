"""Finite differences, for the derivatives that no expression is at hand to give."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import cholesky, solve_triangular

# Near the cube root of the machine's precision, which balances rounding against curvature.
RELATIVE_STEP = 1e-5
# A guide that is within this share of a matrix gives standard errors to 0.1%. It is tried along so
# many directions at a time, until so many blocks of them in a row have found no larger error.
GOOD_GUIDE, _BLOCK, _QUIET_BLOCKS = 2e-3, 8, 3
MANY_DIRECTIONS = 64  # from which that is quicker than measuring all

type Batched = Callable[[np.ndarray], np.ndarray]


def jacobian(function: Batched, x: np.ndarray, steps: np.ndarray | None = None) -> np.ndarray:
    """Central differences of a function of a batch of points: (..., direction).

    Parameters
    ----------
    function
        Takes points (batch, coordinate), and gives values (batch, ...). It is called once.
    steps
        A row for each direction. Each derivative is for a unit of length along its row. By
        default they are the coordinates, with steps in proportion to their size.

    Examples
    --------
    >>> jacobian(lambda points: points**2, np.array([1.0, 3.0])).round(6)
    array([[2., 0.],
           [0., 6.]])
    """
    if steps is None:
        steps = np.diag(RELATIVE_STEP * np.maximum(1, np.abs(x)))
    values = function(np.vstack([x + steps, x - steps]))
    up, down = np.moveaxis(values[: len(steps)], 0, -1), np.moveaxis(values[len(steps) :], 0, -1)
    with np.errstate(invalid="ignore"):
        return (up - down) / (2 * np.linalg.norm(steps, axis=1))


def jacobians(
    function: Batched, xs: np.ndarray, share: float, which: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """`jacobian` at each of many points, in the coordinates ``which``: (point, value, coordinate).

    ``function`` takes (step, point, coordinate). A step is this ``share`` of a coordinate's size.
    """
    widths = share * np.maximum(1, np.abs(xs))
    steps = np.eye(xs.shape[1])[which, None] * widths
    up, down = np.split(function(np.concatenate([xs + steps, xs - steps])), 2)
    return np.moveaxis(up - down, 0, -1) / (2 * widths[:, None, which])


def hessian(function: Batched, x: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Central second differences of a scalar function of a batch, with a step for each coordinate.

    Examples
    --------
    >>> hessian(lambda points: points.sum(axis=1) ** 2, np.ones(2), np.full(2, 1e-3)).round(6)
    array([[2., 2.],
           [2., 2.]])
    """
    steps, size = np.vstack([np.diag(widths), -np.diag(widths)]), len(x)
    corners = function((x + steps[:, None] + steps).reshape(-1, size)).reshape(2, size, 2, size)
    signs = np.array([1, -1])
    return np.einsum("a,aibj,b->ij", signs, corners, signs) / np.outer(2 * widths, 2 * widths)


def corrected(guide: np.ndarray, times: Batched) -> np.ndarray:
    """A positive definite matrix, from a ``guide`` to it and from few of its dear products.

    ``times`` multiplies rows by the matrix. As in Lanczos's method, each block of directions turns
    to where the last found the guide most wrong. A poor guide is measured in every direction.

    Examples
    --------
    >>> matrix = np.eye(100) + 0.01
    >>> np.allclose(corrected(np.eye(100), lambda rows: rows @ matrix), matrix)
    True
    """
    if (size := len(guide)) <= MANY_DIRECTIONS:
        measured = times(np.eye(size))
        return (measured + measured.T) / 2
    root, rng = cholesky(guide), np.random.default_rng(0)
    # In units in which the guide is the identity, the error times each direction is known.
    (directions, errors), leads, quiet = np.zeros((2, 0, size)), np.zeros((0, size)), 0
    while len(directions) < size and quiet < _QUIET_BLOCKS:
        block = np.vstack([leads, rng.normal(size=(_BLOCK - len(leads), size))])
        for _ in range(2):
            block = block - block @ directions.T @ directions
            block = np.linalg.qr(block[: size - len(directions)].T)[0].T
        products = times(solve_triangular(root, block.T, check_finite=False).T)
        found = solve_triangular(root, products.T, trans="T", check_finite=False).T - block
        new = found - found @ directions.T @ directions
        quiet = quiet + 1 if np.linalg.norm(new, 2) < GOOD_GUIDE else 0
        directions, errors = np.vstack([directions, block]), np.vstack([errors, found])
        leads = np.linalg.svd(new - new @ block.T @ block, full_matrices=False)[2][: _BLOCK // 2]
    half = (directions @ root).T @ ((errors - errors @ directions.T @ directions / 2) @ root)
    return guide + half + half.T


def forward_jacobian(function: Batched, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """As `jacobian`, with half the evaluations and half the digits. Each is for its whole step."""
    values = function(np.vstack([x, x + steps]))
    return np.moveaxis(values[1:] - values[0], 0, -1)


def quadratic(
    function: Batched, x: np.ndarray, widths: np.ndarray, pairs: np.ndarray | None = None
) -> tuple[float, np.ndarray, np.ndarray]:
    """The value, gradient and Hessian from one batch. Only some ``pairs`` may interact."""
    size, single = len(x), np.diag(widths)
    rows, columns = np.triu_indices(size, 1) if pairs is None else pairs
    steps = np.vstack([np.zeros(size), single, single[rows] + single[columns]])
    up, down = np.split(function(np.vstack([x + steps, x - steps])), 2)
    seconds = up[1:] + down[1:] - 2 * up[0]
    matrix = np.diag(seconds[:size])
    crossed = (seconds[size:] - seconds[rows] - seconds[columns]) / 2
    matrix[rows, columns] = matrix[columns, rows] = crossed
    return float(up[0]), (up - down)[1 : size + 1] / (2 * widths), matrix / np.outer(widths, widths)
