"""Call programs many times over, each time with other arrays, without a return to Python."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from pgmm.kernel.codegen import machine
from pgmm.kernel.codegen.program import Program, compiling

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)

type Call = tuple[Program, Mapping[str, Any]]


def addresses(array: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
    """Of an array's parts along its first axis, which must be contiguous and be kept alive."""
    assert array[0].flags.c_contiguous
    places = np.arange(len(array)) if which is None else which
    return array.ctypes.data + array.strides[0] * places


def repeat(count: int, *calls: Call) -> None:
    """Run the programs in turn, ``count`` times. An entry is one word, or one for each time."""
    tables, jobs = [], np.empty((count, len(calls), 2), np.int64)
    for i, (program, entries) in enumerate(calls):
        tables.append(table := np.empty((count, len(program.slots)), np.int64))
        known = {**entries, **program.functions}
        words = [known[slot] for slot in program.slots]
        table[:] = [0 if isinstance(word, np.ndarray) else word for word in words]
        for j, word in enumerate(words):
            if isinstance(word, np.ndarray):
                table[:, j] = word
        jobs[:, i, 0], jobs[:, i, 1] = program.address, addresses(table)
    if _loop()[1](jobs.ctypes.data, jobs.ctypes.data + jobs.nbytes):
        raise MemoryError("There is not enough memory for the kernel's work space.")


@cache
def _loop() -> tuple[Any, Any]:
    """Machine code that calls each (function, table) from a first address up to a last."""
    word, module = ir.IntType(64), ir.Module()
    function = ir.Function(module, ir.FunctionType(word, [word, word]), "pgmm_repeat")
    entry, body, end = (function.append_basic_block() for _ in range(3))
    first, last = function.args
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    job = builder.phi(word)
    program, table = (
        builder.load(builder.inttoptr(builder.add(job, word(offset)), word.as_pointer()))
        for offset in (0, 8)
    )
    callee = builder.inttoptr(program, ir.FunctionType(word, [word]).as_pointer())
    failure, following = builder.call(callee, [table]), builder.add(job, word(16))
    job.add_incoming(first, entry)
    job.add_incoming(following, body)
    is_fine = builder.icmp_unsigned("==", failure, word(0))
    builder.cbranch(builder.and_(is_fine, builder.icmp_unsigned("<", following, last)), body, end)
    ir.IRBuilder(end).ret(failure)
    with compiling:
        loaded = machine.load(machine.compiled(module))
    return loaded, _SIGNATURE(loaded.get_function_address(function.name))
