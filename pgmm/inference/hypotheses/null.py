"""A model without one of its variances."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.graph.replace import graph_replace

from pgmm.differences import jacobian
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.graphs import Graphs
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure

_NO_SLOPE = 5e-6  # a rate of change of a correlation that is only the differences' error


@dataclass(frozen=True)
class Null:
    """The free variable ``name``, or one ``component`` of it, stays at its mean."""

    label: str
    name: str
    component: int | None = None

    def graphs(self, structure: Structure) -> Graphs:
        graphs, rv = copy(structure.graphs), structure.model[self.name]
        form: Any = graphs.standard[rv]
        value: Any = graph_replace(form.value, {form.variable: 0 * form.variable})
        if self.component is not None:
            axis = structure.level_axis(self.name)
            kept = np.arange(structure.effects.shapes[self.name][1 - axis]) != self.component
            value += np.expand_dims(1.0 * kept, axis) * (form.value - value)
        graphs.standard = graphs.standard | {rv: replace(form, value=graphs.as_tensors([value])[0])}
        return graphs

    def held(self, reduced: Structure) -> Structure:
        """With the parameters that are now idle listed as aliased, which the search holds still."""
        inputs, used = reduced.inputs, set(reduced.aliased)
        read = [i for prior in reduced.priors if prior.name != self.name for i in prior.inputs]
        for term in (term for term in reduced.terms if term.source != self.name):
            for leaf in term.density.symbols:
                read += range(inputs.size)[term.inputs_of(leaf)]
        for i in read:
            if i < len(inputs.expressions):
                used |= {x.index for x in inputs.expressions[i].symbols}
            else:
                used.add(inputs.coordinates[i - len(inputs.expressions)])
        idle = [j for j in range(len(reduced.start)) if j not in used]
        if not idle:
            raise StructureError(
                f"{self.label!r} has no variance of its own to test. Give it an sd that nothing "
                "else shares."
            )
        return replace(reduced, aliased=(*reduced.aliased, *idle))

    def place(self, structure: Structure) -> int:
        """That of its first effect, in the flat vector."""
        at, shape = structure.effects.slices[self.name], structure.effects.shapes[self.name]
        if self.component is None:
            return at.start
        places = np.arange(at.start, at.stop).reshape(shape)
        return int(places.take(0, structure.level_axis(self.name))[self.component])

    def count(self, structure: Structure) -> int:
        """The parameters of one variance and its covariances."""
        return 1 if self.component is None else self._covariances(structure)

    def lost(self, full: Structure, reduced: Structure) -> int:
        """The number of parameters that vanish, which must be one variance and its covariances."""
        count = self.count(full)
        if (idle := len(reduced.aliased) - len(full.aliased)) > count:
            parts = [k for k, x in _nulls(full).items() if x.name == self.name and x != self]
            has_components = any("[" in part for part in parts)
            advice = f", or name one of {quote(parts)}" if has_components else ""
            raise StructureError(
                f"Without {self.label!r}, {idle} parameters vanish, and the test is for one "
                f"variance. Use kind='bootstrap'{advice}."
            )
        return count

    def _covariances(self, structure: Structure) -> int:
        """The free parameters in a group's covariance matrix, less those left without this row."""
        axis, at = structure.level_axis(self.name), structure.effects.slices[self.name]
        group = np.arange(at.start, at.stop).reshape(structure.effects.shapes[self.name])
        own = group.take(0, axis)
        # Each of one group's effects at one in turn, and last all at zero.
        units = 1.0 * (np.arange(structure.effects.size) == np.append(own, -1)[:, None])

        def covariance(theta: np.ndarray) -> np.ndarray:
            values = structure.evaluate(structure.named[self.name], theta, units).take(0, axis + 1)
            factor = values[:-1] - values[-1]
            return factor.T @ factor

        theta = structure.generic_theta
        sds = np.sqrt(covariance(theta).diagonal())
        rates = jacobian(lambda thetas: np.array([covariance(x) for x in thetas]), theta).T
        rates, kept = rates / sds / sds[:, None], np.arange(len(own)) != self.component
        whole, left = (
            np.linalg.matrix_rank(x.reshape(len(theta), -1), _NO_SLOPE)
            for x in (rates, rates[:, kept][:, :, kept])
        )
        return int(whole - left)


def find_null(structure: Structure, effect: str | None) -> Null:
    if not structure.effects.size:
        raise StructureError("The model has no random effect, so it has no variance to test.")
    nulls, free = _nulls(structure), list(structure.effects.shapes)
    effect = free[0] if effect is None and len(free) == 1 else effect
    if effect not in nulls:
        raise ValueError(f"effect must be one of {quote(nulls)}, not {effect!r}.")
    null = nulls[effect]
    form = structure.graphs.standard[structure.model[null.name]]
    if form.variable is form.value:
        raise StructureError(
            f"{null.name!r} is not normal or Student's t, so it has no scale that could be zero. "
            "Compare fit(model).log_marginal with that of a model without it."
        )
    return null


def _nulls(structure: Structure) -> dict[str, Null]:
    """By every name that they go by. A non-centred effect also has its Deterministic's."""
    nulls = {}
    for shown, (name, shape) in zip(
        structure.user_effects, structure.effects.shapes.items(), strict=True
    ):
        label = shown if shown in structure.named else name
        nulls[label] = nulls[name] = Null(label, name)
        if shown == name and len(shape) == 2:
            axis = 1 - structure.level_axis(name)
            labels = structure.labels.coords(structure.labels.dims(name, shape)[axis], shape[axis])
            nulls |= {f"{name}[{x}]": Null(f"{name}[{x}]", name, i) for i, x in enumerate(labels)}
    return nulls
