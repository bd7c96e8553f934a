"""Compile a written function with Numba, and keep it in memory and on disk."""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
import numpy as np
import platformdirs
import pytensor
import pytensor.scalar as ps
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from pgmm.algebra.expression import Expr, walk
from pgmm.kernel.writer import Writer

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_seconds = [0.0]


def compile_seconds() -> float:
    """Time spent so far on compiling or loading programs. Differences of it are what counts."""
    return _seconds[0]


@dataclass(frozen=True)
class Program:
    """Machine code, and the names of the entries in its table."""

    address: int
    slots: tuple[str, ...]
    functions: dict[str, int]  # the addresses of PyTensor's scalar functions, by slot
    library: Any

    def table(self, arguments: Mapping[str, Any]) -> np.ndarray:
        """Arrays are passed by address, so the caller must keep them alive."""
        values = (self.functions.get(name) or arguments[name] for name in self.slots)
        return np.array([address(x) if isinstance(x, np.ndarray) else x for x in values], np.int64)

    def changed(self, table: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
        """A copy of a table with those of these arguments that the program reads."""
        table = table.copy()
        for name, x in arguments.items():
            if name in self.slots:
                table[self.slots.index(name)] = address(x) if isinstance(x, np.ndarray) else x
        return table

    def __call__(self, table: np.ndarray) -> None:
        if _SIGNATURE(self.address)(address(table)):  # ctypes releases the interpreter's lock
            raise MemoryError("There is not enough memory for the kernel's work space.")


def address(x: np.ndarray) -> int:
    return x.ctypes.data


def cache_folder() -> Path:
    return Path(os.environ.get("PGMM_CACHE") or platformdirs.user_cache_dir("pgmm"))


def fingerprint(expressions: Iterable[Expr]) -> str:
    """Text that differs for different expressions, and is the same in every process."""
    roots, numbers, lines = list(expressions), dict[Expr, int](), []
    for x in walk(roots):
        numbers[x] = len(numbers)
        lines.append(f"{x.op} {x.value} {[numbers[a] for a in x.args]}")
    return "\n".join([*lines, str([numbers[root] for root in roots])])


def build(identity: str, write: Callable[[Writer], None]) -> Program:
    """The program that ``write`` makes. ``identity`` must determine it."""
    began = time.perf_counter()
    with global_compiler_lock:
        key = sha256(f"{_environment()}{identity}".encode()).hexdigest()
        name, path = f"pgmm_{key}", cache_folder() / f"{key}.kernel"
        if stored := _load(path):
            code, slots, foreign = stored
            library = _codegen().unserialize_library(code)
        else:
            writer = Writer(name)
            with np.errstate(over="ignore"):  # the bounds of expressions saturate by design
                write(writer)
            library = _codegen().create_library(name)
            library.enable_object_caching()
            library.add_ir_module(writer.finish())
            library.finalize()
            slots, foreign = tuple(writer.slots), writer.foreign
            _store(path, (library.serialize_using_object_code(), slots, foreign))
        functions = {slot: _scalar_function(*op).address for op, slot in foreign.items()}
        program = Program(library.get_pointer_to_function(name), slots, functions, library)
    _seconds[0] += time.perf_counter() - began
    return program


@cache
def _codegen() -> JITCPUCodegen:
    return JITCPUCodegen("pgmm")


@cache
def _environment() -> str:
    """All else that the machine code depends on: the processor, the libraries and our source."""
    package = Path(__file__).parent.parent
    files = sorted(path for part in ("algebra", "kernel") for path in (package / part).glob("*.py"))
    source = sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return (
        f"{_codegen().magic_tuple()}{numba.__version__}{pytensor.__version__}{sys.version}{source}"
    )


def _digest(path: Path, body: bytes) -> bytes:
    return sha256(path.name.encode() + body).digest()


def _load(path: Path) -> Any:
    """What was stored, or ``None`` if the file is absent, damaged or that of another program."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _digest(path, content[32:]):
            return pickle.loads(content[32:])
    return None


def _store(path: Path, record: Any) -> None:
    """Whole or not at all, as others may be reading. A read-only folder only costs time."""
    body = pickle.dumps(record)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(path, body) + body)
        os.replace(file.name, path)


@cache
def _scalar_function(op: Any, arity: int) -> Any:
    from pytensor.link.numba.dispatch import numba_funcify  # slow to import, and rarely needed

    inner = numba_funcify(op, node=op.make_node(*(ps.float64() for _ in range(arity))))
    wrappers = [
        lambda a: inner(a),
        lambda a, b: inner(a, b),
        lambda a, b, c: inner(a, b, c),
        lambda a, b, c, d: inner(a, b, c, d),
    ]
    signature = numba.float64(*[numba.float64] * arity)
    return numba.cfunc(signature, error_model="numpy")(wrappers[arity - 1])
