"""What the backward passes of all the operations have in common."""

import torch
from torch import Tensor

from anygemm.core.options import Options


def backward_options(options: Options, dtype: torch.dtype) -> Options:
    """A kernel named for the forward product need not take the transposed ones."""
    return options._replace(dtype=dtype, kernel=None)


def readable(gradient: Tensor) -> Tensor:
    if gradient._is_zerotensor():  # it has no memory
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def widened(value: Tensor) -> Tensor:
    """For a value on its way to a gradient. float16 has so little range that it could overflow or vanish there."""
    return value.float() if value.dtype == torch.float16 else value


def reduced(gradient: Tensor, like: Tensor) -> Tensor:
    """The gradient of a tensor that was broadcast and promoted on its way in."""
    if gradient.shape != like.shape:
        gradient = gradient if gradient.dtype == like.dtype else widened(gradient)  # its sum may fit only `like`
        gradient = gradient.sum_to_size(like.shape) if like.numel() != 1 else gradient.sum().reshape(like.shape)
    return (gradient.real if gradient.is_complex() and not like.is_complex() else gradient).to(like)


def gradient_type(left: Tensor, right: Tensor, like: Tensor) -> torch.dtype:
    """A complex product stays complex until `reduced` takes its real part."""
    return torch.promote_types(like.dtype, torch.complex64) if left.is_complex() or right.is_complex() else like.dtype
