"""Tests of a fit by simulation: of its dispersion, its zeros and its outliers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import pandas as pd

from pgmm.arguments import check_count
from pgmm.inference.fitted.residuals import Replicator, Source, chosen_response
from pgmm.inference.maximum.solution import Solution
from pgmm.inference.simulate import Simulator
from pgmm.models import formula_of
from pgmm.results.table import Table, captioned
from pgmm.structure.responses.response import responses

_SPARE = 50  # draws from which each row's mean and variance are found


def check(
    solution: Solution,
    draws: int,
    cluster: Source,
    name: str | None,
    rng: np.random.Generator,
    show: bool,
) -> Table:
    """Each statistic of the data, ranked among those of data sets from the fit."""
    check_count("draws", draws)
    structure, formula = solution.structure, formula_of(solution.structure.model)
    response = responses(structure).get(name := chosen_response(structure, name))
    if formula and formula.family == "categorical":
        raise ValueError(f"The levels of {name!r} have no order, so no dispersion or outliers.")
    # A row with a frequency stands for so many responses, each of which is drawn by itself.
    has_weights = response is not None and response.weights is not None
    simulator = Simulator(structure, refit=has_weights)
    assert response is not None
    y = np.repeat(response.values, response.weights.astype(int) if has_weights else 1)  # type: ignore[union-attr]
    theta = _drawn_coefficients(solution, rng)
    replicator = Replicator.of(solution, simulator, cluster, theta, rng)
    drawn = (x.responses[name].ravel() for x in replicator.replicates(_SPARE + draws, rng, show))
    mean, variance = _moments(islice(drawn, _SPARE))
    found = _statistics(chain([y], drawn), mean, variance)
    observed, simulated = found[0], found[1:]
    above, below = (
        (1 + is_far.sum(axis=0)) / (1 + draws)
        for is_far in (simulated >= observed, simulated <= observed)
    )
    p = np.append(np.minimum(2 * np.minimum(above, below), 1)[:2], above[2])
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {"observed": observed, "expected": simulated.mean(axis=0)}
        columns |= {"statistic": observed / columns["expected"], "p": p}
    given = "the clusters' effects" if cluster == "known" else "new clusters"
    caption = (
        f"{name} against {draws} data sets simulated with {given}. The statistic is observed over "
        "expected: of the mean squared Pearson residual, of the number of zeros, and of the number "
        "of rows beyond all others."
    )
    index = pd.Index(["dispersion", "zeros", "outliers"], name="check")
    return captioned(pd.DataFrame(columns, index), caption, draws=draws, cluster=cluster)


def _drawn_coefficients(solution: Solution, rng: np.random.Generator) -> np.ndarray:
    """The data lie closer to the estimates than new data do, but not closer to such a draw."""
    theta, own = solution.theta.copy(), solution.structure.is_coefficient
    values, vectors = np.linalg.eigh(np.nan_to_num(solution.covariance[np.ix_(own, own)]))
    theta[own] += vectors @ (np.sqrt(values.clip(0)) * rng.normal(size=len(values)))
    return theta


def _moments(drawn: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean and variance. Each gets one draw's worth more, lest a rare event rule."""
    is_count = (first := next(drawn)).dtype.kind != "f"
    first = first.astype(float)
    total, squares = np.zeros((2, len(first)))
    for y in drawn:
        total += y - first
        squares += (y - first) ** 2
    variance = (squares - total**2 / _SPARE) / (_SPARE - 1)
    typical = max(np.median(variance) or variance.mean() or 1, is_count)
    return first + total / _SPARE, variance + typical / _SPARE


def _statistics(sets: Iterator[np.ndarray], mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """(data set, statistic). A data set's outliers are its rows above or below all other sets'."""
    found, ends, owners = [], np.full((2, len(mean)), -np.inf), np.full((2, len(mean)), -1)
    for i, y in enumerate(sets):
        found.append([np.mean((y - mean) ** 2 / variance), np.count_nonzero(y == 0)])
        for end, owner, signed in zip(ends, owners, (y, -y), strict=True):
            at = np.flatnonzero(signed >= end)
            owner[at], end[at] = np.where(signed[at] > end[at], i, -1), signed[at]
    return np.column_stack([found, np.bincount(owners[owners >= 0], minlength=len(found))])
