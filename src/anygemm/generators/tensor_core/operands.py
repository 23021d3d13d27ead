"""Decides which types the tensor cores multiply for a problem, and whether each operand is read in place or copied.

Both operands are described as *lines* by K, where a line is a row of A or a column of B. An operand is *staged* if an
earlier launch copies it into the workspace (see `staging.py`).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from anygemm.core.matrix import Matrix, alignment_of
from anygemm.core.problem import Problem
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

# The one-byte integer types, each with the type that the tensor cores read it as.
_BYTES = {dtypes.BOOL: dtypes.UINT8, dtypes.UINT8: dtypes.UINT8, dtypes.INT8: dtypes.INT8}
_HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)
_PTX_NAMES = {
    dtypes.INT8: "s8",
    dtypes.UINT8: "u8",
    dtypes.INT32: "s32",
    dtypes.FLOAT8_E4M3: "e4m3",
    dtypes.FLOAT8_E5M2: "e5m2",
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
}
STEP_BYTES = 128  # the bytes of each line that one step along K covers, in either kernel
MAX_SIZE = 2**30  # the limit on M, N, K and the number of tiles, because the kernels count in 32 bits

Options = ParamSpec("Options")
ResultT = TypeVar("ResultT")


def per_problem(
    function: Callable[Concatenate[Problem, Options], ResultT],
) -> Callable[Concatenate[Problem, Options], ResultT]:
    """Caches a function's results for the last few problems.

    The key is the problem's identity, because the planner asks hundreds of times and hashing a problem is slow.
    """
    recent: dict[tuple[object, ...], tuple[Problem, ResultT]] = {}  # holding a problem keeps its id from being reused

    @functools.wraps(function)
    def remembered(problem: Problem, /, *options: Options.args, **named: Options.kwargs) -> ResultT:
        key = id(problem), *options, *named.items()
        if (found := recent.get(key)) is None:
            if len(recent) >= 32:  # bounds the number of problems that are kept alive
                recent.clear()
            found = recent[key] = problem, function(problem, *options, **named)
        return found[1]

    return remembered


class TensorArithmetic(NamedTuple):
    """The types that A and B have in shared memory, and the type of their sums."""

    a: DType
    b: DType
    sum: DType
    split: bool = False  # whether each float32 operand is multiplied as a high and a low float16
    step_bytes: int = STEP_BYTES  # the bytes of each line in one step; more for wgmma with quantised weights
    has_bits: bool = False  # whether each byte holds 8 bits, which the one-bit instruction ANDs and counts

    @property
    def is_tf32(self) -> bool:
        return self.a == self.sum == dtypes.FLOAT32

    @property
    def is_double(self) -> bool:
        """Whether the product runs on the float64 tensor cores."""
        return self.sum in (dtypes.FLOAT64, dtypes.COMPLEX128)

    @property
    def ptx(self) -> str:
        """The types of the sums, A and B, as a PTX matrix instruction spells them: "f32.f16.f16", for example."""
        if self.is_double:
            return "f64.f64.f64"
        if self.has_bits:
            return "s32.b1.b1"
        return ".".join([_PTX_NAMES.get(self.sum, "f32"), *(_PTX_NAMES.get(each, "tf32") for each in (self.a, self.b))])

    @property
    def instruction(self) -> dict[str, int | str]:
        """The parts of an instruction's name, for its template. One instruction covers 32 bytes of K."""
        depth = 256 if self.has_bits else 32 // self.a.itemsize
        return {"depth": depth, "types": self.ptx, "operation": ".and.popc" * self.has_bits}

    @property
    def step(self) -> int:
        """The elements of K in one step."""
        return self.step_bytes // self.a.itemsize

    def steps(self, k: int) -> int:
        """Returns the number of steps that cover `k` elements."""
        return ceil_div(k * self.a.itemsize, self.step_bytes)


