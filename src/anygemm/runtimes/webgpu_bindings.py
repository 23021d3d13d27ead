"""Works out what a WebGPU launch binds: a range of a buffer for each pointer, and the bytes of its parameters.

Binding 0 holds the parameters, and the pointers follow. This module imports no driver, so an export can use it too.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm.generators.gpu import GpuLaunch, Pointer, Scalar
from anygemm.runtimes.runtime import Region
from anygemm.support.sizes import round_up

# A binding may be longer than its matrix: its start is rounded down by up to 256 bytes, and its end up to a word.
BINDING_SLACK = 512


class BoundRanges(NamedTuple):
    ranges: list[dict[str, Any]]  # for each pointer, its "buffer", "offset" and "size"
    writable: tuple[bool, ...]  # for each pointer
    parameters: bytes


class Binder:
    """Binds one launch. A binding starts at a multiple of `alignment` bytes.

    `placeholder` is a buffer of 16 bytes, which is bound in place of an empty matrix.
    """

    def __init__(self, launch: GpuLaunch, alignment: int, placeholder: Any) -> None:
        self._pointers = [argument for argument in launch.arguments if type(argument) is Pointer]
        self._sizes = b"".join(argument.tobytes() for argument in launch.arguments if isinstance(argument, np.generic))
        self._scalar_numbers = [argument.index for argument in launch.arguments if type(argument) is Scalar]
        self._alignment, self._placeholder = alignment, placeholder
        self.written = tuple(pointer.written for pointer in self._pointers)

    def bind(self, addresses: Sequence[Region], scalars: Sequence[np.generic]) -> BoundRanges:
        ranges, offsets = [], []
        for pointer in self._pointers:
            (buffer, offset), (low, high) = addresses[pointer.slot], pointer.span
            if low == high:  # an empty matrix is never read, but a binding cannot be empty
                buffer, offset, high = self._placeholder, -pointer.offset, 16
            offset += pointer.offset
            # A binding must start at an aligned offset. The kernel is told how far into it the matrix lies.
            start = (offset + low) // self._alignment * self._alignment
            ranges.append({"buffer": buffer, "offset": start, "size": round_up(offset + high - start, 4)})
            offsets.append(offset - start)
        # One dispatch may not bind a buffer both as read-only and as writable. So if an input shares a buffer with an
        # output, the input's binding is made writable too.
        targets = [each["buffer"] for each, is_written in zip(ranges, self.written, strict=True) if is_written]
        parameters = struct.pack(f"{len(offsets)}i", *offsets) + self._sizes
        parameters += b"".join(scalars[number].tobytes().ljust(4, b"\0") for number in self._scalar_numbers)
        return BoundRanges(ranges, tuple(each["buffer"] in targets for each in ranges), parameters)


def with_writable(source: str, writable: Sequence[bool]) -> str:
    """Returns the source with `read_write` access for each pointer whose flag is set."""
    for binding in (binding for binding, is_writable in enumerate(writable, 1) if is_writable):
        declaration = f"@binding({binding}) var<storage, read"
        source = source.replace(f"{declaration}>", f"{declaration}_write>")
    return source
