"""Operations that are run as they are, or step by step, because no rule describes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.xtensor.basic import XTypeCastOp

from pgmm.algebra.vectors import VectorFunction
from pgmm.structure.tracing.arrays import Arrays, Untraceable, is_data

MAX_STEPS = 200


def as_function(node: Apply, args: list[Any], outputs: int) -> VectorFunction:
    """An operation with so many ``outputs`` in all, as a function of what is not data."""
    size = sum(a.size for a in args if not is_data(a))
    flat, inputs, start = pt.tensor(dtype="float64", shape=(size,)), [], 0
    for x, a in zip(node.inputs, args, strict=True):
        if is_data(a):
            inputs.append(x if isinstance(x, Constant) else x.type.make_constant(a))
            continue
        part = flat[start : start + a.size].reshape(a.shape).astype(x.dtype)
        inputs.append(pt.scalar_from_tensor(part) if isinstance(x.type, ps.ScalarType) else part)
        start += a.size
    results = node.clone_with_new_inputs(inputs, strict=False).outputs
    joined = pt.concatenate([pt.as_tensor(y).ravel().astype("float64") for y in results])
    return VectorFunction(flat, joined, outputs, str(node.op))


def perform(node: Apply, args: list[Any]) -> list[Any]:
    """Run one operation with NumPy, without compiling anything."""
    op = node.op
    if isinstance(op, Blockwise):
        core = op.core_op.make_node(*(x[(0,) * op.batch_ndim(node)].type() for x in node.inputs))
        one = lambda *each: _single(perform(core, list(each)))  # noqa: E731
        result = np.vectorize(one, signature=op.signature)(*args)
        return list(result) if isinstance(result, tuple) else [result]
    outputs: list[list[Any]] = [[None] for _ in node.outputs]
    values = [
        plain(a) if isinstance(x.type, ps.ScalarType) else a
        for a, x in zip(args, node.inputs, strict=True)
    ]
    op.perform(node, values, outputs)
    return [output[0] for output in outputs]


def is_conversion(x: Variable) -> bool:
    """Whether ``x`` is another variable in a different dtype, or with or without named dims."""
    op = x.owner and x.owner.op
    return isinstance(op, XTypeCastOp) or isinstance(getattr(op, "scalar_op", None), ps.Cast)


def _single(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def plain(x: Any) -> Any:
    return x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x


def unroll(
    arrays: Arrays, op: Any, args: list[Any], step: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """The outputs of a ``Scan``, whose inner graph is ``step``."""
    info, count = op.info, int(args[0])
    if info.as_while or info.n_mit_mot or not count:
        raise Untraceable(f"passes them through {op}, which pgmm cannot follow")
    if count > MAX_STEPS and not all(map(is_data, args)):
        raise Untraceable(
            f"passes them through a scan of {count} steps, over the limit of {MAX_STEPS}"
        )
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(args), *op.outer_sitsot(args)]
    histories = [
        [arrays.index(buffer, i) for i in range(-min(lags))]
        for buffer, lags in zip(buffers, taps, strict=True)
    ] + [[] for _ in range(info.n_nit_sot)]
    carried = list(op.outer_untraced_sit_sot(args))
    for i in range(count):
        now = [arrays.index(sequence, i) for sequence in op.outer_seqs(args)]
        past = [each[lag] for each, lags in zip(histories, taps, strict=False) for lag in lags]
        outputs = step([*now, *past, *carried, *op.outer_non_seqs(args)])
        for history, value in zip(histories, outputs, strict=False):
            history.append(value)
        carried = outputs[len(histories) :]
    return [arrays.join(each).reshape((len(each), *each[-1].shape)) for each in histories] + carried
