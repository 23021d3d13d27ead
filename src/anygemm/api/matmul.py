"""The public functions `matmul`, `gemm` and `grouped_matmul`. docs/reference/api.md gives their rules in full."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack, overload

from numpy import ndarray
from numpy.typing import NDArray

from anygemm.api.keywords import (
    Activation,
    AnyA,
    AnyB,
    AnyOut,
    DeviceLike,
    GemmKeywords,
    KernelLike,
    MatmulKeywords,
    OptionKeywords,
    single_out,
)
from anygemm.api.torch_loader import torch_routes
from anygemm.call import dispatch, fast_path
from anygemm.call.operation import Call, first_equal
from anygemm.core.options import DEFAULT_OPTIONS, Options, options_of
from anygemm.core.problem import Precision
from anygemm.frameworks.array import Array
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.grouped import operation as grouped
from anygemm.ops.matmul import algebras
from anygemm.ops.matmul.algebras import Semiring
from anygemm.ops.matmul.arguments import formula_of, layer_terms, sort_arguments, terms_of
from anygemm.ops.matmul.operation import DEFAULT_MATMUL
from anygemm.ops.matmul.packing import Packed
from anygemm.ops.quantised.weights import Quantized
from anygemm.ops.reduce.operation import Reduce, ReduceName


@overload
def matmul(
    a: NDArray[Any],
    b: NDArray[Any] | Packed | Quantized,
    /,
    out: NDArray[Any] | None = None,
    **options: Unpack[MatmulKeywords],
) -> NDArray[Any]: ...
@overload
def matmul(
    a: AnyA, b: AnyB | Packed | Quantized, /, out: AnyOut | None = None, **options: Unpack[MatmulKeywords]
) -> Any: ...


def matmul(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    semiring: Semiring | None = None,
    modulus: int | None = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Returns the matrix product `a @ b`, by the rules of `numpy.matmul`.

    The operands may be arrays of NumPy, PyTorch, CuPy, JAX, PyOpenCL or Dask, anygemm's own `Array`, or array-likes
    such as lists. They may have any strides, and must be on one device. With PyTorch's tensors, gradients, autocast and
    `torch.compile` work.

    The six keywords from `dtype` to `batch_invariant` are the options that every product takes.

    Args:
        a: An array (..., M, K), or a vector (K,). The leading axes are a batch, and broadcast against those of `b`.
        b: An array (..., K, N), or a vector (K,). It may also be a `Packed`, or the `.T` of a `Quantized`.
        out: An array to store the result in. It may overlap an operand.
        semiring: Other arithmetic for real numbers: "min-plus", "max-plus", "max-min", "min-max" or "max-times". The
            second word pairs two elements, and the first folds the terms. So "min-plus" gives the least
            `a[i, k] + b[k, j]` over k. NaN propagates, and a sum of integers saturates.
        modulus: An integer p from 2 to 2**63 - 1. The product of integers is then exact modulo p, and lies in [0, p).
            By default it has the operands' type, or int64 if that cannot hold p - 1.
        dtype: The result's type. The default is the type of `out`, or else the promotion of `a` and `b`. Sums are at
            least this wide, so int8 operands wrap as in NumPy, and give exact sums with `dtype=np.int32`.
        device: The device that computes: "cpu", "cuda", "opencl" or "webgpu", with an optional ":N", or an item of
            `devices()`. The default is the operands' device. Host operands are copied to a GPU that is named here, and
            the result is copied back.
        kernel: The name of a kernel, such as "cpu.blocked", an item of `kernels()`, or a glob to choose among, such as
            "triton.*". By default anygemm chooses.
        precision: Which faster arithmetic is permitted. A device that lacks it computes as for "ieee", the default,
            which never lowers precision. "split" permits several products of narrower parts on tensor cores, for
            float32, float64 and complex128. "tf32" permits rounding float32 operands to 11 bits. "int8" and "fp8"
            permit rounding `a` to those types, and are only for a quantised `b`.
        memory: A budget in bytes on the device that computes. A problem that needs more is multiplied in blocks.
        batch_invariant: If true, the bits of a row of the result do not depend on the other rows, on their number or
            on the number of threads.

    Returns:
        `out`, or else a new row-major array (..., M, N), of the operands' kind and on their device. A vector operand's
        M or N is left out, so two NumPy vectors give a NumPy scalar.

    Raises:
        ValueError: The shapes do not fit, `out` is read-only, an option is unknown, the device is not available, or
            `memory` is too small for one block.
        TypeError: An operand does not hold numbers or has masked elements, or `out` cannot hold the result's type.
        RuntimeError: `out`, `semiring` or `modulus` is given, and a tensor requires a gradient.
        MemoryError: The result or the scratch memory cannot be allocated.

    Example:
        >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
        >>> ag.matmul(a, a).tolist()
        [[7.0, 10.0], [15.0, 22.0]]
        >>> x = np.full((1, 300), 100, np.int8)
        >>> ag.matmul(x, x.T, dtype=np.int32).tolist()
        [[3000000]]
        >>> ag.matmul(x, x.T, modulus=7).tolist()
        [[3]]
        >>> ag.matmul(a, a, semiring="min-plus").tolist()
        [[2.0, 3.0], [4.0, 5.0]]
    """
    if semiring is not None or modulus is not None:
        options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
        run, arrays = functools.partial(algebras.run, semiring, modulus, options), (a, b, single_out(out))
        if needs_operator(arrays, casts=False):
            return torch_routes().without_operator(run, arrays, "a product with a semiring or a modulus")
        return run(*arrays)
    is_default = dtype is device is kernel is memory is None and precision == "ieee" and not batch_invariant
    if is_default and type(a) is type(b) is ndarray and (out is None or type(out) is ndarray):
        outcome = fast_path.run(DEFAULT_MATMUL, (a, b, out), ())
        return outcome if type(outcome) is not tuple else dispatch.run(DEFAULT_MATMUL, (a, b, out))
    options = DEFAULT_OPTIONS if is_default else Options(dtype, device, kernel, precision, memory, batch_invariant)
    if needs_operator((a, b, out)):
        return torch_routes().matmul(a, b, single_out(out), options)
    call = DEFAULT_MATMUL if is_default else first_equal(Call(DEFAULT_MATMUL.operation, options))
    return dispatch.run(call, (a, b, single_out(out)))


