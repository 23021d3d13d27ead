"""Stands in front of NumPy's own functions, and lets the calls that stay with NumPy by without entering Python.

The gate hashes a call's shapes, strides and types into a *ticket*. If Python has granted passes for that ticket, it
spends one and goes on to NumPy. Otherwise it asks Python, which may compute the product itself.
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

SLOTS = 1 << 16
_MOST_ARGUMENTS = 72
_WITHOUT_FLAG = 2**63 - 1
_MIXER, _SIZE_MIXER = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D
_WEIGHT_WITHOUT_BLAS = 64  # of an element, in a call's bulk


class Door(NamedTuple):
    """One of NumPy's functions. It is called with (self, arguments, count, keywords), as is the gate in its place."""

    function: int
    consider: Any  # (ticket, is_slight, self, *arguments, **keywords) -> the result, or () or (after,) to leave it
    slight_bulk: int  # a call with less is slight
    is_method: bool


class _Shared(NamedTuple):
    lumps_slight_calls: int  # if set, they have one ticket for each door
    slots: int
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


class _Slot(NamedTuple):
    ticket: int
    passes: int


def _argument_count(shared: Record, flagged_count: Value, keywords: Value) -> Value:
    """With those that are keywords."""
    total = keywords.code.variable(flagged_count & _WITHOUT_FLAG)
    with keywords.code.when(keywords.differs(0)):
        total.add(keywords.code.call(shared.PyTuple_Size, keywords))
    return total.get()


def _axes(argument: Value) -> tuple[Record, Value, Value]:
    """An array's fields, what stands for its type, and the bytes of its shape."""
    array, dtype = numpy_fields(argument)
    return array, dtype.element, array.field("dimensions").load(I32).resized(I64) * WORD


def _ticket(shared: Record, door: Value, call: Sequence[Value], is_method: bool) -> Value:
    code, (receiver, arguments, flagged_count, keywords), hashed = door.code, call, door.code.variable(door)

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
    return (whole ^ (whole >> 40)) & _WITHOUT_FLAG  # its high bits are the better mixed


def _bulk(shared: Record, argument: Value) -> Value:
    code, bulk = argument.code, argument.code.variable(0)
    with code.when(class_of(argument).equals(shared.ndarray)):
        array, element, length = _axes(argument)
        letter = (element >> 8) & 0xFF | ord(" ")
        suits_blas = (letter.equals(ord("f")) | letter.equals(ord("d"))) & (length <= 2 * WORD)
        bulk.set(suits_blas.select(1, _WEIGHT_WITHOUT_BLAS))
        with code.loop(0, length, WORD) as offset:
            bulk.set((bulk.get() * (array.shape + offset).load().at_most(1 << 30)).at_most(1 << 30))
    return bulk.get()


def _leave_on_a_pass(shared: Record, door: Record, ticket: Value, call: Sequence[Value]) -> None:
    code, slot = ticket.code, Record(shared.slots + ticket % SLOTS * (WORD * len(_Slot._fields)), _Slot)
    with code.when(slot.ticket.equals(ticket) & (slot.passes > 0)):
        slot.update(passes=slot.passes - 1)
        result = code.call(door.function, *call)
        result.ir.tail = "tail"
        code.leave(result)


def _define_asking(code: Code) -> None:
    """For a call whose own ticket has no pass."""
    address, door_address, ticket, *call = code.arguments
    shared, door = Record(address, _Shared), Record(door_address, Door)
    receiver, arguments, flagged_count, keywords = call
    total, bulk = _argument_count(shared, flagged_count, keywords), code.variable(_bulk(shared, receiver))
    with code.when(total > _MOST_ARGUMENTS):
        code.leave(code.call(door.function, *call))
    with code.loop(0, total * WORD, WORD) as offset:
        bulk.add(_bulk(shared, (arguments + offset).load()))
    is_slight = bulk.get() < door.slight_bulk
    number = (is_slight & shared.lumps_slight_calls.differs(0)).select(door_address, ticket)
    _leave_on_a_pass(shared, door, number, call)

    asked = code.room((3 + _MOST_ARGUMENTS) * WORD)
    made = code.call(shared.PyLong_FromSsize_t, number), code.call(shared.PyBool_FromLong, is_slight.select(1, 0))
    with code.when(made[0].equals(0)):
        code.leave(0)
    for position, argument in enumerate((*made, receiver)):
        (asked + position * WORD).store(argument)
    code.copy(asked + 3 * WORD, arguments, total * WORD)
    answer = code.call(shared.PyObject_Vectorcall, door.consider, asked, (flagged_count & _WITHOUT_FLAG) + 3, keywords)
    for argument in made:
        code.call(shared.Py_DecRef, argument)
    with code.when(answer.equals(0)):
        _leave_unless_too_deep(shared)
        code.leave(code.call(door.function, *call))
    with code.when(class_of(answer).differs(shared.tuple)):
        code.leave(answer)

    # NumPy is called from here, so that its warnings and tracebacks name the caller's line.
    result = code.variable(code.call(door.function, *call))
    with code.when(result.get().differs(0) & (code.call(shared.PyTuple_Size, answer) > 0)):
        outcome = code.call(shared.PyObject_CallNoArgs, code.call(shared.PyTuple_GetItem, answer, 0))
        with code.when(outcome.equals(0)):
            _leave_unless_too_deep(shared, answer, result.get())
        code.call(shared.Py_DecRef, outcome)
    code.call(shared.Py_DecRef, answer)
    code.leave(result.get())


