"""This module lists the kernel families, and the auxiliary kernels, that serve each kind of device."""

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

from anygemm.generators import triton
from anygemm.generators.auxiliary import AuxiliaryKernels, HostKernels, RowKernels
from anygemm.generators.family import Device, Family
from anygemm.generators.names import parse_name
from anygemm.support.errors import UnsupportedError
from anygemm.support.extras import how_to_install
from anygemm.support.fork_safety import preparing


@functools.cache
@preparing
def families(device: Device) -> tuple[Family[Any], ...]:
    """Returns every family that can run on a device."""
    return tuple(family for package in _packages(device.kind) for family in package.families(device))


def rungs_of(device: Device) -> list[Family[Any]]:
    """Returns the families of a device's ladder, from the lowest rung up."""
    return sorted((each for each in families(device) if each.rung is not None), key=lambda each: each.rung or 0)


def _packages(kind: str) -> tuple[ModuleType, ...]:
    """Returns the modules whose `families` serve a kind of device. Most are imported only once they are needed."""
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
    """Returns the CPU's auxiliary kernels, which are those that are not products."""
    from anygemm.generators.cpu import auxiliary

    return auxiliary


@preparing
def auxiliary_kernels(device: Device) -> AuxiliaryKernels[Any]:
    """Returns a device's kernels that are not products. Raises UnsupportedError if it has none."""
    if device.is_host:
        return host_kernels()
    if device.kind == "rocm":
        raise UnsupportedError("ROCm has no kernels for quantised weights, reductions or searches")
    from anygemm.generators.simt import auxiliary

    return auxiliary


@preparing
def row_kernels(device: Device) -> RowKernels[Any]:
    """Returns a device's kernel for sums of picked rows. Raises UnsupportedError if it has none."""
    if device.is_host:
        return host_kernels()
    if device.kind != "cuda":
        raise UnsupportedError(f"a layer of experts runs on the CPU and on CUDA, and not on {device}")
    from anygemm.generators.tensor_core import routing

    return routing


def eligible_families(device: Device, kernel: str | None) -> Sequence[Family[Any]]:
    """Returns the families that the caller's `kernel` option allows. Raises ValueError if it matches none.

    Families that are not `automatic` are returned only if the option matches nothing else.
    """
    if kernel is None:
        return [family for family in families(device) if family.automatic]
    pattern = parse_name(kernel).pattern
    if matches := [family for family in families(device) if fnmatchcase(family.name, pattern)]:
        return [family for family in matches if family.automatic] or matches
    hint = "another device's kernel needs device= as well"
    if pattern.startswith("triton"):
        hint = f"Triton's kernels need a CUDA or ROCm GPU, or else TRITON_INTERPRET=1; {how_to_install('triton')}"
    known = ", ".join(map(str, families(device)))
    raise ValueError(f"unknown kernel {kernel!r} on device {device}, which has {known}; {hint}")
