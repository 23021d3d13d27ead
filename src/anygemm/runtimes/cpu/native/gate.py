"""Intercepts calls of NumPy's functions, and forwards those that stay with NumPy without running any Python.

`takeover/numpy_hooks.py` replaces the C function behind each of NumPy's products with a generated one, its *gate*. The
gate hashes the function's identity and the arguments' shapes, strides and types into a *call hash*, and looks that up
in a table of *allowances*. An allowance is the number of calls with that hash that may go straight to NumPy. Python
sets it with `NumpyGate.grant`, and the gate takes one off for each call that it forwards.

When a call has no allowance left, the gate asks Python, which either computes the product or leaves it to NumPy.

A call is *slight* if its arrays are too small to be worth taking from NumPy. `_bulk` measures them.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.generators.cpu.ir.code import I32, I64, WORD, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import Routine
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.native.arrays import numpy_fields
from anygemm.runtimes.cpu.native.python import class_of
from anygemm.runtimes.cpu.pool import for_ever, python_function

SLOTS = 1 << 16  # the entries in the hash table of allowances
_MOST_ARGUMENTS = 72  # a call with more arguments goes to NumPy without Python being asked
_WITHOUT_FLAG = 2**63 - 1  # clears the top bit, where a vectorcall's count has PY_VECTORCALL_ARGUMENTS_OFFSET
_MIXER, _SIZE_MIXER = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D  # odd multipliers that mix the hash's bits
_WEIGHT_WITHOUT_BLAS = 64  # what `_bulk` counts for each element of an array that does not suit BLAS (empirical)


class HookedFunction(NamedTuple):
    """One intercepted function of NumPy's, and how its gate treats calls of it.

    NumPy's C function and the gate that replaces it both take (self, arguments, count, keywords), as in a vectorcall.
    """

    function: int  # the address of NumPy's own C function
    # The Python function that the gate asks, with (call_hash, is_slight, self, *arguments, **keywords). It returns the
    # product, or else a tuple to leave the call to NumPy: either (), or (after,) to have `after()` run once NumPy has
    # succeeded.
    consider: Any
    slight_bulk: int  # a call is slight if the `_bulk` of its arguments adds up to less than this
    is_method: bool  # whether `self` is an operand, as in `ndarray.dot`


class _Shared(NamedTuple):
    """The state that all gates share. In memory it is followed by the `HookedFunction` of each gate.

    The fields after `slots` are the addresses of Python's classes and of functions of CPython's C API.
    """

    lumps_slight_calls: int  # if non-zero, all slight calls of a function share one allowance, whatever their shapes
    slots: int  # the address of the table of `_Allowance`s
    ndarray: int
    str: int
    type: int
    bool: int
    tuple: int
    recursion_error: int
    Py_DecRef: int
    PyBool_FromLong: int
    PyErr_Clear: int
    PyErr_ExceptionMatches: int
    PyLong_FromSsize_t: int
    PyObject_CallNoArgs: int
    PyObject_Hash: int
    PyObject_Vectorcall: int
    PyTuple_GetItem: int
    PyTuple_Size: int


class _Allowance(NamedTuple):
    """An entry of the hash table: how many more calls with this hash the gate may forward without asking Python."""

    call_hash: int
    calls_left: int


def _argument_count(shared: Record, flagged_count: Value, keywords: Value) -> Value:
    """Returns the number of a vectorcall's arguments, including the keyword arguments."""
    total = keywords.code.variable(flagged_count & _WITHOUT_FLAG)
    with keywords.code.when(keywords.differs(0)):
        total.add(keywords.code.call(shared.PyTuple_Size, keywords))
    return total.get()


def _axes(argument: Value) -> tuple[Record, Value, Value]:
    """Returns an array's fields, the word that identifies its element type, and the length of its shape in bytes."""
    array, dtype = numpy_fields(argument)
    return array, dtype.element, array.field("dimensions").load(I32).resized(I64) * WORD


def _hash_call(shared: Record, hooked: Value, call: Sequence[Value], is_method: bool) -> Value:
    """Generates the call hash, which is never negative. The address of the `HookedFunction` seeds it.

    An array contributes its element type, shape and strides. A class, a bool or a string contributes its value, and any
    other argument only its class. The keywords' names are hashed too.
    """
    code, (receiver, arguments, flagged_count, keywords), hashed = hooked.code, call, hooked.code.variable(hooked)

    def mix(word: Value) -> None:
        hashed.set((hashed.get() + word) * _MIXER)

    def add(argument: Value) -> None:
        with code.either((kind := class_of(argument)).equals(shared.ndarray)) as (plain, other):
            with plain:
                array, element, length = _axes(argument)
                mix(element)
                with code.loop(0, length, WORD) as offset:
                    mix((array.shape + offset).load() * _SIZE_MIXER + (array.strides + offset).load())
            with other:
                mix((kind.equals(shared.type) | kind.equals(shared.bool)).select(argument, kind))
                with code.when(kind.equals(shared.str)):
                    mix(code.call(shared.PyObject_Hash, argument))

    if is_method:
        add(receiver)
    with code.when(keywords.differs(0)):
        mix(code.call(shared.PyObject_Hash, keywords))
    with code.loop(0, _argument_count(shared, flagged_count, keywords) * WORD, WORD) as offset:
        add((arguments + offset).load())
    whole = hashed.get().with_sign(False)
    return (whole ^ (whole >> 40)) & _WITHOUT_FLAG  # fold in the high bits, which are the better mixed


