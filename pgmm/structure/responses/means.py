"""The mean of a PyMC distribution, as a graph without the shape of any one data set."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import DiracDeltaRV, SymbolicRandomVariable
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.moments.means import mean as pymc_mean
from pymc.distributions.truncated import TruncatedRV
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.random.op import RandomVariable

from pgmm.structure.pymc.dependence import distribution, untransposed
from pgmm.structure.pymc.distributions import HurdleRV, PositiveCountRV, log_no_count
from pgmm.structure.pymc.matching import match
from pgmm.structure.pymc.semicontinuous import OrderedBetaRV, TweedieRV

# Where PyMC's arguments were computed from a mean m and another parameter a, the mean is m itself.
# Computing it back would lose digits, and would seem to depend on a.
_FROM_MEAN: dict[str | None, list[Callable[[Any, Any], Any]]] = {
    "negative_binomial": [
        lambda m, a: pm.NegativeBinomial.dist(mu=m, alpha=a),
        lambda m, a: pm.NegativeBinomial.dist(n=m / a, p=1 / (1 + a)),
    ],
    "gamma": [lambda m, a: pm.Gamma.dist(a, a / m), lambda m, a: pm.Gamma.dist(mu=m, sigma=a)],
    "beta": [
        lambda m, a: pm.Beta.dist(m * a, (1 - m) * a),
        lambda m, a: pm.Beta.dist(mu=m, sigma=a),
    ],
}


class Mean(NamedTuple):
    """``mean`` is that of the response: for counts out of trials, per trial.

    ``location`` is the parameter that a linear predictor sets. The two differ if zeros are added
    or removed, and for a lognormal, a Weibull or an ordered beta response.
    """

    mean: Any
    location: Any
    is_probability: bool = False


def mean_of(rv: Variable) -> Mean | None:
    """``None`` if PyMC knows none. That of a censored response is the one before censoring."""
    rv = _as_tensor(rv)
    op, (family, arguments) = rv.owner.op, distribution(rv)
    if family in ("bernoulli", "binomial", "categorical"):
        return Mean(arguments[-1], arguments[-1], is_probability=True)
    if family in ("beta", "betabinom", "beta_binomial"):
        *_, a, b = arguments
        share = _given_mean("beta", [a, b])
        share = a / (a + b) if share is None else share
        return Mean(share, share, is_probability=True)
    if (given := _given_mean(family, arguments)) is not None:
        return Mean(given, given)
    if isinstance(op, TweedieRV):
        return Mean(arguments[0], arguments[0])
    if isinstance(op, OrderedBetaRV):
        return Mean(op.mean(*arguments), pt.sigmoid(arguments[0]), is_probability=True)
    if isinstance(op, CensoredRV):
        return mean_of(arguments[0])
    if isinstance(op, PositiveCountRV):
        mu = arguments[1]
        return Mean(mu / -pt.expm1(log_no_count(*arguments)), mu)
    if isinstance(op, HurdleRV):
        inner = mean_of(arguments[0])
        return inner and inner._replace(mean=(1 - arguments[1]) * inner.mean)
    if isinstance(op, MixtureRV) and len(rv.owner.inputs) > 3:
        return _of_mixture(*rv.owner.inputs[1:])
    if isinstance(op, TruncatedRV):
        return _of_truncated(op, *rv.owner.inputs)
    if isinstance(op, SymbolicRandomVariable) and isinstance(op, _pymc_hurdle()):
        return _of_mixture(*rv.owner.inputs[1:])
    try:
        mean = arguments[0] if isinstance(op, DiracDeltaRV) else pymc_mean(_without_size(rv))
    except (NotImplementedError, UndefinedMomentException):
        return None
    location = {"lognormal": 0, "weibull": 1}.get(str(family))
    return Mean(mean, mean if location is None else arguments[location])


def trials_of(rv: Variable) -> Variable | None:
    """The trials of a binomial or a beta-binomial, with or without extra zeros."""
    family, arguments = distribution(rv)
    if isinstance(rv.owner.op, MixtureRV):
        return trials_of(rv.owner.inputs[-1])
    return arguments[0] if family in ("binomial", "betabinom", "beta_binomial") else None


def _of_mixture(weights: Any, *components: Variable) -> Mean | None:
    parts = list(filter(None, map(mean_of, components)))
    if len(parts) < len(components):
        return None
    mean = sum(weights[..., k] * part.mean for k, part in enumerate(parts))
    pairs = zip(components, parts, strict=True)
    main, *others = [part for x, part in pairs if not isinstance(x.owner.op, DiracDeltaRV)] or parts
    return Mean(mean, mean) if others else main._replace(mean=mean)


@cache
def _pymc_hurdle() -> type:
    return type(pm.HurdleGamma.dist(0.5, 1, 1).owner.op)


def _of_truncated(op: TruncatedRV, *inputs: Variable) -> Mean | None:
    """Only for a Poisson or a negative binomial without its zeros."""
    *own, lower, upper = inputs
    whole = op.base_rv_op.make_node(*own).outputs[-1]
    family, arguments = distribution(whole)
    ends = [
        get_underlying_scalar_constant_value(x, raise_not_constant=False) for x in (lower, upper)
    ]
    if family not in ("poisson", "negative_binomial") or ends != [1, np.inf]:
        return None
    mean = mean_of(whole)
    assert mean is not None
    log_zero = -arguments[0] if family == "poisson" else arguments[0] * pt.log(arguments[1])
    return Mean(mean.mean / -pt.expm1(log_zero), mean.mean)


def _given_mean(family: str | None, arguments: list[Variable]) -> Variable | None:
    for pattern, blanks in _patterns(family):
        if found := match(pattern, arguments, blanks):
            return found[0]
    return None


@cache
def _patterns(family: str | None) -> list[tuple[list[Variable], list[Variable]]]:
    blanks = [pt.dvector(), pt.dvector()]
    return [(distribution(make(*blanks))[1], blanks) for make in _FROM_MEAN.get(family, [])]


def _without_size(rv: Variable) -> Variable:
    op, arguments = rv.owner.op, distribution(rv)[1]
    if isinstance(op, RandomVariable):
        return op.make_node(rv.owner.inputs[0], None, *arguments).outputs[rv.index]
    is_sized = isinstance(op, SymbolicRandomVariable) and "[size]" in (op.extended_signature or "")
    return op.rv_op(*arguments) if is_sized and hasattr(op, "rv_op") else rv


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
