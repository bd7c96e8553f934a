"""Write a function for Numba's code generator, in terms of expressions, arrays and loops.

Every number is a vector of `LANES` doubles. The function has one argument, a table of whole
numbers and addresses, which are asked for by name as the function is written.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import count
from operator import add, mul
from typing import Any

import numpy as np
import pytensor.scalar as ps
from llvmlite import ir

from pgmm.algebra.calculus import Difference
from pgmm.algebra.expression import Expr, Operand, factors, intercept, lift, summands, symbol
from pgmm.kernel.codegen import simd
from pgmm.kernel.codegen.lowering import LOWERED, NATIVE
from pgmm.kernel.codegen.simd import DOUBLE, DOUBLES, INT, INTS, LANES, Vector

_BYTES = ir.IntType(8).as_pointer()
_RELATIONS = {"lt": "<", "le": "<=", "eq": "=="}


class Int:
    """A whole number known when the function runs: one for all lanes, or one for each."""

    def __init__(self, code: ir.IRBuilder, value: ir.Value) -> None:
        self.code, self.value = code, value

    def _binary(self, name: str, other: Index) -> Int:
        pair = [self.value, _int(other)]
        if any(map(_differs_by_lane, (self, other))):
            pair = [simd.splat(self.code, x) if x.type == INT else x for x in pair]
        return Int(self.code, getattr(self.code, name)(*pair))

    def __add__(self, other: Index) -> Int:
        return self._binary("add", other)

    def __sub__(self, other: Index) -> Int:
        return self._binary("sub", other)

    def __mul__(self, other: Index) -> Int:
        return self._binary("mul", other)

    def __mod__(self, other: Index) -> Int:
        return self._binary("urem", other)

    def at_most(self, other: Index) -> Int:
        smaller = self.code.icmp_signed("<", self.value, _int(other))
        return Int(self.code, self.code.select(smaller, self.value, _int(other)))

    __radd__ = __add__
    __rmul__ = __mul__


type Index = Int | int


def _int(x: Index) -> ir.Value:
    return x.value if isinstance(x, Int) else INT(x)


def _lanes(code: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [code.extract_element(vector, INT(lane)) for lane in range(LANES)]


def _differs_by_lane(x: Index) -> bool:
    return isinstance(x, Int) and x.value.type == INTS


class Array:
    """Vectors in memory. Reading one gives a symbol for its value at that moment.

    With an index for each lane, each lane reads or writes its own element of its own vector.
    """

    def __init__(self, writer: Writer, pointer: ir.Value) -> None:
        self.writer, self.pointer = writer, pointer

    def at(self, start: Index) -> Array:
        return Array(self.writer, self.writer.code.gep(self.pointer, [_int(start)]))

    def __getitem__(self, index: Index) -> Expr:
        if _differs_by_lane(index):
            return self.writer.gathered(self._elements(index))
        return self.writer.name(self.writer.code.load(self.at(index).pointer, align=8))

    def __setitem__(self, index: Index, x: Operand) -> None:
        code, value = self.writer.code, self.writer.emit(x).value
        if _differs_by_lane(index):
            for element, pointer in zip(_lanes(code, value), self._elements(index), strict=True):
                code.store(element, pointer)
        else:
            code.store(value, self.at(index).pointer, align=8)

    def _elements(self, index: Index) -> list[ir.Value]:
        code = self.writer.code
        first, places = code.bitcast(self.pointer, DOUBLE.as_pointer()), _int(index * LANES)
        return [
            code.gep(first, [code.add(at, INT(i))]) for i, at in enumerate(_lanes(code, places))
        ]

    def fill(self, length: Index, x: Operand = 0) -> None:
        for i in self.writer.range(length):
            self[i] = x


class Cell:
    """A variable, kept in a register."""

    def __init__(self, writer: Writer, start: Operand = 0) -> None:
        with writer.code.goto_entry_block():
            self._array = Array(writer, writer.code.alloca(DOUBLES))
        self.set(start)

    def get(self) -> Expr:
        return self._array[0]

    def set(self, x: Operand) -> None:
        self._array[0] = x

    def add(self, x: Operand) -> None:
        self.set(self.get() + x)


class Writer:
    """One function under construction."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(INT, [INT.as_pointer()]), name)
        self.code = ir.IRBuilder(function.append_basic_block("entry"))
        body = function.append_basic_block("body")
        self.code.branch(body)
        self.code.position_at_end(body)
        self.slots: dict[str, ir.Value] = {}
        self.dtypes: dict[str, type] = {}  # of the slots that are read as arrays
        self.foreign: dict[Any, str] = {}  # PyTensor scalar ops, by the slot of their address
        self._scopes: list[dict[Expr, Vector]] = [{}]
        self._depths: dict[Any, int] = {}
        self._serial = count()
        self._memory: list[ir.Value] = []

    def finish(self) -> ir.Module:
        for block in self._memory:
            simd.call(self.code, "free", ir.VoidType(), block)
        self.code.ret(INT(0))
        return self.module

    def argument(self, name: str) -> Int:
        if name not in self.slots:
            with self.code.goto_entry_block():
                slot = self.code.gep(self.code.function.args[0], [INT(len(self.slots))])
                self.slots[name] = self.code.load(slot)
        return Int(self.code, self.slots[name])

    def _pointer(self, name: str, kind: ir.Type, index: Index = 0) -> ir.Value:
        self.dtypes[name] = np.int64 if kind == INT else np.float64
        base = self.code.inttoptr(self.argument(name).value, kind.as_pointer())
        return self.code.gep(base, [_int(index)])

    def array(self, name: str) -> Array:
        return Array(self, self._pointer(name, DOUBLES))

    def whole(self, name: str, index: Index) -> Int:
        """An element of an array of whole numbers."""
        return Int(self.code, self.code.load(self._pointer(name, INT, index)))

    def number(self, name: str, index: Index = 0) -> Expr:
        """An element of an array of single doubles, in every lane; or each lane's own."""
        if _differs_by_lane(index):
            return self.gathered(self._pointers(name, index))
        return self.name(simd.splat(self.code, self.code.load(self._pointer(name, DOUBLE, index))))

    def set_number(self, name: str, index: Index, x: Expr) -> None:
        first = self.code.extract_element(self.emit(x).value, INT(0))
        self.code.store(first, self._pointer(name, DOUBLE, index))

    def add_lanes(self, name: str, index: Index, x: Expr) -> None:
        """Add every lane to an element of an array of single doubles; or each to its own."""
        code = self.code
        if not _differs_by_lane(index):
            return self.set_number(name, index, self.number(name, index) + self.across(x))
        elements = _lanes(code, self.emit(x).value)
        for element, pointer in zip(elements, self._pointers(name, index), strict=True):
            code.store(code.fadd(code.load(pointer), element), pointer)

    def _pointers(self, name: str, index: Index) -> list[ir.Value]:
        first = self._pointer(name, DOUBLE)
        return [self.code.gep(first, [at]) for at in _lanes(self.code, _int(index))]

    def gathered(self, pointers: list[ir.Value]) -> Expr:
        """The doubles at these addresses, one in each lane."""
        vector = ir.Constant(DOUBLES, None)
        for lane, pointer in enumerate(pointers):
            vector = self.code.insert_element(vector, self.code.load(pointer), INT(lane))
        return self.name(vector)

    def indices(self, x: Expr) -> Int:
        """Each lane's value as a whole number."""
        return Int(self.code, self.code.fptosi(self.emit(x).value, INTS))

    def real(self, x: Int) -> Expr:
        return self.name(simd.splat(self.code, self.code.sitofp(x.value, DOUBLE)))

    def scratch(self, *lengths: str | int) -> Array:
        """Memory for as many vectors as the product of these numbers and arguments.

        It lives as long as the call. If there is none to be had, the function returns 1.
        """
        code = self.code
        sizes = [self.argument(n) if isinstance(n, str) else n for n in lengths]
        with code.goto_entry_block():
            size = reduce(mul, sizes, Int(code, INT(8 * LANES))) + 64
            block = simd.call(code, "malloc", _BYTES, size.value)
            gap = code.and_(code.neg(code.ptrtoint(block, INT)), INT(63))
            pointer = code.bitcast(code.gep(block, [gap]), DOUBLES.as_pointer())
        self._memory.append(block)
        with code.if_then(code.icmp_unsigned("==", block, _BYTES(None)), likely=False):
            code.ret(INT(1))
        return Array(self, pointer)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Symbols that are bound inside, and all that is computed there, end with it."""
        self._scopes.append({})
        yield
        self._scopes.pop()

    def range(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Int]:
        """A loop: the body of a ``for`` over it is written once."""
        code, before, head = self.code, self.code.block, self.code.append_basic_block()
        code.branch(head)
        code.position_at_end(head)
        index = code.phi(INT)
        index.add_incoming(_int(start), before)
        with code.if_then(code.icmp_signed("<", index, _int(stop))), self.scope():
            yield Int(code, index)
            index.add_incoming(code.add(index, INT(step), flags=["nsw"]), code.block)
            code.branch(head)

    @contextmanager
    def when(self, condition: Int | Expr) -> Iterator[None]:
        """Code that runs if a whole number, or any lane of an expression, is not zero."""
        with self.code.if_then(self._any(condition)), self.scope():
            yield

    @contextmanager
    def repeat(self, running: Cell) -> Iterator[None]:
        """Code that runs again while any lane of ``running`` is not zero."""
        body, after = self.code.append_basic_block(), self.code.append_basic_block()
        self.code.branch(body)
        self.code.position_at_end(body)
        with self.scope():
            yield
            self.code.cbranch(self._any(running.get()), body, after)
        self.code.position_at_end(after)

    def any(self, condition: Expr) -> Int:
        """One if any lane is not zero, and else zero."""
        return Int(self.code, self.code.zext(self._any(condition), INT))

    def _any(self, x: Int | Expr) -> ir.Value:
        if isinstance(x, Int):
            return self.code.icmp_signed("!=", x.value, INT(0))
        bits = self.code.bitcast(self.emit(x).test("!=", 0), ir.IntType(LANES))
        return self.code.icmp_unsigned("!=", bits, bits.type(0))

    def name(self, value: ir.Value) -> Expr:
        x = symbol("register", next(self._serial))
        self.bind(x, Vector(self.code, value))
        return x

    def bind(self, leaf: Expr, x: Operand | Vector) -> None:
        """Give a symbol its value, until the present scope ends."""
        self._scopes[-1][leaf] = x if isinstance(x, Vector) else self.emit(x)
        self._depths[leaf.value] = len(self._scopes)

    def define(self, x: Expr, value: Expr) -> None:
        """Use ``value`` for the equal but dearer ``x``, until the present scope ends."""
        self._scopes[-1][x] = self.emit(value)

    def hold(self, x: Operand) -> Expr:
        """A symbol for ``x``, so that later algebra does not open it."""
        return self.name(self.emit(x).value)

    def across(self, x: Expr) -> Expr:
        """The sum over the lanes, in every lane."""
        return self.name(self.emit(x).total().value)

    def uniform(self, counter: Expr) -> Expr:
        return self.name(simd.uniform(self.emit(counter), self.argument("seed").value).value)

    def emit(self, x: Operand) -> Vector:
        x = lift(x)
        for scope in reversed(self._scopes):
            if x in scope:
                return scope[x]
        value = self._scopes[-1][x] = self._compute(x)
        return value

    def _depth(self, pair: tuple[Expr, Any]) -> int:
        return max((self._depths[leaf] for leaf in pair[0].symbols), default=0)

    def _compute(self, x: Expr) -> Vector:
        # Parts that change least come first, so that the compiler can lift them out of loops.
        if x.op == "constant":
            return Vector(self.code, ir.Constant(DOUBLES, x.value))
        if x.op == "sum":
            ordered = sorted(summands(x), key=self._depth)
            terms = (self.emit(t) if c == 1 else self.emit(t) * c for t, c in ordered)
            return reduce(add, terms, self.emit(intercept(x)) if intercept(x) else next(terms))
        if x.op == "product":
            if x.value == (-1,):
                return 1 / self.emit(x.args[0])
            powers = sorted(factors(x), key=self._depth)
            bases = (b if p > 0 else b**-1 for b, p in powers for _ in range(abs(p)))
            return reduce(mul, map(self.emit, bases))
        if x.op in LOWERED:
            return self.emit(LOWERED[x.op](*x.args))
        if isinstance(x.value, Difference):
            return self.emit(x.value.stencil(x.args))
        if x.op == "symbol":
            raise KeyError(f"{x} has no value here")
        first, *rest = map(self.emit, x.args)
        if x.op in NATIVE:
            return NATIVE[x.op](first)
        if x.op == "switch":
            return first.where(first.test("!=", 0), *rest)
        if x.op in _RELATIONS:
            return first.where(first.test(_RELATIONS[x.op], *rest), 1, 0)
        if x.op in ("and", "or"):
            join = self.code.and_ if x.op == "and" else self.code.or_
            return first.where(join(first.test("!=", 0), rest[0].test("!=", 0)), 1, 0)
        return self._call(x.value or getattr(ps, x.op), [first, *rest])

    def _call(self, op: Any, args: list[Vector]) -> Vector:
        """Any other function is PyTensor's own, compiled by Numba and called lane by lane."""
        slot = self.foreign.setdefault((op, len(args)), f"function{len(self.foreign)}")
        kind = ir.FunctionType(DOUBLE, [DOUBLE] * len(args)).as_pointer()
        function = self.code.inttoptr(self.argument(slot).value, kind)
        result = ir.Constant(DOUBLES, None)
        for lane in map(INT, range(LANES)):
            value = self.code.call(
                function, [self.code.extract_element(a.value, lane) for a in args]
            )
            result = self.code.insert_element(result, value, lane)
        return Vector(self.code, result)
