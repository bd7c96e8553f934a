"""The distributions of the default priors, and the user's own priors."""

from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size, rv_size_is_none
from pymc.distributions.transforms import Ordered, _default_transform
from pymc.logprob.transforms import Transform
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.utils import normalize_size_param

WIDTH = 2.5  # of the normal priors, in units
LOG_ROOT_2PI = 0.5 * np.log(2 * np.pi)


def in_double() -> Any:
    """A formula's data are in double precision, and PyMC's transforms fail on a mixed graph."""
    return pytensor.config.change_flags(floatX="float64")


class _Ordered(Ordered):
    """PyMC's transform, which would otherwise work in ``floatX``."""

    backward = in_double()(Ordered.backward)
    forward = in_double()(Ordered.forward)


class _EachAlone(Transform):
    """Lets one cutpoint go to infinity alone, as it must in an ordered beta without zeros or ones.

    The values between the ends keep the two in order.
    """

    name, ndim_supp = "arcsinh", 1

    def forward(self, value: Any, *inputs: Any) -> TensorVariable:
        return pt.arcsinh(value)

    def backward(self, value: Any, *inputs: Any) -> TensorVariable:
        return (pt.exp(value) - pt.exp(-value)) / 2

    def log_jac_det(self, value: Any, *inputs: Any) -> TensorVariable:
        return (pt.logaddexp(value, -value) - np.log(2)).sum(-1)


ordered, each_alone = _Ordered(), _EachAlone()


class _NormalImageRV(SymbolicRandomVariable):
    """A vector that is a function, `image`, of standard normal draws and two parameters."""

    @staticmethod
    def image(z: Any, start: Any, other: Any) -> TensorVariable:
        raise NotImplementedError

    @classmethod
    def rv_op(cls, start: Any, other: Any, *, size: Any = None, rng: Any = None) -> Any:
        start, other = pt.as_tensor(start), pt.as_tensor(other)
        inputs = [normalize_rng_param(rng), normalize_size_param(size), start, other]
        return cls._op(*(x.type for x in inputs))(*inputs)

    @classmethod
    @cache
    def _op(cls, *types: Any) -> Any:
        """Building the op takes longer than the rest of a small model."""
        rng, size, start, other = inputs = [kind() for kind in types]
        shape = start.shape if rv_size_is_none(size) else (*size, start.shape[-1])
        next_rng, z = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        return cls(inputs=inputs, outputs=[next_rng, cls.image(z, start, other)])


class _NormalImage(Continuous):
    @classmethod
    def dist(cls, start: Any, other: Any, **kwargs: Any) -> TensorVariable:
        return super().dist([start, other], **kwargs)


def _start(rv: Any, size: Any, start: Any, other: Any) -> TensorVariable:
    return start if rv_size_is_none(size) else pt.broadcast_to(start, (*size, start.shape[-1]))


class WhitenedNormalRV(_NormalImageRV):
    name = "whitened_normal"
    extended_signature = "[rng],[size],(p),(p,p)->[rng],(p)"
    _print_name = ("WhitenedNormal", "\\operatorname{WhitenedNormal}")

    @staticmethod
    def image(z: Any, start: Any, other: Any) -> TensorVariable:
        return start + pt.linalg.solve_triangular(other, z, lower=False, b_ndim=1)


class WhitenedNormal(_NormalImage):
    """``root @ (value - mean)`` is standard normal, for an upper triangular root.

    ``pm.MvNormal`` would factorise the covariance, which is singular in floating point when a
    covariate is far from zero.
    """

    rv_type = WhitenedNormalRV
    rv_op = WhitenedNormalRV.rv_op
    support_point = staticmethod(_start)

    @staticmethod
    def logp(value: Any, mean: Any, root: Any) -> TensorVariable:
        z = (root * (value - mean)[..., None, :]).sum(-1)
        return (pt.log(pt.diagonal(root, axis1=-2, axis2=-1)) - z**2 / 2 - LOG_ROOT_2PI).sum(-1)


class SortedNormalRV(_NormalImageRV):
    name = "sorted_normal"
    extended_signature = "[rng],[size],(k),()->[rng],(k)"
    _print_name = ("SortedNormal", "\\operatorname{SortedNormal}")

    @staticmethod
    def image(z: Any, start: Any, other: Any) -> TensorVariable:
        return start.mean(-1, keepdims=True) + other * pt.sort(z, axis=-1)


class SortedNormal(_NormalImage):
    """Independent normal draws with the mean of `start` and a given sd, in rising order."""

    rv_type = SortedNormalRV
    rv_op = SortedNormalRV.rv_op
    support_point = staticmethod(_start)

    @staticmethod
    def logp(value: Any, start: Any, sd: Any) -> TensorVariable:
        z = (value - start.mean(-1, keepdims=True)) / sd
        density = (-(z**2) / 2 - pt.log(sd) - LOG_ROOT_2PI).sum(-1)
        rising = (value[..., 1:] >= value[..., :-1]).all(-1)
        return pt.switch(rising, density + pt.gammaln(value.shape[-1] + 1.0), -np.inf)


_default_transform.register(SortedNormalRV, lambda op, rv: ordered)


def step_correlation(name: str, typical_gap: int) -> TensorVariable:
    """That of two times one step apart. It is uniform if most rows are.

    With months counted in days, a uniform prior would all but rule out any correlation between the
    rows, and a search would start where the likelihood is flat. So its mean is 1 - 1 / gap.
    """
    if typical_gap == 1:
        return pm.Uniform(name, -1, 1)
    inside = pm.distributions.transforms.Interval(-1, 1)
    return pm.CustomDist(name, 2.0 * typical_gap - 1, dist=_stretched_beta, transform=inside)


def _stretched_beta(alpha: Any, size: Any) -> TensorVariable:
    return 2 * pm.Beta.dist(alpha, 1, size=size) - 1


def adopt(name: str, prior: Any, shape: tuple[int, ...], outside: tuple[float, ...] = ()) -> Any:
    """A copy of the user's prior in the parameter's shape. It must have no density `outside`."""
    op = prior.owner.op if isinstance(prior, TensorVariable) and prior.owner else None
    if not isinstance(op, RandomVariable | SymbolicRandomVariable) or "float" not in prior.dtype:
        raise ValueError(
            f"The prior of {name!r} must be a continuous PyMC .dist(), like pm.HalfNormal.dist(1)."
        )
    given = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist()) if prior.ndim else ()
    if given not in ((), shape):
        raise ValueError(f"The prior of {name!r} has the shape {given}, but needs {shape}.")
    for value in outside:
        if np.isfinite(pm.logp(prior, np.full(given, value)).eval(mode="FAST_COMPILE")).any():
            raise ValueError(f"The prior of {name!r} allows {value:g}, which {name} cannot be.")
    return change_dist_size(prior, shape[: len(shape) - op.ndim_supp])
