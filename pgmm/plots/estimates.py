"""The methods' parameters and effects, side by side."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from arviz_stats.base import array_stats
from matplotlib.axes import Axes

from pgmm.inference.fitted.confint import select
from pgmm.plots.canvas import GUIDE, colours, figure_of, legend, panels, plain_text, short_label
from pgmm.plots.fitted import coefficients
from pgmm.plots.text import Compared

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit

MOST_PARAMETERS = 24
MOST_SERIES = 6
_LABELLED = 30  # effects up to which each has its own label and intervals
_CROWD = 1000  # effects past which a vector image holds them as pixels

type Names = str | Sequence[str] | None


def parameters(
    result: Compared | Fit,
    *,
    var_names: Names = None,
    prob: float = 0.95,
    exponentiate: bool = False,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A fit's coefficients with their intervals, or each method's parameters in a comparison.

    A `Fit` shows its fixed effects other than the intercept, unless ``var_names`` chooses, with
    ``prob`` and ``exponentiate`` as in `Fit.summary`. Each section of the printed fit has a panel.

    A comparison has a panel for each parameter: the posteriors overlaid, or the estimates ± 2
    standard errors. Of more than 24, those that the methods shift the most are shown.

    Examples
    --------
    >>> import pgmm
    >>> fit = pgmm.fit(pgmm.models.cbpp())
    >>> figure = pgmm.plots.parameters(fit, exponentiate=True).viz["figure"].item()
    >>> figure.axes[0].get_xlabel()
    'Odds ratio and 95% interval'
    """
    if not isinstance(result, Compared):
        return coefficients(result, var_names, prob, exponentiate, figure_kwargs)
    if exponentiate or prob != 0.95:
        raise ValueError("prob= and exponentiate= are for a fit's coefficients, not a comparison.")
    table = _select(result.tables["parameters"], var_names)
    if result.level == "conditional":
        raise ValueError(
            "The conditional level holds the parameters the same. Use pgmm.plots.effects, or "
            "compare at level='fit'."
        )
    size = abs(table["shift"]).fillna(0).max("method").values
    shown = np.sort(np.argsort(-size, kind="stable")[:MOST_PARAMETERS])
    if not len(shown):
        raise ValueError("The model has no parameters to plot. Use pgmm.plots.effects.")
    colour, names = colours(result.summary().index), list(result.trees)
    height = 2.3 if result.level == "posterior" else 0.9 + 0.22 * len(names)
    collection, axes = panels(len(shown), 3 + (len(shown) > 9), (3.4, height), figure_kwargs)
    for ax, i in zip(axes, shown, strict=True):
        element = table.isel(element=i)
        ax.set(title=short_label(element["label"].item()), yticks=[])
        ax.spines["left"].set_visible(False)
        ax.locator_params(axis="x", nbins=5)
        if result.level == "posterior":
            _densities(ax, result, element, colour)
        else:
            _intervals(ax, element.sel({"method": names}), colour)
    legend(collection, colour, names)
    return collection


def _select(table: xr.Dataset, var_names: Names) -> xr.Dataset:
    if var_names is None:
        return table
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    known = list(dict.fromkeys(table["variable"].values))
    if not names or any(name not in known for name in names):
        raise ValueError(f"var_names must be among {known}, not {var_names!r}.")
    return table.isel(element=table["variable"].isin(names).values)


def _densities(ax: Axes, result: Compared, element: xr.Dataset, colour: Mapping[str, str]) -> None:
    variable, position, ends = element["variable"].item(), element["position"].item(), []
    for k, (name, tree) in enumerate(result.trees.items()):
        draws = np.asarray(tree["posterior"][variable])
        draws = draws.reshape(draws.shape[0] * draws.shape[1], -1)[:, position]
        ends += list(np.quantile(draws, [0.001, 0.999]))
        if np.ptp(draws) == 0:
            ax.axvline(draws[0], color=colour[name])
            continue
        grid, density, _ = array_stats.kde(draws.astype(float))
        ax.plot(grid, density, color=colour[name], linewidth=1.6)
        if k == 0:
            ax.fill_between(grid, density, color=colour[name], alpha=0.12, linewidth=0)
    ax.set_ylim(bottom=0)
    if min(ends) < max(ends):
        ax.set_xlim(min(ends), max(ends))


def _intervals(ax: Axes, element: xr.Dataset, colour: Mapping[str, str]) -> None:
    rows = zip(*(element[k].values for k in ("method", "mean", "sd")), strict=True)
    for row, (name, mean, sd) in enumerate(rows):
        if not np.isfinite(mean):
            place = ax.get_yaxis_transform()
            ax.text(0.5, -row, "no estimate", color=colour[name], ha="center", transform=place)
            continue
        ax.plot([mean - 2 * sd, mean + 2 * sd], [-row, -row], color=colour[name], linewidth=2)
        ax.plot(mean, -row, "o", color=colour[name])
        if row == 0:
            ax.axvline(mean, **GUIDE)
    ax.set_ylim(0.4 - element.sizes["method"], 0.6)


