"""The array functions that NumPy and PyTorch spell differently, for code that serves both.

Weights on the host are rounded, packed and decoded as NumPy arrays, and those of a CUDA tensor as tensors on its GPU.
Types are always named by NumPy's dtypes.
"""

import functools
import sys
from typing import Any

import numpy as np

from anygemm.support.dtypes import DType
from anygemm.support.memory import aligned_zeros

Values = Any  # a NumPy array or a PyTorch tensor


def library_of(array: Values) -> Any:
    """Returns the module `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _type_for(array: Values, dtype: DType) -> Any:
    return dtype if isinstance(array, np.ndarray) else getattr(library_of(array), dtype.name)


def cast(array: Values, dtype: DType) -> Values:
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(_type_for(array, dtype))


def viewed(array: Values, dtype: DType) -> Values:
    """Reads the bytes of the last axis as another type."""
    return array.view(_type_for(array, dtype))


def permuted(array: Values, *axes: int) -> Values:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def zeros(like: Values, shape: tuple[int, ...], dtype: DType) -> Values:
    """Returns zeros in the library and on the device of `like`."""
    if isinstance(like, np.ndarray):
        return aligned_zeros(shape, dtype)
    return like.new_zeros(shape, dtype=_type_for(like, dtype))


def looked_up(table: tuple[float, ...], indices: Values) -> Values:
    """Returns the table's entry for each index, in float32."""
    if isinstance(indices, np.ndarray):
        return np.array(table, np.float32).take(indices)
    return _on_device(table, indices.device)[indices.int()]


@functools.cache
def _on_device(table: tuple[float, ...], device: Any) -> Values:
    """Returns a table as a tensor. It is kept, because a CUDA graph cannot capture the copy from the host."""
    torch = sys.modules["torch"]
    return torch.tensor(table, dtype=torch.float32, device=device)
