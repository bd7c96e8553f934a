"""New effects and responses from the user's own model, by NumPy and with nothing compiled."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.type_other import NoneConst

from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.pymc.matching import bare
from pgmm.structure.pymc.roles import quote
from pgmm.structure.responses.predictors import values_behind
from pgmm.structure.responses.response import Response, responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.operations import is_conversion
from pgmm.structure.tracing.tracer import Tracer

MAX_REPEATED = 20_000_000  # rows that frequency weights may stand for
_REDRAWS = 200  # of effects that leave a row no density


@dataclass(frozen=True)
class Replicate:
    """One simulated data set.

    Attributes
    ----------
    data
        For ``reading.bind(structure.graphs, data)``.
    responses
        By the observed variables' names.
    flat
        The true effects, as `Structure` lays them out.
    """

    structure: Structure
    theta: np.ndarray
    flat: np.ndarray
    responses: dict[str, np.ndarray]
    data: dict[Variable, np.ndarray]

    @cached_property
    def effects(self) -> dict[str, np.ndarray]:
        """The true effects on the user's scale, as in ``structure.user_effects``."""
        return self.structure.values(self.theta, self.flat, self.structure.user_effects)


class Simulator:
    """Built once for a structure, and called for each replicate.

    Parameters
    ----------
    refit
        Whether the replicates will be fitted. A row with a frequency weight is then drawn that
        many times, as rows of their own. Otherwise each row has one response.
    """

    def __init__(self, structure: Structure, refit: bool = True) -> None:
        self.structure, self.data = structure, dict(structure.data)
        graphs = structure.graphs
        found = responses(structure)
        if unknown := [x for x in structure.roles.likelihood if x.name not in found]:
            raise StructureError(
                f"{quote(unknown)} is a Potential, which cannot be simulated from. Declare the "
                "response as an observed variable."
            )
        if refit and any(response.weights is not None for response in found.values()):
            self.data |= _repeated(structure, *found.values())
        sources = {name: (x.distribution, x.observed) for name, x in found.items()}
        read = set(ancestors(graphs.likelihood))
        self._effects = {rv: self._effect(rv) for rv in graphs.roles.effects}
        self._responses = {
            name: (
                graphs.as_tensors([self._given_values(rv)])[0],
                holder_of(value, read) if refit else value,
            )
            for name, (rv, value) in sources.items()
        }
        for name, (graph, holder) in self._responses.items():
            if refit and holder in values_behind(graph):
                raise StructureError(
                    f"The distribution of {name!r} is computed from its own response, "
                    f"{holder.name!r}. Give that part, such as the trials, a pm.Data of its own."
                )
        drawn = [*self._effects.values(), *(graph for graph, _ in self._responses.values())]
        self._streams = [
            x for x in ancestors(drawn) if isinstance(x.type, RandomType) and x.owner is None
        ]

    def __call__(
        self, theta: np.ndarray, rng: np.random.Generator, effects: np.ndarray | None = None
    ) -> Replicate:
        """A replicate at ``theta``, with new effects or with the flat ``effects`` held."""
        tracer, flat = self._start(theta, rng, effects)
        try:
            return self._replicate(theta, tracer, flat)
        except ValueError:  # NumPy's, for an argument such as a negative mean
            if effects is not None:
                raise
        return self._replicate(theta, *self._start(theta, rng, self._possible(theta, rng, flat)))

    def _possible(
        self, theta: np.ndarray, rng: np.random.Generator, flat: np.ndarray
    ) -> np.ndarray:
        """The effects, drawn again where they leave a row no density, as by an identity link."""
        inputs = self.structure.inputs(theta)
        for _ in range(_REDRAWS):
            is_impossible = np.zeros(len(flat), bool)
            for term in (term for term in self.structure.terms if term.fields is None):
                rows = ~np.isfinite(term.log_density(inputs, flat))
                for effects in term.effects:
                    is_impossible[effects[rows]] = True
            if not is_impossible.any():
                return flat
            flat = np.where(is_impossible, self.effects(theta, rng), flat)
        raise ValueError(
            f"New effects nearly always give {quote(list(self._responses))} an impossible mean, "
            "such as a negative one. Use a link that cannot, such as the log."
        )

    def _replicate(self, theta: np.ndarray, tracer: Tracer, flat: np.ndarray) -> Replicate:
        drawn, data = {}, dict(self.data)
        for name, (graph, holder) in self._responses.items():
            drawn[name] = _draw(tracer, name, graph)
            data[holder] = tracer.known[holder] = drawn[name]
        return Replicate(self.structure, theta, flat, drawn, data)

    def effects(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """New flat effects alone."""
        return self._start(theta, rng, None)[1]

    def _start(
        self, theta: np.ndarray, rng: np.random.Generator, effects: np.ndarray | None
    ) -> tuple[Tracer, np.ndarray]:
        structure = self.structure
        tracer = numbers(structure, theta, self.data)
        # Each operation copies its generator, so a shared one would give them the same numbers.
        seeds = rng.integers(2**63, size=len(self._streams))
        tracer.known.update(zip(self._streams, map(np.random.default_rng, seeds), strict=True))
        flat = np.empty(structure.effects.size) if effects is None else np.asarray(effects, float)
        priors = {prior.name: prior for prior in structure.priors}
        for rv, graph in self._effects.items():
            name, form = str(rv.name), structure.graphs.standard[rv]
            at = structure.effects.slices[name]
            if effects is None and name in priors and form.is_standard:
                flat[priors[name].effects] = priors[name].draw(structure.inputs(theta), rng)
            elif effects is None:
                flat[at] = _draw(tracer, name, graph).ravel()
            value: Any = form.value
            if form.variable is not value:  # traced, since a singular covariance has no factor
                value = structure.evaluate(structure.unconstrained[name], theta, flat)
            tracer.known[structure.graphs.value(rv)] = value
            tracer.known[form.variable] = flat[at].reshape(structure.effects.shapes[name])
        return tracer, flat

    def _given_values(self, rv: Variable) -> Variable:
        """A draw of ``rv`` given the values of its parents."""
        inputs = self.structure.model.replace_rvs_by_values(rv.owner.inputs)
        if isinstance(rv.owner.op, CategoricalRV):  # whose own draw loops over the rows in Python
            _, size, p = inputs
            chance = pm.Uniform.dist(shape=p.shape[:-1] if size.type == NoneConst.type else size)
            return (chance[..., None] > p.cumsum(axis=-1)[..., :-1]).sum(axis=-1)
        return rv.owner.op.make_node(*inputs).outputs[rv.index]

    def _effect(self, rv: Variable) -> Variable:
        """A draw of the effect's part of the flat vector."""
        graphs, shape = self.structure.graphs, self.structure.effects.shapes[str(rv.name)]
        name, arguments = distribution(rv)
        if not graphs.standard[rv].is_standard:
            draw, transform = self._given_values(rv), graphs.model.rvs_to_transforms[rv]
            free = transform.forward(draw, *draw.owner.inputs) if transform else draw
            return graphs.as_tensors([free])[0]
        if name == "t":
            return pm.StudentT.dist(graphs.over_values(arguments[:1])[0], sigma=1, shape=shape)
        return pm.Normal.dist(shape=shape)


def numbers(structure: Structure, theta: np.ndarray, data: dict[Variable, Any]) -> Tracer:
    """A tracer in which the parameters are numbers."""
    raw = structure.parameters.split(structure.inputs.basis @ theta)
    values = map(structure.graphs.value, structure.roles.parameters)
    return Tracer(data | dict(zip(values, raw.values(), strict=True)))


def _draw(tracer: Tracer, name: str, graph: Variable) -> np.ndarray:
    try:
        return np.asarray(tracer(graph))
    except NotImplementedError as error:
        raise StructureError(
            f"{name!r} cannot be simulated from: its distribution has only a density. Give a "
            "pm.CustomDist the argument random= or dist=."
        ) from error


def holder_of(value: Variable, read: set[Variable]) -> Variable:
    """The variable from which the likelihood reads a response. Its graph holds copies of casts."""
    while value not in read:
        if not is_conversion(value):
            raise StructureError(
                "A response is computed from data in a way that cannot be replaced by simulated "
                "values. Compute it with NumPy, and pass the result as observed=."
            )
        value = value.owner.inputs[0]
    return value


def _repeated(
    structure: Structure, response: Response, *others: Response
) -> dict[Variable, np.ndarray]:
    """The data with each row as often as its weight says."""
    weights: Any = response.weights
    frequencies: Any = response.frequencies
    read = list(ancestors(structure.graphs.likelihood))
    indexed = {
        x.owner.inputs[0] for x in read if x.owner and isinstance(x.owner.op, AdvancedSubtensor)
    }
    arrays = {x: x.data for x in read if isinstance(x, Constant)} | structure.data
    by_row = [
        x
        for x in read
        if x not in indexed and np.shape(arrays.get(x, 0))[:1] == response.values.shape
    ]
    if others or bare(frequencies) not in by_row or not set(by_row) <= set(structure.data):
        raise StructureError(
            f"{response.name!r} has weights, so it cannot be simulated and fitted again unless its "
            "rows can be repeated. That needs a single response, with all that has a value in each "
            "row held in pm.Data."
        )
    if (weights % 1).any() or weights.sum() > MAX_REPEATED:
        raise StructureError(
            "Weights are frequencies, so data can be simulated and fitted again only if they are "
            f"whole numbers, with a sum of at most {MAX_REPEATED:,}."
        )
    rows = np.repeat(np.arange(len(weights)), weights.astype(int))
    data = {x: structure.data[x][rows] for x in by_row}
    return data | {bare(frequencies): np.ones_like(data[bare(frequencies)])}
