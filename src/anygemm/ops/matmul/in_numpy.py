"""Products of `object` and `longdouble` arrays, which no kernel takes and which go to NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.core.recipe import Recipe
from anygemm.core.subscripts import parse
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


def _check_options(recipe: Recipe) -> None:
    if recipe.kernel or recipe.device not in (None, "cpu") or recipe.is_grouped or recipe.reduce:
        raise UnsupportedError("object and longdouble products go to NumPy: they take no kernel, GPU, groups or reduce")


def contraction(subscripts: str, operands: Sequence[Any], out: Any, optimize: Any, recipe: Recipe) -> Any:
    _check_options(recipe)
    equation = parse(subscripts, [operand.shape for operand in operands])
    numbers = [[list(equation.sizes).index(index) for index in term] for term in (*equation.inputs, equation.output)]
    arguments = [each for pair in zip(operands, numbers, strict=False) for each in pair]
    result = EINSUM(*arguments, numbers[-1], dtype=recipe.dtype, casting="same_kind", optimize=optimize)
    if out is not None:
        np.copyto(out, result)
    return out if out is not None else np.array(result, order="C") if equation.output else result


def takes(recipe: Recipe, arrays: Sequence[Any]) -> bool:
    """Whether the product is NumPy's. If it is, the call has been checked."""
    if recipe.search or not all(type(array) is np.ndarray for array in arrays if array is not None):
        return False
    types = [array.dtype for array in arrays[:3] if array is not None] + [recipe.dtype] * (recipe.dtype is not None)
    if not has_its_types(types):
        return False
    _check_options(recipe)
    geometry = Geometry.of(*(array.shape for array in arrays[:3] if array is not None))
    for view, name in zip(views_of(arrays[3:]), recipe.formula.operand_names, strict=True):
        geometry.like_result(view, name)
    return True


def product(recipe: Recipe, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
    (a, b, out, *operands), formula = arrays, recipe.formula
    if formula is PLAIN:
        return MATMUL(a, b, out=out, dtype=recipe.dtype)
    if formula.skips_product:
        a, b = a[..., :0], b[:0] if b.ndim == 1 else b[..., :0, :]
    total = MATMUL(a, b, dtype=recipe.dtype)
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
