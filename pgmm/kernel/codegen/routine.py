"""Programs that run one after another in machine code, with no Python between them.

Code that is written against a `Runner` works at once. Given a `Recorder`, the same code only lists
its calls, and the arrays that it asks for become places in one work vector. The list is a
`Routine`. A small model's programs take less time than calling them does, and a sampler can call a
routine without the interpreter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from pgmm.algebra.expression import Expr
from pgmm.kernel.codegen.program import Program, address, standalone
from pgmm.kernel.codegen.simd import INT, LANES
from pgmm.kernel.codegen.writer import Cell, Int, Writer

# What a table's entry is counted from. The addresses of machine code come after these.
NUMBER, WORK, TABLE, MEMORY, FIRST_CODE = range(5)
ONCE = np.zeros(1)  # as ``again``, it ends a loop after its first round
# The NaN that fills a recorder's arrays. Copies and arithmetic keep its bits, and so betray NumPy.
_UNKNOWN = 0x7FF8_0000_0BAD_0BAD


def as_whole(w: Writer, x: Expr) -> Int:
    """A number that is the same in all lanes, as an index."""
    return Int(w.code, w.code.fptosi(w.code.extract_element(w.emit(x).value, INT(0)), INT))


def _call(w: Writer, function: Int, table: Int) -> None:
    """Call another program, and fail if it does."""
    code = w.code
    callee = code.inttoptr(function.value, ir.FunctionType(INT, [INT]).as_pointer())
    with w.when(Int(code, code.call(callee, [table.value]))):
        code.ret(INT(1))


def in_turn(w: Writer) -> None:
    """Each of the ``steps``, a program and its table, for as long as ``again`` is not zero."""
    again = Cell(w, 1)
    with w.repeat(again):
        for i in w.range(w.argument("count")):
            _call(w, w.whole("steps", 2 * i), w.whole("steps", 2 * i + 1))
        again.set(w.number("again"))


def start(w: Writer) -> None:
    """Fill the tables in, and call the last program.

    Its own table holds the addresses of the memory and of room for the tables, and then the bases.
    """
    code, (_, room) = w.code, map(w.argument, ("memory", "table"))
    bases, table = code.function.args[0], code.inttoptr(room.value, INT.as_pointer())
    count = w.whole("memory", 0)
    for i in w.range(count):
        kind = w.whole("memory", 2 * i + 1) + 2
        entry = Int(code, code.load(code.gep(bases, [kind.value]))) + w.whole("memory", 2 * i + 2)
        code.store(entry.value, code.gep(table, [i.value]))
    _call(w, w.whole("table", count - 2), w.whole("table", count - 1))


def _clear(w: Writer) -> None:
    w.array("result").fill(w.argument("vectors"))


def _add(w: Writer) -> None:
    result, x = w.array("result"), w.array("x")
    for i in w.range(w.argument("vectors")):
        result[i] += x[i]


def _take(w: Writer) -> None:
    for i in w.range(w.argument("count")):
        w.set_number("result", i, w.number("x", w.whole("places", i)))


class Runner:
    """Calls each program at once."""

    is_recording = False

    def empty(self, *shape: int) -> np.ndarray:
        return np.empty(shape)

    def zeros(self, *shape: int) -> np.ndarray:
        return np.zeros(shape)

    def copy(self, x: np.ndarray) -> np.ndarray:
        return np.array(x, float, order="C")

    def assign(self, result: np.ndarray, x: np.ndarray) -> None:
        result[...] = x

    def add(self, result: np.ndarray, x: np.ndarray) -> None:
        result += x

    def take(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Elements of the flattened ``x``, in the shape of their ``places``."""
        return x.take(places)

    def loop(self, again: np.ndarray) -> Iterator[None]:
        """The body of a ``for`` over it runs once, and then while ``again[0]`` is not zero."""
        yield
        while again[0]:
            yield

    def __call__(self, program: Program, arguments: Mapping[str, Any]) -> None:
        program(arguments)


NOW = Runner()


@dataclass(frozen=True)
class Place:
    """Where an array lies in a work vector."""

    start: int
    stop: int
    shape: tuple[int, ...]

    def of(self, work: np.ndarray) -> np.ndarray:
        return work[self.start : self.stop].reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Routine:
    """Calls that were recorded. Nothing writes to it, so threads can share it.

    Attributes
    ----------
    memory
        The number of the tables' entries, each one's base and offset, and the constant arrays. It
        holds no address, so it can be copied and pickled.
    code
        For each further base, a program, and the slot of one of its functions or else ``None``.
    """

    memory: np.ndarray
    code: tuple[tuple[Program, str | None], ...]

    @property
    def addresses(self) -> list[int]:
        return [p.address if slot is None else p.functions[slot] for p, slot in self.code]

    def __call__(self, work: np.ndarray) -> None:
        table = np.empty(self.memory[0], np.int64)
        at_work, at_table, at_memory = map(address, (work, table, self.memory))
        standalone(start).run(
            [at_memory, at_table, 0, at_work, at_table, at_memory, *self.addresses]
        )


def _read_fields(kind: type, readers: list[Callable[[np.ndarray], Any]], work: np.ndarray) -> Any:
    return kind(*[read(work) for read in readers])


def _as_it_is(x: Any, work: np.ndarray) -> Any:
    return x


