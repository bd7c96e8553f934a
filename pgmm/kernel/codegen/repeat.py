"""Call programs many times over, each time with other arrays, without a return to Python."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmm.kernel.codegen.program import Program, standalone
from pgmm.kernel.codegen.routine import ONCE, in_turn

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
    standalone(in_turn)({"steps": jobs, "count": count * len(calls), "again": ONCE})
