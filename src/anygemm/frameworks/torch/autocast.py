"""Casts an operand as autocast would."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from anygemm.frameworks.torch.autograd import is_recording

_region = threading.local()


def autocast_type(value: Any) -> torch.dtype | None:
    """None for a value that autocast leaves alone."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    kind = value.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def autocast(value: Any) -> Any:
    """As in PyTorch, a weight that is being trained is cast once in a region, as backward keeps every copy."""
    dtype = autocast_type(value)
    if dtype is None or dtype == value.dtype:
        return value
    if is_recording(torch) or not (
        value.requires_grad and torch.is_grad_enabled() and torch.is_autocast_cache_enabled()
    ):
        return value.to(dtype)
    weight = value if value._base is None else value._base
    if not (weight.is_leaf and weight.requires_grad) or (value is not weight and value.is_leaf):
        return value.to(dtype)
    copies = _copies_in_this_region(value.device.type)
    key = id(weight), value._version, value.data_ptr(), value.shape, value.stride(), dtype
    if key not in copies:
        copies[key] = value.to(dtype), weight  # which keeps its id its own
    return copies[key][0]


def _copies_in_this_region(kind: str) -> dict[Any, tuple[Tensor, Tensor]]:
    """PyTorch's own cache cannot be reached, but it keeps what it has cast alive until the region ends.

    So we have it cast a token of ours, and hang our copies on that.
    """
    token = _region.token() if hasattr(_region, "token") else None
    if token is None:
        token = torch.empty((0, 0), dtype=torch.float32, device=kind, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(type, type):  # unseen by a checkpoint's
            torch.mm(token, token)
        token.copies, _region.token = {}, weakref.ref(token)
    return token.copies
