"""The mean of a response and its linear predictor, found in the model's graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor

from pgmm.algebra.calculus import is_affine
from pgmm.inference.simulate import numbers
from pgmm.structure.arrays import Traced, has_effects, is_data
from pgmm.structure.checks import observed
from pgmm.structure.errors import StructureError
from pgmm.structure.roles import distribution, quote, untransposed
from pgmm.structure.structure import Structure
from pgmm.structure.trace import Tracer

_PROBABILITIES = ("bernoulli", "binomial", "categorical")


@dataclass(frozen=True)
class Link:
    """Graphs over the value variables.

    Attributes
    ----------
    mean
        For a binomial it is the probability, and for a categorical that of each level.
    predictor
        The one array, linear in the effects, through which they reach the mean. It may not exist.
    """

    name: str
    family: str | None
    mean: Variable
    predictor: Variable | None

    @property
    def is_probability(self) -> bool:
        return self.family in _PROBABILITIES

    def inverse(
        self, structure: Structure, data: dict[Variable, Any], theta: np.ndarray, eta: np.ndarray
    ) -> np.ndarray:
        """The mean where the predictor is ``eta``."""
        tracer = numbers(structure, theta, data)
        assert self.predictor is not None
        tracer.known[self.predictor] = eta
        return np.asarray(tracer(self.mean), float)


def is_linear(x: Traced) -> bool:
    return all(is_affine(piece, "effect") for piece in getattr(x, "pieces", ()))


def find_link(structure: Structure, name: str | None = None) -> Link:
    """That of the response, or of the observed variable or Deterministic called ``name``."""
    model, graphs = structure.model, structure.graphs
    formula, responses = structure.formula, [x.name for x in model.observed_RVs]
    if formula and name in (None, structure.roles.likelihood[0].name):
        mean, predictor = graphs.over_values([formula.mean, formula.predictor])
        family = distribution(formula.response)[0]
        return Link(str(structure.roles.likelihood[0].name), family, mean, predictor)
    choices = [*responses, *(x.name for x in model.deterministics if x.name in structure.named)]
    if name is None and len(responses) == 1:
        name = responses[0]
    if name is None or name not in choices:
        offer = f"one of {quote(choices)}" if choices else "a pm.Deterministic, once there is one"
        raise StructureError(f"Say what to predict: var_name must name {offer}.")
    variable, family = model[name], None
    if name in responses:
        size, rv = observed(structure, variable).size, _as_tensor(variable)
        variable, family = _mean(rv, name), distribution(rv)[0]
        has_gaps = f"{name.removesuffix('_observed')}_unobserved" in model.named_vars
        if has_gaps and isinstance(getattr(variable.owner, "op", None), AdvancedSubtensor):
            variable = variable.owner.inputs[0]  # the rows with no response are predicted too
            size = structure.trace(variable).size
    else:
        size = structure.named[name].size
    (mean,) = graphs.over_values([variable])
    return Link(name, family, mean, _predictor(structure.tracer(), mean, size))


def _as_tensor(rv: Variable) -> Variable:
    """A distribution of ``pymc.dims`` as an ordinary one."""
    if not hasattr(rv.type, "dims"):
        return rv
    arguments: list[Any] = distribution(rv)[1]
    dims = [dim for dim in rv.type.dims if any(dim in x.type.dims for x in arguments)]
    aligned = [
        x.expand_dims([dim for dim in dims if dim not in x.type.dims]).transpose(*dims, ...).values
        for x in arguments
    ]
    node = untransposed(rv).owner
    return node.op.core_op.make_node(node.inputs[0], None, *aligned).outputs[-1]


def _mean(rv: Variable, name: str) -> Any:
    """The mean without the response's own shape, which new data need not have."""
    op, (family, arguments) = rv.owner.op, distribution(rv)
    if family in _PROBABILITIES or isinstance(op, DiracDeltaRV):
        return rv.owner.inputs[-1]
    if isinstance(op, MixtureRV) and len(rv.owner.inputs) > 3:
        _, weights, *parts = rv.owner.inputs
        return sum(weights[..., k] * _mean(part, name) for k, part in enumerate(parts))
    if isinstance(op, RandomVariable):
        rv = op.make_node(rv.owner.inputs[0], None, *arguments).outputs[rv.index]
    try:
        return pymc_mean(rv)
    except (NotImplementedError, UndefinedMomentException):
        raise StructureError(
            f"PyMC knows no mean for the distribution of {name!r}. Record what to predict as a "
            "pm.Deterministic, and name it in var_name=."
        ) from None


def _predictor(tracer: Tracer, mean: Variable, size: int) -> Variable | None:
    """The last array that is linear in the effects and has one element for each row."""
    found, seen, pending = [], set(), [(mean, False)]
    while pending:
        x, in_erf = pending.pop()
        if x in seen or not has_effects(traced := tracer(x)):
            continue
        seen.add(x)
        op = getattr(x.owner, "op", None)
        scalar = getattr(op, "scalar_op", None)
        # The normal distribution function is written erfc(-eta / sqrt(2)) / 2.
        rescales = in_erf and isinstance(scalar, ps.Neg | ps.Mul | ps.TrueDiv)
        rescales = rescales and sum(not is_data(tracer(i)) for i in x.owner.inputs) == 1
        is_last = not rescales and not isinstance(op, DimShuffle)
        if is_last and is_linear(traced) and traced.size == size:
            found.append(x)
        elif x.owner is None:
            return None
        elif type(op).__name__ not in ("Shape", "Shape_i"):
            pending += [
                (i, rescales or isinstance(scalar, ps.Erf | ps.Erfc)) for i in x.owner.inputs
            ]
    return found[0] if len(found) == 1 else None
