"""Runs a product in two stages, so that the backward pass can reuse the result of the first.

The first stage is the *linear part*: all that comes before the activation and the epilogue function. The second applies
those. If the linear part is not kept, the backward pass computes the product again, which is cheaper on a GPU, in a
narrow type, or with a small K.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygemm import frameworks
from anygemm.call.cache import plan_for
from anygemm.core.options import Options
from anygemm.ops.matmul.arguments import TERM_NAMES, sort_arguments
from anygemm.ops.matmul.torch.operators import run_gemm

# Two stages cost a second launch and another pass over the result. These empirical sizes are where that starts to pay.
_LEAST_DEPTH = 128  # the least K
_LEAST_SUMS = 1 << 14  # the fewest elements in the result


def linear_part(
    a: Tensor, b: Tensor, terms: Sequence[Any], activation: str | None, epilogue: Any, options: Options
) -> Tensor | None:
    """Returns the linear part, or None if keeping it would not pay or might change the result's bits.

    It runs the kernel that the fused product would, so the two stages give the same bits as one.
    """
    if not (a.is_cpu and a.dtype is b.dtype and a.dtype in (torch.float32, torch.float64) and a.ndim and b.ndim > 1):
        return None
    if a.shape[-1] < _LEAST_DEPTH or a.numel() * b.shape[-1] < _LEAST_SUMS * a.shape[-1] or options.memory:
        return None
    call, pick, _ = sort_arguments(terms, activation, epilogue, options)
    arrays = pick((a, b, None, *terms))
    plan = plan_for(call, arrays)[0] if all(map(frameworks.has_adapter, arrays)) else None
    if not (plan and plan.is_one_launch and plan.program.choice and plan.product.result.dtype == plan.views[0].dtype):
        return None
    return run_gemm(a, b, terms[: len(TERM_NAMES)], None, None, options._replace(kernel=plan.program.choice.name))


def finished(kept: Tensor, operands: Sequence[Any], activation: str | None, epilogue: Any, options: Options) -> Tensor:
    """Applies the activation and the epilogue function to `kept`, which is a linear part.

    This is a product with K = 0 and `kept` as its C. Its alpha is -1, which turns the empty sums into -0.0, because
    only -0.0 can be added to every number without changing it.
    """
    a, b = kept.new_empty((*kept.shape[:-1], 0)), kept.new_empty((0, kept.shape[-1]))
    return run_gemm(
        a, b, (-1, None, None, 1, kept, None, *operands), activation, epilogue, options._replace(kernel=None)
    )
