"""The loops of a supernodal Cholesky factor, compiled by Numba, with BLAS for the dense blocks.

A *supernode* is a run of columns that have the same rows below their diagonal block. It is stored
as one dense panel, column by column, whose first rows are those of its own columns (Ng and Peyton,
SIAM J. Sci. Comput. 1993). The inverse on the same pattern is by Takahashi's recursion, in blocks.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from llvmlite.binding import add_symbol
from numba import njit, types
from numba.extending import get_cython_function_address

# A column joins a supernode if no more than this share of the panel, and a few more, are zeros.
_ZEROS_SHARE, _FREE_ZEROS = 0.08, 12


def compiled(function: Any) -> Any:
    """Numba keeps the machine code on disk, unless it finds no folder that it can write to."""
    result = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):
        result.enable_caching()
    return result


class Supernodes(NamedTuple):
    """Supernode ``s`` has the columns from ``first[s]``, the ``rows`` from ``row_start[s]``, and
    the values from ``value_start[s]``. ``owner`` is each column's supernode.
    """

    first: np.ndarray
    row_start: np.ndarray
    rows: np.ndarray
    value_start: np.ndarray
    owner: np.ndarray


def _fortran(library: str, name: str, arguments: int) -> Any:
    """A routine of SciPy's BLAS or LAPACK. It is linked by name, so that Numba can cache calls."""
    add_symbol(f"pgmm_{name}", get_cython_function_address(f"scipy.linalg.cython_{library}", name))
    return types.ExternalFunction(f"pgmm_{name}", types.void(*[types.uintp] * arguments))


_dgemm, _dsymm = _fortran("blas", "dgemm", 13), _fortran("blas", "dsymm", 12)
_dsyrk, _dtrsm = _fortran("blas", "dsyrk", 10), _fortran("blas", "dtrsm", 11)
_dpotrf, _dpotri = _fortran("lapack", "dpotrf", 5), _fortran("lapack", "dpotri", 5)

# Fortran takes every argument by its address.
_LETTERS, _NUMBERS = np.frombuffer(b"LNRT", np.uint8).copy(), np.array([0.0, 1.0, -1.0])


@njit(inline="always")
def _at(array: np.ndarray, index: int) -> Any:
    return np.uintp(array.ctypes.data + np.uintp(array.itemsize * index))


@njit(inline="always")
def _letters() -> Any:
    """L, N, R and T."""
    return _at(_LETTERS, 0), _at(_LETTERS, 1), _at(_LETTERS, 2), _at(_LETTERS, 3)


@njit(inline="always")
def _numbers() -> Any:
    """Zero, one and minus one."""
    return _at(_NUMBERS, 0), _at(_NUMBERS, 1), _at(_NUMBERS, 2)


@njit(inline="always")
def _panel(nodes: Supernodes, s: int, sizes: np.ndarray) -> tuple[int, int, int]:
    """A supernode's width and height and the place of its values. ``sizes`` takes the first two
    and their difference.
    """
    width, height = nodes.first[s + 1] - nodes.first[s], nodes.row_start[s + 1] - nodes.row_start[s]
    sizes[0], sizes[1], sizes[2] = width, height, height - width
    return width, height, nodes.value_start[s]


@compiled
def postorder(starts: np.ndarray, neighbours: np.ndarray, order: np.ndarray) -> np.ndarray:
    """An ``order`` with the same fill, in which each subtree of the elimination is a run."""
    size = len(order)
    rank, parent, ancestor = np.empty(size, np.int64), np.full(size, size), np.full(size, size)
    rank[order] = np.arange(size)
    for j in range(size):
        for neighbour in neighbours[starts[order[j]] : starts[order[j] + 1]]:
            i = rank[neighbour]
            while i < j:
                above, ancestor[i] = ancestor[i], j
                if above == size:
                    parent[i] = j
                i = above
    members = np.ones(size + 1, np.int64)
    for j in range(size):
        members[parent[j]] += members[j]
    end, result = np.full(size + 1, size), np.empty(size, np.int64)  # of a subtree's free places
    for j in range(size - 1, -1, -1):
        end[j] = end[parent[j]] - 1
        end[parent[j]] -= members[j]
        result[end[j]] = order[j]
    return result


