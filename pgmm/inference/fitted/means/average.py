"""The mean of each cell of a grid, on any scale. Every table of means is made from these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from pgmm.arguments import check_choice
from pgmm.inference.fitted.expectation import Expectation, expectation
from pgmm.inference.fitted.link import InverseLink
from pgmm.inference.fitted.means.delta import Points
from pgmm.inference.fitted.means.grid import Grid
from pgmm.inference.fitted.means.scales import Response
from pgmm.inference.maximum.solution import Solution
from pgmm.results.progress import track
from pgmm.structure.responses.predictors import values_behind

Scale = Literal["response", "link", "log", "logit", "predictor"]
Population = Literal["zero", "population"]
_BLOCK = 50_000  # rows that are evaluated at a time
_STEP = 1e-3  # of a central difference in a linear predictor
_SHORT = 1e-6  # of a forward difference in theta


@dataclass(frozen=True)
class Means:
    """Means at each of some `Points`, as arrays (point, cell, level).

    Attributes
    ----------
    values
        On the scale that was asked for.
    free, back
        On a scale without bounds, on which intervals are symmetric; and the way from there.
    levels
        The labels of a response's levels, if it has a mean for each.
    """

    values: np.ndarray
    free: np.ndarray
    back: Callable[[np.ndarray], np.ndarray]
    levels: pd.Index | None


def cell_means(
    solution: Solution, grid: Grid, cluster: Population, scale: Scale, points: Points
) -> Means:
    """Over a grid, a response with a single link is averaged on that link's scale, as in emmeans.

    Any other is averaged as it is, and so is every response over the data.
    """
    check_choice("scale", scale, get_args(Scale))
    structure, response = solution.structure, Response.of(solution.structure)
    if response.is_predictor(scale, cluster, grid.over):
        eta = _predictors(solution, grid, "zero", points)[0]
        if response.formula.family == "ordinal":  # which has no intercept
            eta -= structure.values(points.thetas)["cutpoints"].mean(axis=1)[:, None, None]
        return Means(eta, eta, np.asarray, response.levels("predictor"))
    if response.is_linear:
        mean = free = _predictors(solution, grid, "zero", points)[0]
    elif response.has_one_link and grid.over != "data":
        eta, variance = _predictors(solution, grid, cluster, points)
        at = list(zip(points.thetas, eta[..., 0], variance[..., 0], strict=True))
        inverse = InverseLink.near(
            response.graphs, structure, response.data(len(grid.cells)), *at[0]
        )
        mean = np.array([inverse.average(*each) for each in at])[..., None]
        is_eta = cluster == "zero" and not response.is_shifted
        free = eta if is_eta else response.free(mean)
    else:
        mean = _responses(solution, grid, cluster, points)
        free = response.free(mean)
    if scale == "link" or scale == response.link_scale:
        link = response.link(mean, free, points.thetas)
        return Means(link, link, np.asarray, response.levels("link"))
    values = response.on_scale(scale, points.where_determined(free, mean))
    if scale != "response":
        return Means(values, values, np.asarray, response.levels(scale))
    return Means(values, free, response.back, response.levels(scale))


def _blocks(
    solution: Solution, grid: Grid, cluster: Population, of_predictor: bool
) -> Iterator[tuple[Expectation, Callable[[np.ndarray], np.ndarray]]]:
    """Some rows at a time, with the function that gives their part of each cell's average."""
    for start in track(range(0, len(grid.rows), _BLOCK), "Averaging"):
        at = slice(start, start + _BLOCK)
        given, weights = {x: values[at] for x, values in grid.given.items()}, grid.weights[at]
        rows = expectation(solution, grid.rows[at], cluster, of_predictor=of_predictor, given=given)
        shape, columns = (len(grid.cells), len(weights)), np.arange(len(weights) + 1)
        matrix = sparse.csc_array((weights, grid.cell[at], columns), shape)
        yield rows, partial(_weighted, matrix)


def _weighted(weights: sparse.csc_array, values: np.ndarray) -> np.ndarray:
    return weights @ values.reshape(len(values), -1)


def _variances(rows: Expectation, points: Points) -> Iterator[np.ndarray]:
    """That of each row's linear predictor at each point. The coefficients do not move it."""
    others, first = ~rows.solution.structure.is_coefficient, rows.variance(points.thetas[0])
    for theta in points.thetas:
        yield first if (theta == points.thetas[0])[others].all() else rows.variance(theta)


def _predictors(
    solution: Solution, grid: Grid, cluster: Population, points: Points
) -> tuple[np.ndarray, np.ndarray]:
    """The averages of the linear predictor, and of its variance."""
    eta = variance = np.zeros(1)
    for rows, average in _blocks(solution, grid, cluster, of_predictor=True):
        eta = eta + np.array([average(rows.average(*point)) for point in points])
        variance = variance + np.array(list(map(average, _variances(rows, points))))
    return eta, variance


def _responses(solution: Solution, grid: Grid, cluster: Population, points: Points) -> np.ndarray:
    """The averages of the rows' expected responses."""
    total = np.zeros(1)
    for rows, average in _blocks(solution, grid, cluster, of_predictor=False):
        if rows.needs_inverse:
            total = total + np.array(list(map(average, _through_link(rows, points))))
        else:
            total = total + np.array([average(rows.average(*point)) for point in points])
    return total


def _through_link(rows: Expectation, points: Points) -> Iterator[np.ndarray]:
    """Each row's expected response at each point, by the chain rule where that serves.

    A small step moves the response by its slope in the linear predictor, and by half its curvature
    times the step in the predictor's variance. That saves an integral for each parameter.
    """
    theta, eta = points.thetas[0], rows.average(*next(iter(points)))
    variance = rows.variance(theta)
    step = _STEP * (np.abs(eta) if rows.link.family == "gamma" else np.ones(1)).clip(1e-6, 1)
    below, mean, above = (
        rows.inverse.average(theta, eta + k * step, variance).T for k in (-1, 0, 1)
    )
    slope, curvature = (above - below) / (2 * step), (above - 2 * mean + below) / step**2
    directions = _direct_changes(rows)
    direct = [rows.inverse.average(x, eta, variance).T - mean for x in theta + _SHORT * directions]
    spreads = _variances(rows, points)
    for (other, shared), spread, is_near in zip(points, spreads, points.is_near, strict=True):
        moved = rows.average(other, shared)
        if not is_near:
            yield rows.inverse.average(other, moved, spread)
            continue
        change = slope * (moved - eta) + curvature * (spread - variance) / 2
        steps = directions @ (other - theta) / _SHORT
        yield (mean + sum(map(np.multiply, steps, direct), change)).T


def _direct_changes(rows: Expectation) -> np.ndarray:
    """Orthonormal changes in ``theta`` that move the mean other than by its linear predictor.

    They are those of the cutpoints, or of a zero part.
    """
    structure, link = rows.solution.structure, rows.link
    behind = set(values_behind(link.mean, [link.predictor]))
    is_direct = np.zeros(structure.parameters.size, bool)
    for rv in structure.roles.parameters:
        is_direct[structure.parameters.slices[str(rv.name)]] = structure.graphs.value(rv) in behind
    return np.linalg.qr(structure.inputs.basis[is_direct].T)[0].T
