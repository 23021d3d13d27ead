"""Intercepts NumPy's products, by pointing each of its function objects at a generated *gate* instead of its C code.

The objects themselves stay the same, so names that were imported earlier are intercepted too, and `__array_function__`
still recognises them. `@` calls `matmul`, and `tensordot` calls `dot`, so those need no hooks.

`runtimes/cpu/native/gate.py` generates the gates, and defines *call hash*, *allowance*, *slight* and *bulk*. A gate
asks `_consider` about each call that has no allowance. When a call is left to NumPy, it is timed and its hash is
granted an allowance, so that the next such calls run no Python.
"""

import contextvars
import ctypes
import functools
from collections.abc import Hashable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from anygemm.call.cache import remember
from anygemm.generators.cpu.ir.code import WORD
from anygemm.runtimes.cpu.native.arrays import layouts_hold, words_at
from anygemm.runtimes.cpu.native.gate import HookedFunction, NumpyGate
from anygemm.runtimes.cpu.pool import python_function
from anygemm.takeover import rules, tally
from anygemm.takeover.numpy_calls import FUNCTIONS, NumpyCall, Result, decide, multiply
from anygemm.takeover.tally import Account, Heading

_SLIGHT_BULK = 1 << 16  # a call whose arrays have less bulk than this is left without consulting the rules (empirical)
# An allowance covers about this much of NumPy's time. The tally assumes that each call under an allowance takes as long
# as the one that was timed, so a longer allowance means less overhead but a rougher report.
_ALLOWANCE_SECONDS = 1e-2
_FASTCALL_WITH_KEYWORDS = 0x82  # CPython's METH_FASTCALL | METH_KEYWORDS, whose parameters match a gate's


class _Decision(NamedTuple):
    """What is cached for all calls with the same function, shapes, strides, types and options."""

    heading: Heading
    account: Account
    result: Result | None  # describes the result if the call is taken; None if it is left


_decisions: dict[Hashable, _Decision] = {}
tally.decision_tables.append(_decisions)


def _form(argument: Any) -> Any:
    """Returns the part of an argument that the call hash covers. As hashes can collide, `_decisions` is keyed by it."""
    kind = type(argument)
    if kind is np.ndarray:
        return argument.shape, argument.strides, argument.dtype
    return argument if kind is str or kind is bool or kind is type else kind


def _consider(name: str, is_method: bool, call_hash: int, is_slight: bool, /, *arguments: Any, **keywords: Any) -> Any:
    """Handles a call that has no allowance. This is `HookedFunction.consider`, once its first two arguments are bound.

    Returns the product if the call is taken. Otherwise it returns a tuple, which may hold a function for the gate to
    call once NumPy has finished.
    """
    if tally.thread.is_inside:
        tally.thread.own_calls += 1
        return ()
    arguments = arguments if is_method else arguments[1:]
    key: Hashable = (call_hash, *map(_form, arguments), *keywords, *map(_form, keywords.values()))
    call = NumpyCall.of(name, arguments, keywords)
    # The call hash does not tell one list from another. So an einsum with lists of indices, or with an explicit path,
    # needs a longer key, and is never granted an allowance.
    has_lists = name == "einsum" and (str not in map(type, arguments[:1]) or _has_path(call))
    if has_lists:
        key = key, call.subscripts, repr(keywords.get("optimize"))
    # Our code runs in a copy of the context, so that Ctrl-C inside one of our `np.errstate` blocks cannot leave the
    # program's error settings changed.
    isolated, start = contextvars.copy_context().run, perf_counter()
    tally.thread.is_inside = True
    try:
        heading, account, result = _decisions.get(key) or isolated(_new_decision, key, call, is_slight)
        if result:
            product, ruling = isolated(multiply, call, result)
            if ruling is None:
                account.calls += 1
                account.seconds += perf_counter() - start
                return product
            account = tally.account_for(heading._replace(ruling=ruling))
    finally:
        tally.thread.is_inside = False
    if call.optimises:
        return ()  # NumPy runs the einsum as pairwise products, each of which is intercepted and tallied
    account.calls += 1
    start = start if result else perf_counter()  # an abandoned attempt counts towards the call's time
    return (lambda: _count(account, perf_counter() - start, None if result or has_lists else call_hash),)


def _has_path(call: NumpyCall) -> bool:
    """Whether an einsum's `optimize` is more than a flag or a strategy's name, such as an explicit path."""
    return type(call.keywords.get("optimize", False)) not in (bool, str)


