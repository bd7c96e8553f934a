"""What is to be predicted: a response's mean or a Deterministic, with its linear predictor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.subtensor import AdvancedSubtensor
from scipy.special import expit, ndtr, softmax

from pgmm.inference.simulate import numbers
from pgmm.models.families.family import BINARY, LINKS
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.responses.predictors import find_predictor, values_behind
from pgmm.structure.responses.response import responses
from pgmm.structure.structure import Structure

_MAX_NODES = 400
_RARE = 4.0  # sds, beyond which effects are too rare to move an average

INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "logit": expit,
    "probit": ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
    "identity": np.asarray,
    "inverse": lambda eta: 1 / np.maximum(eta, 0),  # past its pole, a mean has no end
}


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

    def inverse_or_none(self, structure: Structure, eta: np.ndarray) -> np.ndarray | None:
        """The same at arbitrary parameters, if it has the predictor's shape and needs no more."""
        if not _is_through(structure, self.mean, self.predictor):
            return None
        mean = self.inverse(structure, structure.data, structure.generic_theta, eta)
        return mean if mean.shape[: eta.ndim] == eta.shape else None


@dataclass(frozen=True)
class InverseLink:
    """From the linear predictors of some rows to their means."""

    link: Link
    structure: Structure
    data: dict[Variable, Any]
    nodes: np.ndarray
    weights: np.ndarray

    @classmethod
    def near(
        cls,
        link: Link,
        structure: Structure,
        data: dict[Variable, Any],
        theta: np.ndarray,
        eta: np.ndarray,
        variance: np.ndarray,
    ) -> InverseLink:
        """With a trapezoid rule for predictors like these. It suits any width of the link."""
        if not (widest := float(np.sqrt(variance.max()))):
            return cls(link, structure, data, np.zeros(1), np.ones(1))
        reach = 6.5 + min(widest, 6) * (not link.is_probability)  # exp(eta) leans upward
        nodes = np.linspace(-reach, reach, int(min(2 * reach * max(widest, 1) / 0.8, _MAX_NODES)))
        found = cls(link, structure, data, nodes, softmax(-(nodes**2) / 2))
        if link.family == "gamma" and (found(theta, eta - _RARE * np.sqrt(variance)) < 0).any():
            raise ValueError(
                f"The mean of {link.name!r} over new clusters does not exist: under its link, "
                "some of their effects give an infinite or a negative one. Use cluster='zero', "
                "or the log link."
            )
        return found

    def __call__(self, theta: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return self.link.inverse(self.structure, self.data, theta, eta)

    def average(self, theta: np.ndarray, eta: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The mean if each linear predictor is normal, with this mean and variance."""
        sd, rule = np.sqrt(variance), zip(self.nodes, self.weights, strict=True)
        return np.asarray(sum(weight * self(theta, eta + node * sd) for node, weight in rule))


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
    has_inverse = _is_through(structure, mean, predictor)
    return Link(str(name), family, mean, predictor, has_inverse, is_probability)


def _is_through(structure: Structure, mean: Variable, predictor: Variable | None) -> bool:
    """Whether the effects reach the mean through this predictor alone."""
    others = set(values_behind(mean, [predictor])) if predictor is not None else set()
    effects = map(structure.graphs.value, structure.roles.effects)
    return predictor in others and (others - {predictor}).isdisjoint(effects)


def name_of_link(structure: Structure, link: Link) -> str | None:
    """Which of the usual links sets the response's location, however the model spells it."""
    response = responses(structure).get(link.name)
    if response is None or response.predictor is None or response.location is None:
        return None
    shape = structure.tracer()(response.predictor).shape
    eta = np.linspace(0.1, 2, int(np.prod(shape))).reshape(shape)
    own = replace(link, mean=response.location, predictor=response.predictor)
    if (location := own.inverse_or_none(structure, eta)) is None:
        return None
    if link.family == "categorical":  # the lowest level has the probability F(cutpoint - eta)
        with np.errstate(all="ignore"):
            gaps = {name: LINKS[name].forward(location[..., 0]) + eta for name in BINARY}
        return next((name for name, gap in gaps.items() if np.ptp(gap) < 1e-6), None)
    found = (name for name, inverse in INVERSES.items() if np.allclose(location, inverse(eta)))
    return next(found, None) if location.shape == shape else None


def _predictor_of(structure: Structure, mean: Variable) -> Variable | None:
    tracer = structure.tracer()
    return find_predictor(tracer, mean, tracer(mean).shape)
