"""Defines the custom operators `anygemm::gemm` and `anygemm::gemm_with_snapshot`.

Each has a fake implementation, which gives a compiler the result's shape and type. `gradients.py` registers their
derivatives, and `epilogues.py` explains keys and snapshots.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.core.options import Options
from anygemm.core.promotion import decide_types
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN, Formula
from anygemm.epilogue.tracing import gemm_formula
from anygemm.frameworks.torch.arguments import Terms, custom_operator, torch_dtype
from anygemm.ops.matmul.arguments import TERM_NAMES, sort_arguments
from anygemm.ops.matmul.torch import epilogues
from anygemm.support import dtypes


def run_gemm(
    a: Any,
    b: Any,
    terms: Sequence[Any],
    activation: str | None,
    epilogue: Callable[..., Any] | None,
    options: Options,
    out: Any = None,
) -> Any:
    """Computes the product directly, unseen by PyTorch's autograd and compiler."""
    call, pick, scalars = sort_arguments(terms, activation, epilogue, options)
    return dispatch.run(call, pick((a, b, out, *terms)), scalars)


_GEMM_PARAMETERS = "Tensor a, Tensor b, Tensor[] tensors, Scalar[] numbers, str forms, str? activation, str? epilogue"


def _gemm(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    """Implements both operators. A snapshot of the epilogue, if any, follows the tensors that `forms` counts."""
    tensors, numbers, forms, activation, key, *options = arguments
    function, terms = _with_epilogue(Terms(tensors, numbers, forms).joined(), key, snapshot_among(tensors, forms))
    return run_gemm(a, b, terms, activation, function, Options(*options))


def snapshot_among(tensors: Sequence[Tensor], forms: str) -> Tensor | None:
    return tensors[-1] if len(tensors) > forms.count("t") else None


def _with_epilogue(terms: list[Any], key: str | None, snapshot: Tensor | None) -> tuple[Any, list[Any]]:
    """Returns the epilogue function that a key stands for, or None, and the terms to call `run_gemm` with."""
    if key is None:
        return None, terms
    function, operands = epilogues.resolved(key, terms[len(TERM_NAMES) :], snapshot)
    return function, [*terms[: len(TERM_NAMES)], *operands]


# The tag lets Inductor choose the layouts of the tensors, and so pad their rows.
gemm = custom_operator("gemm", _GEMM_PARAMETERS, torch.Tag.flexible_layout)(_gemm)
# This one is kept out of CUDA graphs, which would replay the numbers of the snapshot that they were captured with.
gemm_with_snapshot = custom_operator("gemm_with_snapshot", _GEMM_PARAMETERS, torch.Tag.cudagraph_unsafe)(_gemm)


def recorded_gemm(a: Tensor, b: Tensor, terms: Terms, snapshot: Tensor | None, *others: Any) -> Tensor:
    """Calls the right one of the two operators. `others` are the activation, the epilogue's key and the options."""
    if snapshot is None:
        return gemm(a, b, *terms, *others)
    return gemm_with_snapshot(a, b, [*terms.tensors, snapshot], terms.numbers, terms.forms, *others)


@gemm.register_fake
@gemm_with_snapshot.register_fake
def _gemm_result(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    """The fake implementation, which checks the shapes and returns an empty tensor of the result's shape and type."""
    tensors, numbers, forms, activation, key, dtype, *_ = arguments
    function, terms = _with_epilogue([_stand_in(term) for term in Terms(tensors, numbers, forms).joined()], key, None)
    named = dict(zip(TERM_NAMES, terms, strict=False))
    formula, operands, _ = gemm_formula(
        **named, activation=activation, epilogue=function, operands=terms[len(TERM_NAMES) :]
    )
    torch._check_value(a.ndim > 0 and b.ndim > 0, lambda: "a matrix product needs at least one dimension; use *")
    torch._check_value(
        a.shape[-1] == b.shape[-2:][0], lambda: f"mismatch in the summed dimension: {a.shape} @ {b.shape}"
    )
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    return a.new_empty(shape, dtype=dtype or result_type(a, b, formula, operands))


def _stand_in(term: Any) -> Any:
    """Returns a concrete value that has the same effect on the result's type as a fake tensor or a symbolic number.

    A symbolic integer or float becomes a number other than 0 and 1, which `gemm_formula` treats specially.
    """
    if isinstance(term, Tensor):
        is_number = term.ndim == 0 and term.device.type == "cpu"
        return np.ones((), dtypes.parse(term.dtype))[()] if is_number else view_for_type(term)
    return {torch.SymInt: 2, torch.SymFloat: 0.5, torch.SymBool: True}.get(type(term), term)


def view_for_type(tensor: Tensor) -> View:
    return View.dense(dtypes.parse(tensor.dtype), (1, 1))


def result_type(a: Tensor, b: Tensor, formula: Formula = PLAIN, operands: Sequence[View] = ()) -> torch.dtype:
    return torch_dtype(
        decide_types(view_for_type(a), view_for_type(b), None, operands, formula, None, has_float64=True).result
    )
