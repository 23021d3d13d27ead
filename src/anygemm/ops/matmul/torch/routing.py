"""`matmul` and `gemm` send a call here if PyTorch has to see it, in order to cast, differentiate or compile it.

`torch.compile` traces this module, so it uses only the Python that the compiler can follow.
"""

from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.options import DEFAULT_OPTIONS, Options
from anygemm.frameworks.torch.arguments import Terms, as_term, operator_options
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.frameworks.torch.routing import delivered, is_foreign, prepared
from anygemm.ops.matmul.arguments import TERM_NAMES, layer_terms
from anygemm.ops.matmul.torch import epilogues, operators
from anygemm.ops.matmul.torch.gradients import EagerGemm
from anygemm.ops.quantised.weights import Quantized


def matmul(a: Any, b: Any, out: Any, options: Options) -> Any:
    """Calls `gemm`, or `torch.matmul` if there are no options and a tensor's class defines its own product."""
    # The dtype is tested by itself because NumPy's float64 compares equal to None.
    has_options = options.dtype is not None or options != DEFAULT_OPTIONS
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
    options: Options,
) -> Any:
    """Runs a custom operator if PyTorch is recording, `EagerGemm` if it only wants gradients, and else the product."""
    records = is_recording(torch)
    (a, b), differentiates = prepared((a, b), out, terms)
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
        result = operators.recorded_gemm(a, b, packed, snapshot, activation, key, *operator_options(options, out))
    else:
        result = EagerGemm.apply(a, b, (packed, activation, epilogue, options), *packed.tensors)
    return delivered(result, out, differentiates)
