"""Three PyMC distributions that wrap another: with weights, with a hurdle, and without zeros.

Each is an ordinary observed variable to PyMC, and shows pgmm the distribution that it wraps.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import PoissonRV
from pytensor.tensor.random.utils import normalize_size_param


class _WrapperRV(SymbolicRandomVariable):
    """Its inputs are a generator, a size, the wrapped distribution and its own parameters."""

    @staticmethod
    def draw(rng: Any, wrapped: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        raise NotImplementedError

    @classmethod
    def rv_op(cls, wrapped: Any, *parameters: Any, size: Any = None, rng: Any = None) -> Any:
        size, parameters = normalize_size_param(size), tuple(map(pt.as_tensor, parameters))
        if not rv_size_is_none(size):
            wrapped = change_dist_size(wrapped, size)
        inputs = [normalize_rng_param(rng), size, wrapped, *parameters]
        inner = [x.type() for x in inputs]
        return cls(inputs=inner, outputs=list(cls.draw(inner[0], *inner[2:])))(*inputs)


class _Wrapper(Distribution):
    @classmethod
    def dist(cls, wrapped: Any, parameter: Any, **kwargs: Any) -> TensorVariable:
        return super().dist([wrapped, parameter], **kwargs)


class WeightedRV(_WrapperRV):
    name = "weighted"
    extended_signature = "[rng],[size],(),()->[rng],()"
    _print_name = ("Weighted", "\\operatorname{Weighted}")

    @staticmethod
    def draw(rng: Any, wrapped: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        unused, _ = pt.random.uniform(rng=rng, return_next_rng=True)  # PyMC wants it advanced
        return unused, wrapped.copy()


class Weighted(_Wrapper):
    """``Weighted(name, dist, frequencies)``: each row's log density is multiplied by its weight."""

    rv_type = WeightedRV
    rv_op = WeightedRV.rv_op

    @staticmethod
    def support_point(rv: Any, size: Any, wrapped: Any, weights: Any) -> TensorVariable:
        return support_point(wrapped)

    @staticmethod
    def logp(value: Any, wrapped: Any, weights: Any) -> TensorVariable:
        return weights * pm.logp(wrapped, value, warn_rvs=False)


class HurdleRV(_WrapperRV):
    name = "hurdle"
    extended_signature = "[rng],[size],(),()->[rng],()"
    _print_name = ("Hurdle", "\\operatorname{Hurdle}")

    @staticmethod
    def draw(rng: Any, wrapped: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        rng, chance = pt.random.uniform(size=wrapped.shape, rng=rng, return_next_rng=True)
        return rng, pt.switch(chance < parameters[0], 0, wrapped).astype(wrapped.dtype)


class Hurdle(_Wrapper):
    """``Hurdle(name, dist, p)``: zero with probability ``p``, or else a draw of positive ``dist``.

    PyMC's own hurdles are for four distributions only.
    """

    rv_type = HurdleRV
    rv_op = HurdleRV.rv_op

    @staticmethod
    def support_point(rv: Any, size: Any, wrapped: Any, p: Any) -> TensorVariable:
        return support_point(wrapped)

    @staticmethod
    def logp(value: Any, wrapped: Any, p: Any) -> TensorVariable:
        is_zero = pt.eq(value, 0)
        # The branch that is not taken must stay finite, for the sake of its derivatives.
        inside = pt.switch(is_zero, 0.5 if wrapped.dtype.startswith("float") else 1, value)
        positive = pt.log(1 - p) + pm.logp(wrapped, inside, warn_rvs=False)
        return pt.switch(is_zero, pt.log(p), positive)


class PositiveCountRV(_WrapperRV):
    name = "positive_count"
    extended_signature = "[rng],[size],(),(),()->[rng],()"
    _print_name = ("PositiveCount", "\\operatorname{PositiveCount}")

    @staticmethod
    def draw(rng: Any, wrapped: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        """See the count as events in unit time. Draw when the first comes, and then the rest."""
        mean, shape = parameters
        is_poisson = pt.isinf(shape)
        shape = pt.switch(is_poisson, 1.0, shape)
        log_none = pt.switch(is_poisson, -mean, -shape * pt.log1p(mean / shape))
        rng, chance = pt.random.uniform(size=wrapped.shape, rng=rng, return_next_rng=True)
        hazard = -pt.log1p(chance * pt.expm1(log_none))  # accumulated up to the first event
        first = pt.switch(is_poisson, hazard, shape * pt.expm1(hazard / shape)) / mean
        # A negative binomial's rate is a gamma variable, which that event tells of.
        scale = 1 / (shape / mean + first)
        rng, rate = pt.random.gamma(shape + 1, scale=scale, rng=rng, return_next_rng=True)
        expected = pt.switch(is_poisson, mean, rate) * pt.maximum(1 - first, 0)
        rng, rest = pt.random.poisson(expected, rng=rng, return_next_rng=True)
        return rng, 1 + rest


class PositiveCount(Distribution):
    """``PositiveCount(name, mu, alpha)``: a Poisson or, with ``alpha``, negative binomial above 0.

    ``pm.Truncated`` draws by rejection, which gives up where the mean is small.
    """

    rv_type = PositiveCountRV
    rv_op = PositiveCountRV.rv_op

    @classmethod
    def dist(cls, mu: Any, alpha: Any = None, **kwargs: Any) -> TensorVariable:
        if alpha is None:
            return super().dist([pm.Poisson.dist(mu), mu, np.inf], **kwargs)
        return super().dist([pm.NegativeBinomial.dist(mu, alpha), mu, alpha], **kwargs)

    @staticmethod
    def support_point(rv: Any, size: Any, wrapped: Any, *parameters: Any) -> TensorVariable:
        return 1 + support_point(wrapped)

    @staticmethod
    def logp(value: Any, wrapped: Any, mu: Any, alpha: Any) -> TensorVariable:
        density = pm.logp(wrapped, value, warn_rvs=False)
        return pt.switch(
            value > 0, density - pt.log1mexp(log_no_count(wrapped, mu, alpha)), -np.inf
        )


def log_no_count(wrapped: Any, mu: Any, alpha: Any) -> TensorVariable:
    """The log probability of the zero that a `PositiveCount` leaves out."""
    return -mu if isinstance(wrapped.owner.op, PoissonRV) else -alpha * pt.log1p(mu / alpha)
