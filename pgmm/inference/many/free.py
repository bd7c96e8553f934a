"""Read a model with its response as a symbol."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import toposort

from pgmm.algebra.expression import BIG, Expr, variable
from pgmm.inference.many.swap import Swap
from pgmm.integrators.batched.free_response import Free
from pgmm.structure.reading import bind
from pgmm.structure.terms.term import CONSTANT, FreeColumn, Term
from pgmm.structure.tracing.arrays import Rows, Untraceable


def read_free(swap: Swap) -> Free | None:
    """``None`` if the response shapes more than columns, as when it indexes an array.

    That shows in a second reading, with other values standing in for the response.
    """
    try:
        free, other = _read(swap, swap.own), _read(swap, swap.own + 1)
    except (ValueError, Untraceable):
        return None
    ours, theirs = free.structure.terms, other.structure.terms
    if len(ours) != len(theirs) or not all(map(_is_same, ours, theirs)):
        return None
    return free if free.structure.inputs.expressions == other.structure.inputs.expressions else None


def _read(swap: Swap, values: np.ndarray) -> Free:
    graphs, floor = swap.structure.graphs, np.where(swap.is_discrete, 0, -BIG)
    traced, spans = {}, {}
    for i, (name, rows) in enumerate(swap.layout.slices.items()):
        column = FreeColumn("data", -1 - i, (float(floor[rows.start]), BIG), values[rows])
        traced[swap.holders[name]] = Rows(swap.layout.shapes[name], (variable(column),))
        spans[column] = rows
    # A count is whole already, and its cast to an integer would hide that it is not negative.
    for node in toposort(graphs.likelihood):
        is_cast = isinstance(getattr(node.op, "scalar_op", None), ps.Cast)
        if is_cast and (x := traced.get(node.inputs[0])) and x.pieces[0].low == 0:
            traced[node.outputs[0]] = x
    with np.errstate(all="ignore"):
        structure = bind(graphs, swap.structure.data, traced)
    return Free(replace(structure, aliased=swap.structure.aliased), spans, floor)


def _is_same(ours: Term, theirs: Term) -> bool:
    def arrays(term: Term) -> list[Any]:
        data = {**dict(enumerate(term.columns)), CONSTANT: term.constant}
        designs = [x for design in term.designs for x in (*design.blocks, design.mixing)]
        recipes = [x.array for each in term.free.values() for x in _fixed_columns(each)]
        return [*(data[j] for j in data if j not in term.free), *term.effects, *designs, *recipes]

    if ours.density is not theirs.density or ours.free.keys() != theirs.free.keys():
        return False
    first, second = arrays(ours), arrays(theirs)
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _fixed_columns(x: Expr) -> list[Any]:
    return sorted((s for s in x.symbols if not isinstance(s, FreeColumn)), key=lambda s: s.index)
