"""The CPU: what it can do, its compiler and its threads. Importing this package loads no LLVM."""

import sys

from anygemm.runtimes.cpu.headroom import LIBRARY_BYTES, require_memory
from anygemm.runtimes.runtime import Runtime


def discover() -> list[Runtime]:
    if "llvmlite.binding" not in sys.modules:
        require_memory(LIBRARY_BYTES, "load LLVM")
    from anygemm.runtimes.cpu.host import describe
    from anygemm.runtimes.cpu.runtime import CpuRuntime

    return [CpuRuntime(describe())]
