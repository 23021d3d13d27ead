"""CPU kernels, generated as LLVM IR."""

from typing import Any

from anygemm.kernels.cpu.isa import CpuDevice
from anygemm.kernels.family import Family


def families(device: CpuDevice) -> list[Family[Any]]:
    from anygemm.kernels.cpu import blocked, few_rows, ladder, tiny  # they import llvmlite, which `isa` alone must not

    rungs = (ladder.Naive, ladder.Threads, ladder.Transposed, ladder.Simd, blocked.Blocked)
    return [family(device) for family in (*rungs, few_rows.Dot, few_rows.Axpy, tiny.Tiny)]