def arithmetic_of(problem: Problem) -> TensorArithmetic | None:
    """Returns the types in which tensor cores can compute the problem at its precision, or None if they cannot."""
    a, b, accumulator = problem.a.dtype, problem.b.dtype, problem.accumulator
    wide, narrow = (a, b) if a.itemsize >= b.itemsize else (b, a)
    if problem.a.coded or problem.b.coded:
        return TensorArithmetic(a, a, accumulator) if a in _HALVES and accumulator == dtypes.FLOAT32 else None
    if problem.algebra:
        return TensorArithmetic(a, b, accumulator, has_bits=True)
    if accumulator.kind == "c":
        item = wide if a == b and a.kind == "c" else accumulator
        return TensorArithmetic(item, item, dtypes.COMPLEX128)
    if a in _BYTES and b in _BYTES:
        # The int32 sums wrap, which is right for a 32-bit accumulator. For any other, they must never overflow.
        exact = accumulator in (dtypes.INT32, dtypes.UINT32) or problem.k * 255 * 255 < 2**31
        return TensorArithmetic(_BYTES[a], _BYTES[b], dtypes.INT32) if exact else None
    if accumulator == dtypes.FLOAT64 and wide.itemsize >= 4 and {a, b} <= set(dtypes.FLOATS):
        return TensorArithmetic(wide, wide, dtypes.FLOAT64)
    if accumulator != dtypes.FLOAT32:
        return None
    if a in dtypes.FLOAT8S and b in dtypes.FLOAT8S:
        return TensorArithmetic(a, b, dtypes.FLOAT32)
    # Both float16 and bfloat16 hold every one-byte value exactly.
    if wide in _HALVES and (narrow == wide or narrow.itemsize == 1):
        return TensorArithmetic(wide, wide, dtypes.FLOAT32)
    if a == b == dtypes.FLOAT32:
        return {
            "ieee": TensorArithmetic(a, b, dtypes.FLOAT64),
            "tf32": TensorArithmetic(a, b, dtypes.FLOAT32),
            "split": TensorArithmetic(dtypes.FLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, split=True),
        }[problem.precision]
    return None


def size_refusal(problem: Problem) -> str | None:
    """Returns why the problem is too large for the kernels' 32-bit counters, or None."""
    # Tiles are counted as if they were 32 x 16, which is the area of the smallest (64 x 8).
    tiles = problem.batch_count * ceil_div(problem.m, 32) * ceil_div(problem.n, 16)
    if problem.groups:
        tiles += problem.groups.count * ceil_div(problem.n, 16)
    if max(problem.m, problem.n, problem.k, tiles) > MAX_SIZE:
        return "M, N, K and the number of tiles must each be at most 2**30"
    return None


def type_refusal(problem: Problem) -> str:
    return (
        f"its instructions cannot multiply {problem.a.dtype} by {problem.b.dtype} into {problem.accumulator} sums "
        f"with precision={problem.precision!r}"
    )


@dataclass(frozen=True)
class TensorOperand:
    """A, or the transpose of B, and how a kernel reads it."""

    name: str  # "A" or "B", for launch summaries
    lines: Matrix  # the caller's operand as lines by K, with each broadcast batch axis cut to length 1
    dtype: DType  # the type that the kernel reads, which is the copy's if the operand is staged
    k_major: bool  # whether K is the contiguous axis of what the kernel reads
    staged: bool  # whether an earlier launch copies the operand into the workspace

    @property
    def stored(self) -> Matrix:
        """The operand with the axis that the kernel wants contiguous last. The properties below refer to its rows."""
        return self.lines if self.k_major else self.lines.transposed()

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.lines.shape)

    @functools.cached_property
    def pitch(self) -> int:
        """The multiple of bytes to which a staged copy's rows are padded.

        Rows load faster if they start on a 128-byte cache line. Short rows get only the 16 bytes that the loads
        require, as padding would be a large share of them.
        """
        return 128 if self.stored.shape[3] * self.dtype.itemsize > 256 else 16

    @functools.cached_property
    def alignment(self) -> int:
        """The alignment in bytes, up to a cache line, of the stride between the rows that the kernel reads."""
        return self.pitch if self.staged else math.gcd(128, self.stored.strides[2])

    @functools.cached_property
    def chunk(self) -> int:
        """The most bytes of a row that one aligned load can read, up to 16."""
        stored = self.stored
        if stored.coded:
            return 16
        if self.staged or not stored.row_major:
            return 16 if self.staged else self.dtype.itemsize
        # A scattered row is made of several contiguous runs, and no chunk may span two of them.
        run_bytes = stored.runs(3)[0].size * self.dtype.itemsize
        return alignment_of(stored.alignment_along(3), run_bytes * (len(stored.runs(3)) > 1))

    @property
    def is_ragged(self) -> bool:
        """Whether the last chunk of a row is incomplete."""
        return not self.lines.coded and self.stored.shape[3] * self.dtype.itemsize % self.chunk > 0

    @functools.cached_property
    def crowding(self) -> float:
        """How many rows share a 128-byte cache line, up to 8. It is 0 if none do, or for a staged or coded operand."""
        stride = abs(self.stored.strides[2])
        return 128 / max(stride, 16) if 0 < stride < 128 and not (self.staged or self.lines.coded) else 0

    @property
    def staging_bytes(self) -> int:
        """The bytes that staging reads and writes, or 0 if the operand is read in place."""
        return self.staged * self.count * (self.lines.dtype.itemsize + self.dtype.itemsize)


