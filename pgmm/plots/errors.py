"""Where a method's error comes from, and what it costs to remove."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes

from pgmm.plots.canvas import GUIDE, colours, figure_of, legend, panels, short_label
from pgmm.plots.text import Compared

SMALLEST = 1e-4  # error that is told from zero on a log axis


def _stored(result: Compared, name: str) -> xr.Dataset:
    if name not in result.tables:
        raise ValueError(
            "This figure needs a comparison with anatomy=True, a sound reference and a method that "
            "integrates, on a model whose clusters quadrature can take one by one. "
            "Use pgmm.plots.effects."
        )
    return result.tables[name]


def clusters(
    result: Compared, count: int = 6, *, figure_kwargs: Mapping[str, Any] | None = None
) -> PlotCollection:
    """The exact densities of up to 12 clusters, the worst first, under each method's view of them.

    A Gaussian approximation is a line. A rule's nodes, or a chain's draws, are a row of dots whose
    areas are their shares of the integral. The parameters are the reference's for every method.

    Examples
    --------
    >>> import pgmm
    >>> result = pgmm.compare(pgmm.models.cbpp(), [pgmm.Laplace()], level="fit")
    >>> figure = pgmm.plots.clusters(result, count=2)
    """
    shapes = _stored(result, "shapes")
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count!r}.")
    count = min(count, shapes.sizes["rank"])
    colour = colours(result.summary().index)
    collection, axes = panels(count, 3, (4, 2.9), figure_kwargs)
    for rank, ax in enumerate(axes):
        _shape(ax, shapes.isel(rank=rank), colour)
    legend(collection, colour | {"exact": "0.85"}, ["exact", *shapes["method"].values])
    return collection


def _shape(ax: Axes, shape: xr.Dataset, colour: Mapping[str, str]) -> None:
    x, exact = shape["x"].values, shape["exact"].values
    ax.fill_between(x, exact, color="0.85", linewidth=0)
    row, step = 0, 0.08 * exact.max()
    for name in shape["method"].values:
        own = shape.sel({"method": name})
        if own["gaussian"].notnull().any():
            dashes = "--" if name.startswith("ADVI") else "-"  # It often lies on GVA's line.
            ax.plot(x, own["gaussian"], dashes, color=colour[name], linewidth=1.5)
        else:
            row, weights = row + 1, np.abs(own["weight"].values)
            used = weights > 0
            sizes = 2 + 150 * weights[used]
            ax.scatter(x[used], np.full(used.sum(), -row * step), sizes, colour[name], linewidths=0)
    ax.set(title=short_label(shape["effect"].item()), yticks=[], ylim=(-(row + 0.7) * step, None))
    ax.spines["left"].set_visible(False)
    errors = shape["error"].fillna(0)
    worst = errors[int(np.abs(errors.values).argmax())]
    if abs(worst) >= SMALLEST:
        text = f"{worst['method'].item()} is {worst.item():+.2g} off in the log likelihood"
        ax.set_xlabel(text, fontsize="small", color="0.35")


def nodes(result: Compared, *, figure_kwargs: Mapping[str, Any] | None = None) -> PlotCollection:
    """The error in ``log_marginal`` against the number of nodes, for each kind of rule.

    The parameters are the reference's. AGHQ with one node is Laplace's method.

    Examples
    --------
    >>> import pgmm
    >>> result = pgmm.compare(pgmm.models.cbpp(), [pgmm.Laplace()], level="fit")
    >>> figure = pgmm.plots.nodes(result)
    """
    table = _stored(result, "nodes")
    collection, (ax,) = panels(1, 1, (7.5, 4), figure_kwargs)
    colour, floor = colours(table["rule"].values), table.attrs["floor"]
    for rule, errors in zip(table["rule"].values, table["error"].values, strict=True):
        width = 2.2 if rule.endswith("GHQ") else 1.1
        style: dict[str, Any] = {"color": colour[rule], "linewidth": width, "markersize": 2 * width}
        ax.plot(table["nodes"], np.maximum(errors, floor), "o-", label=rule, **style)
    ax.axhline(floor, linestyle=":", label="limit of the check", **GUIDE)
    ax.set(yscale="log", xlabel="nodes along each axis", ylabel="error in the log likelihood")
    ax.set_xticks(table["nodes"])
    figure_of(collection).legend(loc="outside right center", frameon=False)
    return collection


def cost(result: Compared, *, figure_kwargs: Mapping[str, Any] | None = None) -> PlotCollection:
    """Each method's distance from the reference against its time, with compilation apart.

    The reference itself is a vertical line. Distances below 0.0001 are drawn at that size.

    Examples
    --------
    >>> import pgmm
    >>> model = pgmm.models.cbpp()
    >>> result = pgmm.compare(model, [pgmm.Laplace()], level="fit", anatomy=False)
    >>> figure = pgmm.plots.cost(result)
    """
    summary = result.summary()
    whole = "evidence" if "log_evidence" in summary else "likelihood"
    measures = {
        "difference": f"difference in the log {whole}",
        "max_shift": "largest shift of a parameter, in sds",
        "effect_rms_shift": "typical shift of an effect, in sds",
    }
    measures = {column: text for column, text in measures.items() if column in summary}
    colour, names = colours(summary.index), list(result.trees)
    collection, axes = panels(len(measures), 3, (4, 3.2), figure_kwargs)
    for ax, (column, text) in zip(axes, measures.items(), strict=True):
        ax.set(xscale="log", yscale="log", xlabel="seconds", ylabel=text)
        sizes = summary[column].abs().clip(SMALLEST)
        for name in names:
            seconds = summary.at[name, "seconds"]
            if name == summary.index[0]:
                ax.axvline(seconds, color=colour[name], linewidth=1.5)
            else:
                ax.plot(seconds, sizes[name], "o", color=colour[name], markersize=9)
        ax.set_xlim(summary["seconds"].min() / 4, summary["seconds"].max() * 4)
        ax.set_ylim(SMALLEST / 2, max(1, 3 * sizes[np.isfinite(sizes)].max()))
    legend(collection, colour, names)
    return collection
