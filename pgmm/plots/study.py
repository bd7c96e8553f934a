"""Figures of the simulation studies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib import colormaps
from matplotlib.colors import Normalize

from pgmm.plots.canvas import GUIDE, colours, figure_of, legend, panels, short_label


def coverage(
    table: pd.DataFrame,
    column: str = "coverage_all",
    *,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A heat map of `pgmm.study.coverage` for each interval.

    The colour scale is the published one: four Monte Carlo errors of 1,000 replicates on each side
    of the nominal coverage, which is 0.862 to 0.938 for 0.9. Failed fits are counted in their cell.

    Examples
    --------
    >>> import pgmm
    >>> table = pgmm.study.coverage([10], [10], replicates=5, random_seed=1, n_jobs=1)
    >>> figure = pgmm.plots.coverage(table)
    """
    _check(table, "coverage", ["clusters", "cluster_size", "interval", "failed", column])
    prob = table.attrs.get("prob", 0.9)
    reach = 4 * np.sqrt(prob * (1 - prob) / 1000)
    scale = Normalize(prob - reach, prob + reach)
    palette = colormaps["RdBu"].with_extremes(under="#3d0013", over="#021630", bad="0.8")
    groups = table.groupby("interval", sort=False)
    collection, axes = panels(len(groups), 3, (4.0, 3.4), figure_kwargs)
    for ax, (interval, rows) in zip(axes, groups, strict=True):
        values, failed = (
            rows.pivot(index="clusters", columns="cluster_size", values=name)
            for name in (column, "failed")
        )
        image = ax.imshow(values, palette, scale, origin="lower", aspect="auto")
        for (i, j), value in np.ndenumerate(values):
            note = f"\n{failed.iat[i, j]:.0f} failed" if failed.iat[i, j] > 0 else ""
            ink = "white" if abs(value - prob) > 0.55 * reach else "black"
            ax.text(j, i, f"{value:.3f}{note}", ha="center", va="center", color=ink, size=7.5)
        ax.set_xticks(range(values.shape[1]), values.columns)
        ax.set_yticks(range(values.shape[0]), values.index)
        ax.set(title=short_label(interval), xlabel="rows in a cluster")
    axes[0].set_ylabel("clusters")
    figure_of(collection).colorbar(
        image, ax=axes, extend="both", label=f"{short_label(column)} (nominal {prob:g})"
    )
    return collection


def recovery(
    table: pd.DataFrame, *, figure_kwargs: Mapping[str, Any] | None = None
) -> PlotCollection:
    """Bias, RMSE and coverage from `pgmm.study.recovery`, with bars of two Monte Carlo errors.

    Bias and RMSE are in units of the smallest RMSE among the methods, so that rows can be compared.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> model, method = pgmm.models.cbpp(), pgmm.AGHQ()
    >>> table = pgmm.study.recovery(model, method, at=at, replicates=5, random_seed=1, n_jobs=1)
    >>> figure = pgmm.plots.recovery(table)
    """
    _check(table, "recovery", ["method", "parameter", "failed", "bias", "rmse", "coverage"])
    names = pd.Index(table["parameter"].unique())
    colour = colours(table["method"].unique())
    unit = table.groupby("parameter")["rmse"].transform("min")
    shown = {
        "bias": ("bias / smallest RMSE", unit, 0),
        "rmse": ("RMSE / smallest RMSE", unit, 1),
        "coverage": ("coverage", 1, table.attrs.get("prob", 0.9)),
    }
    height = 1 + len(names) * (0.2 + 0.1 * len(colour))
    collection, axes = panels(3, 3, (3.4, min(height, 40)), figure_kwargs)
    offsets = dict(zip(colour, np.linspace(-0.4, 0.4, len(colour) + 2)[1:-1], strict=True))
    for ax, (column, (label, divisor, ideal)) in zip(axes, shown.items(), strict=True):
        scaled = table.assign(x=table[column] / divisor, bar=2 * table[f"{column}_se"] / divisor)
        for method, rows in scaled.groupby("method"):
            y = names.get_indexer(rows["parameter"]) + offsets[method]
            ax.errorbar(rows["x"], y, xerr=rows["bar"], fmt="o", ms=4, color=colour[method])
        ax.axvline(ideal, **GUIDE)
        ax.set_yticks(range(len(names)), map(short_label, names))
        ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
        ax.tick_params(labelleft=ax is axes[0])
    failed = table.groupby("method")["failed"].max()
    labels = {f"{m}, {failed[m]} failed" if failed[m] else m: c for m, c in colour.items()}
    legend(collection, labels, list(labels))
    return collection


def _check(table: pd.DataFrame, study: str, columns: list[str]) -> None:
    if missing := [name for name in columns if name not in getattr(table, "columns", ())]:
        raise ValueError(f"Expected a table from pgmm.study.{study}, but it has no {missing[0]!r}.")
