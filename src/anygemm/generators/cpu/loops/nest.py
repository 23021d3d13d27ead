"""The cache-blocking loops around a micro-kernel. One compiled copy serves every type and instruction set.

A *task* is the work that a thread takes at once: a rectangle of the result, for a range of the batch or for one split-K
slice. Tasks share nothing and never wait for each other. Within a task:

    for each block of K (KC)
        for each block of columns (NC)         pack B's block, which stays in L2
            for each chunk of rows             pack A's chunk, only for the first block of columns
                for each strip of MR rows      the micro-kernel runs across the block of columns
                after K's last block, store    epilogue and conversion, unless the sums are already in the result

A block of a scattered operand (see `scatter.py`) is first gathered into the scratch, and then packed or read there.

The order in which a sum is added up depends only on the blocks and slices of K, and so never on the thread count.

If only a triangle of a symmetric result is computed, the tasks are square. A task above the diagonal does nothing, and
a task on the diagonal ends each strip there. Each task then mirrors its own rectangle.

A sum of bools is *settled* by its first true term. In such a product the blocks of K start short and grow, and later
blocks skip each tile whose sums are all true.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.axes import OUT
from anygemm.core.encoding import BLOCK
from anygemm.generators.cpu.ir.code import I1, I8, I32, I64, Operand, Record, Value, vector
from anygemm.generators.cpu.launch import JobReader, Routine
from anygemm.generators.cpu.loops.epilogue import BlockOfSums
from anygemm.generators.cpu.loops.packers import Packing
from anygemm.generators.cpu.loops.scatter import ShuttledBlock
from anygemm.generators.cpu.microkernels.outer import Strip

# Where the sums are kept: in the result itself, in the thread's own scratch, or (for split-K) in the shared scratch.
IN_RESULT, IN_SCRATCH, IN_SHARED = range(3)
_STRIPS_UNWATCHED = 16  # strips between checks for Ctrl-C; the longest strips take a few milliseconds each


class Nest(NamedTuple):
    """The loops' parameters, as they lie in a launch's record. Distances are in bytes.

    In the record they are followed by a `Packing` for A, one for B, and then any `words_of_runs`.
    """

    kernel: Routine  # the micro-kernel
    pack_a: Routine | int  # the packer, or 0 to read the operand in place
    pack_b: Routine | int
    pack_edge: Routine | int  # if B is read in place, a packer for its last panel alone, or 0
    store: Routine | int  # an `epilogue.Store`, or 0 if the sums are the result
    mirror: Routine | int  # a `Mirror`, or 0 unless only a triangle is computed
    m: int
    n: int
    k: int
    batch: int  # the products in the whole batch
    inner_batch: int  # the length of the inner batch axis
    # The size of a task along each axis, and then the number of tasks along K, M and N.
    task_batch: int
    task_depth: int
    task_rows: int
    task_columns: int
    split_k: int
    row_tasks: int
    column_tasks: int
    block_depth: int  # KC
    run: int  # 0, or a length whose multiples no block of K crosses
    first_depth: int  # the depth of the first block of K. No later block is deeper than all earlier ones together.
    settles: int  # whether a sum that is not 0 needs no more terms
    block_columns: int  # NC
    chunk_rows: int
    tile_rows: int  # MR
    width: int  # NR
    far: int  # whether the sums are likely to be outside the caches
    page_sharers: int  # how many neighbouring tasks write to one page of the result, or 0 to skip `_touch_pages`
    # The operands as the micro-kernel sees them, after any packing. `Strip` describes the fields that it shares.
    a_row: int
    a_step: int
    a_tile: int  # from one strip's rows of A to the next strip's
    b_step: int
    b_panel: int
    tile_panels: int  # a tile's width in units of `b_panel`: 1, or NR where `b_panel` is the stride of single columns
    a_ahead: int
    b_ahead: int
    b_drift: int
    b_block: int  # from one block of quantised weights to the next along K, or 0 if B is not quantised
    streams: int  # the number of strips that share the prefetching of B's next block, or 0
    # The layout of the scratch, which starts with packed B.
    packed_a: int  # the offset of packed A
    packed_a_chunk: int  # from one packed chunk of A to the next, or 0 if each is used once and then overwritten
    sums_in: int  # IN_RESULT, IN_SCRATCH or IN_SHARED
    sums: int  # the offset of the sums, unless they are in the result
    sums_pitch: int  # from one row of sums to the next
    # The strides that locate a chunk's sums among the task's. Both are 0 if each chunk is stored as soon as it is
    # computed, so that all chunks use the same memory.
    sums_row: int
    sums_column: int
    slice_bytes: int  # from one split-K slice's sums to the next slice's
    # A grouped product (see `Groups`) uses the next five fields. A product with `depth_ends` uses the first two.
    ends: int  # the number of the ends among the record's matrices, or 0
    ends_size: int  # the bytes in each end: 4 or 8
    groups: int  # the number of groups of rows, or 0
    group_stride: int
    store_zeros: Routine | int  # takes the place of `store` for the rows past the last group
    # A scattered A or B has a gather routine, which is otherwise 0, and a buffer in the scratch with an offset and a
    # pitch.
    gather_a: Routine | int
    gather_b: Routine | int
    a_buffer: int
    b_buffer: int
    a_pitch: int
    b_pitch: int
    room: int  # the offset in the scratch of `BlockOfSums.room`


def packing_of(nest: Record, operand: int) -> Value:
    """Returns the address, in the record, of the `Packing` for A (operand 0) or for B (operand 1)."""
    return nest.address + 8 * (len(Nest._fields) + operand * len(Packing._fields))


def _runs_of(nest: Record) -> Value:
    """Returns the address of the record's `words_of_runs`, which follow the two `Packing`s."""
    return packing_of(nest, 2)


