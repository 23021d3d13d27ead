"""Generates the function that runs a whole product without the interpreter. `call/fast_path.py` fills its table.

The function describes the call's arrays, joins the descriptions into a key, and looks the key up in a table to find
what to run. There are two kinds of key:

- An *exact* key holds the arrays' types, shapes and strides, and whether A starts at the same address as B. It leads
  to the launch record of a plan made for just that call.
- A *general* key is tried for a small product whose exact key is missing. It holds only the types and the product's
  `Kind` (see `generators/cpu/families/unplanned.py`). It leads to a record that serves all such products: the function
  copies the record, and writes the call's sizes and strides into the copy.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.slots import A_SLOT, B_SLOT, FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.generators.cpu.families import tiny, unplanned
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

_METH_FASTCALL = 0x80  # CPython's flag for a C function that takes (self, arguments, count)
_MOST_RECORD_BYTES = 1024 + MOST_ARRAYS * unplanned.PLACE_BYTES  # stack room for the copy of a general record
_WORK_COUNTERS = 1 << 12  # the entries in the hash table of `_WorkCounter`s
# These empirical costs are counted in multiply-adds. A repeated small product asks for a plan once the work that it
# has done without one adds up to the cost of planning.
_WORK_OF_A_MATRIX = 1 << 10  # the overhead of each product in a batch
_WORK_OF_FITTING = 1 << 14  # the overhead of a call that has to adapt a general record
_BRIEF_WORK = 1 << 16  # a product with less work keeps the GIL, as getting the GIL back could take far longer
_WORK_FOR_THREADS = 1 << 20  # with more work a plan would use several threads, which a general record never does
_WORK_OF_PLANNING = 1 << 27  # the cost of making a plan
_WORK_OF_COMPILING = 1 << 31  # the same for a batch of tiny matrices, whose plan has a kernel for just that shape


class NativeEntry(NamedTuple):
    """What the table holds for a key."""

    numbers: bytes  # a packed `Numbers`, and then the result's sizes
    # The address of a `PoolLaunch` followed by its record, or a function that returns them if they depend on the thread
    # count. For a GPU, the address is that of a function with the same parameters, the last being the stream.
    launch: bytes | Callable[[], bytes]
    stream: Callable[[], int] | None  # returns the stream for a GPU's launch; None on the CPU
    pack_scalars: Callable[[Any], bytes] | None  # converts the epilogue's scalars to the bytes that a launch reads
    empty: Callable[..., Any] | None  # allocates the result; `arrays.new_array` describes this field and `dtype`
    dtype: Any
    # `Adapter.finish`. It is called only if `out` was given or the result has no axes.
    finish: Callable[[Any, Any, None], Any]
    kept: Any  # keeps alive the objects whose addresses are in the key and the record


class Numbers(NamedTuple):
    """The integer fields of a `NativeEntry`, which generated code reads without calling CPython."""

    launch_bytes: int  # the length of `launch`; 0 if that is a function, and -1 if such products always need a plan
    releases_gil: bool
    itemsize: int  # the bytes in an element of the result
    rank: int  # the number of axes of the result


class _WorkCounter(NamedTuple):
    """The work that calls with one exact key have done without a plan. A colliding key overwrites the counter."""

    key_hash: int
    work: int


class _Prepared(NamedTuple):
    """What `_Generator.multiply` needs to run a product, whichever kind of key was found."""

    entry: Value  # the `NativeEntry`
    launch: Value  # points to the launch's address and record, laid out as in `NativeEntry.launch`
    releases_gil: Value
    rank: Value
    sizes: Value  # points to the result's `rank` sizes


class _Generator:
    """Generates the body of the function (surroundings, owned, caller, arrays, scalars, transposed).

    `Interpreter` describes the first two parameters, and `native_call` the others. `transposed` is -1 if it was not
    given.
    """

    def __init__(self, code: Code, describe: Code) -> None:
        self.code, self.describe, self.python = code, describe, Interpreter(*code.arguments[:2])
        self.caller, self.arrays, self.scalars, self.transposed = code.arguments[2:]
        self.known, self.count = self.python.known, self.python.call("PyTuple_Size", self.arrays)
        # For each slot, these two arrays hold the address of the array's data and the address of its `Described`.
        self.addresses, self.described = code.room(MOST_ARRAYS * WORD), code.room(MOST_ARRAYS * WORD)
        self.buffer = code.room(WORD + MOST_ARRAYS * arrays.MOST_BYTES)  # the exact key is built here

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
        """Describes every array, and returns the exact key: a word for the caller, and then the descriptions."""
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
        # An `id` is even, so its low bit is free for this flag.
        self.buffer.store(self.caller + a.equals(b).select(1, 0))
        return self.python.text(self.buffer, end.get())

    def decline_overlap(self) -> None:
        """Leaves the call to Python if `out` may overlap an input. An epilogue operand may be `out` itself, though."""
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
        """Returns the table's `NativeEntry` for a key, or Python's None."""
        return self.python.own(self.python.call_object(self.known.look_up, key))

    def planned(self, entry: Value) -> _Prepared:
        """Prepares the launch of an entry that was found by its exact key."""
        numbers, launch = self.numbers(entry), self.code.variable(self.field(entry, "launch"))
        with self.code.when(numbers.launch_bytes.equals(0)):
            launch.set(self.python.own(self.python.call_object(launch.get())))
        sizes = numbers.address + WORD * len(Numbers._fields)
        return _Prepared(entry, content(launch.get()), numbers.releases_gil, numbers.rank, sizes)

    def unplanned(self, key: Value) -> _Prepared:
        """Prepares a small product from the entry for its general key. `key` is the exact key, which was not found.

        If the product needs a plan, or the general entry is missing, the generated code returns the missing keys to
        Python.
        """
        code, python = self.code, self.python
        general_key, wants_plan = code.variable(self.known.none), code.builder.append_basic_block("wants_plan")

        def require(condition: Value) -> None:
            """Jumps to `wants_plan` unless the condition holds."""
            onward = code.builder.append_basic_block("onward")
            code.builder.cbranch(condition.ir, onward, wants_plan)
            code.builder.position_at_end(onward)

        # The general key has three words, and then three more for each array: see `Shapes.write_key`.
        shapes, start = Shapes(self.described, self.count, require), code.room((3 + 3 * MOST_ARRAYS) * WORD)
        start.store(self.caller)
        general_key.set(python.text(start, shapes.write_key(start + WORD)))
        require(python.is_given(entry := self.look_up(general_key.get())))
        general_key.set(self.known.none)
        numbers, (outer, inner, m, n, k) = self.numbers(entry), shapes.sizes
        # The 16 and the 8 are empirical allowances for overheads that do not shrink with N and K.
        work = outer * inner * (m * (n + 16) * (k + 8) + _WORK_OF_A_MATRIX)
        is_tiny_batch = (outer * inner >= tiny.WORTH_COMPILING) & (m <= tiny.MAX_SIZE) & (k <= tiny.MAX_SIZE)
        # Threads would save most of the time of any other long product, so it counts fourfold.
        would_share = (work > _WORK_FOR_THREADS) & is_tiny_batch.equals(0)
        loss = would_share.select(4 * work, work + _WORK_OF_FITTING)
        price = is_tiny_batch.select(_WORK_OF_COMPILING, _WORK_OF_PLANNING)
        require((numbers.launch_bytes > 0) & (self.charge(key, loss) < price))
        with code.builder.goto_block(wants_plan):
            keys = python.new_tuple(2, lambda at: python.shared(at.equals(0).select(key, general_key.get())))
            python.give(keys)

        launch = code.room(_MOST_RECORD_BYTES)
        code.copy(launch, content(self.field(entry, "launch")), numbers.launch_bytes)
        shapes.place_result(numbers.itemsize)
        unplanned.fit(launch + WORD, launch + numbers.launch_bytes, shapes.sizes, shapes.places, shapes.streams_b)
        return _Prepared(entry, launch, (work > _BRIEF_WORK).select(1, 0), shapes.rank, shapes.result_sizes())

    def charge(self, key: Value, work: Value) -> Value:
        """Adds `work` to the key's `_WorkCounter`, and returns the work that earlier calls with the key have done."""
        key_hash = self.python.call("PyObject_Hash", key)
        counter = Record(
            self.known.spent + key_hash % _WORK_COUNTERS * (WORD * len(_WorkCounter._fields)), _WorkCounter
        )
        before = counter.key_hash.equals(key_hash).select(counter.work, 0)
        counter.update(key_hash=key_hash, work=before + work)
        return before

    def multiply(self, prepared: Record) -> None:
        """Allocates the result unless `out` was given, runs the launch, and returns the result to Python."""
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
    """The code of the function that `native_call` returns.

    The entry takes (surroundings, arguments, count), by CPython's METH_FASTCALL convention. The first parameter, which
    CPython calls `self`, is a bytes object that holds the `Surroundings`.
    """

    # These sizes differ between builds of Python and the code depends on them, so they must be in the cache key.
    layout: tuple[int, int] = (object.__basicsize__, bytes.__basicsize__)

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
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def native_call(table: dict[bytes, NativeEntry], readers: dict[type, Reader], declined: object) -> Callable[..., Any]:
    """Returns a built-in function (caller, arrays, scalars[, transposed]) that runs the products found in `table`.

    `caller` is any object that stands for the operation and its options: every key starts with its `id`. `arrays` is a
    tuple of a, b, out or None, and then any other operands. `transposed` is the slot of an array that is to be read
    transposed.

    The function returns the product's result if it can run it. If the table lacks an entry, it returns a tuple of the
    exact key and the general key, where the general key is None unless that entry is missing too. If it cannot handle
    the call at all, it returns `declined`.
    """
    spent = for_ever((ctypes.c_int64 * (_WORK_COUNTERS * len(_WorkCounter._fields)))())
    objects = for_ever((table.get, readers, None, declined, np.ndarray))
    others = arrays.numpy_interface()[arrays.NEW_FROM_DESCR], id(Exception), the_pool().address, ctypes.addressof(spent)
    functions = [python_function(name) for name in Surroundings._fields if name.startswith("Py")]
    known = Surroundings._make([*map(id, objects), *others, *functions])
    definition = for_ever(_MethodDefinition(b"gemm", for_ever(compiled(NativeCall(GENERIC))).address, _METH_FASTCALL))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    packed = struct.pack(f"{len(known)}Q", *known)
    return new_function(python_function("PyCFunction_NewEx"))(ctypes.addressof(definition), packed, None)
