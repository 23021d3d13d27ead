"""Allocates aligned host memory for packed and quantised weights."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.support.dtypes import DType

_ALIGNMENT = 64  # the bytes in a cache line


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)  # np.empty always asks for huge pages, and np.zeros does not
    raw.fill(0)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
