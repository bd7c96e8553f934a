"""Algebra on each cluster's small vectors and matrices, held as NumPy arrays of expressions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from pgmm.algebra.calculus import derivative
from pgmm.algebra.expression import ONE, ZERO, Expr, Operand, add, lift
from pgmm.algebra.functions import absolute, apply, less, log, sqrt
from pgmm.kernel.codegen.writer import Array, Writer


def vector(items: Iterable[Operand]) -> np.ndarray:
    return np.array([lift(item) for item in items], object)


def pairs(size: int) -> list[tuple[int, int]]:
    """The lower triangle, row by row."""
    return [(i, j) for i in range(size) for j in range(i + 1)]


def lower(entries: Sequence[Expr] | np.ndarray, size: int) -> np.ndarray:
    matrix = np.full((size, size), ZERO, object)
    for at, entry in zip(pairs(size), entries, strict=True):
        matrix[at] = entry
    return matrix


def symmetric(entries: Sequence[Expr] | np.ndarray, size: int) -> np.ndarray:
    matrix = lower(entries, size)
    return np.where(np.tri(size, dtype=bool), matrix, matrix.T)


def triangle(matrix: np.ndarray) -> list[Expr]:
    return [matrix[at] for at in pairs(len(matrix))]


def hessian(x: Expr, leaves: Sequence[Expr]) -> list[Expr]:
    """The lower triangle of the second derivatives."""
    return [derivative(derivative(x, leaves[i]), leaves[j]) for i, j in pairs(len(leaves))]


def held(writer: Writer, values: np.ndarray) -> np.ndarray:
    kept = (x if x.op == "constant" else writer.hold(x) for x in map(lift, values.flat))
    return vector(kept).reshape(values.shape)


def cholesky(writer: Writer, matrix: np.ndarray) -> tuple[np.ndarray, Expr]:
    """The lower factor, and whether the matrix is positive definite.

    A negative pivot changes its sign, so that a Newton step from it still climbs.
    """
    size, definite = len(matrix), ONE
    factor = np.full((size, size), ZERO, object)
    for i, j in pairs(size):
        rest = writer.hold(matrix[i, j] - add(*(factor[i, :j] * factor[j, :j])))
        if i == j:
            definite = apply("and", definite, less(0, rest))
        factor[i, j] = writer.hold(sqrt(absolute(rest) + 1e-200) if i == j else rest / factor[j, j])
    return factor, definite


def inverse_root(writer: Writer, matrix: np.ndarray) -> tuple[np.ndarray, Expr]:
    """The lower Cholesky factor of the inverse, and whether the matrix is positive definite."""
    size = len(matrix)
    reverse, definite = cholesky(writer, matrix[::-1, ::-1])
    factor = reverse[::-1, ::-1].T  # lower, with matrix = factor.T @ factor
    root = np.full((size, size), ZERO, object)
    for i, j in pairs(size):
        root[i, j] = writer.hold(
            (float(i == j) - add(*(factor[i, :i] * root[:i, j]))) / factor[i, i]
        )
    return root, definite


def log_determinant(scale: np.ndarray) -> Expr:
    return add(*(log(entry) for entry in scale.diagonal()))


def load_frame(array: Array | Sequence[Expr], size: int) -> tuple[np.ndarray, np.ndarray]:
    values = vector(array[i] for i in range(size + len(pairs(size))))
    return values[:size], lower(values[size:], size)


def store(array: Array, values: Iterable[Operand]) -> None:
    for i, value in enumerate(values):
        array[i] = value
