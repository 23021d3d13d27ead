"""`matmul`, `gemm` and `grouped_matmul`. docs/api.md gives their rules in full."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from anygemm.api.keywords import Activation, DeviceLike, KernelLike, single_out
from anygemm.api.torch_loader import torch_routes
from anygemm.call import dispatch, fast_path
from anygemm.call.operation import Call
from anygemm.core.options import DEFAULT_OPTIONS, Options, options_of
from anygemm.core.problem import Precision
from anygemm.frameworks.array import Array
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.grouped import operation as grouped
from anygemm.ops.matmul.arguments import formula_of, layer_terms, sort_arguments, terms_of
from anygemm.ops.matmul.operation import DEFAULT_MATMUL
from anygemm.ops.quantised import weights
from anygemm.ops.reduce.operation import Reduce, ReduceName


def matmul(
    a: Any,
    b: Any,
    /,
    out: Any = None,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`a @ b`, by the rules of `numpy.matmul`, as the same kind of array as the operands and on their device.

    Args:
        out: Where to put the result. It may overlap an operand.
        dtype: The result's type; else `out`'s; else the promotion of `a` and `b`. Sums are at least this wide.
        device: "cpu", "cuda", "opencl" or "webgpu", with an optional ":N". Host operands are copied there and back.
        kernel: A kernel's name, or a glob to choose among.
        precision: "split" permits narrower tensor cores for float32, float64 and complex128, and "tf32" for float32.
            For quantised weights: "int8" permits rounding `a` to 8 bits.
        memory: A budget in bytes on the computing device. Larger problems are done in blocks.
        batch_invariant: Makes a row's bits independent of the other rows, their number and the thread count.
    """
    is_default = dtype is device is kernel is memory is None and precision == "ieee" and not batch_invariant
    if is_default and type(a) is type(b) is ndarray and (out is None or type(out) is ndarray):
        outcome = fast_path.run(DEFAULT_MATMUL, (a, b, out), ())
        return outcome if type(outcome) is not tuple else dispatch.run(DEFAULT_MATMUL, (a, b, out))
    options = DEFAULT_OPTIONS if is_default else Options(dtype, device, kernel, precision, memory, batch_invariant)
    if needs_operator((a, b, out)):
        return torch_routes().matmul(a, b, single_out(out), options)
    return dispatch.run(
        DEFAULT_MATMUL if is_default else Call(DEFAULT_MATMUL.operation, options), (a, b, single_out(out))
    )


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
    """`activation(alpha * scale_a * (a @ b) * scale_b + beta * c + bias)`, then `epilogue(that, *operands)`.

    All of it is fused into the kernel's store, and rounded once. The other options are those of `matmul`.

    Args:
        c: Broadcasts against the result, as `bias` and `operands` do. It is not read if `beta` is 0, and may be `out`.
        scale_a: A scalar, or one factor for each row: (..., M, 1).
        scale_b: A scalar, or one factor for each column: (N,) or (..., 1, N).
        epilogue: An element-wise function written with operators and NumPy ufuncs.
        reduce: "sum", "max", "min", "argmax", "argmin" or "logsumexp", over the last axis, which is then never stored.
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
    values = (a, b, single_out(out)) + terms  # noqa: RUF005  (this is quicker)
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
    call, pick, scalars = sort_arguments(values[3:], activation, epilogue, options)
    return dispatch.run(Call(Reduce(formula_of(call), reduce), options), pick(values), scalars)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`a[offsets[g - 1]:offsets[g]] @ b[g]` for each group `g`. Rows past the last offset are zero.

    `a` is (rows, K), `b` is (groups, K, N), and `offsets` holds each group's end. The options are those of `matmul`.
    """
    options = options_of(dtype, device, kernel, precision, memory, batch_invariant)
    if needs_operator((a, b, out)):
        return torch_routes().grouped_matmul(a, b, offsets, single_out(out), options)
    return grouped.run(a, b, offsets, single_out(out), options)


Array.__matmul__ = lambda a, b: matmul(a, b)
Array.__rmatmul__ = lambda b, a: matmul(a, b)
weights.Quantized.__rmatmul__ = lambda b, a: matmul(a, b)
