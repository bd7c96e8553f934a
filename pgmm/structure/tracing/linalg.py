"""Reductions and linear algebra on traced arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.algebra.expression import Expr, add, multiply, variable
from pgmm.algebra.functions import sqrt
from pgmm.structure.sparsity import WIDE, Entries
from pgmm.structure.tracing.arrays import (
    MAX_SUMMANDS,
    Arrays,
    Rows,
    Traced,
    Untraceable,
    columns,
    evaluate,
    has_effects,
    indices,
    is_data,
    zeros,
)

SHORT = 4  # along an axis this short, zeros are kept, so that all rows share one expression
_SAMPLE = 1000  # lines


def _lines(x: Traced, axes: Sequence[int] | None) -> np.ndarray:
    """Flat indices of ``x`` with the given axes merged into a last one."""
    axes = tuple(range(x.ndim)) if axes is None else tuple(axes)
    ids = np.moveaxis(indices(x.shape), axes, range(-len(axes), 0))
    return ids.reshape((*ids.shape[: x.ndim - len(axes)], math.prod(x.shape[a] for a in axes)))


def reduce(
    arrays: Arrays, function: Callable[..., Expr], x: Traced, axes: Sequence[int] | None
) -> Traced:
    """``function`` of all the elements along ``axes``."""
    lines = _lines(x, axes)
    if lines.shape[-1] > MAX_SUMMANDS:
        if has_effects(x):
            raise Untraceable(f"joins {lines.shape[-1]} of them")
        x = arrays.small(x)
    return arrays.map(function, *(arrays.take(x, lines[..., k]) for k in range(lines.shape[-1])))


def total(arrays: Arrays, x: Traced, axes: Sequence[int] | None) -> Traced:
    lines = _lines(x, axes)
    length = lines.shape[-1]
    if (design := _as_design(arrays, x, lines)) is not None:
        return design
    # Where short lines need their zeros, the first few nearly always show it.
    first = lines.reshape(math.prod(lines.shape[:-1]), length)[:_SAMPLE]
    is_evident = length <= SHORT and first.size < lines.size and has_effects(x)
    is_evident = is_evident and _keeps_zeros(arrays.take(x, first), indices(first.shape))
    if is_evident or _keeps_zeros(x, lines):
        return reduce(arrays, add, x, axes)
    segments = np.empty(x.size, np.intp)
    segments[lines.ravel()] = np.repeat(np.arange(math.prod(lines.shape[:-1])), length)
    return arrays.segment_sum(x, segments, lines.shape[:-1])


def _as_design(arrays: Arrays, x: Traced, lines: np.ndarray) -> Traced | None:
    """Sums of data times elements of a long vector of parameters, as a sparse matrix's product."""
    if not isinstance(x, Rows) or x.which is not None:
        return None
    (piece,), shape = x.pieces, lines.shape[:-1]
    chosen = [c for c in columns(piece) if c.kind == "choice" and len(c.coefficients) > WIDE]
    if len(chosen) != 1 or (data := piece / variable(chosen[0])).kinds - {"data"}:
        return None
    coefficients, lines = chosen[0].coefficients, lines.reshape(math.prod(shape), -1)
    values = evaluate(Rows((x.size,), (data,)), np.zeros(0))
    matrix = Entries(values[lines], chosen[0].array[lines]).matrix(len(coefficients))
    return arrays.tidy(Rows(shape, (arrays.column("design", None, coefficients, matrix),)))


def _keeps_zeros(x: Traced, lines: np.ndarray) -> bool:
    """Whether to add up whole lines, zeros and all, so that they share one expression.

    That is right unless the zeros are all that keeps unrelated effects out of a row.
    """
    length = lines.shape[-1]
    if not has_effects(x) or not 0 < length <= MAX_SUMMANDS:
        return 0 < length <= SHORT
    most = (~zeros(x))[lines].sum(axis=-1).max(initial=0)
    return most > 1 and (length <= SHORT or most == length or _share_effects(x, lines))


def _share_effects(x: Any, lines: np.ndarray) -> bool:
    """Whether all the elements of a line hold the same effects, as correlated slopes do."""
    if x.which is not None:
        return False
    effects = (c.array[lines] for c in columns(x.pieces[0]) if c.kind == "effect")
    return all((each == each[..., :1]).all() for each in effects)


def accumulate(arrays: Arrays, x: Traced, axis: int | None) -> Traced:
    """The cumulative sums along an axis."""
    x, axis = (x.reshape((-1,)), 0) if axis is None else (x, axis)
    length = x.shape[axis]
    if length > MAX_SUMMANDS:
        raise Untraceable(f"accumulates {length} of them")
    lines = arrays.take(x, np.moveaxis(indices(x.shape), axis, -1)[..., None, :])
    sums = total(arrays, arrays.map(multiply, lines, np.tri(length)), [x.ndim])
    return arrays.take(sums, np.moveaxis(indices(sums.shape), -1, axis))


