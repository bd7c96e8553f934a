"""The smooths of a fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from scipy.spatial import KDTree

from pgmm.inference.fitted.smooths.coefficients import FittedSmooth, fitted_smooths
from pgmm.plots.canvas import COLOURS, GUIDE, figure_of, panels, short_label

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit

MOST_PANELS = 24
_MOST_MARKS, _MOST_CLUSTERS = 1000, 100
_FAR = 0.15  # of the variables' ranges: a surface is left blank this far from any row
_COLOUR = COLOURS["AGHQ"]


def smooths(
    fit: Fit, *, prob: float = 0.95, figure_kwargs: Mapping[str, Any] | None = None
) -> PlotCollection:
    """Each smooth on the scale of its linear predictor, above marks for the data.

    A curve has its band. A surface is in colour, with a black line where its band just leaves out
    zero; one of more variables is cut at the medians of the others. ``bs="fs"`` has a line for each
    cluster, and ``bs="re"`` a normal quantile plot.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("sleepstudy")
    >>> model = pgmm.models.glmm("reaction ~ s(days, k=5) + (1 | subject)", data, "gaussian")
    >>> figure = smooths(pgmm.fit(model))
    """
    found, edf = fitted_smooths(fit.solution)[:MOST_PANELS], fit.smooths()["edf"]
    if not found:
        raise ValueError("The model has no smooth. Write one in its formula, as in s(age).")
    collection, axes = panels(len(found), 2 if len(found) == 4 else 3, (3.6, 2.9), figure_kwargs)
    for ax, smooth, own in zip(axes, found, edf, strict=False):
        names = [x.label for x in smooth.term.call.variables]
        if smooth.term.group:
            _clusters(ax, smooth, names)
        elif len(names) == 1:
            _curve(ax, fit.band(smooth.placed.label, prob=prob), _marks(smooth))
        else:
            _surface(ax, fit, smooth, names, prob)
        ax.set_title(f"{short_label(smooth.placed.label)}, edf {own:.1f}", fontsize="medium")
    if len(edf) > len(found):
        figure_of(collection).suptitle(f"The first {len(found)} of {len(edf)} smooths")
    return collection


def _marks(smooth: FittedSmooth) -> np.ndarray:
    """Some of the points that the smooth was fitted to."""
    term = smooth.term
    points = term.points if term.multiplier is None else term.points[term.multiplier != 0]
    return points[:: 1 + len(points) // _MOST_MARKS]


def _curve(ax: Axes, band: pd.DataFrame, marks: np.ndarray) -> None:
    ax.axhline(0, **GUIDE)
    ax.fill_between(band.index, band["lower"], band["upper"], color=_COLOUR, alpha=0.2, linewidth=0)
    ax.plot(band.index, band["estimate"], color=_COLOUR)
    ax.vlines(marks[:, 0], 0, 0.025, "0.3", linewidth=0.4, transform=ax.get_xaxis_transform())
    ax.set(
        xlabel=short_label(band.index.name), ylabel=f"Effect, {100 * band.attrs['prob']:g}% band"
    )


def _surface(ax: Axes, fit: Fit, smooth: FittedSmooth, names: list[str], prob: float) -> None:
    marks, points = _marks(smooth)[:, :2], smooth.term.points
    low, high = points[:, :2].min(axis=0), points[:, :2].max(axis=0)
    x, y = np.meshgrid(*np.linspace(low, high, 50).T)
    values = np.broadcast_arrays(x, y, *np.median(points[:, 2:], axis=0))
    band = fit.band(smooth.placed.label, dict(zip(names, values, strict=True)), prob=prob)
    gaps, _ = KDTree(marks / (high - low)).query(np.stack([x, y], axis=-1) / (high - low))
    estimate, lower, upper = (
        np.ma.array(band[key].to_numpy().reshape(x.shape), mask=gaps > _FAR)
        for key in ("estimate", "lower", "upper")
    )
    reach = np.abs(estimate).max() or 1.0
    colours = ax.contourf(x, y, estimate, 12, cmap="RdBu_r", vmin=-reach, vmax=reach)
    for end in (lower, upper):
        if end.min() < 0 < end.max():
            ax.contour(x, y, end, [0], colors="black", linewidths=0.7)
    ax.plot(*marks.T, ".", color="0.2", markersize=1, alpha=0.5)
    ax.figure.colorbar(colours, ax=ax)
    ax.set(xlabel=short_label(names[0]), ylabel=short_label(names[1]))


def _clusters(ax: Axes, smooth: FittedSmooth, names: list[str]) -> None:
    from scipy.special import ndtri

    solution, term = smooth.solution, smooth.term
    effects = smooth.mean(solution.theta, solution.integral.conditional(solution.theta))
    ax.axhline(0, **GUIDE)
    if len(term.columns) < 2:
        quantiles = ndtri((np.arange(len(effects)) + 0.5) / len(effects))
        ax.plot(quantiles, np.sort(effects), ".", color=_COLOUR)
        ax.set(xlabel="Normal quantile", ylabel="Effect")
        return
    line = np.tile(np.median(term.points, axis=0), (100, 1))
    line[:, 0] = np.linspace(term.points[:, 0].min(), term.points[:, 0].max(), 100)
    curves = smooth.columns(line) @ effects.reshape(-1, len(term.columns))[:_MOST_CLUSTERS].T
    ax.plot(line[:, 0], curves, color=_COLOUR, alpha=0.4, linewidth=0.8)
    ax.set(xlabel=short_label(names[0]), ylabel="Effect")
