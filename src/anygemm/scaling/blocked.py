"""Runs a problem block by block."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from anygemm.planning.program import Program
from anygemm.problem import rewrite
from anygemm.problem.problem import DEPTH, Groups, Matrix, Problem
from anygemm.runtimes.runtime import Address, Runtime, Stream
from anygemm.scaling.blocks import Block, Blocking
from anygemm.scaling.movers import LEAST_PIECE, OVERLAPPING, Mover, Pending
from anygemm.scaling.windows import Source

RESULT = 2  # its place among the sources, which are A, B, the result, and then the operands or the groups' ends

# Is told, after each block, its multiply-adds and the address below which a compact result is finished.
Progress = Callable[[int, Address], None]


@dataclass
class _Buffer:
    address: Address
    holds: tuple[int, ...] | None = None  # the start of the block in it
    pending: Pending = field(default_factory=list)

    def wait(self) -> None:
        while self.pending:
            self.pending.pop().result()


class Blocked:
    """One Program for each kind of block, and the loop that feeds them.

    Their slots are the sources', then that of the partial sums, then the kernels' workspaces.
    """

    def __init__(
        self,
        home: Runtime,
        runtime: Runtime,
        problem: Problem,
        sources: Sequence[Source],
        blocking: Blocking,
        kernel: str | None,
        progress: Progress | None = None,
    ) -> None:
        self.runtime, self.blocking = runtime, blocking
        self._problem, self._sources, self._progress = problem, sources, progress
        self._is_remote = home is not runtime
        # The CPU gathers scattered blocks. Where they lie in a file, the pages read ahead would overflow the budget.
        self._buffer_counts = [
            blocking.buffers(source.part)
            if self._is_remote or (home.device.kind == "cpu" and not source.is_one_run(blocking))
            else 0
            for source in sources
        ]
        self._sums_in_result = blocking.demand.sums_in_result and self._buffer_counts[RESULT] > 0
        kinds = {block[1:]: block for block in blocking.kinds()}
        self._programs = {
            kind: Program(runtime, self._problem_of(block), len(sources) + 1, kernel) for kind, block in kinds.items()
        }
        self.main = next(iter(self._programs.values()))
        self.kernel = self.main.kernel
        self.steps = [step for program in self._programs.values() for step in program.steps]

        counted = zip(sources, self._buffer_counts, strict=True)
        self.sizes = [source.part.size(blocking.shape) for source, count in counted for _ in range(count)]
        self._has_sums = blocking.sums_size > 0 and not self._sums_in_result
        self.sizes += [blocking.sums_size] * self._has_sums
        scratch = itertools.zip_longest(*(program.workspaces for program in self._programs.values()), fillvalue=0)
        self.sizes += map(max, scratch)
        self.workspaces = [] if self._is_remote else self.sizes
        is_large = not self._is_remote or blocking.traffic > 4 * LEAST_PIECE
        self._new_mover = OVERLAPPING[runtime.device.kind] if blocking.demand.overlaps and is_large else Mover

    def _problem_of(self, block: Block) -> Problem:
        problem = self._problem
        a, b, out, *rest = (
            source.buffered(slot, block.shape) if count else source.in_place(slot, block.shape, self.blocking)
            for slot, (source, count) in enumerate(zip(self._sources, self._buffer_counts, strict=True))
        )
        if problem.groups:
            first = b.window((0, 0, 0, 0), (1, 1, *b.shape[2:]))
            return problem.with_matrices(
                a, replace(first, groups=Groups(problem.groups.count, rest[0], b.strides[1])), out
            )
        problem = replace(problem, a=a, b=b, out=out, operands=tuple(rest))
        sums = out if self._sums_in_result else Matrix.dense(len(self._sources), problem.accumulator, out.shape)
        return rewrite.chained(problem, sums, block.is_first, block.is_last)

    def describe(self) -> list[str]:
        blocking = self.blocking
        outer, inner, m, n, k = blocking.shape
        lines = [*self.main.describe(), f"blocks: {blocking.count} of {outer * inner} x {m}x{n}x{k}"]
        if blocking.counts[DEPTH] > 1:
            lines[-1] += f", K in {blocking.counts[DEPTH]} parts summed in {self._problem.accumulator}"
        if self._is_remote:
            lines.append(
                f"copies: {blocking.traffic} bytes to and from {self.runtime.device}, which holds {sum(self.sizes)}"
            )
        return lines

    def run(self, addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        if self._is_remote:
            stream = self.runtime.stream
            memory = [self.runtime.allocate(size, stream) for size in self.sizes]
            free = iter([each.address for each in memory])
        else:
            free = iter(addresses[len(addresses) - len(self.sizes) :])
        buffers = [[_Buffer(next(free)) for _ in range(count)] for count in self._buffer_counts]
        sums, scratch = next(free) if self._has_sums else None, list(free)
        bases = [addresses[source.matrix.slot] for source in self._sources]

        def launch(block: Block, places: list[Address]) -> None:
            self._programs[block[1:]].run([*places, sums or places[RESULT], *scratch], scalars, stream)
            if self._progress:
                frontier = self._sources[RESULT].address(bases[RESULT], self.blocking.first_of_band(block))
                self._progress(math.prod(block.shape), frontier)

        mover = self._new_mover(self.runtime)
        try:
            _Pass(self._sources, bases, buffers, mover).run(self.blocking, launch)
        finally:
            mover.close()


class _Pass:
    """One call's way through the blocks. While a block is multiplied, the next is sent and the last fetched."""

    def __init__(
        self, sources: Sequence[Source], bases: Sequence[Address], buffers: list[list[_Buffer]], mover: Mover
    ) -> None:
        self._sources, self._bases, self._mover = sources, bases, mover
        self._buffers = buffers  # for each source, the one filled last comes first

    def run(self, blocks: Iterable[Block], launch: Callable[[Block, list[Address]], None]) -> None:
        slots, mover = range(len(self._sources)), self._mover
        doubled = [slot for slot in slots if len(self._buffers[slot]) > 1]
        mover.settle()  # the buffers were allocated in the order of the kernels' stream
        for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
            assert block
            current = [self._buffer_for(slot, block) for slot in slots]
            if following:
                for slot in doubled:
                    self._buffer_for(slot, following)
            for buffer in current:
                buffer.wait()
            launch(block, [buffer.address for buffer in current])
            mover.settle()
            if block.is_last and self._buffers[RESULT]:
                result, source = current[RESULT], self._sources[RESULT]
                result.pending = mover.fetch(result.address, source.on_host(self._bases[RESULT], block), source.dtype)
        for buffer in self._buffers[RESULT]:
            buffer.wait()

    def _buffer_for(self, slot: int, block: Block) -> _Buffer:
        """The buffer that holds a source's part of the block, or will once its pending copies are done."""
        source, base, buffers = self._sources[slot], self._bases[slot], self._buffers[slot]
        if not buffers:
            return _Buffer(source.address(base, block))
        start = tuple([block.start[axis] for axis in source.part.axes])
        if buffers[0].holds != start:
            buffers.reverse()
            buffers[0].holds = start
            if slot != RESULT and (array := source.on_host(base, block)).size:
                buffers[0].pending = self._mover.send(buffers[0].address, array, source.dtype)
        return buffers[0]
