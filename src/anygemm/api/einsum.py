"""The public functions `einsum`, `tensordot` and `dot`. docs/reference/einsum.md gives their rules in full."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from anygemm import frameworks
from anygemm.api.keywords import AnyA, AnyB, AnyOut, DeviceLike, KernelLike, OptionKeywords, single_out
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
from anygemm.ops.matmul.packing import Packed
from anygemm.ops.quantised.weights import Quantized

IndexList = Sequence[int | EllipsisType]  # an operand's indices, in the form of `einsum` that has no string


@overload
def einsum(
    subscripts: str | NDArray[Any],
    *operands: NDArray[Any] | IndexList,
    out: NDArray[Any] | None = None,
    optimize: Any = True,
    **options: Unpack[OptionKeywords],
) -> NDArray[Any]: ...
@overload
def einsum(
    subscripts: str | AnyA,
    *operands: AnyB | IndexList,
    out: AnyOut | None = None,
    optimize: Any = True,
    **options: Unpack[OptionKeywords],
) -> Any: ...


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
    """Evaluates an Einstein summation as `numpy.einsum` does, by a sequence of matrix products.

    The operands may be of any kind that `matmul` takes, except `Packed` and `Quantized`. Unlike NumPy's, the result is
    never a view of an operand, and there is no `order` or `casting`.

    Args:
        subscripts: A string such as "ij,jk->ik", which may have ellipses and repeated indices, and may leave the output
            implicit. NumPy's other form works too: `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
        *operands: The arrays, one for each term of `subscripts`.
        out: An array to store the result in. It may have any strides, and may overlap an operand.
        optimize: How to order the products of three or more operands: True to search for an order, False for left to
            right, the name of a search such as "greedy" or "optimal", or a path from `numpy.einsum_path`. With
            `(name, n)`, no intermediate has more than n elements, or 4,096 if n is less.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`.

    Returns:
        `out`, or else a new C-ordered array of the operands' kind. A NumPy result with no axes is a scalar.

    Raises:
        ValueError: A subscript is invalid, the sizes of an index disagree, or `optimize` is unknown.
        TypeError: An operand is quantised, or a list of indices holds anything but integers and `...`.
        The errors of `matmul` apply too.

    Example:
        >>> a = np.array([[1, 2], [3, 4]])
        >>> ag.einsum("ij,kj->ik", a, a).tolist()
        [[5, 11], [11, 25]]
        >>> int(ag.einsum("ii", a))
        5
    """
    if not isinstance(subscripts, str):
        subscripts, operands = from_lists((subscripts, *operands))
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    return _contract(subscripts, operands, out, optimize, options)


@overload
def tensordot(a: NDArray[Any], b: NDArray[Any], axes: Any = 2, **options: Unpack[OptionKeywords]) -> NDArray[Any]: ...
@overload
def tensordot(a: AnyA, b: AnyB, axes: Any = 2, **options: Unpack[OptionKeywords]) -> Any: ...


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
    """Sums the products of two arrays' elements over the given axes, as `numpy.tensordot` does.

    Args:
        a, b: Arrays of any kind that `einsum` takes.
        axes: A number n, to pair the last n axes of `a` with the first n of `b`. Or two lists: axes of `a`, and the
            axes of `b` to pair them with.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`.

    Returns:
        A new C-ordered array, with the remaining axes of `a` and then those of `b`. A NumPy result with no axes is a
        scalar.

    Raises:
        ValueError: An axis is out of range or repeated, or two paired axes differ in size.
        TypeError: An operand is quantised.
        The errors of `matmul` apply too.

    Example:
        >>> a, b = np.ones((2, 3, 4)), np.ones((3, 4, 5))
        >>> ag.tensordot(a, b).shape
        (2, 5)
        >>> ag.tensordot(a, b, ([1], [0])).shape
        (2, 4, 4, 5)
    """
    subscripts = of_tensordot(_shape_of(a, "a"), _shape_of(b, "b"), axes)
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    return _contract(subscripts, (a, b), None, True, options)


@overload
def dot(
    a: NDArray[Any],
    b: NDArray[Any] | Packed | Quantized,
    out: NDArray[Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> NDArray[Any]: ...
@overload
def dot(a: AnyA, b: AnyB | Packed | Quantized, out: AnyOut | None = None, **options: Unpack[OptionKeywords]) -> Any: ...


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
    """Sums products over the last axis of `a` and the last but one of `b`, as `numpy.dot` does.

    For vectors and matrices this is `matmul`. If either operand is a scalar, it multiplies each element of the other.

    Args:
        a: A scalar, or an array (..., K).
        b: A scalar, a vector (K,) or an array (..., K, N). A matrix may also be a `Packed`, or the `.T` of a
            `Quantized`.
        out: An array to store the result in. It may have any strides, and may overlap an operand.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`.

    Returns:
        `out`, or else a new C-ordered array, with the remaining axes of `a` and then those of `b`. A NumPy result with
        no axes is a scalar.

    Raises:
        ValueError: The two summed axes differ in size.
        The errors of `matmul` apply too.

    Example:
        >>> int(ag.dot(np.array([1, 2, 3]), np.array([4, 5, 6])))
        32
        >>> ag.dot(np.ones((2, 3)), np.ones((5, 3, 4))).shape
        (2, 5, 4)
    """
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
    """Gives a result the class of the operand `like`. `numpy.dot` is no ufunc, so it calls no `__array_wrap__`."""
    wrapped = result.view(type(like))
    wrapped.__array_finalize__(like)
    return wrapped


def transpose(a: Any, axes: Sequence[int]) -> Any:
    """Permutes an array's axes. opt_einsum needs this function of a backend, besides `einsum` and `tensordot`."""
    return einsum(a, range(len(axes)), axes) if isinstance(a, Array) else getattr(a, "permute", a.transpose)(axes)


def _shape_of(array: Any, name: str) -> Shape:
    return array.shape if hasattr(array, "shape") else frameworks.native(array, name).shape


def _contract(subscripts: str, operands: tuple[Any, ...], out: Any, optimize: Any, options: Options) -> Any:
    out = None if out is None else single_out(out)
    if needs_operator((*operands, out)):
        return torch_routes().einsum(subscripts, operands, out, optimize, options)
    return pairwise.run(subscripts, operands, out, optimize, options)
