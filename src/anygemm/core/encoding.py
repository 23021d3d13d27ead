"""An operand's *encoding* says how its elements are stored, when they are not a plain strided array.

There are two kinds. `Panels` is what `anygemm.pack` makes for the CPU. `Coded` is for quantised weights, whose layout
is the same on every device. The rest of this text describes that layout.

Each weight is stored as a *code* of 4 to 8 bits. The weights of a *group*, which are consecutive along K, share a
scale, and perhaps a zero point or a minimum:

    weight = (level(code) - zero) * scale + minimum

These are the units of the layout:

    line     the weights of one output, along K: one column of B
    panel    16 lines
    block    128 consecutive weights from each line of a panel
    slab     16 consecutive codes of one line
    quad     4 codes of a slab, which a kernel unpacks into the 4 bytes of a 32-bit word

A panel's blocks follow one another in memory, so a kernel reads a panel as one stream. A block consists of rows of 16
items, with one item for each line. First come rows of 32-bit words that hold the codes, and then the rows of each
`Field`, such as the scales.

Quad q of a slab holds the weights 2q, 2q + 8, 2q + 1 and 2q + 9, which are the four that one thread supplies to a
tensor core's instruction. A pair of slabs takes as many words as a code has bits:

    8 bits       words 0 to 3 are the quads of the first slab, and words 4 to 7 are the quads of the second
    4 to 6 bits  each byte of word q holds the low 4 bits of two codes of quad q: the first slab's in its low half,
                 and the second slab's in its high half
    5 bits       in addition, bit 4 * slab + q of each byte of word 4 is a code's fifth bit
    6 bits       in addition, bits 2q and 2q + 1 of each byte of word 4 + slab are a code's fifth and sixth bits
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

LINES, BLOCK, SLAB = 16, 128, 16  # the lines in a panel, and the weights of one line in a block and in a slab
PAIR = 2 * SLAB  # the codes in a pair of slabs
ROW_BYTES = 4 * LINES  # the bytes in a row of 32-bit words
GROUPS = (128, 64, 32, 16)  # the sizes that a group may have
# For each of the 16 bytes of a slab's four quads, the position in the slab of the weight that the byte holds.
SLAB_ORDER = tuple(2 * quad + step for quad in range(4) for step in (0, 8, 1, 9))
FACTOR_TYPES = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32)  # the types that scales and minima may have


class Levels(NamedTuple):
    """A look-up table that gives the level of each of the 16 codes of a 4-bit format."""

    name: str  # printed ahead of the number of bits, as in "nf4"
    values: tuple[float, ...]


# The NormalFloat levels of Dettmers et al., "QLoRA" (2023).
NORMAL_FLOAT = Levels("nf", (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip


class Field(NamedTuple):
    """The place in a block of one kind of value that weights share, such as the scales."""

    offset: int  # the bytes from the start of the block
    dtype: DType
    span: int  # the number of weights in a line that share one value


@dataclass(frozen=True)
class Coding:
    """A format of quantised weights, which decides the layout of a block."""

    bits: int  # the bits in a code: 4, 5, 6 or 8
    group: int  # the weights that share a scale: one of GROUPS
    factor_type: DType  # the type of the scales and the minima: one of FACTOR_TYPES
    has_zeros: bool = False  # whether each group has a zero point of its own
    has_minima: bool = False
    is_nested: bool = False  # whether scales and minima are int8 values, to be multiplied by a factor for each block
    levels: Levels | None = None  # without a table, a code's level is the code itself

    @property
    def fixed_zero(self) -> int:
        """The zero point to use if none is stored: the middle code for a symmetric format, and otherwise 0."""
        return 0 if self.has_zeros or self.has_minima or self.levels else 1 << (self.bits - 1)

    @property
    def code_bytes(self) -> int:
        """The bytes that the codes of one block take."""
        return LINES * BLOCK * self.bits // 8

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        """The fields that follow the codes in a block, by name and in their stored order."""
        factors = ["scales", "minima"][: 1 + self.has_minima]
        kinds = [(name, dtypes.INT8 if self.is_nested else self.factor_type, self.group) for name in factors]
        kinds += [(f"block_{name}", self.factor_type, BLOCK) for name in factors * self.is_nested]
        kinds += [("zeros", dtypes.UINT8, self.group)] * self.has_zeros
        fields, offset = {}, self.code_bytes
        for name, dtype, span in kinds:
            fields[name] = Field(offset, dtype, span)
            offset += LINES * BLOCK // span * dtype.itemsize
        return fields

    @functools.cached_property
    def block_bytes(self) -> int:
        offset, dtype, span = list(self.fields.values())[-1]
        return round_up(offset + LINES * BLOCK // span * dtype.itemsize, ROW_BYTES)

    def __str__(self) -> str:
        kinds = [name for name in ("zeros", "minima") if name in self.fields] + ["nested scales"] * self.is_nested
        return "+".join([f"{self.levels.name if self.levels else 'q'}{self.bits}/{self.group}", *kinds]).replace(
            " ", "_"
        )


@dataclass(frozen=True)
class Panels:
    """The encoding of a matrix that `pack` has laid out for the CPU, as panels of columns that are padded with zeros.

    The matrix's strides are then only averages. They give an element's true address only if its column is a multiple of
    `width` and its row is a multiple of `interleave`.
    """

    width: int  # the columns in a panel
    interleave: int  # how many consecutive rows of a column lie side by side, for instructions such as VNNI's
    flipped: bool  # whether the top bit of each byte is inverted, which turns signed bytes into unsigned ones


@dataclass(frozen=True)
class Coded:
    """The encoding of quantised weights. When they are B, the matrix's columns are the lines, and its row stride is 0.

    The `Matrix` has the type of the product's other factor, since a kernel may round the weights to that type.
    """

    # As in `Panels`, a window must start on a multiple of `width` lines and of `interleave` weights along K.
    width: ClassVar[int] = LINES
    interleave: ClassVar[int] = BLOCK

    coding: Coding
    depth: int  # the weights that are stored for a line
    # Whether the weights are stored in another order than that of K, perhaps with fillers among them. Two lists of
    # int32 then follow the last panel. The first gives the position along K of each stored weight, or -1 for a filler.
    # The second gives the stored position of each weight along K.
    is_reordered: bool = False
    is_sideways: bool = False  # whether B's rows are the lines. No product's kernel reads that, so B is decoded first.

    @property
    def panel_bytes(self) -> int:
        return ceil_div(self.depth, BLOCK) * self.coding.block_bytes

    def byte_count(self, lines: int) -> int:
        """Returns the size of the panels that hold this many lines, without the lists that follow reordered weights."""
        return ceil_div(lines, LINES) * self.panel_bytes


Encoding = Panels | Coded
