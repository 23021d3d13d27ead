"""Decides whether a call must go through PyTorch's dispatcher, and does so without importing PyTorch."""

import sys
from typing import Any


def needs_operator(*values: Any, casts: bool = True) -> bool:
    """Whether PyTorch has to see the call: to record it, to cast it or to differentiate it."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    has_tensor = False
    for value in values:
        if value is not None and isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                return True
            has_tensor = True
    return has_tensor and (
        is_recording(torch)
        or (casts and torch._C._is_any_autocast_enabled())
        or torch.autograd.forward_ad._current_level >= 0  # a tangent does not show in requires_grad
    )


def is_recording(torch: Any) -> bool:
    """Whether a compiler or a tracer is watching, which would take a result made behind its back for a constant."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
