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

# These folders hold all the source that can affect generated code. Editing any of it invalidates the disk cache.
_GENERATING_FOLDERS = ("support", "epilogue", "core", "generators/cpu", "runtimes/cpu")

compiling = threading.RLock()  # lets only one thread at a time compile or load code


class Compiled(NamedTuple):
    address: int  # the routine's entry point
    engine: Any  # LLVM's execution engine, which owns the memory that holds the code


def compiled(routine: Routine) -> Compiled:
    """Compiles the routine, or finds it in a cache. The code stays valid for as long as the result is kept."""
    # The epilogue's repr joins the in-memory cache's key, to tell apart constants that compare equal: 0.0 and -0.0.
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
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(routine.isa))
    engine.add_object_file(binding.ObjectFileRef.from_data(binary))
    engine.finalize_object()
    return Compiled(engine.get_function_address(routine.name), engine)


@functools.cache
def _digest() -> str:
    """Returns a hash of the generators' source files.

    The disk cache's key holds this hash in place of the IR, so that a cache hit need not generate any IR.
    """
    package = Path(__file__).parents[2]
    files = sorted(
        file
        for folder in _GENERATING_FOLDERS
        for file in (package / folder).rglob("*.py*")
        if "__pycache__" not in file.parts
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def target_machine(isa: InstructionSet, triple: str | None = None, is_relocatable: bool = False) -> Any:
    """Returns an LLVM target machine: the architecture's baseline CPU, plus the features of `isa`.

    The host's own CPU model is not named, since that would let LLVM use features from outside the instruction set.
    Code that `is_relocatable` is for a linker, and other code is for loading into this process.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    triple = triple or binding.get_process_triple()
    is_x86 = triple.startswith("x86_64")
    loaded = {"reloc": "static" if is_x86 else "default", "jit": True}
    return binding.Target.from_triple(triple).create_target_machine(
        cpu="x86-64" if is_x86 else "generic",
        features=",".join(f"+{feature}" for feature in isa.features),
        **({"reloc": "pic", "codemodel": "small"} if is_relocatable else loaded),
    )


def object_code(routine: Routine, triple: str | None = None) -> bytes:
    """Compiles a routine for this machine, or for another `triple` whose target LLVM has initialised."""
    source = routine.llvm_ir()
    require_memory(COMPILING_BYTES, "compile a kernel")
    return emitted(binding.parse_assembly(source), target_machine(routine.isa, triple))


def emitted(module: Any, machine: Any) -> bytes:
    """Optimises a parsed module, and returns its object code."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The generators have already unrolled and vectorised, so the full pipeline would only take longer.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return machine.emit_object(module)
