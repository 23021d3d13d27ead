"""Which types tensor cores multiply for a problem, and how each operand reaches them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from anygemm.core.matrix import Matrix, alignment_of
from anygemm.core.problem import Problem
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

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
STEP_BYTES = 128  # of K, in one stage of either kernel
MAX_SIZE = 2**30  # of any axis, and of the number of tiles: the kernels count in 32 bits

Options = ParamSpec("Options")
ResultT = TypeVar("ResultT")


def per_problem(
    function: Callable[Concatenate[Problem, Options], ResultT],
) -> Callable[Concatenate[Problem, Options], ResultT]:
    """Remembers results for the last few problems, by identity: a plan asks hundreds of times, and hashing is slow."""
    recent: dict[tuple[object, ...], tuple[Problem, ResultT]] = {}  # holding a problem keeps its id from being reused

    @functools.wraps(function)
    def remembered(problem: Problem, /, *options: Options.args, **named: Options.kwargs) -> ResultT:
        key = id(problem), *options, *named.items()
        if (found := recent.get(key)) is None:
            if len(recent) >= 32:
                recent.clear()
            found = recent[key] = problem, function(problem, *options, **named)
        return found[1]

    return remembered


class TensorArithmetic(NamedTuple):
    """The types that A and B have in shared memory, and the type of their sums."""

    a: DType
    b: DType
    sum: DType
    split: bool = False  # float32 operands, each as two float16 halves
    step_bytes: int = STEP_BYTES

    @property
    def is_tf32(self) -> bool:
        return self.a == self.sum == dtypes.FLOAT32

    @property
    def is_double(self) -> bool:
        """Whether the float64 tensor cores multiply."""
        return self.sum in (dtypes.FLOAT64, dtypes.COMPLEX128)

    @property
    def ptx(self) -> str:
        """The types as a matrix instruction spells them: the sum's, A's and B's."""
        if self.is_double:
            return "f64.f64.f64"
        return ".".join([_PTX_NAMES.get(self.sum, "f32"), *(_PTX_NAMES.get(each, "tf32") for each in (self.a, self.b))])

    def steps(self, k: int) -> int:
        return ceil_div(k * self.a.itemsize, self.step_bytes)


def arithmetic_of(problem: Problem) -> TensorArithmetic | None:
    """How tensor cores can compute the problem at the precision that it asks for, if they can."""
    a, b, accumulator = problem.a.dtype, problem.b.dtype, problem.accumulator
    wide, narrow = (a, b) if a.itemsize >= b.itemsize else (b, a)
    if problem.a.coded or problem.b.coded:
        return TensorArithmetic(a, a, accumulator) if a in _HALVES and accumulator == dtypes.FLOAT32 else None
    if accumulator.kind == "c":
        item = wide if a == b and a.kind == "c" else accumulator
        return TensorArithmetic(item, item, dtypes.COMPLEX128)
    if a in _BYTES and b in _BYTES:
        exact = accumulator in (dtypes.INT32, dtypes.UINT32) or problem.k * 255 * 255 < 2**31
        return TensorArithmetic(_BYTES[a], _BYTES[b], dtypes.INT32) if exact else None
    if accumulator == dtypes.FLOAT64 and wide.itemsize >= 4 and {a, b} <= set(dtypes.FLOATS):
        return TensorArithmetic(wide, wide, dtypes.FLOAT64)
    if accumulator != dtypes.FLOAT32:
        return None
    if a in dtypes.FLOAT8S and b in dtypes.FLOAT8S:
        return TensorArithmetic(a, b, dtypes.FLOAT32)
    if wide in _HALVES and (narrow == wide or narrow.itemsize == 1):  # either half holds every one-byte value
        return TensorArithmetic(wide, wide, dtypes.FLOAT32)
    if a == b == dtypes.FLOAT32:
        return {
            "ieee": TensorArithmetic(a, b, dtypes.FLOAT64),
            "tf32": TensorArithmetic(a, b, dtypes.FLOAT32),
            "split": TensorArithmetic(dtypes.FLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, split=True),
        }[problem.precision]
    return None


def size_refusal(problem: Problem) -> str | None:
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
    """A, or B transposed: lines by K, with each batch axis that is broadcast cut to length 1."""

    name: str
    lines: Matrix
    dtype: DType  # as the kernel reads it
    k_major: bool  # whether K is contiguous as the kernel reads it
    staged: bool  # whether it is copied first

    @property
    def stored(self) -> Matrix:
        """The operand with the axis that the kernel wants contiguous last."""
        return self.lines if self.k_major else self.lines.transposed()

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.lines.shape)

    @functools.cached_property
    def pitch(self) -> int:
        """What a copy's rows are padded to. They load faster if they start on a cache line."""
        return 128 if self.stored.shape[3] * self.dtype.itemsize > 256 else 16

    @functools.cached_property
    def alignment(self) -> int:
        """Of one row to the next as the kernel reads them, up to a cache line."""
        return self.pitch if self.staged else math.gcd(128, self.stored.strides[2])

    @functools.cached_property
    def chunk(self) -> int:
        """The most bytes of a row that can be read at once."""
        stored = self.stored
        if stored.coded:
            return 16
        if self.staged or not stored.row_major:
            return 16 if self.staged else self.dtype.itemsize
        run_bytes = stored.runs(3)[0].size * self.dtype.itemsize  # no chunk may span two
        return alignment_of(stored.alignment_along(3), run_bytes * (len(stored.runs(3)) > 1))

    @property
    def is_ragged(self) -> bool:
        """Whether a row ends within a chunk."""
        return not self.lines.coded and self.stored.shape[3] * self.dtype.itemsize % self.chunk > 0

    @functools.cached_property
    def crowding(self) -> float:
        """How many rows share a cache line, or 0 if each has its own."""
        stride = abs(self.stored.strides[2])
        return 128 / max(stride, 16) if 0 < stride < 128 and not (self.staged or self.lines.coded) else 0

    @property
    def staging_bytes(self) -> int:
        return self.staged * self.count * (self.lines.dtype.itemsize + self.dtype.itemsize)


def operands_of(
    problem: Problem, arithmetic: TensorArithmetic, transposes: tuple[bool, bool], any_strides: bool = False
) -> tuple[TensorOperand, TensorOperand]:
    """A and B for a kernel that reads rows along K, and also along the lines of those that it `transposes`.

    The rows must be aligned and contiguous, unless it takes `any_strides`.
    """
    b = problem.b.stacked().transposed()
    if problem.groups:
        transposes = False, transposes[1]  # a group may start at any row, which along a column is not aligned
    a = _operand("A", problem.a, arithmetic.a, transposes[0], any_strides)
    return a, _operand("B", b, arithmetic.b, transposes[1], any_strides)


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
            line, k = map(abs, lines.strides[2:])
            return TensorOperand(
                name, lines, dtype, k_major=not (transposes and line and not 0 < k <= line), staged=False
            )
    # A copy is quickest when it keeps the layout, unless that would leave it very short rows.
    keeps_columns = transposes and abs(lines.strides[2]) < abs(lines.strides[3]) and lines.shape[2] >= 32
    return TensorOperand(name, lines, dtype, k_major=not keeps_columns, staged=True)
