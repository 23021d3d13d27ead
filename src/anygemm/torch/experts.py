"""Runs a Hugging Face model's experts on anygemm. Importing this module registers `experts_implementation="anygemm"`.

Without gradients, a layer whose gate is known runs as the fused pass of `ops/experts/layer.py`. Otherwise its products
run one at a time, with the module's own gate between them, where autograd can follow.
"""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.integrations import moe

from anygemm.core.gate import Gate
from anygemm.core.options import Options, options_of
from anygemm.core.problem import Precision, plain_precision
from anygemm.frameworks.torch.autocast import autocast
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.ops.experts import torch_gradient
from anygemm.ops.experts.layer import Projection, fused_layer
from anygemm.ops.grouped.torch_gradient import bias_gradient, grouped_matmul
from anygemm.torch import operators
from anygemm.torch.expert_modules import weight_names
from anygemm.torch.layer import belongs_to_pytorch
from anygemm.torch.weight import QuantizedWeight, is_packed

IMPLEMENTATION = "anygemm"
_NAMES = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATIONS = {type(ACT2FN[theirs]): ours for theirs, ours in _NAMES.items()}  # by the class of an `act_fn`


@dataclass
class ExpertSettings:
    """What `swap_linears` was told. Pickles of a model name this class, which also registers the implementation."""

    precision: Precision = "ieee"
    batch_invariant: bool = False


def swap(experts: Any, **settings: Any) -> None:
    """Makes one module run on anygemm. It gets a configuration of its own, since other models may share the old one."""
    if not hasattr(experts, "anygemm_settings"):
        experts.config, experts.anygemm_settings = copy.copy(experts.config), ExpertSettings()
        experts.config._experts_implementation_internal = IMPLEMENTATION
    vars(experts.anygemm_settings).update(settings)


class ExpertProduct(NamedTuple):
    """One of a layer's products, in the forms that a custom operator takes."""

    weight: Tensor  # floats (expert, input, output), or packed bytes
    header: list[int]  # describes the bytes, and is empty for floats
    bias: Tensor | None

    @classmethod
    def of(cls, experts: Any, name: str) -> "ExpertProduct":
        weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
        if is_packed(weight) and weight.is_transposed == experts.is_transposed:
            return cls(weight.content, list(weight.header), bias)
        if isinstance(weight, QuantizedWeight):  # `dequantize` copies the stack, but passes a gradient on
            weight = weight.floats if weight.content is None and not weight.requires_grad else weight.dequantize()
        weight = autocast(weight)
        return cls(weight if experts.is_transposed else weight.mT, [], bias)

    def options(self, precision: Any, batch_invariant: bool) -> Options:
        precision = precision if self.header else plain_precision(precision)
        return options_of(None, None, None, precision, None, batch_invariant)

    def projection(self, precision: str, batch_invariant: bool) -> Projection:
        weights = operators.readable(self.weight, self.header).mT if self.header else self.weight
        return Projection(weights, self.bias, self.options(precision, batch_invariant))

    def applied(self, rows: Tensor, ends: Tensor, precision: str, batch_invariant: bool) -> Tensor:
        """Multiplies the rows by a custom operator, which has a gradient."""
        if self.header:
            return _quantised_product(rows, *self, ends, False, precision, batch_invariant)
        return grouped_matmul(rows, self.weight, ends, *self.options(precision, batch_invariant), self.bias)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Returns each token's weighted sum of its experts' results. `experts` is transformers' module."""
    up, down = (ExpertProduct.of(experts, name) for name in weight_names(experts))
    if any(belongs_to_pytorch(hidden_states, each.weight, each.bias) for each in (up, down)):
        return moe.grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    _check(hidden_states, top_k_index, top_k_weights)
    own = getattr(experts, "anygemm_settings", None) or ExpertSettings()
    hidden, gate, settings = autocast(hidden_states), gate_of(experts), (own.precision, own.batch_invariant)
    tensors = hidden, top_k_weights, up.weight, up.bias, down.weight, down.bias
    learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if gate is None or learns:
        result = _in_steps(experts, hidden, top_k_index, top_k_weights, up, down, settings)
    elif is_recording(torch):
        result = _fused(hidden, top_k_index, top_k_weights, *up, *down, *gate, *settings)
    else:
        first, second = up.projection(*settings), down.projection(*settings)
        result = fused_layer(hidden, top_k_index, top_k_weights, first, gate, second)
    return result.to(hidden_states.dtype)


moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, forward)


