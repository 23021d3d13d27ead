"""Passes an epilogue function to a custom operator, which can take only tensors, numbers and strings.

The function is registered under a string, its *key*. A graph holds the key, and traces the function again at each call,
as eager code does. The values that the function reads may have changed by the time of the backward pass. So the forward
pass writes its trace into a small tensor, the *snapshot*, which autograd saves like any other.

A key followed by "/" and an argument's position stands for the function that computes that argument's gradient.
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

_ARRAY = np.empty(1)  # stands for any array operand while a function is recorded
_NUMBERS = (bool, int, float, complex)  # not NumPy's scalars, which stand in for tensors of no dimensions
_SNAPSHOT_BYTES = 96 * MAX_TERMS  # `marshal` needs under 80 bytes for a formula's term and its scalar
_epilogues: dict[str, Callable[..., Any]] = {}  # the function that each key stands for


def epilogue_key(function: Callable[..., Any]) -> str:
    """Registers a function, and returns its key."""
    comptime(_watch_function)  # does nothing outside the compiler
    return _register(function)


def _watch_function(context: Any) -> None:
    """Makes `torch.compile` guard on the function's identity. This runs inside the compiler.

    Without the guard, the compiler would treat two functions that have the same code as one.
    """
    function = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if function.source is not None:
        install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
        return
    # A function that the compiled code itself defines arrives as a copy, and only its captured numbers are guarded.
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


def _registered(key: str) -> Callable[..., Any]:
    if key not in _epilogues:
        raise ValueError(
            "the graph calls an epilogue function of the process that made it, and a saved graph does not hold that "
            "function; export the model again in this process, or replace epilogue= with activation= or with PyTorch's "
            "own operators"
        )
    return _epilogues[key]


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
    """Traces the function that `key` stands for, and returns the trace as a tensor of bytes.

    `numbers` and `forms` describe the function's operands, as in `Terms`. `like` is any tensor: it keeps a compiler
    from folding the call into a constant.
    """
    recording, _ = recorded(_registered(key), Terms([like] * len(forms), numbers, forms).joined())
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
    """Returns the function that a key stands for, and the operands to pass to it.

    Each "/" in the key has appended one operand, which is the incoming gradient. If there is a snapshot, it replaces
    the registered function.
    """
    origin, *arguments = key.split("/")
    count = len(operands) - len(arguments)
    function = _registered(origin)
    given = list(operands[:count])
    if snapshot is not None:
        function, given = _recording_in(snapshot), _arrays_among(given)
    for argument, gradient in zip(arguments, operands[count:], strict=True):
        recording, given = recorded(function, given)
        function, given = Pullback(recording, int(argument)), [*given, gradient]
    return function, given


def recorded(function: Any, operands: Sequence[Any]) -> tuple[Recording, list[Any]]:
    """Traces an epilogue function as it stands. Returns the trace, and those of the operands that are not numbers."""
    stand_ins = [operand if type(operand) in _NUMBERS else _ARRAY for operand in operands]
    call, _, scalars = sort_arguments((*layer_terms(None), *stand_ins), None, function, DEFAULT_OPTIONS)
    return Recording(formula_of(call), tuple(scalars)), _arrays_among(operands)


def _arrays_among(operands: Sequence[Any]) -> list[Any]:
    return [each for each in operands if type(each) not in _NUMBERS]
