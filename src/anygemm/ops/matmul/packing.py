"""Implements `pack`, which copies B once into the layout that its device's kernels read fastest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from anygemm import frameworks
from anygemm.call import dispatch
from anygemm.call.operation import Call
from anygemm.core.normalise import factors_of_copy
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.epilogue.formula import COPY
from anygemm.frameworks.adapter import Allocator
from anygemm.frameworks.array import Array, Borrowed, OwnAdapter, OwnArray
from anygemm.frameworks.meaning import labels_of
from anygemm.ops.matmul.operation import DEFAULT_MATMUL, Matmul
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.fork_safety import preparing
from anygemm.support.sizes import round_up

_LINE_BYTES = 16  # the alignment that a GPU's widest loads need at the start of each row or column


class Packed(OwnArray):
    """A read-only copy of an array, in the layout that its device's kernels read fastest. `pack` makes one.

    Pass it as the `b` of `matmul`, `gemm`, `grouped_matmul`, `dot`, `plan` or `@`, or as the `y` of `nearest` or
    `distances`. It has no gradient. Its layout depends on the machine, so it cannot be pickled: save the original, and
    pack that again.

    Example:
        >>> weights = ag.pack(np.ones((3, 2), np.float32))
        >>> weights
        anygemm.Packed(shape=(3, 2), dtype=float32, device='cpu')
        >>> (np.array([1, 2, 3], np.float32) @ weights).tolist()
        [6.0, 6.0]
    """

    _anygemm_labels: list[Any]  # the labels of the original's axes, if it had any, as a pandas frame does
    # The first search of the array computes these two, and later searches reuse them.
    _rows: Any = None  # the values as a plain array: see `rows_of`
    _squares: Any = None  # the sum of the squares of each row

    def __rmatmul__(self, other: Any) -> Any:
        return dispatch.run(DEFAULT_MATMUL, (other, self, None))

    def __deepcopy__(self, memo: object) -> "Packed":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a packed array is laid out for this machine and cannot be saved; save b, and pack it again")


class _PackedAdapter(OwnAdapter):
    precedence = -1  # the lowest, so that the result is always of A's kind

    def allocator(self, like: Packed, view: View) -> Allocator:
        raise TypeError("a is packed, and only b may be")

    def stream(self, like: Packed, arrays: Sequence[Any]) -> Any:
        if type(like._owner) is Array:  # the packing ran on anygemm's own stream, which the caller cannot wait for
            return frameworks.adapter_of(like._owner).stream(like._owner, (like._owner,))
        leader = arrays[frameworks.leader_of(arrays)]
        return frameworks.adapter_of(leader).stream(leader, arrays)


frameworks.ADAPTERS[Packed] = _PackedAdapter()


@preparing
def pack(b: Any) -> Packed:
    if isinstance(b, Packed):
        return b
    if frameworks.is_lazy(b):
        raise TypeError("a Dask array cannot be packed; compute it first")
    array = frameworks.native(b, "b")
    adapter = frameworks.adapter_of(array)
    view, runtime = adapter.view(array), adapter.runtime(array)
    if dtypes.native(view.dtype) not in dtypes.ALL:
        raise TypeError(f"b has type {view.dtype}, which cannot be packed; use one of {', '.join(dtypes.BY_NAME)}")
    if not view.shape:
        raise ValueError("b is a scalar, and a matrix product needs at least one dimension")
    is_on_host = runtime.device.is_host
    packed = _on_host(frameworks.to_numpy(array), runtime) if is_on_host else _on_gpu(array, view, runtime)
    packed._anygemm_labels = labels_of(b)
    return packed


def rows_of(packed: Packed) -> Any:
    """Returns the values as a plain array, for a search: a row-major copy on the host, or a view on a GPU."""
    if packed._rows is None and packed.device == "cpu":
        from anygemm.generators.cpu.families.weights import read_back

        if len(packed.shape) != 2:
            raise ValueError(f"y must have shape (N, D), not {packed.shape}")
        packed._rows = read_back(packed._owner, packed._view.encoding, *packed.shape)
    elif packed._rows is None:
        packed._rows = Array(packed._runtime, Borrowed(packed._owner), packed._address, packed._view)
    return packed._rows


def _on_host(b: NDArray[Any], runtime: Any) -> Packed:
    """Packs B for the CPU's micro-kernel, as `lay_out` decides."""
    from anygemm.generators.cpu.families.weights import lay_out

    # Along a broadcast batch axis only one matrix is packed, and the axis keeps its stride of 0.
    distinct = b[tuple(slice(None) if stride else slice(1) for stride in b.strides[:-2])]
    memory, strides, panels = lay_out(distinct if b.ndim > 1 else distinct[:, np.newaxis], runtime.device.isa)
    batch_strides = (new * (old != 0) for new, old in zip(strides, b.strides[:-2], strict=False))
    all_strides = (*batch_strides, *strides[-2:])[: b.ndim]
    view = View(memory.dtype, b.shape, all_strides, writable=False, encoding=panels)
    return Packed(runtime, memory, memory.ctypes.data, view)


def _on_gpu(b: Any, view: View, runtime: Runtime) -> Packed:
    """Copies B on its GPU, padding each row or column so that the next starts on a multiple of _LINE_BYTES.

    The copy is column-major if B is. On CUDA it also is for 8-bit types, which tensor cores read only with K
    contiguous.
    """
    dtype, (*batch, k, n) = view.dtype, view.shape if len(view.shape) > 1 else (*view.shape, 1)
    by_columns = n == 1 or view.strides[-2] == dtype.itemsize or (dtype.itemsize == 1 and runtime.device.kind == "cuda")
    lines, length = (n, k) if by_columns else (k, n)
    stored = View.dense(dtype, (*batch, lines, round_up(length, max(_LINE_BYTES // dtype.itemsize, 1))))
    strides = (*stored.strides[:-2], *stored.strides[-2:][:: -1 if by_columns else 1])
    target = View(dtype, view.shape, strides[: len(view.shape)])
    # The memory comes from b's own library, so that it is freed as safely as b would be.
    owner, address = frameworks.adapter_of(b).allocator(b, View.dense(dtypes.UINT8, (stored.span[1],)))(b)
    call, factors = Call(Matmul(COPY), Options(dtypes.native(dtype))), factors_of_copy(target)
    dispatch.run(call, (*(Array(runtime, owner, address, each) for each in (*factors, target)), b))
    return Packed(runtime, owner, address, replace(target, writable=False))
