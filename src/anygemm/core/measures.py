"""This module holds what the lowering of a search shares with the kernels that measure distances.

A search first uses a matrix product to find a lower bound on each distance, and then measures only the promising pairs
of rows. A *measure* is summed directly from two rows, in float64 where the device has it, and is least for the best
row. It is the distance itself, except that it is half the square of a Euclidean one, and minus an inner product.

The lower bounds are stored as *keys*, which `core/reduction.py` defines.
"""

import numpy as np

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

# A key's low bits are overwritten, so the key may exceed its lower bound by up to abs(key) * KEY_ERROR + LEAST_KEY.
KEY_ERROR, LEAST_KEY = 2.0**-14, 2.0**-100
NO_BOUND = -(2.0**120)  # a key below this may stand for NaN, so it is no bound and its pair must be measured

BIT_MEASURES = ("hamming", "jaccard")  # those whose rows are bools, or bytes of packed bits
# Between rows of whole numbers, these measures are multiples of a *grid*. A lower bound can be rounded up to the grid,
# which often shows that a row at best ties with an earlier one, and so need not be measured.
GRIDS = {"euclidean": 0.5, "inner": 1.0, "manhattan": 1.0, "chebyshev": 1.0, "hamming": 1.0}


def real_for(*types: DType) -> DType:
    """Returns the float type for values of these types: float64 for 8-byte types and 32-bit integers, else float32."""
    is_wide = any(dtype.itemsize == 8 or (dtype.itemsize == 4 and dtypes.is_exact(dtype)) for dtype in types)
    return dtypes.FLOAT64 if is_wide else dtypes.FLOAT32


def shrinking_factor(real: DType) -> float:
    """Returns the power of two by which both rows are scaled to sum an inner product again, after it overflows `real`.

    The product of any two scaled elements is at least 2^32 times smaller than the largest finite number, which leaves
    room for the sum.
    """
    return 2.0 ** -(np.finfo(real).maxexp // 2 + 16)
