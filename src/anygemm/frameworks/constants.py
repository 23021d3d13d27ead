"""Makes scalars into arrays of no dimensions that have the same library and device as another array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.views import View
from anygemm.frameworks import adapter_of, to_numpy
from anygemm.support import dtypes

_ones: dict[Any, Any] = {}  # the cached results of `one_beside`


def _uploaded(number: NDArray[Any], like: Any) -> Any:
    adapter, dtype = adapter_of(like), dtypes.native(number.dtype)
    array, address = adapter.allocator(like, View.dense(dtype, ()))(like)
    adapter.runtime(like).upload(
        address, number.astype(dtype).reshape(1).view(np.uint8), adapter.stream(like, (array,))
    )
    return array


def _is_on_host(array: Any) -> bool:
    return type(array) is np.ndarray or adapter_of(array).runtime(array).device.kind == "cpu"


def beside(arrays: Sequence[Any]) -> Sequence[Any]:
    """Returns the arrays, with any on the host that have no dimensions copied to the GPU if another array is there."""
    like = next((array for array in arrays if not _is_on_host(array)), None)
    if like is None:
        return arrays
    return [_uploaded(to_numpy(x), like) if x.shape == () and _is_on_host(x) else x for x in arrays]


def one_beside(like: Any) -> Any:
    """Returns the number 1 as an array of no dimensions, with the library, device and element type of `like`."""
    key = like.dtype.type if type(like) is np.ndarray else (type(like), like.dtype, adapter_of(like).runtime(like))
    if (one := _ones.get(key)) is None:
        one = np.ones((), dtypes.parse(like.dtype))
        if type(like) is not np.ndarray:
            one = _uploaded(one, like)
            adapter_of(like).runtime(like).synchronize()  # the array is cached, so any stream may read it later
        _ones[key] = one
    return one
