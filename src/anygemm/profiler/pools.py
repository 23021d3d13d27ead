"""A pool holds the copies of one benchmark operand on a device.

On a GPU, successive calls rotate through the copies, so that a call does not find its data left in the cache by the
previous one. On the CPU a pool has just one copy. The pool for CUDA is in `cuda.py`.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from anygemm.core.views import View
from anygemm.frameworks.array import Array
from anygemm.profiler import check
from anygemm.profiler.check import Positions, Sums, Values
from anygemm.profiler.data import Distribution
from anygemm.runtimes.runtime import Address, Runtime
from anygemm.support.errors import UnsupportedError

POISON = 0xFF  # a float whose bytes all have this value is a NaN


class OperandPool(ABC):
    copies = 1

    def __init__(self, runtime: Runtime, view: View) -> None:
        self.runtime, self.view, self.dtype, self.byte_count = runtime, view, view.dtype, view.span[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.view.strides

    def seen_as(self, view: View) -> "OperandPool":
        """Returns a pool that shares this pool's memory, but reads it through another view."""
        twin = copy.copy(self)
        twin.view = view
        return twin

    def leading_dimension(self, layout: str) -> int:
        """Returns the leading dimension in elements, as BLAS takes it."""
        pitch, step = self.strides[-2:] if layout == "row" else self.strides[:-3:-1]
        if step != self.dtype.itemsize:
            raise UnsupportedError("it takes no step within a row or a column")
        return pitch // step

    @property
    def batch_step(self) -> int:
        """The elements from one matrix of the batch to the next, or 0 if there is only one matrix."""
        return self.strides[0] // self.dtype.itemsize if len(self.shape) > 2 else 0

    @property
    @abstractmethod
    def arrays(self) -> list[Any]:
        """The copies, as arrays that anygemm's functions accept."""

    @abstractmethod
    def address(self, turn: int) -> Address:
        """Returns the address of the copy that a turn uses."""

    @abstractmethod
    def fill(self, distribution: Distribution, role: int) -> None: ...

    @abstractmethod
    def poison(self) -> None:
        """Fills the first copy with POISON, so that the check notices any element that a kernel leaves unwritten."""

    @abstractmethod
    def numpy(self) -> Values:
        """Returns the first copy as a NumPy array."""

    def take(self, positions: Positions) -> Values:
        """Returns the first copy's elements at `positions`. An operand with one row, such as a bias, is broadcast."""
        *outer, rows, columns = positions
        return self.numpy()[(*outer, rows % self.shape[-2], columns)[-len(self.shape) :]]

    def sums(self, b: "OperandPool", positions: Positions | None) -> Sums:
        """Computes the reference for A @ B from the first copies, where this pool is A."""
        return check.reference_sums(self.numpy(), b.numpy(), positions)

    def _copies_to_fill(self, byte_count: int, most: int) -> int:
        """Returns how many copies it takes to cover `byte_count` bytes, up to `most`.

        The count is a power of two, so that all the pools of a case return to their first copy on the same turn.
        """
        return min(most, 1 << ((byte_count - 1) // self.byte_count).bit_length())

    def _shaped(self, content: Values) -> Values:
        return np.ndarray(self.shape, self.dtype, content, strides=self.strides)


class HostPool(OperandPool):
    def __init__(self, runtime: Runtime, view: View) -> None:
        super().__init__(runtime, view)
        self.content = np.empty(self.byte_count, np.uint8)

    def address(self, turn: int) -> Address:
        return self.content.ctypes.data

    @property
    def arrays(self) -> list[Any]:
        return [self._shaped(self.content)]

    def fill(self, distribution: Distribution, role: int) -> None:
        self.content[:] = distribution.memory(self.view, role)

    def poison(self) -> None:
        self.content.fill(POISON)

    def numpy(self) -> Values:
        return self.arrays[0]


class DevicePool(OperandPool):
    """A pool for OpenCL or WebGPU, with one buffer for each copy. It is filled and checked on the host."""

    # OpenCL and WebGPU do not report the size of the last-level cache, so 64 MiB is assumed.
    _CACHE_SIZE, _MOST_COPIES = 64 << 20, 16

    def __init__(self, runtime: Runtime, view: View) -> None:
        super().__init__(runtime, view)
        self.copies = self._copies_to_fill(self._CACHE_SIZE, self._MOST_COPIES)
        self._memories = [runtime.allocate(self.byte_count, runtime.stream) for _ in range(self.copies)]

    def address(self, turn: int) -> Address:
        return self._memories[turn % self.copies].address

    @property
    def arrays(self) -> list[Any]:
        return [Array(self.runtime, memory, memory.address, self.view) for memory in self._memories]

    def fill(self, distribution: Distribution, role: int) -> None:
        content = distribution.memory(self.view, role)
        for memory in self._memories:
            self.runtime.upload(memory.address, content, self.runtime.stream)

    def poison(self) -> None:
        self.runtime.upload(self.address(0), np.full(self.byte_count, POISON, np.uint8), self.runtime.stream)

    def numpy(self) -> Values:
        content = np.empty(self.byte_count, np.uint8)
        self.runtime.download(content, self.address(0), self.runtime.stream)
        return self._shaped(content)
