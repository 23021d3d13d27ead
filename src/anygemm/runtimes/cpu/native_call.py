"""A function for Python, in generated code, that runs a remembered product of NumPy arrays from start to finish.

It reads each array's type, shape and strides from NumPy's own structure, joins them into a key, and looks that up in
a dictionary. Python's interpreter would take longer over this than NumPy does over a whole small product.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anygemm import probing
from anygemm.generators.cpu.code import I32, I64, WORD, Code, Operand, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import Routine
from anygemm.problem.problem import MAX_ALIGNMENT
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.pool import for_ever, python_function
from anygemm.runtimes.cpu.runtime import the_pool

_MAX_DIMENSIONS = 64
_METH_FASTCALL = 0x80
_WRITABLE, _WARN_ON_WRITE = 0x400, -(1 << 31)  # among an array's flags


class NativeEntry(NamedTuple):
    """What the dictionary holds for a key."""

    numbers: bytes  # a packed `Numbers`
    record: bytes | Callable[[], bytes]  # a function if it depends on the thread count
    new_result: Callable[[], Any] | None  # None if the call has `out`
    kept: Any  # whatever the key and the record point to


class Numbers(NamedTuple):
    has_fixed_record: bool
    releases_gil: bool
    gives_scalar: bool
    # `out` overlaps an operand if the operand's distance from it lies strictly between these.
    a_lowest: int
    a_highest: int
    b_lowest: int
    b_highest: int


class _Array(NamedTuple):
    """NumPy's ABI: the fields that follow an array's object header."""

    data: int
    dimensions: int  # 32 bits
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int  # 32 bits


class _Context(NamedTuple):
    """The addresses that the code needs. Those named as in CPython's C API are its functions."""

    look_up: int  # the table's `get`, whose result is ours even if another thread drops the entry at once
    missed: int
    none: int
    no_index: int
    ndarray: int
    pool: int
    launch: int
    Py_IncRef: int
    Py_DecRef: int
    PyBytes_AsString: int
    PyBytes_FromStringAndSize: int
    PyEval_RestoreThread: int
    PyEval_SaveThread: int
    PyObject_CallNoArgs: int
    PyObject_Vectorcall: int
    PyObject_GetItem: int
    PyTuple_GetItem: int


def _fields(array: Value) -> Record:
    return Record(array + object.__basicsize__, _Array)


