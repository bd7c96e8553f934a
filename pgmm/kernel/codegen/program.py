"""Compile a written function, and keep it in memory and on disk."""

from __future__ import annotations

import ctypes
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from struct import pack
from typing import Any
from uuid import uuid4

import numpy as np
import platformdirs
import pytensor
import pytensor.scalar as ps

from pgmm.algebra.expression import Expr, walk
from pgmm.files import replacing
from pgmm.kernel.codegen import machine
from pgmm.kernel.codegen.writer import Writer
from pgmm.threads import fork_safe_lock

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
MAX_STORED = 2000  # programs on disk, of some 20 kB each; those longest unused go first
_STORED_NAME = re.compile(r"[0-9a-f]{64}\.kernel")
_THIS_PROCESS = "<of this process>"  # marks the identity of a program that is not worth storing
_seconds = [0.0]
compiling = fork_safe_lock()  # a child must not inherit LLVM in the middle of its work


def compile_seconds() -> float:
    """Time spent so far on compiling or loading programs. Differences of it are what counts."""
    return _seconds[0]


class Program:
    """Machine code, whose one argument is a table with an entry for each of its ``slots``."""

    def __init__(
        self,
        code: bytes,
        name: str,
        dtypes: dict[str, Any],
        functions: dict[str, int],
        source: Any,
    ) -> None:
        self._loaded, self.name, self._source = machine.load(code), name, source
        self.slots, self._dtypes = tuple(dtypes), {k: np.dtype(x) for k, x in dtypes.items()}
        self.address = self._loaded.get_function_address(name)
        self.functions = functions  # the addresses of PyTensor's scalar functions, by slot
        self._call = _SIGNATURE(self.address)

    def __call__(self, arguments: Mapping[str, Any]) -> None:
        """Run on whole numbers and arrays. The interpreter's lock is released meanwhile."""
        entries = self.entries(arguments)
        self.run([address(x) if isinstance(x, np.ndarray) else x for x in entries])

    def entries(self, arguments: Mapping[str, Any]) -> list[Any]:
        """The argument of each slot. Machine code would misread any other type or layout."""
        known = {**arguments, **self.functions} if self.functions else arguments
        entries = [known[slot] for slot in self.slots]
        for (slot, dtype), x in zip(self._dtypes.items(), entries, strict=True):
            if isinstance(x, np.ndarray) and not (x.dtype == dtype and x.flags.c_contiguous):
                raise TypeError(
                    f"The kernel reads {slot!r} as {dtype} in one piece, but it is "
                    f"{x.dtype} with the strides {x.strides}."
                )
        return entries

    def run(self, table: list[int]) -> None:
        """Run on the table itself, which holds arrays by their addresses."""
        if self._call(pack(f"{len(table)}q", *table)):
            raise MemoryError("There is not enough memory for the kernel's work space.")

    def __reduce__(self) -> Any:
        """Another process may have another processor, so it builds its own."""
        return build, self._source


def address(x: np.ndarray) -> int:
    """``x.ctypes.data`` takes longer than a small program runs, but serves any array."""
    if x.size and x.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(x))
    return x.ctypes.data


def words(arguments: Mapping[str, Any]) -> dict[str, int]:
    """Whole numbers as they are, and arrays by address. The caller must keep those alive."""
    return {k: x.ctypes.data if isinstance(x, np.ndarray) else x for k, x in arguments.items()}


def cache_folder() -> Path:
    return Path(os.environ.get("PGMM_CACHE") or platformdirs.user_cache_dir("pgmm"))


def fingerprint(expressions: Iterable[Expr]) -> str:
    """Text that differs for different expressions, and is the same in every process."""
    roots, numbers, lines = list(expressions), dict[Expr, int](), []
    for x in walk(roots):
        numbers[x] = len(numbers)
        value = _identify(x.value) if x.op == "foreign" else x.value
        lines.append(f"{x.op} {value} {[numbers[a] for a in x.args]}")
    return "\n".join([*lines, str([numbers[root] for root in roots])])


@cache
def _identify(op: Any) -> str:
    """A user's scalar op can change under the same name, so only this process knows it again."""
    is_stock = type(op).__module__.startswith(("pytensor.", "pymc.")) and not hasattr(op, "fgraph")
    return str(op) if is_stock else f"{op} {_THIS_PROCESS} {uuid4()}"


def build(identity: str, write: Callable[[Writer], None]) -> Program:
    """The program that ``write`` makes. ``identity`` must determine it."""
    began = time.perf_counter()
    key = sha256(f"{_environment()}{identity}".encode()).hexdigest()
    name, path = f"pgmm_{key}", cache_folder() / f"{key}.kernel"
    with compiling:
        if not (record := _load(path)):
            writer = Writer(name)
            with np.errstate(over="ignore"):  # the bounds of expressions saturate by design
                write(writer)
            dtypes = {slot: writer.dtypes.get(slot, np.float64) for slot in writer.slots}
            record = machine.compiled(writer.finish()), dtypes, writer.foreign
            if _THIS_PROCESS not in identity:
                _store(path, record)
        code, dtypes, foreign = record
        functions = {slot: _scalar_function(*op).address for op, slot in foreign.items()}
        program = Program(code, name, dtypes, functions, (identity, write))
    _seconds[0] += time.perf_counter() - began
    return program


@cache
def standalone(write: Callable[..., None], *settings: int) -> Program:
    """The program that ``write(writer, *settings)`` makes, which reads no model's expression."""
    identity = f"{write.__module__}.{write.__name__} {settings}"
    return build(identity, lambda writer: write(writer, *settings))


@cache
def _environment() -> str:
    """All else that the machine code depends on: the processor, the libraries and our source."""
    package = Path(__file__).parents[2]
    files = sorted(
        path for part in ("algebra", "kernel") for path in (package / part).rglob("*.py")
    )
    source = sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return f"{machine.identity()}{pytensor.__version__}{sys.version}{source}"


def _digest(path: Path, body: bytes) -> bytes:
    return sha256(path.name.encode() + body).digest()


def _load(path: Path) -> Any:
    """What was stored, or ``None`` if the file is absent, damaged or that of another program."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _digest(path, content[32:]):
            with suppress(OSError):
                # Many file systems do not keep the time of a read themselves.
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return pickle.loads(content[32:])
    return None


def _store(path: Path, record: Any) -> None:
    """A read-only folder only costs time."""
    body = pickle.dumps(record)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(_digest(path, body) + body)
        _prune(path.parent)


def _prune(folder: Path) -> None:
    """Past the limit a tenth goes at once, so that the files' times are seldom read."""
    with os.scandir(folder) as entries:
        stored = [entry for entry in entries if _STORED_NAME.fullmatch(entry.name)]
    if len(stored) > MAX_STORED:
        stored.sort(key=lambda entry: entry.stat().st_atime_ns, reverse=True)
        for entry in stored[MAX_STORED - MAX_STORED // 10 :]:
            Path(entry).unlink(missing_ok=True)


@cache
def _scalar_function(op: Any, arity: int) -> Any:
    import numba  # slow to import, and rarely needed
    from pytensor.link.numba.dispatch import numba_funcify

    inner = numba_funcify(op, node=op.make_node(*(ps.float64() for _ in range(arity))))
    wrappers = [
        lambda a: inner(a),
        lambda a, b: inner(a, b),
        lambda a, b, c: inner(a, b, c),
        lambda a, b, c, d: inner(a, b, c, d),
    ]
    signature = numba.float64(*[numba.float64] * arity)
    return numba.cfunc(signature, error_model="numpy")(wrappers[arity - 1])
