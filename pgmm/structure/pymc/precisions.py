"""Read the distributions that have a sparse precision: pgmm's own, and PyMC's maps and series.

Each effect becomes a location plus a scale times ``z ~ N(0, Q(parameters)^-1)``. A spelling that is
not of that form, such as a random walk with t innovations, is left to be read row by row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pgmm.algebra.functions import HALF_LOG_2PI
from pgmm.precision.base import Precision
from pgmm.precision.innovations import Innovations, Regressions
from pgmm.precision.penalties import Penalties, padded_rows, subtree_basis
from pgmm.structure.pymc.dependence import distribution


@dataclass(frozen=True)
class Structured:
    """An effect's ``value`` in terms of ``z``, whose coordinates lie along the ``axis``.

    Attributes
    ----------
    log_jacobian
        Of the value in ``z``, summed.
    remainder
        What PyMC's log density, with that Jacobian, adds to the normalised one of ``z``.
    """

    precision: Precision
    parameters: Sequence[Any]
    value: Any
    log_jacobian: Any
    remainder: Any = 0.0
    axis: int = -1


def read_structured(rv: Variable, z: Any, transform: Any) -> Structured | None:
    op, (name, arguments) = rv.owner.op, distribution(rv)
    if name == "structured_normal":
        return _own(op, z, transform, *arguments)
    if transform or hasattr(z.type, "dims"):
        return None
    if isinstance(op, RandomWalkRV):
        return _random_walk(z, *rv.owner.inputs[:3])
    if isinstance(op, AutoRegressiveRV) and not op.constant_term:
        return _autoregression(z, op.ar_order, *rv.owner.inputs[:4])
    if name in ("car", "icar") and z.ndim == 1:
        return (_car if name == "car" else _icar)(z, *arguments)
    return None


def _own(op: Any, z: Any, transform: Any, parameters: Any, scale: Any) -> Structured | None:
    from pgmm.precision.distribution import Subspace, log_scale, scaled

    if not (transform is None if op.precision.basis is None else isinstance(transform, Subspace)):
        return None
    vectors = z.size // scale.shape[0] if op.scale_ndim else z.size
    return Structured(
        op.precision,
        [parameters[j] for j in range(parameters.type.shape[0])],
        scaled(z, scale, op.scale_ndim),
        vectors * log_scale(scale, op.scale_ndim),
        axis=op.level_axis,
    )


def _known(x: Variable) -> Any:
    """The value of a graph of data, or ``None`` if a random variable reaches it."""
    from pytensor.sparse.basic import DenseFromSparse  # slow to import

    while x.owner and isinstance(x.owner.op, DenseFromSparse):
        x = x.owner.inputs[0]
    if any(v.owner and isinstance(v.owner.op, MeasurableOp) for v in ancestors([x])):
        return None
    return x.eval(mode="FAST_COMPILE") if x.owner or not hasattr(x, "data") else x.data


def _scalar(x: Any) -> Any:
    """``x`` without its axes, or ``None`` if any may be long."""
    while x.owner and isinstance(x.owner.op, DimShuffle):
        x = x.owner.inputs[0]
    return x.squeeze() if all(x.type.broadcastable) else None


def _normal(rv: Variable) -> list[Any] | None:
    """The mean and the sd of a normal distribution whose elements all share them."""
    name, arguments = distribution(rv)
    scalars = list(map(_scalar, arguments)) if name == "normal" else [None]
    return None if any(x is None for x in scalars) else scalars


def _car(z: Any, mean: Any, adjacency: Any, alpha: Any, tau: Any, is_valid: Any) -> Any:
    """``Q = D - alpha W``. PyMC leaves the constants out of its density."""
    if (given := _known(adjacency)) is None:
        return None
    neighbours = sparse.csr_array(given, dtype=float)
    counts = neighbours.sum(axis=0)
    if (neighbours != neighbours.T).nnz or not counts.min() > 0:
        return None
    constant = len(counts) * HALF_LOG_2PI - np.log(counts).sum() / 2
    return Structured(
        Penalties([sparse.diags_array(counts), neighbours]),
        [1.0, -alpha],
        mean + z / pt.sqrt(tau),
        -len(counts) * pt.log(tau) / 2,
        check_parameters(constant, alpha > -1, alpha < 1, tau > 0, msg="-1 < alpha < 1, tau > 0"),
    )


def _icar(z: Any, adjacency: Any, sigma: Any, zero_sum_stdev: Any) -> Structured | None:
    """In the coordinates of `subtree_basis`, where the soft constraint on the sum is sparse.

    PyMC's density is not normalised. It is flat in the sums of all but one connected part, so each
    of those is given a normal density here, which the remainder takes away again.
    """
    if (given := _known(adjacency)) is None:
        return None
    neighbours, size = sparse.csr_array(given, dtype=float), len(given)
    roots = np.unique(connected_components(neighbours, directed=False)[1], return_index=True)[1]
    basis, unit = subtree_basis(neighbours, roots), sparse.eye_array(size, format="csr")
    differences = basis.T @ (sparse.diags_array(neighbours.sum(axis=0)) - neighbours) @ basis
    others, total = unit[roots[1:]], sparse.csr_array(unit[roots].sum(axis=0)[None])
    precision = Penalties([differences + others.T @ others, total.T @ total])
    remainder = (size - 1) * (HALF_LOG_2PI + pt.log(sigma)) - precision.at(
        [1, 1]
    ).log_pivots.sum() / 2
    if len(roots) > 1:
        remainder += pt.sum((z[roots[1:]] / sigma) ** 2) / 2
    value = pt.add(*(z[at] * x for at, x in zip(*(x.T for x in padded_rows(basis)), strict=True)))
    return Structured(
        precision, [sigma**-2.0, (zero_sum_stdev * size) ** -2.0], value, 0.0, remainder
    )


def _random_walk(z: Any, first: Variable, innovations: Variable, steps: Any) -> Structured | None:
    start, step, count = _normal(first), _normal(innovations), _known(steps)
    if start is None or step is None or count is None:
        return None
    (mean, start_sd), (drift, sd), size = start, step, int(count) + 1
    return _series(z, size, mean + drift * np.arange(size), sd, start_sd, [1.0])


def _autoregression(
    z: Any, order: int, rho: Any, sd: Any, first: Variable, steps: Any
) -> Structured | None:
    start, sd, count = _normal(first), _scalar(sd), _known(steps)
    if start is None or sd is None or count is None or rho.ndim > 1 or _known(start[0]) != 0:
        return None
    return _series(z, order + int(count), 0, sd, start[1], [rho[j] for j in range(order)])


def _series(z: Any, size: int, mean: Any, sd: Any, start_sd: Any, rho: list[Any]) -> Structured:
    """An autoregression about a ``mean``, whose first values are independent."""
    times = np.arange(size)[:, None]
    parents = np.where(times >= len(rho), times - 1 - np.arange(len(rho)), -1)
    precision = Innovations(parents, partial(_lagged, size))
    return Structured(precision, [start_sd / sd, *rho], mean + sd * z, z.size * pt.log(sd))


def _lagged(size: int, start_sd: float, *rho: float) -> Regressions:
    is_start, unit = np.arange(size) < len(rho), np.eye(1 + len(rho))
    variances = np.where(is_start, start_sd**2, 1)
    return Regressions(
        rho, variances, unit[:, None, 1:], np.outer(unit[0], 2 * start_sd * is_start)
    )
