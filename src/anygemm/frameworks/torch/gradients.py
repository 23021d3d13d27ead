"""Helpers that the backward passes of all the operations share."""

import torch
from torch import Tensor

from anygemm.core.options import Options


def backward_options(options: Options, dtype: torch.dtype) -> Options:
    """Returns the options for a gradient's product. A named kernel is dropped, as it may refuse the transposes."""
    return options._replace(dtype=dtype, kernel=None)


def readable(gradient: Tensor) -> Tensor:
    """Returns a gradient as a dense tensor in memory. Autograd may pass a sparse one, or a symbolic zero."""
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def widened(value: Tensor) -> Tensor:
    """Converts float16 to float32, as a gradient's intermediates could overflow or vanish in float16's small range."""
    return value.float() if value.dtype == torch.float16 else value


def reduced(gradient: Tensor, like: Tensor) -> Tensor:
    """Turns a gradient into that of `like`: sums it over the axes that `like` was broadcast along, and converts it."""
    if gradient.shape != like.shape:
        # The sum may be too large for float16, and yet fit the type of `like`.
        gradient = gradient if gradient.dtype == like.dtype else widened(gradient)
        gradient = gradient.sum_to_size(like.shape) if like.numel() != 1 else gradient.sum().reshape(like.shape)
    return (gradient.real if gradient.is_complex() and not like.is_complex() else gradient).to(like)


def gradient_type(left: Tensor, right: Tensor, like: Tensor) -> torch.dtype:
    """Returns the type in which `left @ right` gives the gradient of `like`. It stays complex until `reduced`."""
    return torch.promote_types(like.dtype, torch.complex64) if left.is_complex() or right.is_complex() else like.dtype
