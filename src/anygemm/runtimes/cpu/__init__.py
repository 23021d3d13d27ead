"""The CPU runtime: it detects the CPU's features, compiles generated code with LLVM and runs that code on threads.

Importing this package does not load LLVM.
"""

from anygemm.runtimes.runtime import Runtime


def discover() -> list[Runtime]:
    from anygemm.runtimes.cpu.host import describe
    from anygemm.runtimes.cpu.runtime import CpuRuntime

    return [CpuRuntime(describe())]
