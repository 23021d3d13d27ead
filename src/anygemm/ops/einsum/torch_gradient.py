"""Makes an einsum visible to PyTorch's autograd and compiler.

In eager mode each product of two operands is an autograd function, whose gradients are products of the same kind. Under
the compiler the einsum is one operator, which decomposes into reshapes and matmuls.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.frameworks.torch.arguments import OPTIONS_SCHEMA, as_term, operator_options
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.gradients import backward_options, gradient_type, readable, reduced
from anygemm.frameworks.torch.routing import delivered, prepared
from anygemm.ops.einsum import pairwise
from anygemm.ops.einsum.operation import Einsum
from anygemm.ops.einsum.rearranging import as_matmul, diagonals
from anygemm.ops.einsum.subscripts import Indices
from anygemm.ops.matmul.arguments import layer_terms
from anygemm.ops.matmul.torch.gradients import fused


def route(subscripts: str, operands: tuple[Any, ...], out: Any, optimize: Any, options: Options) -> Any:
    """Applies autocast and runs the einsum, in a way that autograd or a compiler can see if either needs to."""
    factors, differentiates = prepared(operands, out, ())
    if not differentiates and not is_recording(torch):
        return pairwise.run(subscripts, factors, out, optimize, options)
    given = [each for each in (*factors, out) if isinstance(each, Tensor)]
    like = ([each for each in given if not each.is_cpu] or given)[0]
    tensors = [_as_tensor(each, f"operand {number}", like) for number, each in enumerate(factors)]
    if is_recording(torch):
        result = torch.ops.anygemm.einsum(subscripts, tensors, repr(optimize), *operator_options(options, out))
    else:
        result = pairwise.run_in_library(torch, _differentiable, subscripts, tensors, optimize, options)
    return delivered(result, out, differentiates)


def _as_tensor(value: Any, name: str, like: Tensor) -> Tensor:
    """Converts an operand to a tensor. A number gets the type that NumPy would give it, and the device of `like`."""
    tensor = as_term(value, name)
    if not isinstance(tensor, Tensor):
        tensor = torch.tensor(tensor, dtype={float: torch.float64, complex: torch.complex128}.get(type(tensor)))
    return tensor.to(like.device) if tensor.ndim == 0 else tensor


def _differentiable(call: Call, a: Tensor, b: Tensor | None) -> Tensor:
    """Computes one product under autograd. PyTorch takes any diagonals, so `_Pair` sees no repeated index."""
    assert isinstance(call.operation, Einsum)
    indices = call.operation.indices
    a, left = diagonals(torch, a, indices.a)
    b, right = (a.new_ones(()), None) if b is None else diagonals(torch, b, indices.b or "")
    return _Pair.apply(a, b, Call(Einsum(Indices(left, right, indices.out)), call.options))


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, call: Call) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(a, b)
        return dispatch.run(call, (a, b, None))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (left, right, out), gradient = ctx.saved_tensors, ctx.call.operation.indices, readable(gradient)
        sides = (a, left, b, right or ""), (b, right or "", a, left)
        found = (
            _gradient(ctx.call.options, gradient, out, *side) if is_wanted else None
            for side, is_wanted in zip(sides, ctx.needs_input_grad, strict=False)
        )
        return *found, None


def _gradient(
    options: Options, gradient: Tensor, out: str, own: Tensor, term: str, other: Tensor, others: str
) -> Tensor:
    """Returns the gradient of the factor `own`: the product of the result's gradient and the other factor.

    `out`, `term` and `others` are the indices of `gradient`, `own` and `other`. The product is summed along the axes
    that `own` was broadcast along, and is constant along the indices that only `own` has.
    """
    kept = "".join(index for index, size in zip(term, own.shape, strict=True) if size != 1 and index in out + others)
    call = Call(Einsum(Indices(out, others, kept)), backward_options(options, gradient_type(gradient, other, own)))
    found = _Pair.apply(gradient, other.conj(), call)
    sizes = dict(zip(kept, found.shape, strict=True))
    return reduced(found.reshape([sizes.get(index, 1) for index in term]).expand(own.shape), own)


torch.library.define("anygemm::einsum", f"(str subscripts, Tensor[] tensors, str optimize, {OPTIONS_SCHEMA}) -> Tensor")


@torch.library.impl("anygemm::einsum", "CompositeImplicitAutograd")
def _traced(subscripts: str, tensors: list[Tensor], optimize: str, *options: Any) -> Tensor:
    """Implements the operator with reshapes and matmuls, into which PyTorch's compiler decomposes it."""
    multiply = functools.partial(as_matmul, torch, _matmul)
    order = ast.literal_eval(optimize)
    return pairwise.run_in_library(torch, multiply, subscripts, tensors, order, Options(*options)).contiguous()


def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return fused(a, b, layer_terms(None), None, None, call.options)
