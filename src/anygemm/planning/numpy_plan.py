"""Products of `object` and `longdouble` arrays, which no kernel takes and which go to NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.errors import UnsupportedError
from anygemm.interop import adapter_of
from anygemm.planning.recipe import Recipe
from anygemm.problem import dtypes
from anygemm.problem.formula import PLAIN, Term
from anygemm.problem.views import Geometry
from anygemm.runtimes.runtime import Address

# Not `np.matmul`, which users replace with ours.
NUMPY_MATMUL = np._core.umath.matmul  # type: ignore[attr-defined]


def belongs_to_numpy(recipe: Recipe, arrays: Sequence[Any]) -> bool:
    if not all(type(array) is np.ndarray for array in arrays if array is not None):
        return False
    types = [array.dtype for array in arrays[:3] if array is not None] + [recipe.dtype] * (recipe.dtype is not None)
    return any(dtype.char in "OgG" and dtypes.native(dtype) not in dtypes.ALL for dtype in types)


class NumpyPlan:
    def __init__(self, recipe: Recipe, arrays: Sequence[Any]) -> None:
        if recipe.kernel or recipe.device not in (None, "cpu") or recipe.is_grouped:
            raise UnsupportedError("object and longdouble products go to NumPy: they take no kernel, GPU or groups")
        self.recipe = recipe
        self.views = [None if array is None else adapter_of(array).view(array) for array in arrays]
        geometry = Geometry.of(*(array.shape for array in arrays[:3] if array is not None))
        for array, name in zip(arrays[3:], recipe.formula.operand_names, strict=True):
            geometry.like_result(adapter_of(array).view(array), name)

    def describe(self, addresses: Sequence[Address]) -> list[str]:
        return ["kernel: numpy.matmul", "why: object and longdouble products go to NumPy"]

    def run(self, arrays: Sequence[Any], addresses: list[Address], scalars: Sequence[Any]) -> Any:
        a, b, out, *operands = arrays
        formula, dtype = self.recipe.formula, self.recipe.dtype
        if formula is PLAIN:
            return NUMPY_MATMUL(a, b, out=out, dtype=dtype)
        if formula.skips_product:
            a, b = a[..., :0], b[:0] if b.ndim == 1 else b[..., :0, :]
        total = NUMPY_MATMUL(a, b, dtype=dtype)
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