def _bulk(shared: Record, argument: Value) -> Value:
    """Generates a weighted count of an argument's elements, which is 0 unless it is a NumPy array.

    An array suits BLAS if it has at most two axes and holds real or complex floats of single or double precision. Each
    element then counts as 1, and otherwise as _WEIGHT_WITHOUT_BLAS. The count stops at 2^30, so that it cannot
    overflow.
    """
    code, bulk = argument.code, argument.code.variable(0)
    with code.when(class_of(argument).equals(shared.ndarray)):
        array, element, length = _axes(argument)
        letter = (element >> 8) & 0xFF | ord(" ")  # the type's letter in lower case, so complex F and D match too
        suits_blas = (letter.equals(ord("f")) | letter.equals(ord("d"))) & (length <= 2 * WORD)
        bulk.set(suits_blas.select(1, _WEIGHT_WITHOUT_BLAS))
        with code.loop(0, length, WORD) as offset:
            bulk.set((bulk.get() * (array.shape + offset).load().at_most(1 << 30)).at_most(1 << 30))
    return bulk.get()


def _forward_if_allowed(shared: Record, hooked: Record, call_hash: Value, call: Sequence[Value]) -> None:
    """Generates code that uses up one call of the hash's allowance, if any is left, and tail-calls NumPy."""
    code, slot = call_hash.code, Record(shared.slots + call_hash % SLOTS * (WORD * len(_Allowance._fields)), _Allowance)
    with code.when(slot.call_hash.equals(call_hash) & (slot.calls_left > 0)):
        slot.update(calls_left=slot.calls_left - 1)
        result = code.call(hooked.function, *call)
        result.ir.tail = "tail"
        code.leave(result)


def _define_asking(code: Code) -> None:
    """Generates the slow path, for a call whose own hash has no allowance left.

    A slight call may still use the allowance that its function's slight calls share, whose hash is the address of the
    `HookedFunction`. Any other call is put to `HookedFunction.consider`.
    """
    address, hooked_address, call_hash, *call = code.arguments
    shared, hooked = Record(address, _Shared), Record(hooked_address, HookedFunction)
    receiver, arguments, flagged_count, keywords = call
    total, bulk = _argument_count(shared, flagged_count, keywords), code.variable(_bulk(shared, receiver))
    with code.when(total > _MOST_ARGUMENTS):
        code.leave(code.call(hooked.function, *call))
    with code.loop(0, total * WORD, WORD) as offset:
        bulk.add(_bulk(shared, (arguments + offset).load()))
    is_slight = bulk.get() < hooked.slight_bulk
    number = (is_slight & shared.lumps_slight_calls.differs(0)).select(hooked_address, call_hash)
    _forward_if_allowed(shared, hooked, number, call)

    asked = code.room((3 + _MOST_ARGUMENTS) * WORD)
    made = code.call(shared.PyLong_FromSsize_t, number), code.call(shared.PyBool_FromLong, is_slight.select(1, 0))
    with code.when(made[0].equals(0)):
        code.leave(0)
    for position, argument in enumerate((*made, receiver)):
        (asked + position * WORD).store(argument)
    code.copy(asked + 3 * WORD, arguments, total * WORD)
    answer = code.call(
        shared.PyObject_Vectorcall, hooked.consider, asked, (flagged_count & _WITHOUT_FLAG) + 3, keywords
    )
    for argument in made:
        code.call(shared.Py_DecRef, argument)
    with code.when(answer.equals(0)):
        _leave_unless_too_deep(shared)
        code.leave(code.call(hooked.function, *call))
    with code.when(class_of(answer).differs(shared.tuple)):
        code.leave(answer)

    # NumPy is called from here, so that its warnings and tracebacks name the caller's line.
    result = code.variable(code.call(hooked.function, *call))
    with code.when(result.get().differs(0) & (code.call(shared.PyTuple_Size, answer) > 0)):
        outcome = code.call(shared.PyObject_CallNoArgs, code.call(shared.PyTuple_GetItem, answer, 0))
        with code.when(outcome.equals(0)):
            _leave_unless_too_deep(shared, answer, result.get())
        code.call(shared.Py_DecRef, outcome)
    code.call(shared.Py_DecRef, answer)
    code.leave(result.get())


