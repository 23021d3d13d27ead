"""Decides whether to take one of NumPy's calls, and runs a taken call so that its result matches NumPy's.

NumPy's rules for types, layouts and errors are not copied here. Instead NumPy runs a *miniature* of the call, on tiny
slices of the operands, and its result or error shows what the whole call would give.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm.api.einsum import dot, einsum
from anygemm.api.matmul import matmul
from anygemm.call import in_numpy
from anygemm.core.views import Shape
from anygemm.ops.einsum.subscripts import from_lists, in_letters, of_tensordot, parse
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.takeover import blas, rules
from anygemm.takeover.ranges import MagnitudeBounds, is_finite_product
from anygemm.takeover.rules import Extent
from anygemm.takeover.tally import Ruling

# NumPy's own functions whose calls are intercepted, by name.
FUNCTIONS: dict[str, Any] = {
    "matmul": in_numpy.MATMUL,
    "dot": np._core.multiarray.dot,  # type: ignore[attr-defined]
    "inner": np._core.multiarray.inner,  # type: ignore[attr-defined]
    "einsum": in_numpy.EINSUM,
}
_KEYWORDS = {"dtype", "optimize", "order", "casting", "subok"}  # a call with any other keyword but `out` is left
_BUILT_IN = {dtype for dtype in dtypes.ALL if dtype.isbuiltin == 1}  # the types of ours that NumPy itself defines
_ERRORS = (ValueError, TypeError)  # a call that raises one of these is left, so that NumPy raises its own error
# The most memory for one intermediate of an einsum, beyond which the einsum is cut into blocks. NumPy's plain loop has
# no intermediates, so the program does not expect large ones.
_INTERMEDIATE_BYTES = 12 << 20


class NumpyCall(NamedTuple):
    """The arguments of one call of a function in `FUNCTIONS`."""

    name: str
    subscripts: Any  # an einsum's subscripts, as a string; None for the other functions
    operands: Sequence[Any]
    out: Any
    keywords: dict[str, Any]

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> "NumpyCall":
        """Sorts the arguments that NumPy was given. This removes `out` from `keywords`."""
        out = keywords.pop("out", None)
        if name == "einsum" and arguments:
            is_spelled = type(arguments[0]) is str
            subscripts, operands = (arguments[0], arguments[1:]) if is_spelled else _numbered(arguments)
            return cls(name, subscripts, operands, out, keywords)
        if len(arguments) == 3 and out is None and name != "inner":
            *arguments, out = arguments
        return cls(name, None, arguments, out, keywords)

    @property
    def optimises(self) -> bool:
        """Whether the call is an einsum with `optimize`, which NumPy runs as a series of pairwise products."""
        return self.keywords.get("optimize", False) is not False

    @property
    def signals(self) -> bool:
        """Whether NumPy would signal floating-point errors. The plain loop of its `einsum` never does."""
        return self.name != "einsum" or self.optimises

    def by_numpy(self, operands: Sequence[Any], **keywords: Any) -> Any:
        """Has NumPy run the call on other operands, without `out`, and with `keywords` overriding the call's own."""
        first = () if self.subscripts is None else (self.subscripts,)
        return FUNCTIONS[self.name](*first, *operands, **self.keywords | keywords)


def _numbered(arguments: Sequence[Any]) -> tuple[str | None, Sequence[Any]]:
    """Returns the subscripts and operands of `einsum(a, [0, 1], b, [1, 2])`, or (None, ()) if the lists are invalid."""
    try:
        subscripts, operands = from_lists(arguments)
        return in_letters(subscripts), operands
    except _ERRORS:
        return None, ()


class Result(NamedTuple):
    """Describes the result that NumPy would return for a call, and the sums that make it."""

    dtype: DType
    stored_shape: Shape  # the result's shape, with its axes in the order in which they lie in memory
    axes: Sequence[int] | None  # the permutation that turns `stored_shape` into the result's; None if it is in C order
    is_scalar: bool  # whether NumPy returns a scalar and not an array
    terms: int  # the number of terms in each sum
    is_reordered: bool  # whether anygemm would do some sums before the last multiplication, in an order of its own
    replaces_blas: bool = False  # whether NumPy would have run the call on OpenBLAS's threads

    def new(self) -> Any:
        """Allocates an uninitialised result with NumPy's layout."""
        stored = np.empty(self.stored_shape, self.dtype)
        return stored if self.axes is None else stored.transpose(self.axes)


