"""Decides whether a call must go through PyTorch's dispatcher, and does so without importing PyTorch.

PyTorch's compiler traces this, so it must not look in `sys.modules`, which any import may change under it.
"""

from typing import Any

import numpy as np

from anygemm.interop.meaning import defers_in_torch

_NO_TENSORS = frozenset({np.ndarray, int, float})  # these are quicker to look up than to ask about


def needs_operator(values: tuple[Any, ...], casts: bool = True) -> bool:
    """Whether PyTorch has to see the call: to record, cast or differentiate it, or to hand it to a subclass."""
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
    """Whether a compiler or a tracer is watching, which would take a result made behind its back for a constant."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
