"""Defines `KernelView`, which holds the facts about one matrix that are compiled into a kernel.

A *chunk* is the elements that one load or store moves: a single element, or a vector along a row or down a column. A
*patch* is the rows and columns of a matrix that one thread holds in registers, as a grid of chunks. `core/encoding.py`
defines the words for quantised weights: line, panel, block, slab and field.
"""

import math
from dataclasses import dataclass

from anygemm.core.encoding import PAIR, SLAB, Coding
from anygemm.core.matrix import Matrix
from anygemm.generators.dialects import Dialect, type_name
from anygemm.generators.dialects.epilogue import cast, literal
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

Chunk = tuple[int, int]  # (rows, columns)
SIDES = ("row", "column")


def runs_along_rows(matrix: Matrix) -> bool:
    """Returns whether a row's elements lie closer in memory than a column's. A broadcast axis counts as far apart."""
    row_stride, column_stride = (abs(stride) or math.inf for stride in matrix.strides[2:])
    return column_stride <= row_stride


def widest_chunk(matrix: Matrix, limit: Chunk) -> Chunk:
    """Returns the longest aligned vector, in a column or a row, whose sides divide both the matrix's and the limit's.

    Such a chunk lies wholly inside the matrix or wholly outside it. Types wider than 32 bits are read one element at a
    time. Quantised weights are read either singly or a pair of slabs (32 weights) at a time.
    """
    if matrix.coded:
        return 1, PAIR if limit[1] % PAIR == matrix.shape[3] % PAIR == 0 else 1
    itemsize = matrix.dtype.itemsize
    for axis in (3, 2):
        if itemsize <= 4 and matrix.strides[axis] == itemsize:
            width = math.gcd(matrix.alignment_along(axis) // itemsize, matrix.runs(axis)[0].size, limit[axis - 2])
            return (1, width) if axis == 3 else (width, 1)
    return 1, 1


def words_in_pair(coding: Coding) -> int:
    """Returns how many 32-bit words hold the codes and fields of one pair of slabs of a line."""
    return coding.bits + sum(ceil_div(PAIR, field.span) for field in coding.fields.values())


@dataclass(frozen=True)
class KernelView:
    """Tells a template how to address, load and store one matrix. Most methods return fragments of C.

    Elements of up to 32 bits are loaded as raw 32-bit words, one, two or four to a chunk, and are decoded when they are
    used. Wider elements are loaded as their own type. The chunk that starts at row i and column j of a patch is held in
    the variable `NAME_i_j`.
    """

    name: str
    dtype: DType
    value_dtype: DType  # what an element is converted to when it is read
    chunk: Chunk  # the elements that one access moves
    fixed_steps: tuple[int | None, int | None]  # row and column strides in elements, or None if passed at run time
    conjugate: bool
    runs: tuple[int, int]  # how many array axes its rows and its columns span: over 1 only if it is scattered
    coding: Coding | None = None  # set for quantised weights, whose lines are the view's rows

    @classmethod
    def of(cls, name: str, matrix: Matrix, value_dtype: DType, limit: Chunk | None) -> "KernelView":
        """Returns the view of a matrix. If `limit` is None, the view reads single elements and suits every layout."""
        others = matrix.conjugate, (len(matrix.runs(2)), len(matrix.runs(3)))
        if matrix.coded:
            return cls(
                name,
                matrix.dtype,
                value_dtype,
                widest_chunk(matrix, limit or (1, 1)),
                (None, 0),
                *others,
                matrix.coding,
            )
        if limit is None:
            return cls(name, matrix.dtype, value_dtype, (1, 1), (None, None), *others)
        # Knowing that an operand is broadcast lets the compiler load it once for a whole row or column.
        known = (0, 1) if name.startswith("operand") else (1,)
        row, column = (step if step in known else None for step in matrix.steps[2:])
        return cls(name, matrix.dtype, value_dtype, widest_chunk(matrix, limit), (row, column), *others)

    @property
    def written(self) -> bool:
        return self.name.startswith("out")

    @property
    def levels(self) -> list[str]:
        """The look-up table from a quantised code to its level, as C literals."""
        assert self.coding and self.coding.table
        return [literal(level, dtypes.FLOAT32) for level in self.coding.table.values]

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def width(self) -> int:
        """The number of elements in a chunk."""
        return self.chunk[0] * self.chunk[1]

    @property
    def chunk_bytes(self) -> int:
        return 4 if self.coding else self.width * self.dtype.itemsize

    def offset(self, side: str, index: str) -> str:
        """Returns the distance in elements from the first row or column (as `side` says) to the one at `index`.

        Along a scattered axis the index is a mixed-radix number, with one digit and one stride for each run.
        """
        position, name = SIDES.index(side), f"{self.name}_{side}"
        steps = [name if self.fixed_steps[position] is None else self.fixed_steps[position]]
        steps += [f"{name}_{level}" for level in range(1, self.runs[position])]
        quotients = [index, *(f"({index} / {name}_span_{level})" for level in range(1, len(steps)))]
        digits = [f"({quotients[at - 1]} - {quotients[at]} * {name}_size_{at - 1})" for at in range(1, len(steps))]
        return " + ".join(f"{digit} * {step}" for digit, step in zip([*digits, quotients[-1]], steps, strict=True))

    @property
    def type(self) -> str:
        return type_name(self.dtype)

    @property
    def working_type(self) -> str:
        return type_name(dtypes.working(self.dtype))

    @property
    def value_type(self) -> str:
        return type_name(self.value_dtype)

    @property
    def word_type(self) -> str:
        """The type of one undecoded word in a register."""
        return "u32" if self.dtype.itemsize <= 4 else self.type

    @property
    def stored_type(self) -> str:
        """The type of one element in memory."""
        return f"u{8 * self.dtype.itemsize}" if self.dtype.itemsize <= 4 else self.type

    @property
    def chunk_type(self) -> str:
        """The type of one chunk in memory."""
        return f"u{8 * self.chunk_bytes}" if self.chunk_bytes < 4 else self.raw_type

    @property
    def raw_type(self) -> str:
        """The type of one undecoded chunk in registers."""
        return f"u32x{self._word_count}" if self._word_count > 1 else self.word_type

    @property
    def raw_zero(self) -> str:
        return self._from_words(["0u" if self.dtype.itemsize <= 4 else literal(0, self.dtype)] * self._word_count)

    def word(self, row: int, column: int) -> str:
        """Returns the variable, or the vector component, that holds this element of a loaded patch."""
        chunk = f"{self.name}_{row - row % self.chunk[0]}_{column - column % self.chunk[1]}"
        return chunk if self._word_count == 1 else f"{chunk}.{'xyzw'[self._position(row, column) // self._per_word]}"

    def chunk_names(self, row: int, column: int) -> list[str]:
        """Returns the variables that hold the chunk at this place in a patch. A pair of slabs takes several."""
        name = f"{self.name}_{row}_{column}"
        return (
            [f"{name}_{at}" for at in range(words_in_pair(self.coding))] if self.coding and self.width > 1 else [name]
        )

    def coded_words(self, row: int, column: int) -> list[str]:
        """Returns the variables of a loaded pair of slabs that hold this weight's code, and then each of its fields."""
        assert self.coding
        names, k = self.chunk_names(row, column - column % PAIR), column % PAIR
        picks, first = [plane.word(k // SLAB, k % 8 // 2) for plane in self.coding.planes], self.coding.bits
        for field in self.coding.fields.values():
            picks.append(first + k // field.span)
            first += ceil_div(PAIR, field.span)
        return [names[pick] for pick in picks]

    def place(self, row: int, column: int) -> int:
        """Returns the position of this element within its word, counted in elements from the low bits."""
        return self._position(row, column) % self._per_word

    def joined(self, prefix: str) -> str:
        """Returns a chunk that packs the encoded elements in the variables `prefix`0, `prefix`1 and so on."""
        shifts = [8 * self.dtype.itemsize * (position % self._per_word) for position in range(self.width)]
        fields = [f"({prefix}{at} << {shift}u)" if shift else f"{prefix}{at}" for at, shift in enumerate(shifts)]
        starts = range(0, self.width, self._per_word)
        return self._from_words([" | ".join(fields[start : start + self._per_word]) for start in starts])

    def converted(self, value: str, dialect: Dialect) -> str:
        """Returns `value`, which has the matrix's working type, converted to `value_dtype`."""
        return cast(value, dtypes.working(self.dtype), self.value_dtype, dialect)

    @property
    def _per_word(self) -> int:
        return max(4 // self.dtype.itemsize, 1)

    @property
    def _word_count(self) -> int:
        return max(self.chunk_bytes // max(self.dtype.itemsize, 4), 1)

    def _position(self, row: int, column: int) -> int:
        return row % self.chunk[0] + column % self.chunk[1]

    def _from_words(self, words: list[str]) -> str:
        return words[0] if len(words) == 1 else f"{self.raw_type}({', '.join(words)})"
