"""What the kernels that measure distances share with the lowering of a search.

A *measure* is summed directly, in float64, and is least for the best row. It is half the squared distance, 1 - cos, or
minus the inner product.
"""

import numpy as np

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

KEY_ERROR, LEAST_KEY = 2.0**-14, 2.0**-100  # a key may be above its bound by this share of itself, plus so much
NO_BOUND = -(2.0**120)  # a key below this stands for NaN, and the measure may be lower still


def real_for(*types: DType) -> DType:
    """The float that holds values of these types."""
    is_wide = any(dtype.itemsize == 8 or (dtype.itemsize == 4 and dtypes.is_exact(dtype)) for dtype in types)
    return dtypes.FLOAT64 if is_wide else dtypes.FLOAT32


def shrinking_factor(real: DType) -> float:
    """An inner product that overflows in `real` is summed again, with both rows multiplied by this power of two.

    It brings any product 2^32 below the largest number, which leaves room for the sum.
    """
    return 2.0 ** -(np.finfo(real).maxexp // 2 + 16)
