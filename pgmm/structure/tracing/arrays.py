"""Arrays whose elements are expressions.

A traced value is one of three things:

- data: a NumPy array of numbers;
- a few expressions in the parameters: a NumPy array of objects;
- `Rows`: any number of elements that share a few expressions, whose symbols are columns.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pgmm.algebra.calculus import Evaluator, substitute
from pgmm.algebra.expression import (
    BIG,
    ZERO,
    Bounds,
    Expr,
    Symbol,
    add,
    constant,
    factors,
    intercept,
    linear,
    variable,
)
from pgmm.structure.sparsity import dense

MAX_SMALL = 20_000  # elements that may each have an expression of their own
MAX_SUMMANDS = 64  # effects that one element may add up
FIELDS_START = 1 << 40  # the index of a field's first element, which lies beyond all effects


class Untraceable(Exception):
    """An operation joins too many effects, or is not known. The text completes a sentence."""


@dataclass(frozen=True)
class Column(Symbol):
    """A symbol with one value a row. Its ``kind`` says what ``array`` holds.

    - ``data``: the values.
    - ``effect``: the index of each row's effect; or of its element, from `FIELDS_START` on, of
      the `fields.Field` in ``matrix``.
    - ``choice``: the index of each row's entry in ``coefficients``.
    - ``design``: each row's index into ``matrix`` (``None`` for all), which multiplies
      ``coefficients``.
    """

    array: Any = field(default=None, repr=False)
    coefficients: tuple[Expr, ...] = ()
    matrix: Any = field(default=None, repr=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @cached_property
    def places(self) -> np.ndarray | None:
        """Those of the ``coefficients`` in ``theta``, if each is a parameter by itself."""
        if all(x.op == "symbol" for x in self.coefficients):
            return np.array([x.value.index for x in self.coefficients], int)
        return None


@dataclass(frozen=True)
class Rows:
    """An array whose flat element ``i`` is a row of ``pieces[which[i]]``, taken in order."""

    shape: tuple[int, ...]
    pieces: tuple[Expr, ...]
    which: np.ndarray | None = None  # None for a single piece

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Sequence[int]) -> Rows:
        if shape == self.shape:
            return self
        return replace(self, shape=np.broadcast_to(0, self.size).reshape(shape).shape)

    def positions(self, piece: int) -> np.ndarray:
        return np.arange(self.size) if self.which is None else np.flatnonzero(self.which == piece)

    def local(self) -> np.ndarray:
        """Each element's row within its piece."""
        rows = np.empty(self.size, np.intp)
        for piece in range(len(self.pieces)):
            positions = self.positions(piece)
            rows[positions] = np.arange(len(positions))
        return rows


type Traced = np.ndarray | Rows


def is_data(x: Any) -> bool:
    return not isinstance(x, Rows) and not (isinstance(x, np.ndarray) and x.dtype == object)


def has_effects(x: Any) -> bool:
    return isinstance(x, Rows) and any("effect" in piece.kinds for piece in x.pieces)


def columns(x: Expr) -> list[Column]:
    return sorted((s for s in x.symbols if isinstance(s, Column)), key=lambda s: s.index)


