"""The public functions. docs/api.md gives their rules in full."""

import contextlib
import copyreg
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

from numpy import ndarray

from anygemm import frameworks
from anygemm.api.plan import Plan
from anygemm.call import dispatch, fast_path
from anygemm.core.problem import Precision
from anygemm.core.recipe import DEFAULTS, Recipe
from anygemm.epilogue.formula import PLAIN
from anygemm.frameworks.array import Array, upload
from anygemm.frameworks.torch.autograd import needs_operator, require_supported_torch
from anygemm.generators.family import Device, Family
from anygemm.generators.registry import families
from anygemm.ops.matmul import packing
from anygemm.ops.matmul.arguments import (
    checked_offsets,
    layer_terms,
    record_arguments,
    single_out,
    sort_arguments,
    terms_of,
)
from anygemm.ops.quantised import weights
from anygemm.runtimes.registry import KINDS, runtime_for, runtimes_of
from anygemm.support.errors import UnavailableError
from anygemm.support.fork_safety import import_whole

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
DeviceLike = str | Device | None
KernelLike = str | Family[Any] | None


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
        outcome = fast_path.call(DEFAULTS, (a, b, out), ())
        return outcome if type(outcome) is not tuple else dispatch.run(DEFAULTS, (a, b, out))
    options = dtype, device, kernel, precision, memory, batch_invariant
    if needs_operator((a, b, out)):
        return torch_routing().matmul(a, b, single_out(out), options)
    return dispatch.run(DEFAULTS if is_default else Recipe(PLAIN, *options), (a, b, single_out(out)))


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
    reduce: str | None = None,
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
        recipe, _, scalars = sort_arguments(layer_terms(bias), activation, epilogue, (), (bias is None,))
        return dispatch.run(recipe, (a, b, None) if bias is None else (a, b, None, bias), scalars)
    terms = terms_of(alpha, scale_a, scale_b, beta, c, bias, operands)
    options = dtype, device, kernel, precision, memory, batch_invariant
    values = (a, b, single_out(out)) + terms  # noqa: RUF005  (this is quicker)
    if reduce is not None:
        run = functools.partial(_reduced, reduce, activation, epilogue, options)
        return (
            torch_routing().without_operator(run, values, "a reduced product", casts=True)
            if needs_operator(values)
            else run(*values)
        )
    if needs_operator(values):
        return torch_routing().gemm(a, b, values[2], terms, activation, epilogue, options)
    recipe, pick, scalars = sort_arguments(terms, activation, epilogue, options)
    return dispatch.run(recipe, pick(values), scalars)


def _reduced(reduce: str, activation: Any, epilogue: Any, options: tuple[Any, ...], *values: Any) -> Any:
    recipe, pick, scalars = sort_arguments(values[3:], activation, epilogue, options)
    return dispatch.run(recipe._replace(reduce=reduce), pick(values), scalars)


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
    options = dtype, device, kernel, precision, memory, batch_invariant
    if needs_operator((a, b, out)):
        return torch_routing().grouped_matmul(a, b, offsets, single_out(out), options)
    recipe = Recipe(PLAIN, *options, is_grouped=True)
    return dispatch.run(recipe, (a, b, single_out(out), checked_offsets(offsets, a)))


def plan(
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
    reduce: str | None = None,
    out: Any = None,
    dtype: Any = None,
    device: DeviceLike = None,
    kernel: KernelLike = None,
    precision: Precision = "ieee",
    memory: int | None = None,
    batch_invariant: bool = False,
) -> Plan:
    """Plans a call to `gemm` without running it. `print` the plan to see what would run, and why."""
    terms = terms_of(alpha, scale_a, scale_b, beta, c, bias, operands)
    options = dtype, device, kernel, precision, memory, batch_invariant
    recipe, pick, scalars = record_arguments(terms, activation, epilogue, options)
    return Plan(recipe._replace(reduce=reduce), pick((a, b, single_out(out), *terms)), scalars, terms)


def pack(b: Any) -> Any:
    """A snapshot of `b`, laid out once for its device's kernels. It is accepted wherever `b` is."""
    return b if isinstance(b, weights.Quantized) else packing.pack(b)


def devices() -> list[Device]:
    """The devices that can be used here. `str()` of each is its name for `device=`."""
    found: list[Device] = [runtime_for("cpu").device]
    for kind in KINDS[1:]:
        with contextlib.suppress(UnavailableError):
            found += [runtime.device for runtime in runtimes_of(kind)]
    return found


def kernels(device: str | Device = "cpu") -> list[Family[Any]]:
    """A device's kernels. `str()` of each is its name for `kernel=`."""
    return list(families(runtime_for(device).device))


def to_device(x: Any, device: str | Device) -> Any:
    """`x` on a device, where chains of products can stay. It is copied unless it is on that GPU already."""
    if isinstance(x, weights.Quantized):
        return weights.moved(x, runtime_for(device))
    runtime, array = runtime_for(device), frameworks.native(x, "x")
    if runtime.device.kind != "cpu" and frameworks.adapter_of(array).runtime(array) is runtime:
        return frameworks.as_array(array)
    return upload(runtime, frameworks.to_numpy(array))


def synchronize(device: str | Device = "cpu") -> None:
    """Waits until the device has done all the work queued on it."""
    runtime_for(device).synchronize()


Array.__matmul__ = lambda a, b: matmul(a, b)
Array.__rmatmul__ = lambda b, a: matmul(a, b)
weights.Quantized.__rmatmul__ = lambda b, a: matmul(a, b)
copyreg.pickle(Array, lambda array: (to_device, (array.numpy(), array.device)))


def torch_routing() -> Any:
    import torch

    if torch.compiler.is_compiling():
        require_supported_torch()  # the compiler would report only that an import failed
    elif "anygemm.ops.matmul.torch.routing" not in sys.modules:
        import_whole("anygemm.ops.matmul.torch.routing")  # the compiler could not follow this
    from anygemm.ops.matmul.torch import routing

    return routing
