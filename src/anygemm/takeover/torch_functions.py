"""Takes PyTorch's `cdist` and its fused attention, on the CPU, where no gradient is needed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.call.operation import Call
from anygemm.frameworks.torch.autograd import needs_operator
from anygemm.ops.attention.operation import Attention
from anygemm.ops.search.metrics import Metric, Summing
from anygemm.support import dtypes
from anygemm.takeover import distances, rules
from anygemm.takeover.functions import FunctionHooks, Interceptor, Offer
from anygemm.takeover.rules import Extent
from anygemm.takeover.torch_calls import are_usual, within_torch_threads

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # the operator to which `scaled_dot_product_attention` leads
_NORMS: dict[float, Metric] = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


def _cdist(original: Callable[..., Any], x1: Any, x2: Any, p: Any = 2.0, compute_mode: Any = _MODES[0]) -> Offer:
    if (
        not are_usual((x1, x2))
        or not x1.is_cpu
        or {x1.layout, x2.layout} != {torch.strided}
        or compute_mode not in _MODES
    ):
        return Offer(rules.UNUSUAL)
    is_transformed = torch._C._are_functorch_transforms_active() or torch.overrides.has_torch_function((x1, x2))
    if is_transformed or needs_operator((x1, x2)):
        return Offer(rules.NEEDS_GRADIENT, (x1, x2))
    if x1.dtype not in (torch.float32, torch.float64) or min(x1.ndim, x2.ndim) < 2 or x1.shape[:-2] != x2.shape[:-2]:
        return Offer(rules.UNUSUAL, (x1, x2))
    if not (x1.numel() and x2.numel()):
        return Offer(rules.TOO_SMALL, (x1, x2))
    if not (metric := _NORMS.get(p)):
        return Offer(rules.OTHER_METRIC, (x1, x2))
    dtype, (*batch, m, depth), n = dtypes.parse(x1.dtype), x1.shape, x2.shape[-2]

    def run() -> Tensor:
        x, y = (each.detach().reshape(-1, *each.shape[-2:]) for each in (x1, x2))
        for rows in (x, y):
            distances.require_ordinary(rows, metric, dtype)
        result = x1.new_empty((*batch, m, n))
        with within_torch_threads():
            for queries, rows, out in zip(x, y, result.view(-1, m, n), strict=True):
                distances.every_distance(queries, rows, metric, Summing(dtype, is_direct=True), dtype, out)
        return result

    uses_product = p == 2 and compute_mode != _MODES[2]
    return Offer(rules.torch_distances(Extent(1, m, n, depth), uses_product), (x1, x2), run)


HOOKS = FunctionHooks("torch", lambda: {torch.cdist: _cdist})


def attention_kernel(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the replacement for the CPU kernel of the operator `ATTENTION`, whose own kernel is `original`."""
    intercept = Interceptor("torch", "scaled_dot_product_attention", original, _attention)
    return lambda *arguments, **keywords: intercept(arguments, keywords)


def _attention(
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Offer:
    tensors, mask = (query, key, value), attn_mask
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (*tensors, mask)):
        return Offer(rules.NEEDS_GRADIENT, (query, key))
    are_plain = are_usual(tensors) and (mask is None or are_usual((mask,)))
    if not (are_plain and has_usual_settings(query, mask, dropout, scale)):
        return Offer(rules.UNUSUAL, (query, key))
    (sequences, heads, queries, depth), (_, _, keys, _) = query.shape, key.shape
    ruling = rules.torch_attention(Extent(sequences * heads, queries, keys, depth), dtypes.parse(query.dtype))
    return Offer(ruling, (query, key), lambda: attend(query, key, value, mask, is_causal, scale))


def has_usual_settings(query: Tensor, mask: Tensor | None, dropout: float, scale: float | None) -> bool:
    """Whether `attend` takes an attention's mask, dropout and scale."""
    is_usual_mask = mask is None or (mask.dtype in (query.dtype, torch.float32) and mask.ndim in (2, 4))
    return is_usual_mask and not dropout and (scale is None or 0 < scale < 1e30)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the logarithm of each query's total, laid out as PyTorch would lay them out."""
    sequences, heads, queries, depth = query.shape
    out, log_totals = torch.empty_like(query), query.new_empty((sequences, queries, heads), dtype=torch.float32).mT
    call = Call(Attention(depth**-0.5 if scale is None else scale, is_causal))
    with within_torch_threads():
        dispatch.run(call, (query, key, out, value, log_totals, mask))
    return out, log_totals
