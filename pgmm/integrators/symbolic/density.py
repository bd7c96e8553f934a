"""A model's own log density, added up cluster by cluster."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.rewriting.math import local_pow_specialize
from pytensor.xtensor.type import XTensorType, as_xtensor

from pgmm.integrators.symbolic.interpreter import compiled
from pgmm.integrators.symbolic.quadrature import LogJoint
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.structure import Structure

_NUDGES = (0.01, np.nan)  # of a cluster's effects. A NaN also shows through a factor of zero.


def log_joint(structure: Structure) -> LogJoint:
    """The graph over PyMC's unconstrained parameters, and the structure's effects by cluster."""
    clusters, count = structure.clusters, structure.cluster_count
    parameters = pt.tensor("parameters", dtype="float64", shape=(structure.parameters.size,))
    effects = pt.tensor("effects", dtype="float64", shape=(count, clusters.dimension))
    densities = _densities(structure, parameters, effects)
    parts = [part.ravel() for x in densities for part in _summands(x, effects)]
    rows = rewrite_pregrad(pt.concatenate(parts).astype("float64"))
    # As a power, a square would have a third derivative of NaN at zero.
    rows = rewrite_graph(rows, include=(), custom_rewrite=in2out(local_pow_specialize))

    point = structure.inputs.basis @ structure.generic_theta
    start = start_by_cluster(structure)
    at_effects = compiled([parameters, effects], rows)
    owners = _owners(structure, lambda moved: at_effects(point, start + moved[:, None]))
    # A place in the matrix that holds no effect gets a standard normal, which integrates to one.
    is_spare = np.ones(effects.type.shape)
    is_spare[clusters.of, clusters.slot] = 0
    spare = (is_spare * -(pt.square(effects) + np.log(2 * np.pi)) / 2).sum(axis=1)
    return LogJoint(parameters, effects, spare[owners].inc(rows))


def start_by_cluster(structure: Structure) -> np.ndarray:
    start = np.zeros((structure.cluster_count, structure.clusters.dimension))
    start[structure.clusters.of, structure.clusters.slot] = structure.effects_start
    return start


def _densities(structure: Structure, parameters: Any, effects: Any) -> list[Any]:
    """PyMC's ``logp`` of the responses and the density of the effects, with the data filled in."""
    graphs, flat_effects = structure.graphs, effects[structure.clusters.of, structure.clusters.slot]
    given = {
        x: x.type.make_constant(x.type.filter(value, allow_downcast=True))
        for x, value in structure.data.items()
    }

    def like(x: Any, values: Any) -> Any:
        return as_xtensor(values, dims=x.type.dims) if isinstance(x.type, XTensorType) else values

    def part(x: Any, flat: Any, vector: Any, name: str) -> Any:
        return like(x, flat[vector.slices[name]].reshape(vector.shapes[name]))

    for rv in graphs.roles.parameters:
        value = graphs.value(rv)
        given[value] = part(value, parameters, structure.parameters, rv.name)
    for rv, form in graphs.standard.items():  # in order, as one effect may be another's mean
        given[form.variable] = part(form.variable, flat_effects, structure.effects, rv.name)
        if form.variable is not form.value:
            value = graphs.value(rv)
            given[value] = like(value, clone_replace(form.value, given, rebuild_strict=False))
    priors = [form.log_density for form in graphs.standard.values()]
    densities = graphs.as_tensors(
        clone_replace([*graphs.likelihood, *priors], given, rebuild_strict=False)
    )
    by_row = node_rewriter([CheckParameterValue])(lambda _, node: _check_each_row(node, effects))
    return rewrite_graph(densities, include=(), custom_rewrite=in2out(by_row))


def _check_each_row(node: Any, effects: Any) -> list[Any]:
    """PyMC gives all rows a density of zero if one fails a check. Here only that row gets it."""
    density, *pending = node.inputs
    while pending:
        x = pending.pop()
        if x.owner and isinstance(x.owner.op, All | MakeVector | ScalarFromTensor):
            pending += x.owner.inputs
            continue
        holds = pt.as_tensor(x)
        if holds.ndim > density.ndim:  # as for the probabilities of each row's categories
            holds = holds.all(axis=tuple(range(density.ndim, holds.ndim)))
        is_by_row = effects in ancestors([holds])
        density = pt.switch(holds if is_by_row else holds.all(), density, -np.inf)
    return [density.astype(node.outputs[0].dtype)]


def _summands(x: Any, effects: Any) -> Iterator[Any]:
    """Arrays whose elements add up to those of ``x``: a Potential may have summed its rows."""
    op = x.owner and x.owner.op
    is_single = all(x.type.broadcastable)
    scalar_op = op.scalar_op if isinstance(op, Elemwise) and is_single else None
    if is_single and isinstance(op, Sum | DimShuffle):
        yield from _summands(x.owner.inputs[0], effects)
    elif isinstance(scalar_op, ps.Add):
        for term in x.owner.inputs:
            yield from _summands(term, effects)
    elif isinstance(scalar_op, ps.Mul | ps.Neg | ps.Sub | ps.TrueDiv):
        yield from _linear_summands(x, effects)
    else:
        yield x


def _linear_summands(x: Any, effects: Any) -> Iterator[Any]:
    op, inputs = x.owner.op, x.owner.inputs
    varying = [i for i, factor in enumerate(inputs) if effects in ancestors([factor])]
    if isinstance(op.scalar_op, ps.Sub):
        yield from _summands(inputs[0] + -inputs[1], effects)
    elif varying == [0] or (len(varying) == 1 and isinstance(op.scalar_op, ps.Mul)):
        for part in _summands(inputs[varying[0]], effects):
            yield op(*(part if i in varying else factor for i, factor in enumerate(inputs)))
    else:
        yield x


def _owners(structure: Structure, rows_after: Any) -> np.ndarray:
    """Each row's cluster. Those that no effect moves count with the last.

    ``rows_after`` gives the rows' densities after a shift of each cluster's effects. Shifting the
    clusters whose number has a certain binary digit shows that digit of every row's cluster.
    """
    count = structure.cluster_count
    numbers = np.arange(count)
    with np.errstate(all="ignore"):
        before = rows_after(np.zeros(count))
        owners, is_known = np.full(len(before), count - 1), np.zeros(len(before), bool)
        for nudge in _NUDGES:
            found, is_moved, is_shared = 0 * owners, False, False
            for digit in 2 ** np.arange(count.bit_length()):
                by_ones, by_zeros = (
                    ~np.isclose(rows_after(np.where(chosen, nudge, 0)), before, 1e-14, 0)
                    for chosen in (numbers & digit > 0, numbers & digit == 0)
                )
                found += digit * by_ones
                is_moved, is_shared = is_moved | by_ones | by_zeros, is_shared | by_ones & by_zeros
            if np.any(is_shared) and not np.isnan(nudge):
                raise StructureError(
                    f"{quote(structure.roles.likelihood)} adds up several clusters in a way that "
                    "engine='pytensor' cannot take apart. Give the Potential a value for each "
                    "row, or use the default engine."
                )
            is_new = is_moved & ~is_shared & ~is_known
            owners[is_new], is_known = found[is_new], is_known | is_new
    return owners