class _Generator:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.context = Record(code.arguments[0] + (bytes.__basicsize__ - 1), _Context)
        self.arrays = [(code.arguments[1] + WORD * slot).load() for slot in range(3)]
        self.has_out = self.arrays[2].differs(self.context.none)
        self.owned: list[Value] = []

    def call(self, function: str, *inputs: Operand) -> Value:
        return self.code.call(getattr(self.context, function), *inputs)

    def call_object(self, function: Value, *inputs: Value) -> Value:
        arguments = self.code.reserve(ir.ArrayType(I64, len(inputs)))
        for position, argument in enumerate(inputs):
            (arguments + WORD * position).store(argument)
        return self.call("PyObject_Vectorcall", function, arguments.cast("ptrtoint", I64), len(inputs), 0)

    def leave(self, result: Operand) -> None:
        for reference in self.owned:
            self.call("Py_DecRef", reference)
        self.code.leave(result)

    def own(self, reference: Value) -> Value:
        """A new reference, which is dropped on leaving. If it is null, an exception is already set."""
        with self.code.when(reference.equals(0)):
            self.leave(0)
        self.owned.append(reference)
        return reference

    def shared(self, reference: Value) -> Value:
        self.call("Py_IncRef", reference)
        return reference

    def give_up_if(self, condition: Value, key: Value) -> None:
        with self.code.when(condition):
            self.leave(self.call_object(self.context.missed, *self.arrays, key))

    def key(self) -> Value:
        code = self.code
        start = code.reserve(ir.ArrayType(I64, 3 * (2 + 2 * _MAX_DIMENSIONS))).cast("ptrtoint", I64)
        end = code.variable(start)

        def append(word: Value) -> None:
            end.get().store(word)
            end.add(WORD)

        def describe(array: Value) -> None:
            kind = (array + (object.__basicsize__ - WORD)).load()
            self.give_up_if(kind.differs(self.context.ndarray), self.context.none)
            fields = _fields(array)
            dimensions, flags = (fields.field(name).load(I32).resized(I64) for name in ("dimensions", "flags"))
            append(fields.dtype)
            append((flags & (_WRITABLE | _WARN_ON_WRITE)) | (dimensions << 16) | fields.data % MAX_ALIGNMENT)
            with code.loop(0, dimensions * WORD, WORD) as offset:
                append((fields.shape + offset).load())
                append((fields.strides + offset).load())

        describe(self.arrays[0])
        describe(self.arrays[1])
        with code.when(self.has_out):
            describe(self.arrays[2])
        return self.own(self.call("PyBytes_FromStringAndSize", start, end.get() - start))

    def run(self) -> None:
        code, key = self.code, self.key()
        entry = self.own(self.call_object(self.context.look_up, key))
        self.give_up_if(entry.equals(self.context.none), key)

        def item(name: str) -> Value:
            return self.call("PyTuple_GetItem", entry, NativeEntry._fields.index(name))

        def fixed_or_made(is_fixed: Value, fixed: Value, maker: Value) -> Value:
            chosen = code.variable(0)
            with code.either(is_fixed) as (keep, make):
                with keep:
                    chosen.set(self.shared(fixed))
                with make:
                    chosen.set(self.call("PyObject_CallNoArgs", maker))
            return self.own(chosen.get())

        numbers, recorder = Record(self.call("PyBytes_AsString", item("numbers")), Numbers), item("record")
        record = self.call("PyBytes_AsString", fixed_or_made(numbers.has_fixed_record.differs(0), recorder, recorder))
        result = fixed_or_made(self.has_out, self.arrays[2], item("new_result"))
        a, b, out = (_fields(array).data for array in (*self.arrays[:2], result))
        overlaps_a = (a - out > numbers.a_lowest) & (a - out < numbers.a_highest)
        overlaps_b = (b - out > numbers.b_lowest) & (b - out < numbers.b_highest)
        self.give_up_if(overlaps_a | overlaps_b, self.context.none)

        addresses, thread = code.record(_Addresses, a=a, b=b, out=out), code.variable(0)
        with code.when(numbers.releases_gil.differs(0)):
            thread.set(self.call("PyEval_SaveThread"))
        failed = self.call("launch", self.context.pool, record, addresses.address, 0, 0)
        with code.when(thread.get().differs(0)):
            self.call("PyEval_RestoreThread", thread.get())
        self.give_up_if(failed.differs(0), self.context.none)
        with code.when(numbers.gives_scalar.differs(0)):
            self.leave(self.call("PyObject_GetItem", result, self.context.no_index))
        self.leave(self.owned.pop())


class _Addresses(NamedTuple):
    a: int
    b: int
    out: int


@dataclass(frozen=True)
class NativeCall(Routine):
    """(context, arguments, count), where the context is a bytes object and the arguments are a, b and out."""

    layout: tuple[int, int] = (object.__basicsize__, bytes.__basicsize__)  # differs between builds of Python

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "context arguments count") as code:
            _Generator(code).run()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _layouts_hold() -> bool:
    """Whether an array and a bytes object lie as the code reads them. No pointer is followed until the rest agree."""
    array, text = np.empty((5, 7), np.int16)[1:, ::2], b"sample"
    kind, *words = (ctypes.c_size_t * (1 + len(_Array._fields))).from_address(id(array) + object.__basicsize__ - WORD)
    fields = _Array(*words)
    found = kind, fields.data, fields.dimensions % 2**32, fields.base, fields.dtype, fields.flags % 2**32
    if found != (id(np.ndarray), array.ctypes.data, array.ndim, id(array.base), id(array.dtype), array.flags.num):
        return False
    shape, strides = (tuple((ctypes.c_ssize_t * 2).from_address(at)) for at in (fields.shape, fields.strides))
    content = ctypes.string_at(id(text) + bytes.__basicsize__ - 1, len(text))
    return (shape, strides, content) == (array.shape, array.strides, text)


def native_call(table: dict[bytes, NativeEntry], missed: Callable[..., Any]) -> Callable[..., Any]:
    """A function of exactly (a, b, out). What it cannot run it passes to `missed`, with a `key` if one would help."""
    if not probing.holds(_layouts_hold):
        return functools.partial(missed, key=None)
    pool, objects = the_pool(), for_ever((table.get, missed, None, (), np.ndarray))
    functions = [python_function(name) for name in _Context._fields if name.startswith("Py")]
    context = _Context._make([*map(id, objects), pool.address, pool.launch_address, *functions])
    definition = for_ever(_MethodDefinition(b"matmul", for_ever(compiled(NativeCall(GENERIC))).address, _METH_FASTCALL))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    packed = struct.pack(f"{len(context)}Q", *context)
    return new_function(python_function("PyCFunction_NewEx"))(ctypes.addressof(definition), packed, None)
