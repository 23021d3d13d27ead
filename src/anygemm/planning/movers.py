"""A *mover* copies blocks between host arrays and contiguous buffers on the device that multiplies them.

To *send* is to copy from the host array to the buffer, and to *fetch* is to copy back. `Mover` copies in the calling
thread. Its subclasses copy in other threads, so that copies overlap with kernels.
"""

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

# The bytes that one thread copies at a time. A thread needs Python's interpreter lock between pieces, which costs up to
# 0.2 ms each time, so pieces are large.
LEAST_PIECE, MOST_PIECE = 2 << 20, 8 << 20
_MOST_THREADS = 12  # the most threads that copy. On CUDA, each needs a pinned buffer of MOST_PIECE bytes.


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.dtype == source.dtype:  # copy raw bytes, as NumPy is slow with types that are not its own
        raw = f"V{target.itemsize}"
        np.copyto(target.view(raw), source.view(raw))
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="unsafe")


@contextlib.contextmanager
def _staging(compact: NDArray[Any], array: NDArray[Any], is_fetch: bool) -> Iterator[None]:
    """Wraps a transfer that goes through `compact`, which is either `array` itself or a contiguous stand-in for it.

    Before a send, the stand-in is filled from `array`. After a fetch, it is copied to `array`.
    """
    if compact is not array and not is_fetch:
        _copy(compact, array)
    yield
    if compact is not array and is_fetch:
        _copy(array, compact)


class Mover:
    """Copies in the calling thread, with the runtime's `upload` and `download`. It works on every device."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def move(self, address: Address, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        """Sends a host array to the buffer at `address`, or fetches it from there.

        The buffer holds the elements in row-major order, converted to `dtype`.
        """
        compact = array if array.flags.c_contiguous and array.dtype == dtype else np.empty(array.shape, dtype)
        runtime, content = self.runtime, compact.reshape(-1).view(np.uint8)
        with _staging(compact, array, is_fetch):
            if is_fetch:
                runtime.download(content, address, runtime.stream)
            else:
                runtime.upload(address, content, runtime.stream)

    def wait(self, address: Address) -> None:
        """Waits for the copies to or from the buffer at `address`."""

    def settle(self) -> None:
        """Ensures that later copies start only after the work that is already queued on the device."""

    def close(self) -> None:
        """Ends the mover's work. No copy is under way once this returns."""


class ThreadedMover(Mover):
    """Copies in a pool of threads, piece by piece, since one thread gets only a fraction of the memory's bandwidth.

    This class serves buffers that are on the host. A subclass for another device overrides `_move_piece`.
    """

    def __init__(self, runtime: Runtime, prepare_thread: Callable[[], None] | None = None) -> None:
        super().__init__(runtime)
        self._thread_count = min(thread_count(), _MOST_THREADS)
        self._threads = ThreadPoolExecutor(self._thread_count, "anygemm-copy", prepare_thread)
        self._pending: dict[int, list[Future[None]]] = {}  # for each buffer's address, the copies not yet waited for

    def move(self, address: int, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        size = array.size * dtype.itemsize
        if size <= LEAST_PIECE // 4:  # so small a copy takes less time than waking a thread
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
        except RuntimeError:  # no thread could be started
            # The piece may have been queued all the same, so let the pool finish before copying the piece here.
            self._threads.shutdown()
            self._move_piece(*piece)

    def _move_piece(self, address: int, array: NDArray[Any], dtype: DType, is_fetch: bool) -> None:
        buffer = host_array(address, View.dense(dtype, array.shape), None)
        _copy(array, buffer) if is_fetch else _copy(buffer, array)


class CudaMover(ThreadedMover):
    """Copies to and from a CUDA device, on streams of its own: see `runtimes/cuda/transfers.py`.

    A block in pinned memory is copied directly. Any other is staged, piece by piece, through pinned buffers.
    """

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
            with _staging(pinned, array, is_fetch):
                lane.download(pinned, address) if is_fetch else lane.upload(address, pinned)


# For each kind of device that has one, the mover whose copies overlap with kernels.
OVERLAPPING: dict[str, type[Mover]] = {"cpu": ThreadedMover, "cuda": CudaMover}


def _pieces(array: NDArray[Any], most: int) -> Iterator[NDArray[Any]]:
    """Yields consecutive parts of the array in row-major order, each of at most `most` elements."""
    if step := most // math.prod(array.shape[1:]):
        for start in range(0, len(array), step):
            yield array[start : start + step]
    else:
        for item in array:
            yield from _pieces(item, most)
