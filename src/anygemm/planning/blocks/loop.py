"""Lowers a problem to a loop over its blocks.

Where the device allows, copies overlap with kernels: while one block is multiplied, the operands of the next are sent
to the device and the result of the previous one is fetched.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.axes import OUT
from anygemm.core.matrix import Matrix
from anygemm.core.problem import COLUMNS, DEPTH, Problem
from anygemm.planning.blocks.blocking import Block, Blocking
from anygemm.planning.blocks.sources import BlockSource
from anygemm.planning.movers import LEAST_PIECE, OVERLAPPING, Mover
from anygemm.planning.program import Program
from anygemm.planning.steps import Loop, Step, Transfer, Turn, Wait
from anygemm.runtimes.runtime import Address, shifted

# A function that adds the steps for one kind of block to a program. It receives the program, the block's problem, the
# block, and the number of columns from one block to the next along N.
BlockLowering = Callable[[Program, Problem, Block, int], None]


def emit_blocks(
    program: Program, problem: Problem, sources: Sequence[BlockSource], blocking: Blocking, lower: BlockLowering
) -> None:
    """Adds the buffers and the steps for all the blocks to `program`, which must be empty."""
    device, is_remote = program.runtime.device, program.is_remote
    blocks = _Blocks(program, problem, sources, blocking, lower)
    bodies = [[*sends.values(), *work] for sends, work in blocks.kinds.values()]
    needs_loop = blocking.count > 1 or program.progress
    program.add_steps([Loop("for each block:", bodies, blocks.turns)] if needs_loop else bodies[0], blocks.first)
    program.estimate *= blocking.count
    program.notes += blocks.first.notes
    if any(blocks.buffers):
        program.steps.append(Wait(blocks.buffers[OUT]))
        # A few pieces' worth of copies to another device do not repay the starting of threads.
        is_large = not is_remote or blocking.traffic > 4 * LEAST_PIECE
        program.mover = OVERLAPPING[device.kind] if blocking.demand.overlaps and is_large else Mover

    if blocking.count == 1 and not is_remote and program.options.memory is None:  # nothing was cut, or asked to be
        return
    outer, inner, m, n, k = blocking.shape
    parts = f", K in {blocking.counts[DEPTH]} parts summed in {problem.accumulator}" * (blocking.counts[DEPTH] > 1)
    program.notes.append(f"blocks: {blocking.count} of {outer * inner} x {m}x{n}x{k}{parts}")
    if is_remote:
        program.notes.append(f"copies: {blocking.traffic} bytes to and from {device}, which holds {program.memory}")


class _Blocks:
    """Makes the steps of the loop, and generates its turns.

    Steps are made only once for each kind of block, as if the block lay at the origin and used the first buffer of each
    array. Each turn then supplies the addresses of the actual block and of the buffers that hold it.
    """

    def __init__(
        self,
        program: Program,
        problem: Problem,
        sources: Sequence[BlockSource],
        blocking: Blocking,
        lower: BlockLowering,
    ) -> None:
        self._lower = lower
        self._program, self._problem, self._sources, self._blocking = program, problem, sources, blocking
        self.buffers: list[list[int]] = []  # for each source, the slots of its 0, 1 or 2 buffers
        for source, matrix in zip(sources, self._window(blocking.shape).arrays, strict=True):
            size, (start, end) = source.part.size(blocking.shape), matrix.span
            # On the CPU, a block is copied to a buffer only if it is not contiguous. If such a block were read in place
            # from a mapped file, the pages that the system reads ahead would exceed the budget.
            travels = program.is_remote or (program.home.device.is_host and end - start > size)
            travels &= not blocking.demand.in_place
            self.buffers.append([program.reserve(size) for _ in range(blocking.buffers(source.part) * travels)])
        is_in_result = blocking.demand.sums_in_result and self.buffers[OUT]
        self._sums = program.reserve(blocking.sums_size) if blocking.sums_size and not is_in_result else None

        blocks = {block.kind: block for block in blocking.kinds()}
        branches = [program.branch() for _ in blocks]
        # For each kind of block: the transfers that send it, and the steps that follow them.
        self.kinds = {kind: self._steps(blocks[kind], branch) for kind, branch in zip(blocks, branches, strict=True)}
        for sizes in itertools.zip_longest(*(branch.workspace.sizes for branch in branches), fillvalue=0):
            program.reserve(max(sizes))  # blocks run one at a time, so all kinds share one workspace
        self.first = branches[0]  # the first block's branch, which gives the program its choice of kernel and its notes

    def _window(self, shape: tuple[int, ...]) -> Problem:
        """Returns the problem for a block of this shape, with only the alignment that every block has."""
        hops = [side * (count > 1) for side, count in zip(self._blocking.shape, self._blocking.counts, strict=True)]
        return rewrite.moving_window(self._problem, shape, tuple(hops))

    def _steps(self, block: Block, branch: Program) -> tuple[dict[int, Transfer], list[Step]]:
        """Returns the transfers that send a block, by the number of their source, and the steps that follow them.

        Those steps wait for the transfers and multiply the block. If it ends a chain, they also fetch its result.
        """
        window = self._window(block.shape)
        transfers, arrays = {}, list(window.arrays)
        for number, (source, slots) in enumerate(zip(self._sources, self.buffers, strict=True)):
            if slots:
                host, arrays[number] = source.buffered(arrays[number], slots[0])
                if 0 not in host.shape:
                    transfers[number] = Transfer(host, slots[0], source.dtype, is_fetch=number == OUT)
        if groups := arrays[1].groups:
            arrays[1] = replace(arrays[1], groups=replace(groups, ends=arrays.pop()))
        part = window.with_matrices(*arrays, is_gram=window.is_gram)
        if self._blocking.demand.chain == DEPTH:
            sums = part.out if self._sums is None else Matrix.dense(self._sums, part.accumulator, part.out.shape)
            part = rewrite.chained(part, sums, block.is_first, block.is_last)
        self._lower(branch, part, block, self._blocking.shape[COLUMNS])
        if not any(self.buffers):
            return {}, branch.steps
        work = [Wait([slots[0] for slots in self.buffers if slots]), *branch.steps, Wait(for_launches=True)]
        if (fetch := transfers.pop(OUT, None)) and block.is_last:
            work.append(fetch)
        return transfers, work

    def turns(self, addresses: list[Address]) -> Iterator[Turn]:
        """Yields the steps to run for each block in order, with the addresses to run them on."""
        sources, result = self._sources, self._sources[OUT]
        # The addresses of each source's buffers. The buffer that was filled last comes first.
        buffers = {number: [addresses[slot] for slot in slots] for number, slots in enumerate(self.buffers) if slots}
        doubled = [number for number in buffers if len(buffers[number]) > 1]
        held: dict[int, list[int]] = {}  # for each source, the start of the block that is in its first buffer

        def moved_to(block: Block, numbers: Iterable[int]) -> list[Address]:
            """Returns the addresses, with those of the sources `numbers` moved to the block and to its buffers."""
            moved = list(addresses)
            for number in numbers:
                source = sources[number]
                moved[source.slot] = shifted(addresses[source.slot], source.offset(block))
                if number in buffers:
                    moved[self.buffers[number][0]] = buffers[number][0]
            return moved

        def sends(block: Block, numbers: Iterable[int]) -> Iterator[Turn]:
            """Switches buffers and yields a transfer, for each of the sources whose part of the block is not yet held.

            The result is not sent, so it only switches buffers.
            """
            transfers = self.kinds[block.kind][0]
            for number in numbers:
                if held.get(number) != (start := sources[number].start(block)):
                    held[number] = start
                    buffers[number].reverse()
                    if number in transfers:
                        yield [transfers[number]], moved_to(block, [number])

        for block, following in itertools.pairwise(itertools.chain(self._blocking, [None])):
            assert block
            yield from sends(block, buffers)
            moved = moved_to(block, range(len(sources)))
            if following:
                yield from sends(following, doubled)
            yield self.kinds[block.kind][1], moved
            if progress := self._program.progress:
                band = self._blocking.first_of_band(block)
                progress(math.prod(block.shape), addresses[result.slot] + result.offset(band))
