"""This peer calls cuBLASLt, with one route for each algorithm that the library's heuristic offers.

The numeric constants are from cublasLt.h and the headers that it includes.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, cast

import numpy as np

from anygemm.generators.family import Device
from anygemm.profiler.cases import OperandFormat
from anygemm.profiler.cuda import CudaPool
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import Route
from anygemm.runtimes.cuda.runtime import CudaRuntime
from anygemm.runtimes.runtime import Memory, Runtime
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError

_CANDIDATES = 16  # the most algorithms to ask the heuristic for
_WORKSPACE = 128 << 20  # bytes

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "complex64": 4, "complex128": 5, "uint8": 8}
_TYPES |= {"int32": 10, "bfloat16": 14, "float8_e4m3fn": 28, "float8_e5m2": 29}
_COMPUTE_TYPES = {"float32": 68, "complex64": 68, "float64": 70, "complex128": 70, "int32": 72, "tf32": 77}
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER, _BIAS_TYPE = 3, 4, 7, 8, 26
_BATCH_COUNT, _BATCH_STRIDE, _MAX_WORKSPACE = 5, 6, 1
_NO_EPILOGUE, _BIAS = 1, 4
_ACTIVATIONS = {None: 0, "relu": 2, "gelu": 32, "gelu_tanh": 32}  # cuBLASLt has only the tanh form of GELU


class _Candidate(ctypes.Structure):
    """Mirrors cublasLtMatmulHeuristicResult_t."""

    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("status", c_int), ("rest", c_int * 5))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise UnsupportedError(f"cuBLASLt refuses it ({_library().cublasLtGetStatusName(status).decode()})")


def absence(device: Device) -> str | None:
    try:
        _library()
    except (OSError, RuntimeError):
        return "cuBLASLt was not found; install nvidia-cublas"
    return None


class _Object:
    """A cuBLASLt handle or descriptor, which is destroyed when the last reference to it goes."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _session(runtime: Runtime) -> tuple[_Object, _Object, Memory]:
    """Returns the library handle, the heuristic's preferences and the workspace, which all cases share."""
    preference = _Object("MatmulPreference")
    preference.set(_MAX_WORKSPACE, c_uint64(_WORKSPACE))
    return _Object(""), preference, runtime.allocate(_WORKSPACE, runtime.stream)


def _layout(pool: CudaPool, order: str, batch: int) -> _Object:
    """Describes a pool's matrix to cuBLASLt, which is column-major and so sees a row-major matrix as its transpose."""
    if pool.dtype.name not in _TYPES:
        raise UnsupportedError(f"cuBLASLt has no {pool.dtype.name} product")
    sizes = map(c_uint64, pool.shape[-2:] if order == "col" else pool.shape[:-3:-1])
    layout = _Object("MatrixLayout", _TYPES[pool.dtype.name], *sizes, c_int64(pool.leading_dimension(order)))
    if batch > 1:
        layout.set(_BATCH_COUNT, c_int(batch))
        layout.set(_BATCH_STRIDE, c_int64(pool.batch_step))
    return layout


def _operation(
    operands: Operands, first: OperandFormat, second: OperandFormat
) -> tuple[_Object, list[ctypes.Array[Any]]]:
    """Returns the operation's descriptor, and alpha and beta in the type that cuBLASLt expects."""
    case, out = operands.case, operands.case.c
    scale = dtypes.working(out.dtype)
    if case.activation not in _ACTIVATIONS or (case.bias and out.layout == "col"):
        raise UnsupportedError("cuBLASLt has no such epilogue")
    if scale.name not in _COMPUTE_TYPES or (scale == dtypes.INT32 and (case.alpha % 1 or case.beta % 1)):
        raise UnsupportedError(f"cuBLASLt has no such {out.dtype.name} result")
    compute = "tf32" if case.precision == "tf32" and first.dtype == dtypes.FLOAT32 else scale.name
    operation = _Object("MatmulDesc", _COMPUTE_TYPES[compute], _TYPES[scale.name])
    operation.set(_TRANSPOSE_A, c_int(first.layout != out.layout))
    operation.set(_TRANSPOSE_B, c_int(second.layout != out.layout))
    operation.set(_EPILOGUE, c_int(_ACTIVATIONS[case.activation] | _BIAS * case.bias or _NO_EPILOGUE))
    if case.bias:
        operation.set(_BIAS_POINTER, c_void_p(cast(CudaPool, operands.addends["bias"]).address(0)))
        if first.dtype in dtypes.FLOAT8S:
            operation.set(_BIAS_TYPE, c_int(_TYPES[out.dtype.name]))
    return operation, [ctypes.create_string_buffer(np.array(each, scale).tobytes()) for each in (case.alpha, case.beta)]


def routes(operands: Operands) -> list[Route]:
    runtime, pools = cast(CudaRuntime, operands.runtime), cast(dict[str, CudaPool], operands.pools)
    out, c = pools["out"], pools.get("c", pools["out"])
    # cuBLASLt is column-major, so a row-major result is computed as D.T = B.T @ A.T, with the operands swapped.
    case, names = operands.case, "ba" if operands.case.c.layout == "row" else "ab"
    (first, second), formats = (pools[name] for name in names), [getattr(case, name) for name in names + "cc"]
    layouts = [
        _layout(pool, each.layout, case.batch) for pool, each in zip((first, second, c, out), formats, strict=True)
    ]
    operation, (alpha, beta) = _operation(operands, *formats[:2])
    candidates, found = (_Candidate * _CANDIDATES)(), c_int()
    with runtime.context:
        handle, preference, workspace = _session(runtime)
        _call("MatmulAlgoGetHeuristic", handle, operation, *layouts, preference, _CANDIDATES, candidates, byref(found))
    if not found.value:
        raise UnsupportedError("cuBLASLt has no algorithm for it")
    ending = (c_void_p(workspace.address), c_size_t(_WORKSPACE), c_void_p(runtime.stream))

    def multiply(candidate: _Candidate, turn: int) -> None:
        x, y, addend, result = (
            (c_void_p(pool.address(turn)), layout)
            for pool, layout in zip((first, second, c, out), layouts, strict=True)
        )
        with runtime.context:
            _call("Matmul", handle, operation, alpha, *x, *y, beta, *addend, *result, byref(candidate), *ending)

    usable = [candidate for candidate in candidates[: found.value] if candidate.status == 0]
    return [Route(f"heuristic {rank}", functools.partial(multiply, each)) for rank, each in enumerate(usable)]
