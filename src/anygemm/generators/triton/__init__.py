"""This package generates GEMM kernels as Triton source. Only `runtimes.triton` imports Triton itself.

A *program* is Triton's word for a thread block. A *core* is an SM, or a compute unit on an AMD GPU. A *job* is the work
of summing one tile of the result over one split of K. TMA is the tensor memory accelerator, the copy engine of Hopper
and later NVIDIA GPUs.

`family` chooses configurations, `cost` estimates them, and `emit` fills in the kernels, which are in `templates/`.
"""

import os
from typing import Any

from anygemm.generators.family import Device, Family


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, on the CPU, in place of compiling them."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def families(device: Device) -> tuple[Family[Any], ...]:
    """Returns the Triton families for a device. The CPU has them only when Triton's interpreter is on."""
    if device.kind == "cpu" and not interpreting():
        return ()
    from anygemm.generators.triton.family import PointerFamily, TmaFamily
    from anygemm.generators.triton.target import Target

    target = Target.of(device)
    return (PointerFamily(target), TmaFamily(target)) if target.is_hopper_or_later else (PointerFamily(target),)
