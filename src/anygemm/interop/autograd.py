"""Decides whether a call must go through PyTorch's dispatcher, and does so without importing PyTorch."""

import sys
from typing import Any

from anygemm.interop.meaning import defers_in_torch


def needs_operator(*values: Any, casts: bool = True) -> bool:
    """Whether PyTorch has to see the call: to record, cast or differentiate it, or to hand it to a subclass."""
    torch = sys.modules.get("torch")
    tensor_type = getattr(torch, "Tensor", None)  # another thread may be importing it
    if torch is None or tensor_type is None:
        return False
    has_tensor = has_subclass = False
    for value in values:
        if value is not None and isinstance(value, tensor_type):
            if value.requires_grad and torch.is_grad_enabled():
                return True
            has_tensor, has_subclass = True, has_subclass or type(value) is not tensor_type
    return (
        has_tensor
        and (
            is_recording(torch)
            or (casts and torch._C._is_any_autocast_enabled())
            or torch.autograd.forward_ad._current_level >= 0  # a tangent does not show in requires_grad
            or (
                casts
                and has_subclass
                and any(isinstance(each, tensor_type) and defers_in_torch(each) for each in values[:3])
            )
        )
    )


def is_recording(torch: Any) -> bool:
    """Whether a compiler or a tracer is watching, which would take a result made behind its back for a constant."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
