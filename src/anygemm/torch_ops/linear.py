"""A linear layer's product, for training. A small model's step is mostly host time, so this does little else."""

from typing import Any

import torch
from torch import Tensor

from anygemm.torch_ops.autocast import autocast
from anygemm.torch_ops.gradients import plain_product, reduced
from anygemm.torch_ops.operators import run_gemm

_REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[bool, Any]) -> Tensor:
        has_inputs_last, options = ctx.settings = settings
        ctx.save_for_backward(x, weight, None if bias is None or bias.dtype is x.dtype else bias)
        return run_gemm(x, weight.T if has_inputs_last else weight, (1, None, None, 1, None, bias), None, None, options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, odd_bias), (has_inputs_last, options) = ctx.saved_tensors, ctx.settings
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        if gradient._is_zerotensor():  # it has no memory to read
            return None, None, None, None
        x_gradient = weight_gradient = bias_gradient = None
        if wants_x:
            x_gradient = plain_product(gradient, weight if has_inputs_last else weight.T, options)
        if wants_weight:
            rows = (gradient, x) if x.ndim == 2 else [each.reshape(-1, each.shape[-1]) for each in (gradient, x)]
            left, right = rows if has_inputs_last else rows[::-1]
            weight_gradient = plain_product(left.T, right, options)
        if wants_bias:
            bias_gradient = gradient if odd_bias is None else reduced(gradient, odd_bias)  # autograd sums it to size
        return x_gradient, weight_gradient, bias_gradient, None


def trained(x: Tensor, weight: Tensor, bias: Tensor | None, has_inputs_last: bool, options: Any) -> Tensor | None:
    """The layer's result, for tensors that need a gradient while nothing records. None if they are unusual."""
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
    if x.dtype is not weight.dtype or x.dtype not in _REALS or weight.ndim != 2 or not weight.numel():
        return None
    return EagerLinear.apply(x, weight, bias, (has_inputs_last, options))
