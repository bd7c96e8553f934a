"""One record for each response, found from the model's graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Sum
from pytensor.tensor.random import basic as random

from pgmm.structure.checks.data import observed
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.pymc.distributions import WeightedRV
from pgmm.structure.pymc.graphs import Graphs
from pgmm.structure.pymc.matching import bare, match, scalar_op
from pgmm.structure.responses.means import mean_of
from pgmm.structure.responses.predictors import find_predictor, values_behind
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.tracer import Tracer

# The distributions that are recognised in a Potential such as ``weights * pm.logp(dist, y)``.
_IN_POTENTIALS = (
    *(random.bernoulli, random.binomial, random.poisson, random.negative_binomial),
    *(random.normal, random.GammaRV(), random.lognormal, random.t),
)


@dataclass(frozen=True, eq=False)
class Response:
    """An observed variable, or a Potential that is a weighted log density.

    Attributes
    ----------
    distribution
        The random variable of one row, without its weight.
    observed, frequencies
        The graphs of the values, and of their weights if they have any.
    values, weights
        Their numbers.
    mean, location
        Graphs over the value variables, as `means.Mean` describes them, or ``None`` if unknown.
    """

    name: str
    distribution: Variable
    observed: Variable
    frequencies: Variable | None
    values: np.ndarray
    weights: np.ndarray | None
    mean: Variable | None
    location: Variable | None
    is_probability: bool
    tracer: Callable[[], Tracer]

    @property
    def family(self) -> str | None:
        """PyMC's name for the distribution."""
        return distribution(self.distribution)[0]

    @property
    def rows(self) -> float:
        """The number of observations, with each row counted as often as its weight says."""
        return float(self.values.size if self.weights is None else self.weights.sum())

    @cached_property
    def predictor(self) -> Variable | None:
        """The mean's linear predictor, if there is a single one."""
        if self.location is None:
            return None
        return find_predictor(self.tracer(), self.location, self.values.shape)


def responses(structure: Structure) -> dict[str, Response]:
    """By name. A Potential in which no distribution is recognised has none."""
    return structure.derived(_find)


def is_mean_parameter(structure: Structure) -> np.ndarray:
    """Which coordinates of ``theta`` move a response's location.

    The others belong to a probability of zero or a dispersion. Where a likelihood has
    no known location, all are taken to move it.
    """
    known = [x.location for x in responses(structure).values() if x.location is not None]
    found = np.full(structure.parameters.size, len(known) < len(structure.roles.likelihood))
    behind = {x for location in known for x in values_behind(location)}
    for rv, form in structure.graphs.standard.items():  # an effect may carry its own mean
        if structure.graphs.value(rv) in behind:
            behind |= set(values_behind(form.value))
    for rv in structure.roles.parameters:
        found[structure.parameters.slices[str(rv.name)]] |= structure.graphs.value(rv) in behind
    return found


class _Parts(NamedTuple):
    distribution: Variable
    observed: Variable
    frequencies: Variable | None


def _find(structure: Structure) -> dict[str, Response]:
    graphs, numbers, found = structure.graphs, Tracer(structure.data), {}
    for target in structure.roles.likelihood:
        if target in structure.model.observed_RVs:
            parts, y = _of_observed(graphs, target), observed(structure, target)
        elif recognised := _of_potential(graphs, target):
            parts, y = recognised, np.asarray(numbers(recognised.observed))
        else:
            continue
        name, weights = str(target.name), None
        if parts.frequencies is not None:
            y, weights = np.broadcast_arrays(y, np.asarray(numbers(parts.frequencies), float))
        means = _means(graphs, name, parts.distribution)
        found[name] = Response(name, *parts, y, weights, *means, structure.tracer)
    return found


def _means(graphs: Graphs, name: str, rv: Variable) -> tuple[Any, Any, bool]:
    def derive() -> list[Variable]:
        if (found := mean_of(rv)) is None:
            return []
        return [*graphs.over_values(found[:2]), pt.constant(found.is_probability)]

    kept: Any = graphs.kept(("mean", name), derive)
    return (kept[0], kept[1], bool(kept[2].data)) if kept else (None, None, False)


def _of_observed(graphs: Graphs, rv: Variable) -> _Parts:
    if isinstance(rv.owner.op, WeightedRV):
        inner, weights = distribution(rv)[1]
        return _Parts(inner, graphs.value(rv), weights)
    return _Parts(rv, graphs.value(rv), None)


def _of_potential(graphs: Graphs, potential: Variable) -> _Parts | None:
    """The parts of ``pm.logp(dist, y)``, which may be multiplied by data and summed."""
    x, free = potential, set(graphs.model.basic_RVs)
    while x.owner and (isinstance(x.owner.op, Sum) or isinstance(scalar_op(x), ps.Identity)):
        x = x.owner.inputs[0]
    weights = None
    if isinstance(scalar_op(x), ps.Mul) and len(x.owner.inputs) == 2:
        weights, x = sorted(x.owner.inputs, key=lambda i: not free.isdisjoint(ancestors([i])))
    for op in _IN_POTENTIALS:
        pattern, blanks = _log_density(op)
        if found := match([pattern], [bare(x)], blanks):
            y, *arguments = found
            is_given = free.isdisjoint(ancestors([y] if weights is None else [y, weights]))
            rv = op.make_node(pt.random.shared_rng(seed=None), y.shape, *arguments).outputs[-1]
            return _Parts(rv, y, weights) if is_given and y.ndim >= x.ndim else None
    return None


@cache
def _log_density(op: Any) -> tuple[Variable, list[Variable]]:
    """PyMC's log density over blanks for the value and the arguments."""
    y, arguments = (
        pt.vector(dtype=op.dtype.replace("floatX", "float64")),
        [pt.dvector() for _ in op.ndims_params],
    )
    rv = op.make_node(pt.random.shared_rng(seed=None), None, *arguments).outputs[-1]
    return pm.logp(rv, y), [y, *arguments]
