"""The mean and the variance of an exponential-family response, read from its distribution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pgmm.algebra.calculus import is_affine, substitute
from pgmm.algebra.expression import Expr, symbol
from pgmm.algebra.functions import exp, log, settle
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.pymc.graphs import Graphs
from pgmm.structure.responses.means import mean_of
from pgmm.structure.responses.predictors import find_predictor
from pgmm.structure.responses.response import Response, responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Arrays, Traced

ETA = symbol("eta", 0)  # stands for the linear predictor


def _odds_against(p: Expr) -> Expr:
    return exp(-p.args[0]) if p.op == "sigmoid" else settle(1 - p) / p


# From PyMC's arguments: the mean, and the variance as a function of the mean.
FAMILIES: dict[str, Callable[..., tuple[Expr, Callable[[Expr], Expr]]]] = {
    "bernoulli": lambda p: (p, lambda m: m * settle(1 - m)),
    "binomial": lambda n, p: (n * p, lambda m: m * settle(1 - m / n)),
    "poisson": lambda mu: (mu, lambda m: m),
    "negative_binomial": lambda n, p: (n * _odds_against(p), lambda m: m + m**2 / n),
    "gamma": lambda shape, scale: (shape * scale, lambda m: m**2 / shape),
    "normal": lambda mu, sigma: (mu, lambda m: sigma**2),
}


@dataclass(frozen=True)
class ExponentialRows:
    """Rows with one link. ``mean`` and ``variance`` see the effects through `ETA` alone."""

    name: str
    size: int
    y: Expr
    weight: Expr
    predictor: Expr
    mean: Expr
    variance: Expr


def exponential_rows(structure: Structure) -> list[ExponentialRows]:
    """The model's responses. A `StructureError` holds a clause on why one does not qualify."""
    tracer, known, found = structure.tracer(), responses(structure), []
    for target in structure.roles.likelihood:
        if (response := known.get(name := str(target.name))) is None:
            raise StructureError(f"{name!r} is a Potential, which has no mean")
        if response.family not in FAMILIES:
            raise StructureError(
                f"{name!r} is not Bernoulli, binomial, Poisson, negative binomial, gamma or normal"
            )
        derive = partial(_arguments, structure.graphs, response)
        location, *graphs = structure.graphs.kept(("arguments", name), derive)
        weights = np.ones(()) if response.weights is None else response.weights
        found_eta = find_predictor(tracer, location, response.values.shape)
        eta = np.zeros(()) if found_eta is None else tracer(found_eta)
        traced = [response.values.astype(float), weights, eta, *map(tracer, graphs)]
        for size, (y, weight, *rest) in _aligned(tracer.arrays, traced):
            predictor, *arguments = rest
            parts = _split(name, predictor, *FAMILIES[str(response.family)](*arguments))
            found.append(ExponentialRows(name, size, y, weight, *parts))
    return found


def _arguments(graphs: Graphs, response: Response) -> list[Variable]:
    """The location and PyMC's arguments in one graph, so that they share their predictor."""
    y: Any = response.observed
    mean: Any = mean_of(response.distribution)
    arguments = distribution(response.distribution)[1]
    if hasattr(y.type, "dims"):  # these broadcast by name
        arguments = [(x + 0 * y).transpose(*y.type.dims) for x in arguments]
    return graphs.over_values([mean.location, *arguments])


def _aligned(arrays: Arrays, parts: list[Traced]) -> Iterator[tuple[int, tuple[Expr, ...]]]:
    """The groups of rows within which each array is a single expression."""
    groups: list[tuple[Expr, ...]] = []

    def note(*pieces: Expr) -> Expr:
        groups.append(pieces)
        return symbol("effect", 0)  # an array with effects is never taken apart into elements

    rows = arrays.rows(arrays.map(note, *map(arrays.rows, parts)))
    return ((len(rows.positions(i)), pieces) for i, pieces in enumerate(groups))


def _split(
    name: str, eta: Expr, mean: Expr, variance: Callable[[Expr], Expr]
) -> tuple[Expr, Expr, Expr]:
    """The linear predictor, and the mean and the variance as functions of it."""
    # A product such as exp(a) * exp(u) has no predictor in its graph, but its log is one.
    links = (eta, substitute(mean, {eta: ETA, -eta: -ETA})), (log(mean), exp(ETA))
    for predictor, inverse in links:
        if is_affine(predictor, "effect") and inverse.kinds - {"data"} == {"eta"}:
            if "effect" in (spread := variance(inverse)).kinds:
                raise StructureError(f"the dispersion of {name!r} depends on an effect")
            return predictor, inverse, spread
    raise StructureError(f"the mean of {name!r} is not a fixed function of a linear predictor")