def operands_of(
    problem: Problem, arithmetic: TensorArithmetic, transposes: tuple[bool, bool], any_strides: bool = False
) -> tuple[TensorOperand, TensorOperand]:
    """Decides how a kernel reads A and B.

    Every kernel reads K-major operands. `transposes` says, for A and for B, whether it can also read one whose other
    axis is contiguous. An operand without contiguous, 16-byte aligned rows is staged, unless the kernel takes
    `any_strides`. An operand that needs converting to another type is always staged.
    """
    b = problem.b.stacked().transposed()
    if problem.b.groups:
        # A group may start at any row, so in a column-major A its first element need not be aligned.
        transposes = False, transposes[1]
    a = _operand("A", problem.a.stacked(), arithmetic.a, transposes[0], any_strides)
    return a, _operand("B", b, arithmetic.b, transposes[1], any_strides)


def depth_refusal(problem: Problem, operands: tuple[TensorOperand, ...]) -> str | None:
    """Returns why a kernel that reads these operands cannot take the problem's groups of K, or None."""
    if problem.depth_ends and any(operand.k_major for operand in operands):
        return "a group may start anywhere along K, so K must not be the contiguous axis of A or of B"
    return None


def from_any_row(stored: Matrix) -> Matrix:
    """Returns a batch whose matrix i starts at row i of `stored`, for a kernel to find a group of K by its start."""
    rows, stride = stored.shape[2], stored.strides[2]
    return replace(stored, shape=(1, rows, *stored.shape[2:]), strides=(0, stride, *stored.strides[2:]))


def _operand(name: str, lines: Matrix, dtype: DType, transposes: bool, any_strides: bool) -> TensorOperand:
    outer, inner = (size if stride else 1 for size, stride in zip(lines.shape[:2], lines.strides[:2], strict=True))
    lines = lines.window((0, 0, 0, 0), (outer, inner, *lines.shape[2:]))
    if lines.coded:
        return TensorOperand(name, lines, dtype, k_major=True, staged=False)
    if _BYTES.get(lines.dtype, lines.dtype) == dtype:
        if lines.has_aligned_rows:
            return TensorOperand(name, lines, dtype, k_major=True, staged=False)
        if transposes and lines.transposed().has_aligned_rows:
            return TensorOperand(name, lines, dtype, k_major=False, staged=False)
        if any_strides:
            # The kernel reads along the axis with the smaller non-zero stride, if it has the choice.
            line, k = map(abs, lines.strides[2:])
            return TensorOperand(
                name, lines, dtype, k_major=not (transposes and line and not 0 < k <= line), staged=False
            )
    # A copy is quickest when it keeps the layout, unless that would leave it very short rows (under 32 elements).
    keeps_columns = transposes and abs(lines.strides[2]) < abs(lines.strides[3]) and lines.shape[2] >= 32
    return TensorOperand(name, lines, dtype, k_major=not keeps_columns, staged=True)
