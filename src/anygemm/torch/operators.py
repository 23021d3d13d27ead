"""PyTorch custom operators on quantised weights, which take a tensor of bytes and the header that describes them.

The compiler cannot look inside a `Quantized`, and a tensor on the meta device has no bytes to make one from, so both
cases go through these operators. ops/quantised/weights.py defines the header.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from anygemm.core.options import Options
from anygemm.core.problem import Precision
from anygemm.ops.matmul.torch.linear import run_linear
from anygemm.ops.quantised import layout, weights
from anygemm.ops.quantised.stored import shape_in
from anygemm.ops.quantised.weights import Quantized


def readable(content: Tensor, header: Sequence[int]) -> Quantized:
    """Returns a `Quantized` over the bytes, or over a copy if they lack the 16-byte alignment that kernels need.

    The bytes of a memory-mapped file may lack it.
    """
    return weights.around(content if content.data_ptr() % 16 == 0 else content.clone(), header)


@torch.library.custom_op("anygemm::quantize", mutates_args=())
def quantize(values: Tensor, format: str, group: int) -> Tensor:
    """Quantises a matrix (outputs, inputs) or a stack of them, and returns the bytes as int8, on the same device."""
    content: Any = weights.rounded(values.detach() if values.is_cuda else values.detach().cpu(), format, group)._owner
    return content.view(torch.int8).to(values.device, copy=True)


@quantize.register_fake
def _quantize_result(values: Tensor, format: str, group: int) -> Tensor:
    return values.new_empty(weights.outline_of(tuple(map(int, values.shape)), format, group)[1], dtype=torch.int8)


@torch.library.custom_op("anygemm::dequantize", mutates_args=())
def dequantize(content: Tensor, header: list[int]) -> Tensor:
    return readable(content, header).dequantize()


@dequantize.register_fake
def _dequantize_result(content: Tensor, header: list[int]) -> Tensor:
    return content.new_empty(shape_in(header), dtype=torch.float32)


@torch.library.custom_op("anygemm::quantized_embedding", mutates_args=())
def embedding(content: Tensor, header: list[int], indices: Tensor) -> Tensor:
    """Returns the rows of the weights that `indices` names, in float32, and decodes no others."""
    (n, k), wanted = shape_in(header), indices.reshape(-1)
    content.new_empty(()).expand(n).index_select(0, wanted)  # fails as PyTorch's embedding does on a bad index
    matrix: Any = readable(content, header)
    memory = matrix._owner.view(torch.uint8)
    if not wanted.is_cuda:  # NumPy takes less time for each of these small steps
        memory, wanted = memory.numpy(), wanted.numpy()
    return torch.as_tensor(layout.read(memory, matrix._coded, n, k, wanted).reshape(*indices.shape, k))


@embedding.register_fake
def _embedding_result(content: Tensor, header: list[int], indices: Tensor) -> Tensor:
    return content.new_empty((*indices.shape, shape_in(header)[1]), dtype=torch.float32)


@torch.library.custom_op("anygemm::quantized_linear", mutates_args=())
def linear(
    x: Tensor,
    content: Tensor,
    header: list[int],
    bias: Tensor | None,
    is_backward: bool,
    precision: str,
    batch_invariant: bool,
) -> Tensor:
    """Returns `x @ weights.T + bias`, or `x @ weights + bias` if `is_backward`. The weights are (outputs, inputs)."""
    matrix, options = (
        readable(content, header),
        Options(precision=cast(Precision, precision), batch_invariant=batch_invariant),
    )
    return run_linear(x, matrix if is_backward else matrix.T, bias, options)


@linear.register_fake
def _linear_result(x: Tensor, content: Tensor, header: list[int], bias: Any, is_backward: bool, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape_in(header)[is_backward]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, content, ctx.header, _, ctx.is_backward, _, ctx.batch_invariant = inputs
    ctx.save_for_backward(content)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the gradients of `x` and the bias. Autograd sums the latter down to the bias's shape."""
    x_gradient = linear(
        gradient, *ctx.saved_tensors, ctx.header, None, not ctx.is_backward, "ieee", ctx.batch_invariant
    )
    return x_gradient, None, None, gradient if ctx.needs_input_grad[3] else None, None, None, None


linear.register_autograd(_backward, setup_context=_save)
