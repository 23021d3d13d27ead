"""Turns the views of a call's arrays into one `Problem`, by the rules of `numpy.matmul`.

The shapes are checked and broadcast, batch axes are merged or folded into M and N, and A and B change places if that
makes the result row-major. `normalise_matmul` does all of this. Other operations use its parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygemm.core import rewrite
from anygemm.core.axes import Axis, BatchLoop, in_result_order, two_longest
from anygemm.core.gate import Gate
from anygemm.core.matrix import Matrix, alignment_of
from anygemm.core.options import Options
from anygemm.core.problem import COLUMNS, QUANTISED_PRECISIONS, ROWS, Problem
from anygemm.core.promotion import Types, decide_types
from anygemm.core.slots import A_SLOT, B_SLOT, FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.core.views import Geometry, View
from anygemm.epilogue.formula import Formula
from anygemm.support import dtypes


class CallArrays(NamedTuple):
    """What an operation is told about the arrays of a call."""

    views: Sequence[Any]  # a `View` of A, B, the result and the other arrays. The result's is None without an `out`.
    slots: Sequence[int] = ()  # the slot of each array, if the slots are not simply 0, 1, 2 and so on
    has_float64: bool = True  # whether the device that holds the arrays has float64. If not, promotion avoids it.
    factors_coincide: bool = False  # whether A and B start at the same address

    def slot(self, position: int) -> int:
        """Returns the slot of the array at this position in `views`."""
        return self.slots[position] if self.slots else position


@dataclass(frozen=True)
class Product:
    """A call once it has been normalised: the layout of its result, and the problem that computes the result."""

    result: View
    problem: Problem | None  # None if the result is empty
    loops: tuple[BatchLoop, ...] = ()  # the batch axes beyond the problem's two, along which it must be repeated


def array_names(formula: Formula) -> tuple[str, ...]:
    """Returns the names that error messages give to the arrays of a product with this epilogue."""
    return ("a", "b", "out", *formula.operand_names)


def normalise_matmul(formula: Formula, options: Options, arrays: CallArrays, types: Types | None = None) -> Product:
    """Normalises the product `formula(a @ b)`.

    The types are decided here unless `types` is given, as it is when the product is one part of a larger computation.
    """
    checked = arrays._replace(views=checked_views(arrays.views, array_names(formula), options))
    product = unturned_matmul(formula, options, checked, types)
    return replace(product, problem=rewrite.upright(product.problem)) if product.problem else product


def unturned_matmul(formula: Formula, options: Options, arrays: CallArrays, types: Types | None = None) -> Product:
    """As `normalise_matmul`, for views that `checked_views` returned. A and B keep their places."""
    a, b, out, *operands = arrays.views
    types = types or decide_types(a, b, out, operands, formula, options.dtype, arrays.has_float64)
    geometry = Geometry.of(a.shape, b.shape, out.shape if out else None)
    result = out or View.dense(types.result, geometry.shape)
    return product_of(formula, options, arrays._replace(views=(a, b, result, *operands)), types, geometry)


def checked_views(views: Sequence[Any], names: Sequence[str], options: Options, takes_stack: bool = False) -> list[Any]:
    """Checks the views' encodings and that `out` is writable. Returns the views, with A's type on a quantised B."""
    for name, view in zip(names, views, strict=True):
        if view and view.encoding and name != "b":
            raise TypeError(f"{name} is {'quantised' if view.coded else 'packed'}, and only b may be")
    a, b, out, *others = views
    if b.coded:
        if len(b.shape) > 2 and not takes_stack:
            raise TypeError("b is a stack of quantised experts, which only grouped_matmul takes; b[e] is one matrix")
        if (dtype := dtypes.native(a.dtype)) not in dtypes.FLOATS or dtype in dtypes.FLOAT8S:
            raise TypeError(f"a has type {a.dtype}, and quantised weights take float16, bfloat16, float32 or float64")
        b = replace(b, dtype=dtype)
    elif options.precision in QUANTISED_PRECISIONS:
        raise ValueError(f"precision={options.precision!r} is for a b of quantised weights; see anygemm.quantize")
    check_writable(out)
    return [a, b, out, *others]


def check_writable(out: View | None) -> None:
    if out and not out.writable:
        raise ValueError("out is read-only")
    if out and out.may_overlap_itself:
        raise ValueError(f"out overlaps itself: it has shape {out.shape} and strides {out.strides}")


def product_of(
    formula: Formula, options: Options, arrays: CallArrays, types: Types, geometry: Geometry, kept: int | None = None
) -> Product:
    """Broadcasts checked views together, and makes a problem of them. A and B keep their places.

    The views must include the result's. `kept` is ROWS, COLUMNS or None, and names an axis into which no batch axis may
    be folded. A reduction uses it for the axis that it reduces.
    """
    a, b, result, *operands = arrays.views
    stretched = [geometry.like_result(*named) for named in zip(operands, formula.operand_names, strict=True)]
    if 0 in result.shape:
        return Product(result, None)
    views = [geometry.lhs(a), geometry.rhs(b), geometry.like_result(result, "out")]
    views += [stretched[number] for number in types.operands_read]
    positions = [A_SLOT, B_SLOT, OUT_SLOT, *(FIRST_OPERAND_SLOT + number for number in types.operands_read)]
    depth = 0 if formula.skips_product else geometry.k
    (lhs, rhs, target, *read), loops = _matrices(views, list(map(arrays.slot, positions)), depth, kept)
    is_gram = arrays.factors_coincide and not options.batch_invariant and rewrite.are_transposes(lhs, rhs, loops)
    if rhs.coded and not depth:  # with K = 0 no weight is read, so the kernel need not know of quantisation
        rhs = replace(rhs, encoding=None, strides=(0, 0, 0, 0))
    settings = options.precision, options.batch_invariant, is_gram
    problem = Problem(
        lhs, rhs, target, types.accumulator, types.epilogue, tuple(read), *settings, algebra=types.algebra
    )
    return Product(result, problem, loops)


def matrix_of(view: View, position: int, slot: int, shape: Any, strides: Any, hops: Sequence[int] = ()) -> Matrix:
    """Returns a `Matrix` with the given slot, shape and strides, and with the view's type and encoding.

    `position` is the matrix's index in `Problem.matrices`. `hops` are the strides by which batch loops move the
    matrix's address, and so they limit the alignment that it may claim.
    """
    conjugate = view.conjugate and position < OUT_SLOT and view.dtype.kind == "c"
    return Matrix(slot, view.dtype, shape, strides, alignment_of(view.alignment, *hops), 0, conjugate, view.encoding)


def _matrices(
    views: list[View], slots: list[int], depth: int, kept: int | None
) -> tuple[list[Matrix], tuple[BatchLoop, ...]]:
    """Turns views that have been broadcast together into matrices with two batch axes, and loops over any other axes.

    `depth` is K. No batch axis is folded into the axis `kept`.
    """
    *batch, rows, columns = map(Axis, views[OUT_SLOT].shape, zip(*(view.strides for view in views), strict=True))
    # A does not move along N, nor B along M. Their views hold their strides along K in those places, so clear them.
    rows = Axis(rows.size, (rows.strides[0], 0, *rows.strides[2:]))
    columns = Axis(columns.size, (0, *columns.strides[1:]))

    batch = in_result_order(batch)
    if kept != ROWS:
        rows = _folded(rows, batch, shared=B_SLOT)
    if kept != COLUMNS and views[B_SLOT].encoding is None:
        columns = _folded(columns, batch, shared=A_SLOT)
    looped, outer, inner = two_longest(batch, len(views))

    def matrix(index: int, view: View) -> Matrix:
        axes = [(axis.size, axis.strides[index]) for axis in (outer, inner, rows, columns)]
        if index == A_SLOT:
            axes[3] = depth, view.strides[-1]
        elif index == B_SLOT:
            axes[2] = depth, view.strides[-2]
        shape, strides = zip(*axes, strict=True)
        return matrix_of(view, index, slots[index], shape, strides, [axis.strides[index] for axis in looped])

    loops = tuple(BatchLoop(axis.size, dict(zip(slots, axis.strides, strict=True))) for axis in looped)
    return [matrix(index, view) for index, view in enumerate(views)], loops


def _folded(side: Axis, batch: list[Axis], shared: int) -> Axis:
    """Returns `side`, which is the M or the N axis, with batch axes folded into it. Removes those axes from `batch`.

    A batch axis can be folded if the matrix at position `shared` is broadcast along it, and if it continues `side` in
    memory. A batch of products with the same B thus becomes one taller product.
    """
    for axis in list(batch):
        if axis.strides[shared] == 0 and (side.size == 1 or axis.continues(side)):
            side = axis if side.size == 1 else Axis(side.size * axis.size, side.strides)
            batch.remove(axis)
    return side


def row_of(vector: View, slot: int) -> Matrix:
    """Returns a view that has one axis as a matrix of one row."""
    (count,), (stride,) = vector.shape, vector.strides
    return Matrix(slot, vector.dtype, (1, 1, 1, count), (0, 0, 0, stride * (count > 1)), vector.alignment)


def with_gate(product: Product, gate: Gate | None) -> Product:
    """Returns the product with its result gated, and so half as wide. The result must be a new, contiguous matrix."""
    if not gate:
        return product
    (m, n), dtype, problem = product.result.shape, product.result.dtype, product.problem
    if n % 2:
        raise ValueError(f"gated experts have a gate and an up projection of one size, and not {n} outputs in all")
    out = replace(Matrix.dense(OUT_SLOT, dtype, (1, 1, m, n // 2)), shape=(1, 1, m, n), gate=gate)
    return Product(View.dense(dtype, (m, n // 2)), problem and replace(problem, out=out))


def factors_of_copy(target: View) -> tuple[View, View]:
    """Returns the empty A and B for a copy to `target`. A copy is a product with K = 0 and the epilogue `COPY`."""
    dtype = dtypes.native(target.dtype)
    return View.dense(dtype, (*target.shape[:-1], 0)), View.dense(dtype, (0, *target.shape[-1:]))
