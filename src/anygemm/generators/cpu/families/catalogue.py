"""The list of the CPU's kernel families."""

from typing import Any

from anygemm.generators.cpu.families import blocked, decoding, few_rows, first_true, interleaved_batch, ladder, tiny
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.family import Family

_RUNGS = (ladder.Naive, ladder.Threads, ladder.Transposed, ladder.Simd, blocked.CpuBlocked)
_SPECIALISTS = (
    few_rows.Dot,
    few_rows.Axpy,
    tiny.Tiny,
    interleaved_batch.InterleavedBatch,
    first_true.FirstTrue,
    decoding.Decoding,
)


def families(device: CpuDevice) -> list[Family[Any]]:
    """The rungs of the teaching ladder, which end in the general kernel, and then the kernels for special shapes."""
    return [family(device) for family in (*_RUNGS, *_SPECIALISTS)]
