"""Spline bases of one variable with their penalties (Wood, Generalized Additive Models, 5.3)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

PSPLINE_MARGIN = 0.001  # of the range, by which a P-spline's knots reach past the data


@dataclass(frozen=True)
class Basis:
    """Functions of some variables. The penalty of their coefficients b is ``|root @ b|^2``.

    The functions without a penalty are the polynomials of a degree below ``order``.
    """

    values: Callable[[np.ndarray], np.ndarray]  # from (row, variable) to (row, function)
    root: np.ndarray  # (rank, function)
    order: int

    @property
    def size(self) -> int:
        return self.root.shape[1]

    def times(self, matrix: np.ndarray) -> "Basis":
        """The combinations of its functions that the columns of ``matrix`` give."""
        return Basis(partial(_combined, self.values, matrix), self.root @ matrix, self.order)


def cubic(knots: np.ndarray) -> Basis:
    """Natural cubic splines, whose coefficients are their values at the knots."""
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    return Basis(partial(_straight_beyond, spline, *knots[[0, -1]]), _curvature(spline), 2)


def cyclic(knots: np.ndarray) -> Basis:
    """Cubic splines that repeat themselves, so that the last knot is the first again."""
    from scipy.interpolate import CubicSpline

    values = np.eye(len(knots) - 1)
    spline = CubicSpline(knots, np.vstack([values, values[0]]), bc_type="periodic")
    return Basis(partial(_of_column, spline), _curvature(spline), 1)


def p_spline(low: float, high: float, size: int, degree: int, order: int) -> Basis:
    """B-splines on even knots, with a penalty on the differences of their coefficients."""
    from scipy.interpolate import BSpline

    margin = PSPLINE_MARGIN * (high - low)
    low, high = low - margin, high + margin
    knots = low + (high - low) / (size - degree) * np.arange(-degree, size + 1)
    spline = BSpline(knots, np.eye(size), degree)
    root = np.diff(np.eye(size), order, axis=0)
    return Basis(partial(_straight_beyond, spline, low, high), root, order)


def _curvature(spline: Any) -> np.ndarray:
    """The root of the integral of f''(x)^2. Gauss's rule of two nodes is exact in each piece."""
    widths, middles = np.diff(spline.x), (spline.x[:-1] + spline.x[1:]) / 2
    nodes = np.concatenate([middles - widths / np.sqrt(12), middles + widths / np.sqrt(12)])
    return np.sqrt(np.tile(widths, 2) / 2)[:, None] * spline(nodes, nu=2)


def _straight_beyond(spline: Any, low: float, high: float, points: np.ndarray) -> np.ndarray:
    x = points[:, 0]
    inside = x.clip(low, high)
    values, beyond = spline(inside), np.flatnonzero(x != inside)
    values[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], nu=1)
    return values


def _of_column(spline: Any, points: np.ndarray) -> np.ndarray:
    return spline(points[:, 0])


def _combined(values: Callable, matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return values(points) @ matrix
