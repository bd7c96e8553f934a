"""A field as a constant matrix whose columns the parameters scale, as most are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pgmm.algebra.calculus import derivative, substitute
from pgmm.algebra.expression import ONE, ZERO, Expr, symbol, variable
from pgmm.structure.tracing.arrays import (
    Arrays,
    Rows,
    Traced,
    Untraceable,
    evaluate,
    has_effects,
    objects,
)
from pgmm.structure.tracing.cutting import effect_columns
from pgmm.structure.tracing.fields import Field
from pgmm.structure.tracing.tracer import Tracer

_ELEMENTWISE = Elemwise | DimShuffle | Reshape | SpecifyShape | Subtensor


@dataclass(frozen=True)
class Scaled:
    """``mean + matrix @ (shifts + scales * sources)``.

    ``moves`` holds the shifts and then the scales, as expressions in PyMC's unconstrained values.
    """

    mean: np.ndarray
    matrix: Any
    moves: Traced


def as_scaled(field: Field, raw: np.ndarray) -> Scaled | None:
    """The form that the field's graph suggests, if it holds at and near ``raw``."""
    count, here = len(field.sources), field.at(raw[field.parameters])
    if not len(field.parameters):
        return Scaled(here.mean, here.matrix, np.repeat([0.0, 1.0], count))
    try:
        moves = _moves(field)
    except Untraceable:
        return None
    shifts, scales = np.split(evaluate(moves, raw), 2)
    matrix = np.divide(here.matrix, scales, out=np.zeros(here.matrix.shape), where=scales != 0)
    mean, rng = here.mean - matrix @ shifts, np.random.default_rng(0)
    for near in raw + 0.3 * rng.normal(size=(2, len(raw))):
        (shifts, scales), v = np.split(evaluate(moves, near), 2), rng.normal(size=count)
        value = field.value(near[field.parameters], v)
        gap = np.abs(mean + matrix @ (shifts + scales * v) - value).max()
        if not gap <= 1e-9 * np.abs(value).max():
            return None
    return Scaled(mean, matrix, moves)


def _moves(field: Field) -> Traced:
    """Each source's shift and scale, in the last array that still holds it by itself."""
    count, arrays = len(field.sources), Arrays()
    parameters = objects([symbol("theta", int(j)) for j in field.parameters], [-1])
    sources = Rows((count,), (arrays.column("effect", np.arange(count)),))
    tracer = Tracer({field.raw: parameters, field.v: sources}, arrays)
    alone, reached, last = {field.v}, {field.v}, []
    for node in toposort([field.graph]):
        inputs = [] if isinstance(node.op, Shape | Shape_i) else reached.intersection(node.inputs)
        reached.update(node.outputs if inputs else ())
        if len(inputs) == 1 and alone.issuperset(inputs) and isinstance(node.op, _ELEMENTWISE):
            alone.update(node.outputs)
        else:
            last += [x for x in node.inputs if x in inputs and x in alone]
    parts, places = [np.array([0.0, 1.0])], np.repeat([[0], [1]], count, axis=1)
    for x in filter(has_effects, map(tracer, last)):
        for i, piece in enumerate(x.pieces):
            for column in effect_columns(piece)[:1]:
                rows = Rows((len(x.positions(i)),), (piece,))
                for own, part in zip(
                    places, _shift_and_scale(piece, variable(column)), strict=True
                ):
                    own[column.array] = sum(p.size for p in parts) + np.arange(rows.size)
                    parts.append(replace(rows, pieces=(part,)))  # type: ignore[arg-type]
    moves = arrays.take(arrays.join(parts), places.ravel())
    if has_effects(moves):
        raise Untraceable
    return moves


def _shift_and_scale(piece: Expr, effect: Expr) -> tuple[Expr, Expr]:
    return substitute(piece, {effect: ZERO}), substitute(derivative(piece, effect), {effect: ONE})
