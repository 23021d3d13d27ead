"""Sorts the arguments of the public functions into a recipe, arrays and scalars."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm import interop
from anygemm.interop.array import upload
from anygemm.problem import dtypes
from anygemm.problem.formula import Formula
from anygemm.problem.tracing import ACTIVATIONS, gemm_formula

_terms = operator.itemgetter("alpha", "scale_a", "scale_b", "beta", "c", "bias")
# A linear layer's formulas, made ahead: recording one would take longer than a small layer's product.
_LAYERS = {name: gemm_formula(1, None, None, 1, None, [], name, None, ())[0] for name in (None, *ACTIVATIONS)}


def single_out(out: Any) -> Any:
    """NumPy also takes `out` as a tuple of one."""
    return out[0] if type(out) is tuple and len(out) == 1 else out


def _as_number(value: Any, name: str) -> Any:
    """A host array of no dimensions is a number, which may go with operands on any device."""
    if getattr(value, "ndim", 1) != 0 or isinstance(value, np.generic) or interop.is_lazy(value):
        return value
    array = interop.native(value, name)
    return interop.to_numpy(array)[()] if interop.adapter_of(array).runtime(array).device.kind == "cpu" else value


def epilogue_arguments(
    named: dict[str, Any],
    activation: str | None,
    epilogue: Callable[..., Any] | None,
    operands: Sequence[Any],
    keep_arrays: bool = False,
) -> tuple[Formula, list[Any], list[Any]]:
    """`named` holds gemm's alpha, scale_a, scale_b, beta, c and bias. A plan keeps arrays, to be given them anew."""
    alpha, scale_a, scale_b, beta, c, bias = _terms(named)
    is_layer = scale_a is scale_b is c is epilogue is None and type(alpha) is type(beta) is int and alpha == 1
    if (
        is_layer
        and type(operands) is tuple
        and not operands
        and getattr(bias, "ndim", 0) > 0
        and activation in (None, *ACTIVATIONS)
    ):
        return _LAYERS[activation], [bias], []
    if not isinstance(operands, tuple | list):
        raise TypeError(f"operands must be a tuple of arrays, not a {type(operands).__name__}; write operands=(x,)")
    if alpha is None or beta is None:
        raise TypeError(f"{'alpha' if alpha is None else 'beta'} is None, and must be a number")
    if operands and any(operand is None for operand in operands):
        raise TypeError("one of the operands is None; each must be a number or an array")
    if not keep_arrays:
        for name, value in named.items():
            if value is not None and type(value) is not int:
                named[name] = _as_number(value, name)
        operands = operands and [_as_number(operand, "operands") for operand in operands]
    return gemm_formula(**named, activation=activation, epilogue=epilogue, operands=operands)


def checked_offsets(offsets: Any, a: Any) -> Any:
    """Offsets on the host are checked and sent to where `a` is. Those on a GPU cannot be read without waiting."""
    array = interop.native(offsets, "offsets")
    if interop.adapter_of(array).runtime(array).device.kind != "cpu":
        return offsets
    ends = interop.to_numpy(array)
    if ends.size and ends.dtype.kind not in "iu":
        raise TypeError(f"offsets must be integers, not {ends.dtype}")
    if ends.ndim != 1:
        raise ValueError(f"offsets must have one dimension, but has shape {ends.shape}")
    if interop.is_lazy(a):
        raise TypeError("grouped_matmul does not take Dask arrays; compute them first")
    lhs = interop.native(a, "a")
    rows = (*interop.adapter_of(lhs).view(lhs).shape, 0)[0]
    if ends.size and (ends[0] < 0 or (ends[1:] < ends[:-1]).any()):
        raise ValueError(f"offsets are the groups' ends, so they start at 0 or more and never decrease: {ends}")
    if ends.size and ends[-1] > rows:
        raise ValueError(f"the last of the offsets, {ends[-1]}, passes the {rows} rows of a")
    ends = ends.astype(dtypes.INT32 if rows < 2**31 else dtypes.INT64)
    home = interop.adapter_of(lhs).runtime(lhs)
    return ends if home.device.kind == "cpu" else upload(home, ends)
