"""What a CPU family hands to the runtime: routines to compile, and a record of numbers that drives them.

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

SCRATCH_BYTES = 13 << 20  # each thread's, for packed blocks and sums
SCALAR_BYTES = 16  # the room for each of the epilogue's scalars
CYCLES_PER_SECOND = 3.5e9  # cost models count cycles
_CYCLES_FOR_TWO = 20_000  # less work than this does not pay for calling a worker
_CYCLES_PER_THREAD = 8_000
_BYTES_PER_CYCLE = 20  # that one core gets from beyond its own caches


@dataclass(frozen=True)
class Routine(ABC):
    """The recipe for a module with one entry. Its repr must say all that the code depends on: it is the cache key."""

    isa: InstructionSet

    @abstractmethod
    def define(self, module: ir.Module) -> None:
        """Adds the entry, and any functions that it calls."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def entry(self, module: ir.Module, parameters: str) -> Code:
        return Code(module, self.isa, self.name, parameters)

    def helper(self, module: ir.Module, name: str, parameters: str) -> Code:
        code = Code(module, self.isa, name, parameters)
        code.function.linkage = "internal"
        return code

    def llvm_ir(self) -> str:
        module = ir.Module(repr(self))
        self.define(module)
        return str(module)


class RecordHead(NamedTuple):
    """The head of a record. `Place`s for the launch's matrices follow it, after the family's own fields."""

    task: Routine  # (job, index, scratch): independent pieces of work, in any order on any thread
    tasks: int
    threads: int
    finish: Routine | int = 0  # (job): run once after the tasks, if not 0
    places: int = 0  # the byte offset of the first `Place`


class Place(NamedTuple):
    """Where a matrix is: as in `Matrix`."""

    slot: int
    offset: int
    outer: int
    inner: int
    row: int
    column: int


class Job(NamedTuple):
    """One launch, as a task sees it."""

    record: int
    addresses: int  # of an address for each slot
    scalars: int  # of SCALAR_BYTES for each
    shared: int  # the calling thread's scratch, whose far end tasks may share
    watch: int  # 0, or the address of a record that starts with a function (job, scratch): whether to give up


Words = Sequence[Routine | int]


def make_record(head: RecordHead, fields: Words, matrices: Sequence[Matrix]) -> Words:
    places = [word for matrix in matrices for word in Place(matrix.slot, matrix.offset, *matrix.strides)]
    return [*head._replace(places=WORD * (len(head) + len(fields))), *fields, *places]


class JobReader:
    """Generates the reads of a job and of its record."""

    def __init__(self, address: Value) -> None:
        self.job = Record(address, Job)
        self._record = self.job.record

    def fields(self, layout: object) -> Record:
        return Record(self._record + WORD * len(RecordHead._fields), layout)

    def place(self, number: int) -> Record:
        first = self._record + Record(self._record, RecordHead).places
        return Record(first + number * WORD * len(Place._fields), Place)

    def is_stopped(self, scratch: Value) -> Value:
        """Whether the caller was interrupted. A task that may take long asks often, and then just leaves."""
        code = scratch.code
        answer = code.variable(0)
        with code.when(self.job.watch.differs(0)):
            answer.set(code.call(self.job.watch.load(), self.job.address, scratch))
        return answer.get().differs(0)

    def origin(self, place: Record, outer: Operand, inner: Operand) -> Value:
        """The address of the first element of one matrix of a batch."""
        return (
            (self.job.addresses + place.slot * WORD).load() + place.offset + place.outer * outer + place.inner * inner
        )

    @contextlib.contextmanager
    def each_product(self, task: Value, sizes: Record, places: Sequence[Record]) -> Iterator[list[Value]]:
        """Loops over a task's share of the batch, and gives the address of each place's matrix.

        The record `sizes` must have the fields `batch`, `inner_batch` and `task_batch`.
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
    summary: str
    record: Callable[[int], Words]  # for a number of threads. The result's bits do not depend on it.
    cycles: float  # that one core would take
    matrices: Sequence[Matrix] = ()  # those whose places are in the record
    is_serial: bool = False

    @property
    def useful_threads(self) -> int:
        return int(self.cycles / _CYCLES_PER_THREAD) if self.cycles >= _CYCLES_FOR_TWO and not self.is_serial else 1

    @property
    def source(self) -> str:
        routines = dict.fromkeys(word for word in self.record(1) if isinstance(word, Routine))
        return "\n".join(routine.llvm_ir() for routine in routines)


def packed_scalars(scalars: Sequence[np.generic]) -> bytes:
    """As `Job.scalars` points to them."""
    return b"".join([scalar.tobytes().ljust(SCALAR_BYTES) for scalar in scalars])


def with_traffic(cycles: float, problem: Problem) -> float:
    """The cycles of its arithmetic, or those of moving its matrices if they are more."""
    return max(cycles, sum(matrix.byte_count for matrix in problem.matrices) / _BYTES_PER_CYCLE)
