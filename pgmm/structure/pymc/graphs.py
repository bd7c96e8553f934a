"""The PyTensor graphs that pgmm needs from a model. None of them depends on the data's values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.transforms import LogTransform, ZeroSumTransform
from pymc.initial_point import make_initial_point_expression
from pytensor.assumptions import LOWER_TRIANGULAR, FactState
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.arguments import Effects
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.pymc.precisions import Structured, read_structured
from pgmm.structure.pymc.roles import find_roles
from pgmm.structure.pymc.templates import Templates


@dataclass(frozen=True)
class Standard:
    """An effect as a function of a variable whose prior has no location or scale.

    That form is smooth in the parameters down to a spread of zero, and the quadrature rules give
    the same values for either. An effect with another distribution stands for itself; then the
    variable is not ``is_standard``. If it has a sparse precision, ``structured`` tells of that.
    """

    variable: Variable
    value: Variable
    log_density: Variable
    log_jacobian: Variable  # of value in variable, summed
    is_standard: bool = True
    structured: Structured | None = None


class Graphs:
    """Graphs over the value variables, which hold PyMC's unconstrained values.

    ``data`` is what the model's containers held when it was read.
    """

    def __init__(self, model: pm.Model, effects: Effects = None) -> None:
        self.model, self._templates = model, Templates(model)
        self.roles = find_roles(model, effects, self._templates.shelf)
        self._dims = any(hasattr(x.type, "dims") for x in model.named_vars.values())
        self.kind = self._templates.kind
        self.data = {
            x: x.get_value(borrow=True)
            for x in self._templates.shared
            if not isinstance(x.type, RandomType)
        }

    def value(self, rv: Variable) -> Variable:
        return self.model.rvs_to_values[rv]

    def kept(self, name: Hashable, derive: Callable[[], list[Variable]]) -> list[Variable]:
        """What ``derive`` gives, which is derived once for all models that differ only in data."""
        return self._templates.get(name, derive)

    def over_values(self, graphs: Sequence[Variable]) -> list[Variable]:
        """The graphs with each random variable replaced by its value."""
        return self.as_tensors(self.model.replace_rvs_by_values(list(graphs)))

    def as_tensors(self, graphs: Sequence[Variable]) -> list[Variable]:
        """The graphs without the named-dimension operations of ``pymc.dims``."""
        if not self._dims:
            return list(graphs)
        tensors = [g.values if hasattr(g.type, "dims") else g for g in graphs]
        return list(rewrite_graph(tensors, include=("lower_xtensor",), clone=True))

    def _logp(self, variables: Sequence[Variable]) -> list[Variable]:
        def derive() -> list[Variable]:
            return self.as_tensors(self.model.logp(list(variables), sum=False)) if variables else []

        return self._templates.get(("logp", *(x.name for x in variables)), derive)

    @cached_property
    def likelihood(self) -> list[Variable]:
        return self._logp(self.roles.likelihood)

    @cached_property
    def effect_priors(self) -> list[Variable]:
        return self._logp(self.roles.effects)

    @cached_property
    def prior(self) -> list[Variable]:
        """The parameters' priors with their Jacobians, and the Potentials free of effects."""
        potentials = [p for p in self.model.potentials if p not in self.roles.likelihood]
        return self._logp([*self.roles.parameters, *potentials])

    @cached_property
    def start(self) -> dict[Variable, Variable]:
        """PyMC's initial point, by random variable."""
        model = self.model
        free = [rv for rv in model.free_RVs if rv not in self.roles.unobserved]

        def derive() -> list[Variable]:
            graphs = make_initial_point_expression(
                free_rvs=free,
                rvs_to_transforms=model.rvs_to_transforms,
                initval_strategies=model.rvs_to_initial_values,
                return_transformed=True,
            )
            return self.as_tensors(graphs)

        return dict(zip(free, self._templates.get("start", derive), strict=True))

    @cached_property
    def named(self) -> dict[str, Variable]:
        """The parameters, the effects and the Deterministics, on their natural scale."""
        variables = [*self.roles.parameters, *self.roles.effects, *self.model.deterministics]
        names = [x.name for x in variables]
        graphs = self._templates.get(("named", *names), lambda: self.over_values(variables))
        return dict(zip(names, graphs, strict=True))

    @cached_property
    def forward(self) -> dict[Variable, tuple[Variable, Variable]]:
        """For each parameter, a natural value and its unconstrained value."""
        pairs = {}
        for rv in self.roles.parameters:
            natural, transform = rv.type(), self.model.rvs_to_transforms[rv]
            graph = transform.forward(natural, *rv.owner.inputs) if transform else natural
            pairs[rv] = natural, self.over_values([graph])[0]
        return pairs

    @cached_property
    def standard(self) -> dict[Variable, Standard]:
        return {rv: self._standard(rv) for rv in self.roles.effects}

    def _standard(self, rv: Variable) -> Standard:
        value, transform = self.value(rv), self.model.rvs_to_transforms[rv]
        if found := read_structured(rv, z := value.type(), transform):
            return self._with_precision(z, found)

        def derive() -> list[Variable]:
            parts = _standardise(rv, z, transform)
            return [z, *self.over_values(parts)] if parts else []

        if parts := self._templates.get(("standard", rv.name), derive):
            variable, own, log_density, log_jacobian = parts
            return Standard(variable, own, log_density, log_jacobian)
        prior = self.effect_priors[self.roles.effects.index(rv)]
        return Standard(value, value, prior, pt.zeros(()), is_standard=False)

    def _with_precision(self, z: Variable, found: Structured) -> Standard:
        from pgmm.precision.distribution import standard_log_density  # which imports Numba

        given = found.value, found.log_jacobian, found.remainder, *found.parameters
        value, log_jacobian, remainder, *scalars = self.over_values(list(map(pt.as_tensor, given)))
        found = replace(found, parameters=scalars, remainder=remainder)
        density = standard_log_density(found.precision, z, scalars, found.axis).sum() + remainder
        return Standard(z, value, density, log_jacobian, z not in ancestors([remainder]), found)