def objects(items: Sequence[Expr], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def indices(shape: Sequence[int], start: int = 0) -> np.ndarray:
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def times_transposed(x: np.ndarray, matrix: Any) -> np.ndarray:
    """``x @ matrix.T``, with any leading axes even if the matrix is sparse."""
    flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return (flat @ matrix.T).reshape(*x.shape[:-1], matrix.shape[0])


def evaluate(x: Traced, theta: np.ndarray, effects: np.ndarray | None = None) -> np.ndarray:
    """``x`` at ``theta`` (..., parameter) and ``effects`` (..., effect), as (..., *x.shape)."""
    batch = np.broadcast_shapes(theta.shape[:-1], () if effects is None else effects.shape[:-1])

    elements: dict[Any, np.ndarray] = {}  # of each field that has been met

    def lookup(leaf: Symbol) -> Any:
        if not isinstance(leaf, Column):
            return theta[..., leaf.index, None]
        if leaf.kind == "data":
            return leaf.array
        if leaf.kind == "effect" and leaf.matrix is not None:
            if leaf.matrix not in elements:
                elements[leaf.matrix] = leaf.matrix(theta[..., leaf.matrix.parameters], effects)
            return elements[leaf.matrix][..., leaf.array - FIELDS_START]
        if leaf.kind == "effect":
            return np.take(np.asarray(effects), leaf.array, axis=-1)
        if (places := leaf.places) is not None:
            values = theta[..., places]
        else:
            values = evaluate(objects(leaf.coefficients, [-1]), theta)
        values = values if leaf.kind == "choice" else times_transposed(values, leaf.matrix)
        return values if leaf.array is None else values[..., leaf.array]

    if is_data(x):
        return np.broadcast_to(np.asarray(x), batch + x.shape)
    if isinstance(x, Rows) and x.which is None:
        (values,) = Evaluator(x.pieces)(lookup)
        if values.shape != (*batch, x.size):
            values = np.broadcast_to(values, (*batch, x.size)).copy()
        return values.reshape(batch + x.shape)
    result = np.empty((*batch, x.size))
    if isinstance(x, Rows):
        for piece, values in enumerate(Evaluator(x.pieces)(lookup)):
            result[..., x.positions(piece)] = values
    else:
        for i, values in enumerate(Evaluator(list(x.flat))(lookup)):
            result[..., i : i + 1] = values
    return result.reshape(batch + x.shape)


def zeros(x: Traced) -> np.ndarray:
    """Which flat elements are zero whatever the parameters and the effects are."""

    def find(e: Expr) -> Any:
        match e.op:
            case _ if e.kinds == {"theta"}:  # whose shared parts could be met countless times
                return False
            case "symbol" if e.value.kind == "data":
                return e.value.array == 0
            case "symbol" if e.value.kind == "choice":
                return np.array([c is ZERO for c in e.value.coefficients])[e.value.array]
            case "product":
                return sum(find(base) for base, power in factors(e) if power > 0) > 0
            case "sum" if not intercept(e):
                return math.prod(find(a) for a in e.args) > 0
            case "sqrt" | "abs":
                return find(e.args[0])
            case "switch" if e.args[0].kinds == {"data"}:
                (condition,) = Evaluator(e.args[:1])(lambda leaf: leaf.array)  # type: ignore[attr-defined]
                return np.where(condition, find(e.args[1]), find(e.args[2]))
        return e is ZERO

    if not isinstance(x, Rows):
        return np.ravel(x == 0) if is_data(x) else np.array([e is ZERO for e in x.flat], bool)
    found = np.empty(x.size, bool)
    for piece, e in enumerate(x.pieces):
        found[x.positions(piece)] = find(e)
    return found


class Arrays:
    """Operations on traced values. Columns with equal contents become one symbol."""

    def __init__(self, first_serial: int = 0) -> None:
        self._serial = count(first_serial)
        self._columns: WeakValueDictionary[Any, Column] = WeakValueDictionary()
        # Serials order a sum's terms, so they must not depend on when garbage is collected.
        self._serials: dict[Any, int] = defaultdict(self._serial.__next__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (next(self._serial),)

    def column(
        self,
        kind: str,
        array: np.ndarray | None,
        coefficients: tuple[Expr, ...] = (),
        matrix: Any = None,
    ) -> Expr:
        bounds: Bounds = (-BIG, BIG)
        if array is not None and kind in ("data", "choice"):
            low, high = (float(array.min()), float(array.max())) if array.size else (0.0, 0.0)
            if kind == "choice":
                if low == high:
                    return coefficients[int(low)]
                bounds = min(c.low for c in coefficients), max(c.high for c in coefficients)
            elif low == high and (low in (0, 1, -math.inf) or array.strides == (0,)):
                return constant(low)
            else:
                bounds = (-math.inf, math.inf) if math.isnan(low) else (low, high)
        sample = None if array is None else array[:: max(1, len(array) // 32)].astype(float)
        key = (kind, bounds, coefficients, id(matrix), None if sample is None else sample.tobytes())
        for attempt in count():
            known = self._columns.get((key, attempt))
            if known is None:
                known = Column(
                    kind, self._serials[key, attempt], bounds, array, coefficients, matrix
                )
                self._columns[key, attempt] = known
            if known.array is array or np.array_equal(known.array, array):  # type: ignore[arg-type]
                break
        return variable(known)  # type: ignore[arg-type]

    def gather(self, piece: Expr, rows: np.ndarray) -> Expr:
        """These rows of a piece."""
        return substitute(
            piece,
            {
                variable(c): self.column(
                    c.kind, rows if c.array is None else c.array[rows], c.coefficients, c.matrix
                )
                for c in columns(piece)
            },
        )

    def rows(self, x: Traced) -> Rows:
        if isinstance(x, Rows):
            return x
        if is_data(x):
            flat = x.reshape(-1) if x.size > 1 else np.broadcast_to(x.reshape(-1), 2)
            return Rows(x.shape, (self.column("data", flat) if x.size else ZERO,))
        if len(set(x.flat)) == 1:
            return Rows(x.shape, (x.flat[0],))
        # An infinite constant cannot be a coefficient, so it gets a piece of its own.
        apart = [e for e in dict.fromkeys(x.flat) if e.op == "constant" and not e.finite]
        table = {e: i for i, e in enumerate(e for e in dict.fromkeys(x.flat) if e not in apart)}
        chosen = np.array([table[e] for e in x.flat if e in table], np.intp)
        piece = self.column("choice", chosen, tuple(table)) if table else ZERO
        which = np.array([1 + apart.index(e) if e in apart else 0 for e in x.flat])
        return Rows(x.shape, (piece, *apart), which if apart else None)

    def small(self, x: Traced) -> np.ndarray:
        """``x``, which is free of effects, with an expression for each element."""
        if x.size > MAX_SMALL:
            raise Untraceable(f"joins {x.size} values that depend on the parameters")
        if not isinstance(x, Rows):
            return objects([constant(v) for v in x.flat], x.shape) if is_data(x) else x

        def entry(c: Column, row: int) -> Expr:
            at = row if c.array is None else c.array[row]
            if c.kind == "design":
                weights = dense(c.matrix[[at]])[0]
                return linear((c.coefficients[j], float(weights[j])) for j in weights.nonzero()[0])
            return constant(at) if c.kind == "data" else c.coefficients[at]

        result = np.empty(x.size, object)
        for i, piece in enumerate(x.pieces):
            for row, position in enumerate(x.positions(i)):
                values = {variable(c): entry(c, row) for c in columns(piece)}
                result[position] = substitute(piece, values)
        return result.reshape(x.shape)

    def take(self, x: Traced, ids: np.ndarray) -> Traced:
        """The flat elements ``ids`` of ``x``, in the shape of ``ids``."""
        flat = ids.reshape(-1)
        if not isinstance(x, Rows) and (is_data(x) or flat.size <= max(x.size, 4)):
            return x.reshape(-1)[flat].reshape(ids.shape)
        x = self.rows(x)
        if x.which is None:
            return self.tidy(Rows(ids.shape, (self.gather(x.pieces[0], flat),)))
        which, local = x.which[flat], x.local()[flat]
        used = np.flatnonzero(np.bincount(which, minlength=len(x.pieces)))
        pieces = tuple(self.gather(x.pieces[i], local[which == i]) for i in used)
        which = np.searchsorted(used, which) if len(used) > 1 else None
        return self.tidy(Rows(ids.shape, pieces or (ZERO,), which))

    def tidy(self, x: Rows) -> Traced:
        """A short vector or small matrix of parameters is kept element by element.

        Not so a few counts plus a parameter, whose gamma functions must stay in one expression.
        """
        square = x.ndim > 1 and x.size == x.shape[-1] ** 2 == x.shape[-2] ** 2 <= 64
        if not (x.size <= 4 or square) or has_effects(x):
            return x
        data = (c.array for piece in x.pieces for c in columns(piece) if c.kind == "data")
        return x if any(array.dtype.kind == "i" for array in data) else self.small(x)

    def join(self, parts: Sequence[Traced]) -> Traced:
        """The flat elements of all parts, one part after another."""
        parts = [part for part in parts if part.size] or parts[:1]
        if all(map(is_data, parts)):
            return np.concatenate([np.ravel(part) for part in parts])  # type: ignore[arg-type]
        if not any(isinstance(p, Rows) or (is_data(p) and p.size > 256) for p in parts):
            return np.concatenate([self.small(part).ravel() for part in parts])
        pieces: list[Expr] = []
        which = []
        for part in map(self.rows, parts):
            own = np.zeros(part.size, np.intp) if part.which is None else part.which
            which.append(own + len(pieces))
            pieces += part.pieces
        size = sum(part.size for part in parts)
        return Rows((size,), tuple(pieces), np.concatenate(which) if len(pieces) > 1 else None)

    def broadcast(self, x: Traced, shape: tuple[int, ...]) -> Traced:
        if x.size == math.prod(shape):
            return x.reshape(shape)
        if isinstance(x, np.ndarray) and is_data(x):
            return np.broadcast_to(x, shape)
        if isinstance(x, np.ndarray) and x.size == 1:
            return self.tidy(Rows(shape, (x.item(),)))
        return self.take(x, np.broadcast_to(indices(x.shape), shape))

    def index(self, x: Traced, key: Any) -> Traced:
        return self.take(x, np.asarray(indices(x.shape)[key]))

    def map(self, function: Callable[..., Expr], *args: Traced) -> Traced:
        """``function`` applied element by element, with broadcasting."""
        shape = np.broadcast_shapes(*(x.shape for x in args))
        size = math.prod(shape)
        if not any(isinstance(x, Rows) for x in args):
            parameters = np.broadcast_shapes(*(x.shape for x in args if not is_data(x)))
            if math.prod(parameters) == size <= MAX_SMALL:
                flat = [np.broadcast_to(self.small(x), shape).flat for x in args]
                return objects([function(*each) for each in zip(*flat, strict=True)], shape)
        wide = [
            self.rows(x if x.size == 1 and not has_effects(x) else self.broadcast(x, shape))
            for x in (self.tidy(x) if isinstance(x, Rows) and x.size == 1 else x for x in args)
        ]
        split = [(len(x.pieces), x.which) for x in wide if x.which is not None]
        if not split:
            return self.tidy(Rows(shape, (function(*(x.pieces[0] for x in wide)),)))
        which = np.zeros(size, np.intp)
        for length, own in split:
            codes = which * length + own
            which = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
        locals_ = [None if x.which is None else x.local() for x in wide]
        pieces = []
        for piece in range(which.max() + 1):
            at = np.flatnonzero(which == piece)
            chosen = [
                self.gather(x.pieces[0], at)
                if x.which is None or local is None
                else self.gather(x.pieces[x.which[at[0]]], local[at])
                for x, local in zip(wide, locals_, strict=True)
            ]
            pieces.append(function(*chosen))
        return self.tidy(Rows(shape, tuple(pieces), which if len(pieces) > 1 else None))

    def segment_sum(self, x: Traced, segments: np.ndarray, shape: tuple[int, ...]) -> Traced:
        """Add each flat element of ``x`` to element ``segments[i]`` of the result."""
        size = math.prod(shape)
        kept = np.flatnonzero(~zeros(x))
        kept = kept[np.argsort(segments[kept], kind="stable")]
        counts = np.bincount(segments[kept], minlength=size)
        most = int(counts.max(initial=0))
        if has_effects(x) and most > MAX_SUMMANDS:
            raise Untraceable(f"adds up {most} of them")
        starts = np.cumsum(counts) - counts
        if not has_effects(x) and (size <= 4 or not isinstance(x, Rows) or most > MAX_SMALL):
            flat = self.small(x).ravel()[kept]
            sums = [add(*flat[s : s + n]) for s, n in zip(starts, counts, strict=True)]
            return objects(sums, shape)
        padded = self.join([x, np.zeros(1)])
        kept = np.append(kept, x.size)
        layers = [
            self.take(padded, kept[np.where(k < counts, starts + k, -1)].reshape(shape))
            for k in range(max(most, 1))
        ]
        return self.map(add, *layers)
