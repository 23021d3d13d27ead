"""Generates calls of CPython's C API, with the reference counting and error handling that they need."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anygemm.generators.cpu.ir.code import I32, WORD, Operand, Record, Value

MOST_OWNED = 16  # the most references that one call may register with `Interpreter.own`


class Surroundings(NamedTuple):
    """The addresses of the objects and functions that the generated call uses.

    A field whose name starts with "Py" is the function of that name in CPython's C API.
    """

    look_up: int  # the table's `get`. It returns a new reference, so another thread may safely drop the entry.
    readers: int  # the dict that gives the `Reader` for each class of array
    none: int
    declined: int  # the object to return when the call is left to Python
    ndarray: int
    new_ndarray: int  # PyArray_NewFromDescr
    exception: int  # the class Exception
    pool: int  # the thread pool's state, which a `PoolLaunch` takes
    spent: int  # the hash table that counts, for each exact key, the work done without a plan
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
    """Generates a load of an object's class, which is the last word of the object header."""
    return (thing + (object.__basicsize__ - WORD)).load()


def content(text: Value) -> Value:
    """Returns the address of the data in a bytes object. The object's basic size counts one byte of that data."""
    return text + (bytes.__basicsize__ - 1)


class Interpreter:
    """Generates C API calls inside a function that returns a new reference, or null with an exception set."""

    def __init__(self, surroundings: Value, owned: Value) -> None:
        """Takes the address of the `Surroundings`, and the address of the list to which `own` adds references.

        The list is a count followed by room for MOST_OWNED references. The function's caller releases them afterwards.
        """
        self.code, self.known, self.owned = surroundings.code, Record(surroundings, Surroundings), owned

    def call(self, function: str, *inputs: Operand) -> Value:
        return self.code.call(getattr(self.known, function), *inputs)

    def call_object(self, function: Value, *inputs: Value) -> Value:
        """Calls a Python object with positional arguments. The result is a new reference, or null."""
        arguments = self.code.room(WORD * (len(inputs) + 1))
        for position, argument in enumerate(inputs):
            (arguments + WORD * position).store(argument)
        return self.call("PyObject_Vectorcall", function, arguments, len(inputs), 0)

    def checked(self, reference: Value) -> Value:
        """Returns `reference`, after generating code that exits the function with null if it is null."""
        with self.code.when(reference.equals(0)):
            self.code.leave(0)
        return reference

    def own(self, reference: Value) -> Value:
        """Checks a new reference for null, and registers it to be released after the function returns."""
        self.checked(reference)
        self.owned.store(count := self.owned.load() + 1)
        (self.owned + count * WORD).store(reference)
        return reference

    def shared(self, reference: Value) -> Value:
        """Increments an object's reference count, and returns the object."""
        self.call("Py_IncRef", reference)
        return reference

    def give(self, reference: Value) -> None:
        """Exits the function with a new reference to the object."""
        self.code.leave(self.shared(reference))

    def text(self, start: Value, end: Value) -> Value:
        """Makes a bytes object from the memory between two addresses, and registers it with `own`."""
        return self.own(self.call("PyBytes_FromStringAndSize", start, end - start))

    def decline_if(self, condition: Value) -> None:
        """Exits the function with `Surroundings.declined` if the condition holds, which leaves the call to Python.

        A pending Exception is cleared, since Python will meet the same error again and explain it better. Any other
        pending error, such as KeyboardInterrupt, is passed on.
        """
        with self.code.when(condition):
            with self.code.when(self.call("PyErr_Occurred").differs(0)):
                self.checked(self.call("PyErr_ExceptionMatches", self.known.exception).resized(I32))
                self.call("PyErr_Clear")
            self.give(self.known.declined)

    def new_tuple(self, length: Operand, item: Callable[[Value], Value]) -> Value:
        """Makes a tuple, and registers it with `own`.

        `item` generates a new reference for a given position. The positions are filled from the last to the first.
        """
        made = self.own(self.call("PyTuple_New", length))
        with self.code.loop(0, length) as done:
            position = length - 1 - done
            self.call("PyTuple_SetItem", made, position, self.checked(item(position)))
        return made

    def field(self, named_tuple: Value, layout: Any, name: str) -> Value:
        """Returns a borrowed reference to a field of a Python NamedTuple whose class is `layout`."""
        return self.call("PyTuple_GetItem", named_tuple, layout._fields.index(name))

    def is_given(self, reference: Value) -> Value:
        """Whether the object is not None."""
        return reference.differs(self.known.none)
