"""Makes a grouped product visible to PyTorch's autograd and compiler, as two custom operators.

`grouped_matmul` is the product, and `grouped_sums` is its gradient with respect to B. The gradients of both are built
from these same two operators, so they can be differentiated again.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.frameworks.torch.arguments import as_term, custom_operator, operator_options
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.gradients import backward_options, gradient_type, reduced
from anygemm.frameworks.torch.routing import delivered, prepared
from anygemm.ops.grouped import operation
from anygemm.ops.matmul.operation import Matmul
from anygemm.ops.matmul.torch.operators import result_type


def route(a: Any, b: Any, offsets: Any, out: Any, options: Options) -> Any:
    """Applies autocast and runs the product, as the custom operator if gradients are wanted or PyTorch is tracing."""
    (a, b), differentiates = prepared((a, b), out, ())
    if not differentiates and not is_recording(torch):
        return operation.run(a, b, offsets, out, options)
    ends = as_term(offsets, "offsets")
    result = grouped_matmul(as_term(a, "a"), as_term(b, "b"), ends, *operator_options(options, out))
    return delivered(result, out, differentiates)


@custom_operator("grouped_matmul", "Tensor a, Tensor b, Tensor offsets")
def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    return operation.run(a, b, offsets, None, Options(*options))


@custom_operator("grouped_sums", "Tensor a, Tensor b, Tensor offsets", torch.Tag.cudagraph_unsafe)
def grouped_sums(a: Tensor, b: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    """Computes `a[rows].T @ b[rows]` for the rows of each group: the gradient of a grouped product's weights."""
    result = _grouped_sums_result(a, b, offsets, *options)
    # Each product has a K of its own, so the offsets are read on the host, and clamped as a grouped kernel would.
    ends = itertools.accumulate((min(end, len(a)) for end in offsets.tolist()), max, initial=0)
    for out, (start, end) in zip(result, itertools.pairwise(ends), strict=True):
        dispatch.run(Call(Matmul(), Options(*options)), (a[start:end].T, b[start:end], out))
    return result


@grouped_matmul.register_fake
def _grouped_result(a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=dtype or result_type(a, b))


def _grouped_sums_result(a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return a.new_empty((offsets.shape[0], a.shape[1], b.shape[1]), dtype=dtype or result_type(a, b))


grouped_sums.register_fake(_grouped_sums_result)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = Options(*inputs[3:])
    ctx.save_for_backward(*inputs[:3])


def _grouped_gradients(ctx: Any, saved: tuple[Tensor, ...], *products: tuple[Any, Tensor, Tensor]) -> tuple[Any, ...]:
    """Returns a gradient for each input of an operator, or None for an input that needs none.

    `products` holds an (operator, left, right) for a and another for b, which says how that gradient is computed.
    """
    *inputs, offsets = saved
    gradients = [None] * len(ctx.needs_input_grad)
    for position, (like, (operator, left, right)) in enumerate(zip(inputs, products, strict=True)):
        if ctx.needs_input_grad[position]:
            options = backward_options(ctx.options, gradient_type(left, right, like))
            gradients[position] = reduced(operator(left, right, offsets, *options), like)
    return tuple(gradients)


def _grouped_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    a, b, _ = saved = ctx.saved_tensors
    return _grouped_gradients(ctx, saved, (grouped_matmul, gradient, b.mH), (grouped_sums, a.conj(), gradient))


def _grouped_sums_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    a, b, _ = saved = ctx.saved_tensors
    product = grouped_matmul
    return _grouped_gradients(ctx, saved, (product, b.conj(), gradient.mT), (product, a.conj(), gradient))


grouped_matmul.register_autograd(_grouped_backward, setup_context=_save_grouped)
grouped_sums.register_autograd(_grouped_sums_backward, setup_context=_save_grouped)
