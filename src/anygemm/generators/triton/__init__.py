"""Kernels written in Triton. Only `runtimes.triton` imports Triton itself."""

import os
from typing import Any

from anygemm.generators.family import Device, Family


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, on the CPU, in place of compiling them."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def families(device: Device) -> tuple[Family[Any], ...]:
    if device.kind == "cpu" and not interpreting():
        return ()
    from anygemm.generators.triton.family import PointerFamily, TmaFamily
    from anygemm.generators.triton.target import Target

    target = Target.of(device)
    return (PointerFamily(target), TmaFamily(target)) if target.is_hopper_or_later else (PointerFamily(target),)