def effects(
    result: Compared | Fit,
    *,
    var_names: Names = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The effects as a caterpillar, and each method's means and sds against the reference's.

    Each kind of effect has a row, up to six. A grey band shows how far Monte Carlo error alone
    could go. For a `Fit` there is only the caterpillar, with the intervals of ``Fit.effects``.

    Examples
    --------
    >>> import pgmm
    >>> fit = pgmm.fit(pgmm.models.cbpp())
    >>> figure = pgmm.plots.effects(fit).viz["figure"].item()
    >>> figure.axes[0].get_title()
    'u_herd'
    """
    if not isinstance(result, Compared):
        return _fitted_effects(result, var_names, figure_kwargs)
    table = _select(result.tables["effects"], var_names)
    colour, names = colours(result.summary().index), list(result.trees)
    series = list(dict.fromkeys(table["series"].values))[:MOST_SERIES]
    collection, axes = panels(3 * len(series), 3, (4.2, 3.4), figure_kwargs)
    for name, (left, middle, right) in zip(series, batched(axes, 3), strict=True):
        part = table.isel(element=(table["series"] == name).values)
        part = part.sortby(part["mean"].sel({"method": names[0]}, drop=True))
        _caterpillar(left, part.sel({"method": names}), colour)
        left.set(title=short_label(name), ylabel="mean ± 2 sd")
        _against(middle, part, "shift", colour)
        middle.set(title="Means", ylabel="shift, in the reference's sds")
        _against(right, part, "sd_ratio", colour)
        right.set(title="Spreads", ylabel="sd over the reference's")
    legend(collection, colour, names)
    return collection


def _dots(count: int) -> dict[str, Any]:
    """Markers that shrink and fade as they crowd."""
    size, alpha = np.clip(30 / count**0.4, 1.5, 5), np.clip(15 / count**0.5, 0.3, 0.9)
    style = {"markersize": size, "alpha": alpha, "rasterized": count > _CROWD}
    return style | {"marker": "o", "linestyle": "none", "markeredgewidth": 0}


def _ranks(ax: Axes, labels: Collection[object]) -> None:
    if len(labels) > _LABELLED:
        ax.set_xlabel("rank")
        return
    ax.set_xticks(range(len(labels)), list(map(short_label, labels)), rotation=90, fontsize="small")


def _caterpillar(ax: Axes, part: xr.Dataset, colour: Mapping[str, str]) -> None:
    names, count = part["method"].values, part.sizes["element"]
    ax.axhline(0, **GUIDE)
    _ranks(ax, part["level"].values)
    for k, (name, mean, sd) in enumerate(zip(names, part["mean"], part["sd"], strict=True)):
        x, low, high = np.arange(count, dtype=float), mean - 2 * sd, mean + 2 * sd
        style: dict[str, Any] = {"color": colour[name], "rasterized": count > _CROWD}
        if count <= _LABELLED:
            x += 0.7 * ((k + 0.5) / len(names) - 0.5)
            ax.vlines(x, low, high, linewidth=1, **style)
            ax.plot(x, mean, "o", markersize=2.5, **style)
        elif k == 0:
            ax.fill_between(x, low, high, alpha=0.15, linewidth=0, step="mid", **style)
            ax.plot(x, mean, linewidth=1, zorder=3, **style)
        else:
            ax.plot(x, mean, **_dots(count) | style)


def _against(ax: Axes, part: xr.Dataset, quantity: str, colour: Mapping[str, str]) -> None:
    is_ratio = quantity == "sd_ratio"
    others, centre = part.isel(method=slice(1, None)), float(is_ratio)
    ax.axhline(centre, **GUIDE)
    limits = others["ratio_limit" if is_ratio else "shift_limit"].values
    if limits.any():
        edges = np.array([-1, 1]) * np.median(limits[limits > 0])
        ax.axhspan(*(np.exp(edges) if is_ratio else edges), color="0.92", zorder=-1)
    for name, values in zip(others["method"].values, others[quantity].values, strict=True):
        ax.plot(part["mean"].values[0], values, color=colour[name], **_dots(len(values)))
    low, high = ax.get_ylim()  # A narrower axis would make rounding look like a difference.
    ax.set(xlabel="the reference's mean", ylim=(min(low, centre - 0.05), max(high, centre + 0.05)))


def _fitted_effects(
    fit: Fit, var_names: Names, figure_kwargs: Mapping[str, Any] | None
) -> PlotCollection:
    table = fit.effects()
    kinds = pd.DataFrame(index=table.index.unique("effect"))
    if not (chosen := select(kinds, var_names)[:MOST_SERIES]):
        raise ValueError("The model has no effects to plot. Use pgmm.plots.parameters.")
    groups = [(name, table.loc[[name]]) for name in chosen]
    collection, axes = panels(len(groups), 2, (5.5, 3.4), figure_kwargs)
    (colour,) = colours([repr(fit.method)]).values()
    for ax, (name, part) in zip(axes, groups, strict=True):
        part, x = part.sort_values("mean"), np.arange(len(part))
        ax.axhline(0, **GUIDE)
        ax.vlines(x, part["lower"], part["upper"], colour, alpha=0.3, rasterized=len(x) > _CROWD)
        ax.plot(x, part["mean"], color=colour, **_dots(len(x)))
        ax.set(title=short_label(name), ylabel="Effect and 95% interval")
        _ranks(ax, part.index.get_level_values("label"))
    figure_of(collection).suptitle(plain_text(fit.facts.response_name))
    return collection