@compiled
def find_supernodes(
    starts: np.ndarray, neighbours: np.ndarray, order: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their first columns, row starts and rows. It gives up, with none, past ``most`` rows.

    A column has the rows of the matrix, and those of the supernodes whose first lower row it is.
    """
    size = len(order)
    rank = np.empty(size, np.int64)
    rank[order] = np.arange(size)
    first, row_start = np.zeros(size + 1, np.int64), np.zeros(size + 1, np.int64)
    child, sibling, holder = np.full(size, -1), np.full(size, -1), np.full(size, -1)
    rows, added = np.empty(4 * size, np.int64), np.empty(size, np.int64)
    s, end, zeros = 0, 0, 0
    for j in range(size):
        is_joining = holder[j] == s
        while True:
            count = 0
            for neighbour in neighbours[starts[order[j]] : starts[order[j] + 1]]:
                i = rank[neighbour]
                if i > j and holder[i] != s:
                    holder[i], added[count], count = s, i, count + 1
            other = child[j]
            while other >= 0:
                for i in rows[row_start[other] : row_start[other + 1]]:
                    if i > j and holder[i] != s:
                        holder[i], added[count], count = s, i, count + 1
                other = sibling[other]
            width, height = j - first[s], end - row_start[s]
            zeros += count * width
            if not width or (is_joining and zeros <= _ZEROS_SHARE * width * height + _FREE_ZEROS):
                break
            rows[row_start[s] : end].sort()
            if height > width:
                parent = rows[row_start[s] + width]
                sibling[s], child[parent] = child[parent], s
            s, zeros = s + 1, 0
            first[s], row_start[s] = j, end
        if not width:
            added[count], count = j, count + 1
        if end + count > most:
            return first[:0], row_start[:0], rows[:0]
        if end + count > len(rows):
            rows = np.concatenate((rows, rows))
        rows[end : end + count] = added[:count]
        end += count
    rows[row_start[s] : end].sort()
    first[s + 1], row_start[s + 1] = size, end
    return first[: s + 2].copy(), row_start[: s + 2].copy(), rows[:end].copy()


@compiled
def _search(rows: np.ndarray, low: int, high: int, wanted: int) -> int:
    """The first place in sorted ``rows[low:high]`` that is not below ``wanted``."""
    if low < high and rows[low] >= wanted:
        return low
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rows[middle] < wanted else (low, middle)
    return low


@compiled
def locate(nodes: Supernodes, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The places of entries among the values, or -1 outside the pattern."""
    places = np.empty(len(a), np.int64)
    for k in range(len(a)):
        row, column = max(a[k], b[k]), min(a[k], b[k])
        s = nodes.owner[column]
        low, high = nodes.row_start[s], nodes.row_start[s + 1]
        at = _search(nodes.rows, low, high, row)
        place = nodes.value_start[s] + (column - nodes.first[s]) * (high - low) + at - low
        places[k] = place if at < high and nodes.rows[at] == row else -1
    return places


@compiled
def _exchange(
    nodes: Supernodes,
    s: int,
    values: np.ndarray,
    square: np.ndarray,
    places: np.ndarray,
    is_taken: bool,
) -> None:
    """Subtract a ``square`` over a supernode's lower rows from later supernodes, or take theirs."""
    below = nodes.rows[
        nodes.row_start[s] + nodes.first[s + 1] - nodes.first[s] : nodes.row_start[s + 1]
    ]
    count, target = len(below), -1
    for j in range(count):
        if nodes.owner[below[j]] != target:
            target = nodes.owner[below[j]]
            at, high = nodes.row_start[target], nodes.row_start[target + 1]
            for i in range(j, count):
                if below[i] < nodes.first[target + 1]:
                    places[i] = below[i] - nodes.first[target]
                else:
                    at = _search(nodes.rows, at, high, below[i]) + 1
                    places[i] = at - 1 - nodes.row_start[target]
        height = nodes.row_start[target + 1] - nodes.row_start[target]
        column = values[nodes.value_start[target] + (below[j] - nodes.first[target]) * height :]
        own, where = square[j * count + j : (j + 1) * count], places[j:count]
        if is_taken:
            for i in range(len(own)):
                own[i] = column[where[i]]
        else:
            for i in range(len(own)):
                column[where[i]] -= own[i]


@compiled
def _deepest(nodes: Supernodes) -> tuple[int, int]:
    """The most rows below a supernode's columns, and the most values in them."""
    widths = np.diff(nodes.first)
    depths = np.diff(nodes.row_start) - widths
    return depths.max(), (depths * widths).max()


@compiled
def factorise(nodes: Supernodes, values: np.ndarray) -> bool:
    """Turn a matrix into its factor, and say whether it was positive definite."""
    depth, _ = _deepest(nodes)
    square, places = np.empty(depth * depth), np.empty(depth, np.uint32)
    sizes, (L, N, R, T), (zero, one, _) = np.zeros(4, np.int32), _letters(), _numbers()
    w, h, d = _at(sizes, 0), _at(sizes, 1), _at(sizes, 2)
    for s in range(len(nodes.first) - 1):
        width, height, at = _panel(nodes, s, sizes)
        if width == 1:  # as most are, and a call of BLAS would take longer than their arithmetic
            if not values[at] > 0:
                return False
            values[at] = np.sqrt(values[at])
            lower = values[at + 1 : at + height]
            lower /= values[at]
            for j in range(height - 1):
                for i in range(j, height - 1):
                    square[j * (height - 1) + i] = lower[i] * lower[j]
        else:
            top, bottom = _at(values, at), _at(values, at + width)
            _dpotrf(L, w, top, h, _at(sizes, 3))
            if sizes[3]:
                return False
            if height > width:
                _dtrsm(R, L, T, N, d, w, one, top, h, bottom, h)
                _dsyrk(L, N, d, w, one, bottom, h, zero, _at(square, 0), d)
        _exchange(nodes, s, values, square, places, False)
    return True


@compiled
def invert(nodes: Supernodes, values: np.ndarray) -> None:
    """Turn a factor into the matrix's inverse, on the same pattern.

    With ``Y = bottom @ inv(top)`` and ``S`` the inverse over the lower rows, the bottom becomes
    ``-S Y`` and the top ``inv(top top') + Y' S Y``.
    """
    depth, most = _deepest(nodes)
    square, places, y = np.empty(depth * depth), np.empty(depth, np.uint32), np.empty(most)
    sizes, (L, N, R, T), (zero, one, minus) = np.zeros(4, np.int32), _letters(), _numbers()
    w, h, d = _at(sizes, 0), _at(sizes, 1), _at(sizes, 2)
    for s in range(len(nodes.first) - 2, -1, -1):
        width, height, at = _panel(nodes, s, sizes)
        count, top, bottom = height - width, _at(values, at), _at(values, at + width)
        _exchange(nodes, s, values, square, places, True)
        for j in range(width):
            for i in range(count):
                y[j * count + i] = values[at + j * height + width + i]
        if width == 1:
            lower, variance = values[at + 1 : at + height], 1.0
            lower[:] = 0
            for j in range(count):
                total = square[j * count + j] * y[j]
                for i in range(j + 1, count):
                    total += square[j * count + i] * y[i]
                    lower[i] += square[j * count + i] * y[j]
                lower[j] += total
                variance += lower[j] * y[j]
            lower /= -values[at]
            values[at] = variance / values[at] ** 2
            continue
        if count:
            _dtrsm(R, L, N, N, d, w, one, top, h, _at(y, 0), d)
        _dpotri(L, w, top, h, _at(sizes, 3))
        if count:
            _dsymm(L, L, d, w, minus, _at(square, 0), d, _at(y, 0), d, zero, bottom, h)
            _dgemm(T, N, w, w, d, minus, _at(y, 0), d, bottom, h, one, top, h)


@compiled
def substitute(nodes: Supernodes, values: np.ndarray, x: np.ndarray, is_forward: bool) -> None:
    """``L^-1 x`` in place, or else the same for ``L'``. ``x`` is (row, n), in C order."""
    depth, _ = _deepest(nodes)
    count, columns = len(nodes.first) - 1, x.shape[1]
    moved = np.empty((depth, columns))
    sizes, (L, N, R, T), (zero, one, minus) = np.zeros(4, np.int32), _letters(), _numbers()
    w, h, d, n = _at(sizes, 0), _at(sizes, 1), _at(sizes, 2), _at(sizes, 3)
    sizes[3] = columns
    for step in range(count):
        s = step if is_forward else count - 1 - step
        width, height, at = _panel(nodes, s, sizes)
        j, below = nodes.first[s], nodes.row_start[s] + width
        top, bottom, own = _at(values, at), _at(values, at + width), _at(x, j * columns)
        if width == 1:
            for k in range(columns * is_forward):
                x[j, k] /= values[at]
            for i in range(height - 1):
                row, weight = nodes.rows[below + i], values[at + 1 + i]
                to, source = (row, j) if is_forward else (j, row)
                for k in range(columns):
                    x[to, k] -= weight * x[source, k]
            for k in range(columns * (not is_forward)):
                x[j, k] /= values[at]
        elif is_forward:
            if not x[j : j + width].any():  # as nearly all are, for a sparse right side
                continue
            _dtrsm(R, L, T, N, n, w, one, top, h, own, n)
            if height > width:
                _dgemm(N, T, n, d, w, one, own, n, bottom, h, zero, _at(moved, 0), n)
            for i in range(height - width):
                for k in range(columns):
                    x[nodes.rows[below + i], k] -= moved[i, k]
        else:
            for i in range(height - width):
                for k in range(columns):
                    moved[i, k] = x[nodes.rows[below + i], k]
            if height > width:
                _dgemm(N, N, n, w, d, minus, _at(moved, 0), n, bottom, h, one, own, n)
            _dtrsm(R, L, N, N, n, w, one, top, h, own, n)
