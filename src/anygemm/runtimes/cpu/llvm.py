"""The one way in to LLVM. It ends the process when an allocation fails, so it is only entered with memory to spare."""

import sys

from anygemm.preparation import require_memory

__all__ = ["COMPILING_BYTES", "LOADING_BYTES", "binding"]

LIBRARY_BYTES = 192 << 20  # of address space, to map LLVM and run its initialisers
COMPILING_BYTES = 64 << 20
LOADING_BYTES = 8 << 20

if "llvmlite.binding" not in sys.modules:
    require_memory(LIBRARY_BYTES, "load LLVM")

from llvmlite import binding  # noqa: E402
