"""Copies blocks between host arrays and compact buffers on the computing device."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.interop.dlpack import host_array
from anygemm.problem.dtypes import DType
from anygemm.problem.views import View
from anygemm.runtimes.cpu.threads import thread_count
from anygemm.runtimes.runtime import Address, Runtime

# Threads take turns at the interpreter between pieces, which costs up to 0.2 ms each, so pieces are large.
LEAST_PIECE, MOST_PIECE = 2 << 20, 8 << 20
_MOST_THREADS = 12


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.dtype == source.dtype:  # as plain bytes, which NumPy moves faster than the types that it does not know
        raw = f"V{target.itemsize}"
        np.copyto(target.view(raw), source.view(raw))
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="unsafe")


def _bytes_of(compact: NDArray[Any]) -> NDArray[np.uint8]:
    return compact.reshape(-1).view(np.uint8)


def _is_compact(array: NDArray[Any], dtype: DType) -> bool:
    return array.flags.c_contiguous and array.dtype == dtype


class Mover:
    """Copies at once, by the runtime's own means. A buffer holds a row-major array of `dtype`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def send(self, address: Address, source: NDArray[Any], dtype: DType) -> None:
        if not _is_compact(source, dtype):
            source, strided = np.empty(source.shape, dtype), source
            copy(source, strided)
        self.runtime.upload(address, _bytes_of(source), self.runtime.stream)

    def fetch(self, address: Address, target: NDArray[Any], dtype: DType) -> None:
        compact = target if _is_compact(target, dtype) else np.empty(target.shape, dtype)
        self.runtime.download(_bytes_of(compact), address, self.runtime.stream)
        if compact is not target:
            copy(target, compact)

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

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._thread_count = min(thread_count(), _MOST_THREADS)
        self._threads = ThreadPoolExecutor(self._thread_count, "anygemm-copy", self._prepare_thread)
        self._pending: dict[int, list[Future[None]]] = {}  # by buffer

    def _submit(self, buffer: int, move: Callable[..., None], *arguments: Any) -> None:
        try:
            self._pending.setdefault(buffer, []).append(self._threads.submit(move, *arguments))
        except RuntimeError:  # no thread could be started. The copy may be queued all the same, so that ends first.
            self._threads.shutdown()
            move(*arguments)

    def _prepare_thread(self) -> None:
        pass

    def send(self, address: int, source: NDArray[Any], dtype: DType) -> None:
        self._start(self._send_piece, address, source, dtype)

    def fetch(self, address: int, target: NDArray[Any], dtype: DType) -> None:
        self._start(self._fetch_piece, address, target, dtype)

    def wait(self, address: int) -> None:
        for piece in self._pending.pop(address, ()):
            piece.result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start(self, move: Callable[..., None], address: int, array: NDArray[Any], dtype: DType) -> None:
        size = array.size * dtype.itemsize
        if size <= LEAST_PIECE // 4:  # quicker than waking a thread
            return move(address, array, dtype)
        share, start = min(max(size // self._thread_count, LEAST_PIECE), MOST_PIECE), address
        for piece in _pieces(array, share // dtype.itemsize):
            self._submit(address, move, start, piece, dtype)
            start += piece.size * dtype.itemsize

    def _send_piece(self, address: int, source: NDArray[Any], dtype: DType) -> None:
        copy(host_array(address, View.dense(dtype, source.shape), None), source)

    def _fetch_piece(self, address: int, target: NDArray[Any], dtype: DType) -> None:
        copy(target, host_array(address, View.dense(dtype, target.shape), None))


class CudaMover(ThreadedMover):
    """A pinned block is copied as it lies. The pieces of any other pass through the lanes' pinned buffers."""

    def __init__(self, runtime: Runtime) -> None:
        from anygemm.runtimes.cuda.transfers import lanes_of

        super().__init__(runtime)
        self._lanes = lanes_of(runtime, MOST_PIECE)

    def send(self, address: int, source: NDArray[Any], dtype: DType) -> None:
        if source.dtype == dtype and self._lanes.reach(source):
            return self._submit(address, self._send_pinned, address, source)
        super().send(address, source, dtype)

    def fetch(self, address: int, target: NDArray[Any], dtype: DType) -> None:
        if target.dtype == dtype and self._lanes.reach(target):
            return self._submit(address, self._fetch_pinned, address, target)
        super().fetch(address, target, dtype)

    def settle(self) -> None:
        self._lanes.wait_for_kernels()

    def _prepare_thread(self) -> None:
        self._lanes.adopt_thread()

    def _send_pinned(self, address: int, source: NDArray[Any]) -> None:
        with self._lanes.borrow() as lane:
            lane.upload(address, source)

    def _fetch_pinned(self, address: int, target: NDArray[Any]) -> None:
        with self._lanes.borrow() as lane:
            lane.download(target, address)

    def _send_piece(self, address: int, source: NDArray[Any], dtype: DType) -> None:
        with self._lanes.borrow() as lane:
            copy(pinned := lane.staging(source.shape, dtype), source)
            lane.upload(address, pinned)

    def _fetch_piece(self, address: int, target: NDArray[Any], dtype: DType) -> None:
        with self._lanes.borrow() as lane:
            lane.download(pinned := lane.staging(target.shape, dtype), address)
            copy(target, pinned)


OVERLAPPING: dict[str, type[Mover]] = {"cpu": ThreadedMover, "cuda": CudaMover}  # by the kind of device


def _pieces(array: NDArray[Any], most: int) -> Iterator[NDArray[Any]]:
    """Consecutive parts, in row-major order, of `most` elements or fewer."""
    if step := most // math.prod(array.shape[1:]):
        for start in range(0, len(array), step):
            yield array[start : start + step]
    else:
        for item in array:
            yield from _pieces(item, most)
