"""CPU kernels, generated as LLVM IR."""

from typing import Any

from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.family import Family


def families(device: CpuDevice) -> list[Family[Any]]:
    from anygemm.generators.cpu import (  # they import llvmlite, which `isa` alone must not
        abreast,
        blocked,
        decoding,
        few_rows,
        first_true,
        ladder,
        tiny,
    )

    rungs = (ladder.Naive, ladder.Threads, ladder.Transposed, ladder.Simd, blocked.CpuBlocked)
    specialists = (few_rows.Dot, few_rows.Axpy, tiny.Tiny, abreast.Abreast, first_true.FirstTrue, decoding.Decoding)
    return [family(device) for family in (*rungs, *specialists)]
