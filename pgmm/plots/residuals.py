"""Simulation-based residuals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from scipy.stats import beta

from pgmm.inference.fitted.fit import Fit
from pgmm.plots.canvas import COLOURS, GUIDE, panels

_POINTS = 3000  # more would hide each other
_QUARTILES = (0.25, 0.5, 0.75)
_DOTS: dict[str, Any] = {"color": COLOURS["AGHQ"], "linewidths": 0, "s": 7}


def residuals(
    fit: Fit | pd.DataFrame, *, figure_kwargs: Mapping[str, Any] | None = None, **options: Any
) -> PlotCollection:
    """The residuals against the uniform distribution, and against the expected response.

    If the model is right, the first follows the diagonal and the quartiles in the second follow
    the grey lines. The band holds 95% of each order statistic.

    Parameters
    ----------
    fit
        A fit, or the table from its ``residuals()``.
    **options
        For `Fit.residuals`, such as ``random_seed``.
    """
    table = fit.residuals(**options) if isinstance(fit, Fit) else fit
    if not (isinstance(table, pd.DataFrame) and {"residual", "expected"} <= set(table)):
        raise TypeError("residuals takes a Fit, or the table from fit.residuals().")
    collection, (left, right) = panels(2, 2, (4, 3.2), figure_kwargs)
    count, values = len(table), table["residual"].to_numpy()
    shown = np.unique(np.linspace(0, count - 1, _POINTS).astype(int))
    uniform = (shown + 1) / (count + 1)
    band = beta.interval(0.95, shown + 1, count - shown)
    left.fill_between(uniform, *band, color="0.88", linewidth=0)
    left.plot([0, 1], [0, 1], color=GUIDE["color"], linewidth=GUIDE["linewidth"], zorder=1)
    left.scatter(uniform, np.sort(values)[shown], zorder=2, **_DOTS)
    left.set(xlabel="Uniform quantile", ylabel="Residual")

    rank = (table["expected"].rank(method="first").to_numpy() - 0.5) / count
    right.scatter(rank[shown], values[shown], alpha=0.35, **_DOTS)
    bins = int(np.clip(count // 50, 2, 12))
    quartiles = pd.Series(values).groupby(((rank * bins).astype(int) + 0.5) / bins)
    for level in _QUARTILES:
        right.axhline(level, **GUIDE)
        right.plot(quartiles.quantile(level), color=COLOURS["Laplace"], marker="o", markersize=3)
    right.set(xlabel="Rank of the expected response", ylabel="Residual, with its quartiles")
    return collection
