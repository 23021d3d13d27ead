"""CPU kernels, generated as LLVM IR."""

from typing import Any

from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.family import Family


def families(device: CpuDevice) -> list[Family[Any]]:
    from anygemm.generators.cpu.families import (  # they import llvmlite, which `isa` alone must not
        blocked,
        decoding,
        few_rows,
        first_true,
        interleaved_batch,
        ladder,
        tiny,
    )

    rungs = (ladder.Naive, ladder.Threads, ladder.Transposed, ladder.Simd, blocked.CpuBlocked)
    specialists = (
        few_rows.Dot,
        few_rows.Axpy,
        tiny.Tiny,
        interleaved_batch.Abreast,
        first_true.FirstTrue,
        decoding.Decoding,
    )
    return [family(device) for family in (*rungs, *specialists)]
