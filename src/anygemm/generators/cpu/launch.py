"""Defines what a CPU kernel family hands to the runtime: routines to compile, and a record that drives them.

A *routine* is one separately compiled piece of code, such as a packer, a micro-kernel or the store of a tile. A *task*
is a piece of a launch that one thread runs. A *launch record* is an array of 64-bit words that holds the routines'
addresses and all sizes and strides:

    | RecordHead | the family's own fields | a Place for each matrix |

Routines are compiled and cached one by one and call each other through addresses in the record. So a new epilogue
compiles only a store, a new operand type only a packer, and a new size nothing at all.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.ir.code import WORD, Code, Operand, Record, Value
from anygemm.generators.cpu.isa import InstructionSet

SCRATCH_BYTES = 13 << 20  # the size of each thread's scratch buffer, which holds packed blocks and partial sums
SCALAR_BYTES = 16  # the room for each of the epilogue's scalars
CYCLES_PER_SECOND = 3.5e9  # the nominal clock rate that turns the cost models' cycles into seconds
# The thresholds for using threads are empirical. They weigh the time that a thread saves against the cost of waking it.
_CYCLES_FOR_TWO = 20_000  # a launch with less work runs on the calling thread alone
_CYCLES_PER_THREAD = 8_000  # the least work, in cycles, that each thread of a larger launch must get
_BYTES_PER_CYCLE = 20  # the bandwidth assumed for one core, when the data is not in its own caches


@dataclass(frozen=True)
class Routine(ABC):
    """Describes an LLVM module with one entry function, and generates it.

    The repr is the cache key, so it must show everything that the generated code depends on.
    """

    isa: InstructionSet

    @abstractmethod
    def define(self, module: ir.Module) -> None:
        """Adds the entry function to the module, along with any functions that it calls."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def entry(self, module: ir.Module, parameters: str) -> Code:
        """Starts the entry function. `parameters` holds the names of its parameters, separated by spaces."""
        return Code(module, self.isa, self.name, parameters)

    def helper(self, module: ir.Module, name: str, parameters: str) -> Code:
        """Starts a function that is private to the module."""
        code = Code(module, self.isa, name, parameters)
        code.function.linkage = "internal"
        return code

    def llvm_ir(self) -> str:
        module = ir.Module(repr(self))
        self.define(module)
        return str(module)


class RecordHead(NamedTuple):
    """The fields that every launch record starts with."""

    task: Routine  # takes (job, index, scratch) and runs one task. Tasks may run in any order, on any thread.
    tasks: int  # the number of tasks
    threads: int  # the most threads that may run them, counting the calling thread
    finish: Routine | int = 0  # takes (job) and is run once after all the tasks; 0 if there is none
    places: int = 0  # the byte offset of the first `Place` in the record


class Place(NamedTuple):
    """Where a matrix lies in memory: the `slot`, `offset` and four byte strides of its `Matrix`."""

    slot: int
    offset: int
    outer: int
    inner: int
    row: int
    column: int


class Job(NamedTuple):
    """The arguments of one run of a launch. Every task is given the address of this structure."""

    record: int  # the address of the launch record
    addresses: int  # points to an array that holds the base address of each slot
    scalars: int  # points to the epilogue's scalars, which are SCALAR_BYTES apart
    shared: int  # the calling thread's scratch buffer, at whose far end tasks may keep data that they share
    # 0 if the launch cannot be interrupted. Otherwise it points to a structure whose first word is the address of a
    # function (job, scratch), which returns non-zero if the tasks should stop.
    watch: int


Words = Sequence[Routine | int]  # a launch record whose routines are not yet replaced by their addresses


def make_record(head: RecordHead, fields: Words, matrices: Sequence[Matrix]) -> Words:
    """Lays out a launch record from its head, the family's own `fields`, and a `Place` for each matrix."""
    places = [word for matrix in matrices for word in Place(matrix.slot, matrix.offset, *matrix.strides)]
    return [*head._replace(places=WORD * (len(head) + len(fields))), *fields, *places]


