"""Makes the sort and the sums of rows visible to PyTorch's autograd and compiler.

Moving tokens to their rows and moving results back are each other's gradients. Neither adds into memory with atomics,
as the gradient of PyTorch's own indexing does, so the bits are the same in every run.
"""

from typing import Any

import torch
from torch import Tensor

from anygemm.ops.experts import layer
from anygemm.ops.experts.layer import Routes


@torch.library.custom_op("anygemm::sorted_choices", mutates_args=())
def _sorted_choices(index: Tensor, experts: int) -> Tensor:
    return layer.sorted_choices(index, experts)


@_sorted_choices.register_fake
def _sorted_result(index: Tensor, experts: int) -> Tensor:
    return index.new_empty(experts + 3 * index.numel(), dtype=torch.int32)


def routes_of(index: Tensor, experts: int) -> Routes:
    return Routes.within(_sorted_choices(index, experts), index, experts)


@torch.library.custom_op("anygemm::moved_rows", mutates_args=())
def _moved(values: Tensor, weights: Tensor | None, routes: list[Tensor], to_experts: bool) -> Tensor:
    """Copies each token's values to its rows, or adds up each token's rows, times the weights (tokens, top)."""
    _, choices, tokens, rows = routes
    if not to_experts:
        return layer.summed_rows(values, rows, weights)
    return layer.summed_rows(
        values, tokens[:, None], None if weights is None else weights.take(choices.long())[:, None]
    )


@_moved.register_fake
def _moved_result(values: Tensor, weights: Tensor | None, routes: list[Tensor], to_experts: bool) -> Tensor:
    return values.new_empty(routes[2 if to_experts else 3].shape[0], values.shape[1])


def to_experts(tokens: Tensor, routes: Routes) -> Tensor:
    """Returns a row for each choice, which is a copy of its token."""
    return _moved(tokens, None, list(routes), True)


def to_tokens(rows: Tensor, weights: Tensor | None, routes: Routes) -> Tensor:
    """Returns the sum of each token's rows, which are weighted if there are weights."""
    return _moved(rows, weights, list(routes), False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, weights, routes, ctx.to_experts = inputs
    ctx.save_for_backward(values if weights is not None and weights.requires_grad else None, weights, *routes)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    values, weights, *routes = ctx.saved_tensors
    of_values = _moved(gradient, weights, routes, not ctx.to_experts) if ctx.needs_input_grad[0] else None
    of_weights = None
    if values is not None:
        tokens, rows = (values, gradient) if ctx.to_experts else (gradient, values)
        wide = torch.promote_types(weights.dtype, torch.float32)
        of_weights = (rows[routes[3]] * tokens[:, None]).sum(2, dtype=wide).to(weights.dtype)
    return of_values, of_weights, [None] * len(routes), None


_moved.register_autograd(_backward, setup_context=_save)
