"""What holds of any softmax, and so takes PyMC's checks of its probabilities out of the rows."""

from __future__ import annotations

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.special import Softmax


def known_result(node: Apply, shape: tuple[int, ...]) -> np.ndarray | None:
    """That of an operation on a softmax of this ``shape``, if it is its sum or a bound of one."""
    source = node.inputs[0].owner
    if source is None or not isinstance(source.op, Softmax):
        return None
    if isinstance(node.op, Sum) and _axes(node.op, shape) == _axes(source.op, shape):
        return np.ones(np.delete(np.array(shape, int), sorted(_axes(node.op, shape))))
    if isinstance(getattr(node.op, "scalar_op", None), ps.LE):
        bound = node.inputs[1]
        while bound.owner and isinstance(bound.owner.op, DimShuffle):
            bound = bound.owner.inputs[0]
        if isinstance(bound, Constant) and bound.data.size == 1 and bound.data >= 1:
            return np.ones(shape, bool)
    return None


def _axes(op: Sum | Softmax, shape: tuple[int, ...]) -> set[int]:
    return {axis % len(shape) for axis in (range(len(shape)) if op.axis is None else op.axis)}
