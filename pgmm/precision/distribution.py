"""The PyMC distribution of effects with a precision."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pymc.pytensorf import normalize_rng_param
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param
from scipy import sparse
from scipy.linalg import LinAlgError

from pgmm.precision.base import Precision
from pgmm.precision.penalties import padded_rows

LOG_2PI = float(np.log(2 * np.pi))


class _PrecisionOp(Op):
    """Its first input holds a vector of the levels' values, or coordinates, in each column."""

    __props__ = ("precision",)

    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    def __str__(self) -> str:
        return type(self).__name__

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x).astype("float64") for x in inputs]
        return Apply(self, tensors, self.outputs_like(*tensors))

    def outputs_like(self, x: TensorVariable, *others: TensorVariable) -> list[TensorVariable]:
        return [pt.tensor(dtype="float64", shape=(None, x.type.shape[1]))]

    def run(self, *inputs: Any) -> list[np.ndarray]:
        raise NotImplementedError

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        for output, value in zip(outputs, self.run(*inputs), strict=True):
            output[0] = np.array(value, float, order="C")


class Coordinates(_PrecisionOp):
    def run(self, values: np.ndarray) -> list[np.ndarray]:
        return [self.precision.coordinates(values)]


class Draws(_PrecisionOp):
    """The levels' values, from standard normal noise."""

    def run(self, noise: np.ndarray, parameters: np.ndarray) -> list[np.ndarray]:
        z, basis = self.precision.at(parameters).correlate(noise), self.precision.basis
        return [z if basis is None else basis @ z]


class CoordinateLogDensity(_PrecisionOp):
    """That of each column of coordinates, then its gradients in them and in the parameters."""

    def outputs_like(self, x: TensorVariable, *others: TensorVariable) -> list[TensorVariable]:
        return [pt.dvector(), pt.dmatrix(), pt.dmatrix()]

    def run(self, z: np.ndarray, parameters: np.ndarray) -> list[np.ndarray]:
        copies = z.shape[1]
        try:
            here = self.precision.at(parameters)
        except LinAlgError:
            return [np.full(copies, -np.inf), 0 * z, np.zeros((len(parameters), copies))]
        pull = here.times(z)
        twice = here.log_pivots.sum() - len(z) * LOG_2PI - (z * pull).sum(axis=0)
        slopes = here.log_pivot_slopes.sum(axis=1)[:, None] - (z * here.slopes_times(z)).sum(axis=1)
        return [twice / 2, -pull, slopes / 2]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if not all(isinstance(x.type, DisconnectedType) for x in cotangents[1:]):
            return [grad_not_implemented(self, i, x) for i, x in enumerate(inputs)]
        slopes = outputs[1] * cotangents[0], outputs[2] @ cotangents[0]
        return [pt.specify_shape(g, x.type.shape) for g, x in zip(slopes, inputs, strict=True)]


class LogDensity(CoordinateLogDensity):
    """The same for the levels' values."""

    def run(self, values: np.ndarray, parameters: np.ndarray) -> list[np.ndarray]:
        each, gradient, slopes = super().run(self.precision.coordinates(values), parameters)
        return [each, self.precision.level_gradient(gradient), slopes]


