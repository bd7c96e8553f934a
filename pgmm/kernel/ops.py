"""A recorded routine as a differentiable PyTensor Op that compiles under Numba.

The routine's memory holds the packed rows and the rules, with offsets in place of addresses, so it
can be copied and pickled. Nothing writes to it, so threads can share it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pgmm.kernel.codegen.program import Program, standalone
from pgmm.kernel.codegen.routine import FIRST_CODE, MEMORY, TABLE, WORK, Recorder, Routine, start

_FIRST_SLOT = 2 + FIRST_CODE  # of the addresses of code, in the table that starts a routine
# Numba never unloads a function, so the programs that its functions call must stay too.
_LINKED: dict[str, Program] = {}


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


class RunRoutine(Op):
    """Values and their Jacobian in a vector, by a routine with this ``code``.

    Its inputs are the routine's memory, the ``places`` in its work vector, and that vector.
    """

    itypes = [pt.lvector, pt.lvector, pt.dvector]  # noqa: RUF012
    otypes = [pt.dvector, pt.dmatrix]  # noqa: RUF012

    def __init__(self, code: tuple[tuple[Program, str | None], ...]) -> None:
        self.code = code

    @classmethod
    def values(cls, run: Recorder, given: np.ndarray, result: np.ndarray, x: Any) -> Any:
        """What was recorded, with ``x`` as ``given``. A ``result``'s row is a value and its slopes.

        Arrays are shared variables, so that other data of the same structure compile nothing.
        """
        routine, own = run.routine(), run.place(given)
        places = np.array([run.size, own.start, own.stop, run.place(result).start, len(result)])
        memory = pytensor.shared(routine.memory, borrow=True)
        return cls(routine.code).make_node(memory, pytensor.shared(places), x).outputs[0]

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        count = node.inputs[1][4]
        return [(count,), (count, shapes[2][0])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False, False], [False, False], [True, True]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if isinstance(cotangents[1].type, DisconnectedType):
            slope = (cotangents[0][:, None] * outputs[1]).sum(axis=0)
        else:
            slope = grad_not_implemented(self, 2, inputs[2])
        return [disconnected_type(), disconnected_type(), slope]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        def call(table: np.ndarray) -> int:
            standalone(start).run([*table[:_FIRST_SLOT], *Routine(inputs[0], self.code).addresses])
            return 0

        output_storage[0][0], output_storage[1][0] = _runner(len(self.code), call)(*inputs)


def _runner(count: int, call: Any) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Fills the table of `routine.start`, and calls it. It runs as it is, or under Numba."""

    def run(memory: np.ndarray, places: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, first, result, rows = places[0], places[1], places[3], places[4]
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
        values, slopes = np.full(rows, -np.inf), np.zeros((rows, len(x)))
        for row in range(rows):
            at = result + row * (1 + len(x))
            if np.isfinite(work[at]):
                values[row] = work[at]
                for i in range(len(x)):
                    slopes[row, i] = work[at + 1 + i]
        return values, slopes

    return run


@register_funcify_and_cache_key(RunRoutine)
def _funcify(op: RunRoutine, **_: Any) -> tuple[Callable[..., Any], str]:
    symbols = {_FIRST_SLOT + i: _symbol(*each) for i, each in enumerate(op.code)}
    run = _runner(len(op.code), _linked(standalone(start), symbols))
    names = str([name for name, _ in symbols.values()])
    return numba_njit(run), sha256(names.encode() + Path(__file__).read_bytes()).hexdigest()
