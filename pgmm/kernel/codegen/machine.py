"""Machine code for this processor, by llvmlite, which is Numba's code generator.

Numba itself takes longer to import than a small model takes to fit.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import llvmlite
from llvmlite import binding, ir

from pgmm.compat import llvmlite_lock
from pgmm.threads import fork_safe_lock

# Any thread calls LLVM when it frees a program, so a fork must wait for that too.
fork_safe_lock(llvmlite_lock())


@cache
def _processor() -> tuple[str, str, str]:
    features = ""
    with suppress(RuntimeError):  # LLVM cannot list them on every platform
        features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def identity() -> str:
    """What machine code depends on, apart from its source."""
    return f"{_processor()} {llvmlite.__version__}"


def _target() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = _processor()
    return binding.Target.from_triple(triple).create_target_machine(name, features, 1, jit=True)


def compiled(module: ir.Module) -> bytes:
    """An object file.

    The loops are vectors already, and their bodies are long. So LLVM's higher levels, and its
    unrolling above all, would more than double the wait and gain no speed.
    """
    target = _target()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = binding.create_pass_builder(target, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return target.emit_object(parsed)


def load(code: bytes) -> binding.ExecutionEngine:
    """An object file in memory, where it stays for as long as the result is kept."""
    # In LLVM's global context: the garbage collector could free one of its own before the engine.
    empty = binding.parse_assembly("")
    engine = binding.create_mcjit_compiler(empty, _target())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
