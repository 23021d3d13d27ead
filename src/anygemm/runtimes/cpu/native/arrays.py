"""Generates the code that reads an array's address, type, shape and strides, and that allocates a result.

A NumPy array is read straight from its C structure. Another library's array is read through DLPack's C interface.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.matrix import MAX_ALIGNMENT
from anygemm.generators.cpu.ir.code import I8, I32, I64, WORD, Code, Record, Value
from anygemm.runtimes.cpu.native.python import Interpreter, class_of, content
from anygemm.runtimes.cpu.pool import python_function
from anygemm.support import probing

MOST_DIMENSIONS = 8  # a call on an array with more axes is left to Python
WRITABLE, _WARN_ON_WRITE = 0x400, -(1 << 31)  # bits of a NumPy array's flags, sign-extended from 32 bits
NEW_FROM_DESCR = 94  # the index of PyArray_NewFromDescr in the table of NumPy's C API
_NUMPY_ABI = 2  # the major version of the ABI that `NumpyArray` and `NumpyType` follow
HOST, _DLPACK_COMPLEX = 1, 5  # DLPack's device type kDLCPU, and its type code kDLComplex


class Described(NamedTuple):
    """Everything about one array that a plan depends on. These words become part of the call's look-up key.

    In memory they are followed by a size and a stride in bytes for each axis. An absent `out` is described as all
    zeros.
    """

    library: int  # identifies the array's library: the address of its class, or of its `Reader.fill`
    device: int  # as in `_DLTensor`
    element: int  # identifies the element type, in the library's own encoding
    itemsize: int
    flags: int  # the bits WRITABLE and _WARN_ON_WRITE
    alignment: int  # the array's address modulo MAX_ALIGNMENT
    dimensions: int


HEAD_BYTES, AXIS_BYTES = WORD * len(Described._fields), 2 * WORD
MOST_BYTES = HEAD_BYTES + MOST_DIMENSIONS * AXIS_BYTES


class Reader(NamedTuple):
    """The functions with which generated code reads the arrays of a class that has DLPack's C interface."""

    fill: int  # the address of the interface's C function (array, DLTensor), which fills in the DLTensor
    # These Python functions give what a DLTensor does not. All but the last take the array.
    is_negated: Any
    is_conjugated: Any
    offset: Any  # gives the array's offset within its storage, in elements
    storage: Any  # gives the array's storage, which may have been shrunk or freed
    storage_bytes: Any  # takes that storage, and gives its size


def own_reader(summary: Any) -> Reader:
    """Returns the `Reader` for one of anygemm's own classes, such as `Quantized`, whose instances never change.

    `summary` takes an instance and returns two words as bytes: its address, and a hash of everything else about it.
    Such a reader is marked by a `fill` of 0, and keeps `summary` in the field `is_negated`.
    """
    return Reader(0, summary, None, None, None, None)


class NumpyArray(NamedTuple):
    """NumPy's ABI: the fields that follow an array's object header."""

    data: int
    dimensions: int  # 32 bits
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int  # 32 bits


class NumpyType(NamedTuple):
    """NumPy's ABI: the fields that follow a dtype's object header."""

    scalar_class: int
    element: int  # byte 0 is the kind, byte 1 the type's letter, byte 2 the byte order, and the high half its number
    flags: int
    itemsize: int


class _DLTensor(NamedTuple):
    """DLPack's DLTensor, read as 64-bit words."""

    data: int
    device: int  # the device's type in the low half, and its index in the high half
    dimensions: int  # 32 bits, followed by the element type's code (8 bits), width in bits (8) and lanes (16)
    shape: int
    strides: int  # in elements
    byte_offset: int


def numpy_fields(array: Value) -> tuple[Record, Record]:
    """Returns the `NumpyArray` fields of an array, and the `NumpyType` fields of its dtype."""
    fields = Record(array + object.__basicsize__, NumpyArray)
    return fields, Record(fields.dtype + object.__basicsize__, NumpyType)


def axes_of(described: Record) -> Value:
    """Returns the address of the (size, stride) pairs that follow a `Described`."""
    return described.address + HEAD_BYTES


def end_of(described: Record) -> Value:
    """Returns the address just past the last (size, stride) pair of a `Described`."""
    return axes_of(described) + described.dimensions * AXIS_BYTES


