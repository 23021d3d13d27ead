"""The function itself. It describes the arrays, joins that into a key, and finds in a table what to run.

An *exact* key holds the shapes and strides, and leads to a plan's record. Failing that, a small product has a *general*
key, which holds only its types and its `Kind`, and leads to a record that is fitted to the call.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.generators.cpu import small, unplanned
from anygemm.generators.cpu.code import WORD, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import Routine
from anygemm.problem.normalise import FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.runtimes.cpu.jit import compiled
from anygemm.runtimes.cpu.native import arrays
from anygemm.runtimes.cpu.native.arrays import Described, Reader
from anygemm.runtimes.cpu.native.python import MOST_OWNED, Interpreter, Surroundings, content
from anygemm.runtimes.cpu.native.shapes import MOST_ARRAYS, Shapes
from anygemm.runtimes.cpu.pool import for_ever, python_function
from anygemm.runtimes.cpu.runtime import the_pool

_METH_FASTCALL = 0x80
_MOST_RECORD_BYTES = 1024 + MOST_ARRAYS * unplanned.PLACE_BYTES
_ACCOUNTS = 1 << 12
# Work is counted in multiply-adds, with some more for each row and each matrix.
_BRIEF_WORK = 1 << 16  # a product that takes less keeps the GIL, as getting it back could take far longer
_WORK_OF_PLANNING = 1 << 27
_WORK_OF_COMPILING = 1 << 32  # as a plan for a shallow product may


class NativeEntry(NamedTuple):
    """What the table holds for a key."""

    numbers: bytes  # a packed `Numbers`
    # The address of a `PoolLaunch`, then its record. If they depend on the thread count, a function gives them.
    launch: bytes | Callable[[], bytes]
    pack_scalars: Callable[[Any], bytes] | None
    empty: Callable[[Any, Any], Any]  # makes a result of a shape and a type
    shape: tuple[int, ...]
    dtype: Any
    finish: Callable[[Any, Any, None], Any]  # as an adapter's. It is called for `out` and for a result with no axes.
    kept: Any  # whatever the key and the record point to


class Numbers(NamedTuple):
    launch_bytes: int  # 0 if a function gives them, and -1 if Python is to run such products
    releases_gil: bool
    itemsize: int  # of the result


class _Account(NamedTuple):
    """The work done without a plan for one exact key. Another key may take its place."""

    key_hash: int
    work: int


class _Generator:
    """(surroundings, owned, caller, arrays, scalars)"""

    def __init__(self, code: Code, describe: Code) -> None:
        self.code, self.describe, self.python = code, describe, Interpreter(*code.arguments[:2])
        self.caller, self.arrays, self.scalars = code.arguments[2:]
        self.known, self.count = self.python.known, self.python.call("PyTuple_Size", self.arrays)
        self.addresses, self.described = code.room(MOST_ARRAYS * WORD), code.room(MOST_ARRAYS * WORD)
        self.buffer = code.room(MOST_ARRAYS * arrays.MOST_BYTES)

    def run(self) -> None:
        code, python = self.code, self.python
        self.decline_if(self.count > MOST_ARRAYS)
        self.out = python.call("PyTuple_GetItem", self.arrays, OUT_SLOT)
        key = self.describe_arrays()
        with code.when(python.is_given(self.out)):
            self.decline_overlap()
        entry = code.variable(self.look_up(key))
        launch, shape, releases_gil = code.variable(0), code.variable(0), code.variable(0)
        with code.either(python.is_given(entry.get())) as (planned, unplanned):
            for branch, prepare in ((planned, self.planned), (unplanned, self.unplanned)):
                with branch:
                    prepared = prepare(entry.get(), key)
                    for variable, value in zip((entry, launch, shape, releases_gil), prepared, strict=True):
                        variable.set(value)
        self.multiply(entry.get(), launch.get(), shape.get(), releases_gil.get())

    def decline_if(self, condition: Value) -> None:
        with self.code.when(condition):
            self.python.give(self.known.declined)

    def field(self, entry: Value, name: str) -> Value:
        return self.python.field(entry, NativeEntry, name)

    def numbers(self, entry: Value) -> Record:
        return Record(content(self.field(entry, "numbers")), Numbers)

    def describe_arrays(self) -> Value:
        code, end = self.code, self.code.variable(self.buffer)
        with code.loop(0, self.count) as slot:
            array, described = self.python.call("PyTuple_GetItem", self.arrays, slot), Record(end.get(), Described)
            (self.described + slot * WORD).store(end.get())
            described.update(**dict.fromkeys(Described._fields, 0))
            with code.when(self.python.is_given(array) | slot.differs(OUT_SLOT)):
                address = code.call(self.describe, code.arguments[0], array, end.get(), 0)
                self.decline_if(address.equals(0))
                (self.addresses + slot * WORD).store(address)
            end.set(arrays.end_of(described))
        return self.python.text(self.buffer, end.get())

    def decline_overlap(self) -> None:
        """An operand of the epilogue may be `out` itself."""
        code = self.code

        def extent(slot: Value | int) -> tuple[Value, Value, Value]:
            address = (self.addresses + slot * WORD).load()
            low, high = arrays.span(Record((self.described + slot * WORD).load(), Described))
            return address + low, address + high, self.python.call("PyTuple_GetItem", self.arrays, slot)

        out_low, out_high, _ = extent(OUT_SLOT)
        with code.loop(0, self.count) as slot, code.when(slot.differs(OUT_SLOT)):
            low, high, array = extent(slot)
            self.decline_if(
                (low < out_high) & (out_low < high) & (array.differs(self.out) | (slot < FIRST_OPERAND_SLOT))
            )

    def look_up(self, key: Value) -> Value:
        entry = self.python.call_object(self.known.look_up, self.python.pair(self.caller, key))
        with self.code.when(entry.equals(0)):  # an option cannot be hashed, of which Python will say more
            self.python.call("PyErr_Clear")
            self.python.give(self.known.declined)
        return self.python.own(entry)

    def planned(self, entry: Value, key: Value) -> tuple[Value, ...]:
        numbers, launch = self.numbers(entry), self.code.variable(self.field(entry, "launch"))
        with self.code.when(numbers.launch_bytes.equals(0)):
            launch.set(self.python.own(self.python.call_object(launch.get())))
        return entry, content(launch.get()), self.field(entry, "shape"), numbers.releases_gil

    def unplanned(self, _: Value, key: Value) -> tuple[Value, ...]:
        code, python = self.code, self.python
        general_key, wants_plan = code.variable(self.known.none), code.builder.append_basic_block("wants_plan")

        def require(condition: Value) -> None:
            onward = code.builder.append_basic_block("onward")
            code.builder.cbranch(condition.ir, onward, wants_plan)
            code.builder.position_at_end(onward)

        shapes, start = Shapes(self.described, self.count, require), code.room((2 + 3 * MOST_ARRAYS) * WORD)
        general_key.set(python.text(start, shapes.write_key(start)))
        require(python.is_given(entry := self.look_up(general_key.get())))
        general_key.set(self.known.none)
        numbers, (outer, inner, m, n, k) = self.numbers(entry), shapes.sizes
        work = outer * inner * (m * (n + 16) * k + 1024)
        limit = (k <= small.SHALLOW).select(_WORK_OF_COMPILING, _WORK_OF_PLANNING)
        require((numbers.launch_bytes > 0) & (self.charge(key, work) < limit))
        with code.builder.goto_block(wants_plan):
            python.give(python.pair(key, general_key.get()))

        launch = code.room(_MOST_RECORD_BYTES)
        code.copy(launch, content(self.field(entry, "launch")), numbers.launch_bytes)
        shapes.place_result(numbers.itemsize)
        unplanned.fit(launch + WORD, launch + numbers.launch_bytes, shapes.sizes, shapes.places)
        shape = python.own(python.call("PyTuple_New", shapes.rank))

        def set_size(position: Value, size: Value) -> None:
            python.call("PyTuple_SetItem", shape, position, python.checked(python.call("PyLong_FromSsize_t", size)))

        shapes.each_result_size(set_size)
        return entry, launch, shape, (work > _BRIEF_WORK).select(1, 0)

    def charge(self, key: Value, work: Value) -> Value:
        """Returns the work that earlier calls with this key have done."""
        key_hash = self.python.call("PyObject_Hash", key)
        account = Record(self.known.spent + key_hash % _ACCOUNTS * (WORD * len(_Account._fields)), _Account)
        before = account.key_hash.equals(key_hash).select(account.work, 0)
        account.update(key_hash=key_hash, work=before + work)
        return before

    def multiply(self, entry: Value, launch: Value, shape: Value, releases_gil: Value) -> None:
        code, python = self.code, self.python
        result, scalars, thread = code.variable(self.out), code.variable(0), code.variable(0)
        with code.when(python.is_given(pack := self.field(entry, "pack_scalars"))):
            scalars.set(content(python.own(python.call_object(pack, self.scalars))))
        with code.when(self.out.equals(self.known.none)):
            result.set(python.own(python.call_object(self.field(entry, "empty"), shape, self.field(entry, "dtype"))))
            address = code.call(self.describe, code.arguments[0], result.get(), self.buffer, 1)
            self.decline_if(address.equals(0))
            (self.addresses + OUT_SLOT * WORD).store(address)
        with code.when(releases_gil.differs(0)):
            thread.set(python.call("PyEval_SaveThread"))
        failed = code.call(launch.load(), self.known.pool, launch + WORD, self.addresses, scalars.get(), 0)
        with code.when(thread.get().differs(0)):
            python.call("PyEval_RestoreThread", thread.get())
        self.decline_if(failed.differs(0))
        with code.when(python.is_given(self.out) | python.call("PyTuple_Size", shape).equals(0)):
            code.leave(python.call_object(self.field(entry, "finish"), result.get(), self.arrays, self.known.none))
        python.give(result.get())


@dataclass(frozen=True)
class NativeCall(Routine):
    """(surroundings, arguments, count), where the surroundings are in a bytes object."""

    layout: tuple[int, int] = (object.__basicsize__, bytes.__basicsize__)  # differs between builds of Python

    def define(self, module: ir.Module) -> None:
        with self.helper(module, "describe", "surroundings array described is_new") as describe:
            arrays.define_describe(describe)
        with self.helper(module, "run", "surroundings owned caller arrays scalars") as run:
            _Generator(run, describe).run()
        with self.entry(module, "surroundings arguments count") as code:
            surroundings, owned = content(code.arguments[0]), code.room((1 + MOST_OWNED) * WORD)
            owned.store(0)
            given = [(code.arguments[1] + position * WORD).load() for position in range(3)]
            result = code.call(run, surroundings, owned, *given)
            with code.loop(1, owned.load() + 1) as number:
                Interpreter(surroundings, owned).call("Py_DecRef", (owned + number * WORD).load())
            code.leave(result)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def native_call(
    table: dict[tuple[Any, bytes], NativeEntry], readers: dict[type, Reader], declined: tuple[None, None]
) -> Callable[[Any, tuple[Any, ...], Any], Any]:
    """A function of exactly (caller, arrays, scalars), where `arrays` is a tuple: a, b, out or None, and the others.

    It looks for (caller, key) in the table, and returns the result. If it cannot, it returns the exact key and the
    general one that would help, either of which may be None.
    """
    spent = (ctypes.c_int64 * (_ACCOUNTS * len(_Account._fields)))()
    objects = for_ever((table.get, readers, None, declined, np.ndarray))
    functions = [python_function(name) for name in Surroundings._fields if name.startswith("Py")]
    known = Surroundings._make([*map(id, objects), the_pool().address, ctypes.addressof(for_ever(spent)), *functions])
    definition = for_ever(_MethodDefinition(b"gemm", for_ever(compiled(NativeCall(GENERIC))).address, _METH_FASTCALL))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    packed = struct.pack(f"{len(known)}Q", *known)
    return new_function(python_function("PyCFunction_NewEx"))(ctypes.addressof(definition), packed, None)
