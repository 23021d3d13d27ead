"""Decides whether to take one of PyTorch's products, and runs a taken one.

A call's `tensors` are (a, b) for `mm` and `bmm`. They are (c, a, b) for `addmm` and `baddbmm`, which may also have the
keywords `beta` and `alpha`.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.core.options import Options
from anygemm.ops.matmul.arguments import sort_arguments
from anygemm.runtimes.cpu.threads import limit_threads, thread_count
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError
from anygemm.takeover import rules
from anygemm.takeover.rules import Extent
from anygemm.takeover.tally import Ruling

_PLAIN = (Tensor, torch.nn.Parameter)
_NO_LIMIT = contextlib.nullcontext()
_REFUSED_ON_THE_CPU = (dtypes.BOOL, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64)  # PyTorch cannot multiply these


def _allows_tf32(a: Tensor) -> bool:
    return a.dtype is torch.float32 and a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def circumstances(a: Tensor, b: Tensor) -> tuple[bool, bool]:
    """Returns whether A and B start at the same address, and whether TF32 is allowed.

    A decision on CUDA depends on these as well as on shapes, strides and types.
    """
    return a.data_ptr() == b.data_ptr(), _allows_tf32(a)


def decide(name: str, tensors: tuple[Tensor, ...]) -> tuple[Ruling, int]:
    """Returns the ruling on a call of the operator `name`, and its multiply-adds. `multiply` checks the rest."""
    (a, b), dtype = tensors[-2:], dtypes.BY_NAME.get(str(tensors[-2].dtype).removeprefix("torch."))
    is_matched = a.ndim == b.ndim == 2 + name.startswith("b") and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    if dtype is None or not is_matched:
        return rules.UNUSUAL, 0
    extent = Extent(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])
    if not (a.is_cuda and b.is_cuda):
        is_refused = dtype in _REFUSED_ON_THE_CPU or (dtype in dtypes.FLOAT8S and a.ndim == 3)
        return rules.REFUSED_TYPE if is_refused else rules.torch_cpu(extent, dtype), extent.work
    if dtypes.is_exact(dtype) or dtype in dtypes.FLOAT8S:
        ruling = rules.REFUSED_TYPE
    else:
        pitches = max(a.stride()[-2:]), max(b.stride()[-2:]), extent.n
        is_aligned = not any(pitch * dtype.itemsize % 16 for pitch in pitches)
        (coincide, is_tf32), (major, minor) = circumstances(a, b), torch.cuda.get_device_capability(a.device)
        is_gram = coincide and extent.m == extent.n and a.stride()[-2:] == b.stride()[:-3:-1]
        ruling = rules.torch_cuda(extent, dtype, is_aligned, is_gram, is_tf32, 10 * major + minor)
    try:
        if ruling.is_taken:
            runtime_for(a.device)  # raises if anygemm cannot use this GPU
    except UnavailableError as error:
        ruling = Ruling(False, str(error))
    return ruling, extent.work


def are_usual(tensors: tuple[Tensor, ...]) -> bool:
    """Whether the tensors are all plain ones without named axes, and have one type and one device."""
    dtype, device = tensors[-1].dtype, tensors[-1].device
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.dtype is not dtype or tensor.device != device:
            return False
    return not (hasattr(Tensor, "has_names") and any(tensor.has_names() for tensor in tensors))


def _is_usual_factor(factor: Any, dtype: torch.dtype) -> bool:
    """Whether an alpha or a beta means the same to anygemm as to PyTorch.

    PyTorch converts the factor to the tensors' type, or refuses it. For integers, this accepts only values that even an
    8-bit type of the same signedness holds.
    """
    if dtype.is_floating_point or dtype.is_complex:
        return dtype.is_complex or type(factor) is not complex
    return type(factor) is int and (-128 if dtype.is_signed else 0) <= factor <= (1 if dtype is torch.bool else 127)


def _expands(c: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether `c` broadcasts to the shape of `a @ b`."""
    sizes = zip(reversed(c.shape), (b.shape[-1], *a.shape[-2::-1]), strict=False)
    return c.ndim <= a.ndim and all(size in (1, whole) for size, whole in sizes)


def within_torch_threads(is_cuda: bool = False) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which our products use no more threads than PyTorch may."""
    is_within = is_cuda or torch.get_num_threads() >= thread_count()
    return _NO_LIMIT if is_within else limit_threads(torch.get_num_threads())


def multiply(tensors: tuple[Tensor, ...], beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    """Runs a taken call and returns its result, or returns None if PyTorch has to run the call after all."""
    a, b = tensors[-2:]
    c: Any = tensors[0] if len(tensors) == 3 else None
    if not are_usual(tensors):
        return None
    if beta != 1 or alpha != 1 or (c is not None and not c.ndim):
        are_factors_usual = alpha != 0 and _is_usual_factor(alpha, a.dtype) and _is_usual_factor(beta, a.dtype)
        if not (are_factors_usual and _expands(c, a, b)):
            return None
        c = c if c.ndim else c.view(1)
    else:
        alpha = beta = 1  # the integer 1, unlike 1.0, adds no multiplication to the epilogue
    terms, options = (
        (alpha, None, None, beta, c, None),
        Options(a.dtype, None, None, "tf32" if _allows_tf32(a) else "ieee"),
    )
    try:
        call, pick, scalars = sort_arguments(terms, None, None, options)
        with within_torch_threads(a.is_cuda):
            return dispatch.run(call, pick((a, b, None, *terms)), scalars)
    except (ValueError, TypeError, MemoryError):
        return None
