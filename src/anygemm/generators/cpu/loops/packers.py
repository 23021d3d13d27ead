"""Routines that copy a block of A or B into the form that a micro-kernel reads, converting it on the way.

A *line* is a row of A or a column of B. A *step* is one word along K (see `microkernels/arithmetic.py`). The target has
one of two layouts:

- lines: the words of each line are contiguous.
- panels: a panel holds `width` lines, with all their words of step 0 first, then those of step 1, and so on.

The source is read in vectors along whichever axis has the smaller stride. If the target is written along the other
axis, squares of words are transposed in registers. Steps past the end of K are filled with zeros.
"""

from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from anygemm.core.encoding import BLOCK, LINES, SLAB, Coding, Panels
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import CACHE_LINE, I32, I64, Code, Record, Value, bits_of, concatenate
from anygemm.generators.cpu.ir.codes import BlockReader
from anygemm.generators.cpu.launch import Routine
from anygemm.support.dtypes import FLOAT32, DType

SHALLOW_STEPS = 4  # up to this many steps are cheaper to transpose 16 bytes at a time than as part of a whole square
_SHORT_LINE = 1024  # bytes; a line no longer than this ends before the hardware prefetcher has detected it
# The prefetch distance along K in `copy_steps`. The hardware prefetcher does not follow the jump from one short run of
# a strided block to the next.
_ROWS_AHEAD = 24


class Packing(NamedTuple):
    """A packer's parameters that are the same for every block. Distances are in bytes."""

    line_stride: int  # from one line of the source to the next
    k_stride: int  # from one element of the source to the next along K
    width: int  # lines in a panel
    step_bytes: int  # from one step of a target panel to the next
    pitch: int  # from one of the target's lines, or panels, to the next


@dataclass(frozen=True)
class Packer(Routine):
    """Generates a packer. The entry takes (packing, source, target, lines, depth).

    The first three are the addresses of a `Packing` and of the two blocks. `depth` is in elements.
    """

    source: DType
    conjugate: bool
    reads_lines: bool  # whether each vector that is read runs along K, rather than across the lines
    contiguous: bool  # whether the elements of such a vector are adjacent in memory
    target: DType
    group: int  # elements in a word
    writes_lines: bool  # whether the target is laid out as lines, rather than as panels
    lanes: int  # words in a vector
    panel_vectors: int  # the vectors in one step of a panel, if the source is read across the lines
    tiled: bool = False  # for AMX: K is padded to whole vectors, and lines are kept in `lanes` x `lanes` squares
    flip: bool = False  # whether to invert the top bit of each byte, for `Arithmetic.flips_b`
    encoding: Panels | Coding | None = None  # the source's layout, if it is already in panels or is quantised
    padding: int = 1  # lines are padded with zeros to a multiple of this many steps

    def define(self, module: ir.Module) -> None:
        with self.entry(module, "packing source target lines depth") as code:
            block = _Block(self, code)
            if isinstance(self.encoding, Coding):
                block.decode(self.encoding)
            elif self.encoding:
                block.repack(self.encoding)
            elif self.reads_lines:
                block.copy_lines() if self.writes_lines else block.lines_to_panels()
            else:
                block.steps_to_lines() if self.writes_lines else block.copy_steps()


