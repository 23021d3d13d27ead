"""Checks arrays that mean more than their numbers: those with labelled axes, a mask, or a product of their own.

Multiplying only the numbers of such an array could give a wrong answer silently. These checks find those cases, so that
the call can be refused or handed to the array's own library.
"""

import sys
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import MAX_DIMENSIONS

# Libraries whose arrays override NumPy's functions, but whose product is the ordinary one if any labels match.
_ORDINARY = {"pandas", "xarray", "polars", "cudf", "cupy", "jax", "jaxlib", "dask", "anygemm"}


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def defers_in_numpy(array: Any) -> bool:
    """Whether `numpy.matmul` would hand the product to the array's type, as it does for arrays over a finite field."""
    owner = next((base for base in type(array).__mro__ if "__array_ufunc__" in vars(base)), np.ndarray)
    if owner is np.ndarray or owner.__module__.partition(".")[0] in _ORDINARY:
        return False
    # Two overrides do not imply a different product: that of a CUDA array, which runs NumPy's functions on its GPU, and
    # that of a DLPack array which merely opts out of NumPy's functions.
    members = vars(owner)
    return "__cuda_array_interface__" not in members and not (
        members["__array_ufunc__"] is None and "__dlpack__" in members
    )


def defers_in_torch(tensor: Any) -> bool:
    """Whether `torch.matmul` would hand the product to the tensor's type, as for a sharded or a quantised tensor."""
    import torch

    cls = type(tensor)
    hook = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    plain = torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__
    return hook not in plain or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_product(array: Any) -> bool:
    return defers_in_torch(array) if _is_tensor(array) else defers_in_numpy(array)


def refuse_own_product(array: Any, name: str) -> None:
    kind = type(array).__name__
    if type(array).__module__.startswith("scipy.sparse") and hasattr(array, "toarray"):
        raise UnsupportedError(f"{name} is a SciPy sparse matrix ({kind}); use SciPy's @, or pass .toarray()")
    if has_own_product(array):
        numbers = "a plain tensor of its values" if _is_tensor(array) else "np.asarray of it"
        raise UnsupportedError(
            f"{name} is a {kind}, which defines its own product; use its @, or pass {numbers} for the ordinary one"
        )


def is_maskable(array: Any) -> bool:
    """Whether the array is a NumPy masked array. Testing for the attribute first avoids importing `numpy.ma`."""
    return hasattr(type(array), "recordmask") and isinstance(array, np.ma.MaskedArray)


def refuse_mask(array: Any, name: str) -> None:
    if is_maskable(array) and np.ma.is_masked(array):
        raise UnsupportedError(
            f"{name} has masked elements, and this call cannot honour a mask; remove them, or pass its .filled(value)"
        )


class AxisLabels(NamedTuple):
    name: Hashable  # the name of the axis, or None
    index: Any  # a label for each position, or None


def labels_of(array: Any) -> list[AxisLabels]:
    """Returns the labels of each axis, or an empty list for an array that has none."""
    libraries = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if "xarray" in libraries and hasattr(array, "get_index"):
        return [AxisLabels(name, array.get_index(name)) for name in array.dims]
    if libraries & {"pandas", "cudf"}:
        return [AxisLabels(None, index) for index in getattr(array, "axes", ())]
    if libraries & {"polars", "pyarrow"} and hasattr(array, "columns"):  # a table, whose rows have no labels
        return [AxisLabels(None, None), AxisLabels(None, getattr(array, "column_names", None) or array.columns)]
    return getattr(array, "_anygemm_labels", [])


def check_labels(
    axes: Iterable[tuple[str, Any, Sequence[Hashable]]], unbroadcast: Container[Hashable] = ("K",)
) -> None:
    """Raises UnsupportedError if axes that are paired by position do not have the same labels in the same order.

    Each item of `axes` holds an array's name, the array, and a *role*, such as "K" or "rows", for each of its axes,
    starting from the last. Axes with the same role are paired. An axis of length 1 is broadcast and so is not checked,
    unless its role is in `unbroadcast`.
    """
    seen: dict[Hashable, tuple[str, AxisLabels]] = {}
    for name, array, roles in axes:
        for role, labels in zip(roles, labels_of(array)[::-1], strict=False):
            if labels.index is None or (len(labels.index) == 1 and role not in unbroadcast):
                continue
            other, known = seen.setdefault(role, (name, labels))
            if not _line_up(labels, known):
                raise UnsupportedError(
                    f"the labels of {other} and {name} do not line up; align them, "
                    "or pass .to_numpy() to pair their elements by position"
                )


def _line_up(first: AxisLabels, second: AxisLabels) -> bool:
    if first.name is not None and second.name is not None and first.name != second.name:
        return False
    if isinstance(first.index, list) or isinstance(second.index, list):
        return list(first.index) == list(second.index)
    return bool(first.index.equals(second.index))


def check_product_labels(arrays: Sequence[Any], names: Sequence[str]) -> None:
    """Runs `check_labels` on the arrays of a call to `gemm`, of which the first two are a and b."""
    if sum(bool(labels_of(array)) for array in arrays) < 2:
        return
    a_is_matrix, b_is_matrix = (len(np.shape(array)) > 1 for array in arrays[:2])
    result = ["columns"] * b_is_matrix + ["rows"] * a_is_matrix
    roles: dict[str, Sequence[Hashable]] = {"a": ["K", "rows"], "b": ["columns"] * b_is_matrix + ["K"]}
    roles |= dict.fromkeys(("scale_a", "scale_b"), ("columns", "rows")) | {"offsets": ()}
    batch = range(MAX_DIMENSIONS)
    check_labels((name, array, [*roles.get(name, result), *batch]) for name, array in zip(names, arrays, strict=True))
