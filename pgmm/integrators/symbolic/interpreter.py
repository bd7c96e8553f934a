"""Run PyTensor graphs with NumPy, so that there is no wait for a compiler."""

from __future__ import annotations

from functools import reduce
from typing import Any

import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.rewriting.basic import (
    MergeOptimizer,
    SequentialGraphRewriter,
    in2out,
    node_rewriter,
)
from pytensor.tensor.elemwise import Elemwise


@node_rewriter([Elemwise])
def _as_ufuncs(fgraph: Any, node: Any) -> list[Any] | None:
    """NumPy has no function for these, and PyTensor would loop over the elements in Python."""
    scalar_op, x = node.op.scalar_op, node.inputs[0]
    if isinstance(scalar_op, ps.Add | ps.Mul) and len(node.inputs) > 2:
        result = reduce(node.op, node.inputs)
    elif isinstance(scalar_op, ps.Softplus):
        result = pt.maximum(x, 0) + pt.log1p(pt.exp(-abs(x)))
    else:
        return None
    return [result.astype(node.outputs[0].dtype)]


def compiled(inputs: list[Any], outputs: Any) -> Any:
    rewrites = SequentialGraphRewriter(in2out(_as_ufuncs), MergeOptimizer())
    mode = pytensor.Mode(linker="py", optimizer=rewrites)
    return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
