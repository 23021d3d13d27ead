"""An epilogue function as a custom operator takes it: a key, and a snapshot of what the function reads.

A graph names the function by its key, and traces it again at each call, as eager code does. What the function reads may
have changed by the time of the backward pass. So the forward pass writes its trace into a small tensor, the *snapshot*,
which autograd saves like any other.

A key followed by "/" and an argument's position stands for that argument's gradient.
"""

import marshal
import types
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard

from anygemm.core.options import DEFAULT_OPTIONS
from anygemm.epilogue import fingerprints
from anygemm.epilogue.derivatives import Pullback, Recording
from anygemm.epilogue.formula import Term, interned
from anygemm.epilogue.tracing import MAX_TERMS
from anygemm.frameworks.torch.arguments import Terms
from anygemm.ops.matmul.arguments import formula_of, layer_terms, sort_arguments

_ARRAY = np.empty(1)
_NUMBERS = (bool, int, float, complex)  # NumPy's own stand for tensors of no dimensions
_SNAPSHOT_BYTES = 96 * MAX_TERMS  # `marshal` takes under 80 for a term with its number
_epilogues: dict[str, Callable[..., Any]] = {}


def epilogue_key(function: Callable[..., Any]) -> str:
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


@torch.compiler.assume_constant_result
def is_constant(function: Callable[..., Any]) -> bool:
    """Whether every trace of the function is the same, so that it needs no snapshot."""
    return fingerprints.is_constant(function)


@torch.library.custom_op(
    "anygemm::snapshot",
    mutates_args=(),
    schema="(str key, Tensor like, Scalar[] numbers, str forms) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def snapshot(key: str, like: Tensor, numbers: list[Any], forms: str) -> Tensor:
    """`numbers` and `forms` are those of the function's operands. `like` keeps a compiler from folding the call."""
    recording, _ = recorded(_epilogues[key], Terms([like] * len(forms), numbers, forms).joined())
    formula, scalars = recording.formula, [np.asarray(each).item() for each in recording.scalars]
    text = marshal.dumps((tuple(map(tuple, formula.terms)), formula.result, formula.operand_names, scalars))
    return torch.frombuffer(bytearray(text.ljust(_SNAPSHOT_BYTES, b"\0")), dtype=torch.uint8).clone()


@snapshot.register_fake
def _snapshot_result(*_: Any) -> Tensor:
    return torch.empty(_SNAPSHOT_BYTES, dtype=torch.uint8, device="cpu")


def _recording_in(snapshot: Tensor) -> Recording:
    terms, result, names, scalars = marshal.loads(snapshot.numpy())
    return Recording(interned(tuple(map(Term._make, terms)), result, names, True, False), tuple(scalars))


def resolved(key: str, operands: Sequence[Any], snapshot: Tensor | None) -> tuple[Callable[..., Any], list[Any]]:
    """The function that a key stands for, and its operands. Each gradient in the key has added one to their end."""
    origin, *arguments = key.split("/")
    count = len(operands) - len(arguments)
    function: Callable[..., Any] = _epilogues[origin]
    given = list(operands[:count])
    if snapshot is not None:
        function, given = _recording_in(snapshot), _arrays_among(given)
    for argument, gradient in zip(arguments, operands[count:], strict=True):
        recording, given = recorded(function, given)
        function, given = Pullback(recording, int(argument)), [*given, gradient]
    return function, given


def recorded(function: Any, operands: Sequence[Any]) -> tuple[Recording, list[Any]]:
    """An epilogue function as it stands now, and those of its operands that are not numbers."""
    stand_ins = [operand if type(operand) in _NUMBERS else _ARRAY for operand in operands]
    call, _, scalars = sort_arguments((*layer_terms(None), *stand_ins), None, function, DEFAULT_OPTIONS)
    return Recording(formula_of(call), tuple(scalars)), _arrays_among(operands)


def _arrays_among(operands: Sequence[Any]) -> list[Any]:
    return [each for each in operands if type(each) not in _NUMBERS]
