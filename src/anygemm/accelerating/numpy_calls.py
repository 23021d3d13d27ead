"""Decides who runs one of NumPy's calls, and runs it so that the result is what NumPy's would have been.

NumPy's rules for types, layouts and errors are not copied here. It is given a miniature of the call, and shows them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm import api, contractions
from anygemm.accelerating import rules
from anygemm.accelerating.rules import Extent
from anygemm.accelerating.tally import Ruling
from anygemm.planning import fallback
from anygemm.problem import dtypes
from anygemm.problem.dtypes import DType
from anygemm.problem.subscripts import from_lists, in_letters, of_tensordot, parse
from anygemm.problem.views import Shape

FUNCTIONS: dict[str, Any] = {
    "matmul": fallback.MATMUL,
    "dot": np._core.multiarray.dot,  # type: ignore[attr-defined]
    "inner": np._core.multiarray.inner,  # type: ignore[attr-defined]
    "einsum": fallback.EINSUM,
}
_KEYWORDS = {"dtype", "optimize", "order", "casting", "subok"}
_BUILT_IN = {dtype for dtype in dtypes.ALL if dtype.isbuiltin == 1}
_ERRORS = (ValueError, TypeError)


class Call(NamedTuple):
    name: str
    subscripts: Any  # of an einsum
    operands: Sequence[Any]
    out: Any
    keywords: dict[str, Any]

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> "Call":
        """`keywords` loses its `out`."""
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
        return self.keywords.get("optimize", False) is not False

    def by_numpy(self, operands: Sequence[Any], **keywords: Any) -> Any:
        first = () if self.subscripts is None else (self.subscripts,)
        return FUNCTIONS[self.name](*first, *operands, **self.keywords | keywords)


def _numbered(arguments: Sequence[Any]) -> tuple[str | None, Sequence[Any]]:
    try:
        subscripts, operands = from_lists(arguments)
        return in_letters(subscripts), operands
    except _ERRORS:
        return None, ()


class Result(NamedTuple):
    """As NumPy would make it."""

    dtype: DType
    stored_shape: Shape  # in the order of memory
    axes: Sequence[int] | None  # which transpose that into the result
    is_scalar: bool

    def new(self) -> Any:
        stored = np.empty(self.stored_shape, self.dtype)
        return stored if self.axes is None else stored.transpose(self.axes)


def decide(call: Call) -> tuple[Ruling, Result | None]:
    """It depends on no more than the gate's ticket holds, unless the call is an einsum with lists."""
    if not call.operands or any(type(each) is not np.ndarray for each in (*call.operands, *_given(call.out))):
        return Ruling(False, "not all plain arrays"), None
    if not _BUILT_IN.issuperset(each.dtype for each in call.operands) or not _KEYWORDS.issuperset(call.keywords):
        return rules.UNUSUAL, None
    dtype, order = call.keywords.get("dtype"), call.keywords.get("order", "K")
    if not isinstance(dtype, (type, str, np.dtype, type(None))) or order not in ("K", "C", "F"):
        return rules.UNUSUAL, None
    try:
        ruling = _by_rule(call)
        result = _foreseen(call) if ruling.is_taken else None
    except _ERRORS:
        return rules.UNUSUAL, None
    return (ruling, result) if result or not ruling.is_taken else (rules.UNUSUAL, None)


def _given(out: Any) -> tuple[Any, ...]:
    return () if out is None else (out,)


def _by_rule(call: Call) -> Ruling:
    shapes, asked = [each.shape for each in call.operands], call.keywords.get("dtype")
    dtype = np.result_type(*call.operands) if asked is None else np.dtype(asked)
    if dtype not in _BUILT_IN:
        return rules.UNUSUAL
    if call.name == "einsum":
        return rules.numpy_einsum(parse(call.subscripts, shapes), shapes, dtype, call.optimises)
    a, b = shapes
    if not (a and b and a[-1]):
        return rules.TOO_SMALL
    if call.name != "matmul":
        extent = Extent(1, math.prod(a[:-1]), math.prod(b) // a[-1], a[-1])
        return rules.numpy_dot(extent, dtype, max(len(a), len(b)))
    count = math.prod(np.broadcast_shapes(a[:-2], b[:-2]))
    extent = Extent(count, math.prod(a[-2:-1]), b[-1] if len(b) > 1 else 1, a[-1])
    return rules.numpy_matmul(extent, dtype, has_one_b=math.prod(b[:-2]) == 1)


def _foreseen(call: Call) -> Result | None:
    """The miniature keeps the strides, and which sizes are 1, equal or larger."""
    sizes = sorted({0, 1}.union(*(each.shape for each in call.operands)))
    miniatures = [each[(*(slice(sizes.index(size)) for size in each.shape), ...)] for each in call.operands]
    fixed = {}
    if call.optimises:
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
    return Result(model.dtype, tuple(shape[axis] for axis in order), axes, isinstance(model, np.generic))


def multiply(call: Call, result: Result) -> Any:
    """None if the call has to go to NumPy after all."""
    if call.out is not None and any(np.may_share_memory(call.out, each) for each in call.operands):
        return None
    if call.name != "einsum" and np.geterr()["under"] != "ignore":  # no result shows an underflow
        return None
    try:
        out = result.new() if call.out is None else call.out
        _MULTIPLIERS[call.name](call, out)
    except (*_ERRORS, MemoryError):
        return None
    if call.name != "einsum" and not _is_finite(out):
        _signal_errors(call, out)
    return out[()] if result.is_scalar and call.out is None else out


def _inner(call: Call, out: Any) -> None:
    a, b = call.operands
    if b.ndim <= 2:
        api.matmul(a, b.T, out)
    else:
        contractions.einsum(of_tensordot(a.shape, b.shape, (-1, -1)), a, b, out=out)


_MULTIPLIERS: dict[str, Callable[[Call, Any], Any]] = {
    "matmul": lambda call, out: api.matmul(call.operands[0], call.operands[1], out),
    "dot": lambda call, out: contractions.dot(call.operands[0], call.operands[1], out),
    "inner": _inner,
    "einsum": lambda call, out: contractions.einsum(call.subscripts, *call.operands, out=out),
}


def _is_finite(array: Any) -> bool:
    if dtypes.is_exact(array.dtype):
        return True
    if array.dtype == dtypes.FLOAT16:  # NumPy has no vector code for it
        return array.view(np.int16).max() < 0x7C00 and array.view(np.uint16).max() < 0xFC00
    return bool(np.isfinite(array).all())


def _signal_errors(call: Call, out: Any) -> None:
    """Has NumPy warn, or raise, as its `errstate` says: it is given a product with the same fault."""
    largest = np.finfo(out.dtype).max
    faults = [(largest, largest)] * all(map(_is_finite, call.operands))
    faults += [(np.inf, 0)] * bool(np.isnan(out).any() and not any(np.isnan(each).any() for each in call.operands))
    for factors in faults:
        FUNCTIONS[call.name](*(np.full((2, 2), factor, out.dtype) for factor in factors))
