"""The store of a product that is reduced along its rows, as by a sum, an argmax or a logsumexp.

The store applies the epilogue to a block of sums, and writes one *record* of one or two words for each *segment* of a
row. `core/reduction.py` defines segments, records, keys and tags.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from anygemm.core.problem import Problem
from anygemm.core.reduction import LARGEST_KEY, NO_COLUMN, Reduction
from anygemm.generators.cpu.ir import elements, functions
from anygemm.generators.cpu.ir.code import F32, I32, Code, Record, Value, concatenate, vector
from anygemm.generators.cpu.ir.expressions import OPERATIONS
from anygemm.generators.cpu.isa import InstructionSet
from anygemm.generators.cpu.launch import JobReader
from anygemm.generators.cpu.loops.epilogue import BlockOfSums, Store, load_scalars
from anygemm.support import dtypes

Fold = Callable[[Value, Value], Value]


def store_for(problem: Problem, isa: InstructionSet) -> Store:
    store, reduction = Store.of(problem, isa), problem.out.reduction
    return RecordStore(**vars(store), reduction=reduction) if reduction else store


def _least_two(firsts: Value, seconds: Value) -> Value:
    """Returns the two least values of all, given the least and the second least that each lane has seen."""
    while half := firsts.lanes // 2:
        (a, b), (c, d) = ([each.shuffle(range(at, at + half)) for at in (0, half)] for each in (firsts, seconds))
        firsts, seconds = a.at_most(b), a.at_least(b).at_most(c.at_most(d))
    return concatenate([firsts, seconds])


def across_lanes(value: Value, fold: Fold, parts: int = 1) -> Value:
    """Folds a vector down to one element, which takes `parts` lanes, by combining its halves repeatedly."""
    while (half := value.lanes // 2) >= parts:
        value = fold(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


@dataclass(frozen=True)
class RecordStore(Store):
    """Generates a store that writes records. The block of sums must start at the start of a segment.

    A first pass over a segment finds the record's first word. If the second word depends on the first, the epilogue's
    values are kept on the stack for a second pass.
    """

    reduction: Reduction

    @property
    def _lanes(self) -> int:
        """The elements taken at once: up to two vector registers, so that two independent folds hide the latency."""
        return min(2 * self.isa.vector_bytes // self.accumulator.itemsize, self.reduction.width)

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job sums") as code:
            reader, sums = JobReader(code.arguments[0]), Record(code.arguments[1], BlockOfSums)
            corners = [self.corner(reader, sums, number, 0, 0) for number in range(len(self.accesses))]
            scalars, width = load_scalars(self.expression, reader, self._lanes), self.reduction.width
            record_bytes = self.reduction.words * self.expression.dtype.itemsize
            columns, first_column, strides = sums.columns, sums.column, [corner.column for corner in corners]
            with code.loop(0, sums.rows) as row:
                source = (sums.first + row * sums.pitch).pointer()
                starts = [(corner.address + row * corner.row).pointer() for corner in corners]

                def read(column: Value, count: Value | None) -> tuple[Value, list[Value]]:
                    total = elements.load(source + column * self.accumulator.itemsize, self.accumulator, self._lanes)
                    addresses = [start + column * stride for start, stride in zip(starts, strides, strict=True)]
                    return self.evaluate(total, addresses, strides, scalars, self._lanes, count)

                whole = columns & -width
                for first, stop, is_edge in ((0, whole, False), (whole, columns, True)):
                    with code.loop(first, stop, width) as start:
                        target = starts[0] + (first_column + start) // width * record_bytes
                        self._record(code, read, start, columns - start if is_edge else None, first_column, target)

    def _record(
        self,
        code: Code,
        read: Callable[[Value, Value | None], tuple[Value, list[Value]]],
        start: Value,
        length: Value | None,
        first_column: Value,
        target: Value,
    ) -> None:
        """Emits the reduction of the segment at column `start` of the block, and stores its record at `target`.

        `length` is the segment's number of columns, or None if the segment is whole.
        """
        reduction, dtype, lanes = self.reduction, self.expression.dtype, self._lanes
        parts, second_type = elements.parts_of(dtype), reduction.second_type(dtype)
        neutral = code.constant(reduction.neutral(dtype), elements.vector_type(dtype, lanes)).with_sign(
            dtype.kind != "u"
        )
        keys, tags = (code.reserve(elements.vector_type(each, reduction.width)) for each in (dtype, second_type))
        fold: Fold = Value.at_most if reduction.op == "least_two" else OPERATIONS[reduction.fold]  # no key is NaN
        stop, first = reduction.width if length is None else length, code.variable(neutral)
        runner_up = code.variable(neutral)
        counting = code.constant(list(range(lanes)), vector(I32, lanes))
        places = code.variable(counting)
        with code.loop(0, stop, lanes) as place:
            count = None if length is None else length - place
            key, operands = read(start + place, count)
            if reduction.op == "least_two":
                # NaN becomes the lowest key, and each key's low bits are replaced by its place in the segment.
                finite = (key > -LARGEST_KEY).select(key, -LARGEST_KEY)
                key = (finite.viewed(I32) & -reduction.width | places.get()).viewed(F32)
                places.add(lanes)
            tag = operands[-1] if reduction.has_tags else None
            if count is not None:
                exists = counting < count.resized(I32).splat(lanes)
                key = elements.interleave([exists] * parts).select(key, neutral)
                tag = exists.select(tag, NO_COLUMN) if tag is not None and reduction.gives_columns else tag
            if reduction.op == "least_two":  # in one pass
                # The second least is tracked as well, so this reduction needs no second pass.
                runner_up.set(runner_up.get().at_most(first.get().at_least(key)))
            elif reduction.words == 2:
                (keys + place * dtype.itemsize).store(key)
            first.set(fold(first.get(), key))
            if tag is not None:
                (tags + place * dtype.itemsize).store(tag)
        if reduction.op == "least_two":
            return target.store(_least_two(first.get(), runner_up.get()))
        extreme = across_lanes(first.get(), fold, parts)
        if reduction.words == 2:
            fold = operator.add if reduction.op == "logsumexp" else Value.at_most
            nothing = NO_COLUMN * reduction.gives_columns
            second = code.variable(code.constant(nothing, elements.vector_type(second_type, lanes)))
            extremes = extreme.shuffle([0] * lanes)
            with code.loop(0, stop, lanes) as place:
                key = elements.load(keys + place * dtype.itemsize, dtype, lanes)
                if reduction.has_tags:
                    tag = elements.load(tags + place * dtype.itemsize, second_type, lanes)
                else:
                    columns = counting + (first_column + start + place).resized(I32).splat(lanes)
                    tag = (
                        elements.convert(columns, dtypes.INT32, second_type) if reduction.gives_columns else key.like(1)
                    )
                second.set(fold(second.get(), self._second_term(key, extremes, tag)))
            (target + dtype.itemsize).store(across_lanes(second.get(), fold))
        target.store(extreme)

    def _second_term(self, key: Value, first: Value, tag: Value) -> Value:
        """Returns each value's contribution to the record's second word, given the first word."""
        if self.reduction.op == "logsumexp":
            return tag * functions.exp(key - (abs(first) < np.inf).select(first, 0))
        return (key.equals(first) | key.differs(key)).select(tag, NO_COLUMN)
