"""Where the graph is cut into fields, and how a sparse quadratic form is split into pairs."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Dot

from pgmm.algebra.calculus import derivative, is_affine, is_smooth, substitute
from pgmm.algebra.expression import ZERO, Expr, variable
from pgmm.structure.tracing.arrays import (
    FIELDS_START,
    Arrays,
    Column,
    Rows,
    Untraceable,
    columns,
    has_effects,
    is_data,
)
from pgmm.structure.tracing.bases import Basis, basis_product
from pgmm.structure.tracing.fields import Field, NotAffine
from pgmm.structure.tracing.linalg import SHORT
from pgmm.structure.tracing.tracer import Tracer
from pgmm.structure.variables import Vector

MAX_EFFECTS_IN_ROW = 64
MAX_LEVELS_IN_ROW = 10  # of one vector of effects, as with multiple membership
_MAX_OPAQUE = 1024  # elements of a matrix of parameters that each get an expression
_MAX_PIECES = 8  # different expressions in an array of fields, as a loop over time makes
_SAMPLE = 256  # rows from which to tell whether all hold the same effects


def effect_columns(piece: Expr) -> list[Column]:
    return [column for column in columns(piece) if column.kind == "effect"]


def is_too_wide(piece: Expr, layout: Vector) -> bool:
    """Whether rows hold more effects than the generated code takes."""
    effects = effect_columns(piece)
    # A prediction numbers the effects of new clusters on from the fitted ones.
    owners = [layout.owner(c.array[0] % layout.size)[0] for c in effects if c.matrix is None]
    levels = max((owners.count(n) for n in owners if len(layout.shapes[n]) == 1), default=0)
    return len(effects) > MAX_EFFECTS_IN_ROW or levels > MAX_LEVELS_IN_ROW


def has_general_field(piece: Expr) -> bool:
    return any(isinstance(column.matrix, Field) for column in effect_columns(piece))


class CuttingTracer(Tracer):
    """A tracer that makes a `Field` of any affine array that it cannot follow row by row.

    Parameters
    ----------
    layout
        That of the effects, if rows that are too wide for the generated code are to be cut too.
    has_narrow_bases
        Whether a matrix of a few columns is a `Basis` too. By itself it would be a cluster.
    cuts_only_products
        For a few new rows of one cluster, whose sum over its effects would pass for a field.
    """

    def __init__(
        self,
        known: Mapping[Variable, Any],
        arrays: Arrays,
        theta: np.ndarray,
        layout: Vector | None = None,
        has_narrow_bases: bool = False,
        cuts_only_products: bool = False,
    ) -> None:
        super().__init__(known, arrays, theta)
        self.layout, self._inputs = layout, list(known)
        self.has_narrow_bases, self.cuts_only_products = has_narrow_bases, cuts_only_products
        self._replaced = {x: graph for x, graph in known.items() if isinstance(graph, Variable)}

    def _apply(self, node: Apply, args: list[Any]) -> list[Any]:
        if self._is_basis(node, args) and (found := basis_product(self.arrays, *args)) is not None:
            return [found]
        try:
            values = super()._apply(node, args)
        except Untraceable as error:
            try:
                return [self._cut(x) for x in node.outputs]
            except (NotAffine, Untraceable):
                raise error from None
        if self.cuts_only_products and not _is_product(node):
            return values
        try:
            pairs = zip(node.outputs, values, strict=True)
            return [self._cut(x) if self._is_dense(value) else value for x, value in pairs]
        except NotAffine:
            return values

    def _is_basis(self, node: Apply, args: list[Any]) -> bool:
        """Whether it is a matrix times effects, whose rows hold many of them or nearly all."""
        if not (_is_product(node) and has_effects(args[1])):
            return False
        matrix = args[0]
        if not (isinstance(matrix, np.ndarray) and is_data(matrix) and matrix.ndim == 2):
            return False
        most = np.count_nonzero(matrix[:: 1 + len(matrix) // _SAMPLE], axis=1).max(initial=0)
        is_shared = matrix.shape[1] < 1.5 * most and (most > SHORT or self.has_narrow_bases)
        return args[1].ndim <= 2 and (is_shared or most > MAX_LEVELS_IN_ROW)

    def _opaque(self, node: Apply, args: list[Any]) -> list[Any]:
        if any(x.size > _MAX_OPAQUE for x in args if not is_data(x)):
            raise Untraceable(f"passes a large array through {node.op}")
        return super()._opaque(node, args)

    def _is_dense(self, x: Any) -> bool:
        if not isinstance(x, Rows) or sum(len(piece.symbols) for piece in x.pieces) <= SHORT:
            return False
        each = [
            [c for c in effect_columns(piece) if not isinstance(c.matrix, Basis)]
            for piece in x.pieces
        ]
        effects, most = [c for own in each for c in own], max(map(len, each))
        if len(each) > _MAX_PIECES and any(c.matrix is not None for c in effects):
            return True
        if most <= SHORT:
            return False
        seen = {(c.matrix, i) for c in effects for i in c.array[:: 1 + len(c.array) // _SAMPLE]}
        is_shared = len(seen) < 1.5 * most  # two clusters with effects of their own are not
        is_wide = self.layout is not None and any(is_too_wide(p, self.layout) for p in x.pieces)
        return is_shared or is_wide

    def _cut(self, x: Variable) -> Rows:
        if not str(getattr(x.type, "dtype", "")).startswith("float"):
            raise NotAffine
        known = self.known
        given = {k: v for k, v in known.items() if is_data(v)}
        given |= {k: known[k] for k in self._inputs} | self._replaced
        behind = (known.get(k) for k in ancestors([x, *self._replaced.values()], given))
        widest = max((v.size for v in behind if v is not None and _has_sources(v)), default=1)
        field = Field(x, given, self.theta, lambda values, graph: Tracer(values)(graph), widest)
        elements = FIELDS_START + np.arange(field.size)
        return Rows(field.shape, (self.arrays.column("effect", elements, matrix=field),))


def _is_product(node: Apply) -> bool:
    return isinstance(getattr(node.op, "core_op", node.op), Dot)


def _has_sources(x: Any) -> bool:
    effects = (c for piece in x.pieces for c in effect_columns(piece)) if has_effects(x) else ()
    return any(c.matrix is None or len(c.matrix.sources) for c in effects)


def split_quadratic(piece: Expr) -> list[Expr]:
    """Parts that add up to ``piece``, with two effects each if it is a sparse quadratic form.

    A row of ``v * (Q @ v)`` holds an effect and all its neighbours, which do not meet each other.
    """
    effects = [variable(c) for c in effect_columns(piece)]
    if len(effects) < 3 or not is_smooth(piece):
        return [piece]
    if not all(is_affine(derivative(piece, u), "effect") for u in effects):
        return [piece]
    pairs = []
    for u, v in combinations(effects, 2):
        if (weight := derivative(derivative(piece, u), v)) is not ZERO:
            pairs.append(weight * u * v)
        if len(pairs) >= len(effects):
            return [piece]
    rest = substitute(piece, dict.fromkeys(effects, ZERO))
    own = (substitute(piece, {v: ZERO for v in effects if v is not u}) - rest for u in effects)
    return [rest, *own, *pairs]