def decide(call: NumpyCall) -> tuple[Ruling, Result | None]:
    """Returns the ruling on a call and, if the call is taken, a description of its result.

    The answer depends only on what the gate's call hash covers, so it can be cached. The exception is an einsum that
    has lists among its arguments.
    """
    if not call.operands or any(type(each) is not np.ndarray for each in (*call.operands, *_given(call.out))):
        return Ruling(False, "not all plain arrays"), None
    if not _BUILT_IN.issuperset(each.dtype for each in call.operands) or not _KEYWORDS.issuperset(call.keywords):
        return rules.UNUSUAL, None
    dtype, order = call.keywords.get("dtype"), call.keywords.get("order", "K")
    if not isinstance(dtype, (type, str, np.dtype, type(None))) or order not in ("K", "C", "F"):
        return rules.UNUSUAL, None
    try:
        ruling = _by_rule(call)
        result = _predict_result(call) if ruling.is_taken else None
    except _ERRORS:
        return rules.UNUSUAL, None
    if not result:
        return rules.UNUSUAL if ruling.is_taken else ruling, None
    return ruling, result._replace(replaces_blas=ruling == rules.THIN_FLOAT)


def _given(out: Any) -> tuple[Any, ...]:
    return () if out is None else (out,)


def _by_rule(call: NumpyCall) -> Ruling:
    """Works out the call's type and sizes, and puts them to the rule for its function."""
    shapes, asked = [each.shape for each in call.operands], call.keywords.get("dtype")
    dtype = np.result_type(*call.operands) if asked is None else np.dtype(asked)
    if dtype not in _BUILT_IN:
        return rules.UNUSUAL
    if not all(each.size for each in call.operands):
        return rules.TOO_SMALL
    if call.optimises and any(each.dtype != dtype for each in call.operands):
        return rules.MIXED_TYPES
    if call.name == "einsum":
        return rules.numpy_einsum(parse(call.subscripts, shapes), shapes, dtype, call.optimises)
    a, b = shapes
    if not (a and b):
        return rules.TOO_SMALL
    if call.name != "matmul":
        extent = Extent(1, math.prod(a[:-1]), math.prod(b) // a[-1], a[-1])
        return rules.numpy_dot(extent, dtype, max(len(a), len(b)))
    count = math.prod(np.broadcast_shapes(a[:-2], b[:-2]))
    extent = Extent(count, math.prod(a[-2:-1]), b[-1] if len(b) > 1 else 1, a[-1])
    return rules.numpy_matmul(extent, dtype, has_one_b=math.prod(b[:-2]) == 1)


def _predict_result(call: NumpyCall) -> Result | None:
    """Predicts NumPy's result by running a miniature. Returns None if the call's casts or its `out` are unusual.

    The miniature replaces each size with its rank among 0, 1 and the call's sizes. So it keeps the strides, which sizes
    are 1, and which are equal to or larger than others. Each rank in its result maps back to a real size.
    """
    sizes = sorted({0, 1}.union(*(each.shape for each in call.operands)))
    miniatures = [each[(*(slice(sizes.index(size)) for size in each.shape), ...)] for each in call.operands]
    fixed = {}
    if call.optimises:  # the miniature must contract in the order that NumPy would choose for the real sizes
        fixed["optimize"] = np.einsum_path(call.subscripts, *call.operands, optimize=call.keywords["optimize"])[0]
    with np.errstate(all="ignore"):
        model = call.by_numpy(miniatures, **fixed)
    if not all(np.can_cast(each.dtype, model.dtype) for each in call.operands):
        return None
    shape, out = tuple(sizes[size] for size in model.shape), call.out
    if out is not None and not (out.dtype == model.dtype and out.shape == shape and out.flags.c_contiguous):
        return None
    order = sorted(range(model.ndim), key=lambda axis: (-model.strides[axis], shape[axis] == 1))
    axes = None if order == sorted(order) else [order.index(axis) for axis in range(model.ndim)]
    return Result(model.dtype, tuple(shape[axis] for axis in order), axes, isinstance(model, np.generic), *_sums(call))


def _sums(call: NumpyCall) -> tuple[int, bool]:
    """Returns `Result.terms` and `Result.is_reordered` for a call."""
    if call.name != "einsum":
        return call.operands[0].shape[-1], False
    terms, output, sizes = parse(call.subscripts, [each.shape for each in call.operands])
    summed = [index for index in sizes if index not in output]
    is_reordered = len(terms) > 2 or any(index not in term for index in summed for term in terms)
    return math.prod(sizes[index] for index in summed), is_reordered


def multiply(call: NumpyCall, result: Result) -> tuple[Any, Ruling | None]:
    """Runs a taken call. Returns (product, None), or (None, ruling) if NumPy has to run the call after all."""
    if call.out is not None and any(np.may_share_memory(call.out, each) for each in call.operands):
        return None, rules.UNUSUAL
    if call.out is not None and not call.out.flags.aligned:
        return None, rules.UNUSUAL
    if call.signals and np.geterr()["under"] != "ignore":  # an underflow cannot be detected from the result
        return None, rules.UNUSUAL
    try:
        if result.is_reordered and _order_matters(call, result):
            return None, rules.EXTREME_VALUES
        out = result.new() if call.out is None else call.out
        (_in_place_of_blas if result.replaces_blas else _MULTIPLIERS[call.name])(call, out)
        if call.signals and not is_finite_product(out, call.operands, result.terms) and _may_signal(call, result, out):
            return None, rules.REPEATED
    except (*_ERRORS, MemoryError):
        return None, rules.UNUSUAL
    return out[()] if result.is_scalar and call.out is None else out, None


def _order_matters(call: NumpyCall, result: Result) -> bool:
    """Whether one order of an einsum's products might overflow or underflow where another does not."""
    if dtypes.is_exact(result.dtype):
        return False
    # Our intermediates, and the terms of NumPy's plain loop, are never narrower than float32.
    dtype = result.dtype if call.optimises else dtypes.working(result.dtype)
    bounds = MagnitudeBounds.of(call.operands, result.dtype)
    return bounds.may_overflow(dtype, result.terms) or bounds.may_underflow(dtype)


def _may_signal(call: NumpyCall, result: Result, out: Any) -> bool:
    """Whether NumPy might warn or raise for a call whose result is not finite.

    NumPy signals nothing if the only cause is a quiet NaN in an operand.
    """
    if (modes := np.geterr())["over"] == modes["invalid"] == "ignore":
        return False
    if np.isinf(out).any():
        return True
    return MagnitudeBounds.of(call.operands, out.dtype).may_overflow(dtypes.working(out.dtype), result.terms)


def _einsum(call: NumpyCall, out: Any) -> None:
    limit = _INTERMEDIATE_BYTES // dtypes.working(out.dtype).itemsize
    if call.optimises:  # NumPy then allows itself intermediates as large as its largest array
        limit = max(limit, out.size, *(each.size for each in call.operands))
    einsum(call.subscripts, *call.operands, out=out, optimize=("auto", limit))


def _inner(call: NumpyCall, out: Any) -> None:
    a, b = call.operands
    if b.ndim <= 2:
        matmul(a, b.T, out)
    else:
        einsum(of_tensordot(a.shape, b.shape, (-1, -1)), a, b, out=out)


def _in_place_of_blas(call: NumpyCall, out: Any) -> None:
    a, b = call.operands
    blas.multiply(a, b.T if call.name == "inner" else b, out)


_MULTIPLIERS: dict[str, Callable[[NumpyCall, Any], Any]] = {
    "matmul": lambda call, out: matmul(call.operands[0], call.operands[1], out),
    "dot": lambda call, out: dot(call.operands[0], call.operands[1], out),
    "inner": _inner,
    "einsum": _einsum,
}