def _leave_unless_too_deep(shared: Record, *owned: Value) -> None:
    """Generates the handling of an exception from our Python code: it releases the `owned` references and returns null.

    A RecursionError is cleared instead, and the call goes on. NumPy needs no Python frames, so the program would not
    have met that error without the gate.
    """
    code = shared.address.code
    with code.when(code.call(shared.PyErr_ExceptionMatches, shared.recursion_error).resized(I32).equals(0)):
        for reference in owned:
            code.call(shared.Py_DecRef, reference)
        code.leave(0)
    code.call(shared.PyErr_Clear)


@dataclass(frozen=True)
class GateCode(Routine):
    """The code of all the gates: one for each item of `are_methods`, which holds each `HookedFunction.is_method`.

    The entry takes (shared, gates) and is called once. It saves `shared`, the address of the `_Shared`, in a global
    variable for the gates to read, and writes the address of each gate to the array `gates`.
    """

    are_methods: tuple[bool, ...]
    header_bytes: int = object.__basicsize__  # differs between builds of Python, so it must be in the cache key

    def define(self, module: ir.Module) -> None:
        kept = ir.GlobalVariable(module, I64, "shared")
        kept.initializer, kept.linkage = I64(0), "internal"
        with self.helper(module, "ask", "shared door call_hash receiver arguments count keywords") as ask:
            _define_asking(ask)
        with self.entry(module, "shared gates") as code:
            code.builder.store(code.arguments[0].ir, kept)
            for number, is_method in enumerate(self.are_methods):
                with self.helper(module, f"gate_{number}", "receiver arguments count keywords") as own:
                    shared = Value(own, own.builder.load(kept))
                    hooked = shared + WORD * (len(_Shared._fields) + number * len(HookedFunction._fields))
                    call_hash = _hash_call(Record(shared, _Shared), hooked, own.arguments, is_method)
                    _forward_if_allowed(
                        Record(shared, _Shared), Record(hooked, HookedFunction), call_hash, own.arguments
                    )
                    own.leave(own.call(ask, shared, hooked, call_hash, *own.arguments))
                (code.arguments[1] + number * WORD).store(Value(code, own.function).cast("ptrtoint", I64))


class NumpyGate:
    """Compiles a gate for each `HookedFunction`, and manages their allowances. `addresses` holds their entry points.

    A process has one instance, which is never freed, because a thread may be inside a gate at any time.
    """

    def __init__(self, functions: Sequence[HookedFunction]) -> None:
        self._slots = (ctypes.c_int64 * (SLOTS * len(_Allowance._fields)))()
        words = [0, ctypes.addressof(self._slots), *map(id, (np.ndarray, str, type, bool, tuple, RecursionError))]
        words += [python_function(name) for name in _Shared._fields if name.startswith("Py")]
        words += [word for hooked in functions for word in hooked._replace(consider=id(hooked.consider))]
        self._shared, self.addresses = (ctypes.c_size_t * len(words))(*words), (ctypes.c_size_t * len(functions))()
        routine = compiled(GateCode(GENERIC, tuple(hooked.is_method for hooked in functions)))
        ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(routine.address)(
            self._shared, self.addresses
        )
        # For each table entry in use, this holds the number of calls granted and the function to report their use to.
        self._grants: dict[int, tuple[int, Callable[[int], None]]] = {}
        for_ever((self, functions, routine))

    def lump_slight_calls(self, lumps: bool) -> None:
        """Sets whether all slight calls of a function share one allowance, whatever their shapes."""
        self._shared[_Shared._fields.index("lumps_slight_calls")] = lumps

    def grant(self, call_hash: int, calls: int, spent: Callable[[int], None]) -> None:
        """Lets the next `calls` calls with this hash go straight to NumPy.

        When the allowance is replaced or withdrawn, `spent` is called with the number of calls that used it.
        """
        self._settle(slot := call_hash % SLOTS)
        self._slots[2 * slot], self._slots[2 * slot + 1], self._grants[slot] = call_hash, calls, (calls, spent)

    def settle(self) -> None:
        """Withdraws every allowance, and reports how many calls used each to the `spent` function given to `grant`."""
        for slot in list(self._grants):
            self._settle(slot)

    def _settle(self, slot: int) -> None:
        if granted := self._grants.pop(slot, None):
            unused, self._slots[2 * slot + 1] = self._slots[2 * slot + 1], 0
            granted[1](granted[0] - unused)
