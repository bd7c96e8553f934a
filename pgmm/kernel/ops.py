"""The kernel's programs as differentiable PyTensor Ops that compile under Numba.

Every Op maps ``(memory, inputs, given)`` to one matrix. ``inputs`` is a vector; ``given`` and the
result have a row for each cluster. ``memory`` holds the packed rows and the rules, with offsets in
place of addresses, so it can be copied and pickled. Nothing writes to it, so threads can share it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytensor
import pytensor.tensor as pt
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Op, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.rewriting.basic import register_specialize

from pgmm.kernel.codegen.program import Program, standalone
from pgmm.kernel.codegen.routine import FIRST_CODE, MEMORY, TABLE, WORK, Place, Routine, start
from pgmm.kernel.codegen.simd import LANES
from pgmm.kernel.rows import mode, nodes, variational
from pgmm.kernel.rows.kernel import Kernel, program
from pgmm.kernel.rows.packs import Form
from pgmm.kernel.rows.sweep import Sweep

# What a table's entry is counted from: nothing, or the start of one of three arrays.
_NUMBER, _MEMORY, _WORK, _INPUTS = range(4)
_FIRST_SLOT = 2 + FIRST_CODE  # of the addresses of code, in the table that starts a routine
# Numba never unloads a function, so the programs that its functions call must stay too.
_LINKED: dict[str, Program] = {}


@dataclass(frozen=True)
class Layout:
    """What the Ops' code depends on. The memory begins with one word for each of the names."""

    form: Form
    size: int  # of the inputs
    arrays: tuple[str, ...]
    numbers: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.arrays + self.numbers

    def width(self, name: str) -> int:
        return {"values": 1, "scores": self.size}.get(name, self.form.frame)


def freeze(kernel: Kernel, size: int, options: Mapping[str, Any]) -> tuple[Layout, Any]:
    """The layout and the memory for a kernel with ``size`` inputs, and its rules and settings."""
    packs = kernel.packs
    arguments: dict[str, Any] = {"with hessian": 0, "weight": packs.real}
    arguments |= {**kernel.arguments(size), **options}
    arguments |= {"cluster in lane": packs.cluster.astype(np.int64)}
    arrays = {k: np.ascontiguousarray(x) for k, x in arguments.items() if np.ndim(x)}
    numbers = {name: x for name, x in arguments.items() if name not in arrays}
    words = [x.ravel().view(np.int64) for x in arrays.values()]
    starts = np.cumsum([len(arguments), *map(len, words)])[:-1]
    memory = np.concatenate([starts, np.array([*numbers.values()], np.int64), *words])
    layout = Layout(kernel.form, size, tuple(arrays), tuple(numbers))
    return layout, pytensor.shared(memory, borrow=True)


class Stage(Op):
    """One program. The columns of ``given`` are its `reads`, and the result's its `writes`."""

    __props__ = ("layout",)
    write: ClassVar[Callable[[Sweep], None]]
    reads: ClassVar[tuple[str, ...]]
    writes: ClassVar[tuple[str, ...]]

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __str__(self) -> str:
        return type(self).__name__

    @property
    def width(self) -> int:
        return sum(map(self.layout.width, self.writes))

    @property
    def program(self) -> Program:
        return program(type(self).write, self.layout.form)

    def make_node(self, memory: Any, inputs: Any, given: Any) -> Apply:  # type: ignore[override]
        inputs = pt.as_tensor(inputs, ndim=1).astype("float64")
        given = pt.as_tensor(given, ndim=2).astype("float64")
        result = pt.tensor(dtype="float64", shape=(None, self.width))
        return Apply(self, [memory, inputs, given], [result])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(shapes[2][0], self.width)]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        code = self.program

        def call(table: np.ndarray) -> int:
            code(dict(zip(code.slots, table, strict=True)))
            return 0

        output_storage[0][0] = _runner(self, call)(*inputs)


class Mode(Stage):
    """Each cluster's frame, searched from those given: its mode, and a factor of ``inv(-h'')``."""

    write, reads, writes = mode.adapt, ("start",), ("frames",)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        given = pt.concatenate([outputs[0], cotangents[0]], axis=1)
        scores: Any = PullFrames(self.layout)(*inputs[:2], given)
        return [disconnected_type(), scores.sum(axis=0), disconnected_type()]


class PullFrames(Stage):
    write, reads, writes = mode.frames_vjp, ("frames", "cotangents"), ("scores",)


class Differentiate(Stage):
    write, reads, writes = nodes.differentiate, ("frames",), ("values", "scores", "cotangents")


