"""What is to be predicted: a response's mean or a Deterministic, with its linear predictor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.subtensor import AdvancedSubtensor

from pgmm.inference.simulate import numbers
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.responses.predictors import find_predictor, values_behind
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class Link:
    """Graphs over the value variables.

    Attributes
    ----------
    mean
        For a binomial it is the probability, and for a categorical that of each level.
    predictor
        The mean's linear predictor. It may not exist.
    has_inverse
        Whether the effects reach the mean through that predictor alone.
    """

    name: str
    family: str | None
    mean: Variable
    predictor: Variable | None
    has_inverse: bool
    is_probability: bool

    def inverse(
        self, structure: Structure, data: dict[Variable, Any], theta: np.ndarray, eta: np.ndarray
    ) -> np.ndarray:
        """The mean where the predictor is ``eta``."""
        tracer = numbers(structure, theta, data)
        assert self.predictor is not None
        tracer.known[self.predictor] = eta
        return np.asarray(tracer(self.mean), float)


def find_link(structure: Structure, name: str | None = None) -> Link:
    """That of the response, or of the observed variable or Deterministic called ``name``."""
    model, graphs, known = structure.model, structure.graphs, responses(structure)
    if name is None and len(known) == 1:
        (name,) = known
    if name in known:
        response = known[str(name)]
        mean, family, is_probability = response.mean, response.family, response.is_probability
        if mean is None:
            raise StructureError(
                f"PyMC knows no mean for the distribution of {name!r}. Record what to predict as "
                "a pm.Deterministic, and name it in var_name=."
            )
        has_gaps = f"{response.name.removesuffix('_observed')}_unobserved" in model.named_vars
        if has_gaps and isinstance(getattr(mean.owner, "op", None), AdvancedSubtensor):
            mean = mean.owner.inputs[0]  # the rows with no response are predicted too
            predictor = _predictor_of(structure, mean)
        else:
            predictor = response.predictor
    else:
        derived = [x.name for x in model.deterministics if x.name in structure.named]
        if name not in derived:
            choices = [*known, *derived]
            offer = (
                f"one of {quote(choices)}" if choices else "a pm.Deterministic, once there is one"
            )
            raise StructureError(f"Say what to predict: var_name must name {offer}.")
        (mean,), family, is_probability = graphs.over_values([model[name]]), None, False
        predictor = _predictor_of(structure, mean)
    has_inverse = False
    if predictor is not None:
        others = set(values_behind(mean, [predictor]))
        effects = map(graphs.value, structure.roles.effects)
        has_inverse = predictor in others and (others - {predictor}).isdisjoint(effects)
    return Link(str(name), family, mean, predictor, has_inverse, is_probability)


def _predictor_of(structure: Structure, mean: Variable) -> Variable | None:
    tracer = structure.tracer()
    return find_predictor(tracer, mean, tracer(mean).shape)
