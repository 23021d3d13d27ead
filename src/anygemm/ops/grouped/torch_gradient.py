"""Makes a grouped product visible to PyTorch's autograd and compiler, as two custom operators.

`grouped_matmul` is the product, and `grouped_sums` is its gradient with respect to B. The gradients of both are built
from these same two operators, so they can be differentiated again.
"""

from typing import Any

import torch
from torch import Tensor

from anygemm.core.options import Options
from anygemm.core.problem import plain_precision
from anygemm.epilogue.formula import BIASED, PLAIN
from anygemm.frameworks.torch.arguments import as_term, custom_operator, operator_options
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.gradients import backward_options, gradient_type, readable, reduced
from anygemm.frameworks.torch.routing import delivered, prepared
from anygemm.ops.grouped import operation
from anygemm.ops.matmul.torch.operators import result_type, view_for_type
from anygemm.ops.quantised.weights import Quantized

_OPTION_COUNT = len(Options._fields)


def route(a: Any, b: Any, offsets: Any, bias: Any, out: Any, options: Options) -> Any:
    """Applies autocast and runs the product, as the custom operator if gradients are wanted or PyTorch is tracing."""
    if isinstance(b, Quantized) and torch.compiler.is_compiling():  # a graph cannot hold it, so the graph ends here
        return _uncompiled_route(a, b, offsets, bias, out, options)
    (a, b), differentiates = prepared((a, b), out, (bias,))
    if not differentiates and not is_recording(torch):
        return operation.run(a, b, offsets, bias, out, options)
    a, ends, bias = as_term(a, "a"), as_term(offsets, "offsets"), as_term(bias, "bias")
    if isinstance(b, Quantized) and not is_recording(torch):
        result = _WithQuantised.apply(a, b, ends, bias, operator_options(options, out))
    else:
        result = grouped_matmul(a, as_term(b, "b"), ends, *operator_options(options, out), bias)
    return delivered(result, out, differentiates)


_uncompiled_route = torch.compiler.disable(route)


@custom_operator("grouped_matmul", "Tensor a, Tensor b, Tensor offsets", last="Tensor? bias=None")
def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor, *others: Any) -> Tensor:
    bias = others[_OPTION_COUNT] if len(others) > _OPTION_COUNT else None  # PyTorch leaves out a default value
    return operation.run(a, b, offsets, bias, None, Options(*others[:_OPTION_COUNT]))


@custom_operator("grouped_sums", "Tensor a, Tensor b, Tensor offsets")
def grouped_sums(a: Tensor, b: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    """Computes `a[rows].T @ b[rows]` for the rows of each group: the gradient of a grouped product's weights."""
    return operation.run_sums(a, b, offsets, Options(*options))


@grouped_matmul.register_fake
def _grouped_result(a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype | None, *others: Any) -> Tensor:
    biases = [view_for_type(each) for each in others[_OPTION_COUNT - 1 :] if each is not None]
    dtype = dtype or result_type(a, b, BIASED if biases else PLAIN, biases)
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=dtype)


@grouped_sums.register_fake
def _grouped_sums_result(a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    return a.new_empty((offsets.shape[0], a.shape[1], b.shape[1]), dtype=dtype or result_type(a, b))


def bias_gradient(gradient: Tensor, offsets: Tensor, bias: Tensor, options: Options) -> Tensor:
    """Adds up the gradient's rows in each group, by a product with ones."""
    ones = gradient.new_ones(len(gradient), 8)  # TMA reads no row shorter than 16 bytes
    sums = grouped_sums(ones, gradient, offsets, *backward_options(options, gradient_type(ones, gradient, bias)))
    return reduced(sums[:, 0], bias)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = Options(*inputs[3 : 3 + _OPTION_COUNT])
    ctx.save_for_backward(*inputs[:3], *inputs[3 + _OPTION_COUNT :])


def _factor_gradients(ctx: Any, saved: tuple[Tensor, ...], *products: tuple[Any, Tensor, Tensor]) -> list[Any]:
    """Returns a gradient for each input of an operator, or None for an input that needs none or is not a factor.

    `products` holds an (operator, left, right) for a and another for b, which says how that gradient is computed.
    """
    gradients = [None] * len(ctx.needs_input_grad)
    for position, (like, (operator, left, right)) in enumerate(zip(saved[:2], products, strict=True)):
        if ctx.needs_input_grad[position]:
            options = backward_options(ctx.options, gradient_type(left, right, like))
            gradients[position] = reduced(operator(left, right, saved[2], *options), like)
    return gradients


def _grouped_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    a, b, offsets, bias = saved = ctx.saved_tensors
    gradients = _factor_gradients(ctx, saved, (grouped_matmul, gradient, b.mH), (grouped_sums, a.conj(), gradient))
    if bias is not None and ctx.needs_input_grad[-1]:
        gradients[-1] = bias_gradient(gradient, offsets, bias, ctx.options)
    return tuple(gradients)


def _grouped_sums_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    a, b, _ = saved = ctx.saved_tensors
    product = grouped_matmul
    return tuple(_factor_gradients(ctx, saved, (product, b.conj(), gradient.mT), (product, a.conj(), gradient)))


grouped_matmul.register_autograd(_grouped_backward, setup_context=_save_grouped)
grouped_sums.register_autograd(_grouped_sums_backward, setup_context=_save_grouped)


class _WithQuantised(torch.autograd.Function):
    """A grouped product whose B is a `Quantized`, which is not a tensor and has no gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Quantized, offsets: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        ctx.b, ctx.options, ctx.dtype = b, options, a.dtype
        ctx.save_for_backward(offsets, bias)
        return operation.run(a, b, offsets, bias, None, options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (offsets, bias), (wants_a, *_, wants_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = readable(gradient)
        options = backward_options(ctx.options, ctx.dtype)._replace(precision=plain_precision(ctx.options.precision))
        of_a = _WithQuantised.apply(gradient, ctx.b.mT, offsets, None, options) if wants_a else None
        return of_a, None, None, bias_gradient(gradient, offsets, bias, options) if wants_bias else None, None
