"""Decides whether a call must go through PyTorch's dispatcher, and does so without importing PyTorch."""

import sys
from typing import Any


def needs_operator(*values: Any, casts: bool = True) -> bool:
    """Whether PyTorch has to see the call: to compile it, to cast it or to differentiate it."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    for value in values:
        if isinstance(value, torch.Tensor):
            if torch.compiler.is_compiling() or (casts and torch._C._is_any_autocast_enabled()):
                return True
            if value.requires_grad and torch.is_grad_enabled():
                return True
    return False
