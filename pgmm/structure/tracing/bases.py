"""A constant dense matrix times effects, such as a smooth's basis or the root of a kinship matrix.

``matrix @ (sd * z)`` is read as ``sd * (matrix @ z)``. The elements of that product then reach the
rows as any effect does, so the sd is the factor of an ordinary block.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pgmm.algebra.calculus import derivative, is_affine, substitute
from pgmm.algebra.expression import ZERO, Expr, factors, product, variable
from pgmm.structure.tracing import linalg
from pgmm.structure.tracing.arrays import (
    FIELDS_START,
    Arrays,
    Rows,
    Traced,
    columns,
    evaluate,
    times_transposed,
)
from pgmm.structure.tracing.fields import Affine


class Basis:
    """``matrix @ effects[sources]``. It serves as a `fields.Field` that has no parameters."""

    parameters = np.zeros(0, np.intp)

    def __init__(self, matrix: np.ndarray, sources: np.ndarray) -> None:
        self.matrix, self.sources, self.size = matrix, sources, len(matrix)

    def at(self, values: np.ndarray) -> Affine:
        return Affine(np.zeros(self.size), self.matrix)

    def __call__(self, values: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """(..., element) from (..., effect)."""
        batch = np.broadcast_shapes(values.shape[:-1], effects.shape[:-1])
        elements = times_transposed(effects[..., self.sources], self.matrix)
        return np.broadcast_to(elements, (*batch, self.size))

    def scaling(self) -> np.ndarray:
        return self.parameters


def basis_product(arrays: Arrays, matrix: np.ndarray, x: Rows) -> Traced | None:
    """``matrix @ x``, if each column of ``x`` is a sum of vectors of effects times scalars."""
    matrix, vectors = np.asarray(matrix, float), x.reshape((x.shape[0], -1))
    bases: dict[tuple[Any, ...], Basis] = {}
    products = []
    for j in range(vectors.shape[1]):
        vector = arrays.rows(arrays.index(vectors, (slice(None), j)))
        if vector.which is not None or not is_affine(piece := vector.pieces[0], "effect"):
            return None
        effects, total = [c for c in columns(piece) if c.kind == "effect"], ZERO
        for effect in effects:
            weights, scale = _separated(derivative(piece, variable(effect)))
            is_vector = effect.matrix is None and len(np.unique(effect.array)) == x.shape[0]
            if not (is_vector and scale.kinds <= {"theta"}):
                return None
            if (key := (effect, weights)) not in bases:
                values = evaluate(Rows(vector.shape, (weights,)), np.zeros(0))
                bases[key] = Basis(matrix if (values == 1).all() else matrix * values, effect.array)
            elements = FIELDS_START + np.arange(len(matrix))
            total += scale * arrays.column("effect", elements, matrix=bases[key])
        part: Traced = Rows((len(matrix),), (total,))
        if (mean := substitute(piece, {variable(c): ZERO for c in effects})) is not ZERO:
            fixed = linalg.matmul(arrays, matrix, Rows((x.shape[0], 1), (mean,)))
            part = arrays.map(lambda a, b: a + b, part, fixed.reshape((-1,)))
        products.append(part)
    return products[0] if x.ndim == 1 else linalg.stack(arrays, products)


def _separated(x: Expr) -> tuple[Expr, Expr]:
    """The factors that hold only data, and the others."""
    data = product((base, power) for base, power in factors(x) if base.kinds == {"data"})
    return data, x / data
