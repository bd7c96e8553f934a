"""The bases of R's ``bs`` and ``ns``. Their knots are learnt once, and reused for new rows."""

from typing import Any

import numpy as np


def bs(
    state: dict,
    x: np.ndarray,
    df: float | None = None,
    knots: Any = None,
    degree: float = 3,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> np.ndarray:
    """B-splines. Beyond the boundary knots, their last polynomial pieces go on."""
    if degree not in range(1, 10):
        raise ValueError("its degree must be a whole number from 1 to 9")
    least = int(degree) + bool(intercept)
    basis = _basis(state, x, int(degree), least, df, knots, Boundary_knots)
    return basis(x)[:, int(not intercept) :]


def ns(
    state: dict,
    x: np.ndarray,
    df: float | None = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> np.ndarray:
    """Natural cubic splines, which are straight beyond the boundary knots."""
    basis = _basis(state, x, 3, 1 + bool(intercept), df, knots, Boundary_knots)
    ends, first = basis.t[[0, -1]], int(not intercept)
    inside = np.clip(x, *ends)
    values = basis(inside) + (x - inside)[:, None] * basis(inside, nu=1)
    # The combinations whose second derivative is zero at both ends.
    natural = np.linalg.qr(basis(ends, nu=2)[:, first:].T, mode="complete")[0][:, 2:]
    return values[:, first:] @ natural


def _basis(
    state: dict, x: np.ndarray, degree: int, least: int, df: Any, knots: Any, ends: Any
) -> Any:
    """All B-splines on the knots. Without inner knots the caller would return ``least`` columns."""
    from scipy.interpolate import BSpline

    if not np.isfinite(x).all():
        raise ValueError("its values must be finite")
    if "knots" not in state:
        low, high = (x.min(), x.max()) if ends is None else np.sort(ends)
        if knots is None:
            df, most = least if df is None else df, min(len(np.unique(x)), 200)
            if df not in range(least, most + 1):
                raise ValueError(f"its df must be a whole number from {least} to {most}")
            shares = np.linspace(0, 1, int(df) - least + 2)[1:-1]
            knots = np.quantile(x[(low <= x) & (x <= high)], shares)
        knots = np.sort(np.atleast_1d(knots))
        if not low < high or (knots <= low).any() or (knots >= high).any():
            raise ValueError(f"its knots {knots} must lie between {low:g} and {high:g}")
        state["knots"] = np.r_[np.full(degree + 1, low), knots, np.full(degree + 1, high)]
    return BSpline(state["knots"], np.eye(len(state["knots"]) - degree - 1), degree)
