"""Reduces the rows of a product of Dask arrays, with Dask's own reductions."""

import dask.array as da
import numpy as np

from anygemm.support import dtypes


def reduced(product: da.Array, op: str) -> da.Array:
    """Applies `op` along the last axis. A sum keeps the product's type, unless it counts bools."""
    if op != "logsumexp":
        return getattr(product, op)(
            axis=-1, **({"dtype": product.dtype} if op == "sum" and product.dtype != bool else {})
        )
    fold, working = np.logaddexp.reduce, dtypes.working(product.dtype)
    return da.reduction(product.astype(working), fold, fold, axis=-1, dtype=working).astype(product.dtype)