class Recorder(Runner):
    """Lists the calls. NumPy may take views of its arrays, but they hold no values.

    Any other array is a constant. All its arrays have whole vectors, and ``size`` is their total.
    """

    is_recording = True

    def __init__(self) -> None:
        self.size = 0
        self._arrays: dict[int, tuple[np.ndarray, int]] = {}
        self._begin()

    def _begin(self) -> None:
        self._entries: list[tuple[int, int]] = []
        self._calls: list[tuple[int, int]] = []
        self._constants: dict[int, tuple[np.ndarray, int]] = {}
        self._constants_size = 0
        self._code: dict[tuple[Program, str | None], int] = {}

    def empty(self, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        whole = np.empty(size + -size % LANES)
        whole.view(np.int64).fill(_UNKNOWN)
        self._arrays[id(whole)] = whole, self.size
        self.size += whole.size
        return whole[:size].reshape(shape)

    def zeros(self, *shape: int) -> np.ndarray:
        self.clear(result := self.empty(*shape))
        return result

    def clear(self, x: np.ndarray) -> None:
        self(standalone(_clear), {"result": x, "vectors": -(-x.size // LANES)})

    def add(self, result: np.ndarray, x: np.ndarray) -> None:
        """Add ``x`` to the whole of one of its arrays."""
        self(standalone(_add), {"result": result, "x": x, "vectors": -(-x.size // LANES)})

    def copy(self, x: np.ndarray) -> np.ndarray:
        self.assign(result := self.empty(*x.shape), x)
        return result

    def assign(self, result: np.ndarray, x: np.ndarray) -> None:
        self.clear(result)
        self.add(result, x)

    def take(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        result = self.empty(*places.shape)
        self(standalone(_take), {"result": result, "x": x, "places": places, "count": places.size})
        return result

    def reader(self, x: Any) -> Callable[[np.ndarray], Any]:
        """A function that gives ``x`` with its values from a work vector, to go on with at once.

        ``x`` is an array, or a dataclass that holds some, to any depth.
        """
        if isinstance(x, np.ndarray) and id(x.base) in self._arrays:
            return self.place(x).of
        if is_dataclass(x):
            kind: Any = type(x)
            readers = [self.reader(getattr(x, field.name)) for field in fields(x)]
            return partial(_read_fields, kind, readers)
        return partial(_as_it_is, NOW if x is self else x)

    def place(self, x: np.ndarray) -> Place:
        whole, first = self._arrays[id(x.base)]
        first += (x.ctypes.data - whole.ctypes.data) // 8 if x.size != whole.size else 0
        return Place(first, first + x.size, x.shape)

    def __call__(self, program: Program, arguments: Mapping[str, Any]) -> None:
        pairs = zip(program.slots, program.entries(arguments), strict=True)
        entries = [
            (self._base(program, slot), 0) if slot in program.functions else self._entry(x)
            for slot, x in pairs
        ]
        self._record(program, entries)

    def loop(self, again: np.ndarray) -> Iterator[None]:
        outside, self._calls = self._calls, []
        yield
        inside, self._calls = self._calls, outside
        self._record_steps(inside, again)

    def routine(self) -> Routine:
        """The calls since the last routine. A later one can use the arrays of earlier ones."""
        self._record_steps(self._calls[:], ONCE)
        entries = np.array([*self._entries, *self._step(self._calls[-1])], np.int64)
        head = 1 + entries.size + -(1 + entries.size) % LANES
        entries[entries[:, 0] == MEMORY, 1] += 8 * head
        memory = np.zeros(head + self._constants_size, np.int64)
        memory[0], memory[1 : 1 + entries.size] = len(entries), entries.ravel()
        for x, first in self._constants.values():
            memory[head + first : head + first + x.size] = x.ravel().view(np.int64)
        result = Routine(memory, tuple(self._code))
        self._begin()
        return result

    def _base(self, program: Program, slot: str | None = None) -> int:
        return self._code.setdefault((program, slot), FIRST_CODE + len(self._code))

    def _entry(self, x: Any) -> tuple[int, int]:
        if not isinstance(x, np.ndarray):
            return NUMBER, x
        if id(x.base) in self._arrays:
            return WORK, 8 * self.place(x).start
        if (key := id(x)) not in self._constants:
            if x.size and x.ravel().view(np.int64)[0] == _UNKNOWN:
                raise TypeError("NumPy has computed with a recorded array, which holds no values.")
            self._constants[key] = x, self._constants_size
            self._constants_size += x.size + -x.size % LANES
        return MEMORY, 8 * self._constants[key][1]

    def _record(self, program: Program, entries: list[tuple[int, int]]) -> None:
        self._calls.append((self._base(program), len(self._entries)))
        self._entries += entries

    def _step(self, call: tuple[int, int]) -> list[tuple[int, int]]:
        return [(call[0], 0), (TABLE, 8 * call[1])]

    def _record_steps(self, calls: list[tuple[int, int]], again: np.ndarray) -> None:
        own = {"count": (NUMBER, len(calls)), "steps": (TABLE, 8 * len(self._entries))}
        own["again"] = self._entry(again)
        self._entries += [entry for call in calls for entry in self._step(call)]
        program = standalone(in_turn)
        self._record(program, [own[slot] for slot in program.slots])
