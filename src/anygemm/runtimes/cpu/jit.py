"""Compiles routines with LLVM, keeps their object code on disk, and loads it."""

import functools
import hashlib
import threading
from pathlib import Path
from typing import Any, NamedTuple

from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import Routine
from anygemm.runtimes.cache import cached_binary
from anygemm.runtimes.cpu.llvm import COMPILING_BYTES, LOADING_BYTES, binding, entered, require_executable_memory
from anygemm.support.fork_safety import preparing, require_memory

_GENERATING_FOLDERS = ("support", "epilogue", "core", "generators/cpu", "runtimes/cpu")

compiling = threading.RLock()


class Compiled(NamedTuple):
    address: int
    engine: Any  # owns the code


def compiled(routine: Routine) -> Compiled:
    """The code stays valid for as long as the result is kept."""
    # An epilogue's repr tells apart constants that compare equal, as 0 and -0 do.
    return _compiled(routine, repr(getattr(routine, "expression", None)))


@functools.lru_cache(maxsize=1024)
@preparing
def _compiled(routine: Routine, _epilogue: str) -> Compiled:
    key = (
        repr(routine),
        _digest(),
        str(binding.llvm_version_info),
        entered(binding.get_process_triple),
        *routine.isa.features,
    )
    with compiling:
        return entered(lambda: _loaded(routine, cached_binary(key, lambda: object_code(routine))))


def _loaded(routine: Routine, binary: bytes) -> Compiled:
    require_memory(LOADING_BYTES, "load a kernel")
    require_executable_memory()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(routine.isa))
    engine.add_object_file(binding.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return Compiled(engine.get_function_address(routine.name), engine)


@functools.cache
def _digest() -> str:
    """A hash of the generators' source. A cache key holds it in place of the IR, so a hit generates no IR."""
    package = Path(__file__).parents[2]
    files = sorted(
        file
        for folder in _GENERATING_FOLDERS
        for file in (package / folder).rglob("*.py*")
        if "__pycache__" not in file.parts
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _machine(isa: InstructionSet, triple: str | None = None) -> Any:
    """The architecture's baseline CPU with the set's features, so that nothing else of the host's can creep in."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    triple = triple or binding.get_process_triple()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu="x86-64" if triple.startswith("x86_64") else "generic",
        features=",".join(f"+{feature}" for feature in isa.features),
        reloc="static" if triple.startswith("x86_64") else "default",
        jit=True,
    )


def object_code(routine: Routine, triple: str | None = None) -> bytes:
    """For this machine, or for another `triple` whose target LLVM has initialised."""
    source = routine.llvm_ir()
    require_memory(COMPILING_BYTES, "compile a kernel")
    machine, module = _machine(routine.isa, triple), binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The generators have already unrolled and vectorised, so the full pipeline would only take longer.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return machine.emit_object(module)
