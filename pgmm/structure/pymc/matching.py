"""Recognise a graph as one that PyMC would build, and recover what it was built from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle


def scalar_op(x: Variable) -> object:
    """The elementwise operation that gives ``x``, or ``None``."""
    return getattr(getattr(x.owner, "op", None), "scalar_op", None)


def bare(x: Variable) -> Variable:
    """``x`` before the casts, checks and new leading axes that leave its values as they are."""
    while x.owner is not None:
        op = x.owner.op
        is_padding = isinstance(op, DimShuffle) and op.is_left_expand_dims
        if not (is_padding or isinstance(op, CheckAndRaise) or isinstance(scalar_op(x), ps.Cast)):
            break
        x = x.owner.inputs[0]
    return x


def match(
    patterns: Sequence[Variable], graphs: Sequence[Variable], blanks: Sequence[Variable]
) -> list[Variable] | None:
    """What stands in ``graphs`` where ``patterns`` have each blank, if all else is the same."""
    found: dict[Variable, Variable] = {}

    def is_same(pattern: Variable, x: Variable) -> bool:
        pattern, x = bare(pattern), bare(x)
        if pattern in blanks:
            return _is_equal(found.setdefault(pattern, x), x)
        if pattern.owner is None or x.owner is None:
            return _is_equal(pattern, x)
        ours, theirs = pattern.owner, x.owner
        return (
            (type(ours.op), scalar_op(pattern)) == (type(theirs.op), scalar_op(x))
            and len(ours.inputs) == len(theirs.inputs)
            and all(map(is_same, ours.inputs, theirs.inputs))
        )

    is_whole = len(patterns) == len(graphs) and all(map(is_same, patterns, graphs))
    return [found[blank] for blank in blanks] if is_whole else None


def _is_equal(a: Variable, b: Variable) -> bool:
    are_constants = isinstance(a, Constant) and isinstance(b, Constant)
    return a is b or (are_constants and np.array_equal(a.data.squeeze(), b.data.squeeze()))  # type: ignore[attr-defined]