def _check(hidden: Tensor, index: Tensor, weights: Tensor) -> None:
    if hidden.ndim != 2 or index.ndim != 2 or index.shape != weights.shape or index.shape[0] != hidden.shape[0]:
        raise ValueError(
            "experts take hidden_states (tokens, features), and top_k_index and top_k_weights (tokens, k), not "
            f"{tuple(hidden.shape)}, {tuple(index.shape)} and {tuple(weights.shape)}"
        )
    if index.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
        raise TypeError(
            f"top_k_index must be int32 or int64 and top_k_weights floats, not {index.dtype} and {weights.dtype}"
        )


def gate_of(experts: Any) -> Gate | None:
    """Returns what the module does between its products, or None if the fused pass cannot run the module."""
    if not experts.has_gate or "_apply_gate" in vars(experts) or getattr(experts, "has_post_expert_norm", False):
        return None
    if type(experts).__name__ == "GptOssExperts":
        return Gate("clamped", True, float(experts.alpha), float(experts.limit))
    activation = _ACTIVATIONS.get(type(getattr(experts, "act_fn", None)))
    return Gate(activation) if activation and type(experts)._apply_gate is moe._default_apply_gate else None


def _in_steps(
    experts: Any, hidden: Tensor, index: Tensor, weights: Tensor, up: ExpertProduct, down: ExpertProduct, settings: Any
) -> Tensor:
    routes = torch_gradient.routes_of(index, experts.down_proj.shape[0])
    rows = up.applied(torch_gradient.to_experts(hidden, routes), routes.ends, *settings)
    gated = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    # If the rest of an expert is linear, the routing weights can scale its narrower inputs instead of its results,
    # which the backward pass then does not need. In float16, the scaled inputs could underflow.
    if down.bias is None and not has_norm and gated.shape[1] <= hidden.shape[1] and rows.dtype != torch.float16:
        gated = gated * weights.reshape(-1, 1).index_select(0, routes.choices)
        return torch_gradient.to_tokens(down.applied(gated.to(rows.dtype), routes.ends, *settings), None, routes)
    rows = down.applied(gated.to(rows.dtype), routes.ends, *settings)
    if has_norm:
        chosen = index.reshape(-1)[routes.choices].clamp(0, len(routes.ends) - 1)
        rows = experts._apply_post_expert_norm(rows, chosen)
    return torch_gradient.to_tokens(rows, weights, routes)


@torch.library.custom_op("anygemm::experts", mutates_args=())
def _fused(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    up_header: list[int],
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_header: list[int],
    down_bias: Tensor | None,
    activation: str,
    is_interleaved: bool,
    slope: float,
    limit: float,
    precision: str,
    batch_invariant: bool,
) -> Tensor:
    up = ExpertProduct(up_weight, up_header, up_bias).projection(precision, batch_invariant)
    down = ExpertProduct(down_weight, down_header, down_bias).projection(precision, batch_invariant)
    return fused_layer(hidden, index, weights, up, Gate(activation, is_interleaved, slope, limit), down).to(
        hidden.dtype
    )


_fused.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))


@torch.library.custom_op("anygemm::quantized_grouped_matmul", mutates_args=())
def _quantised_product(
    rows: Tensor,
    content: Tensor,
    header: list[int],
    bias: Tensor | None,
    ends: Tensor,
    is_backward: bool,
    precision: str,
    batch_invariant: bool,
) -> Tensor:
    """Multiplies each expert's rows by the transpose of its weights, or by the weights themselves if `is_backward`."""
    projection = ExpertProduct(content, header, bias).projection(precision, batch_invariant)
    return (projection._replace(weights=projection.weights.mT) if is_backward else projection).applied(rows, ends)


@_quantised_product.register_fake
def _product_result(
    rows: Tensor, _: Tensor, header: list[int], bias: Any, ends: Any, is_backward: bool, *others: Any
) -> Tensor:
    return rows.new_empty(rows.shape[0], operators.shape_in(header)[1 + is_backward])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, content, ctx.header, bias, ends, ctx.is_backward, _, ctx.batch_invariant = inputs
    ctx.save_for_backward(content, bias, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (content, bias, ends), of_rows, of_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_rows = _quantised_product(
            gradient, content, ctx.header, None, ends, not ctx.is_backward, "ieee", ctx.batch_invariant
        )
    if ctx.needs_input_grad[3]:
        of_bias = bias_gradient(gradient, ends, bias, Options())
    return of_rows, None, None, of_bias, None, None, None, None


_quantised_product.register_autograd(_backward, setup_context=_save)
