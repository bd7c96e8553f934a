"""Figures of the tests of one term in many responses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from scipy.special import betaincinv

from pgmm.arguments import check_probability
from pgmm.plots.canvas import COLOURS, GUIDE, legend, panels, short_label
from pgmm.structure.pymc.roles import quote

if TYPE_CHECKING:
    from pgmm.inference.many.fits import Fits

_LEAST_P = 1e-300
_MANY_POINTS = 5000  # from which they are an image, even in a vector file
_BAND = 200  # ranks at which the band is computed
_LOG_P = r"$-\log_{10}\ p$"


def volcano(
    fits: Fits,
    term: str,
    *,
    q: float = 0.05,
    labels: int = 5,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Each response's p-value against its estimate of one fixed effect.

    Those found at the false discovery rate ``q`` have a colour, and the first ``labels`` a name.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("epil")
    >>> model = pgmm.models.glmm("seizures ~ trt + (1 | subject)", data, "poisson")
    >>> counts = data[["seizures"]].assign(halved=data["seizures"] // 2)
    >>> fits = pgmm.fit_many(model, counts)
    >>> figure = pgmm.plots.volcano(fits, "trt[progabide]")
    """
    check_probability(q)
    table, title = _tested(fits, term)
    collection, (ax,) = panels(1, 1, (6.5, 3.8), figure_kwargs)
    is_found = table["q"] <= q
    colours = {}
    for rows, name, colour in (
        (table[~is_found], f"q > {q:g}", "0.6"),
        (table[is_found], f"q ≤ {q:g}", COLOURS["Laplace"]),
    ):
        ax.plot(rows["estimate"], rows["height"], color=colour, **_dots(table))
        colours[f"{name}: {len(rows):,}"] = colour
    # The names stand in a column beside the panel, where they cannot cover each other.
    for i, row in enumerate(table[is_found].head(labels).itertuples()):
        line = {"arrowstyle": "-", "color": "0.75", "linewidth": 0.5, "relpos": (0, 0.5)}
        place: dict[str, Any] = {"xytext": (1.02, 0.97 - 0.06 * i), "textcoords": "axes fraction"}
        point = row.estimate, row.height
        ax.annotate(short_label(row.response), point, size=8, va="center", arrowprops=line, **place)
    ax.axvline(0, **GUIDE)
    ax.set(xlabel="estimate", ylabel=_LOG_P, title=title)
    legend(collection, colours, list(colours))
    return collection


def pvalues(
    fits: Fits, term: str, *, figure_kwargs: Mapping[str, Any] | None = None
) -> PlotCollection:
    """The p-values of one fixed effect against uniform ones, with a pointwise 95% band.

    Responses with no effect lie within it if they are independent and the test holds its size.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("epil")
    >>> model = pgmm.models.glmm("seizures ~ trt + (1 | subject)", data, "poisson")
    >>> counts = data[["seizures"]].assign(halved=data["seizures"] // 2)
    >>> fits = pgmm.fit_many(model, counts)
    >>> figure = pgmm.plots.pvalues(fits, "trt[progabide]")
    """
    table, title = _tested(fits, term)
    collection, (ax,) = panels(1, 1, (6.5, 3.8), figure_kwargs)
    count = len(table)
    ranks = np.unique(np.geomspace(1, count, _BAND).round())
    band = -np.log10(betaincinv(ranks, count + 1 - ranks, [[0.025], [0.975]]))
    expected = -np.log10(np.arange(1, count + 1) / (count + 1))
    ax.fill_between(expected[ranks.astype(int) - 1], *band, color="0.9", linewidth=0, zorder=-1)
    ax.plot([0, expected[0]], [0, expected[0]], **GUIDE)
    ax.plot(expected, table["height"], color=COLOURS["AGHQ"], **_dots(table))
    ax.set(xlabel=f"{_LOG_P} with no effect", ylabel=_LOG_P, title=title)
    return collection


def _tested(fits: Fits, term: str) -> tuple[pd.DataFrame, str]:
    """The rows that have a p-value, from the least up, and a title that counts the others."""
    table = fits.summary(term)
    if len(terms := table["term"].unique()) > 1:
        raise ValueError(f"{term!r} is several terms. Name one, such as {quote(terms[-1:])}.")
    tested = table.dropna(subset="p").sort_values("p")
    if tested.empty:
        raise ValueError(f"No response has a p-value for {term!r}. Only fixed effects have one.")
    title = short_label(terms[0])
    if untested := len(table) - len(tested):
        title += f" ({untested:,} of {len(table):,} responses have no test)"
    return tested.assign(height=-np.log10(tested["p"].clip(_LEAST_P))), title


def _dots(table: pd.DataFrame) -> dict[str, Any]:
    is_many = len(table) > _MANY_POINTS
    return {
        "marker": "o",
        "linestyle": "",
        "markersize": 1.5 if is_many else 3,
        "rasterized": is_many,
    }
