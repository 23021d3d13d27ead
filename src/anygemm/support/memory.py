"""Host memory for weights that are laid out ahead of time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.support.dtypes import DType

_ALIGNMENT = 64  # a cache line


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)  # unlike np.zeros, it always asks for huge pages
    raw.fill(0)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