def span(described: Record) -> tuple[Value, Value]:
    """Generates the half-open range of bytes that a non-empty array touches, relative to its first element."""
    code = described.address.code
    low, high = code.variable(0), code.variable(described.itemsize)
    with code.loop(axes_of(described), end_of(described), AXIS_BYTES) as axis:
        reach = (axis.load() - 1) * (axis + WORD).load()
        low.add(reach.at_most(0))
        high.add(reach.at_least(0))
    return low.get(), high.get()


def define_describe(code: Code) -> None:
    """Generates the function (surroundings, array, described, is_new), which writes a `Described` for an array.

    The function returns the address of the array's data. It returns 0, perhaps with an error set, if the array must be
    left to Python. `is_new` says that the array has just been allocated, so that the checks of its storage can be
    skipped.
    """
    surroundings, array, address, is_new = code.arguments
    python, described = Interpreter(surroundings, code.integer(0)), Record(address, Described)
    kind = class_of(array)

    def decline_if(condition: Value) -> None:
        with code.when(condition):
            code.leave(0)

    def copy_axes(source: Record, data: Value, stride_unit: Value | int) -> None:
        dimensions = source.field("dimensions").load(I32).resized(I64)
        decline_if(dimensions > MOST_DIMENSIONS)
        described.update(alignment=data % MAX_ALIGNMENT, dimensions=dimensions)
        with code.loop(0, dimensions * WORD, WORD) as offset:
            axis = axes_of(described) + 2 * offset
            axis.store((source.shape + offset).load())
            (axis + WORD).store((source.strides + offset).load() * stride_unit)

    with code.when(kind.equals(python.known.ndarray)):
        fields, dtype = numpy_fields(array)
        flags = fields.field("flags").load(I32)
        described.update(library=kind, device=HOST, element=dtype.element, itemsize=dtype.itemsize)
        described.update(flags=flags.resized(I64) & (WRITABLE | _WARN_ON_WRITE))
        copy_axes(fields, fields.data, 1)
        code.leave(fields.data)

    # This borrowed reference is safe, because no reader is ever removed from the dict.
    decline_if((reader := python.call("PyDict_GetItem", python.known.readers, kind)).equals(0))
    tensor, fill = code.record(_DLTensor), python.call("PyLong_AsSsize_t", python.field(reader, Reader, "fill"))
    with code.when(fill.equals(0)):  # see `own_reader`
        decline_if((text := python.call_object(python.field(reader, Reader, "is_negated"), array)).equals(0))
        described.update(
            **dict.fromkeys(Described._fields, 0) | {"library": kind, "element": (content(text) + WORD).load()}
        )
        data = content(text).load()
        python.call("Py_DecRef", text)
        code.leave(data)
    decline_if(code.call(fill, array, tensor.address).resized(I32).differs(0))
    decline_if(tensor.data.equals(0))
    # Byte 5 of this word is the element's width in bits.
    itemsize = (tensor.field("dimensions") + 5).load(I8).with_sign(False).resized(I64) // 8
    described.update(
        library=fill, device=tensor.device, element=tensor.dimensions >> 32, itemsize=itemsize, flags=WRITABLE
    )
    copy_axes(tensor, data := tensor.data + tensor.byte_offset, itemsize)

    def ask(question: str, subject: Value) -> Value:
        decline_if((answer := python.call_object(python.field(reader, Reader, question), subject)).equals(0))
        return answer

    def number(answer: Value) -> Value:
        """Converts a Python int to a machine integer, and releases the reference."""
        value = python.call("PyLong_AsSsize_t", answer)
        python.call("Py_DecRef", answer)
        return value

    # Decline a view that is lazily negated or conjugated, or that reaches past the end of its storage.
    with code.when(is_new.equals(0)):
        decline_if(number(ask("is_negated", array)).differs(0))
        with code.when((described.element & 0xFF).equals(_DLPACK_COMPLEX)):
            decline_if(number(ask("is_conjugated", array)).differs(0))
        needed, storage = number(ask("offset", array)) * itemsize + span(described)[1], ask("storage", array)
        held = python.call_object(python.field(reader, Reader, "storage_bytes"), storage)
        python.call("Py_DecRef", storage)
        decline_if(held.equals(0))
        decline_if(number(held) < needed)
    code.leave(data)


