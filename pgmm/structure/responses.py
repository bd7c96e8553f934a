"""The mean and the variance of an exponential-family response, read from its distribution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Variable

from pgmm.algebra.calculus import is_affine, substitute
from pgmm.algebra.expression import Expr, symbol, walk
from pgmm.algebra.functions import exp, log, settle
from pgmm.structure.arrays import Arrays, Rows
from pgmm.structure.errors import StructureError
from pgmm.structure.graphs import Graphs
from pgmm.structure.roles import distribution
from pgmm.structure.structure import Structure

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
class Response:
    """Rows with one link. ``mean`` and ``variance`` see the effects through `ETA` alone."""

    name: str
    size: int
    y: Expr
    weight: Expr
    predictor: Expr
    mean: Expr
    variance: Expr


def responses(structure: Structure) -> list[Response]:
    """The model's responses. A `StructureError` holds a clause on why one does not qualify."""
    tracer, found = structure.tracer(), []
    for name, (family, graphs) in _declared(structure.graphs).items():
        arrays = [tracer.arrays.rows(tracer(graph)) for graph in graphs]
        for size, (y, weight, *arguments) in _aligned(tracer.arrays, arrays):
            parts = _split(name, *FAMILIES[family](*arguments))
            found.append(Response(name, size, y, weight, *parts))
    return found


def weighted_response(graphs: Graphs, target: Variable) -> tuple[Variable, ...] | None:
    """The distribution, the values and the frequencies behind a weighted formula's Potential."""
    model, formula = graphs.model, graphs.formula
    if formula is None or "weights" not in formula.containers:
        return None
    y, weights = (model[formula.containers[role]] for role in ("observed", "weights"))
    return (formula.response, y, weights) if weights in target.owner.inputs else None


_DECLARED: WeakKeyDictionary[Graphs, dict[str, tuple[str, list[Variable]]]] = WeakKeyDictionary()


def _declared(graphs: Graphs) -> dict[str, tuple[str, list[Variable]]]:
    """By response: its family, and the graphs of its values, its weights and its arguments."""
    if graphs not in _DECLARED:
        declared = {}
        y: Any
        for target in graphs.roles.likelihood:
            if target in graphs.model.observed_RVs:
                rv, y = target, graphs.value(target)
                weights = y * 0 + 1
            elif parts := weighted_response(graphs, target):
                rv, y, weights = parts
            else:
                raise StructureError(f"{target.name!r} is a Potential, which has no mean")
            family, arguments = distribution(rv)
            if family not in FAMILIES:
                raise StructureError(
                    f"{target.name!r} is not Bernoulli, binomial, Poisson, negative binomial, "
                    "gamma or normal"
                )
            if hasattr(y.type, "dims"):  # these broadcast by name
                arguments = [(x + 0 * y).transpose(*y.type.dims) for x in arguments]
            declared[str(target.name)] = family, graphs.over_values([y, weights, *arguments])
        _DECLARED[graphs] = declared
    return _DECLARED[graphs]


def _aligned(arrays: Arrays, parts: list[Rows]) -> Iterator[tuple[int, tuple[Expr, ...]]]:
    """The groups of rows within which each array is a single expression."""
    groups: list[tuple[Expr, ...]] = []

    def note(*pieces: Expr) -> Expr:
        groups.append(pieces)
        return symbol("effect", 0)  # an array with effects is never taken apart into elements

    rows = arrays.rows(arrays.map(note, *parts))
    return ((len(rows.positions(i)), pieces) for i, pieces in enumerate(groups))


def _split(name: str, mean: Expr, variance: Callable[[Expr], Expr]) -> tuple[Expr, Expr, Expr]:
    """The linear predictor, and the mean and the variance as functions of it."""
    for predictor, inverse in _links(mean):
        if is_affine(predictor, "effect") and inverse.kinds - {"data"} == {"eta"}:
            if "effect" in (spread := variance(inverse)).kinds:
                raise StructureError(f"the dispersion of {name!r} depends on an effect")
            return predictor, inverse, spread
    raise StructureError(f"the mean of {name!r} is not a fixed function of a linear predictor")


def _links(mean: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Candidates for the predictor, from the outside in, each with its inverse link."""
    for x in reversed(list(walk([mean]))):
        if x.kinds - {"data"} and is_affine(x, "effect"):
            yield x, substitute(mean, {x: ETA, -x: -ETA})
    yield log(mean), exp(ETA)
