"""The element types that anygemm supports. All are NumPy dtypes, with ml_dtypes supplying bfloat16 and float8."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT8_E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

INTEGERS = (INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64)
FLOAT8S = (FLOAT8_E4M3, FLOAT8_E5M2)
FLOATS = (*FLOAT8S, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
COMPLEXES = (COMPLEX64, COMPLEX128)
ALL = (BOOL, *INTEGERS, *FLOATS, *COMPLEXES)
BY_NAME = {dtype.name: dtype for dtype in ALL}


def native(dtype: DType) -> DType:
    """Returns the same type in the host's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_exact(dtype: DType) -> bool:
    """Whether the type is an integer or bool."""
    return dtype.kind in "biu"


def rank(dtype: DType) -> int:
    """Returns the kind of number, in the order of promotion: 0 for bool, 1 for integer, 2 for real, 3 for complex."""
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


def working(dtype: DType) -> DType:
    """Returns the *working type*, in which a stored value is held for arithmetic: bool, or at least 32 bits wide."""
    if dtype.itemsize >= 4 or dtype == BOOL:
        return native(dtype)
    return INT32 if is_exact(dtype) else FLOAT32


def part_of(dtype: DType) -> DType:
    """Returns the type of a complex type's real and imaginary parts. Any other type is returned unchanged."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def promote(first: DType, second: DType) -> DType:
    """Promotes two types as NumPy does, extended to bfloat16 and float8. float8 counts as bfloat16."""
    first, second = (BFLOAT16 if dtype in FLOAT8S else native(dtype) for dtype in (first, second))
    if BFLOAT16 not in (first, second):
        return np.promote_types(first, second)
    other = second if first == BFLOAT16 else first
    return BFLOAT16 if other == BFLOAT16 or other.itemsize == 1 else np.promote_types(FLOAT32, other)


def require_number(dtype: DType, name: str) -> None:
    if native(dtype) not in ALL:
        raise TypeError(f"{name} has type {dtype}, which is not one of the numbers {', '.join(BY_NAME)}")


def parse(spelling: Any) -> DType:
    """Returns the NumPy dtype for a NumPy, PyTorch, CuPy or JAX dtype, or for the name of one."""
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    try:
        return native(np.dtype(spelling))
    except TypeError:
        raise TypeError(f"dtype {spelling!r} is not a type; choose from {', '.join(BY_NAME)}") from None
