"""An operand's *encoding* says how its elements are stored, when they are not a plain strided array.

There are two kinds. `Panels` is what `pack` makes for the CPU. `Coded` is quantised weights, whose layout is the same
on every device, and is as follows.

A *line* is the weights of one output, along K. Sixteen lines make a *panel*, and 128 weights of each of them a *block*.
A panel's blocks follow one another, so a kernel reads it as one stream. All within a block comes in rows of 16
items, one for each line: first rows of 32-bit words that hold the codes, then the rows of each `Field`.

    weight = (level(code) - zero) * scale + minimum

Sixteen codes of a line are a *slab*. It is read as four *quads*, which have a code in each byte. Quad q holds weights
2q, 2q + 8, 2q + 1 and 2q + 9: just what one lane of a tensor core wants. Two slabs take `bits` words:

    8 bits      words 0 to 3 are the quads of the first slab, and 4 to 7 those of the second
    fewer       in each byte of words 0 to 3, the low half belongs to the first slab and the high half to the second
    5 bits      bit 4 * slab + q of each byte of word 4 is the fifth bit
    6 bits      bits 2q and 2q + 1 of each byte of word 4 + slab are the fifth and sixth
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

LINES, BLOCK, SLAB = 16, 128, 16
PAIR = 2 * SLAB
ROW_BYTES = 4 * LINES  # of a row of words
GROUPS = (128, 64, 32, 16)
SLAB_ORDER = tuple(
    2 * quad + step for quad in range(4) for step in (0, 8, 1, 9)
)  # the weight in each byte of its quads
FACTOR_TYPES = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32)


class Levels(NamedTuple):
    """A look-up table that gives the level of each of the 16 codes of a 4-bit format."""

    name: str  # printed ahead of the number of bits, as in "nf4"
    values: tuple[float, ...]


# NormalFloat, of Dettmers et al., "QLoRA" (2023).
NORMAL_FLOAT = Levels("nf", (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
))  # fmt: skip


class Field(NamedTuple):
    offset: int  # in a block, in bytes
    dtype: DType
    span: int  # the weights of a line that share one


@dataclass(frozen=True)
class Coding:
    bits: int  # 4, 5, 6 or 8
    group: int  # the weights that share a scale: one of GROUPS
    factor_type: DType  # of the scales and the minima: one of FACTOR_TYPES
    has_zeros: bool = False
    has_minima: bool = False
    is_nested: bool = False  # scales and minima are small integers, times a factor for the whole block
    levels: Levels | None = None  # without a table, a code's level is the code itself

    @property
    def fixed_zero(self) -> int:
        return 0 if self.has_zeros or self.has_minima or self.levels else 1 << (self.bits - 1)

    @property
    def code_bytes(self) -> int:
        return LINES * BLOCK * self.bits // 8

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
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
    """The encoding of a matrix that `pack` has laid out for the CPU: panels of columns, padded with zeros.

    The matrix's strides are then averages. They lead to the first column of each panel, and to the first of each run of
    interleaved rows.
    """

    width: int  # the columns in a panel
    interleave: int  # how many consecutive rows of a column lie side by side, for instructions such as VNNI's
    flipped: bool  # the top bit of each byte is inverted, which turns signed bytes into unsigned ones


@dataclass(frozen=True)
class Coded:
    """The encoding of quantised weights. As a B, the matrix's columns are the lines, and its rows have stride 0.

    The matrix has the type of the other factor, since a kernel may round the weights to that type.
    """

    width: ClassVar[int] = LINES  # these two are as in `Panels`
    interleave: ClassVar[int] = BLOCK

    coding: Coding
    depth: int  # the weights that are stored for a line
    # They are then stored in another order, perhaps with fillers. Two lists of int32 follow the last panel: the place
    # in K of each that is stored, or -1, and then the reverse.
    is_reordered: bool = False
    is_sideways: bool = False  # the rows are the lines, so no kernel reads it

    @property
    def panel_bytes(self) -> int:
        return ceil_div(self.depth, BLOCK) * self.coding.block_bytes

    def byte_count(self, lines: int) -> int:
        """Without the lists."""
        return ceil_div(lines, LINES) * self.panel_bytes


Encoding = Panels | Coded
