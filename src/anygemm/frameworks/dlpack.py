"""Reads and creates DLPack capsules, the standard by which array libraries share memory.

The structures and the numeric codes here are those of dlpack.h.
"""

import ctypes
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from anygemm.core.matrix import alignment_of
from anygemm.core.views import View
from anygemm.support import dtypes

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType

# DLDataTypeCode, for each of NumPy's kinds and for the types that have a code of their own.
_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_OWN_CODES = {dtypes.BFLOAT16: 4, dtypes.FLOAT8_E4M3: 10, dtypes.FLOAT8_E5M2: 12}
_CODES = {dtype: _OWN_CODES.get(dtype) or _KIND_CODES[dtype.kind] for dtype in dtypes.ALL}
# Keyed by the fields of DLDataType: the code, the bits and the vector lanes.
_DTYPES = {(code, dtype.itemsize * 8, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """DLTensor. The contents of an unversioned capsule start with this structure."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned, the contents of a capsule since DLPack 1.0."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_VERSION = 1, 0
# The flags of a versioned capsule. A copy counts as read-only, since a write would not reach the producer's array.
_READ_ONLY, _IS_COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Any, **keywords: Any) -> Any:
    """Asks an array for its capsule: a versioned one if possible, since only that can hold a read-only array."""
    try:
        return array.__dlpack__(max_version=_VERSION, **keywords)
    except TypeError:  # the protocol's fallback for a producer that predates versioned capsules
        return array.__dlpack__(**keywords)


def _open(capsule: Any) -> tuple[_Tensor, bool]:
    """Returns the tensor in a capsule, and whether its memory may be written."""
    if _capsule_name(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), True
    contents = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if contents.major != _VERSION[0]:
        raise TypeError(f"an array has DLPack version {contents.major}, and anygemm reads version {_VERSION[0]}")
    return contents.tensor, not contents.flags & (_READ_ONLY | _IS_COPIED)


def read(capsule: Any) -> tuple[int, View]:
    """Returns the address and the layout of the array in a capsule.

    The capsule is not consumed, so the memory stays valid for as long as the capsule is kept.
    """
    tensor, writable = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"DLPack type code {tensor.code} with {tensor.bits} bits is not one of the supported numbers")
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    if not tensor.data and 0 not in shape:
        raise ValueError("a DLPack array has no memory: its address is null")
    strides = View.dense(dtype, shape).strides
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    return address, View(dtype, shape, strides, alignment_of(address), writable)


def host_array(address: int, view: View, owner: object) -> np.typing.NDArray[Any]:
    """Returns a NumPy array over memory that `owner` keeps alive. No element is read or written."""
    interface = {
        "version": 3,
        "data": (address or 1, not view.writable),  # an empty array may have no address, which NumPy refuses
        "shape": view.shape,
        "strides": view.strides,
        "typestr": f"|V{view.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(view.dtype)


def write(address: int, view: View, owner: object, device: tuple[int, int]) -> Any:
    """Returns a capsule for the array at `address`. The capsule keeps `owner` alive.

    NumPy makes the capsule and its deleter, as if for a host array with elements of the same size. The address, the
    device and the type code are then overwritten.
    """
    carrier = host_array(address, replace(view, writable=True), owner)
    capsule = carrier.view("c16" if carrier.itemsize == 16 else f"u{carrier.itemsize}").__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data = address
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[view.dtype]
    return capsule
