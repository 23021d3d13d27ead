"""The CPU: what it can do, its compiler and its threads. Importing this package loads no LLVM."""

from anygemm.runtimes.runtime import Runtime


def discover() -> list[Runtime]:
    from anygemm.runtimes.cpu.host import describe
    from anygemm.runtimes.cpu.runtime import CpuRuntime

    return [CpuRuntime(describe())]
