"""Casts an operand as `torch.autocast` would cast it for one of PyTorch's own products."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from anygemm.frameworks.torch.autograd import is_recording

_region = threading.local()  # its `token` is a weak reference to the token of this thread's autocast region


def autocast_type(value: Any) -> torch.dtype | None:
    """Returns the type that autocast would cast a value to, or None if it would leave the value alone."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    kind = value.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def autocast(value: Any) -> Any:
    """Returns the value, cast to the type of the autocast region if there is one.

    As in PyTorch, a weight that is being trained is cast only once in a region, because autograd would keep every copy
    until the backward pass. The same goes for a view of such a weight.
    """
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
        copies[key] = value.to(dtype), weight  # holding the weight keeps its id from being reused
    return copies[key][0]


def _copies_in_this_region(kind: str) -> dict[Any, tuple[Tensor, Tensor]]:
    """Returns a cache of cast weights that lasts until the current autocast region ends.

    PyTorch's own cache cannot be reached, but it keeps each tensor that it has cast alive until the region ends. So
    this has PyTorch cast an empty tensor, the *token*, and stores our cache as an attribute of the token.
    """
    token = _region.token() if hasattr(_region, "token") else None
    if token is None:
        token = torch.empty((0, 0), dtype=torch.float32, device=kind, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(type, type):  # hides the product from a checkpoint's hooks
            torch.mm(token, token)
        token.copies, _region.token = {}, weakref.ref(token)
    return token.copies
