"""A call's arguments in the only forms that a custom operator takes: tensors, numbers and strings."""

import math
import types
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard

from anygemm.arguments import layer_terms, sort_arguments
from anygemm.interop.meaning import refuse_own_product
from anygemm.problem import dtypes
from anygemm.problem.derivatives import Pullback, Recording

_ARRAY = np.empty(1)
_NUMBERS = (bool, int, float, complex)  # NumPy's own stand for tensors of no dimensions
_epilogues: dict[str, Callable[..., Any]] = {}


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
        return torch.as_tensor(np.array(value))
    if isinstance(value, (bool, int, float, complex)):
        return float(value) if isinstance(value, int) and abs(value) >= 2**63 else value
    raise TypeError(f"{name} must be a tensor to be differentiated or compiled, not a {type(value).__name__}")


@torch.compiler.assume_constant_result
def torch_dtype(spelling: Any) -> torch.dtype:
    return getattr(torch, dtypes.parse(spelling).name)


def epilogue_key(function: Callable[..., Any]) -> str:
    """A name under which a compiled graph finds the function, to trace it at each call as eager code does."""
    comptime(_watch_function)  # does nothing outside the compiler
    return _register(function)


def _watch_function(context: Any) -> None:
    """Runs inside the compiler, which would otherwise take two functions with the same code for one."""
    function = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if function.source is not None:
        install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
        return
    # A function that the compiled code itself defines arrives as a copy, of which only the numbers are watched.
    for cell in getattr(function.get_function(), "__closure__", None) or ():
        if not isinstance(cell.cell_contents, (int, float, complex, types.ModuleType)):
            raise TypeError(
                "an epilogue defined inside a compiled function may capture only numbers, "
                f"not a {type(cell.cell_contents).__name__}: define it outside, or use operands=(...)"
            )


@torch.compiler.assume_constant_result
def _register(function: Callable[..., Any]) -> str:
    key = uuid.uuid4().hex  # unique across processes too, since they share compiled graphs on disk
    _epilogues[key] = function
    return key


def registered_epilogue(key: str | None) -> Callable[..., Any] | None:
    """A key followed by "/" and an argument's position stands for that argument's gradient."""
    if key is None or "/" not in key:
        return None if key is None else _epilogues[key]
    origin, _, argument = key.rpartition("/")

    def gradient(total: Any, *others: Any) -> Any:
        recording, arrays = recorded(registered_epilogue(origin), others[:-1])
        return Pullback(recording, int(argument))(total, *arrays, others[-1])

    return gradient


def recorded(function: Any, operands: Sequence[Any]) -> tuple[Recording, list[Any]]:
    """An epilogue function as it stands now, and those of its operands that are not numbers."""
    stand_ins = [operand if type(operand) in _NUMBERS else _ARRAY for operand in operands]
    recipe, _, scalars = sort_arguments((*layer_terms(None), *stand_ins), None, function, ())
    return Recording(recipe.formula, tuple(scalars)), [each for each in operands if type(each) not in _NUMBERS]
