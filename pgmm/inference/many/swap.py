"""Put other observed values into a model that has been read."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pgmm.inference.simulate import holder_of
from pgmm.models import formula_of
from pgmm.structure.errors import DataError, StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.reading import bind
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.tracer import Tracer
from pgmm.structure.variables import Vector


class Swap:
    """A *response* is one flat array: the values of all observed variables, end to end.

    Attributes
    ----------
    holders
        By name, the variable from which the likelihood reads each of them.
    own
        The model's own response.
    is_discrete
        Whether each of its rows must be a whole number.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure, found = structure, responses(structure)
        read = set(ancestors(structure.graphs.likelihood))
        self.holders = {name: holder_of(x.observed, read) for name, x in found.items()}
        if not self.holders:
            raise StructureError(
                f"{quote(structure.roles.likelihood)} is a Potential, so the model has no observed "
                "values to replace. Declare the response as an observed variable."
            )
        numbers = Tracer(structure.data)
        self._values = {name: np.asarray(numbers(x)) for name, x in self.holders.items()}
        self.layout = Vector({name: x.shape for name, x in self._values.items()})
        self.own = np.concatenate([x.ravel() for x in self._values.values()]).astype(float)
        self._supported = np.inf, -np.inf  # a range of values that every row is known to allow
        self.is_discrete = np.zeros(self.layout.size, bool)
        for name, rows in self.layout.slices.items():
            self.is_discrete[rows] = np.dtype(found[name].distribution.dtype).kind != "f"

    def flatten(self, data: dict[Variable, np.ndarray]) -> np.ndarray:
        """The response that these data hold."""
        return np.concatenate([np.ravel(data[x]) for x in self.holders.values()]).astype(float)

    def data(self, response: np.ndarray) -> dict[Variable, np.ndarray]:
        """The model's data with this response. A missing value gives way to the model's own."""
        data = dict(self.structure.data)
        for name, values in self.layout.split(self.filled(response)).items():
            is_whole = self._values[name].dtype.kind != "f" and not (values % 1).any()
            data[self.holders[name]] = values.astype(np.int64) if is_whole else values
        return data

    def filled(self, response: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(response), self.own, response)

    def bind(self, response: np.ndarray) -> Structure:
        """The structure with this response, and without the rows in which it is missing."""
        graphs, data = self.structure.graphs, self.data(response)
        is_present = ~np.isnan(response)
        if is_present.all():  # the model's own may hold some parameters still, as a null model does
            return replace(bind(graphs, data), aliased=self.structure.aliased)
        if not is_present.any():
            raise DataError("All of its values are missing.")
        graphs, model, formula = (
            copy(graphs),
            self.structure.model,
            formula_of(self.structure.model),
        )
        if formula:  # which knows all the data that have rows
            for container in map(model.__getitem__, formula.containers.values()):
                data[container] = data[container][is_present]
            labelled = formula.of_rows(is_present)
            graphs.model = object.__new__(type(model))  # the same variables, with fewer labels
            vars(graphs.model).update(vars(model), formula=labelled)
            return bind(graphs, data)
        densities = dict(self._densities)
        for name, kept in self.layout.split(is_present).items():
            if not kept.all():
                if not self._is_by_row(name):
                    raise DataError(f"A part of the multivariate {name!r} is missing.")
                densities[name] = densities[name][np.nonzero(kept)]
        graphs.likelihood = list(densities.values())
        return bind(graphs, data)

    @cached_property
    def _densities(self) -> dict:
        names = (x.name for x in self.structure.roles.likelihood)
        return dict(zip(names, self.structure.graphs.likelihood, strict=True))

    def _is_by_row(self, name: str) -> bool:
        return self._densities[name].ndim == len(self.layout.shapes[name])

    def allows(self, value: float) -> bool:
        """Whether every row's support, which is a range, has this value. Most need no new trial."""
        low, high = self._supported
        if not low <= value <= high:
            if np.isnan(value) or self.is_outside(np.full(self.layout.size, value)).any():
                return False
            self._supported = min(low, value), max(high, value)
        return True

    def is_outside(self, response: np.ndarray) -> np.ndarray:
        """Which of its values have no density at the model's initial point."""
        structure, tracer = self.structure, self.structure.tracer()
        is_outside = np.isinf(response) | (self.is_discrete & (np.floor(response) < response))
        data = self.data(np.where(is_outside, np.nan, response))
        tracer.known.update({x: data[x] for x in self.holders.values()})
        for name, rows in self.layout.slices.items():
            if self._is_by_row(name):
                density = tracer(self._densities[name])
                values = structure.evaluate(density, structure.start, structure.effects_start)
                is_outside[rows] |= ~np.isfinite(values).ravel()
        return is_outside
