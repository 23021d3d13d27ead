"""Which kernel families serve which kind of device."""

import functools
import importlib
from typing import Any

from anygemm.forking import unforkable
from anygemm.generators.family import Device, Family

# Each package has a `families(device)`, and is imported only when a device of its kind is used.
PACKAGES = {
    "cpu": ("cpu", "triton"),
    "cuda": ("tensor_core", "simt", "triton"),
    "opencl": ("simt",),
    "webgpu": ("simt",),
    "rocm": ("triton",),
}


@functools.cache
@unforkable()
def families(device: Device) -> tuple[Family[Any], ...]:
    packages = [importlib.import_module(f"anygemm.generators.{name}") for name in PACKAGES[device.kind]]
    return tuple(family for package in packages for family in package.families(device))
