"""Find the linear predictor behind a mean."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.scalar import Second
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor

from pgmm.algebra.calculus import is_affine
from pgmm.structure.pymc.matching import scalar_op
from pgmm.structure.tracing.arrays import Rows, Traced, has_effects, is_data
from pgmm.structure.tracing.tracer import Tracer

_PARAMETERS = ("theta", "design", "choice")  # the kinds of symbol that stand for parameters


def is_linear(x: Traced, kinds: Collection[str] = ("effect",)) -> bool:
    return all(is_affine(piece, kind) for piece in getattr(x, "pieces", ()) for kind in kinds)


def values_behind(x: Variable, stops: Collection[Variable] = ()) -> Iterator[Variable]:
    """The variables whose values, not only whose shapes, reach ``x`` other than by ``stops``."""

    def inputs(x: Variable) -> list[Variable]:
        is_end = x.owner is None or x in stops or isinstance(x.owner.op, Shape | Shape_i)
        if not is_end and isinstance(scalar_op(x), Second):  # whose first input is only a shape
            return x.owner.inputs[1:]
        return [] if is_end else x.owner.inputs

    return walk([x], inputs)


def find_predictor(tracer: Tracer, location: Variable, shape: tuple[int, ...]) -> Variable | None:
    """The one array behind ``location`` that is linear in the effects, for rows of this shape.

    If no effect is there, it is the one that is linear in the parameters. For a softmax it has the
    log odds of each level against the first.
    """
    if isinstance(getattr(location.owner, "op", None), Softmax):
        (scores,) = location.owner.inputs
        odds = scores[..., 1:] - scores[..., :1]
        return odds if is_linear(tracer(odds)) else None
    by_effects = has_effects(tracer(location))

    def varies(x: Traced) -> bool:
        if by_effects:
            return has_effects(x)
        return isinstance(x, Rows) or bool(np.size(x) >= np.prod(shape))

    @cache
    def candidates(x: Variable, shape: tuple[int, ...], in_erf: bool) -> frozenset[Variable]:
        if is_data(traced := tracer(x)) or not varies(traced):
            return frozenset()
        op = getattr(x.owner, "op", None)
        # The normal distribution function is written erfc(-eta / sqrt(2)) / 2.
        rescales = in_erf and isinstance(scalar_op(x), ps.Neg | ps.Mul | ps.TrueDiv)
        rescales = rescales and sum(not is_data(tracer(i)) for i in x.owner.inputs) == 1
        adds_axes = isinstance(op, DimShuffle) and not op.drop
        is_last = not rescales and not adds_axes and _fits(traced.shape, shape)
        if is_last and _is_predictor(traced, by_effects):
            return frozenset([x])
        if op is None:
            return frozenset([x]) if by_effects else frozenset()
        if isinstance(op, AdvancedSubtensor) and not _is_predictor(traced, by_effects):
            # As in sigmoid(a + u)[group], the link may come before the rows are picked.
            whole, *index = x.owner.inputs
            found = candidates(whole, tracer(whole).shape, False)
            if all(tracer(each).shape == tracer(whole).shape for each in found):
                return frozenset(op(each, *index) for each in found)
        in_erf = rescales or isinstance(scalar_op(x), ps.Erf | ps.Erfc)
        return frozenset().union(*(candidates(i, shape, in_erf) for i in x.owner.inputs))

    found = list(candidates(location, shape, False))
    if len(found) != 1:
        return None
    traced = tracer(found[0])
    return (
        found[0]
        if traced.size == np.prod(shape) or tracer(location).shape == traced.shape
        else None
    )


def _is_predictor(x: Traced, by_effects: bool) -> bool:
    if by_effects:
        return is_linear(x)
    pieces = x.pieces if isinstance(x, Rows) else np.ravel(x)
    return all(is_affine(piece, kind) for piece in pieces for kind in _PARAMETERS)


def _fits(shape: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    """Whether an array has an element for each row, or is broadcast to the rows."""
    if len(shape) > len(rows):
        return False
    broadcasts = all(n in (1, m) for n, m in zip(shape[::-1], rows[::-1], strict=False))
    return broadcasts or np.prod(shape) == np.prod(rows)