class Integrate(Stage):
    """Each cluster's log integral by its rule in the given frame, less the packs' constants."""

    write, reads, writes = nodes.integrate, ("frames",), ("values",)
    derivative: ClassVar[type[Stage]] = Differentiate

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True], [True]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        weighted = self.derivative(self.layout)(*inputs) * cotangents[0]
        end = 1 + self.layout.size
        has_frames = "cotangents" in self.derivative.writes
        of_frames = weighted[:, end:] if has_frames else grad_not_implemented(self, 2, inputs[2])
        return [disconnected_type(), weighted[:, 1:end].sum(axis=0), of_frames]


class MaximiseBound(Stage):
    """The Gaussians with the best variational bounds, searched from those given."""

    write, reads, writes = variational.maximise, ("start",), ("frames",)


class DifferentiateBound(Stage):
    write, reads, writes = variational.bound, ("frames",), ("values", "scores")


class Bound(Integrate):
    """Each cluster's variational bound. At the best Gaussians, moving them does not change it."""

    write, derivative = variational.evaluate, DifferentiateBound


@register_specialize
@node_rewriter([Integrate])
def values_from_derivatives(fgraph: Any, node: Apply) -> list[Any] | None:
    """The sweep for the derivatives gives the values too."""
    wanted = node.op.derivative(node.op.layout)
    for other, _ in fgraph.clients[node.inputs[2]]:
        if other.op == wanted and other.inputs == node.inputs:
            return [other.outputs[0][:, :1]]
    return None


def _entries(op: Stage) -> np.ndarray:
    """For each slot of the table: its base, its word in the memory or -1, and its offset.

    The offset is in columns of lanes. The work space has those read, those written, then a Hessian.
    """
    layout, columns = op.layout, [*op.reads, *op.writes, "half hessian"]
    starts = np.cumsum([0, *map(layout.width, columns)])

    def entry(name: str) -> tuple[int, int, int]:
        if name in columns:
            return _WORK, -1, starts[columns.index(name)]
        if name == "inputs":
            return _INPUTS, -1, 0
        if name.endswith(" stride") or name in op.program.functions:
            return _NUMBER, -1, 0
        return _MEMORY if name in layout.arrays else _NUMBER, layout.names.index(name), 0

    return np.array([entry(name) for name in op.program.slots], np.int64)


def _runner(op: Stage, call: Any) -> Callable[..., np.ndarray]:
    """Fills a table and calls the program. It runs as it is, or compiled by Numba."""
    layout, entries, width, size = op.layout, _entries(op), op.width, op.layout.size
    reads, writes = (tuple(map(layout.width, names)) for names in (op.reads, op.writes))
    packs_at, clusters_at = map(layout.names.index, ("last pack", "cluster in lane"))
    read = sum(reads)

    def sweep(memory: np.ndarray, inputs: np.ndarray, given: np.ndarray) -> np.ndarray:
        lanes, clusters = memory[packs_at] * LANES, memory[memory[clusters_at] :]
        last = 0
        for lane in range(lanes):
            last = max(last, clusters[lane])
        if len(inputs) != size or given.shape[0] != last + 1 or given.shape[1] != read:
            raise ValueError("The inputs or the frames do not have the kernel's shape.")
        # The inputs go last. The copy makes them contiguous, and keeps them alive during the call.
        end = lanes * (read + width) + size * size
        work, found = np.zeros(end + size), np.empty((len(given), width))
        for i in range(size):
            work[end + i] = inputs[i]
        column = 0
        for n in reads:
            for lane in range(lanes):
                at = column * lanes + (lane - lane % LANES) * n + lane % LANES
                for j in range(n):
                    work[at + j * LANES] = given[clusters[lane], column + j]
            column += n
        here = np.int64(work.ctypes.data)
        bases = (np.int64(0), np.int64(memory.ctypes.data), here, here + 8 * end)
        table = np.empty(len(entries), np.int64)
        for i in range(len(entries)):
            base, word = entries[i, 0], entries[i, 1]
            value = memory[word] if word >= 0 else entries[i, 2] * lanes
            table[i] = value if base == _NUMBER else bases[base] + 8 * value
        if call(table):
            raise MemoryError("There is not enough memory for the kernel's work space.")
        column = 0
        for n in writes:
            for lane in range(lanes - 1, -1, -1):  # so that a cluster's first lane has the say
                at = (read + column) * lanes + (lane - lane % LANES) * n + lane % LANES
                for j in range(n):
                    found[clusters[lane], column + j] = work[at + j * LANES]
            column += n
        return found

    return sweep


