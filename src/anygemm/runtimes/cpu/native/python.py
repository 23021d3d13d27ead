"""CPython's C API, as generated code calls it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anygemm.generators.cpu.ir.code import I32, WORD, Operand, Record, Value

MOST_OWNED = 16


class Surroundings(NamedTuple):
    """The addresses that the code needs. Those named as in CPython's C API are its functions."""

    look_up: int  # the table's `get`, whose result is ours even if another thread drops the entry at once
    readers: int
    none: int
    declined: int
    ndarray: int
    new_ndarray: int  # PyArray_NewFromDescr
    exception: int
    pool: int
    spent: int
    Py_IncRef: int
    Py_DecRef: int
    PyBytes_FromStringAndSize: int
    PyDict_GetItem: int
    PyErr_Clear: int
    PyErr_ExceptionMatches: int
    PyErr_Occurred: int
    PyEval_RestoreThread: int
    PyEval_SaveThread: int
    PyLong_AsSsize_t: int
    PyLong_AsVoidPtr: int
    PyLong_FromSsize_t: int
    PyObject_Hash: int
    PyObject_Vectorcall: int
    PyTuple_GetItem: int
    PyTuple_New: int
    PyTuple_SetItem: int
    PyTuple_Size: int


def class_of(thing: Value) -> Value:
    return (thing + (object.__basicsize__ - WORD)).load()


def content(text: Value) -> Value:
    """Of a bytes object."""
    return text + (bytes.__basicsize__ - 1)


class Interpreter:
    """For a function that returns a new reference, or null with an exception set."""

    def __init__(self, surroundings: Value, owned: Value) -> None:
        """`owned` holds a count, and has room for the references that the function's caller is then to drop."""
        self.code, self.known, self.owned = surroundings.code, Record(surroundings, Surroundings), owned

    def call(self, function: str, *inputs: Operand) -> Value:
        return self.code.call(getattr(self.known, function), *inputs)

    def call_object(self, function: Value, *inputs: Value) -> Value:
        arguments = self.code.room(WORD * (len(inputs) + 1))
        for position, argument in enumerate(inputs):
            (arguments + WORD * position).store(argument)
        return self.call("PyObject_Vectorcall", function, arguments, len(inputs), 0)

    def checked(self, reference: Value) -> Value:
        with self.code.when(reference.equals(0)):
            self.code.leave(0)
        return reference

    def own(self, reference: Value) -> Value:
        self.checked(reference)
        self.owned.store(count := self.owned.load() + 1)
        (self.owned + count * WORD).store(reference)
        return reference

    def shared(self, reference: Value) -> Value:
        self.call("Py_IncRef", reference)
        return reference

    def give(self, reference: Value) -> None:
        self.code.leave(self.shared(reference))

    def text(self, start: Value, end: Value) -> Value:
        return self.own(self.call("PyBytes_FromStringAndSize", start, end - start))

    def decline_if(self, condition: Value) -> None:
        """Leaves the call to Python, which will meet any error again and say more of it. Ctrl-C is passed on."""
        with self.code.when(condition):
            with self.code.when(self.call("PyErr_Occurred").differs(0)):
                self.checked(self.call("PyErr_ExceptionMatches", self.known.exception).resized(I32))
                self.call("PyErr_Clear")
            self.give(self.known.declined)

    def new_tuple(self, length: Operand, item: Callable[[Value], Value]) -> Value:
        """`item` gives a new reference for each position. It is asked from the last to the first."""
        made = self.own(self.call("PyTuple_New", length))
        with self.code.loop(0, length) as done:
            position = length - 1 - done
            self.call("PyTuple_SetItem", made, position, self.checked(item(position)))
        return made

    def field(self, named_tuple: Value, layout: Any, name: str) -> Value:
        return self.call("PyTuple_GetItem", named_tuple, layout._fields.index(name))

    def is_given(self, reference: Value) -> Value:
        return reference.differs(self.known.none)