class _Strips:
    """Generates one task's calls of the micro-kernel, and the checks for Ctrl-C between them."""

    def __init__(self, reader: JobReader, scratch: Value) -> None:
        self._reader, self._scratch, self._nest = reader, scratch, reader.fields(Nest)
        fixed = ("a_row", "a_step", "b_step", "b_panel", "b_drift", "sums_pitch", "width", "far")
        self.strip = scratch.code.record(Strip, b_edge=0, **{name: getattr(self._nest, name) for name in fixed})
        self._count = scratch.code.variable(0)
        self.b_ahead, self.b_share = scratch.code.variable(self._nest.b_ahead), scratch.code.variable(0)
        self._packed = [scratch.code.variable(0) for _ in range(3)]  # the address, columns and depth of the last block

    def packed_b(self, b: Value, columns: Value, depth: Value) -> Value:
        """Packs a block of B, or its last panel, if required. Returns the address for the micro-kernel to read.

        A block that is in the scratch already, as when a batch shares a small B, is not packed again.
        """
        code, nest, scratch = b.code, self._nest, self._scratch
        is_new = nest.gather_b.differs(0)  # gathered blocks all have the same address
        for last, value in zip(self._packed, (b, columns, depth), strict=True):
            is_new |= last.get().differs(value)
            last.set(value)
        with code.when(nest.pack_b.differs(0) & is_new):
            code.call(nest.pack_b, packing_of(nest, 1), b, scratch, columns, depth)
        with code.when(nest.pack_edge.differs(0)):
            panels, left = columns // nest.width, columns % nest.width
            with code.when(left > 0):
                code.call(nest.pack_edge, packing_of(nest, 1), b + panels * nest.b_panel, scratch, left, depth)
            self.strip.update(b_edge=scratch)
        return nest.pack_b.differs(0).select(scratch, b)

    def run(self, a: Value, b: Value, sums: Value, rows: Value, columns: Value, diagonal: Value | None = None) -> None:
        """Emits the loop that calls the micro-kernel for each strip of a chunk.

        Row i of the chunk needs only the columns up to `diagonal + i`. If `diagonal` is None, the code that skips
        columns and settled tiles is left out.
        """
        code, tile, nest, strip = a.code, a.code.variable(a), self._nest, self.strip

        def multiply(b: Value, sums: Value, columns: Value) -> None:
            strip.update(
                a=tile.get(), a_ahead=nest.a_ahead, b_ahead=self.b_ahead.get(), b=b, sums=sums, columns=columns
            )
            code.call(nest.kernel, strip.address)

        with code.loop(0, rows, nest.tile_rows) as done:
            first, height = sums + done * nest.sums_pitch, (rows - done).at_most(nest.tile_rows)
            strip.update(rows=height)
            if diagonal is None:
                multiply(b, first, columns)
            else:
                width = columns.at_most((diagonal + done + height + 15) & -16)  # rounded up to 16 columns
                with code.either(strip.accumulate.differs(0) & nest.settles.differs(0)) as (may_skip, whole):
                    with may_skip:
                        self._where_unsettled(multiply, b, first, height, width)
                    with whole, code.when(width > 0):
                        multiply(b, first, width)
            tile.add(nest.a_tile)
            self.b_ahead.add(self.b_share.get())
            self._count.add(1)
            is_due = (self._count.get() % _STRIPS_UNWATCHED).equals(0)
            with code.when(is_due), code.when(self._reader.is_stopped(self._scratch)):
                code.leave()

    def _where_unsettled(
        self, multiply: Callable[..., None], b: Value, sums: Value, rows: Value, columns: Value
    ) -> None:
        """Calls `multiply` for each run of consecutive tiles that still hold a zero, and skips the other tiles."""
        code, nest, start = b.code, self._nest, b.code.variable(0)
        with code.loop(0, columns + nest.width, nest.width) as column:
            width = (columns - column).at_most(nest.width)
            with code.when(_has_zero(sums + 4 * column, nest.sums_pitch, rows, width).equals(0)):
                with code.when((count := column.at_most(columns) - start.get()) > 0):
                    panels = start.get() // nest.width * nest.tile_panels
                    multiply(b + panels * nest.b_panel, sums + 4 * start.get(), count)
                start.set(column + nest.width)


