"""The operation of `grouped_matmul`, that of its weights' gradient, and the checks on their offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from anygemm import frameworks
from anygemm.call import dispatch
from anygemm.call.operation import Call, Operation
from anygemm.core import rewrite
from anygemm.core.gate import Gate
from anygemm.core.matrix import Groups, Matrix, alignment_of
from anygemm.core.normalise import CallArrays, Product, checked_views, row_of, unturned_matmul, with_gate
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.epilogue.formula import BIASED, PLAIN
from anygemm.frameworks.array import upload
from anygemm.support import dtypes

if TYPE_CHECKING:
    from anygemm.planning.program import Program
    from anygemm.planning.rules import Rule


@dataclass(frozen=True)
class Grouped(Operation):
    """Computes `a[ends[g - 1]:ends[g]] @ b[g] + bias[g]` for each group g. The ends are the array `offsets`.

    A layer of experts uses three more options. With `has_picks`, `a[picks]` takes the place of `a`. With `gate`, the
    result has one column for each pair of the product's. Neither goes with an `out`. For `is_settled`, see `Groups`.
    """

    has_bias: bool = False
    has_picks: bool = False
    gate: Gate | None = None
    is_settled: bool = False

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("a", "b", "out", *["bias"] * self.has_bias, "offsets", *["picks"] * self.has_picks)

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        names = self.array_names
        views = dict(zip(names, checked_views(arrays.views, names, options, takes_stack=True), strict=True))
        a, out, stacks = views["a"], views["out"], [views[name] for name in ("b", "bias") if name in views]
        _check_shapes(a, out, views["offsets"], *stacks)
        ends = row_of(views["offsets"], names.index("offsets"))
        if self.has_picks:
            a = replace(a, shape=(*views["picks"].shape, a.shape[1]))
        (b, groups), *biases = (_first_of(stack, ends) for stack in stacks)
        parts = arrays._replace(views=(a, b, out, *(bias for bias, _ in biases)), factors_coincide=False)
        product = unturned_matmul(BIASED if biases else PLAIN, options, parts)
        if problem := product.problem:
            operands = (replace(each, groups=own) for each, (_, own) in zip(problem.operands, biases, strict=True))
            groups = replace(groups, is_settled=self.is_settled)
            problem = replace(problem, b=replace(problem.b, groups=groups), operands=tuple(operands))
            if not (groups.count and problem.k):
                problem = rewrite.epilogue_only(problem) if groups.count else rewrite.zeros(problem)
            elif self.has_picks:
                problem = replace(problem, a=replace(problem.a, picks=row_of(views["picks"], names.index("picks"))))
        return with_gate(Product(product.result, problem), self.gate)

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.grouped.lowering import GROUPED_RULES

        return GROUPED_RULES


class GroupSums(Operation):
    """Computes `a[:, ends[g - 1]:ends[g]] @ b[ends[g - 1]:ends[g]]` for each g, in one launch on the arrays' device."""

    array_names = ("a", "b", "out", "offsets")
    rules = ()

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        a, b, _, ends = arrays.views
        product = unturned_matmul(PLAIN, options, arrays._replace(views=(a, b, None), factors_coincide=False))
        result = View.dense(product.result.dtype, (*ends.shape, *product.result.shape))
        if not (problem := product.problem) or 0 in result.shape:
            return Product(result, None)
        (count,), (m, n, k) = ends.shape, problem.sizes[2:]
        factors = replace(problem.a, shape=(1, count, m, k)), replace(problem.b, shape=(1, count, k, n))
        problem = problem.with_matrices(*factors, Matrix.dense(OUT_SLOT, result.dtype, (1, count, m, n)))
        depth_ends = row_of(ends, self.array_names.index("offsets")) if problem.k else None
        return Product(result, replace(problem, depth_ends=depth_ends))

    def lower(self, program: Program, product: Product) -> None:
        assert product.problem
        program.emit(product.problem)


def run(a: Any, b: Any, offsets: Any, bias: Any, out: Any, options: Options) -> Any:
    """Computes a grouped product directly. PyTorch's autograd and compiler do not see this call."""
    ends = _checked_offsets(offsets, a)
    if bias is None:
        return dispatch.run(Call(_PLAIN, options), (a, b, out, ends))
    return dispatch.run(Call(_BIASED, options), (a, b, out, bias, ends))


def run_sums(a: Any, b: Any, offsets: Any, options: Options) -> Any:
    """Computes `a[rows].T @ b[rows]` for the rows of each group."""
    return dispatch.run(Call(_SUMS, options._replace(device=None)), (a.T, b, None, _checked_offsets(offsets, a)))


_PLAIN, _BIASED, _SUMS = Grouped(), Grouped(has_bias=True), GroupSums()


def _check_shapes(a: View, out: View | None, ends: View, b: View, bias: View | None = None) -> None:
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a grouped product takes a (rows, K) and b (groups, K, N), not {a.shape} and {b.shape}")
    count, _, n = b.shape
    if ends.shape != (count,):
        raise ValueError(f"offsets must hold the end of each of b's {count} groups, but has shape {ends.shape}")
    if ends.dtype not in (dtypes.INT32, dtypes.INT64):
        raise TypeError(f"offsets must be int32 or int64, not {ends.dtype}")
    if bias and bias.shape != (count, n):
        raise ValueError(f"bias must have the shape (groups, N), which is {(count, n)}, not {bias.shape}")
    if out and len(out.shape) != 2:
        raise ValueError(f"out has shape {out.shape}, but the result's is {(a.shape[0], n)}")


def _first_of(stack: View, ends: Matrix) -> tuple[View, Groups]:
    """Returns a view of the first group's part of B or of the bias, and the `Groups` that lead to the other parts."""
    (count, *shape), (stride, *strides) = stack.shape, stack.strides
    stride *= count > 1
    first = replace(stack, shape=tuple(shape), strides=tuple(strides), alignment=alignment_of(stack.alignment, stride))
    return first, Groups(count, ends, stride)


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