def _standardise(rv: Variable, z: Variable, transform: Any) -> list[Variable] | None:
    name, arguments = distribution(rv)
    if hasattr(z.type, "dims"):
        if name != "normal" or transform:
            return None
        location, scale = arguments
        spread = (scale + 0 * z).values
        value = (location + scale * z).transpose(*z.type.dims)
        return [value, -0.5 * z.values**2 - HALF_LOG_2PI, pt.log(spread).sum()]
    normal = -0.5 * z**2 - HALF_LOG_2PI
    # These two are normal on the unconstrained scale.
    if name == "lognormal" and isinstance(transform, LogTransform):
        name = "normal"
    elif isinstance(rv.owner.op, ZeroSumNormalRV) and isinstance(transform, ZeroSumTransform):
        *_, sigma, _ = rv.owner.inputs
        name, arguments = "normal", [pt.zeros(()), sigma]
    elif transform:
        return None
    if name == "normal" or name == "t":
        *shape, location, scale = arguments
        density = pm.logp(pm.StudentT.dist(nu=shape[0], sigma=1), z) if shape else normal
        return [location + scale * z, density, (pt.log(scale) + 0 * z).sum()]
    if name == "multivariate_normal":
        location, covariance = arguments
        value = location + (_cholesky_factor(covariance) @ z[..., None])[..., 0]
        # PyMC takes any square root for ``chol``, so the given one's diagonal will not do.
        diagonal = pt.diagonal(pt.linalg.cholesky(covariance), axis1=-2, axis2=-1)
        return [value, normal, (pt.log(diagonal) + 0 * z).sum()]
    return None


def _cholesky_factor(covariance: Variable) -> Variable:
    """The factor that was given as ``chol=``, if one was. Factoring its square loses digits."""
    square = covariance
    while square.owner and isinstance(square.owner.op, DimShuffle) and not square.owner.op.drop:
        square = square.owner.inputs[0]
    if square.owner and isinstance(getattr(square.owner.op, "core_op", square.owner.op), Dot):
        given, transposed = square.owner.inputs
        facts = dict(getattr(given.owner and given.owner.op, "assumptions", ()))
        is_lower = facts.get(LOWER_TRIANGULAR) is FactState.TRUE
        if is_lower and transposed.owner and transposed.owner.inputs == [given]:
            return given
    return pt.linalg.cholesky(covariance)
