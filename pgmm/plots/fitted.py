"""The figures for a paper: a fit's coefficients, and its marginal means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, StrMethodFormatter

from pgmm.inference.fitted.confint import select
from pgmm.inference.fitted.means.grid import Names
from pgmm.models import formula_of
from pgmm.models.formula.columns import spell
from pgmm.plots.canvas import COLOURS, GUIDE, SPARE, figure_of, panels, plain_text, short_label
from pgmm.results.ratios import ratio_of
from pgmm.results.sections import CUTPOINTS, MEAN, sections
from pgmm.results.table import sentences

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit

MOST_COEFFICIENTS, MOST_PANELS = 60, 24
_CURVE = 12  # values of a number from which its means are a curve with a band
_TIMES = "time|visit|vis|day|week|wk|month|year|period|wave|session|occasion|hour"
_OCCASION = rf"(?:{_TIMES}|[vtw])[ _.-]?(\d+)"  # a level such as "week 3"
_LINES = (COLOURS["AGHQ"], COLOURS["Laplace"], COLOURS["GVA"], COLOURS["ADVI"], *SPARE)


def coefficients(
    fit: Fit,
    var_names: Names,
    prob: float,
    exponentiate: bool,
    figure_kwargs: Mapping[str, Any] | None,
) -> PlotCollection:
    """Each coefficient with its interval, in a panel for each section of the printed fit.

    An intercept would dwarf the rest, so it is left out.
    """
    table = sections(fit.facts).join(fit.summary(prob=prob, exponentiate=exponentiate))
    if var_names is not None:
        table = table.loc[select(table, var_names)]
    elif (is_fixed := table["role"] == "fixed").any():
        is_constant = table.index.str.endswith("Intercept]") | (table["section"] == CUTPOINTS)
        table = table[is_fixed & ~is_constant if (is_fixed & ~is_constant).any() else is_fixed]
    if table.empty or (exponentiate and (table["role"] != "fixed").any()):
        raise ValueError(
            "There is nothing to draw. With exponentiate=True, name fixed effects only."
        )
    title = fit.facts.response_name
    if len(table) > MOST_COEFFICIENTS:
        title += f": the {MOST_COEFFICIENTS} of {len(table)} with the smallest p-values"
        table = table[table["p"].rank(method="first", na_option="bottom") <= MOST_COEFFICIENTS]
    parts = [part for _, part in table.groupby("section", sort=False)]
    size = 6.5, 0.7 + 0.3 * len(table) / len(parts)
    heights = {"height_ratios": [len(part) + 0.2 for part in parts]}
    collection, axes = panels(len(parts), 1, size, heights | dict(figure_kwargs or {}))
    for ax, part in zip(axes, parts, strict=True):
        _forest(ax, part, float(exponentiate))
        kind = ratio_of(part.index[0], fit.facts.ratios)[0] if exponentiate else "estimate"
        ax.set_xlabel(f"{kind.capitalize()} and {100 * prob:g}% interval")
        if len(parts) > 1 or part["section"].iloc[0] != MEAN:
            ax.set_title(part["section"].iloc[0], loc="left", fontsize="medium")
        if exponentiate:
            _ratio_axis(ax)
    figure_of(collection).suptitle(plain_text(title))
    return collection


def _forest(ax: Axes, table: pd.DataFrame, null: float) -> None:
    rows, is_known = -np.arange(len(table)), table["se"].notna().to_numpy()
    ax.axvline(null, **GUIDE)
    ax.hlines(rows, table["lower"], table["upper"], COLOURS["AGHQ"], linewidth=2)
    ax.plot(table["estimate"].where(is_known), rows, "o", color=COLOURS["AGHQ"])
    for row in rows[~is_known]:
        place: dict = {"ha": "center", "va": "center", "transform": ax.get_yaxis_transform()}
        ax.text(0.5, row, "no interval", color="0.4", backgroundcolor="white", **place)
    ax.set_yticks(rows, list(map(short_label, table["label"])))
    ax.set_ylim(0.4 - len(table), 0.6)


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

    The first of ``terms`` lies along the axis, and the others and ``by`` each have a colour, a
    marker and a line of their own. The levels of a number or a time are joined. Each level of an
    ordinal or categorical response has a panel.

    Parameters
    ----------
    **options
        For `Fit.means`, such as ``at``, ``over``, ``scale``, ``cluster`` and ``letters``.

    Examples
    --------
    >>> import pgmm
    >>> formula = "seizures ~ trt * V4 + (1 | subject)"
    >>> fit = pgmm.fit(pgmm.models.glmm(formula, pgmm.models.load("epil"), "poisson"))
    >>> figure = pgmm.plots.means(fit, "V4", by="trt").viz["figure"].item()
    >>> figure.axes[0].get_ylabel()
    'Mean of seizures'
    """
    table = fit.means(terms, by=by, **options)
    along, *others = table.attrs["terms"]
    coloured = [*others, *table.attrs["by"]]
    places = table.index.to_frame(index=False)
    has_levels = places.shape[1] > 1 + len(coloured)
    panel = places.iloc[:, -1].to_numpy() if has_levels else np.zeros(len(table))
    series = np.array([", ".join(map(_spelt, row)) for row in places[coloured].to_numpy(object)])
    axis = _Axis.of(fit, places[along])
    styles = dict(zip(pd.unique(series), _styles(axis), strict=False))
    shown = pd.unique(panel)[:MOST_PANELS]
    size = (3.4, 2.8) if has_levels else (6.5, 3.6)
    collection, axes = panels(len(shown), 3, size, figure_kwargs)
    for ax, level in zip(axes, shown, strict=True):
        for k, (name, style) in enumerate(styles.items()):
            rows = (panel == level) & (series == name)
            _series(ax, axis, rows, table[rows], 0.4 * ((k + 0.5) / len(styles) - 0.5), style)
        axis.mark(ax)
        title = f"{places.columns[-1]} {_spelt(level)}" if has_levels else ""
        ax.set(xlabel=short_label(along), title=short_label(title))
    quantity, figure = table.attrs["quantity"], figure_of(collection)
    axes[0].set_ylabel(
        fill(plain_text(quantity[0].upper() + quantity[1:]), 30 if has_levels else 45)
    )
    caption = sentences(
        table.attrs["which"].removeprefix(", "), f"{100 * table.attrs['prob']:g}% intervals"
    )
    figure.suptitle(fill(plain_text(caption), int(14 * figure.get_figwidth())), fontsize="small")
    if coloured:
        handles = [Line2D([], [], **style) for style in styles.values()]
        place: dict = {
            "loc": "outside right center",
            "ncols": 1 + len(styles) // 16,
            "frameon": False,
        }
        figure.legend(
            handles, list(map(short_label, styles)), title=short_label(", ".join(coloured)), **place
        )
    return collection


