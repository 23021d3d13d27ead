"""Computes products of `object` and `longdouble` arrays with NumPy, because no kernel takes those types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.core.views import FACTORS, Geometry, scale_like_result
from anygemm.epilogue.formula import PLAIN, Term
from anygemm.frameworks import views_of
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnsupportedError

# NumPy's own functions are taken from its internals, as a user may have assigned ours to `np.matmul` and `np.einsum`.
MATMUL, EINSUM = np._core.umath.matmul, np._core.einsumfunc.einsum  # type: ignore[attr-defined]


def needs_numpy(types: Sequence[DType]) -> bool:
    """Whether any of the types is one that only NumPy multiplies: `object`, `longdouble` or `clongdouble`."""
    return any(dtype.char in "OgG" and dtypes.native(dtype) not in dtypes.ALL for dtype in types)


def check_options(options: Options) -> None:
    if options.kernel or options.device not in (None, "cpu"):
        raise UnsupportedError("object and longdouble products go to NumPy: they take no kernel or GPU")


def takes(call: Call, arrays: Sequence[Any]) -> bool:
    """Whether the product goes to NumPy. If it does, this also checks the options and shapes, and raises if wrong."""
    formula, options = call.operation.matmul_formula, call.options
    if formula is None or not all(type(array) is np.ndarray for array in arrays if array is not None):
        return False
    types = [array.dtype for array in arrays[:3] if array is not None] + [options.dtype] * (options.dtype is not None)
    if not needs_numpy(types):
        return False
    check_options(options)
    geometry = Geometry.of(*(array.shape for array in arrays[:3] if array is not None))
    for view, name in zip(views_of(arrays[3:]), formula.operand_names, strict=True):
        geometry.like_result(view, name)
    return True


def product(call: Call, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    """Computes a call that `takes` accepted: NumPy multiplies, and then evaluates the epilogue one term at a time."""
    (a, b, out, *operands), formula, options = arrays, call.operation.matmul_formula, call.options
    assert formula
    if formula is PLAIN:
        return MATMUL(a, b, out=out, dtype=options.dtype)
    if formula.skips_product:  # alpha is 0, so K is cut to 0 and neither A nor B is read
        a, b = a[..., :0], b[:0] if b.ndim == 1 else b[..., :0, :]
    total = MATMUL(a, b, dtype=options.dtype)
    named = zip(formula.operand_names, operands, strict=True)
    operands = [scale_like_result(each, a, b) if name in FACTORS else each for name, each in named]
    values: list[Any] = []
    for term in formula.terms:
        values.append(_evaluate(term, [values[position] for position in term.inputs], total, operands, scalars))
    if out is None:
        return np.broadcast_to(values[formula.result], np.shape(total)).astype(np.asarray(total).dtype)[()]
    np.copyto(out, values[formula.result])
    return out


def _evaluate(term: Term, inputs: list[Any], total: Any, operands: Sequence[Any], scalars: Sequence[Any]) -> Any:
    """Returns the value of one term of the formula, given the values of its inputs. `total` is `a @ b`."""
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
