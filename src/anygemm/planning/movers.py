"""Copies blocks between host arrays and compact buffers on the computing device."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.runtimes.cpu.threads import thread_count
from anygemm.runtimes.runtime import Address, Runtime
from anygemm.support.dtypes import DType

# Threads take turns at the interpreter between pieces, which costs up to 0.2 ms each, so pieces are large.
LEAST_PIECE, MOST_PIECE = 2 << 20, 8 << 20
_MOST_THREADS = 12


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.dtype == source.dtype:  # as plain bytes, which NumPy moves faster than the types that it does not know
        raw = f"V{target.itemsize}"
        np.copyto(target.view(raw), source.view(raw))
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="unsafe")


@contextlib.contextmanager
def _standing_in(compact: NDArray[Any], array: NDArray[Any], is_fetch: bool) -> Iterator[None]:
    """For a compact array that travels in place of another."""
    if compact is not array and not is_fetch:
        _copy(compact, array)
    yield
    if compact is not array and is_fetch:
        _copy(array, compact)


class Mover:
    """Copies at once, by the runtime's own means."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def move(self, address: Address, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        """Sends a host array to a buffer, which holds it row-major in `dtype`, or fetches it from there."""
        compact = array if array.flags.c_contiguous and array.dtype == dtype else np.empty(array.shape, dtype)
        runtime, content = self.runtime, compact.reshape(-1).view(np.uint8)
        with _standing_in(compact, array, is_fetch):
            if is_fetch:
                runtime.download(content, address, runtime.stream)
            else:
                runtime.upload(address, content, runtime.stream)

    def wait(self, address: Address) -> None:
        """For the copies to or from a buffer."""

    def settle(self) -> None:
        """Makes later copies follow the work that is queued on the device."""

    def close(self) -> None:
        """No copy is under way once this returns."""


class ThreadedMover(Mover):
    """Copies in the background, piece by piece, since one thread alone gets a fraction of the memory's speed.

    As it stands, it serves buffers on the host.
    """

    def __init__(self, runtime: Runtime, prepare_thread: Callable[[], None] | None = None) -> None:
        super().__init__(runtime)
        self._thread_count = min(thread_count(), _MOST_THREADS)
        self._threads = ThreadPoolExecutor(self._thread_count, "anygemm-copy", prepare_thread)
        self._pending: dict[int, list[Future[None]]] = {}  # by buffer

    def move(self, address: int, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        size = array.size * dtype.itemsize
        if size <= LEAST_PIECE // 4:  # quicker than waking a thread
            return self._move_piece(address, array, dtype, is_fetch)
        share, start = min(max(size // self._thread_count, LEAST_PIECE), MOST_PIECE), address
        for piece in _pieces(array, share // dtype.itemsize):
            self._submit(address, start, piece, dtype, is_fetch)
            start += piece.size * dtype.itemsize

    def wait(self, address: int) -> None:
        for piece in self._pending.pop(address, ()):
            piece.result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _submit(self, buffer: int, *piece: Any) -> None:
        try:
            self._pending.setdefault(buffer, []).append(self._threads.submit(self._move_piece, *piece))
        except RuntimeError:  # no thread could be started. The copy may be queued all the same, so that ends first.
            self._threads.shutdown()
            self._move_piece(*piece)

    def _move_piece(self, address: int, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        buffer = host_array(address, View.dense(dtype, array.shape), None)
        _copy(array, buffer) if is_fetch else _copy(buffer, array)


class CudaMover(ThreadedMover):
    """A pinned block is copied as it lies. The pieces of any other pass through the lanes' pinned buffers."""

    def __init__(self, runtime: Runtime) -> None:
        from anygemm.runtimes.cuda.transfers import lanes_of

        self._lanes = lanes_of(runtime, MOST_PIECE)
        super().__init__(runtime, self._lanes.adopt_thread)

    def move(self, address: int, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        if array.dtype == dtype and self._lanes.reach(array):
            return self._submit(address, address, array, dtype, is_fetch, True)
        super().move(address, array, dtype, is_fetch)

    def settle(self) -> None:
        self._lanes.wait_for_kernels()

    def _move_piece(
        self, address: int, array: NDArray[Any], dtype: DType, is_fetch: bool, is_pinned: bool = False
    ) -> None:
        with self._lanes.borrow() as lane:
            pinned = array if is_pinned else lane.staging(array.shape, dtype)
            with _standing_in(pinned, array, is_fetch):
                lane.download(pinned, address) if is_fetch else lane.upload(address, pinned)


OVERLAPPING: dict[str, type[Mover]] = {"cpu": ThreadedMover, "cuda": CudaMover}  # by the kind of device


def _pieces(array: NDArray[Any], most: int) -> Iterator[NDArray[Any]]:
    """Consecutive parts, in row-major order, of `most` elements or fewer."""
    if step := most // math.prod(array.shape[1:]):
        for start in range(0, len(array), step):
            yield array[start : start + step]
    else:
        for item in array:
            yield from _pieces(item, most)
