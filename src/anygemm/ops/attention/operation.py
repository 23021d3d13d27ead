"""The operation of attention: its checks, and the problem that its arrays make."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anygemm.call.operation import Operation
from anygemm.core.attention import MOST_DEPTH, AttentionProblem
from anygemm.core.matrix import Matrix
from anygemm.core.normalise import CallArrays, Product
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.views import Shape
from anygemm.epilogue.expression import Expression
from anygemm.support.dtypes import BFLOAT16, FLOAT32

if TYPE_CHECKING:
    from anygemm.planning.program import Program


@dataclass(frozen=True, kw_only=True)
class AttentionProduct(Product):
    attention: AttentionProblem


@dataclass(frozen=True)
class Attention(Operation):
    """Stores softmax(scale * query @ key.mT + mask) @ value in `out`, which must overlap no other array.

    The query, key, value and `out` are (sequences, heads, tokens, depth), and `log_totals` lacks the last axis. The key
    and the value may have fewer heads, each of which serves a group of the query's. The mask may be None.
    """

    scale: float
    is_causal: bool
    array_names = ("query", "key", "out", "value", "log_totals", "mask")
    rules = ()

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        query, key, out, value, log_totals, mask = arrays.views
        types = {each.dtype for each in (query, key, value, out)}
        if types not in ({FLOAT32}, {BFLOAT16}) or log_totals.dtype != FLOAT32:
            raise TypeError(f"attention takes float32 or bfloat16, not {query.dtype}, {key.dtype} and {value.dtype}")
        (sequences, heads, queries, depth), (_, shared_heads, keys, _) = query.shape, key.shape
        fits = key.shape == value.shape == (sequences, shared_heads, keys, depth) and out.shape == query.shape
        if not fits or 0 in query.shape + key.shape or heads % shared_heads or not 2 <= depth <= MOST_DEPTH:
            raise ValueError(f"attention cannot take the shapes {query.shape}, {key.shape} and {value.shape}")

        def matrix(slot: int, shape: Shape | None = None) -> Matrix:
            view = arrays.views[slot]
            view = view.with_axis(0) if view is log_totals else view
            whole: Any = view.broadcast(shape or view.shape, self.array_names[slot])
            return Matrix(slot, view.dtype, whole.shape, whole.strides, view.alignment)

        q, k, target, v, totals = map(matrix, range(5))
        if not all(each.row_major for each in (q, k, v, target)) or any(view and view.negate for view in arrays.views):
            raise ValueError("attention needs plain arrays whose last axis is contiguous")
        shape = sequences, heads, queries, keys
        scores = Problem(q, k.transposed(), Matrix.dense(0, q.dtype, shape), FLOAT32, Expression.plain(FLOAT32))
        settings = self.scale, self.is_causal, heads // shared_heads
        attention = AttentionProblem(scores, v, target, totals, matrix(5, shape) if mask else None, *settings)
        return AttentionProduct(out, scores, attention=attention)

    def lower(self, program: Program, product: Product) -> None:
        from anygemm.generators.cpu.isa import CpuDevice
        from anygemm.generators.registry import host_kernels

        assert isinstance(product, AttentionProduct) and isinstance(program.home.device, CpuDevice)
        program.launch(host_kernels().attending(program.home.device, product.attention))