def _leave_unless_too_deep(shared: Record, *owned: Value) -> None:
    """For when Python has raised. NumPy needs no frames of Python, so a RecursionError in ours is not the program's."""
    code = shared.address.code
    with code.when(code.call(shared.PyErr_ExceptionMatches, shared.recursion_error).resized(I32).equals(0)):
        for reference in owned:
            code.call(shared.Py_DecRef, reference)
        code.leave(0)
    code.call(shared.PyErr_Clear)


@dataclass(frozen=True)
class GateCode(Routine):
    """(shared, gates): keeps the first address, where the doors follow `_Shared`, and lists each one's gate."""

    are_methods: tuple[bool, ...]
    header_bytes: int = object.__basicsize__  # differs between builds of Python

    def define(self, module: ir.Module) -> None:
        kept = ir.GlobalVariable(module, I64, "shared")
        kept.initializer, kept.linkage = I64(0), "internal"
        with self.helper(module, "ask", "shared door ticket receiver arguments count keywords") as ask:
            _define_asking(ask)
        with self.entry(module, "shared gates") as code:
            code.builder.store(code.arguments[0].ir, kept)
            for number, is_method in enumerate(self.are_methods):
                with self.helper(module, f"gate_{number}", "receiver arguments count keywords") as own:
                    shared = Value(own, own.builder.load(kept))
                    door = shared + WORD * (len(_Shared._fields) + number * len(Door._fields))
                    ticket = _ticket(Record(shared, _Shared), door, own.arguments, is_method)
                    _leave_on_a_pass(Record(shared, _Shared), Record(door, Door), ticket, own.arguments)
                    own.leave(own.call(ask, shared, door, ticket, *own.arguments))
                (code.arguments[1] + number * WORD).store(Value(code, own.function).cast("ptrtoint", I64))


class Gate:
    """A process has one, for ever, as a thread may be inside it at any time."""

    def __init__(self, doors: Sequence[Door]) -> None:
        self._slots = (ctypes.c_int64 * (SLOTS * len(_Slot._fields)))()
        words = [0, ctypes.addressof(self._slots), *map(id, (np.ndarray, str, type, bool, tuple, RecursionError))]
        words += [python_function(name) for name in _Shared._fields if name.startswith("Py")]
        words += [word for door in doors for word in door._replace(consider=id(door.consider))]
        self._shared, self.addresses = (ctypes.c_size_t * len(words))(*words), (ctypes.c_size_t * len(doors))()
        routine = compiled(GateCode(GENERIC, tuple(door.is_method for door in doors)))
        ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(routine.address)(
            self._shared, self.addresses
        )
        self._spenders: dict[int, tuple[int, Callable[[int], None]]] = {}
        for_ever((self, doors, routine))

    def lump_slight_calls(self, lumps: bool) -> None:
        self._shared[_Shared._fields.index("lumps_slight_calls")] = lumps

    def grant(self, ticket: int, passes: int, spent: Callable[[int], None]) -> None:
        """`spent` is later told how many were used."""
        self._settle(slot := ticket % SLOTS)
        self._slots[2 * slot], self._slots[2 * slot + 1], self._spenders[slot] = ticket, passes, (passes, spent)

    def settle(self) -> None:
        """Takes back every pass."""
        for slot in list(self._spenders):
            self._settle(slot)

    def _settle(self, slot: int) -> None:
        if spender := self._spenders.pop(slot, None):
            unused, self._slots[2 * slot + 1] = self._slots[2 * slot + 1], 0
            spender[1](spender[0] - unused)
