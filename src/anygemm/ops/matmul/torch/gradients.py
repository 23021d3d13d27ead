"""The backward pass of `gemm`, both for the custom operators and for `EagerGemm`.

It is made of the same products as the forward pass, so it can be differentiated again. It works backwards through the
epilogue function and the activation, and then finds the gradients of the terms (see `ops/matmul/arguments.py`), A and
B.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygemm.core.options import Options
from anygemm.epilogue.derivatives import Pullback
from anygemm.frameworks.torch.arguments import Terms, operator_options
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.gradients import backward_options, gradient_type, readable, reduced, widened
from anygemm.ops.matmul.arguments import TERM_NAMES
from anygemm.ops.matmul.torch import operators, stages
from anygemm.ops.matmul.torch.epilogues import epilogue_key, recorded

FACTORS = ("alpha", "scale_a", "scale_b")  # the terms that multiply `a @ b`


def fused(
    a: Tensor,
    b: Tensor,
    terms: Sequence[Any],
    activation: str | None,
    epilogue: Any,
    options: Options,
    snapshot: Tensor | None = None,
) -> Tensor:
    """Computes a product within a backward pass: as an operator, as an `EagerGemm` if gradients are on, or directly.

    `epilogue` is None or a function. If the forward product was an operator, it is instead the function's key, and may
    come with a `snapshot` (see `epilogues.py`).
    """
    if isinstance(epilogue, str) or is_recording(torch):
        key = epilogue if epilogue is None or isinstance(epilogue, str) else epilogue_key(epilogue)
        return operators.recorded_gemm(a, b, Terms.of(terms), snapshot, activation, key, *operator_options(options))
    if torch.is_grad_enabled():
        packed = Terms.of(terms)
        return EagerGemm.apply(a, b, (packed, activation, epilogue, options), *packed.tensors)
    return operators.run_gemm(a, b, terms, activation, epilogue, options)


def _gemm(a: Tensor, b: Tensor, options: Options, dtype: torch.dtype, **named: Any) -> Tensor:
    """Calls `fused` with terms given by name, a result of `dtype`, and no activation or epilogue function."""
    terms = list(map(({"alpha": 1, "beta": 1} | named).get, TERM_NAMES))
    return fused(a, b, terms, None, None, backward_options(options, dtype))


def _conjugate(value: Any) -> Any:
    return value.conj() if isinstance(value, Tensor) else value.conjugate() if isinstance(value, complex) else value


def _may_scale(factor: Any) -> bool:
    """Whether multiplying by the factor might change a value. Only the integer 1 is known not to."""
    return type(factor) is not int or factor != 1


def _through_activation(activation: str, gradient: Tensor, x: Tensor) -> Tensor:
    """Returns the gradient of the activation's input. `x` is that input, though for relu the output serves as well."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, x, 0)
    if activation == "silu":
        logistic = torch.sigmoid(x.to(torch.promote_types(x.dtype, torch.float32)))
        return (gradient * logistic * (1 + x * (1 - logistic))).to(gradient.dtype)
    return torch.ops.aten.gelu_backward(gradient, x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _save_gemm(ctx: Any, inputs: tuple[Any, ...], output: Tensor, linear_part: Tensor | None = None) -> None:
    """Saves what the backward pass needs. `inputs` are the arguments of `operators.gemm`.

    The third saved tensor, `kept`, spares the backward pass from repeating the product. It is the output if the call
    ends with relu, and otherwise `linear_part` (see `stages.py`), which may be None.
    """
    a, b, tensors, ctx.numbers, ctx.forms, ctx.activation, ctx.epilogue, *options = inputs
    ctx.options = Options(*options)
    kept = output if ctx.activation == "relu" and ctx.epilogue is None else linear_part
    ctx.quantised = None if isinstance(b, Tensor) else b  # quantised weights are not a tensor, and have no gradient
    ctx.save_for_backward(a, None if ctx.quantised else b, kept, *tensors)


def _gemm_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """The operators' backward function, which returns a gradient or None for each of their arguments."""
    # PyTorch takes an empty list of numbers for a list of tensors, and so expects a list as its gradient.
    no_numbers: list[Any] | None = None if ctx.numbers else []
    (wants_a, wants_b, wants_tensors), count = ctx.needs_input_grad[:3], ctx.forms.count("t")
    *gradients, of_tensors = _gemm_gradients(ctx, gradient, wants_a, wants_b, wants_tensors[:count])
    of_snapshot = [None] * len(wants_tensors[count:])
    return *gradients, of_tensors + of_snapshot, no_numbers, *(None,) * (len(ctx.needs_input_grad) - 4)


class EagerGemm(torch.autograd.Function):
    """The equivalent of `operators.gemm` for when no compiler or tracer is recording.

    It avoids PyTorch's wrappers of a custom operator, which take over 100 us a call.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, rest: tuple[Terms, str | None, Any, Options], *tensors: Tensor) -> Any:
        packed, activation, epilogue, options = rest
        terms, linear_part = packed.joined(), None
        if epilogue is not None:  # trace it once for both passes, as what it reads may change between them
            epilogue, arrays = recorded(epilogue, terms[len(TERM_NAMES) :])
            packed = Terms.of(terms := [*terms[: len(TERM_NAMES)], *arrays])
        if (epilogue is not None or activation not in (None, "relu")) and isinstance(b, Tensor):
            linear_part = stages.linear_part(a, b, terms, activation, epilogue, options)
        if linear_part is None:
            result = operators.run_gemm(a, b, terms, activation, epilogue, options)
        else:
            result = stages.finished(linear_part, terms[len(TERM_NAMES) :], activation, epilogue, options)
        _save_gemm(ctx, (a, b, *packed, activation, epilogue, *options), result, linear_part)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wants_a, wants_b, _, *wants_tensors = ctx.needs_input_grad
        a_gradient, b_gradient, term_gradients = _gemm_gradients(ctx, gradient, wants_a, wants_b, wants_tensors)
        return a_gradient, b_gradient, None, *term_gradients


def _gemm_gradients(
    ctx: Any, gradient: Tensor, wants_a: bool, wants_b: bool, wants_tensors: list[bool]
) -> tuple[Tensor | None, Tensor | None, list[Tensor | None]]:
    """Returns the gradients of A, of B, and of each term that is a tensor. One that is not wanted is None."""
    a, b, kept, *tensors = ctx.saved_tensors
    b = ctx.quantised or b
    joined = Terms(tensors, ctx.numbers, ctx.forms).joined()
    terms = dict(zip(TERM_NAMES, joined, strict=False))
    tensor_names = [name for name, term in terms.items() if isinstance(term, Tensor)]
    if torch.is_grad_enabled() and (ctx.activation != "relu" or ctx.epilogue is not None):
        kept = None  # the linear part is not in the graph, so a second derivative needs it computed again
    gradient = readable(gradient)
    if gradient.element_size() == 1:  # PyTorch has no arithmetic on float8
        gradient = gradient.float()
    factors = {name: terms[name] for name in FACTORS if terms[name] is not None}
    # An epilogue function, or an activation other than relu, may shrink or grow the gradient. If a factor then scales
    # the gradient again, the value in between might not fit float16.
    is_curved = ctx.activation not in (None, "relu") or ctx.epilogue is not None
    if is_curved and any(_may_scale(terms[name]) for name in (*factors, "beta")):
        gradient = widened(gradient)
    operand_gradients: list[Tensor | None] = []
    if ctx.epilogue is not None:
        snapshot = operators.snapshot_among(tensors, ctx.forms)
        wanted = [wants_a or wants_b or any(wants_tensors[: len(tensor_names)]), *wants_tensors[len(tensor_names) :]]
        inner, *operand_gradients = _through_epilogue(ctx, gradient, (a, b, kept, snapshot), joined, wanted)
        if inner is None:
            return None, None, [*[None] * len(tensor_names), *operand_gradients]
        gradient = inner
    if ctx.activation:
        x = _gemm(a, b, ctx.options, gradient.dtype, **terms) if kept is None else kept.to(gradient.dtype)
        gradient = _through_activation(ctx.activation, gradient, x)

    # From here on a vector is a matrix of one row or column.
    lhs, rhs, matrix_gradient = a, b, gradient
    if b.ndim == 1:
        rhs, matrix_gradient = b.unsqueeze(1), matrix_gradient.unsqueeze(-1)
    if a.ndim == 1:
        lhs, matrix_gradient = a.unsqueeze(0), matrix_gradient.unsqueeze(-2)

    def term_gradient(name: str) -> Tensor:
        """Returns a term's gradient, before it is summed over the axes that the term was broadcast along."""
        if name in FACTORS:
            others = {other: factor for other, factor in factors.items() if other != name}
            wide = torch.promote_types(gradient.dtype, torch.float32)
            return matrix_gradient * _gemm(lhs, rhs, ctx.options, wide, **others).conj()
        if name == "beta":
            return widened(gradient) * _conjugate(0 if terms["c"] is None else terms["c"])
        return widened(gradient) * _conjugate(terms["beta"]) if name == "c" and _may_scale(terms["beta"]) else gradient

    term_gradients = [
        reduced(term_gradient(name), terms[name]) if wanted else None
        for name, wanted in zip(tensor_names, wants_tensors, strict=False)
    ]

    # A factor that is a single number goes to the products below, which apply it to their sums before rounding. A
    # factor for each row or column may vary along the K of those products, so it is applied to the gradient first.
    scaled, numbers = matrix_gradient, {}
    for name, factor in factors.items():
        if isinstance(factor, Tensor) and factor.numel() != 1:
            scaled = widened(scaled) * factor.conj()
        else:
            numbers[name] = _conjugate(factor.reshape(()) if isinstance(factor, Tensor) else factor)
    a_gradient = b_gradient = None
    if wants_a and ctx.quantised:  # with precision="int8" or "fp8", the gradient would be rounded to 8 bits
        a_gradient = _gemm(scaled, b.T, ctx.options._replace(precision="ieee"), a.dtype, **numbers).reshape(a.shape)
    elif wants_a:
        a_gradient = _summed_product(scaled, rhs.mH, lhs, numbers, ctx.options).reshape(a.shape)
    if wants_b:
        b_gradient = _summed_product(lhs.mH, scaled, rhs, numbers, ctx.options).reshape(b.shape)
    return a_gradient, b_gradient, term_gradients + operand_gradients


def _through_epilogue(
    ctx: Any, gradient: Tensor, saved: tuple[Any, ...], terms: list[Any], wanted: list[bool]
) -> list[Tensor | None]:
    """Returns the gradients of the epilogue function's first argument and of its operands that are tensors.

    `wanted` says which of them to compute. Each is the epilogue of another product, or of `kept` if that was saved.
    """
    (a, b, kept, snapshot), head, operands = saved, terms[: len(TERM_NAMES)], terms[len(TERM_NAMES) :]
    arrays = [operand for operand in operands if isinstance(operand, Tensor)]

    def of(argument: int, like: Tensor) -> Tensor:
        is_key = isinstance(ctx.epilogue, str)
        function = f"{ctx.epilogue}/{argument}" if is_key else Pullback(ctx.epilogue, argument)
        inputs = [*operands, gradient]
        # A gradient that is still to be summed over broadcast axes must not be rounded to a narrow type first.
        dtype = torch.promote_types(gradient.dtype, like.dtype if like.shape == gradient.shape else torch.float32)
        options = backward_options(ctx.options, dtype)
        if kept is None:
            return fused(a, b, [*head, *inputs], ctx.activation, function, options, snapshot)
        return stages.finished(kept, inputs, ctx.activation, function, options)

    inner = of(0, gradient) if wanted[0] else None
    if inner is not None and ctx.activation and inner.is_complex():
        inner = inner.real
    pairs = enumerate(zip(arrays, wanted[1:], strict=True), 1)
    return [inner, *(reduced(of(argument, like), like) if wants else None for argument, (like, wants) in pairs)]


def _summed_product(left: Tensor, right: Tensor, like: Tensor, factors: dict[str, Any], options: Options) -> Tensor:
    """Returns `left @ right` times the factors, summed over the batch axes that `like` was broadcast along."""
    dtype = gradient_type(left, right, like)
    if max(left.ndim, right.ndim) > 2:
        left, right = _summing_along_k(left, right, like)
    # A column-major `like`, such as a layer's weight.T, gets a column-major gradient, which then needs no copy.
    if like.mT.is_contiguous() and not like.is_contiguous():
        product = _gemm(right.mT, left.mT, options, dtype, **factors).mT
    else:
        product = _gemm(left, right, options, dtype, **factors)
    return reduced(product.reshape(like.shape), like)


def _summing_along_k(left: Tensor, right: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Folds into K the batch axes that `like` was broadcast along, so that the product itself sums over them.

    `left` and `right` both have those axes at full length: one is the result's gradient, and the other is the operand
    from which the result got them.
    """
    count = max(left.ndim, right.ndim)
    left, right, like = (each[(None,) * (count - each.ndim)] for each in (left, right, like))
    summed = [axis for axis in range(count - 2) if like.shape[axis] == 1 and left.shape[axis] != 1]
    kept = [axis for axis in range(count - 2) if axis not in summed]
    left = left.permute(*kept, -2, *summed, -1).flatten(len(kept) + 1)
    return left, right.permute(*kept, *summed, -2, -1).flatten(len(kept), -2)


operators.gemm.register_autograd(_gemm_backward, setup_context=_save_gemm)
operators.gemm_with_snapshot.register_autograd(_gemm_backward, setup_context=_save_gemm)
