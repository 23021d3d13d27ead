"""The operation of `grouped_matmul`, and the checks on its offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from anygemm import frameworks
from anygemm.call import dispatch
from anygemm.call.operation import Call, Operation
from anygemm.core import rewrite
from anygemm.core.matrix import Groups, Matrix, alignment_of
from anygemm.core.normalise import (
    CallArrays,
    Product,
    checked_views,
    unturned_matmul,
)
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.slots import FIRST_OPERAND_SLOT
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN
from anygemm.frameworks.array import upload
from anygemm.support import dtypes

if TYPE_CHECKING:
    from anygemm.planning.rules import Rule


class Grouped(Operation):
    """Computes `a[ends[g - 1]:ends[g]] @ b[g]` for each group g. The ends are the call's fourth array, `offsets`."""

    array_names = ("a", "b", "out", "offsets")

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        a, stack, out, ends = checked_views(arrays.views, self.array_names, options)
        b, groups = _first_of_groups(a, stack, out, ends)
        product = unturned_matmul(PLAIN, options, arrays._replace(views=(a, b, out), factors_coincide=False))
        if not (problem := product.problem):
            return product
        problem = replace(problem, b=replace(problem.b, groups=groups))
        return replace(product, problem=problem if groups.count and problem.k else rewrite.epilogue_only(problem))

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.grouped.lowering import GROUPED_RULES

        return GROUPED_RULES


def run(a: Any, b: Any, offsets: Any, out: Any, options: Options) -> Any:
    """Computes a grouped product directly. PyTorch's autograd and compiler do not see this call."""
    return dispatch.run(Call(_GROUPED, options), (a, b, out, _checked_offsets(offsets, a)))


_GROUPED = Grouped()


def _first_of_groups(a: View, b: View, out: View | None, ends: View) -> tuple[View, Groups]:
    """Checks the shapes. Returns a view of B's first matrix, and the `Groups` that lead to the other matrices."""
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a grouped product takes a (rows, K) and b (groups, K, N), not {a.shape} and {b.shape}")
    count = b.shape[0]
    if ends.shape != (count,):
        raise ValueError(f"offsets must hold the end of each of b's {count} groups, but has shape {ends.shape}")
    if ends.dtype not in (dtypes.INT32, dtypes.INT64):
        raise TypeError(f"offsets must be int32 or int64, not {ends.dtype}")
    if out and len(out.shape) != 2:
        raise ValueError(f"out has shape {out.shape}, but the result's is {(a.shape[0], b.shape[2])}")
    b_stride, ends_stride = (view.strides[0] * (count > 1) for view in (b, ends))
    first = replace(b, shape=b.shape[1:], strides=b.strides[1:], alignment=alignment_of(b.alignment, b_stride))
    row = Matrix(FIRST_OPERAND_SLOT, ends.dtype, (1, 1, 1, count), (0, 0, 0, ends_stride), ends.alignment)
    return first, Groups(count, row, b_stride)


def _checked_offsets(offsets: Any, a: Any) -> Any:
    """Checks offsets that are on the host, and returns them on the device of `a`.

    Offsets on a GPU are returned unchecked, because reading them would mean waiting for the GPU.
    """
    array = frameworks.native(offsets, "offsets")
    if not frameworks.adapter_of(array).runtime(array).device.is_host:
        return offsets
    ends = frameworks.to_numpy(array)
    if ends.size and ends.dtype.kind not in "iu":
        raise TypeError(f"offsets must be integers, not {ends.dtype}")
    if ends.ndim != 1:
        raise ValueError(f"offsets must have one dimension, but has shape {ends.shape}")
    if frameworks.is_lazy(a):
        raise TypeError("grouped_matmul does not take Dask arrays; compute them first")
    lhs = frameworks.native(a, "a")
    rows = (*frameworks.adapter_of(lhs).view(lhs).shape, 0)[0]  # 0 if `a` has no axes
    if ends.size and (ends[0] < 0 or (ends[1:] < ends[:-1]).any()):
        raise ValueError(f"offsets are the groups' ends, so they start at 0 or more and never decrease: {ends}")
    if ends.size and ends[-1] > rows:
        raise ValueError(f"the last of the offsets, {ends[-1]}, passes the {rows} rows of a")
    ends = ends.astype(dtypes.INT32 if rows < 2**31 else dtypes.INT64)
    home = frameworks.adapter_of(lhs).runtime(lhs)
    return ends if home.device.is_host else upload(home, ends)
