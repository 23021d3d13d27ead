"""The public functions that contract any axes. docs/einsum.md gives their rules in full."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm import frameworks
from anygemm.api.keywords import DeviceLike, KernelLike, single_out
from anygemm.api.matmul import matmul
from anygemm.api.torch_loader import torch_routes
from anygemm.core.options import Options, options_of
from anygemm.core.problem import Precision
from anygemm.core.views import Shape
from anygemm.frameworks.array import Array
from anygemm.frameworks.meaning import is_maskable
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.einsum import pairwise
from anygemm.ops.einsum.subscripts import from_lists, of_tensordot


def einsum(
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    optimize: Any = True,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """As `numpy.einsum`, in either of its forms. The result is a new C-ordered array, or `out`.

    Args:
        optimize: The order of the products: True to search for one, False for left to right, the name of a search such
            as "greedy" or "optimal", or a path from `numpy.einsum_path`. With `(name, n)`, no intermediate has more
            than n elements. The other options are those of `matmul`.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = from_lists((subscripts, *operands))
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    return _contract(subscripts, operands, out, optimize, options)


def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """As `numpy.tensordot`: sums over the last `axes` of `a` and the first of `b`, or over a pair of lists of axes."""
    subscripts = of_tensordot(_shape_of(a, "a"), _shape_of(b, "b"), axes)
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    return _contract(subscripts, (a, b), None, True, options)


def dot(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """As `numpy.dot`: sums over the last axis of `a` and the last but one of `b`. A scalar multiplies the other."""
    left, right = _shape_of(a, "a"), _shape_of(b, "b")
    if masked := [each for each in (a, b) if is_maskable(each)]:
        keywords: Any = {"dtype": dtype, "device": device, "kernel": kernel, "precision": precision, "memory": memory}
        a, b = (np.asarray(each) if is_maskable(each) else each for each in (a, b))
        result = dot(a, b, out, batch_invariant=batch_invariant, **keywords)
        return _as_dot_wraps(result, masked[0]) if out is None and isinstance(result, np.ndarray) else result
    if left and len(right) in (1, 2):
        return matmul(
            a, b, out, dtype=dtype, device=device, kernel=kernel, precision=precision, memory=memory,
            batch_invariant=batch_invariant,
        )  # fmt: skip
    subscripts = of_tensordot(left, right, (-1, -2) if left and right else 0)
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    return _contract(subscripts, (a, b), out, True, options)


def _as_dot_wraps(result: Any, like: Any) -> Any:
    """`numpy.dot` is no ufunc, so it only makes its result an instance of the operand's class."""
    wrapped = result.view(type(like))
    wrapped.__array_finalize__(like)
    return wrapped


def transpose(a: Any, axes: Sequence[int]) -> Any:
    """What opt_einsum needs of a backend, beside `einsum` and `tensordot`."""
    return einsum(a, range(len(axes)), axes) if isinstance(a, Array) else getattr(a, "permute", a.transpose)(axes)


def _shape_of(array: Any, name: str) -> Shape:
    return array.shape if hasattr(array, "shape") else frameworks.native(array, name).shape


def _contract(subscripts: str, operands: tuple[Any, ...], out: Any, optimize: Any, options: Options) -> Any:
    out = None if out is None else single_out(out)
    if needs_operator((*operands, out)):
        return torch_routes().einsum(subscripts, operands, out, optimize, options)
    return pairwise.run(subscripts, operands, out, optimize, options)
