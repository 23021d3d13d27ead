"""Where the public functions send a call that PyTorch has to see: to cast it, differentiate it or compile it.

`torch.compile` traces this module, so it keeps to the Python that the compiler follows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from anygemm.frameworks.meaning import defers_in_torch
from anygemm.frameworks.torch.arguments import Options, Terms, as_term
from anygemm.frameworks.torch.autocast import autocast
from anygemm.frameworks.torch.autograd import is_recording, needs_operator
from anygemm.ops.einsum import pairwise
from anygemm.ops.einsum.torch_gradient import eager as eager_einsum
from anygemm.ops.matmul.arguments import TERM_NAMES, layer_terms
from anygemm.ops.matmul.torch import epilogues, operators
from anygemm.ops.matmul.torch.gradients import EagerGemm
from anygemm.ops.quantised.weights import Quantized


def matmul(a: Any, b: Any, out: Any, options: tuple[Any, ...]) -> Any:
    has_options = options[0] is not None or Options(*options) != Options()  # to NumPy, float64 equals None
    if (is_foreign(a) or is_foreign(b) or is_foreign(out)) and not has_options:
        return torch.matmul(a, b, out=out)
    return gemm(a, b, out, layer_terms(None), None, None, options)


def gemm(
    a: Any,
    b: Any,
    out: Any,
    terms: tuple[Any, ...],
    activation: Any,
    epilogue: Callable[..., Any] | None,
    options: tuple[Any, ...],
) -> Any:
    records = is_recording(torch)
    (a, b), differentiates = _prepared((a, b), out, terms)
    if not differentiates and not records:
        return operators.run_gemm(a, b, terms, activation, epilogue, options, out)
    names = [*TERM_NAMES, *["an operand"] * (len(terms) - len(TERM_NAMES))]
    packed = Terms.of([as_term(term, name) for term, name in zip(terms, names, strict=True)])
    a, b = as_term(a, "a"), b if isinstance(b, Quantized) and not records else as_term(b, "b")
    if records:
        activation = None if activation is None else str(activation)
        key, snapshot = None if epilogue is None else epilogues.epilogue_key(epilogue), None
        if epilogue is not None and not epilogues.is_constant(epilogue):
            operands = Terms.of(packed.joined()[len(TERM_NAMES) :])
            snapshot = epilogues.snapshot(key, a.detach(), operands.numbers, operands.forms)
        result = operators.recorded_gemm(a, b, packed, snapshot, activation, key, *_options(options, out))
    else:
        result = EagerGemm.apply(a, b, (packed, activation, epilogue, Options(*options)), *packed.tensors)
    return _delivered(result, out, differentiates)


def grouped_matmul(a: Any, b: Any, offsets: Any, out: Any, options: tuple[Any, ...]) -> Any:
    (a, b), differentiates = _prepared((a, b), out, ())
    if not differentiates and not is_recording(torch):
        return operators.run_grouped(a, b, offsets, options, out)
    ends = as_term(offsets, "offsets")
    result = operators.grouped_matmul(as_term(a, "a"), as_term(b, "b"), ends, *_options(options, out))
    return _delivered(result, out, differentiates)


def einsum(subscripts: str, operands: tuple[Any, ...], out: Any, optimize: Any, options: tuple[Any, ...]) -> Any:
    factors, differentiates = _prepared(operands, out, ())
    if not differentiates and not is_recording(torch):
        return pairwise.run(subscripts, factors, out, optimize, options)
    given = [each for each in (*factors, out) if isinstance(each, Tensor)]
    like = ([each for each in given if not each.is_cpu] or given)[0]
    tensors = [_as_tensor(each, f"operand {number}", like) for number, each in enumerate(factors)]
    if is_recording(torch):
        result = torch.ops.anygemm.einsum(subscripts, tensors, repr(optimize), *_options(options, out))
    else:
        result = eager_einsum(subscripts, tensors, optimize, options)
    return _delivered(result, out, differentiates)


def _as_tensor(value: Any, name: str, like: Tensor) -> Tensor:
    """A number has the type that NumPy would give it, and goes where the tensors are."""
    tensor = as_term(value, name)
    if not isinstance(tensor, Tensor):
        tensor = torch.tensor(tensor, dtype={float: torch.float64, complex: torch.complex128}.get(type(tensor)))
    return tensor.to(like.device) if tensor.ndim == 0 else tensor


def _prepared(factors: tuple[Any, ...], out: Any, terms: tuple[Any, ...]) -> tuple[list[Any], bool]:
    """The factors after autocast, and whether the call needs gradients."""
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
    """Whether it is a tensor whose class has its own product. A compiler's stand-ins do not count."""
    if not isinstance(value, Tensor) or type(value) in (Tensor, torch.nn.Parameter):
        return False
    return not (isinstance(value, (FakeTensor, FunctionalTensor)) and is_recording(torch)) and defers_in_torch(value)


def _options(options: tuple[Any, ...], out: Any) -> Options:
    chosen = Options(*options)
    return (chosen if out is None or chosen.dtype is not None else chosen._replace(dtype=out.dtype)).for_operator()


def _delivered(result: Tensor, out: Any, differentiates: bool) -> Tensor:
    if differentiates and not (result.is_floating_point() or result.is_complex()):
        raise RuntimeError(f"a result of {result.dtype} has no gradient, but an argument requires one; detach it")
    return result if out is None else out.copy_(result)


@torch.compiler.disable
def without_operator(function: Callable[..., Any], values: tuple[Any, ...], subject: str, casts: bool = False) -> Any:
    """For a call that has none, of two factors and `out` and more. A compiler ends its graph here."""
    if needs_operator(values, casts=False):
        raise RuntimeError(
            f"{subject} has no gradient and cannot be traced; detach the tensors, or use torch.no_grad()"
        )
    return function(*map(autocast, values[:2]), *values[2:]) if casts and values[2] is None else function(*values)