class JobReader:
    """Generates the code with which a task reads its `Job` and the launch record."""

    def __init__(self, address: Value) -> None:
        self.job = Record(address, Job)
        self._record = self.job.record

    def fields(self, layout: object) -> Record:
        """Returns the family's own fields of the record, as the NamedTuple class `layout` lists them."""
        return Record(self._record + WORD * len(RecordHead._fields), layout)

    def place(self, number: Operand) -> Record:
        """Returns the `Place` of the matrix at position `number` among those given to `make_record`."""
        first = self._record + Record(self._record, RecordHead).places
        return Record(first + number * WORD * len(Place._fields), Place)

    def is_stopped(self, scratch: Value) -> Value:
        """Generates a test of whether the launch has been interrupted, as by Ctrl-C.

        A task that may run for long should test this often, and return at once if it is true.
        """
        code = scratch.code
        answer = code.variable(0)
        with code.when(self.job.watch.differs(0)):
            answer.set(code.call(self.job.watch.load(), self.job.address, scratch))
        return answer.get().differs(0)

    def origin(self, place: Record, outer: Operand, inner: Operand) -> Value:
        """Returns the address of the first element of the matrix at batch index (outer, inner)."""
        return (
            (self.job.addresses + place.slot * WORD).load() + place.offset + place.outer * outer + place.inner * inner
        )

    @contextlib.contextmanager
    def each_product(self, task: Value, sizes: Record, places: Sequence[Record]) -> Iterator[list[Value]]:
        """Generates a loop over a task's share of the batch, and yields the address of the matrix for each place.

        The record `sizes` must have the fields `batch` (the number of products), `inner_batch` (the length of the inner
        batch axis) and `task_batch` (the products in each task).
        """
        code = task.code
        item = code.variable(task * sizes.task_batch)
        stop, strides = (item.get() + sizes.task_batch).at_most(sizes.batch), [place.inner for place in places]
        with code.repeat() as only_while:
            outer, first = item.get() // sizes.inner_batch, item.get() % sizes.inner_batch
            count = (sizes.inner_batch - first).at_most(stop - item.get())
            origins = [self.origin(place, outer, first) for place in places]
            with code.loop(0, count) as index:
                yield [origin + index * stride for origin, stride in zip(origins, strides, strict=True)]
            item.add(count)
            only_while(item.get() < stop)


@dataclass(frozen=True)
class CpuLaunch:
    """One launch on the CPU, as a family emits it."""

    summary: str
    record: Callable[[int], Words]  # makes the record for a thread count, which must not affect the result's bits
    cycles: float  # the estimated time on one core
    matrices: Sequence[Matrix] = ()  # the matrices whose places are in the record
    is_serial: bool = False  # whether the launch must run on the calling thread alone

    @property
    def useful_threads(self) -> int:
        """The most threads that the launch has enough work for."""
        return int(self.cycles / _CYCLES_PER_THREAD) if self.cycles >= _CYCLES_FOR_TWO and not self.is_serial else 1

    @property
    def source(self) -> str:
        routines = dict.fromkeys(word for word in self.record(1) if isinstance(word, Routine))
        return "\n".join(routine.llvm_ir() for routine in routines)


def packed_scalars(scalars: Sequence[np.generic]) -> bytes:
    """Returns the epilogue's scalars in the layout that `Job.scalars` points to."""
    return b"".join([scalar.tobytes().ljust(SCALAR_BYTES) for scalar in scalars])


def with_traffic(cycles: float, problem: Problem) -> float:
    """Returns the greater of `cycles`, the cost of the arithmetic, and the cycles to move the problem's matrices."""
    return max(cycles, sum(matrix.byte_count for matrix in problem.matrices) / _BYTES_PER_CYCLE)