def _linked(code: Program, addresses: Mapping[int, tuple[str, int]]) -> Any:
    """A call of the program for Numba, which first puts named ``addresses`` in slots of its table.

    Machine code is referred to by name, so what Numba keeps on disk holds no address.
    """
    name, own = _symbol(code)
    for symbol, address in [(name, own), *addresses.values()]:
        binding.add_symbol(symbol, address)

    @intrinsic
    def call(typing: Any, table: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data = context.make_array(table)(context, builder, args[0]).data
            word = ir.IntType(64)

            def declare(name: str) -> Any:
                kind = ir.FunctionType(word, [data.type])
                return builder.module.globals.get(name) or ir.Function(builder.module, kind, name)

            for slot, (symbol, _) in addresses.items():
                builder.store(
                    builder.ptrtoint(declare(symbol), word), builder.gep(data, [word(slot)])
                )
            return builder.call(declare(name), [data])

        return types.int64(table), generate

    return call


def _symbol(code: Program, slot: str | None = None) -> tuple[str, int]:
    """The name and the lasting address of a program, or of one of its functions."""
    code = _LINKED.setdefault(code.name, code)
    name = f"{code.name}_linked_{slot}"
    return name, code.address if slot is None else code.functions[slot]


def _cache_key(*parts: Any) -> str:
    return sha256(str(parts).encode() + Path(__file__).read_bytes()).hexdigest()


@register_funcify_and_cache_key(Stage)
def _funcify(op: Stage, **_: Any) -> tuple[Callable[..., np.ndarray], str]:
    code, layout = op.program, op.layout
    call = _linked(code, {code.slots.index(slot): _symbol(code, slot) for slot in code.functions})
    key = _cache_key(str(op), code.name, layout.size, layout.arrays, layout.numbers)
    return numba_njit(_runner(op, call)), key


class RunRoutine(Op):
    """A total and its gradient, by a routine with this ``code``.

    Its inputs are the routine's memory, the ``places`` in its work vector, and a vector.
    """

    itypes = [pt.lvector, pt.lvector, pt.dvector]  # noqa: RUF012
    otypes = [pt.dscalar, pt.dvector]  # noqa: RUF012

    def __init__(self, code: tuple[tuple[Program, str | None], ...]) -> None:
        self.code = code

    @classmethod
    def total(cls, routine: Routine, size: int, given: Place, result: Place, x: Any) -> Any:
        """The routine reads ``x`` at ``given``, and leaves the total and then its gradient."""
        places = np.array([size, given.start, given.stop, result.start])
        memory = pytensor.shared(routine.memory, borrow=True)
        return cls(routine.code).make_node(memory, pytensor.shared(places), x).outputs[0]

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(), shapes[2]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False, False], [False, False], [True, True]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        has_second = not isinstance(cotangents[1].type, DisconnectedType)
        slope = (
            grad_not_implemented(self, 2, inputs[2]) if has_second else cotangents[0] * outputs[1]
        )
        return [disconnected_type(), disconnected_type(), slope]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        def call(table: np.ndarray) -> int:
            standalone(start).run([*table[:_FIRST_SLOT], *Routine(inputs[0], self.code).addresses])
            return 0

        output_storage[0][0], output_storage[1][0] = _routine_runner(len(self.code), call)(*inputs)


def _routine_runner(count: int, call: Any) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """As `_runner`, with the table of `routine.start`."""

    def run(memory: np.ndarray, places: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, first, result = places[0], places[1], places[3]
        if len(x) != places[2] - first:
            raise ValueError("The inputs do not have the routine's shape.")
        work, table = np.empty(size + memory[0]), np.zeros(_FIRST_SLOT + count, np.int64)
        for i in range(len(x)):
            work[first + i] = x[i]
        table[2 + WORK] = np.int64(work.ctypes.data)
        table[0] = table[2 + MEMORY] = np.int64(memory.ctypes.data)
        table[1] = table[2 + TABLE] = table[2 + WORK] + 8 * size
        if call(table):
            raise MemoryError("There is not enough memory for the kernel's work space.")
        is_finite, gradient = np.isfinite(work[result]), np.zeros(len(x))
        for i in range(len(x) if is_finite else 0):
            gradient[i] = work[result + 1 + i]
        return np.array(work[result] if is_finite else -np.inf), gradient

    return run


@register_funcify_and_cache_key(RunRoutine)
def _funcify_routine(op: RunRoutine, **_: Any) -> tuple[Callable[..., Any], str]:
    symbols = {_FIRST_SLOT + i: _symbol(*each) for i, each in enumerate(op.code)}
    run = _routine_runner(len(op.code), _linked(standalone(start), symbols))
    return numba_njit(run), _cache_key([name for name, _ in symbols.values()])