@overload
def gemm(
    a: NDArray[Any],
    b: NDArray[Any] | Packed | Quantized,
    c: Any = None,
    *,
    out: NDArray[Any] | None = None,
    **options: Unpack[GemmKeywords],
) -> NDArray[Any]: ...
@overload
def gemm(
    a: AnyA, b: AnyB | Packed | Quantized, c: Any = None, *, out: AnyOut | None = None, **options: Unpack[GemmKeywords]
) -> Any: ...


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    reduce: ReduceName | None = None,
    out: Any = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Returns a matrix product with an element-wise epilogue, which is fused into the kernel and rounded once:

        epilogue(activation(alpha * scale_a * (a @ b) * scale_b + beta * c + bias), *operands)

    Integer operands whose epilogue gives a float have a float result by default. docs/reference/api.md gives the rules
    for types, and lists the functions that an epilogue may call.

    Args:
        a, b: The factors, as in `matmul`.
        c: An array that broadcasts against the result. Pass it as `out` too, to update it in place.
        alpha: A scalar. If it is 0, nothing in `a`, `b` or the scales reaches the result, not even NaN.
        beta: A scalar. If it is 0, nothing in `c` reaches the result.
        scale_a: A scalar, or an array (..., M, 1) with a factor for each row.
        scale_b: A scalar, or an array (N,) or (..., 1, N) with a factor for each column.
        bias: An array that broadcasts against the result.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        epilogue: A function of one element of the result and one of each of `operands`, written with operators, NumPy's
            ufuncs and `np.where`. It is traced and compiled, so it cannot branch on a value.
        operands: A tuple of up to 16 further arguments for `epilogue`, each of which broadcasts against the result.
        reduce: "sum", "max", "min", "argmax", "argmin" or "logsumexp". It is applied along the last axis, after the
            epilogue, so the full product is never stored.
        out: An array to store the result in. It may overlap an input.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`.

    Returns:
        `out`, or else a new array as from `matmul`. With `reduce`, the result lacks the last axis.

    Raises:
        ValueError: `c`, `bias`, a scale or an operand has the wrong shape, or `activation` or `reduce` is unknown.
        TypeError: `epilogue` branches on a value or calls an unsupported function, or `operands` is a bare array.
        RuntimeError: `reduce` is given, and a tensor requires a gradient.
        The errors of `matmul` apply too.

    Example:
        >>> a, b = np.array([[1.0, 2.0], [3.0, 4.0]]), np.eye(2)
        >>> ag.gemm(a, b, alpha=2, bias=np.array([-5.0, 0.0]), activation="relu").tolist()
        [[0.0, 4.0], [1.0, 8.0]]
        >>> ag.gemm(a, b, epilogue=lambda x, gate: x * gate, operands=(np.array([1.0, -1.0]),)).tolist()
        [[1.0, -2.0], [3.0, -4.0]]
        >>> ag.gemm(a, b, reduce="sum").tolist()
        [3.0, 7.0]
    """
    is_default = dtype is device is kernel is memory is None and precision == "ieee" and not batch_invariant
    is_layer = (
        is_default
        and scale_a is scale_b is c is out is reduce is None
        and type(alpha) is type(beta) is int
        and alpha == 1
    )
    is_numpy = type(a) is type(b) is ndarray and (bias is None or (type(bias) is ndarray and bias.ndim))
    if is_layer and is_numpy and type(operands) is tuple and not operands:
        call, _, scalars = sort_arguments(layer_terms(bias), activation, epilogue, DEFAULT_OPTIONS, (bias is None,))
        return dispatch.run(call, (a, b, None) if bias is None else (a, b, None, bias), scalars)
    terms = terms_of(alpha, scale_a, scale_b, beta, c, bias, operands)
    options = DEFAULT_OPTIONS if is_default else Options(dtype, device, kernel, precision, memory, batch_invariant)
    values = (a, b, single_out(out)) + terms  # noqa: RUF005  (concatenating is quicker than unpacking)
    if reduce is not None:
        run = functools.partial(_reduced, reduce, activation, epilogue, options)
        return (
            torch_routes().without_operator(run, values, "a reduced product", casts=True)
            if needs_operator(values)
            else run(*values)
        )
    if needs_operator(values):
        return torch_routes().gemm(a, b, values[2], terms, activation, epilogue, options)
    call, pick, scalars = sort_arguments(terms, activation, epilogue, options)
    return dispatch.run(call, pick(values), scalars)


def _reduced(reduce: ReduceName, activation: Any, epilogue: Any, options: Options, *values: Any) -> Any:
    """Runs `gemm` with a reduction. `values` is (a, b, out, *terms)."""
    call, pick, scalars = sort_arguments(values[3:], activation, epilogue, options)
    return dispatch.run(Call(Reduce(formula_of(call), reduce), options), pick(values), scalars)


@overload
def grouped_matmul(
    a: NDArray[Any],
    b: NDArray[Any] | Packed | Quantized,
    offsets: Any,
    *,
    bias: NDArray[Any] | None = None,
    out: NDArray[Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> NDArray[Any]: ...
@overload
def grouped_matmul(
    a: AnyA,
    b: AnyB | Packed | Quantized,
    offsets: Any,
    *,
    bias: Any = None,
    out: AnyOut | None = None,
    **options: Unpack[OptionKeywords],
) -> Any: ...


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    bias: Any = None,
    out: Any = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Multiplies each group of rows of `a` by that group's matrix in `b`, as a mixture-of-experts layer does.

    Group g gives `a[offsets[g - 1]:offsets[g]] @ b[g] + bias[g]`, and the first group starts at row 0. A group may be
    empty, and its matrix is then not read.

    Args:
        a: A matrix (rows, K), with the rows of each group together.
        b: An array (groups, K, N), a `Packed` of one, or the `.mT` of a `Quantized` stack of experts.
        offsets: The row at which each group ends, as integers of shape (groups,). Offsets on a GPU must be int32 or
            int64. They are not checked, as that would synchronise: each is clamped between the one before it and the
            number of rows.
        bias: An array (groups, N).
        out: An array to store the result in.
        dtype, device, kernel, precision, memory, batch_invariant: As in `matmul`.

    Returns:
        `out`, or else a new array (rows, N). Rows past the last offset are zero.

    Raises:
        ValueError: The shapes do not fit, or offsets on the host decrease or exceed the number of rows.
        TypeError: The offsets are not integers, or `a` is a Dask array.
        The errors of `matmul` apply too.

    Example:
        >>> a = np.array([[1, 2], [3, 4], [5, 6], [7, 8]])
        >>> b = np.array([[[1], [1]], [[10], [0]]])
        >>> ag.grouped_matmul(a, b, [2, 3]).tolist()
        [[3], [7], [50], [0]]
    """
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    if needs_operator((a, b, out, bias)):
        return torch_routes().grouped_matmul(a, b, offsets, bias, single_out(out), options)
    return grouped.run(a, b, offsets, bias, single_out(out), options)


# `Array` and `Quantized` are defined in lower layers, which may not import `matmul`, so they get their `@` here.
Array.__matmul__ = lambda a, b: matmul(a, b)
Array.__rmatmul__ = lambda b, a: matmul(a, b)
Quantized.__rmatmul__ = lambda b, a: matmul(a, b)
