"""A field or a map of areas, beside its error."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from scipy import sparse
from scipy.sparse.csgraph import connected_components, shortest_path

from pgmm.arguments import check_choice, check_probability
from pgmm.inference.fitted.new_levels import Interpolated, new_level_moments
from pgmm.models import formula_of
from pgmm.models.formula.columns import spell
from pgmm.models.formula.timeline import NewLevels
from pgmm.models.terms.maps import Map
from pgmm.models.terms.matern import Matern
from pgmm.plots.canvas import COLOURS, GUIDE, figure_of, panels, short_label
from pgmm.precision.fields import Places
from pgmm.results.wald import t_quantile

if TYPE_CHECKING:
    from pgmm.inference.fitted.fit import Fit

MOST_COPIES = 6
_MOST_FOR_GRID = 2000  # places. More of them cover the map by themselves
_GRID = {1: 200, 2: 50, 3: 50}  # points along an axis, by the number of coordinates
_LANDMARKS = 30


@dataclass(frozen=True)
class _Values:
    """A field at some ``points`` (point, axis). Those of a grid have its ``shape``."""

    points: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    df: Any
    shape: tuple[int, ...] = ()


def field(
    fit: Fit,
    name: str | None = None,
    *,
    positions: pd.DataFrame | None = None,
    prob: float = 0.95,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A Matérn field or the effects of a map's areas, beside their standard errors.

    Both are on the scale of the linear predictor. A field in one coordinate is a curve with its
    band, and one in three is cut at the median of the third.

    Parameters
    ----------
    name
        That of the effects, such as ``"u_matern"``, if the model has several.
    positions
        For a map from `models.neighbours`, two columns of coordinates, indexed by area. Without
        them, the areas are laid out so that neighbours lie close.
    prob
        That of a curve's band.

    Examples
    --------
    >>> import pgmm
    >>> data = pgmm.models.load("sleepstudy")
    >>> model = pgmm.models.glmm("reaction ~ matern(days) + (1 | subject)", data, "gaussian")
    >>> figure = field(pgmm.fit(model))
    """
    check_probability(prob)
    found: dict[str, Matern | Map] = {}
    if formula := formula_of(fit.solution.structure.model):
        found |= {x.effects: x.term for x in formula.terms if isinstance(x.term, Matern)}
        found |= {key: x for key, x in formula.known.items() if isinstance(x, Map)}
    if not found:
        raise ValueError(
            "The model has no field. Write matern(x, y) in its formula, or give a group the "
            "covariance of models.neighbours(pairs)."
        )
    if name is not None or len(found) > 1:
        check_choice("name", name, list(found))
    term = found[name := name or next(iter(found))]
    if isinstance(term, Map):
        return _areas(fit, name, term, positions, figure_kwargs)
    if positions is not None:
        raise ValueError(f"positions= is for a map of areas. {term.label!r} has its coordinates.")
    return _matern(fit, name, term, prob, figure_kwargs)


def _matern(fit: Fit, name: str, term: Matern, prob: float, figure_kwargs: Any) -> PlotCollection:
    places, labels = term.field.places, [short_label(x.label) for x in term.call.variables]
    spans = dict(list(places.spans.items())[:MOST_COPIES])
    if len(places) > _MOST_FOR_GRID:
        mean, sd, df = (x[:, 0] for x in _fitted(fit, name))
        copies = [
            _Values(places.coordinates[at], mean[at], sd[at], df[at]) for at in spans.values()
        ]
    else:
        copies = [_on_grid(fit, name, term, copy) for copy in spans]
    titles = [term.label]
    if term.copies is not None:
        titles = [f"{term.call.by.label} = {spell(term.copies[copy])}" for copy in spans]  # type: ignore[union-attr]
    if len(labels) == 1:
        collection, axes = panels(len(copies), 3, (3.6, 2.9), figure_kwargs)
        for ax, values, title, at in zip(axes, copies, titles, spans.values(), strict=False):
            _curve(ax, values, places.coordinates[at, 0], prob)
            ax.set(xlabel=labels[0], ylabel=f"Effect, {100 * prob:g}% band")
            ax.set_title(short_label(title), fontsize="medium")
    else:
        collection, axes = _beside_errors(copies, titles, figure_kwargs)
        for ax, at in zip(axes, np.repeat(list(spans.values()), 2), strict=False):
            ax.set(xlabel=labels[0], ylabel=labels[1], aspect="equal")
            if copies[0].shape:
                ax.plot(*places.coordinates[at, :2].T, ".", color="0.1", markersize=1.5, alpha=0.6)
    if len(places.spans) > len(spans):
        figure_of(collection).suptitle(f"The first {len(spans)} of {len(places.spans)} copies")
    return collection


