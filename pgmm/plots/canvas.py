"""What all figures share: panels, colours, and labels that stay text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

COLOURS = {
    "NUTS": "#222222",
    "AGHQ": "#0072b2",
    "Laplace": "#d55e00",
    "GVA": "#009e73",
    "ADVI": "#cc79a7",
    "GHQ": "#e69f00",
    "PQL": "#7c2695",
    "MQL": "#8c564b",
}
SPARE = ("#56b4e9", "#999933", "#882255", "#44aa99", "#332288", "#888888", "#ee3377", "#117733")
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
_LAYOUT = {"layout": "constrained", "gridspec_kw": {"hspace": 0.1, "wspace": 0.05}}
_LONGEST = 40  # characters in a label


def colours(methods: Iterable[str]) -> dict[str, str]:
    """Each kind of method has its own colour. A second of the same kind takes a spare one."""
    own, spare = dict(COLOURS), cycle(SPARE)
    return {name: own.pop(name.partition("(")[0], "") or next(spare) for name in methods}


def short_label(label: object) -> str:
    """A user's label as `plain_text`, on one short line."""
    text = str(label)
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}…{text[1 - _LONGEST // 2 :]}"
    return plain_text(text)


def plain_text(text: str) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return "".join(c if c.isprintable() else " " for c in text).replace("$", r"\$")


def panels(
    count: int,
    columns: int,
    size: tuple[float, float] = (3.4, 2.6),
    figure_kwargs: Mapping[str, Any] | None = None,
) -> tuple[PlotCollection, list[Axes]]:
    """A grid of ``count`` panels, each of ``size`` inches."""
    columns = min(columns, count)
    figsize = (max(6.5, size[0] * columns), size[1] * -(-count // columns) + 0.7)
    collection = PlotCollection.wrap(
        xr.Dataset({"panels": ("panel", np.zeros(count))}, {"panel": np.arange(count)}),
        cols=["panel"],
        col_wrap=columns,
        backend="matplotlib",
        figure_kwargs={"figsize": figsize, **_LAYOUT, **(figure_kwargs or {})},
    )
    axes = list(collection.viz["plot"].values)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return collection, axes


def figure_of(collection: PlotCollection) -> Figure:
    """The Matplotlib figure."""
    return collection.viz["figure"].item()


def legend(collection: PlotCollection, colour: Mapping[str, str], names: Sequence[str]) -> None:
    """One legend under all the panels."""
    figure = figure_of(collection)
    handles = [Line2D([], [], color=colour[name], linewidth=3) for name in names]
    fitting = int(figure.get_figwidth() / (0.7 + 0.085 * max(map(len, names))))
    figure.legend(handles, names, loc="outside lower center", ncols=max(1, fitting), frameon=False)
