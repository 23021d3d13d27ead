"""The steps that all operations share when PyTorch has to see a call: autocast, `out`, and the need for gradients.

`torch.compile` traces this module, so it uses only the Python that the compiler can follow.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from anygemm.frameworks.meaning import defers_in_torch
from anygemm.frameworks.torch.autocast import autocast
from anygemm.frameworks.torch.autograd import is_recording, needs_operator


def prepared(factors: tuple[Any, ...], out: Any, terms: tuple[Any, ...]) -> tuple[list[Any], bool]:
    """Returns the factors after autocast, and whether the call needs gradients. Raises if it cannot have them."""
    tensors = [value for value in (*factors, out, *terms) if isinstance(value, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("anygemm has no forward-mode gradients; use backward(), or detach the tensors")
    differentiates = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if out is None:
        return [autocast(factor) for factor in factors], differentiates
    if differentiates:
        raise RuntimeError("out= has no gradient, but an argument requires one; use the result, or torch.no_grad()")
    return list(factors), False  # as in PyTorch, autocast leaves a call with out= alone


def is_foreign(value: Any) -> bool:
    """Whether the value is a tensor whose class defines its own product. A compiler's fake tensors do not count."""
    if not isinstance(value, Tensor) or type(value) in (Tensor, torch.nn.Parameter):
        return False
    return not (isinstance(value, (FakeTensor, FunctionalTensor)) and is_recording(torch)) and defers_in_torch(value)


def delivered(result: Tensor, out: Any, differentiates: bool) -> Tensor:
    """Returns the result, copied into `out` if there is one. Raises if a gradient is needed of an integer result."""
    if differentiates and not (result.is_floating_point() or result.is_complex()):
        raise RuntimeError(f"a result of {result.dtype} has no gradient, but an argument requires one; detach it")
    return result if out is None else out.copy_(result)


@torch.compiler.disable
def without_operator(function: Callable[..., Any], values: tuple[Any, ...], subject: str, casts: bool = False) -> Any:
    """Calls `function(*values)` for an operation that has no custom operator. `torch.compile` ends its graph here.

    Raises if the call needs a gradient or is being traced, naming the operation as `subject`. If `casts` is true,
    `values` must start with A, B and `out`, and autocast applies to A and B unless `out` is given.
    """
    if needs_operator(values, casts=False):
        raise RuntimeError(
            f"{subject} has no gradient and cannot be traced; detach the tensors, or use torch.no_grad()"
        )
    return function(*map(autocast, values[:2]), *values[2:]) if casts and values[2] is None else function(*values)