def _ungrouped(words: Value, group: int) -> list[Value]:
    """Splits a vector of words into `group` vectors: the first element of each word, then the second, and so on."""
    if group == 1:
        return [words]
    return [(words.viewed(I32) >> member * 32 // group).resized(words.element) for member in range(group)]


class _Block:
    """Generates the body of a packer, with one method for each pairing of source and target layouts."""

    def __init__(self, packer: Packer, code: Code) -> None:
        self.packer, self.code, self.lanes = packer, code, packer.lanes
        address, source, target, self.lines, self.depth = code.arguments
        self.source, self.target = source.pointer(), target.pointer()
        packing = Record(address, Packing)
        self.line_stride, self.k_stride = packing.line_stride, packing.k_stride
        self.width, self.step_bytes, self.pitch = packing.width, packing.step_bytes, packing.pitch
        unit = packer.lanes if packer.tiled else packer.padding
        if packer.contiguous and packer.reads_lines:
            self.k_stride = code.integer(packer.source.itemsize)
        elif packer.contiguous:
            self.line_stride = code.integer(packer.source.itemsize)
        self.steps = (self.depth + (packer.group * unit - 1)) // (packer.group * unit) * unit
        self.word = packer.target.itemsize * packer.group
        self.slab = min(packer.lanes, 16 // self.word)  # the words in 16 bytes

    def converted(self, value: Value) -> Value:
        packer = self.packer
        value = elements.convert(elements.conjugate(value) if packer.conjugate else value, packer.source, packer.target)
        return value ^ 0x80 if packer.flip else value

    def read(self, line: Value, k: Value, lanes: int, count: Value | None) -> Value:
        stride = None if self.packer.contiguous else self.k_stride if self.packer.reads_lines else self.line_stride
        address = self.source + (line * self.line_stride + k * self.k_stride)
        return self.converted(elements.load(address, self.packer.source, lanes, count, stride))

    def read_line(self, line: Value, step: Value, words: int = 0) -> Value:
        """Reads consecutive words of one line: `words` of them, or by default a whole vector."""
        k = step * self.packer.group
        return self.read(line, k, (words or self.lanes) * self.packer.group, self.depth - k)

    def read_step(self, line: Value, step: Value, count: Value | None) -> Value:
        """Reads one word from each of `count` consecutive lines, or a whole unmasked vector if `count` is None."""
        ks = [step * self.packer.group + member for member in range(self.packer.group)]
        counts = [None if count is None else (k < self.depth).select(count, 0) for k in ks]
        return elements.interleave([self.read(line, k, self.lanes, n) for k, n in zip(ks, counts, strict=True)])

    def in_line(self, line: Value, step: Value) -> Value:
        """Returns the address of a word in a target that is laid out as lines."""
        if not self.packer.tiled:
            return self.target + (line * self.pitch + step * self.word)
        within = line % self.lanes
        return self.target + ((line - within) * self.pitch + (within + step) * (self.lanes * self.word))

    def copy_lines(self) -> None:
        """Reads along K and writes lines, which needs no transposition."""
        with self.code.loop(0, self.lines) as line, self.code.loop(0, self.steps, self.lanes) as step:
            self.in_line(line, step).store(self.read_line(line, step))

    def copy_steps(self) -> None:
        """Reads across the lines and writes panels, which needs no transposition."""
        code, packer, lanes, group = self.code, self.packer, self.lanes, self.packer.group
        offsets = range(0, packer.panel_vectors * lanes, lanes)

        def prefetch(first: Value, offset: int, step: Value) -> None:
            for member in range(group if offset * packer.source.itemsize % CACHE_LINE == 0 else 0):
                k = step * group + (member + _ROWS_AHEAD)
                (self.source + ((first + offset) * self.line_stride + k * self.k_stride)).prefetch(level=2)

        # A lone panel has so little to copy in each step that it gets a loop of its own, with its masks made only once.
        lone_steps = (self.lines <= self.width).select(self.depth // group, 0)
        counts = [elements.MaskedCount(self.lines - offset, packer.source, lanes) for offset in offsets]
        with code.loop(0, lone_steps) as step:
            for offset, count in zip(offsets, counts, strict=True):
                prefetch(code.integer(0), offset, step)
                members = [self.read(code.integer(offset), step * group + each, lanes, count) for each in range(group)]
                (self.target + (step * self.step_bytes + offset * self.word)).store(elements.interleave(members))

        whole = ((self.lines - offsets.stop) + self.width).at_least(0) // self.width * self.width
        with code.loop(lone_steps, self.steps) as step:
            panel = code.variable(self.target + step * self.step_bytes)
            is_inside = (step * group + (group - 1) < self.depth).select(whole, 0)
            for start, stop, is_edge in ((0, is_inside, False), (is_inside, self.lines, True)):
                with code.loop(start, stop, self.width) as first:
                    for offset in offsets:
                        prefetch(first, offset, step)
                        line = first + offset
                        words = self.read_step(line, step, self.lines - line if is_edge else None)
                        (panel.get() + offset * self.word).store(words)
                    panel.add(self.pitch)

    def lines_to_panels(self) -> None:
        """Reads along K and writes panels, by transposing squares of words."""
        code, lanes, slab = self.code, self.lanes, self.slab
        panel = code.variable(self.target)
        # If the lines are short, later lines are prefetched. Otherwise a later part of the same line is.
        ahead = (self.depth * self.k_stride <= _SHORT_LINE).select(self.line_stride * (2 * lanes), 4 * CACHE_LINE)
        with code.loop(0, self.lines, self.width) as first:
            with code.loop(first, (first + self.width).at_most(self.lines), lanes) as line:
                # Lines past the edge repeat the last one: their sums are never stored.
                lines = [(line + offset).at_most(self.lines - 1) for offset in range(lanes)]
                corner = panel.get() + (line - first) * self.word
                # The steps left after the whole squares are transposed 16 bytes (`slab` steps) at a time, unless there
                # are enough of them to make one more square cheaper.
                squares = (self.steps + (lanes - 1 - min(SHALLOW_STEPS, lanes - slab))) & -lanes
                with code.loop(0, squares, lanes) as step:
                    for each in lines:
                        start = each * self.line_stride + step * self.packer.group * self.k_stride
                        (self.source + (start + ahead)).prefetch()
                    square = self.transposed([self.read_line(each, step) for each in lines])
                    for offset, words in enumerate(square):
                        (corner + self.step_bytes * (step + offset)).store(words)
                if slab < lanes:
                    with code.loop(squares, self.steps, slab) as step:
                        pieces = [self.words(self.read_line(each, step, slab)) for each in lines]
                        for offset, words in enumerate(self.transposed_pieces(pieces)):
                            (corner + self.step_bytes * (step + offset)).store(words)
            panel.add(self.pitch)

    def steps_to_lines(self) -> None:
        """Reads across the lines and writes lines, by transposing squares of words."""
        code, packer, lanes, group = self.code, self.packer, self.lanes, self.packer.group
        # Lines that fill at most half a square are transposed a slab at a time, for as long as steps fill a vector.
        slab, slab_steps = self.slab, (self.lines <= lanes // 2).select(self.depth // group & -lanes, 0)
        with code.loop(0, self.lines, slab) as line:
            count = elements.MaskedCount(self.lines - line, packer.source, slab)
            with code.loop(0, slab_steps, lanes) as step:
                read = [self.read(line, step * group + k, slab, count) for k in range(lanes * group)]
                pieces = [self.words(elements.interleave(read[k : k + group])) for k in range(0, len(read), group)]
                for offset, words in enumerate(self.transposed_pieces(pieces)):
                    self.in_line(line + offset, step).store(words)
        with code.loop(slab_steps, self.steps, lanes) as step, code.loop(0, self.lines, lanes) as line:
            square = [self.read_step(line, step + offset, self.lines - line) for offset in range(lanes)]
            for offset, words in enumerate(self.transposed(square)):
                self.in_line(line + offset, step).store(words)

    def repack(self, panels: Panels) -> None:
        """Converts the panels that `anygemm.pack` made to panels of another type or width."""
        code, packer, lanes = self.code, self.packer, self.lanes
        together = max(panels.interleave, packer.group)
        panel = code.variable(self.target)
        with code.loop(0, self.lines, self.width) as first:
            with code.loop(0, self.steps * packer.group, together) as k:
                row = panel.get() + k // packer.group * self.step_bytes
                with code.loop(first, (first + self.width).at_most(self.lines), lanes) as line:
                    within = line % panels.width
                    start = (line - within) * self.line_stride + within * (panels.interleave * packer.source.itemsize)
                    members: list[Value] = []
                    for offset in range(0, together, panels.interleave):
                        address = self.source + (start + (k + offset) * self.k_stride)
                        (address + 32 * CACHE_LINE).prefetch()
                        words = elements.load(address, packer.source, lanes * panels.interleave)
                        members += map(
                            self.converted, _ungrouped(words ^ 0x80 if panels.flipped else words, panels.interleave)
                        )
                    for step in range(together // packer.group):
                        words = elements.interleave(members[step * packer.group : (step + 1) * packer.group])
                        (row + (self.step_bytes * step + (line - first) * self.word)).store(words)
            panel.add(self.pitch)

    def decode(self, coding: Coding) -> None:
        """Decodes quantised weights into panels. K is rounded up to whole slabs (see `core/encoding.py`)."""
        code, packer, group = self.code, self.packer, self.packer.group
        with code.loop(0, self.lines, self.lanes) as line, code.loop(0, self.steps * group, SLAB) as k:
            block = self.source + ((line - line % LINES) * self.line_stride + k // BLOCK * coding.block_bytes)
            # Each slab prefetches its share of the block after next.
            share = coding.block_bytes * SLAB // BLOCK
            for offset in range(0, share, CACHE_LINE):
                (block + (k % BLOCK // SLAB * share + (offset + 2 * coding.block_bytes))).prefetch()
            slab = BlockReader(coding, block, line % LINES, self.lanes).slab(k % BLOCK // (2 * SLAB), k // SLAB % 2)
            row = self.target + (line // self.width * self.pitch + line % self.width * self.word)
            for step in range(SLAB // group):
                members = [slab.weights(step * group + member) for member in range(group)]
                words = elements.interleave([elements.convert(each, FLOAT32, packer.target) for each in members])
                (row + (k // group + step) * self.step_bytes).store(words)

    def words(self, value: Value) -> Value:
        return value.viewed(I32 if self.word == 4 else I64)

    def transposed_pieces(self, pieces: list[Value]) -> list[Value]:
        """Transposes `lanes` pieces of 16 bytes into one vector for each of a piece's words."""
        return self.transposed_in_16_bytes([concatenate(pieces[row :: self.slab]) for row in range(self.slab)])

    def transposed_in_16_bytes(self, rows: list[Value]) -> list[Value]:
        """Transposes the square of words in each 16-byte part of the vectors.

        There must be as many vectors in `rows` as there are words in 16 bytes.
        """
        near, parts = len(rows), 8 * self.word // bits_of(rows[0].element)
        zipped = [
            block + lane // 2 + lane % 2 * self.lanes for block in range(0, self.lanes, near) for lane in range(near)
        ]
        for _ in range(near.bit_length() - 1):
            pairs = zip(rows[: near // 2], rows[near // 2 :], strict=True)
            rows = [x.shuffle([pick + half for pick in zipped], y, parts) for x, y in pairs for half in (0, near // 2)]
        return rows

    def transposed(self, rows: list[Value]) -> list[Value]:
        """Transposes a square of `lanes` vectors of words.

        Words move first within each 16-byte part, and then whole parts move, so each shuffle is one cheap instruction.
        """
        rows, near = list(map(self.words, rows)), self.slab
        far, parts = self.lanes // near, 8 * self.word * near // bits_of(rows[0].element)
        for first in range(0, self.lanes, near):
            rows[first : first + near] = self.transposed_in_16_bytes(rows[first : first + near])
        for first in range(near):
            for _ in range(far.bit_length() - 1):
                pairs = zip(rows[first :: 2 * near], rows[first + near :: 2 * near], strict=True)
                unzipped = [[x.shuffle(range(odd, 2 * far, 2), y, parts) for odd in (0, 1)] for x, y in pairs]
                rows[first::near] = [pair[odd] for odd in (0, 1) for pair in unzipped]
        return rows
