"""Checks a product that is reduced, and decides its types."""

from anygemm.core.promotion import Types
from anygemm.core.recipe import Recipe
from anygemm.core.reduction import MOST_COLUMNS
from anygemm.core.views import Geometry, View
from anygemm.epilogue.builder import Builder
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


def asked_type(recipe: Recipe, out: View | None) -> DType | None:
    """That of the product. A reduced one's `out` asks for it too, unless that holds the numbers of columns."""
    is_asked = recipe.reduce and out and recipe.dtype is None and not recipe.reduce.startswith("arg")
    return dtypes.native(out.dtype) if out and is_asked else recipe.dtype


def reduced_types(op: str, types: Types, geometry: Geometry, out: View | None, is_wide: bool) -> tuple[Types, View]:
    """The types of the values that are reduced, and the result."""
    dtype, whole = types.result, dtypes.INT64 if is_wide else dtypes.INT32
    if not geometry.shape:
        raise ValueError("the product of two vectors has no axis to reduce")
    if (dtype.kind == "c" and op != "sum") or (op == "logsumexp" and dtypes.is_exact(dtype)):
        raise TypeError(f"a result of {dtype} has no {op}" + "; pass a float dtype" * dtypes.is_exact(dtype))
    *shape, length = geometry.shape
    if not length and op not in ("sum", "logsumexp"):
        raise ValueError(f"the product has shape {geometry.shape}, and an empty row has no {op}")
    if op.startswith("arg") and length > MOST_COLUMNS:
        raise ValueError(f"{op} takes rows of up to {MOST_COLUMNS} elements, not {length}")
    result = View.dense(whole if op.startswith("arg") or (op, dtype) == ("sum", dtypes.BOOL) else dtype, tuple(shape))
    if out and (out.shape != result.shape or out.conjugate or out.negate):
        raise ValueError(f"out must be a plain array of the result's shape, {result.shape}, but has shape {out.shape}")
    if out and (
        dtypes.native(out.dtype) not in dtypes.ALL
        or dtypes.rank(out.dtype) < dtypes.rank(result.dtype)
        or (op.startswith("arg") and out.dtype.itemsize < 4)
    ):
        raise TypeError(f"out has type {out.dtype}, which cannot hold a result of {result.dtype}")
    build = Builder(dtypes.FLOAT32, {})
    value = build.resume(types.epilogue)
    if dtypes.is_exact(dtype):  # they wrap before they are compared, as if they had been stored
        value = build.cast(value, dtypes.INT32) if dtype == dtypes.BOOL else build.astype(value, dtype)
    return types._replace(epilogue=build.expression(value)[0]), out or result
