"""A short path for a linear layer's products, for when no compiler or tracer is recording them.

A small model spends most of its time in Python and not in kernels, so this path does as little as it can.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anygemm.call import dispatch, fast_path
from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.core.slots import A_SLOT, B_SLOT
from anygemm.frameworks.torch.adapter import require_storage
from anygemm.frameworks.torch.autocast import autocast
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.gradients import readable, reduced
from anygemm.ops.matmul.arguments import layer_terms, record_arguments
from anygemm.ops.matmul.torch.gradients import fused

_REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NEITHER = -1  # the value of `transposed` when neither A nor B is to be transposed


def eager_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, has_inputs_last: bool, options: Options
) -> Tensor | None:
    """Returns the layer's result, or None if the call needs the general path.

    `has_inputs_last` says that the weight's shape is (outputs, inputs), as in `torch.nn.Linear`, and not the reverse.
    """
    if not _is_unwatched():
        return None
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
    learns = torch.is_grad_enabled() and (
        weight.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    )
    if not learns:
        return _product(x, weight, bias, B_SLOT if has_inputs_last else _NEITHER, options)
    if (
        not _are_dense(x, weight)
        or x.dtype is not weight.dtype
        or x.dtype not in _REALS
        or weight.ndim != 2
        or not weight.numel()
    ):
        return None
    return _apply(x, weight, bias, (has_inputs_last, options))


def quantised_linear(x: Tensor, weights: Any, bias: Tensor | None, options: Options) -> Tensor | None:
    """Returns the result of a layer with quantised weights, or None if PyTorch has to see the call."""
    if torch._C._is_any_autocast_enabled() or not _is_unwatched():
        return None
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    return run_linear(x, weights, bias, options)


def run_linear(x: Tensor, weights: Any, bias: Tensor | None, options: Options) -> Tensor:
    """Computes `x @ weights + bias` directly, unseen by PyTorch."""
    return dispatch.run(
        _layer_call(bias is not None, options), (x, weights, None) if bias is None else (x, weights, None, bias)
    )


def _is_unwatched() -> bool:
    """Whether no compiler, tracer, `torch.func` transform or forward-mode differentiation is active."""
    return not (is_recording(torch) or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _are_dense(a: Tensor, b: Tensor) -> bool:
    is_placed = (a.is_cuda and b.is_cuda) or (a.is_cpu and b.is_cpu)
    return is_placed and a.layout is b.layout is torch.strided and not a.is_nested


@functools.lru_cache(maxsize=64)
def _layer_call(has_bias: bool, options: Options) -> Call:
    return record_arguments(layer_terms(... if has_bias else None), None, None, options)[0]


def _product(a: Tensor, b: Tensor, bias: Tensor | None, transposed: int, options: Options) -> Any:
    """Computes `a @ b + bias`, or returns None unless both factors are dense.

    `transposed` is the slot of a factor that is to be read transposed. The fast path does that itself, because making
    the transposed view would take longer than all the rest of a small call.
    """
    call, arrays = _layer_call(bias is not None, options), (a, b, None) if bias is None else (a, b, None, bias)
    if type(outcome := fast_path.run(call, arrays, (), transposed)) is not tuple:
        return outcome
    if not _are_dense(a, b):
        return None
    if transposed == B_SLOT:
        require_storage(b)  # if the storage has been freed, `b.T` would raise an obscure error
        return dispatch.run(call, (a, b.T, *arrays[2:]))
    return dispatch.run(call, (a.T, *arrays[1:]) if transposed == A_SLOT else arrays)


def _differentiable_product(a: Tensor, b: Tensor, _: None, transposed: int, options: Options) -> Tensor:
    """Stands in for `_product`, without a bias, when the backward pass is itself differentiated or recorded."""
    a, b = a.T if transposed == A_SLOT else a, b.T if transposed == B_SLOT else b
    return fused(a, b, layer_terms(None), None, None, options)


class EagerLinear(torch.autograd.Function):
    """A linear layer with a gradient. `settings` holds `has_inputs_last` and the options."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[bool, Options]) -> Tensor:
        has_inputs_last, options = ctx.settings = settings
        # The bias is saved only if its type differs from x's, as the backward pass needs it for nothing else.
        ctx.save_for_backward(x, weight, None if bias is None or bias.dtype is x.dtype else bias)
        return _product(x, weight, bias, B_SLOT if has_inputs_last else _NEITHER, options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, other_bias), (has_inputs_last, options) = ctx.saved_tensors, ctx.settings
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        x_gradient = weight_gradient = bias_gradient = None
        gradient = readable(gradient)
        product: Any = _differentiable_product if torch.is_grad_enabled() or is_recording(torch) else _product
        if wants_x:
            x_gradient = product(gradient, weight, None, _NEITHER if has_inputs_last else B_SLOT, options)
        if wants_weight:
            rows = (gradient, x) if x.ndim == 2 else [each.reshape(-1, each.shape[-1]) for each in (gradient, x)]
            weight_gradient = product(*(rows if has_inputs_last else rows[::-1]), None, A_SLOT, options)
        if wants_bias:  # autograd sums a gradient to the bias's shape, but does so in the gradient's type
            bias_gradient = gradient if other_bias is None else reduced(gradient, other_bias)
        return x_gradient, weight_gradient, bias_gradient, None


# This skips the Python wrapper in `Function.apply`, which serves only `torch.func`. That is never active here.
_apply = super(torch.autograd.Function, EagerLinear).apply
