"""The operations that move tokens to their experts and back. Each is one auxiliary launch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from anygemm.call.operation import Operation
from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.normalise import CallArrays, Product
from anygemm.core.options import Options
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError

if TYPE_CHECKING:
    from anygemm.planning.program import Program


def _matrix(view: View, slot: int) -> Matrix:
    (rows, columns), (row, column) = view.shape, view.strides
    return Matrix(slot, view.dtype, (1, 1, rows, columns), (0, 0, row, column), view.alignment)


def _auxiliary(result: View, views: list[View | None]) -> Product:
    """Describes a launch that fills `result`. The problem's operands are the call's arrays, in their order."""
    if 0 in result.shape:
        return Product(result, None)
    read = tuple(_matrix(view, slot) for slot, view in enumerate(views) if view)
    target = Matrix.dense(OUT_SLOT, result.dtype, (1, 1, 1, *result.shape)[-4:])  # type: ignore[arg-type]
    return Product(result, replace(rewrite.copy(target, target), out=target, operands=read))


@dataclass(frozen=True)
class SortChoices(Operation):
    """Sorts the choices (tokens, top) by expert on a CUDA GPU. The result holds the lists of a `layer.Routes`."""

    experts: int
    array_names = ("top_k_index", "top_k_index", "out")
    rules = ()

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        tokens, top = arrays.views[0].shape
        return _auxiliary(View.dense(dtypes.INT32, (self.experts + 3 * tokens * top,)), list(arrays.views))

    def lower(self, program: Program, product: Product) -> None:
        from anygemm.generators.gpu import CudaDevice
        from anygemm.generators.tensor_core.routing import sorting

        if not isinstance(device := program.home.device, CudaDevice):
            raise UnsupportedError(f"a layer of experts runs on the CPU and on CUDA, and not on {device}")
        assert product.problem
        program.launch(sorting(device, product.problem.operands[0], self.experts, product.problem.out))


class SumRows(Operation):
    """Computes `(weights[..., None] * rows[picks]).sum(1)`, in the order of that axis. `weights` may be None."""

    array_names = ("rows", "picks", "out", "weights")
    rules = ()

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        rows, picks, *_ = arrays.views
        return _auxiliary(View.dense(rows.dtype, (picks.shape[0], rows.shape[1])), list(arrays.views))

    def lower(self, program: Program, product: Product) -> None:
        from anygemm.generators.registry import row_kernels

        assert product.problem
        device, (rows, picks, *others) = program.home.device, product.problem.operands
        weights = next(iter(others), None)
        program.launch(row_kernels(device).summing_rows(device, rows, picks, weights, product.problem.out))
