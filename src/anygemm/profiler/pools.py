"""Copies of one benchmark operand on a device. Calls rotate through them, so that none finds its data in a cache."""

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

POISON = 0xFF  # as every byte of a float, a NaN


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
        """Another view of the same memory."""
        twin = copy.copy(self)
        twin.view = view
        return twin

    def leading_dimension(self, layout: str) -> int:
        """As BLAS takes it."""
        pitch, step = self.strides[-2:] if layout == "row" else self.strides[:-3:-1]
        if step != self.dtype.itemsize:
            raise UnsupportedError("it takes no step within a row or a column")
        return pitch // step

    @property
    def batch_step(self) -> int:
        return self.strides[0] // self.dtype.itemsize if len(self.shape) > 2 else 0

    @property
    @abstractmethod
    def arrays(self) -> list[Any]:
        """Each copy, as anygemm takes it."""

    @abstractmethod
    def fill(self, distribution: Distribution, role: int) -> None: ...

    @abstractmethod
    def poison(self) -> None:
        """Spoils the first copy, so that an element which a kernel leaves unwritten shows."""

    @abstractmethod
    def numpy(self) -> Values:
        """The first copy."""

    def take(self, positions: Positions) -> Values:
        """Elements of the first copy. Its rows broadcast."""
        *outer, rows, columns = positions
        return self.numpy()[(*outer, rows % self.shape[-2], columns)[-len(self.shape) :]]

    def sums(self, b: "OperandPool", positions: Positions | None) -> Sums:
        """The reference for the product of the first copies of this pool and another."""
        return check.reference_sums(self.numpy(), b.numpy(), positions)

    def _copies_to_fill(self, byte_count: int, most: int) -> int:
        """A power of two, so that the pools of one case come round together."""
        return min(most, 1 << ((byte_count - 1) // self.byte_count).bit_length())

    def _shaped(self, content: Values) -> Values:
        return np.ndarray(self.shape, self.dtype, content, strides=self.strides)


class HostPool(OperandPool):
    def __init__(self, runtime: Runtime, view: View) -> None:
        super().__init__(runtime, view)
        self.content = np.empty(self.byte_count, np.uint8)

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
    """One buffer for each copy, filled from the host."""

    _CACHE_SIZE, _MOST_COPIES = 64 << 20, 16  # OpenCL and WebGPU do not tell the size of the last cache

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
