"""Arrays that mean more than their numbers: those with labelled axes, and those whose type has its own product."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.errors import UnsupportedError

# Their types intercept NumPy's functions, but their product is the ordinary one once any labels line up.
_ORDINARY = {"pandas", "xarray", "polars", "cudf", "cupy", "jax", "jaxlib", "dask", "anygemm"}


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def defers_in_numpy(array: Any) -> bool:
    """Whether `numpy.matmul` would leave the product to its type, as it does to a finite field's."""
    owner = next((base for base in type(array).__mro__ if "__array_ufunc__" in vars(base)), np.ndarray)
    if owner is np.ndarray or owner.__module__.partition(".")[0] in _ORDINARY:
        return False
    # A library that offers its memory to others may opt out of NumPy's functions, or run them on its GPU.
    members = vars(owner)
    return "__cuda_array_interface__" not in members and not (
        members["__array_ufunc__"] is None and "__dlpack__" in members
    )


def defers_in_torch(tensor: Any) -> bool:
    """Likewise `torch.matmul`, as for a sharded or a quantised tensor."""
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


def labels_of(array: Any) -> list[tuple[Any, Any]]:
    """Each axis's name, if it has one, and its index. Empty for an array without labels."""
    libraries = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if "xarray" in libraries and hasattr(array, "get_index"):
        return [(name, array.get_index(name)) for name in array.dims]
    if libraries & {"pandas", "cudf"}:
        return [(None, index) for index in getattr(array, "axes", ())]
    return getattr(array, "_anygemm_labels", [])


def check_labels(arrays: Sequence[Any], names: Sequence[str]) -> None:
    """Axes that meet must have the same labels in the same order, since elements are paired by position."""
    labelled = {name: labels for name, array in zip(names, arrays, strict=True) if (labels := labels_of(array))}
    if len(labelled) < 2:
        return
    a_is_matrix, b_is_matrix = (len(np.shape(array)) > 1 for array in arrays[:2])
    # What each axis is to the product, from the last. Those before are the batch's.
    result = ["columns"] * b_is_matrix + ["rows"] * a_is_matrix
    roles = {"a": ["K", "rows"], "b": ["columns"] * b_is_matrix + ["K"]}
    roles |= dict.fromkeys(("scale_a", "scale_b"), ["columns", "rows"])  # noqa: RUF024
    seen: dict[object, tuple[str, Any, Any]] = {}
    for name, labels in labelled.items():
        for role, (axis, index) in zip([*roles.get(name, result), *range(len(labels))], labels[::-1], strict=False):
            if len(index) == 1 and role != "K":  # it is broadcast
                continue
            other, other_axis, other_index = seen.setdefault(role, (name, axis, index))
            if not index.equals(other_index) or (axis != other_axis and None not in (axis, other_axis)):
                raise UnsupportedError(
                    f"the labels of {other} and {name} do not line up; align them, "
                    "or pass .to_numpy() to pair their elements by position"
                )