@dataclass(frozen=True)
class _Axis:
    """Where each mean lies along a variable."""

    at: np.ndarray
    labels: dict[float, str]  # by place, in order
    is_joined: bool
    is_curve: bool

    @classmethod
    def of(cls, fit: Fit, x: pd.Series) -> _Axis:
        """A factor is a time if it is ordered or a series runs along it, or by its names."""
        is_number = x.dtype.kind in "iuf"
        levels = list(x.unique())
        numbered = [re.fullmatch(_OCCASION, str(level), re.IGNORECASE) for level in levels]
        if all(numbered) and levels == sorted(levels):  # as text, week 10 comes before week 2
            levels = [
                level
                for _, level in sorted(zip((int(m[1]) for m in numbered if m), levels, strict=True))
            ]
        at = x.to_numpy(float) if is_number else pd.Index(levels).get_indexer(x).astype(float)
        labels = {place: _spelt(level) for place, level in sorted(zip(at, x, strict=True))}
        formula = formula_of(fit.solution.structure.model)
        is_named = all(numbered) or re.search(_TIMES, str(x.name), re.IGNORECASE)
        is_time = bool(is_named or (formula and formula.covariates.is_time(str(x.name))))
        return cls(at, labels, is_number or is_time, is_number and len(labels) >= _CURVE)

    @property
    def gap(self) -> float:
        return float(np.diff(list(self.labels)).min()) if len(self.labels) > 1 else 1.0

    def mark(self, ax: Axes) -> None:
        if not self.is_curve:
            places, labels = list(self.labels), list(map(short_label, self.labels.values()))
            ax.set_xticks(places, labels, rotation=90 if sum(map(len, labels)) > 60 else 0)
            ax.set_xlim(places[0] - self.gap / 2, places[-1] + self.gap / 2)


def _series(
    ax: Axes,
    axis: _Axis,
    rows: np.ndarray,
    table: pd.DataFrame,
    shift: float,
    style: dict[str, Any],
) -> None:
    """One style's means. ``shift`` sets it apart from the others, in gaps of the axis."""
    order = np.argsort(axis.at[rows])
    at, table, colour = axis.at[rows][order], table.iloc[order], style["color"]
    if axis.is_curve:
        ax.fill_between(at, table["lower"], table["upper"], color=colour, alpha=0.15, linewidth=0)
        ax.plot(at, table["mean"], **style)
        return
    at = at + shift * axis.gap
    ax.vlines(at, table["lower"], table["upper"], colour, linewidth=1.5)
    ax.plot(at, table["mean"], linewidth=1.2, **style)
    for place, top, own in zip(at, table["upper"], table.get("letters", ()), strict=False):
        ax.annotate(own, (place, top), (0, 2), textcoords="offset points", ha="center", va="bottom")
        ax.margins(y=0.1)


def _styles(axis: _Axis) -> Iterator[dict[str, Any]]:
    """They differ in print, and to a reader who cannot tell the colours apart."""
    for colour, marker, line in zip(cycle(_LINES), cycle("os^Dv<>"), cycle(("-", "--", ":", "-."))):
        marker, line = "" if axis.is_curve else marker, line if axis.is_joined else ""
        yield {"color": colour, "marker": marker, "linestyle": line}


def _spelt(label: Any) -> str:
    return f"{label:.4g}" if isinstance(label, float) and label % 1 else spell(label)
