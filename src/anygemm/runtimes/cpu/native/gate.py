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

from anygemm.generators.cpu.code import I32, I64, WORD, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import Routine
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.native.arrays import NumpyArray, NumpyType
from anygemm.runtimes.cpu.pool import for_ever, python_function

SLOTS = 1 << 16
_MOST_ARGUMENTS = 72
_MIXER, _SIZE_MIXER = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D
_WEIGHT_WITHOUT_BLAS = 64  # of an element, in a call's bulk


class Door(NamedTuple):
    """One of NumPy's functions. It is called with (self, arguments, count, keywords), as is the gate in its place."""

    function: int
    consider: Any  # (ticket, is_slight, self, *arguments, **keywords) -> the result, or () or (after,) to leave it
    slight_bulk: int  # a call with less is slight


class _Shared(NamedTuple):
    lumps_slight_calls: int  # if set, they have one ticket for each door
    slots: int
    ndarray: int
    str: int
    type: int
    bool: int
    tuple: int
    Py_DecRef: int
    PyBool_FromLong: int
    PyLong_FromSsize_t: int
    PyObject_CallNoArgs: int
    PyObject_Hash: int
    PyObject_Vectorcall: int
    PyTuple_GetItem: int
    PyTuple_Size: int


class _Slot(NamedTuple):
    ticket: int
    passes: int


def _class_of(thing: Value) -> Value:
    return (thing + (object.__basicsize__ - WORD)).load()


class _Ticket:
    def __init__(self, shared: Record, door: Value) -> None:
        self.code, self.shared = door.code, shared
        self.hash, self.bulk = self.code.variable(door), self.code.variable(0)

    def mix(self, word: Value) -> None:
        self.hash.set((self.hash.get() + word) * _MIXER)

    def add(self, argument: Value) -> None:
        code, shared, kind = self.code, self.shared, _class_of(argument)
        with code.either(kind.equals(shared.ndarray)) as (array, other):
            with array:
                self._add_array(Record(argument + object.__basicsize__, NumpyArray))
            with other:
                self.mix((kind.equals(shared.type) | kind.equals(shared.bool)).select(argument, kind))
                with code.when(kind.equals(shared.str)):
                    self.mix(code.call(shared.PyObject_Hash, argument))

    def _add_array(self, array: Record) -> None:
        element = Record(array.dtype + object.__basicsize__, NumpyType).element
        dimensions, letter = array.field("dimensions").load(I32).resized(I64), (element >> 8) & 0xFF | ord(" ")
        suits_blas = (letter.equals(ord("f")) | letter.equals(ord("d"))) & (dimensions <= 2)
        bulk = self.code.variable(suits_blas.select(1, _WEIGHT_WITHOUT_BLAS))
        self.mix(element)
        with self.code.loop(0, dimensions * WORD, WORD) as offset:
            size = (array.shape + offset).load()
            self.mix(size * _SIZE_MIXER + (array.strides + offset).load())
            bulk.set((bulk.get() * size.at_most(1 << 30)).at_most(1 << 30))
        self.bulk.add(bulk.get())


def _define_gate(code: Code) -> None:
    address, door_address, *call = code.arguments
    shared, door = Record(address, _Shared), Record(door_address, Door)
    receiver, arguments, flagged_count, keywords = call
    ticket, count = _Ticket(shared, door_address), flagged_count & (2**63 - 1)
    total = code.variable(count)
    with code.when(keywords.differs(0)):
        total.add(code.call(shared.PyTuple_Size, keywords))
        ticket.mix(code.call(shared.PyObject_Hash, keywords))
    with code.when(total.get() > _MOST_ARGUMENTS):
        code.leave(code.call(door.function, *call))
    ticket.add(receiver)
    with code.loop(0, total.get() * WORD, WORD) as offset:
        ticket.add((arguments + offset).load())
    is_slight = ticket.bulk.get() < door.slight_bulk
    hashed = ticket.hash.get().with_sign(False)
    folded = (hashed ^ (hashed >> 40)) & (2**63 - 1)  # its high bits are the better mixed
    number = (is_slight & shared.lumps_slight_calls.differs(0)).select(door_address, folded)
    slot = Record(shared.slots + number % SLOTS * (WORD * len(_Slot._fields)), _Slot)
    with code.when(slot.ticket.equals(number) & (slot.passes > 0)):
        slot.update(passes=slot.passes - 1)
        code.leave(code.call(door.function, *call))

    asked = code.room((3 + _MOST_ARGUMENTS) * WORD)
    made = code.call(shared.PyLong_FromSsize_t, number), code.call(shared.PyBool_FromLong, is_slight.select(1, 0))
    with code.when(made[0].equals(0)):
        code.leave(0)
    for position, argument in enumerate((*made, receiver)):
        (asked + position * WORD).store(argument)
    code.copy(asked + 3 * WORD, arguments, total.get() * WORD)
    answer = code.call(shared.PyObject_Vectorcall, door.consider, asked, count + 3, keywords)
    for argument in made:
        code.call(shared.Py_DecRef, argument)
    with code.when(answer.equals(0)):
        code.leave(0)
    with code.when(_class_of(answer).differs(shared.tuple)):
        code.leave(answer)

    # NumPy is called from here, so that its warnings and tracebacks name the caller's line.
    result = code.variable(code.call(door.function, *call))
    with code.when(result.get().differs(0) & (code.call(shared.PyTuple_Size, answer) > 0)):
        outcome = code.call(shared.PyObject_CallNoArgs, code.call(shared.PyTuple_GetItem, answer, 0))
        code.call(shared.Py_DecRef, outcome.equals(0).select(result.get(), outcome))
        result.set(outcome.equals(0).select(0, result.get()))
    code.call(shared.Py_DecRef, answer)
    code.leave(result.get())


@dataclass(frozen=True)
class GateCode(Routine):
    """(shared, gates): keeps the first address, where the doors follow `_Shared`, and lists each one's gate."""

    doors: int
    header_bytes: int = object.__basicsize__  # differs between builds of Python

    def define(self, module: ir.Module) -> None:
        kept = ir.GlobalVariable(module, I64, "shared")
        kept.initializer, kept.linkage = I64(0), "internal"
        with self.helper(module, "gate", "shared door receiver arguments count keywords") as gate:
            _define_gate(gate)
        with self.entry(module, "shared gates") as code:
            code.builder.store(code.arguments[0].ir, kept)
            for number in range(self.doors):
                with self.helper(module, f"gate_{number}", "receiver arguments count keywords") as own:
                    shared = Value(own, own.builder.load(kept))
                    door = shared + WORD * (len(_Shared._fields) + number * len(Door._fields))
                    own.leave(own.call(gate, shared, door, *own.arguments))
                (code.arguments[1] + number * WORD).store(Value(code, own.function).cast("ptrtoint", I64))


class Gate:
    """A process has one, for ever, as a thread may be inside it at any time."""

    def __init__(self, doors: Sequence[Door]) -> None:
        self._slots = (ctypes.c_int64 * (SLOTS * len(_Slot._fields)))()
        words = [0, ctypes.addressof(self._slots), *map(id, (np.ndarray, str, type, bool, tuple))]
        words += [python_function(name) for name in _Shared._fields if name.startswith("Py")]
        words += [word for door in doors for word in door._replace(consider=id(door.consider))]
        self._shared, self.addresses = (ctypes.c_size_t * len(words))(*words), (ctypes.c_size_t * len(doors))()
        routine = compiled(GateCode(GENERIC, len(doors)))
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