def _new_decision(key: Hashable, call: NumpyCall, is_slight: bool) -> _Decision:
    ruling, result = (rules.TOO_SMALL, None) if is_slight else decide(call)
    operands = tuple((each.dtype, each.shape) for each in call.operands if isinstance(each, np.ndarray))
    # A program may never repeat a shape. So once the tally is half full, all slight calls of a function share one
    # allowance, and are tallied without their shapes.
    if is_slight and len(tally.accounts) >= tally.MOST_ACCOUNTS // 2:
        _gate().lump_slight_calls(True)
        operands = ()
    function = f"einsum {call.subscripts!r}" if call.name == "einsum" else call.name
    heading = Heading("numpy", function, operands, ruling)
    remember(_decisions, key, decision := _Decision(heading, tally.account_for(heading), result))
    return decision


def _count(account: Account, seconds: float, call_hash: int | None) -> None:
    """Tallies the time of a call that NumPy ran. If `call_hash` is given, grants that hash an allowance."""

    def spent(calls: int) -> None:
        account.calls += calls
        account.seconds += calls * seconds

    account.seconds += seconds
    if call_hash is not None:
        _gate().grant(call_hash, int(_ALLOWANCE_SECONDS / max(seconds, 1e-6)), spent)


@functools.cache
def _pointers() -> dict[tuple[str, bool], ctypes.c_size_t]:
    """Finds the word of memory in which each of NumPy's functions keeps the address of its C code.

    The keys are (name, is_method). Each word must hold the address that CPython's C API reports, or else this raises
    RuntimeError.
    """

    def ask(question: str, subject: Any, answer: Any = ctypes.c_size_t) -> int:
        return ctypes.PYFUNCTYPE(answer, ctypes.py_object)(python_function(question))(subject)

    def pointer(address: int, expected: int) -> ctypes.c_size_t:
        if not expected or words_at(address, 1) != [expected]:
            raise RuntimeError("the function is not where it was expected")
        return ctypes.c_size_t.from_address(address)

    found = {}
    for name, function in FUNCTIONS.items():
        # The sixth word after a type's object header is tp_vectorcall_offset: where its instances keep the address.
        *_, offset = words_at(id(type(function)) + object.__basicsize__, 6)
        is_inside = 0 < offset <= type(function).__basicsize__ - WORD
        # If the offset lies outside the object, the expected address is 0, and `pointer` raises before it reads.
        found[name, False] = pointer(id(function) + offset, ask("PyVectorcall_Function", function) * is_inside)
    method = np.empty(0).dot
    is_like_the_others = ask("PyCFunction_GetFlags", method, ctypes.c_int) == _FASTCALL_WITH_KEYWORDS
    # A built-in method's first field points to its PyMethodDef, whose second word is the address.
    [definition] = words_at(id(method) + object.__basicsize__, 1)
    found["dot", True] = pointer(definition + WORD, ask("PyCFunction_GetFunction", method) * is_like_the_others)
    return found


@functools.cache
def _hooked_functions() -> list[HookedFunction]:
    """Describes each function. The first call must precede the hooking, as it saves the original addresses."""
    return [
        # An einsum is never slight, because even small operands can make a long one.
        HookedFunction(
            pointer.value, functools.partial(_consider, name, is_method), _SLIGHT_BULK * (name != "einsum"), is_method
        )
        for (name, is_method), pointer in _pointers().items()
    ]


@functools.cache
def _gate() -> NumpyGate:
    return NumpyGate(_hooked_functions())


def install() -> bool:
    """Installs the hooks, and tries a call through each. Returns whether they all work."""
    if not layouts_hold():
        return False
    settle()
    _decisions.clear()
    for pointer, address in zip(_pointers().values(), _gate().addresses, strict=True):
        pointer.value = address
    a = np.ones((1, 1))
    tally.thread.is_inside, before = True, tally.thread.own_calls
    try:
        a @ a, a.dot(a), FUNCTIONS["dot"](a, a), FUNCTIONS["inner"](a, a), FUNCTIONS["einsum"]("ij,ij", a, a)
    finally:
        tally.thread.is_inside = False
    return tally.thread.own_calls - before == len(_pointers())


def settle() -> None:
    """Withdraws all allowances, and adds the calls that used them to the tally."""
    _gate().settle()


def uninstall() -> None:
    if _gate.cache_info().currsize:
        for pointer, hooked in zip(_pointers().values(), _hooked_functions(), strict=True):
            pointer.value = hooked.function
        _gate().lump_slight_calls(False)
