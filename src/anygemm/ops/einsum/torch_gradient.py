"""An einsum that PyTorch has to see. Each of its products has a gradient, which is another such product."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.core.recipe import Recipe
from anygemm.core.subscripts import Indices
from anygemm.frameworks.torch.arguments import OPTIONS_SCHEMA, Options
from anygemm.ops.einsum import pairwise
from anygemm.ops.einsum.rearranging import as_matmul, diagonals
from anygemm.ops.matmul.arguments import layer_terms
from anygemm.ops.matmul.torch.gradients import fused, gradient_type, readable, reduced


def eager(subscripts: str, tensors: Sequence[Tensor], optimize: Any, options: Sequence[Any]) -> Tensor:
    return pairwise.run_in_library(torch, _differentiable, subscripts, tensors, optimize, options)


def _differentiable(recipe: Recipe, a: Tensor, b: Tensor | None) -> Tensor:
    indices: Indices = recipe.indices  # type: ignore[assignment]
    a, left = diagonals(torch, a, indices.a)
    b, right = (a.new_ones(()), None) if b is None else diagonals(torch, b, indices.b or "")
    return _Pair.apply(a, b, recipe._replace(indices=Indices(left, right, indices.out)))


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, recipe: Recipe) -> Tensor:
        ctx.recipe = recipe
        ctx.save_for_backward(a, b)
        return dispatch.run(recipe, (a, b, None))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (left, right, out), gradient = ctx.saved_tensors, ctx.recipe.indices, readable(gradient)
        sides = (a, left, b, right or ""), (b, right or "", a, left)
        found = (
            _gradient(ctx.recipe, gradient, out, *side) if is_wanted else None
            for side, is_wanted in zip(sides, ctx.needs_input_grad, strict=False)
        )
        return *found, None


def _gradient(recipe: Recipe, gradient: Tensor, out: str, own: Tensor, term: str, other: Tensor, others: str) -> Tensor:
    """It is summed along the axes that `own` was broadcast along, and constant along those that nothing else has."""
    kept = "".join(index for index, size in zip(term, own.shape, strict=True) if size != 1 and index in out + others)
    recipe = recipe._replace(dtype=gradient_type(gradient, other, own), kernel=None, indices=Indices(out, others, kept))
    found = _Pair.apply(gradient, other.conj(), recipe)
    sizes = dict(zip(kept, found.shape, strict=True))
    return reduced(found.reshape([sizes.get(index, 1) for index in term]).expand(own.shape), own)


torch.library.define("anygemm::einsum", f"(str subscripts, Tensor[] tensors, str optimize, {OPTIONS_SCHEMA}) -> Tensor")


@torch.library.impl("anygemm::einsum", "CompositeImplicitAutograd")
def _traced(subscripts: str, tensors: list[Tensor], optimize: str, *options: Any) -> Tensor:
    """A compiler sees through this, to reshapes and plain products."""
    multiply = functools.partial(as_matmul, torch, _matmul)
    order = ast.literal_eval(optimize)
    return pairwise.run_in_library(torch, multiply, subscripts, tensors, order, options).contiguous()


def _matmul(recipe: Recipe, a: Tensor, b: Tensor) -> Tensor:
    return fused(a, b, layer_terms(None), None, None, Options(*(getattr(recipe, name) for name in Options._fields)))