def _fitted(fit: Fit, name: str) -> list[np.ndarray]:
    """The mean, the sd and the df of each fitted effect: (level, effect)."""
    solution, structure = fit.solution, fit.solution.structure

    def moments(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return solution.integral.conditional(theta).moments(structure, structure.named[name], theta)

    variance, df = fit.estimation.errors.spread(moments)
    return [x.reshape(len(x), -1) for x in (moments(solution.theta)[0], np.sqrt(variance), df)]


def _on_grid(fit: Fit, name: str, term: Matern, copy: int) -> _Values:
    solution, fitted = fit.solution, term.field.places.coordinates
    lines = np.linspace(fitted.min(axis=0), fitted.max(axis=0), _GRID[fitted.shape[1]]).T
    grid = np.meshgrid(*lines[:2], *np.median(fitted[:, 2:], axis=0))
    points = np.column_stack([axis.ravel() for axis in grid])
    kriging = term.field.kriging(Places(points, np.full(len(points), copy)))
    levels = Interpolated(solution.structure, name, NewLevels(len(points), "range", kriging))

    def moments(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return new_level_moments(solution.integral.conditional(theta), levels, theta)

    variance, df = fit.estimation.errors.spread(moments)
    return _Values(points, moments(solution.theta)[0], np.sqrt(variance), df, grid[0].shape[:2])


def _curve(ax: Axes, values: _Values, marks: np.ndarray, prob: float) -> None:
    x, half, colour = values.points[:, 0], t_quantile(prob, values.df) * values.sd, COLOURS["AGHQ"]
    ax.axhline(0, **GUIDE)
    ax.fill_between(x, values.mean - half, values.mean + half, color=colour, alpha=0.2, linewidth=0)
    ax.plot(x, values.mean, color=colour)
    if values.shape:
        ax.vlines(marks, 0, 0.025, "0.3", linewidth=0.4, transform=ax.get_xaxis_transform())


def _beside_errors(
    copies: list[_Values], titles: list[str], figure_kwargs: Any
) -> tuple[PlotCollection, list[Axes]]:
    """A row of two panels for each copy, all on the same two scales of colour."""
    collection, axes = panels(2 * len(copies), 2, (4.2, 3.3), figure_kwargs)
    reach = max(np.abs(values.mean).max() for values in copies) or 1.0
    errors = np.concatenate([values.sd for values in copies])
    styles = {
        "Effect": {"cmap": "RdBu_r", "norm": Normalize(-reach, reach)},
        "Standard error": {"cmap": "YlGnBu", "norm": Normalize(errors.min(), errors.max())},
    }
    for values, title, *pair in zip(copies, titles, axes[::2], axes[1::2], strict=True):
        x, y = values.points[:, :2].T
        for ax, colour, label in zip(pair, (values.mean, values.sd), styles, strict=True):
            style: Any = styles[label]
            if values.shape:
                grids = (each.reshape(values.shape) for each in (x, y, colour))
                drawn: Any = ax.pcolormesh(*grids, shading="gouraud", rasterized=True, **style)
            else:
                size = np.clip(12_000 / len(x), 1, 120)
                edges = {"edgecolors": "0.4", "linewidths": 0.4 * (size > 20)}
                drawn = ax.scatter(x, y, size, colour, rasterized=True, **edges, **style)
            ax.figure.colorbar(drawn, ax=ax, label=label)
            ax.set_title(short_label(title), fontsize="medium")
    return collection, axes


def _areas(
    fit: Fit, name: str, known: Map, positions: pd.DataFrame | None, figure_kwargs: Any
) -> PlotCollection:
    touches = sparse.triu(known.penalty != 0, 1, format="coo")
    points = _layout(touches.tocsr()) if positions is None else _given(positions, known)
    copies = [
        _Values(points, *each) for each in zip(*(x.T for x in _fitted(fit, name)), strict=True)
    ]
    labels, shape = fit.solution.structure.labels, (len(points), len(copies))
    titles = [name]
    if len(copies) > 1:
        titles = [f"{name}[{x}]" for x in labels.coords(labels.dims(name, shape)[1], len(copies))]
    collection, axes = _beside_errors(copies[:MOST_COPIES], titles[:MOST_COPIES], figure_kwargs)
    for ax in axes:
        borders: Any = np.stack([points[touches.row], points[touches.col]], axis=1)
        ax.add_collection(LineCollection(borders, colors="0.75", linewidths=0.6, zorder=0))
        if positions is None:
            ax.set_axis_off()
        else:
            ax.set(
                xlabel=short_label(positions.columns[0]), ylabel=short_label(positions.columns[1])
            )
    return collection


def _given(positions: pd.DataFrame, known: Map) -> np.ndarray:
    if not isinstance(positions, pd.DataFrame) or positions.shape[1] != 2:
        raise ValueError("positions must be a DataFrame of two coordinates, indexed by area.")
    at, points = known.positions(positions.index), np.full((len(known.labels), 2), np.nan)
    points[at[at >= 0]] = positions.to_numpy(float)[at >= 0]
    if (is_missing := np.isnan(points).any(axis=1)).any():
        raise ValueError(
            f"positions has none for the area {known.labels[is_missing].tolist()[0]!r}."
        )
    return points


def _layout(touches: sparse.csr_array) -> np.ndarray:
    """The connected parts on shelves, from the largest down."""
    parts = connected_components(touches, directed=False)[1]
    order, sizes = np.argsort(parts, stable=True), np.bincount(parts)
    points, corner, height = np.zeros((len(parts), 2)), np.zeros(2), 0.0
    for own in sorted(np.split(order, sizes.cumsum()[:-1]), key=len, reverse=True):
        placed = _by_distances(touches[own][:, own]) if len(own) > 1 else np.zeros((1, 2))
        if corner[0] > len(parts) ** 0.5:
            corner, height = np.array([0, corner[1] + height]), 0.0
        points[own] = corner + placed - placed.min(axis=0)
        width, rise = np.ptp(placed, axis=0) + 1.5
        corner[0], height = corner[0] + width, max(height, rise)
    return points


def _by_distances(touches: sparse.csr_array) -> np.ndarray:
    """Classical scaling of the steps from some far-flung areas to all (Brandes and Pich 2007)."""
    steps, landmark = [], 0
    for _ in range(min(_LANDMARKS, touches.shape[0])):
        steps.append(shortest_path(touches, "D", False, unweighted=True, indices=landmark))
        landmark = int(np.min(steps, axis=0).argmax())
    squares = np.square(steps).T
    squares -= squares.mean(axis=0)
    vectors, values, _ = np.linalg.svd(squares - squares.mean(axis=1, keepdims=True), False)
    points = vectors[:, :2] * np.sqrt(values[:2])
    a, b = touches.nonzero()
    return points / np.linalg.norm(points[a] - points[b], axis=1).mean()
