"""Take a log density apart into the arrays that it adds up.

A Potential may be one number that touches every cluster and still be a sum over rows.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import Subtensor

from pgmm.structure.tracing.arrays import Traced, has_effects
from pgmm.structure.tracing.tracer import UNCHANGED, Tracer


def split_sum(tracer: Tracer, x: Variable) -> Iterator[Traced]:
    """Arrays whose elements add up to the sum of ``x``. No sum over rows is formed."""
    node = x.owner
    if node is None or tracer.knows(x):
        yield tracer(x)
        return
    op, single = node.op, all(x.type.broadcastable)
    core = op.core_op if isinstance(op, Blockwise) else op
    if isinstance(op, CheckAndRaise):
        tracer.guard(node)
    if (
        isinstance(core, CheckAndRaise | UNCHANGED | DimShuffle | Reshape)
        or (isinstance(op, CAReduce) and isinstance(op.scalar_op, ps.Add) and single)
        or (isinstance(core, Subtensor) and single and all(node.inputs[0].type.broadcastable))
    ):
        yield from split_sum(tracer, node.inputs[0])
    elif isinstance(core, Dot) and single:
        yield tracer.elemwise(ps.mul, [tracer(i).reshape((-1,)) for i in node.inputs], "float64")
    elif isinstance(op, Elemwise) and single:
        yield from _arithmetic(tracer, node)
    else:
        yield tracer(x)


def _arithmetic(tracer: Tracer, node: Apply) -> Iterator[Traced]:
    op = node.op.scalar_op
    if isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Identity):
        signs = {ps.Sub: (1, -1), ps.Neg: (-1,)}.get(type(op), (1,) * len(node.inputs))
        for sign, x in zip(signs, node.inputs, strict=True):
            for part in split_sum(tracer, x):
                yield tracer.elemwise(ps.mul, [part, np.array(sign)], "float64")
        return
    if isinstance(op, ps.Mul | ps.TrueDiv):
        parts = [list(split_sum(tracer, x)) for x in node.inputs]
        varying = [i for i, each in enumerate(parts) if any(map(has_effects, each))]
        if len(varying) == 1 and (isinstance(op, ps.Mul) or varying == [0]):
            (i,) = varying
            for part in parts[i]:
                args = [
                    part if j == i else tracer(x).reshape(()) for j, x in enumerate(node.inputs)
                ]
                yield tracer.elemwise(op, args, "float64")
            return
    yield tracer(node.outputs[0])
