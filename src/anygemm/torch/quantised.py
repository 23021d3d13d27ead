"""A layer's quantised weight. It is two buffers, so it moves with the layer and is saved in its `state_dict`.

`weight` holds the bytes, as int8, and `weight_format` the integers that describe them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygemm.quantised.weights import Quantized, around, header_of, quantize, view_from
from anygemm.torch_ops.linear import run_linear

Header = Sequence[int]


def buffers_of(weight: Tensor, name: str, group: int) -> tuple[Tensor, list[int]]:
    """For a float weight (outputs, inputs). One on the meta device has no values yet, and gets no bytes."""
    values = torch.zeros(1, 1, device="cpu").expand(weight.shape) if weight.is_meta else weight.detach().cpu()
    quantised = quantize(values, name, group)
    with torch.inference_mode(False):
        return quantised._owner.view(torch.int8).to(weight.device, copy=True), header_of(quantised)  # type: ignore[attr-defined]


def install(layer: Any, content: Tensor, header: Header, origin: tuple[str, int]) -> None:
    del layer.weight
    layer.register_buffer("weight", content)
    layer.register_buffer("weight_format", torch.tensor(header, device="cpu" if content.is_meta else content.device))
    layer._header, layer._quantised_as = tuple(header), origin


def prepare_loading(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """A float weight is quantised as the layer's was. Another format replaces the layer's."""
    weight, described = state.get(f"{prefix}weight"), state.get(f"{prefix}weight_format")
    if weight is None or (described is None and not weight.is_floating_point()):
        state.pop(f"{prefix}weight", None)  # PyTorch reports what is missing
        state.pop(f"{prefix}weight_format", None)
        return
    if described is None:
        weight, header = buffers_of(weight if layer._has_inputs_last else weight.T, *layer._quantised_as)
        state[f"{prefix}weight"], state[f"{prefix}weight_format"] = weight, torch.tensor(header)
    else:
        header = described.tolist()
    if weight.dtype is not torch.int8:
        raise TypeError(f"{prefix}weight holds quantised weights, so it must be int8, not {weight.dtype}")
    if (shape := view_from(tuple(header), weight.numel()).shape) != layer._header[1:3]:
        raise ValueError(f"{prefix}weight has shape {shape}, but the layer's has {layer._header[1:3]}")
    if weight.shape != layer.weight.shape:
        layer.weight = layer.weight.new_empty(weight.shape)
    layer._header = tuple(header)


def transposed_weights(layer: Any, content: Tensor) -> Quantized:
    """As the product takes them. The object is kept for as long as it describes the buffer."""
    known = layer._transposed
    if not (known and known[0]._address == content.data_ptr() and known[1] is layer._header):
        known = layer._transposed = _Kept((_readable(content, layer._header).T, layer._header))
    return known[0]


class _Kept(tuple[Quantized, Header]):
    """A copy of the layer makes its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _readable(content: Tensor, header: Header) -> Quantized:
    return around(content if content.data_ptr() % 16 == 0 else content.clone(), header)  # a mapped file's may not be


def _product(
    x: Tensor,
    content: Tensor,
    header: list[int],
    bias: Tensor | None,
    is_backward: bool,
    precision: str,
    batch_invariant: bool,
) -> Tensor:
    weights, options = _readable(content, header), (None, None, None, precision, None, batch_invariant)
    return run_linear(x, weights if is_backward else weights.T, bias, options)


# For `torch.compile`, which cannot see inside a `Quantized`.
operator = torch.library.custom_op("anygemm::quantized_linear", _product, mutates_args=())


@operator.register_fake
def _result(x: Tensor, content: Tensor, header: list[int], bias: Tensor | None, is_backward: bool, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], header[1 + is_backward]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, content, ctx.header, _, ctx.is_backward, _, ctx.batch_invariant = inputs
    ctx.save_for_backward(content)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x_gradient = operator(
        gradient, *ctx.saved_tensors, ctx.header, None, not ctx.is_backward, "ieee", ctx.batch_invariant
    )
    return x_gradient, None, None, gradient if ctx.needs_input_grad[3] else None, None, None, None


operator.register_autograd(_backward, setup_context=_save)
