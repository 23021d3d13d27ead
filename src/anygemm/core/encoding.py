"""An operand's *encoding* says how its elements are stored, when they are not a plain strided array.

There are two kinds. `Panels` is what `anygemm.pack` makes for the CPU. `Coded` is for quantised weights, whose layout
is the same on every device. The rest of this text describes that layout.

Each weight is stored as a *code* of 2 to 8 bits. The weights of a *group*, which are consecutive along K, share a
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
tensor core's instruction. A pair of slabs takes as many words as a code has bits. A code is cut into *planes* of 8, 4,
2 and 1 bits, starting from its low end, so that a code of 6 bits has a plane of 4 and a plane of 2. The words of each
plane follow those of the plane before. Each byte of a word holds bits of one code from each of several quads:

    plane     quad q of slab s is in the plane's word    from this bit of each byte
    8 bits    4s + q                                     0
    4 bits    q                                          4s
    2 bits    s                                          2q
    1 bit     0                                          4s + q

In a *stack* of experts, each expert's bytes follow those of the one before, padded to a whole number of panels.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np

from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

LINES, BLOCK, SLAB = 16, 128, 16  # the lines in a panel, and the weights of one line in a block and in a slab
PAIR = 2 * SLAB  # the codes in a pair of slabs
ROW_BYTES = 4 * LINES  # the bytes in a row of 32-bit words
GROUPS = (128, 64, 32, 16)  # the sizes that a group may have
# For each of the 16 bytes of a slab's four quads, the position in the slab of the weight that the byte holds.
SLAB_ORDER = tuple(2 * quad + step for quad in range(4) for step in (0, 8, 1, 9))
CODE_BITS = (2, 3, 4, 5, 6, 8)  # the sizes that a code may have
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)  # a power of two: the byte e stands for 2 ** (e - 127)
# The types that scales and minima may have, and those that nested ones may have. No float8 value in the layout is NaN.
FACTOR_TYPES = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, E8M0, dtypes.FLOAT8_E4M3)
NESTED_TYPES = (dtypes.INT8, dtypes.FLOAT8_E4M3)


class Levels(NamedTuple):
    """A table that gives the level of each code."""

    name: str  # printed ahead of the number of bits, as in "nf4"
    values: tuple[float, ...]
    # If this is not 0, the table has 16 levels, and each is this power of two times an integer from -127 to 127. The
    # first eight levels then have one sign, and the last eight the other. Kernels look such levels up as bytes.
    unit: float = 0

    @property
    def integers(self) -> list[int]:
        """The levels as multiples of `unit`."""
        return [round(value / self.unit) for value in self.values]


# The NormalFloat levels of Dettmers et al., "QLoRA" (2023).
NORMAL_FLOAT = Levels("nf", (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip
# The levels of llama.cpp's types IQ4_NL and IQ4_XS.
NON_LINEAR = Levels("iq", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), unit=1)
# The values of the 4-bit float E2M1, which MXFP4 and NVFP4 use.
FLOAT4 = Levels("fp", (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6), unit=0.5)
# The values of float8 e4m3, which kernels convert and do not look up. Its two codes for NaN are never stored.
FLOAT8 = Levels("fp", tuple(np.nan_to_num(np.arange(256, dtype="u1").view(dtypes.FLOAT8_E4M3).astype(float)).tolist()))


class BitPlane(NamedTuple):
    """Some consecutive bits of every code, and where they lie in the words of a pair of slabs.

    In the methods, `slab` is 0 or 1 and `quad` is from 0 to 3. Either may be a value in generated code.
    """

    width: int  # the number of bits: 8, 4, 2 or 1
    place: int  # the lowest of those bits in the code, which is also the number of the plane's first word

    @property
    def word_steps(self) -> tuple[int, int]:
        """What the next slab and the next quad add to the number of the word."""
        return {8: (4, 1), 4: (0, 1), 2: (1, 0), 1: (0, 0)}[self.width]

    @property
    def shift_steps(self) -> tuple[int, int]:
        """What the next slab and the next quad add to the position of the bits in each byte."""
        return {8: (0, 0), 4: (4, 0), 2: (0, 2), 1: (4, 1)}[self.width]

    @property
    def mask(self) -> int:
        """A word with the plane's `width` lowest bits set in each of its bytes."""
        return (2**self.width - 1) * 0x01010101

    def word(self, slab: Any, quad: Any) -> Any:
        return slab * self.word_steps[0] + quad * self.word_steps[1] + self.place

    def shift(self, slab: Any, quad: Any) -> Any:
        return slab * self.shift_steps[0] + quad * self.shift_steps[1]


class Field(NamedTuple):
    """The place in a block of one kind of value that weights share, such as the scales."""

    offset: int  # the bytes from the start of the block
    dtype: DType
    span: int  # the number of weights in a line that share one value


@dataclass(frozen=True)
class Coding:
    """A format of quantised weights, which decides the layout of a block."""

    bits: int  # the bits in a code: one of CODE_BITS
    group: int  # the weights that share a scale: one of GROUPS
    factor_type: DType  # the type of the scales and the minima: one of FACTOR_TYPES
    has_zeros: bool = False  # whether each group has a zero point of its own
    has_minima: bool = False
    # If this is one of NESTED_TYPES, the scales and minima are *nested*: each group's has this type, and is multiplied
    # by a factor of `factor_type` that serves the whole block. With float8, all blocks of a line have the same factor.
    nested_type: DType | None = None
    levels: Levels | None = None  # without a table, a code's level is the code itself

    @property
    def is_nested(self) -> bool:
        return self.nested_type is not None

    @property
    def is_float8(self) -> bool:
        return self.levels == FLOAT8

    @property
    def table(self) -> Levels | None:
        """The 16 levels in which kernels look the codes up, if the format has such a table."""
        return None if self.is_float8 else self.levels

    @property
    def planes(self) -> list[BitPlane]:
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return [BitPlane(width, sum(widths[:index])) for index, width in enumerate(widths)]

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
        group_type = self.factor_type if self.nested_type is None else self.nested_type
        kinds = [(name, group_type, self.group) for name in factors]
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


# Two standard formats of 4-bit floats: that of the Open Compute Project, and NVIDIA's.
MXFP4 = Coding(4, 32, E8M0, levels=FLOAT4)
NVFP4 = Coding(4, 16, dtypes.FLOAT32, nested_type=dtypes.FLOAT8_E4M3, levels=FLOAT4)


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
