"""This module turns what is typed after --kernels into the kernels to measure."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from anygemm.generators.family import Device
from anygemm.generators.names import parse_name
from anygemm.generators.registry import eligible_families, families
from anygemm.profiler.cases import OperandFormat, parse_layout
from anygemm.profiler.user_kernels.kernel import LaunchOptions, UserKernel, is_file_name, user_kernels

# The type of A and B, and the type of the result, that each BLAS-style name stands for.
_BLAS_TYPES = {"sgemm": ("f32", "f32"), "dgemm": ("f64", "f64"), "hgemm": ("f16", "f16"), "igemm": ("s8", "s32")}
# The kernel and configuration that the name igemm_32x32x128 selects on a GPU.
_SMALL_DOT_TILE = "dot4:tile_m=32:tile_n=32:tile_k=128:thread_m=4:thread_n=4"


class Selection(NamedTuple):
    """One kernel to measure, anygemm's or a user's, which gets a row for each case."""

    name: str  # the name in the results' Operation column
    kernel: str | None = None  # the `kernel` argument of `anygemm.plan`; None leaves the choice to the planner
    # The formats of A, B and C, if the name fixes them, as sgemm_nt does.
    operands: tuple[OperandFormat, OperandFormat, OperandFormat] | None = None
    user_kernel: UserKernel | None = None


DEFAULT = Selection("default")


def select(
    device: Device, patterns: Sequence[str], ignored: Sequence[str] = (), launch: LaunchOptions | None = None
) -> list[Selection]:
    """Returns the kernels that match `patterns` and not `ignored`.

    A glob selects every kernel that it matches. `best:GLOB` selects only the one that the planner picks among them.
    A user's file gives a kernel for each of its settings in `launch`.
    """

    def matches(pattern: str) -> list[Selection]:
        if not is_file_name(pattern):
            return _matches(device, pattern)
        kernels = user_kernels(pattern, launch or LaunchOptions())
        kernels[0].require_device(device.kind)
        return [Selection(kernel.name, user_kernel=kernel) for kernel in kernels]

    for pattern in ignored:
        matches(pattern)  # raises ValueError if the pattern matches nothing
    chosen = [
        selection
        for selection in dict.fromkeys(each for pattern in patterns for each in matches(pattern))
        if not any(fnmatchcase(selection.name, pattern) for pattern in ignored)
    ]
    if not chosen:
        raise ValueError(f"no kernel is left of {','.join(patterns)!r} once {','.join(ignored)!r} is ignored")
    return chosen


def _matches(device: Device, pattern: str) -> list[Selection]:
    if pattern == DEFAULT.name:
        return [DEFAULT]
    names = [family.name for family in families(device)]
    glob, _, parameters = pattern.removeprefix("best:").partition(":")
    matched = [name for name in names if fnmatchcase(name, glob)]
    if matched and (parameters or pattern.startswith("best:")):
        _require_known_parameters(device, pattern.removeprefix("best:"))
        return [Selection(pattern, pattern.removeprefix("best:"))]
    found = [Selection(name, name) for name in matched] or [
        each for each in _blas_names(device) if pattern == each.name[:-3] or fnmatchcase(each.name, pattern)
    ]
    if not found:
        choices = f"default, {', '.join(names)}, or {', '.join(_BLAS_TYPES)} with _nn, _nt, _tn or _tt, or a file"
        raise ValueError(f"no kernel of {device} matches {pattern!r}; choose from {choices}")
    return found


def _require_known_parameters(device: Device, kernel: str) -> None:
    parameters = parse_name(kernel).parameters
    for family in eligible_families(device, kernel):
        known = [field.name for field in dataclasses.fields(family.config_type)]
        if unknown := [name for name in parameters if name not in known]:
            raise ValueError(f"{family} has no parameter {unknown[0]!r}; it has {', '.join(known) or 'none'}")


def _blas_names(device: Device) -> Iterator[Selection]:
    """Yields cutlass_perf_test's names, such as sgemm_nt, each of which fixes the operands' types and layouts."""
    stems: list[tuple[str, str | None]] = [(stem, None) for stem in _BLAS_TYPES]
    if device.kind != "cpu":
        stems.append(("igemm_32x32x128", f"{device.kind}.{_SMALL_DOT_TILE}"))
    for (stem, kernel), a, b in itertools.product(stems, "nt", "nt"):
        factor, result = _BLAS_TYPES[stem[:5]]
        operands = (
            OperandFormat(factor, parse_layout(a)),
            OperandFormat(factor, parse_layout(b)),
            OperandFormat(result),
        )
        yield Selection(f"{stem}_{a}{b}", kernel, operands)
