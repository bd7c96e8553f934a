"""Residuals against their distribution, and against the expected response."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from scipy.special import ndtri
from scipy.stats import beta

from pgmm.inference.fitted.fit import Fit
from pgmm.inference.fitted.shares import residual_sd
from pgmm.plots.canvas import COLOURS, GUIDE, figure_of, panels, plain_text

_POINTS = 3000  # more would hide each other
_QUARTILES = (0.25, 0.5, 0.75)
_DOTS: dict[str, Any] = {"color": COLOURS["AGHQ"], "linewidths": 0, "s": 7}


def residuals(
    fit: Fit | pd.DataFrame, *, figure_kwargs: Mapping[str, Any] | None = None, **options: Any
) -> PlotCollection:
    """The residuals against their distribution, and against the expected response.

    A Gaussian response has ordinary residuals and a normal plot. Any other has its ranks among
    simulated responses, which are uniform. If the model is right, the first panel follows the
    diagonal and the quartiles in the second follow the grey lines. The band holds 95% of each
    order statistic.

    Parameters
    ----------
    fit
        A fit, or the table from its ``residuals()``.
    **options
        For `Fit.residuals`, such as ``kind`` or ``random_seed``.

    Examples
    --------
    >>> import pgmm
    >>> fit = pgmm.fit(pgmm.models.cbpp())
    >>> figure = pgmm.plots.residuals(fit, random_seed=1).viz["figure"].item()
    >>> figure.axes[0].get_xlabel()
    'Uniform quantile'
    """
    table = fit
    if isinstance(fit, pd.DataFrame) and options:
        raise ValueError(
            f"{next(iter(options))}= is for fit.residuals(), and this table is already made."
        )
    if isinstance(fit, Fit):
        options.setdefault("kind", _usual_kind(fit))
        table = fit.residuals(**options)
    if not (isinstance(table, pd.DataFrame) and {"residual", "expected"} <= set(table)):
        raise TypeError("residuals takes a Fit, or the table from fit.residuals().")
    collection, (left, right) = panels(2, 2, (4, 3.2), figure_kwargs)
    count, is_ordinary = len(table), "scaled" in table
    shown = np.unique(np.linspace(0, count - 1, _POINTS).astype(int))
    rank = (table["expected"].rank(method="first").to_numpy() - 0.5) / count
    quantile: Callable[[Any], Any]
    if is_ordinary:
        # Fitted effects take up some of the noise, so the residuals' own spread is the yardstick.
        values, x = table["scaled"].to_numpy(), table["expected"].to_numpy()
        quantile, names = partial(_normal, values.std()), ("Normal quantile", "Scaled residual")
        right.set_xlabel("Fitted value")
    else:
        values, x = table["residual"].to_numpy(), rank
        quantile, names = np.asarray, ("Uniform quantile", "Residual")
        right.set_xlabel("Rank of the expected response")
    _against_quantiles(left, np.sort(values), shown, quantile)
    left.set(xlabel=names[0], ylabel=names[1])

    right.scatter(x[shown], values[shown], alpha=0.35, **_DOTS)
    bins = (rank * int(np.clip(count // 50, 2, 12))).astype(int)
    centres, binned = pd.Series(x).groupby(bins).median(), pd.Series(values).groupby(bins)
    for level in _QUARTILES:
        right.axhline(float(quantile(level)), **GUIDE)
        right.plot(centres, binned.quantile(level), "o-", color=COLOURS["Laplace"], markersize=3)
    right.set_ylabel(f"{names[1]}, with its quartiles")
    figure_of(collection).suptitle(plain_text(table.attrs.get("caption", "")), fontsize="medium")
    return collection


def _usual_kind(fit: Fit) -> str:
    (first, *others), structure = fit.solution.structure.roles.likelihood, fit.solution.structure
    has_gaps = any(name.endswith("_unobserved") for name in structure.model.named_vars)
    is_gaussian = not (others or has_gaps) and residual_sd(fit.solution, first.name) is not None
    return "ordinary" if is_gaussian else "rank"


def _normal(sd: float, probability: Any) -> Any:
    return sd * ndtri(probability)


def _against_quantiles(
    ax: Axes, ordered: np.ndarray, shown: np.ndarray, quantile: Callable[[Any], Any]
) -> None:
    count = len(ordered)
    expected = quantile((shown + 1) / (count + 1))
    band = map(quantile, beta.interval(0.95, shown + 1, count - shown))
    ax.fill_between(expected, *band, color="0.88", linewidth=0)
    ends = expected[[0, -1]]
    ax.plot(ends, ends, color=GUIDE["color"], linewidth=GUIDE["linewidth"], zorder=1)
    ax.scatter(expected, ordered[shown], zorder=2, **_DOTS)
