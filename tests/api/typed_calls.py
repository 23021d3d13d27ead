"""A user's program, which test_types.py gives to mypy. It is never run.

Each `type: ignore` marks a call that mypy must report, because mypy also reports such a comment if it is not needed.
"""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm.torch import swap_linears

Result = NDArray[Any]


def numpy_gives_numpy(x: NDArray[np.float32], packed: ag.Packed, quantised: ag.Quantized) -> None:
    assert_type(ag.matmul(x, x), Result)
    assert_type(ag.matmul(x, packed, x, device="cpu", precision="tf32"), Result)
    assert_type(ag.matmul(x, quantised.T, out=None), Result)
    assert_type(ag.gemm(x, x, x, alpha=2, bias=x, activation="relu", reduce="max", out=x), Result)
    assert_type(ag.gemm(x, quantised.T, epilogue=lambda y, gate: y * gate, operands=(x,)), Result)
    assert_type(ag.grouped_matmul(x, packed, [1, 2], memory=1 << 20), Result)
    assert_type(ag.einsum("ij,jk", x, x, optimize="greedy"), Result)
    assert_type(ag.einsum(x, [..., 0], x, [0, 1]), Result)
    assert_type(ag.tensordot(x, x, 1, dtype=np.float64), Result)
    assert_type(ag.dot(x, quantised.T), Result)
    assert_type(ag.nearest(x, packed, k=3, metric="cosine"), tuple[Result, Result])
    assert_type(ag.distances(x), Result)
    assert_type(ag.distances(x, packed, metric="inner", out=x), Result)


def an_unknown_dtype_still_gives_numpy(x: NDArray[Any], y: NDArray[np.float32]) -> None:
    assert_type(ag.matmul(ag.matmul(y, y), x, out=x), Result)
    assert_type(ag.gemm(x, x, bias=x), Result)
    assert_type(ag.grouped_matmul(x, x, x), Result)
    assert_type(ag.einsum("ij,jk", x, x), Result)
    assert_type(ag.tensordot(x, x), Result)
    assert_type(ag.dot(x, x), Result)
    assert_type(ag.nearest(x, x), tuple[Result, Result])
    assert_type(ag.distances(x, x), Result)


def anything_else_gives_any(x: NDArray[np.float32], array: ag.Array, unknown: Any) -> None:
    assert_type(ag.matmul(array, array), Any)
    assert_type(ag.matmul(x, array), Any)
    assert_type(ag.matmul(x, x, array), Any)
    assert_type(ag.matmul(unknown, x), Any)
    assert_type(ag.matmul(x, unknown), Any)
    assert_type(ag.gemm([[1.0]], x, bias=x), Any)
    assert_type(ag.gemm(x, x, out=unknown), Any)
    assert_type(ag.grouped_matmul(array, array, [1]), Any)
    assert_type(ag.einsum("ij,jk", x, array), Any)
    assert_type(ag.einsum("ij,jk", x, unknown), Any)
    assert_type(ag.tensordot(array, x), Any)
    assert_type(ag.dot(2, x), Any)
    assert_type(ag.nearest(array, array), tuple[Any, Any])
    assert_type(ag.nearest(unknown, unknown)[0], Any)
    assert_type(ag.distances(array), Any)


def our_own_types(x: NDArray[Any], quantised: ag.Quantized) -> None:
    assert_type(ag.pack(x), ag.Packed)
    assert_type(ag.pack(quantised), ag.Quantized)
    assert_type(ag.to_device(x, "cpu"), ag.Array)
    assert_type(ag.to_device(quantised, ag.devices()[0]), ag.Quantized)
    assert_type(ag.quantize(x, "nf4"), ag.Quantized)


def wrong_names_are_reported(x: NDArray[np.float32], array: ag.Array, model: Any) -> None:
    ag.nearest(x, x, metric="taxicab")  # type: ignore[call-overload]
    ag.distances(array, metric="taxicab")  # type: ignore[call-overload]
    ag.gemm(x, x, reduce="mean")  # type: ignore[call-overload]
    ag.gemm(x, x, activation="tanh")  # type: ignore[call-overload]
    ag.plan(x, x, reduce="mean")  # type: ignore[arg-type]
    ag.matmul(x, x, precision="fast")  # type: ignore[call-overload]
    ag.matmul(x, x, devise="cpu")  # type: ignore[call-overload]
    ag.quantize(x, "int3")  # type: ignore[arg-type]
    swap_linears(model, weights="int3")  # type: ignore[arg-type]
