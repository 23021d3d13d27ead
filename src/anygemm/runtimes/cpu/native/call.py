"""The function itself. It describes the arrays, joins that into a key, and finds in a table what to run.

An *exact* key holds the shapes and strides, and whether A starts where B does. It leads to a plan's record. Failing
that, a small product has a *general* key, which holds only its types and its `Kind`, and leads to a record that is
fitted to the call.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.slots import A_SLOT, B_SLOT, FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.generators.cpu.families import unplanned
from anygemm.generators.cpu.ir.code import WORD, Code, Record, Value
from anygemm.generators.cpu.isa import GENERIC
from anygemm.generators.cpu.launch import Routine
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
# Work is counted in multiply-adds. A product asks for a plan when it has done as much without one as that would cost.
_WORK_OF_A_MATRIX = 1 << 10
_WORK_OF_FITTING = 1 << 14
_BRIEF_WORK = 1 << 16  # a product that takes less keeps the GIL, as getting it back could take far longer
_WORK_FOR_THREADS = 1 << 20
_WORK_OF_PLANNING = 1 << 27


class NativeEntry(NamedTuple):
    """What the table holds for a key."""

    numbers: bytes  # a packed `Numbers`, and then the result's sizes
    # The address of a `PoolLaunch`, then its record. If they depend on the thread count, a function gives them.
    launch: bytes | Callable[[], bytes]
    stream: Callable[[], int] | None  # for a GPU's launch
    pack_scalars: Callable[[Any], bytes] | None
    empty: Callable[..., Any] | None  # with `dtype`, as `new_array` takes them
    dtype: Any
    finish: Callable[[Any, Any, None], Any]  # as an adapter's. It is called for `out` and for a result with no axes.
    kept: Any  # whatever the key and the record point to


class Numbers(NamedTuple):
    launch_bytes: int  # 0 if a function gives them, and -1 if Python is to run such products
    releases_gil: bool
    itemsize: int  # of the result
    rank: int


class _Account(NamedTuple):
    """The work done without a plan for one exact key. Another key may take its place."""

    key_hash: int
    work: int


class _Prepared(NamedTuple):
    entry: Value
    launch: Value  # the address of what `NativeEntry.launch` holds
    releases_gil: Value
    rank: Value
    sizes: Value  # the address of the result's


class _Generator:
    """(surroundings, owned, caller, arrays, scalars, transposed)"""

    def __init__(self, code: Code, describe: Code) -> None:
        self.code, self.describe, self.python = code, describe, Interpreter(*code.arguments[:2])
        self.caller, self.arrays, self.scalars, self.transposed = code.arguments[2:]
        self.known, self.count = self.python.known, self.python.call("PyTuple_Size", self.arrays)
        self.addresses, self.described = code.room(MOST_ARRAYS * WORD), code.room(MOST_ARRAYS * WORD)
        self.buffer = code.room(WORD + MOST_ARRAYS * arrays.MOST_BYTES)

    def run(self) -> None:
        code, python = self.code, self.python
        python.decline_if((self.count <= OUT_SLOT) | (self.count > MOST_ARRAYS))
        self.out = python.call("PyTuple_GetItem", self.arrays, OUT_SLOT)
        key = self.describe_arrays()
        with code.when(python.is_given(self.out)):
            self.decline_overlap()
        entry, prepared = self.look_up(key), code.record(_Prepared)
        with code.either(python.is_given(entry)) as (planned, unplanned):
            with planned:
                prepared.update(**self.planned(entry)._asdict())
            with unplanned:
                prepared.update(**self.unplanned(key)._asdict())
        self.multiply(prepared)

    def field(self, entry: Value, name: str) -> Value:
        return self.python.field(entry, NativeEntry, name)

    def numbers(self, entry: Value) -> Record:
        return Record(content(self.field(entry, "numbers")), Numbers)

    def describe_arrays(self) -> Value:
        """Returns the exact key."""
        code, end = self.code, self.code.variable(self.buffer + WORD)
        with code.loop(0, self.count) as slot:
            array, described = self.python.call("PyTuple_GetItem", self.arrays, slot), Record(end.get(), Described)
            (self.described + slot * WORD).store(end.get())
            described.update(**dict.fromkeys(Described._fields, 0))
            with code.when(self.python.is_given(array) | slot.differs(OUT_SLOT)):
                address = code.call(self.describe, code.arguments[0], array, end.get(), 0)
                self.python.decline_if(address.equals(0))
                (self.addresses + slot * WORD).store(address)
            with code.when(slot.equals(self.transposed)):
                arrays.reverse_last_axes(described)
            end.set(arrays.end_of(described))
        a, b = ((self.addresses + slot * WORD).load() for slot in (A_SLOT, B_SLOT))
        self.buffer.store(self.caller + a.equals(b).select(1, 0))  # an `id` is even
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
            is_twin = array.equals(self.out) & (slot >= FIRST_OPERAND_SLOT)
            self.python.decline_if((low < out_high) & (out_low < high) & is_twin.equals(0))

    def look_up(self, key: Value) -> Value:
        return self.python.own(self.python.call_object(self.known.look_up, key))

    def planned(self, entry: Value) -> _Prepared:
        numbers, launch = self.numbers(entry), self.code.variable(self.field(entry, "launch"))
        with self.code.when(numbers.launch_bytes.equals(0)):
            launch.set(self.python.own(self.python.call_object(launch.get())))
        sizes = numbers.address + WORD * len(Numbers._fields)
        return _Prepared(entry, content(launch.get()), numbers.releases_gil, numbers.rank, sizes)

    def unplanned(self, key: Value) -> _Prepared:
        code, python = self.code, self.python
        general_key, wants_plan = code.variable(self.known.none), code.builder.append_basic_block("wants_plan")

        def require(condition: Value) -> None:
            onward = code.builder.append_basic_block("onward")
            code.builder.cbranch(condition.ir, onward, wants_plan)
            code.builder.position_at_end(onward)

        shapes, start = Shapes(self.described, self.count, require), code.room((3 + 3 * MOST_ARRAYS) * WORD)
        start.store(self.caller)
        general_key.set(python.text(start, shapes.write_key(start + WORD)))
        require(python.is_given(entry := self.look_up(general_key.get())))
        general_key.set(self.known.none)
        numbers, (outer, inner, m, n, k) = self.numbers(entry), shapes.sizes
        work = outer * inner * (m * (n + 16) * (k + 8) + _WORK_OF_A_MATRIX)
        would_share = work > _WORK_FOR_THREADS  # so a plan would save most of its time
        loss = would_share.select(4 * work, work + _WORK_OF_FITTING)
        require((numbers.launch_bytes > 0) & (self.charge(key, loss) < _WORK_OF_PLANNING))
        with code.builder.goto_block(wants_plan):
            keys = python.new_tuple(2, lambda at: python.shared(at.equals(0).select(key, general_key.get())))
            python.give(keys)

        launch = code.room(_MOST_RECORD_BYTES)
        code.copy(launch, content(self.field(entry, "launch")), numbers.launch_bytes)
        shapes.place_result(numbers.itemsize)
        unplanned.fit(launch + WORD, launch + numbers.launch_bytes, shapes.sizes, shapes.places, shapes.streams_b)
        return _Prepared(entry, launch, (work > _BRIEF_WORK).select(1, 0), shapes.rank, shapes.result_sizes())

    def charge(self, key: Value, work: Value) -> Value:
        """Returns the work that earlier calls with this key have done."""
        key_hash = self.python.call("PyObject_Hash", key)
        account = Record(self.known.spent + key_hash % _ACCOUNTS * (WORD * len(_Account._fields)), _Account)
        before = account.key_hash.equals(key_hash).select(account.work, 0)
        account.update(key_hash=key_hash, work=before + work)
        return before

    def multiply(self, prepared: Record) -> None:
        code, python, entry, launch = self.code, self.python, prepared.entry, prepared.launch
        result, scalars, stream, thread = code.variable(self.out), *(code.variable(0) for _ in range(3))
        with code.when(python.is_given(find_stream := self.field(entry, "stream"))):
            stream.set(python.call("PyLong_AsVoidPtr", python.own(python.call_object(find_stream))))
        with code.when(python.is_given(pack := self.field(entry, "pack_scalars"))):
            scalars.set(content(python.own(python.call_object(pack, self.scalars))))
        with code.when(self.out.equals(self.known.none)):
            maker = self.field(entry, "empty"), self.field(entry, "dtype")
            python.decline_if((made := arrays.new_array(python, *maker, prepared.rank, prepared.sizes)).equals(0))
            result.set(python.own(made))
            address = code.call(self.describe, code.arguments[0], made, self.buffer, 1)
            python.decline_if(address.equals(0))
            (self.addresses + OUT_SLOT * WORD).store(address)
        with code.when(prepared.releases_gil.differs(0)):
            thread.set(python.call("PyEval_SaveThread"))
        failed = code.call(launch.load(), self.known.pool, launch + WORD, self.addresses, scalars.get(), stream.get())
        with code.when(thread.get().differs(0)):
            python.call("PyEval_RestoreThread", thread.get())
        python.decline_if(failed.differs(0))
        with code.when(python.is_given(self.out) | prepared.rank.equals(0)):
            code.leave(python.call_object(self.field(entry, "finish"), result.get(), self.arrays, self.known.none))
        python.give(result.get())


@dataclass(frozen=True)
class NativeCall(Routine):
    """(surroundings, arguments, count), where the surroundings are in a bytes object."""

    layout: tuple[int, int] = (object.__basicsize__, bytes.__basicsize__)  # differs between builds of Python

    def define(self, module: ir.Module) -> None:
        with self.helper(module, "describe", "surroundings array described is_new") as describe:
            arrays.define_describe(describe)
        with self.helper(module, "run", "surroundings owned caller arrays scalars transposed") as run:
            _Generator(run, describe).run()
        with self.entry(module, "surroundings arguments count") as code:
            surroundings, owned = content(code.arguments[0]), code.room((1 + MOST_OWNED) * WORD)
            owned.store(0)
            given = [(code.arguments[1] + position * WORD).load() for position in range(3)]
            python, transposed = Interpreter(surroundings, owned), code.variable(-1)
            with code.when(code.arguments[2] > len(given)):
                transposed.set(python.call("PyLong_AsSsize_t", (code.arguments[1] + len(given) * WORD).load()))
            result = code.call(run, surroundings, owned, *given, transposed.get())
            with code.loop(1, owned.load() + 1) as number:
                python.call("Py_DecRef", (owned + number * WORD).load())
            code.leave(result)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def native_call(table: dict[bytes, NativeEntry], readers: dict[type, Reader], declined: object) -> Callable[..., Any]:
    """A function of (caller, arrays, scalars), and perhaps of the slot of an array that is to be read transposed.

    `arrays` is a tuple: a, b, out or None, and the others. Every key starts with the caller's `id`. The function
    returns the result, or else the exact key and the general one that it lacks, either of which may be None.
    """
    spent = for_ever((ctypes.c_int64 * (_ACCOUNTS * len(_Account._fields)))())
    objects = for_ever((table.get, readers, None, declined, np.ndarray))
    others = arrays.numpy_interface()[arrays.NEW_FROM_DESCR], id(Exception), the_pool().address, ctypes.addressof(spent)
    functions = [python_function(name) for name in Surroundings._fields if name.startswith("Py")]
    known = Surroundings._make([*map(id, objects), *others, *functions])
    definition = for_ever(_MethodDefinition(b"gemm", for_ever(compiled(NativeCall(GENERIC))).address, _METH_FASTCALL))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    packed = struct.pack(f"{len(known)}Q", *known)
    return new_function(python_function("PyCFunction_NewEx"))(ctypes.addressof(definition), packed, None)
