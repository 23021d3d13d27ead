"""Puts the gate in front of NumPy's functions, by changing the C function that each of them points to.

The objects stay the same, so names imported earlier come here too, and `__array_function__` still knows them. `@` calls
`matmul`, and `tensordot` calls `dot`.
"""

import contextvars
import ctypes
import functools
import threading
from collections.abc import Hashable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from anygemm.call.cache import remember
from anygemm.generators.cpu.ir.code import WORD
from anygemm.runtimes.cpu.native.arrays import layouts_hold, words_at
from anygemm.runtimes.cpu.native.gate import Door, Gate
from anygemm.runtimes.cpu.pool import python_function
from anygemm.takeover import rules, tally
from anygemm.takeover.numpy_calls import FUNCTIONS, NumpyCall, Result, decide, multiply
from anygemm.takeover.tally import Account, Heading

_SLIGHT_BULK = 1 << 16
_SECONDS_OF_PASSES = 1e-2  # of calls that stay with NumPy, one in this long is timed and stands for the rest
_FASTCALL_WITH_KEYWORDS = 0x82


class _Decision(NamedTuple):
    heading: Heading
    account: Account
    result: Result | None  # if the call is taken


class _Thread(threading.local):
    is_inside = False  # so the products that it asks of NumPy are not the program's
    own_calls = 0


_thread = _Thread()
_decisions: dict[Hashable, _Decision] = {}


def _form(argument: Any) -> Any:
    """As the gate hashes it."""
    kind = type(argument)
    if kind is np.ndarray:
        return argument.shape, argument.strides, argument.dtype
    return argument if kind is str or kind is bool or kind is type else kind


def _consider(name: str, is_method: bool, ticket: int, is_slight: bool, /, *arguments: Any, **keywords: Any) -> Any:
    if _thread.is_inside:
        _thread.own_calls += 1
        return ()
    arguments = arguments if is_method else arguments[1:]
    key: Hashable = (ticket, *map(_form, arguments), *keywords, *map(_form, keywords.values()))
    call = NumpyCall.of(name, arguments, keywords)
    # The ticket does not tell one list from another.
    has_lists = name == "einsum" and (str not in map(type, arguments[:1]) or _has_path(call))
    if has_lists:
        key = key, call.subscripts, repr(keywords.get("optimize"))
    # A copy of the context, so that Ctrl-C inside one of our `errstate` blocks cannot leave the program's changed.
    isolated, start = contextvars.copy_context().run, perf_counter()
    _thread.is_inside = True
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
        _thread.is_inside = False
    if call.optimises:
        return ()  # its products come here one by one
    account.calls += 1
    start = start if result else perf_counter()
    return (lambda: _count(account, perf_counter() - start, None if result or has_lists else ticket),)


def _has_path(call: NumpyCall) -> bool:
    return type(call.keywords.get("optimize", False)) not in (bool, str)


def _new_decision(key: Hashable, call: NumpyCall, is_slight: bool) -> _Decision:
    ruling, result = (rules.TOO_SMALL, None) if is_slight else decide(call)
    operands = tuple((each.dtype, each.shape) for each in call.operands if isinstance(each, np.ndarray))
    if is_slight and len(tally.accounts) >= tally.MOST_ACCOUNTS // 2:  # a program may never repeat a shape
        _gate().lump_slight_calls(True)
        operands = ()
    function = f"einsum {call.subscripts!r}" if call.name == "einsum" else call.name
    heading = Heading("numpy", function, operands, ruling)
    remember(_decisions, key, decision := _Decision(heading, tally.account_for(heading), result))
    return decision


def _count(account: Account, seconds: float, ticket: int | None) -> None:
    def spent(calls: int) -> None:
        account.calls += calls
        account.seconds += calls * seconds

    account.seconds += seconds
    if ticket is not None:
        _gate().grant(ticket, int(_SECONDS_OF_PASSES / max(seconds, 1e-6)), spent)


@functools.cache
def _pointers() -> dict[tuple[str, bool], ctypes.c_size_t]:
    """By name and whether it is the method: where the C function's address is kept. Each is checked by the C API."""

    def ask(question: str, subject: Any, answer: Any = ctypes.c_size_t) -> int:
        return ctypes.PYFUNCTYPE(answer, ctypes.py_object)(python_function(question))(subject)

    def pointer(address: int, expected: int) -> ctypes.c_size_t:
        if not expected or words_at(address, 1) != [expected]:
            raise RuntimeError("the function is not where it was expected")
        return ctypes.c_size_t.from_address(address)

    found = {}
    for name, function in FUNCTIONS.items():
        *_, offset = words_at(id(type(function)) + object.__basicsize__, 6)  # tp_vectorcall_offset
        is_inside = 0 < offset <= type(function).__basicsize__ - WORD
        found[name, False] = pointer(id(function) + offset, ask("PyVectorcall_Function", function) * is_inside)
    method = np.empty(0).dot
    is_like_the_others = ask("PyCFunction_GetFlags", method, ctypes.c_int) == _FASTCALL_WITH_KEYWORDS
    [definition] = words_at(id(method) + object.__basicsize__, 1)
    found["dot", True] = pointer(definition + WORD, ask("PyCFunction_GetFunction", method) * is_like_the_others)
    return found


@functools.cache
def _doors() -> list[Door]:
    return [
        # Small operands can make an einsum of any length.
        Door(pointer.value, functools.partial(_consider, name, is_method), _SLIGHT_BULK * (name != "einsum"), is_method)
        for (name, is_method), pointer in _pointers().items()
    ]


@functools.cache
def _gate() -> Gate:
    return Gate(_doors())


def install() -> bool:
    """Returns whether the calls now come here."""
    if not layouts_hold():
        return False
    settle()
    _decisions.clear()
    for pointer, address in zip(_pointers().values(), _gate().addresses, strict=True):
        pointer.value = address
    a = np.ones((1, 1))
    _thread.is_inside, before = True, _thread.own_calls
    try:
        a @ a, a.dot(a), FUNCTIONS["dot"](a, a), FUNCTIONS["inner"](a, a), FUNCTIONS["einsum"]("ij,ij", a, a)
    finally:
        _thread.is_inside = False
    return _thread.own_calls - before == len(_pointers())


def settle() -> None:
    """Counts the calls that went by on passes."""
    _gate().settle()


def uninstall() -> None:
    if _gate.cache_info().currsize:
        for pointer, door in zip(_pointers().values(), _doors(), strict=True):
            pointer.value = door.function
        _gate().lump_slight_calls(False)
