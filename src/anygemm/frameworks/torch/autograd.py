"""Decides whether a call must go through PyTorch's dispatcher. It imports PyTorch only once it has seen a tensor.

PyTorch's compiler traces this module, so the module must not look in `sys.modules`, which any import may change.
"""

import re
from typing import Any

import numpy as np

from anygemm.frameworks.meaning import defers_in_torch

_NO_TENSORS = (np.ndarray, int, float)  # common types that are not tensors; this test is quicker than `hasattr`


def require_supported_torch(
    least: tuple[int, int] = (2, 9), purpose: str = "its layers, gradients, torch.compile and accelerate"
) -> None:
    """Raises if PyTorch is too old for a purpose. Plain products skip this."""
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < least:
        raise ImportError(
            f"anygemm needs PyTorch {least[0]}.{least[1]} or later for {purpose}, but this is PyTorch "
            f"{torch.__version__}; upgrade it"
        )


# This does what `torch.compiler.assume_constant_result` does, without importing PyTorch. The compiler then runs the
# function instead of tracing it, so that its error reaches the user.
require_supported_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def needs_operator(values: tuple[Any, ...], casts: bool = True) -> bool:
    """Whether PyTorch has to see the call: to record, cast or differentiate it, or to hand it to a subclass.

    If `casts` is false, neither autocast nor a subclass that defines its own product counts as a reason.
    """
    has_tensor, subclassed = False, []
    for value in values:
        if value is not None and type(value) not in _NO_TENSORS and hasattr(type(value), "__torch_dispatch__"):
            if not has_tensor:
                import torch
            if value.requires_grad and torch.is_grad_enabled():
                return True
            has_tensor = True
            if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
                subclassed.append(value)
    return has_tensor and (
        is_recording(torch)
        or (casts and torch._C._is_any_autocast_enabled())
        or torch.autograd.forward_ad._current_level >= 0  # a tangent does not show in requires_grad
        or (casts and bool(subclassed) and any(map(defers_in_torch, subclassed)))
    )


def is_recording(torch: Any) -> bool:
    """Whether a compiler or a tracer is active. It would treat a result computed outside an operator as a constant."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
