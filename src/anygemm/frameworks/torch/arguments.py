"""A call's arguments in the only forms that a custom operator takes: tensors, numbers and strings."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anygemm.frameworks.meaning import refuse_mask, refuse_own_product
from anygemm.support import dtypes


class Options(NamedTuple):
    """In the order of `Recipe`, and of `OPTIONS_SCHEMA`."""

    dtype: Any = None
    device: Any = None
    kernel: Any = None
    precision: Any = "ieee"
    memory: int | None = None
    batch_invariant: bool = False

    def for_operator(self) -> "Options":
        dtype = self.dtype if self.dtype is None or isinstance(self.dtype, torch.dtype) else torch_dtype(self.dtype)
        device, kernel = (None if name is None else str(name) for name in (self.device, self.kernel))
        memory = None if self.memory is None else math.floor(self.memory)
        return Options(dtype, device, kernel, str(self.precision), memory, bool(self.batch_invariant))


OPTIONS_SCHEMA = "ScalarType? dtype, str? device, str? kernel, str precision, int? memory, bool batch_invariant"


class Terms(NamedTuple):
    """A list of tensors, numbers and Nones, taken apart."""

    tensors: list[Tensor]
    numbers: list[Any]
    forms: str  # a letter for each item: "t", "n" or "-"

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Terms":
        forms = "".join(["-" if value is None else "t" if isinstance(value, Tensor) else "n" for value in values])
        tensors = [value for value in values if isinstance(value, Tensor)]
        return cls(tensors, [value for value in values if value is not None and not isinstance(value, Tensor)], forms)

    def joined(self) -> list[Any]:
        sources = {"t": iter(self.tensors), "n": iter(self.numbers)}
        return [None if form == "-" else next(sources[form]) for form in self.forms]


def as_term(value: Any, name: str) -> Any:
    """A tensor, a Python number or None."""
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, (np.ndarray, np.generic, list, tuple)):
        if type(value) is not np.ndarray and isinstance(value, np.ndarray):
            refuse_own_product(value, name)
            refuse_mask(value, name)
        return torch.as_tensor(np.array(value))
    if isinstance(value, (bool, int, float, complex)):
        return float(value) if isinstance(value, int) and abs(value) >= 2**63 else value
    raise TypeError(f"{name} must be a tensor to be differentiated or compiled, not a {type(value).__name__}")


@torch.compiler.assume_constant_result
def torch_dtype(spelling: Any) -> torch.dtype:
    return getattr(torch, dtypes.parse(spelling).name)