def words_at(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


def new_array(python: Interpreter, empty: Value, dtype: Value, rank: Value, sizes: Value) -> Value:
    """Generates the allocation of a contiguous row-major array. The result is a new reference, or null.

    `sizes` points to `rank` sizes. `empty` is a Python function of a shape, strides in elements and `dtype`. If it is
    None, NumPy's C API makes the array.
    """
    code, array = python.code, python.code.variable(0)
    with code.either(python.is_given(empty)) as (foreign, own):
        with own:
            array.set(python.call("new_ndarray", python.known.ndarray, python.shared(dtype), rank, sizes, 0, 0, 0, 0))
        with foreign:
            step = code.variable(1)

            def size(axis: Value) -> Value:
                return python.call("PyLong_FromSsize_t", (sizes + axis * WORD).load())

            def stride(axis: Value) -> Value:
                before = step.get()
                step.set(before * (sizes + axis * WORD).load())
                return python.call("PyLong_FromSsize_t", before)

            array.set(python.call_object(empty, python.new_tuple(rank, size), python.new_tuple(rank, stride), dtype))
    return array.get()


def reverse_last_axes(described: Record) -> None:
    """Generates code that transposes a `Described`, by swapping its last two axes if it has two."""
    with described.address.code.when(described.dimensions > 1):
        last = end_of(described) - AXIS_BYTES
        for address in (last, last + WORD):
            later, earlier = address.load(), (address - AXIS_BYTES).load()
            address.store(earlier)
            (address - AXIS_BYTES).store(later)


def _open(capsule: Any, name: bytes | None) -> int:
    """Returns the pointer that a PyCapsule holds."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    return get_pointer(python_function("PyCapsule_GetPointer"))(capsule, name)


def numpy_interface() -> list[int]:
    """Returns the table of NumPy's C API, up to and including the entry NEW_FROM_DESCR."""
    return words_at(_open(np._core._multiarray_umath._ARRAY_API, None), NEW_FROM_DESCR + 1)  # type: ignore[attr-defined]


def layouts_hold() -> bool:
    """Whether a NumPy array and a bytes object are laid out in memory as the generated code assumes.

    To be safe on an unknown layout, the check follows no pointer until the array's other fields have been found to
    match.
    """
    array, text = np.empty((5, 7), ">i2")[1:, ::2], b"sample"
    kind, *words = words_at(id(array) + object.__basicsize__ - WORD, 1 + len(NumpyArray._fields))
    fields = NumpyArray(*words)
    found = kind, fields.data, fields.dimensions % 2**32, fields.base, fields.dtype, fields.flags % 2**32
    if found != (id(np.ndarray), array.ctypes.data, array.ndim, id(array.base), id(array.dtype), array.flags.num):
        return False
    dtype = NumpyType(*words_at(fields.dtype + object.__basicsize__, len(NumpyType._fields)))
    return (
        (*words_at(fields.shape, 2), *words_at(fields.strides, 2)) == array.shape + array.strides
        and (dtype.itemsize, dtype.element >> 32, dtype.element >> 16 & 0xFF) == (2, array.dtype.num, ord(">"))
        # Entry 0 returns the ABI's version, with the major version in the top byte.
        and ctypes.PYFUNCTYPE(ctypes.c_uint)(numpy_interface()[0])() >> 24 == _NUMPY_ABI
        and ctypes.string_at(id(text) + bytes.__basicsize__ - 1, len(text)) == text
    )


def reader_for(array: Any, questions: Sequence[Any]) -> Reader | None:
    """Returns a `Reader` for the array's class. `questions` holds the reader's fields after `fill`.

    Returns None if the class lacks DLPack's C interface, or if that interface gives no strides or the wrong shape.
    """
    found: list[Reader] = []

    def probe() -> bool:
        # The interface's table starts with its major version, in 32 bits. Its sixth word is the function `fill`.
        version, *_, fill = words_at(_open(type(array).__dlpack_c_exchange_api__, b"dlpack_exchange_api"), 6)
        if version % 2**32 != 1 or not fill:
            return False
        found.append(Reader(fill, *questions))
        words = (ctypes.c_size_t * len(_DLTensor._fields))()
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(fill)(array, words)
        tensor = _DLTensor(*words)
        return bool(tensor.strides) and tuple(words_at(tensor.shape, tensor.dimensions % 2**32)) == array.shape

    return found[0] if probing.holds(probe) else None
