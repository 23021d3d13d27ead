"""Which kernel families serve which kind of device."""

import functools
import importlib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from anygemm.generators.family import Device, Family
from anygemm.generators.names import parse_name
from anygemm.support.errors import UnsupportedError
from anygemm.support.fork_safety import preparing

# Each package has a `families(device)`, and is imported only when a device of its kind is used.
PACKAGES = {
    "cpu": ("cpu", "triton"),
    "cuda": ("tensor_core", "simt", "triton"),
    "opencl": ("simt",),
    "webgpu": ("simt",),
    "rocm": ("triton",),
}


@functools.cache
@preparing
def families(device: Device) -> tuple[Family[Any], ...]:
    packages = [importlib.import_module(f"anygemm.generators.{name}") for name in PACKAGES[device.kind]]
    return tuple(family for package in packages for family in package.families(device))


@preparing
def preparations(device: Device) -> Any:
    """The module with the device's launches that are not products."""
    if device.kind == "rocm":
        raise UnsupportedError("ROCm has no kernels for quantised weights, reductions or searches")
    return importlib.import_module(
        f"anygemm.generators.{'cpu.auxiliary.kernels' if device.kind == 'cpu' else 'simt.auxiliary'}"
    )


def eligible_families(device: Device, kernel: str | None) -> Sequence[Family[Any]]:
    """The families that `kernel=` leaves to choose among."""
    if kernel is None:
        return [family for family in families(device) if family.automatic]
    pattern = parse_name(kernel).pattern
    if matches := [family for family in families(device) if fnmatchcase(family.name, pattern)]:
        return [family for family in matches if family.automatic] or matches
    hint = "another device's kernel needs device= as well"
    if pattern.startswith("triton"):
        hint = "Triton's need anygemm[triton], and a CUDA or ROCm GPU or else TRITON_INTERPRET=1"
    known = ", ".join(map(str, families(device)))
    raise ValueError(f"unknown kernel {kernel!r} on device {device}, which has {known}; {hint}")
