"""Generates the loops with which the kernels of a search read whole rows, of any type and stride."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import Value, concatenate
from anygemm.generators.cpu.loops.segments import Fold
from anygemm.support.dtypes import FLOAT64, DType

LANES = 16  # elements taken at once


class Line(NamedTuple):
    """One row in memory."""

    start: Value
    dtype: DType
    stride: Value | None  # None if the row is contiguous


def vectors_of(
    lines: Sequence[Line], depth: Value, dtype: DType = FLOAT64, lanes: int = LANES
) -> Iterator[list[Value]]:
    """Yields a vector of `dtype` from each row, in a loop over the whole vectors, and then for any last, partial one.

    The lanes past the end of a row hold zeros.
    """

    def read(line: Line, k: Value, count: Value | None) -> Value:
        address = line.start + k * (line.dtype.itemsize if line.stride is None else line.stride)
        return elements.convert(elements.load(address, line.dtype, lanes, count, line.stride), line.dtype, dtype)

    with depth.code.loop(0, whole := depth & -lanes, lanes) as k:
        yield [read(line, k, None) for line in lines]
    with depth.code.when(whole < depth):
        yield [read(line, whole, depth - whole) for line in lines]


def folded_each(vectors: Sequence[Value], fold: Fold) -> Value:
    """Folds each vector down to one element, and returns the vector of those. Their number must be a power of two.

    The vectors share their shuffles, so this takes far fewer instructions than folding them one by one.
    """
    joined = concatenate(vectors)
    while joined.lanes > len(vectors):
        joined = fold(joined.shuffle(range(0, joined.lanes, 2)), joined.shuffle(range(1, joined.lanes, 2)))
    return joined


def is_any(conditions: Value) -> Value:
    """Emits a test of whether any lane of a vector of conditions is true."""
    return conditions.wrap(conditions.code.builder.bitcast(conditions.ir, ir.IntType(conditions.lanes))).differs(0)


def is_fraction(values: Value) -> Value:
    """Emits a test of each float64 lane that is false only for whole numbers. It may be true for huge ones too.

    Adding 1.5 * 2^52 rounds to a whole number, without the library call that `rint` is on some CPUs.
    """
    return ((values + 1.5 * 2**52) - 1.5 * 2**52).differs(values)