def stack(arrays: Arrays, parts: Sequence[Traced]) -> Traced:
    """The parts, broadcast together, along a new last axis."""
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    joined = arrays.join([arrays.broadcast(part, shape) for part in parts])
    return arrays.take(joined, np.moveaxis(indices((len(parts), *shape)), 0, -1))


def transpose(arrays: Arrays, x: Any) -> Any:
    return x.T if is_data(x) else arrays.take(x, indices(x.shape).T)


def matmul(arrays: Arrays, a: Any, b: Any) -> Traced:
    """``a @ b`` for matrices, or for stacks of them. Either may be sparse data."""
    if a.ndim == b.ndim == 2 and is_data(b):
        return transpose(arrays, matmul(arrays, b.T, transpose(arrays, a)))
    if a.ndim == b.ndim == 2 and is_data(a):
        shape = (a.shape[0], b.shape[1])
        if not has_effects(b) and b.shape[1] <= MAX_SUMMANDS:
            if sparse.issparse(a):
                a = sparse.csr_array(a) if a.shape[1] > WIDE else a.toarray()
            pieces = [arrays.column("design", None, tuple(c), a) for c in arrays.small(b).T]
            parts = [arrays.tidy(Rows(shape[:1], (piece,))) for piece in pieces]
            return parts[0].reshape(shape) if len(parts) == 1 else stack(arrays, parts)
        most = np.asarray((a != 0).sum(axis=1)).max(initial=0)
        if has_effects(b) and most > MAX_SUMMANDS:
            raise Untraceable(f"adds up {most} of them")
        if not most:
            return np.zeros(shape)
        entries = sparse.coo_array(a)
        if sparse.issparse(a) or a.shape[1] > SHORT or entries.nnz <= a.shape[0]:
            picked = arrays.take(b, indices(b.shape)[entries.col])
            products = arrays.map(multiply, picked, entries.data[:, None])
            return arrays.segment_sum(products, indices(shape)[entries.row].ravel(), shape)
    if (has_effects(a) or has_effects(b)) and a.shape[-1] > MAX_SUMMANDS:
        most = (~zeros(a)).reshape(a.shape).sum(axis=-1).max()
        if min(most, (~zeros(b)).reshape(b.shape).sum(axis=-2).max()) > MAX_SUMMANDS:
            raise Untraceable(f"adds up {most} of them")
    left, right = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    products = arrays.map(multiply, left, right)
    return total(arrays, products, [products.ndim - 2])


def is_diagonal(a: Traced) -> bool:
    n = a.shape[-1]
    if bool((zeros(a).reshape(a.shape) | np.eye(n, dtype=bool)).all()):
        return True
    if n > MAX_SUMMANDS // 4:
        raise Untraceable(f"joins {n} of them through a matrix that is not diagonal")
    return False


def cholesky(arrays: Arrays, a: Traced) -> Traced:
    """The lower factor of each matrix in ``a``."""
    if is_diagonal(a):
        return arrays.map(sqrt, a)
    n = a.shape[-1]
    low: list[list[Traced]] = [[np.zeros(())] * n for _ in range(n)]
    for i in range(n):
        for j in range(i + 1):
            rest = _less_dot(arrays, arrays.index(a, (..., i, j)), low[i][:j], low[j][:j])
            low[i][j] = arrays.map(sqrt, rest) if i == j else _divide(arrays, rest, low[j][j])
    return stack(arrays, [entry for row in low for entry in row]).reshape(a.shape)


def solve_triangular(arrays: Arrays, a: Traced, b: Traced, lower: bool) -> Traced:
    """The ``x`` with ``a @ x = b``, for vectors along the last axis of ``b``."""
    n = a.shape[-1]
    if is_diagonal(a):
        return _divide(arrays, b, arrays.index(a, (..., np.arange(n), np.arange(n))))
    x: dict[int, Traced] = {}
    for i in range(n) if lower else reversed(range(n)):
        row = [arrays.index(a, (..., i, j)) for j in x]
        rest = _less_dot(arrays, arrays.index(b, (..., i)), row, list(x.values()))
        x[i] = _divide(arrays, rest, arrays.index(a, (..., i, i)))
    return stack(arrays, [x[i] for i in range(n)])


def _less_dot(arrays: Arrays, x: Traced, a: Sequence[Traced], b: Sequence[Traced]) -> Traced:
    for left, right in zip(a, b, strict=True):
        x = arrays.map(lambda total, p, q: total - p * q, x, left, right)
    return x


def _divide(arrays: Arrays, a: Traced, b: Traced) -> Traced:
    return arrays.map(lambda p, q: p / q, a, b)
