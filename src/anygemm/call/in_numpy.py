"""Products of `object` and `longdouble` arrays, which no kernel takes and which go to NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.core.views import Geometry
from anygemm.epilogue.formula import PLAIN, Term
from anygemm.frameworks import views_of
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnsupportedError

# Not `np.matmul` and `np.einsum`, which users replace with ours.
MATMUL, EINSUM = np._core.umath.matmul, np._core.einsumfunc.einsum  # type: ignore[attr-defined]


def has_its_types(types: Sequence[DType]) -> bool:
    return any(dtype.char in "OgG" and dtypes.native(dtype) not in dtypes.ALL for dtype in types)


def check_options(options: Options) -> None:
    if options.kernel or options.device not in (None, "cpu"):
        raise UnsupportedError("object and longdouble products go to NumPy: they take no kernel or GPU")


def takes(call: Call, arrays: Sequence[Any]) -> bool:
    """Whether the product is NumPy's. If it is, the call has been checked."""
    formula, options = call.operation.matmul_formula, call.options
    if formula is None or not all(type(array) is np.ndarray for array in arrays if array is not None):
        return False
    types = [array.dtype for array in arrays[:3] if array is not None] + [options.dtype] * (options.dtype is not None)
    if not has_its_types(types):
        return False
    check_options(options)
    geometry = Geometry.of(*(array.shape for array in arrays[:3] if array is not None))
    for view, name in zip(views_of(arrays[3:]), formula.operand_names, strict=True):
        geometry.like_result(view, name)
    return True


def product(call: Call, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    (a, b, out, *operands), formula, options = arrays, call.operation.matmul_formula, call.options
    assert formula
    if formula is PLAIN:
        return MATMUL(a, b, out=out, dtype=options.dtype)
    if formula.skips_product:
        a, b = a[..., :0], b[:0] if b.ndim == 1 else b[..., :0, :]
    total = MATMUL(a, b, dtype=options.dtype)
    if b.ndim == 1:  # scale_a has an axis for the column that the result lacks
        names = formula.operand_names
        operands = [x[..., 0] if name == "scale_a" else x for x, name in zip(operands, names, strict=True)]
    values: list[Any] = []
    for term in formula.terms:
        values.append(_evaluate(term, [values[position] for position in term.inputs], total, operands, scalars))
    if out is None:
        return np.broadcast_to(values[formula.result], np.shape(total)).astype(np.asarray(total).dtype)[()]
    np.copyto(out, values[formula.result])
    return out


def _evaluate(term: Term, inputs: list[Any], total: Any, operands: Sequence[Any], scalars: Sequence[Any]) -> Any:
    match term.op:
        case "sum":
            return total
        case "operand":
            return operands[term.detail]
        case "scalar":
            return scalars[term.detail[0]]
        case "astype":
            return inputs[0].astype(term.detail)
        case "raise_to":
            return inputs[0] ** term.detail
        case "weigh":
            return np.where(inputs[1], inputs[0] * inputs[1], 0)
        case "relu":
            return np.maximum(inputs[0], 0)
    if not hasattr(np, term.op):
        raise UnsupportedError(f"object and longdouble products go to NumPy, which has no {term.op}")
    return getattr(np, term.op)(*inputs)
