"""Converts a call's arguments to the only forms that a custom operator takes: tensors, numbers and strings."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anygemm.core.options import Options
from anygemm.frameworks.meaning import refuse_mask, refuse_own_product
from anygemm.support import dtypes

# The fields of `Options`, as the last parameters of an operator.
OPTIONS_SCHEMA = "ScalarType? dtype, str? device, str? kernel, str precision, int? memory, bool batch_invariant"


def operator_options(options: Options, out: Any = None) -> Options:
    """Converts options to the types of `OPTIONS_SCHEMA`. An operator has no `out`, so its type goes into `dtype`."""
    dtype = out.dtype if options.dtype is None and out is not None else options.dtype
    dtype = dtype if dtype is None or isinstance(dtype, torch.dtype) else torch_dtype(dtype)
    device, kernel = (None if name is None else str(name) for name in (options.device, options.kernel))
    memory = None if options.memory is None else math.floor(options.memory)
    precision: Any = str(options.precision)
    return Options(dtype, device, kernel, precision, memory, bool(options.batch_invariant))


def custom_operator(name: str, parameters: str, *tags: Any, last: str = "") -> Callable[[Callable[..., Tensor]], Any]:
    """A decorator that defines `anygemm::name`, from `parameters`, the options and `last` to a tensor."""
    schema = f"({', '.join(filter(None, (parameters, OPTIONS_SCHEMA, last)))}) -> Tensor"
    return torch.library.custom_op(f"anygemm::{name}", mutates_args=(), schema=schema, tags=tags)


class Terms(NamedTuple):
    """A list of tensors, numbers and Nones, split into arguments that an operator can take. `joined` restores it."""

    tensors: list[Tensor]
    numbers: list[Any]
    forms: str  # a letter for each item of the list: "t" for a tensor, "n" for a number, or "-" for None

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Terms":
        forms = "".join(["-" if value is None else "t" if isinstance(value, Tensor) else "n" for value in values])
        tensors = [value for value in values if isinstance(value, Tensor)]
        return cls(tensors, [value for value in values if value is not None and not isinstance(value, Tensor)], forms)

    def joined(self) -> list[Any]:
        sources = {"t": iter(self.tensors), "n": iter(self.numbers)}
        return [None if form == "-" else next(sources[form]) for form in self.forms]


def as_term(value: Any, name: str) -> Any:
    """Converts an argument to a tensor, a Python number or None. An integer too large for int64 becomes a float."""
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
