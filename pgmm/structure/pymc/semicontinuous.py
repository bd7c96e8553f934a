"""Two PyMC distributions that are continuous but for a mass at the ends of their range."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param


class _SemicontinuousRV(SymbolicRandomVariable):
    """Its inputs are a generator, a size, and parameters with one number for each row."""

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        raise NotImplementedError

    @staticmethod
    def mean(*parameters: Any) -> TensorVariable:
        raise NotImplementedError

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> Any:
        inputs = [normalize_rng_param(rng), normalize_size_param(size)]
        inputs += map(pt.as_tensor, parameters)
        rng, size, *own = inner = [x.type() for x in inputs]
        if rv_size_is_none(size):
            size = implicit_size_from_params(*own, ndims_params=[0] * len(own))
        return cls(inputs=inner, outputs=list(cls.draw(rng, size, *own)))(*inputs)


class _Semicontinuous(Distribution):
    @staticmethod
    def support_point(rv: Any, size: Any, *parameters: Any) -> TensorVariable:
        return pt.full_like(rv, rv.owner.op.mean(*parameters))


class TweedieRV(_SemicontinuousRV):
    name = "tweedie"
    extended_signature = "[rng],[size],(),(),()->[rng],()"
    _print_name = ("Tweedie", "\\operatorname{Tweedie}")

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        mu, phi, power = parameters
        rate, shape = mu ** (2 - power) / (phi * (2 - power)), (2 - power) / (power - 1)
        rng, count = pt.random.poisson(rate, size=size, rng=rng, return_next_rng=True)
        scale = phi * (power - 1) * mu ** (power - 1)
        return pt.random.gamma(count * shape, scale=scale, rng=rng, return_next_rng=True)

    @staticmethod
    def mean(*parameters: Any) -> TensorVariable:
        return parameters[0]


class Tweedie(_Semicontinuous):
    """Amounts that may be exactly zero: the sum of a Poisson number of gamma variables.

    The mean is ``mu``, and the variance is ``phi * mu**power``.

    Parameters
    ----------
    mu, phi : tensor_like of float
        Positive.
    power : tensor_like of float
        Between 1 and 2, where the distribution tends to a scaled Poisson and to a gamma.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     mu, power = pm.Exponential("mu", 1), pm.Uniform("power", 1, 2)
    ...     rain = Tweedie("rain", mu=mu, phi=1.5, power=power, observed=[0, 2.3, 0, 0.4])
    >>> model.observed_RVs
    [rain]
    """

    rv_type = TweedieRV
    rv_op = TweedieRV.rv_op

    @classmethod
    def dist(cls, mu: Any, phi: Any, power: Any, **kwargs: Any) -> TensorVariable:
        return super().dist([mu, phi, power], **kwargs)

    @staticmethod
    def logp(value: Any, mu: Any, phi: Any, power: Any) -> TensorVariable:
        from pgmm.structure.pymc.wright import log_wright  # it imports Numba, which is slow

        # The branch that is not taken must stay finite, for the sake of its derivatives.
        is_positive = value > 0
        log_y, log_mu = pt.log(pt.switch(is_positive, value, 1)), pt.log(mu)
        shape = (2 - power) / (power - 1)
        x = shape * (log_y - pt.log(power - 1)) - pt.log(2 - power) - (1 + shape) * pt.log(phi)
        series = pt.switch(is_positive, log_wright(x, shape) - log_y, 0)
        events = pt.exp((2 - power) * log_mu) / (2 - power)
        sizes = value * pt.exp((1 - power) * log_mu) / (power - 1)
        density = pt.switch(value < 0, -np.inf, series - (events + sizes) / phi)
        conditions = mu > 0, phi > 0, power > 1, power < 2
        return check_parameters(density, *conditions, msg="mu > 0, phi > 0, 1 < power < 2")


class OrderedBetaRV(_SemicontinuousRV):
    name = "ordered_beta"
    extended_signature = "[rng],[size],(),(),(),()->[rng],()"
    _print_name = ("OrderedBeta", "\\operatorname{OrderedBeta}")

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        eta, low, high, phi = parameters
        rng, latent = pt.random.logistic(eta, 1.0, size=size, rng=rng, return_next_rng=True)
        shapes = phi * pt.sigmoid(eta), phi * pt.sigmoid(-eta)
        rng, share = pt.random.beta(*shapes, size=size, rng=rng, return_next_rng=True)
        # A share that rounds to 0 or 1 would be taken for one of the ends.
        limits = np.finfo(share.dtype)
        share = pt.clip(share, limits.tiny, 1 - limits.epsneg)
        return rng, pt.switch(latent < low, 0, pt.switch(latent > high, 1, share))

    @staticmethod
    def mean(*parameters: Any) -> TensorVariable:
        eta, low, high, _ = parameters
        one = pt.sigmoid(eta - high)
        return one + (pt.sigmoid(eta - low) - one) * pt.sigmoid(eta)


class OrderedBeta(_Semicontinuous):
    """Proportions that may be exactly 0 or 1 (Kubinec, Political Analysis 31, 2023).

    An ordered logit with the predictor ``eta`` chooses between 0, a value between, and 1. A value
    between has a beta distribution with the mean ``sigmoid(eta)`` and the precision ``phi``.

    Parameters
    ----------
    eta : tensor_like of float
    cutpoints : tensor_like of float
        Two, in rising order, along the last axis.
    phi : tensor_like of float
        Positive.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     eta = pm.Normal("eta")
    ...     cover = OrderedBeta("cover", eta=eta, cutpoints=[-2, 2], phi=5, observed=[0, 0.3, 1])
    >>> model.observed_RVs
    [cover]
    """

    rv_type = OrderedBetaRV
    rv_op = OrderedBetaRV.rv_op

    @classmethod
    def dist(cls, eta: Any, cutpoints: Any, phi: Any, **kwargs: Any) -> TensorVariable:
        cutpoints = pt.as_tensor(cutpoints)
        if cutpoints.type.shape[-1:] not in ((2,), (None,)):
            raise ValueError("OrderedBeta takes two cutpoints: one above 0, and one below 1.")
        return super().dist([eta, cutpoints[..., 0], cutpoints[..., 1], phi], **kwargs)

    @staticmethod
    def logp(value: Any, eta: Any, low: Any, high: Any, phi: Any) -> TensorVariable:
        is_zero, is_one = pt.eq(value, 0), pt.eq(value, 1)
        above_zero, below_one = -pt.softplus(low - eta), -pt.softplus(eta - high)
        beta = pm.Beta.dist(phi * pt.sigmoid(eta), phi * pt.sigmoid(-eta))
        # The branch that is not taken must stay finite, for the sake of its derivatives.
        share = pm.logp(beta, pt.switch(is_zero | is_one, 0.5, value), warn_rvs=False)
        between = above_zero + below_one + pt.log1mexp(low - high) + share
        ends = pt.switch(is_zero, above_zero + low - eta, below_one + eta - high)
        density = pt.switch(is_zero | is_one, ends, between)
        return check_parameters(density, low < high, msg="the cutpoints must rise")