def _has_zero(sums: Value, pitch: Value, rows: Value, columns: Value) -> Value:
    """Emits a test of whether any int32 sum in a rectangle is 0."""
    code = sums.code
    row, found = code.variable(0), code.variable(code.constant(0, I1))
    with code.repeat() as only_while:
        first, whole = sums + row.get() * pitch, columns.at_least(0) & -16
        with code.loop(0, whole, 16) as column:
            zeros = (first + 4 * column).load(vector(I32, 16)).equals(0)
            found.set(found.get() | code.intrinsic("llvm.vector.reduce.or.v16i1", I1, zeros))
        with code.loop(whole, columns) as column:
            found.set(found.get() | (first + 4 * column).load(I32).equals(0))
        row.add(1)
        only_while(found.get().equals(0) & (row.get() < rows))
    return found.get()


@dataclass(frozen=True)
class ShortLoops(Routine):
    """Generates a simpler `Loops`, for products that are one block each, pack at most B and need no store.

    The entry takes (job, task, scratch).
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            nest, places = reader.fields(Nest), [reader.place(number) for number in range(OUT + 1)]
            strips = _Strips(reader, scratch)
            strips.strip.update(depth=nest.k, accumulate=0)
            with reader.each_product(task, nest, places) as (a, b, out):
                strips.run(a, strips.packed_b(b, nest.n, nest.k), out, nest.m, nest.n)


@dataclass(frozen=True)
class Loops(Routine):
    """Generates one task of the loops that the module's docstring shows. The entry takes (job, task, scratch)."""

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job task scratch") as code:
            job, task, scratch = code.arguments
            reader = JobReader(job)
            nest, strips = reader.fields(Nest), _Strips(reader, scratch)
            starts = []
            for count in (nest.column_tasks, nest.row_tasks, nest.split_k):
                starts.append(task % count)
                task //= count
            column, row, part = starts[0] * nest.task_columns, starts[1] * nest.task_rows, starts[2]
            columns = column, (column + nest.task_columns).at_most(nest.n)
            last_row = (row + nest.task_rows).at_most(nest.m)
            with code.when(nest.mirror.differs(0) & (column > row)):
                code.leave()
            first_item = task * nest.task_batch
            outer, inner = code.variable(first_item // nest.inner_batch), code.variable(first_item % nest.inner_batch)
            with code.loop(first_item, (first_item + nest.task_batch).at_most(nest.batch)):
                self._touch_pages(reader, outer.get(), inner.get(), (row, last_row), column)
                first_k, last_k = self._range_of_k(reader, part, inner.get())
                # The rows past the last group's end count as one more group, whose sums are zeros. A product without
                # groups runs as that extra group alone, but with all of K.
                start = code.variable(row)
                with code.loop(0, nest.groups + 1) as group:
                    end = code.variable(nest.m)
                    with code.when(group < nest.groups):
                        end.set(self._end(reader, group))
                    with code.when((stop := end.get().at_most(last_row)) > start.get()):
                        is_padding = group.equals(nest.groups) & (group > 0)
                        depths = first_k, is_padding.select(first_k, last_k)
                        store = is_padding.select(nest.store_zeros, nest.store)
                        block = _Block(reader, scratch, outer.get(), inner.get(), part, group, store)
                        block.compute(strips, (start.get(), stop), columns, depths)
                        start.set(stop)
                with code.when(nest.sums_in.differs(IN_SHARED)):
                    _mirror(reader, outer.get(), inner.get(), (row, last_row), columns)
                inner.add(1)
                with code.when(inner.get().equals(nest.inner_batch)):
                    inner.set(0)
                    outer.add(1)

    @staticmethod
    def _touch_pages(reader: JobReader, outer: Value, inner: Value, rows: tuple[Value, Value], column: Value) -> None:
        """Writes to this task's share of the result's pages, without changing them.

        The system maps a new result's pages on first use. Tasks that lie side by side share pages, so they divide the
        page faults between them. Otherwise each task would wait for every fault.
        """
        code, nest, out = column.code, reader.fields(Nest), reader.place(OUT)
        with code.when(nest.page_sharers > 1):
            zero = code.integer(0).opaque().resized(I8)  # hidden from LLVM, so that the XOR remains a write
            corner, turn = reader.origin(out, outer, inner) + column * out.column, column // nest.task_columns
            with code.loop(rows[0] + turn % nest.page_sharers, rows[1], nest.page_sharers) as row:
                code.builder.atomic_rmw("xor", (corner + row * out.row).pointer().ir, zero.ir, "monotonic")

    def _range_of_k(self, reader: JobReader, part: Value, inner: Value) -> tuple[Value, Value]:
        """Returns the start and the end of a task's K: its split-K slice, or its product's group of K."""
        code, nest = part.code, reader.fields(Nest)
        first = code.variable(part * nest.task_depth)
        last = code.variable((first.get() + nest.task_depth).at_most(nest.k))
        with code.when(nest.ends.differs(0) & nest.groups.equals(0)):
            last.set(0)
            with code.loop(0, inner + 1) as group:
                first.set(last.get())
                last.set(self._end(reader, group).at_least(last.get()).at_most(nest.k))
        return first.get(), last.get()

    @staticmethod
    def _end(reader: JobReader, group: Value) -> Value:
        """Returns the end of a group, as it is stored."""
        code, nest = group.code, reader.fields(Nest)
        place, end = reader.place(nest.ends), code.variable(0)
        address = reader.origin(place, 0, 0) + group * place.column
        with code.either(nest.ends_size.equals(8)) as (wide, narrow):
            with wide:
                end.set(address.load(I64))
            with narrow:
                end.set(address.load(I32).resized(I64))
        return end.get()


class _Block:
    """Generates the loops over one rectangle of one product, for one group and one split-K slice (`part`)."""

    def __init__(
        self, reader: JobReader, scratch: Value, outer: Value, inner: Value, part: Value, group: Value, store: Value
    ) -> None:
        self.code, self.reader, self.scratch, self.store = scratch.code, reader, scratch, store
        self.outer, self.inner, self.part, self.group = outer, inner, part, group
        self.nest = reader.fields(Nest)

    def element(self, matrix: int, row: Operand, column: Operand) -> Value:
        place = self.reader.place(matrix)
        return self.reader.origin(place, self.outer, self.inner) + place.row * row + place.column * column

    def readable(self, matrix: int, row: Value, column: Value, rows: Value, columns: Value) -> Value:
        """Returns the address of a block of A (matrix 0) or B (matrix 1), after gathering it if it is scattered."""
        code, nest, first = self.code, self.nest, self.code.variable(self.element(matrix, row, column))
        sides = (nest.gather_a, nest.a_buffer, nest.a_pitch), (nest.gather_b, nest.b_buffer, nest.b_pitch)
        gather, buffer, pitch = sides[matrix]
        with code.when(gather.differs(0)):
            block = code.record(ShuttledBlock, runs=_runs_of(nest), matrix=matrix, origin=self.element(matrix, 0, 0))
            block.update(row=row, column=column, rows=rows, columns=columns)
            block.update(buffer=self.scratch + buffer, pitch=pitch, lists=self.scratch + nest.room)
            first.set(code.call(gather, block.address))
        return first.get()

    def sums_corner(self, row: Value, column: Value) -> Value:
        """Returns the address of the first sum of the rectangle that starts at this row and column."""
        nest = self.nest
        shared = self.reader.job.shared + self.part * nest.slice_bytes + row * nest.sums_row + column * nest.sums_column
        private = nest.sums_in.equals(IN_SHARED).select(shared, self.scratch) + nest.sums
        return nest.sums_in.equals(IN_RESULT).select(self.element(OUT, row, column), private)

    def compute(
        self, strips: _Strips, rows: tuple[Value, Value], columns: tuple[Value, Value], depths: tuple[Value, Value]
    ) -> None:
        """Emits the loop over the blocks of K. `rows`, `columns` and `depths` are each a (start, stop) pair."""
        code, nest, k = self.code, self.nest, self.code.variable(depths[0])
        corner = self.sums_corner(rows[0], columns[0])
        with code.repeat() as only_while:  # runs once even if K is 0, so that the result is still stored
            done = k.get() - depths[0]
            left = code.variable(depths[1] - k.get())
            with code.when(nest.run.differs(0)):
                left.set(left.get().at_most(nest.run - k.get() % nest.run))
            depth = left.get().at_most(nest.block_depth).at_most(done.at_least(nest.first_depth))
            strips.strip.update(depth=depth, accumulate=done)
            self._add_block(strips, corner, rows, columns, k.get(), depth, is_last=k.get() + depth >= depths[1])
            k.add(depth)
            only_while(k.get() < depths[1])
            height, width = rows[1] - rows[0], columns[1] - columns[0]
            with (
                code.when(nest.settles.differs(0)),
                code.when(_has_zero(corner, nest.sums_pitch, height, width).equals(0)),
            ):
                self._store(corner, rows[0], columns[0], height, width)
                k.set(depths[1])
            only_while(k.get() < depths[1])

    def _add_block(
        self,
        strips: _Strips,
        corner: Value,
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        k: Value,
        depth: Value,
        is_last: Value,
    ) -> None:
        """Emits the loops over blocks of columns and chunks of rows, for the block of K that starts at `k`."""
        code, nest = self.code, self.nest
        with code.loop(*columns, nest.block_columns) as column:
            width = (columns[1] - column).at_most(nest.block_columns)
            shift = self.group * nest.group_stride + k // BLOCK * nest.b_block
            b = strips.packed_b(self.readable(1, k, column, depth, width) + shift, width, depth)
            with code.when(nest.streams.differs(0)):
                is_at_edge = column + width >= columns[1]
                following = self.element(
                    1, is_at_edge.select(k + depth, k), is_at_edge.select(columns[0], column + width)
                )
                strips.b_ahead.set(following - self.element(1, k, column))
                strips.b_share.set(width * self.reader.place(1).column // nest.streams)
            packed_a = code.variable(self.scratch + nest.packed_a)
            with code.loop(*rows, nest.chunk_rows) as row:
                height = (rows[1] - row).at_most(nest.chunk_rows)
                a = code.variable(packed_a.get())
                with code.when(nest.pack_a.equals(0) | column.equals(columns[0])):
                    source = self.readable(0, row, k, height, depth)
                    with code.either(nest.pack_a.differs(0)) as (packed, in_place):
                        with packed:
                            code.call(nest.pack_a, packing_of(nest, 0), source, a.get(), height, depth)
                        with in_place:
                            a.set(source)
                packed_a.add(nest.packed_a_chunk)
                sums = corner + (row - rows[0]) * nest.sums_row + (column - columns[0]) * nest.sums_column
                diagonal = nest.mirror.differs(0).select(row - column, width)
                strips.run(a.get(), b, sums, height, width, diagonal)
                with code.when(nest.sums_in.equals(IN_SCRATCH) & is_last):
                    self._store(sums, row, column, height, width.at_most(diagonal + height).at_least(0))

    def _store(self, sums: Value, row: Value, column: Value, rows: Value, columns: Value) -> None:
        finished = self.code.record(BlockOfSums, first=sums, pitch=self.nest.sums_pitch, split_k=1, slice_bytes=0)
        inner = self.inner + self.group  # the record gives an operand's groups as its inner batch axis
        finished.update(outer=self.outer, inner=inner, row=row, column=column, rows=rows, columns=columns)
        finished.update(runs=_runs_of(self.nest), room=self.scratch + self.nest.room)
        self.code.call(self.store, self.reader.job.address, finished.address)


def _mirror(
    reader: JobReader, outer: Operand, inner: Operand, rows: tuple[Operand, Operand], columns: tuple[Operand, Operand]
) -> None:
    mirror, out = reader.fields(Nest).mirror, reader.place(OUT)
    with mirror.code.when(mirror.differs(0)):
        mirror.code.call(mirror, reader.origin(out, outer, inner), out.row, out.column, *rows, *columns)


@dataclass(frozen=True)
class AddSlices(Routine):
    """Generates the last step of split-K, which adds up the slices' sums in order and stores the result.

    The entry takes (job). A product with split-K has no batch.
    """

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "job") as code:
            reader = JobReader(code.arguments[0])
            nest = reader.fields(Nest)
            sums = code.record(BlockOfSums, outer=0, inner=0, row=0, column=0, rows=nest.m, columns=nest.n)
            sums.update(first=reader.job.shared + nest.sums, pitch=nest.sums_pitch)
            sums.update(split_k=nest.split_k, slice_bytes=nest.slice_bytes)
            sums.update(runs=_runs_of(nest), room=reader.job.shared + nest.room)
            code.call(nest.store, reader.job.address, sums.address)
            _mirror(reader, 0, 0, (0, nest.m), (0, nest.n))