def _tell_numba() -> None:
    """These ops call NumPy and LAPACK by design, so Numba's object mode needs no warning."""
    from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify

    @numba_funcify.register(_PrecisionOp)
    def _(op: Op, node: Apply, **options: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return generate_fallback_impl(op, node, **options)


_tell_numba()


def _vector(scalars: Sequence[Any]) -> TensorVariable:
    return pt.stack(scalars).astype("float64") if scalars else pt.as_tensor(np.zeros(0))


def _by_columns(op: Op, x: Any, axis: int, length: int, *others: Any) -> TensorVariable:
    """An op on each vector along an ``axis`` of ``x``, which then has this ``length``."""
    lines = pt.moveaxis(x, axis, 0)
    result = op(lines.reshape((lines.shape[0], -1)), *others)
    return pt.moveaxis(result.reshape((length, *tuple(lines.shape)[1:])), 0, axis)


def scaled(z: Any, scale: Any, core_ndim: int) -> TensorVariable:
    """Standard effects times one sd, an sd for each of a level's effects, or a factor."""
    return (scale @ z[..., None])[..., 0] if core_ndim == 2 else scale * z


class Subspace(Transform):
    """The levels' values from their coordinates in a precision's ``basis``."""

    name = "coordinates"

    def __init__(self, precision: Precision, axis: int) -> None:
        self.precision, self.axis, self.ndim_supp = precision, axis, -axis

    def forward(self, value: Any, *inputs: Any) -> TensorVariable:
        return _by_columns(Coordinates(self.precision), value, self.axis, self.precision.rank)

    def backward(self, value: Any, *inputs: Any) -> TensorVariable:
        basis = self.precision.basis
        if not sparse.issparse(basis):
            is_vector = self.axis == -1 and value.ndim > 1
            return value @ basis.T if is_vector else pt.as_tensor(basis) @ value
        columns, weights = padded_rows(basis)
        weights = weights.T if self.axis == -1 else weights.T[..., None]
        pairs = zip(columns.T, weights, strict=True)
        return pt.add(*(pt.take(value, at, self.axis) * weight for at, weight in pairs))

    def log_jac_det(self, value: Any, *inputs: Any) -> TensorVariable:
        """The density is that of the coordinates already."""
        return pt.zeros(tuple(value.shape)[: self.axis])


class StructuredNormalRV(SymbolicRandomVariable):
    """Its inputs are a generator, a size, the precision's parameters, and the scale."""

    name = "structured_normal"
    _print_name = ("StructuredNormal", "\\operatorname{StructuredNormal}")

    def __init__(self, *inputs: Any, precision: Precision, scale_ndim: int, **options: Any) -> None:
        self.precision, self.scale_ndim = precision, scale_ndim
        self.level_axis = -2 if scale_ndim else -1
        super().__init__(*inputs, **options)

    def rebuild_rv(self, parameters: Any, scale: Any, **options: Any) -> TensorVariable:
        return self.rv_op(parameters, scale, precision=self.precision, **options)

    @classmethod
    def rv_op(
        cls, parameters: Any, scale: Any, *, precision: Precision, size: Any = None, rng: Any = None
    ) -> TensorVariable:
        given = [normalize_rng_param(rng), normalize_size_param(size), parameters, scale]
        rng, size, parameters, scale = inputs = [x.type() for x in given]
        batch, effects = () if rv_size_is_none(size) else tuple(size), tuple(scale.shape)[:1]
        shape = (*batch, precision.rank, *effects)
        rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        z = _by_columns(Draws(precision), noise, len(batch), precision.levels, parameters)
        core = ("()->[rng],(n)", "(d)->[rng],(n,d)", "(d,d)->[rng],(n,d)")[scale.ndim]
        return cls(
            inputs=inputs,
            outputs=[rng, scaled(z, scale, scale.ndim)],
            extended_signature=f"[rng],[size],(p),{core}",
            precision=precision,
            scale_ndim=scale.ndim,
        )(*given)


class StructuredNormal(Continuous):
    """Normal effects with the covariance ``sd^2 Q(parameters)^-1``, for a known kind of ``Q``.

    It serves pedigrees, trees, maps, series, spatial fields and smooths with several penalties.
    pgmm integrates it by sparse algebra, and it is an ordinary distribution to PyMC's samplers.

    Parameters
    ----------
    precision
        `Penalties`, `Innovations` or `Covariance`.
    parameters
        The scalars on which the precision depends.
    sd
        A scalar, for values of shape (level,). A vector gives independent columns, (level, effect).
    chol
        In place of ``sd``, the lower Cholesky factor of the covariance between those columns.

    Examples
    --------
    >>> import pymc as pm
    >>> from pgmm.precision import Covariance
    >>> kinship = Covariance([[1, 0, 0.5], [0, 1, 0.5], [0.5, 0.5, 1]])
    >>> with pm.Model():
    ...     u = StructuredNormal("u", kinship, sd=pm.HalfNormal("sd"))
    >>> u.ndim
    1
    """

    rv_type = StructuredNormalRV
    rv_op = StructuredNormalRV.rv_op

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        precision: Precision,
        parameters: Sequence[Any] = (),
        *,
        sd: Any = None,
        chol: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        if not isinstance(precision, Precision):
            raise TypeError(
                "precision must be Penalties(...), Innovations(...) or Covariance(...), not "
                f"{type(precision).__name__}."
            )
        if sd is not None and chol is not None:
            raise ValueError("Give sd or chol, not both.")
        scale = pt.as_tensor(next(x for x in (sd, chol, 1.0) if x is not None)).astype("float64")
        if (scale.ndim == 2) != (chol is not None) or scale.ndim > 2:
            raise ValueError("sd must be a scalar or a vector, and chol a matrix.")
        is_listed = isinstance(parameters, list | tuple | np.ndarray)
        scalars = [pt.as_tensor(x) for x in (parameters if is_listed else [parameters])]
        if any(x.ndim for x in scalars):
            raise ValueError("parameters must be a list of scalars.")
        if precision.count not in (None, len(scalars)):
            raise ValueError(
                f"The precision has {precision.count} parameters, and {len(scalars)} were given."
            )
        return super().dist([_vector(scalars), scale], precision=precision, **kwargs)


@_support_point.register(StructuredNormalRV)
def _zeros(
    op: StructuredNormalRV, rv: Any, rng: Any, size: Any, parameters: Any, scale: Any
) -> Any:
    batch = () if rv_size_is_none(size) else tuple(size)
    return pt.zeros((*batch, op.precision.levels, *tuple(scale.shape)[:1]))


@_default_transform.register(StructuredNormalRV)
def _subspace(op: StructuredNormalRV, rv: Any) -> Subspace | None:
    return None if op.precision.basis is None else Subspace(op.precision, op.level_axis)


def log_scale(scale: Any, core_ndim: int) -> TensorVariable:
    """The log determinant of what multiplies one level's effects."""
    return pt.log(abs(pt.diagonal(scale) if core_ndim == 2 else scale)).sum()


def _each_vector(op: Op, x: Any, parameters: Any, axis: int) -> TensorVariable:
    lines = pt.moveaxis(x, axis, 0)
    each, *_ = op(lines.reshape((lines.shape[0], -1)), parameters)
    return each.reshape(lines.shape[1:], ndim=x.ndim - 1)


def standard_log_density(
    precision: Precision, z: Any, parameters: Sequence[Any], axis: int
) -> TensorVariable:
    """That of each vector of a precision's coordinates along an ``axis``."""
    return _each_vector(CoordinateLogDensity(precision), z, _vector(parameters), axis)


@_logprob.register(StructuredNormalRV)
def _logp(
    op: StructuredNormalRV, values: Any, rng: Any, size: Any, parameters: Any, scale: Any, **_: Any
) -> TensorVariable:
    (value,), axis = values, op.level_axis
    z = value @ pt.linalg.inv(scale).T if op.scale_ndim == 2 else value / scale
    each = _each_vector(LogDensity(op.precision), z, parameters, axis)
    total = each.sum(axis=-1) if op.scale_ndim else each
    return total - op.precision.rank * log_scale(scale, op.scale_ndim)
