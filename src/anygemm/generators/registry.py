"""Which kernel families serve which kind of device."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

from anygemm.generators import triton
from anygemm.generators.auxiliary import AuxiliaryKernels, HostKernels
from anygemm.generators.family import Device, Family
from anygemm.generators.names import parse_name
from anygemm.support.errors import UnsupportedError
from anygemm.support.fork_safety import preparing


@functools.cache
@preparing
def families(device: Device) -> tuple[Family[Any], ...]:
    """Every family that can run on a device."""
    return tuple(family for package in _packages(device.kind) for family in package.families(device))


def _packages(kind: str) -> tuple[ModuleType, ...]:
    """The packages whose `families` serve a kind of device. Each is imported only when such a device is used."""
    if kind == "cpu":
        from anygemm.generators.cpu.families import catalogue

        return catalogue, triton
    if kind == "rocm":
        return (triton,)
    from anygemm.generators import simt

    if kind == "cuda":
        from anygemm.generators import tensor_core

        return tensor_core, simt, triton
    return (simt,)


@preparing
def host_kernels() -> HostKernels:
    """The CPU's kernels that are not products."""
    from anygemm.generators.cpu import auxiliary

    return auxiliary


@preparing
def auxiliary_kernels(device: Device) -> AuxiliaryKernels[Any]:
    """A device's kernels that are not products. Raises UnsupportedError if it has none."""
    if device.is_host:
        return host_kernels()
    if device.kind == "rocm":
        raise UnsupportedError("ROCm has no kernels for quantised weights, reductions or searches")
    from anygemm.generators.simt import auxiliary

    return auxiliary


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
