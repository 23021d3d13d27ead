"""One product of an einsum, as an operation. `pairwise.py` runs a whole einsum as a series of these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from anygemm.call.operation import Operation
from anygemm.core.axes import Axis
from anygemm.core.normalise import (
    CallArrays,
    Product,
    checked_views,
    matrix_of,
)
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.promotion import decide_types
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN
from anygemm.ops.einsum.subscripts import Indices, broadcast_sizes

if TYPE_CHECKING:
    from anygemm.planning.program import Program
    from anygemm.planning.rules import Rule


@dataclass(frozen=True)
class Einsum(Operation):
    """The product of two arrays whose axes are matched by `indices`. The caller has checked that their sizes agree."""

    indices: Indices
    array_names = ("a", "b", "out")

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        """Describes the product as a `Contraction`, with one axis for each index whose size is not 1.

        An array that lacks an index has stride 0 along that axis. An array that repeats an index has the sum of the
        repeats' strides, which walks along its diagonal.
        """
        from anygemm.ops.einsum.contraction import ContractedProduct, Contraction

        a, b, out = checked_views(arrays.views, self.array_names, options)
        indices, terms = self.indices, (self.indices.a, self.indices.b or "", self.indices.out)
        if b.encoding:
            raise TypeError("a packed or quantised array can only be the b of matmul, gemm or dot")
        sizes = broadcast_sizes(terms[0] + terms[1], a.shape + b.shape)
        summed = [index for index in reversed(sizes) if index not in indices.out and sizes[index] != 1]
        depth = math.prod(sizes[index] for index in summed)
        types = decide_types(replace(a, shape=(depth,)), b, out, (), PLAIN, options.dtype, arrays.has_float64)
        result = out or View.dense(types.result, tuple(sizes[index] for index in indices.out))
        if 0 in result.shape:
            return Product(result, None)

        def axis(index: str) -> Axis:
            found = (zip(term, view.shape, view.strides, strict=True) for term, view in zip(terms, views, strict=True))
            strides = (sum(stride for name, size, stride in each if name == index and size > 1) for each in found)
            return Axis(
                sizes[index], tuple(stride * bool(depth or at == OUT_SLOT) for at, stride in enumerate(strides))
            )

        views, shapes = (a, b, result), ((1, 1, 1, min(depth, 1)), (1, 1, min(depth, 1), 1), (1, 1, 1, 1))
        lhs, rhs, target = map(matrix_of, views, range(3), map(arrays.slot, range(3)), shapes, [(0, 0, 0, 0)] * 3)
        settings = options.precision, options.batch_invariant, arrays.factors_coincide and not options.batch_invariant
        outline = Problem(lhs, rhs, target, types.accumulator, types.epilogue, (), *settings, is_contraction=True)
        kept = tuple(axis(index) for index in indices.out if sizes[index] > 1)
        contraction = Contraction(outline, kept, tuple(map(axis, summed)) if depth else ())
        is_copy = indices.b is None and depth == 1
        return ContractedProduct(
            result, outline, contraction=contraction.elementwise(factors=1) if is_copy else contraction
        )

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.rules import RULES

        return RULES

    def lower(self, program: Program, product: Product) -> None:
        from anygemm.ops.einsum import contraction, lowering

        assert isinstance(product, contraction.ContractedProduct)
        lowering.lower(program, product.contraction)

    def describe(self, product: Product) -> list[str]:
        return [f"indices: {self.indices}"]  # the lowering adds a note on the problem that it arranges
