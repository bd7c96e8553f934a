"""The figures for a paper: a fit's coefficients, and its marginal means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, StrMethodFormatter

from pgmm.inference.fitted.confint import select
from pgmm.inference.fitted.means.grid import Names
from pgmm.models.formula.columns import spell
from pgmm.plots.canvas import COLOURS, GUIDE, SPARE, legend, panels, short_label

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit

MOST_COEFFICIENTS, MOST_PANELS = 60, 24
_CURVE = 12  # values of a number from which its means are a curve with a band
_LINES = (COLOURS["AGHQ"], COLOURS["Laplace"], COLOURS["GVA"], COLOURS["ADVI"], *SPARE)


def coefficients(
    fit: Fit,
    var_names: Names,
    prob: float,
    exponentiate: bool,
    figure_kwargs: Mapping[str, Any] | None,
) -> PlotCollection:
    """Each coefficient with its interval. An intercept would dwarf the rest, so it is left out."""
    table = fit.summary(prob=prob, exponentiate=exponentiate)
    if var_names is not None:
        table = table.loc[select(table, var_names)]
    elif (is_fixed := table["role"] == "fixed").any():
        slopes = table[is_fixed & ~table.index.str.endswith("Intercept]")]
        table = slopes if len(slopes) else table[is_fixed]
    if table.empty or (exponentiate and (table["role"] != "fixed").any()):
        raise ValueError(
            "There is nothing to draw. With exponentiate=True, name fixed effects only."
        )
    title = ""
    if len(table) > MOST_COEFFICIENTS:
        title = f"The {MOST_COEFFICIENTS} of {len(table)} with the smallest p-values"
        table = table[table["p"].rank(method="first", na_option="bottom") <= MOST_COEFFICIENTS]
    collection, (ax,) = panels(1, 1, (6.5, 0.5 + 0.3 * len(table)), figure_kwargs)
    rows, is_known = -np.arange(len(table)), table["se"].notna().to_numpy()
    ax.axvline(float(exponentiate), **GUIDE)
    ax.hlines(rows, table["lower"], table["upper"], COLOURS["AGHQ"], linewidth=2)
    ax.plot(table["estimate"].where(is_known), rows, "o", color=COLOURS["AGHQ"])
    for row in rows[~is_known]:
        place: dict = {"ha": "center", "va": "center", "transform": ax.get_yaxis_transform()}
        ax.text(0.5, row, "no interval", color="0.4", backgroundcolor="white", **place)
    ax.set_yticks(rows, [short_label(re.sub(r"(?s)^beta\[(.*)\]$", r"\1", x)) for x in table.index])
    label = f"{'Ratio' if exponentiate else 'Estimate'} and {100 * prob:g}% interval"
    ax.set(xlabel=label, ylim=(0.4 - len(table), 0.6), title=title)
    if exponentiate:
        _ratio_axis(ax)
    return collection


def _ratio_axis(ax: Axes) -> None:
    """A logarithmic axis with plain numbers, as many as its range has room for."""
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    if decades > 0.7:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3 else (1,)))
    else:
        ax.xaxis.set_major_locator(AutoLocator())
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())


def means(
    fit: Fit,
    terms: Names,
    *,
    by: Names = None,
    figure_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> PlotCollection:
    """The marginal means with their intervals.

    The first of ``terms`` lies along the axis, and the others and ``by`` have colours. Each level
    of an ordinal or categorical response has a panel.

    Parameters
    ----------
    **options
        For `Fit.means`: ``at``, ``scale``, ``cluster`` and ``prob``.
    """
    table = fit.means(terms, by=by, **options)
    along, *others = table.attrs["terms"]
    coloured = [*others, *table.attrs["by"]]
    places = table.index.to_frame(index=False)
    has_levels = places.shape[1] > 1 + len(coloured)
    panel = places.iloc[:, -1].to_numpy() if has_levels else np.zeros(len(table))
    series = places[coloured].astype(str).agg(", ".join, axis=1) if coloured else places[along]
    series = series.to_numpy() if coloured else np.full(len(table), "")
    colour = dict(zip(pd.unique(series), cycle(_LINES), strict=False))
    shown = pd.unique(panel)[:MOST_PANELS]
    size = (3.4, 2.8) if has_levels else (6.5, 3.4)
    collection, axes = panels(len(shown), 3, size, figure_kwargs)
    quantity = "Mean" if table.attrs["scale"] == "response" else "Linear predictor"
    for ax, level in zip(axes, shown, strict=True):
        for k, name in enumerate(colour):
            rows = (panel == level) & (series == name)
            shift = 0.4 * ((k + 0.5) / len(colour) - 0.5)
            _series(ax, places[along][rows], table[rows], shift, colour[name])
        ax.set(
            xlabel=short_label(along),
            title=f"level {short_label(spell(level))}" if has_levels else "",
        )
    axes[0].set_ylabel(f"{quantity} and {100 * table.attrs['prob']:g}% interval")
    if coloured:
        title = short_label(", ".join(coloured))
        labels = {f"{title}: {short_label(name)}": c for name, c in colour.items()}
        legend(collection, labels, list(labels))
    return collection


def _series(ax: Axes, x: pd.Series, table: pd.DataFrame, shift: float, colour: str) -> None:
    """One colour's means. ``shift`` sets it apart from the others, in gaps of ``x``."""
    is_number = x.dtype.kind in "iuf"
    at = x.to_numpy(float) if is_number else np.arange(len(x), dtype=float)
    order = np.argsort(at)
    at, table = at[order], table.iloc[order]
    if is_number and len(x) >= _CURVE:
        ax.fill_between(at, table["lower"], table["upper"], color=colour, alpha=0.15, linewidth=0)
        ax.plot(at, table["mean"], color=colour)
        return
    gap = np.diff(at).min() if len(at) > 1 else 1.0
    labels = [f"{value:.4g}" for value in at] if is_number else list(map(short_label, x))
    is_crowded = sum(map(len, labels)) > 60
    ax.set_xticks(at, labels, rotation=90 if is_crowded else 0)
    ax.set_xlim(at[0] - gap / 2, at[-1] + gap / 2)
    ax.vlines(at + shift * gap, table["lower"], table["upper"], colour, linewidth=2)
    ax.plot(at + shift * gap, table["mean"], "o-" if is_number else "o", color=colour, linewidth=1)
