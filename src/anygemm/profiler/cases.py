"""A `Case` is one benchmark problem. This module also parses the names that users type for its types and layouts."""

import math
import re
import shlex
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.problem import QUANTISED_PRECISIONS, Precision
from anygemm.core.views import View
from anygemm.ops.quantised.rounding import checked_group
from anygemm.profiler.check import Values
from anygemm.profiler.einsums import EinsumSpec
from anygemm.profiler.weights import weights_view
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnsupportedError

# The type names follow cutlass_profiler: "s8" is int8, "u8" is uint8 and "cf32" is complex64.
SHORT_TYPES = {
    "f16": dtypes.FLOAT16,
    "bf16": dtypes.BFLOAT16,
    "f32": dtypes.FLOAT32,
    "tf32": dtypes.FLOAT32,
    "f64": dtypes.FLOAT64,
    "fe4m3": dtypes.FLOAT8_E4M3,
    "fe5m2": dtypes.FLOAT8_E5M2,
    **{f"{'s' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}": dtype for dtype in dtypes.INTEGERS},
    "cf32": dtypes.COMPLEX64,
    "cf64": dtypes.COMPLEX128,
    "bool": dtypes.BOOL,
}
_COMMON_NAMES = {"half": "f16", "fp16": "f16", "single": "f32", "fp32": "f32", "double": "f64", "fp64": "f64"}
_TYPE_NAMES = {name: name for name in SHORT_TYPES} | _COMMON_NAMES
_TYPE_NAMES |= {dtype.name: name for name, dtype in SHORT_TYPES.items() if name != "tf32"}
# The name that users type for each format of quantised weights. Those of 8 bits start with "q", as "int8" names a type.
_WEIGHTS = {"int4": "int4", "nf4": "nf4", "q8": "int8", "mxfp4": "mxfp4", "nvfp4": "nvfp4", "qfp8": "fp8"}
# BLAS is column-major, so its "n" (not transposed) means column-major and its "t" means row-major.
_LAYOUT_NAMES = {"row": "row", "t": "row", "col": "col", "column": "col", "n": "col"}

_erf = np.vectorize(math.erf, otypes=[float])
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def parse_type(text: str) -> str:
    if name := _TYPE_NAMES.get(text.strip().lower()):
        return name
    raise ValueError(f"unknown type {text!r}; choose from {', '.join(SHORT_TYPES)}, or NumPy's names")


def parse_layout(text: str) -> str:
    if name := _LAYOUT_NAMES.get(text.strip().lower()):
        return name
    raise ValueError(f"unknown layout {text!r}; choose from row (or t) and col (or column, n)")


class OperandFormat(NamedTuple):
    """The type and memory layout of one operand, as typed after --A, --B or --C."""

    type: str  # a key of SHORT_TYPES
    layout: str = "row"
    ld: int = 0  # the leading dimension: elements from one row (or column) to the next; 0 means no padding
    step: int = 1  # elements between neighbours within a row (or within a column, if the layout is "col")
    shared: bool = False  # one matrix serves the whole batch
    weights: str = ""  # a key of _WEIGHTS if the operand is quantised, in which case `type` is the type of A
    group: int = 128  # the number of quantised weights that share one scale

    @classmethod
    def parse(cls, text: str) -> "OperandFormat":
        """Parses text such as `f16`, `f16:col`, `f16:col:ld=4096:step=2:shared` or `int4:group=32`."""
        name, *others = text.split(":")
        if (weights := name.strip().lower()) in _WEIGHTS:
            if not (parts := re.fullmatch(r"(?:group=(16|32|64|128))?", ":".join(others).strip().lower())):
                raise ValueError(f"unknown setting in {text!r}; write group=16, 32, 64 or 128")
            group = checked_group(_WEIGHTS[weights], int(parts[1]) if parts[1] else None)
            return cls("f32", "col", shared=True, weights=weights, group=group)
        has_layout = others and "=" not in others[0] and others[0].strip().lower() != "shared"
        parsed = cls(parse_type(name), parse_layout(others.pop(0)) if has_layout else "row")
        for setting in others:
            if not (parts := re.fullmatch(r"shared|(ld|step)=([1-9][0-9]{0,11})", setting.strip().lower())):
                raise ValueError(f"unknown setting {setting!r} in {text!r}; write ld=N, step=N or shared")
            parsed = parsed._replace(**{parts[1] or "shared": int(parts[2]) if parts[1] else True})  # type: ignore[arg-type]
        return parsed

    @property
    def dtype(self) -> DType:
        return SHORT_TYPES[self.type]

    @property
    def arrangement(self) -> str:
        """The layout and any stride settings as they are typed, such as `col:ld=4096`."""
        settings = f":ld={self.ld}" * (self.ld > 0), f":step={self.step}" * (self.step > 1), ":shared" * self.shared
        return self.layout + "".join(settings)

    def transposed(self) -> "OperandFormat":
        return self._replace(layout="col" if self.layout == "row" else "row")

    def view(self, batch: int, rows: int, columns: int) -> View:
        lines, length = (rows, columns) if self.layout == "row" else (columns, rows)
        if (pitch := self.ld or length * self.step) <= (length - 1) * self.step:
            raise UnsupportedError(f"ld={pitch} is too short for {length} elements at step={self.step}")
        steps = (pitch, self.step) if self.layout == "row" else (self.step, pitch)
        axes = 3 if batch > 1 and not self.shared else 2
        strides = tuple(step * self.dtype.itemsize for step in (lines * pitch, *steps))
        return View(self.dtype, (batch, rows, columns)[-axes:], strides[-axes:])

    def __str__(self) -> str:
        return f"{self.weights}:group={self.group}" if self.weights else f"{self.type}:{self.arrangement}"

    @property
    def quantised_as(self) -> tuple[str, int]:
        """The name of the quantised format as anygemm's API spells it, and the group size."""
        return _WEIGHTS[self.weights], self.group


def default_result(a: OperandFormat, b: OperandFormat) -> OperandFormat:
    """Returns the common type of A and B, or int32 for 8-bit integers, whose sums would otherwise wrap around."""
    if {a.type, b.type} <= {"s8", "u8"}:
        return OperandFormat("s32")
    return OperandFormat.parse(dtypes.promote(a.dtype, b.dtype).name)


@dataclass(frozen=True)
class Case:
    """One benchmark problem: D = activation(alpha * A @ B + beta * C + bias).

    D has the type and layout of C. The bias is one row of C's type.
    """

    m: int
    n: int
    k: int
    a: OperandFormat
    b: OperandFormat
    c: OperandFormat
    batch: int = 1
    alpha: float = 1
    beta: float = 0
    bias: bool = False
    activation: str | None = None
    precision: Precision = "ieee"
    symmetric: bool = False  # B is A's own memory, transposed
    labels: tuple[tuple[str, str], ...] = ()  # (column, value) pairs that are copied into the results

    @classmethod
    def of(
        cls, m: int, n: int, k: int, a: str = "f32", b: str | None = None, c: str | None = None, **others: Any
    ) -> "Case":
        """Makes a case from operands as users type them, as in `Case.of(64, 64, 4096, "f16:row", "f16:col")`."""
        left = OperandFormat.parse(a)
        right = left.transposed() if others.get("symmetric") else OperandFormat.parse(b or left.type)
        right = right._replace(type=left.type) if right.weights else right
        if "tf32" in (left.type, right.type):
            others["precision"] = "tf32"
        return cls(m, n, k, left, right, OperandFormat.parse(c) if c else default_result(left, right), **others)

    @property
    def is_plain(self) -> bool:
        """Whether the case is A @ B alone, with no epilogue."""
        return (self.alpha, self.beta, self.bias, self.activation) == (1, 0, False, None)

    @property
    def arrays(self) -> dict[str, View]:
        """The layout of each array that the case needs, keyed by the name of `gemm`'s argument.

        If B is quantised, "codes" holds its encoded bytes and "b" holds the dequantised values.
        """
        if self.a.shared and self.b.shared and self.batch > 1:
            raise UnsupportedError("a batch may share A or B, but not both")
        if self.a.weights or self.c.weights or (self.precision in QUANTISED_PRECISIONS and not self.b.weights):
            raise UnsupportedError("only B may be quantised, and the precision int8 needs it to be")
        result = self.c.view(self.batch, self.m, self.n)
        return {
            "a": self.a.view(self.batch, self.m, self.k),
            "b": self.b.view(self.batch, self.k, self.n),
            **({"c": result} if self.beta else {}),
            **({"bias": OperandFormat(self.c.type).view(1, 1, self.n)} if self.bias else {}),
            "out": result,
            **({"codes": View.dense(dtypes.UINT8, (1, self._weight_bytes))} if self.b.weights else {}),
        }

    @property
    def weights_view(self) -> View:
        return weights_view(*self.b.quantised_as, self.n, self.k)

    @property
    def _weight_bytes(self) -> int:
        return self.weights_view.coded.byte_count(self.n)  # type: ignore[union-attr]

    @property
    def columns(self) -> dict[str, str]:
        """The columns of a result file that describe the case's operation and arrays."""
        return {"OperationKind": "gemm", "A": str(self.a), "B": str(self.b) + ":A.T" * self.symmetric, "C": str(self.c)}

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def byte_count(self) -> int:
        """The bytes moved if each input is read once and the result is written once."""
        a, b = (
            (1 if each.shared else self.batch) * side * self.k * each.dtype.itemsize
            for each, side in ((self.a, self.m), (self.b, self.n))
        )
        results = self.batch * self.m * self.n * (2 if self.beta else 1) + self.n * self.bias
        b = self._weight_bytes if self.b.weights else b
        return a + b * (not self.symmetric) + results * self.c.dtype.itemsize

    @property
    def options(self) -> str:
        """The options that make `anygemm bench` measure this case."""
        parts = [
            f"--m={self.m}",
            "--symmetric" if self.symmetric else f"--n={self.n}",
            f"--k={self.k}",
            f"--batch={self.batch}" * (self.batch > 1),
            f"--A={self.a}",
            f"--B={self.b}" * (not self.symmetric),
            f"--C={self.c}" * (self.c != default_result(self.a, self.b)),
            f"--precision={self.precision}" * (self.precision not in ("ieee", self.a.type)),
            f"--alpha={self.alpha}" * (self.alpha != 1),
            f"--beta={self.beta}" * (self.beta != 0),
            "--bias" * self.bias,
            self.activation and f"--activation={self.activation}",
        ]
        return " ".join(filter(None, parts))

    def epilogue(self, total: Values, *addends: Values) -> Values:
        """Computes the reference for D from `total`, which is A @ B.

        The addends are C, if beta is not 0, and then the bias, if there is one.
        """
        value = self.alpha * total
        for factor, addend in zip([self.beta] * bool(self.beta) + [1] * self.bias, addends, strict=True):
            value = value + factor * addend
        # NumPy has no integer type for both uint64 and int64, so a signed reference is wrapped to the result's type.
        if self.c.type == "u64" and value.dtype == dtypes.INT64:
            value = value.astype(dtypes.UINT64)
        return ACTIVATIONS[self.activation](value) if self.activation else value

    def __str__(self) -> str:
        parts = [
            f"{self.batch}*" * (self.batch > 1) + f"{self.m}x{self.n}x{self.k}",
            self.a.type if self.a.type == self.b.type else f"{self.a.type},{self.b.type}",
            f"{self.a.arrangement},{'A.T' if self.symmetric else self.b if self.b.weights else self.b.arrangement}",
            f"-> {self.c}" * (self.c != default_result(self.a, self.b)),
            self.precision * (self.precision not in ("ieee", self.a.type)),
            f"alpha={self.alpha}" * (self.alpha != 1),
            f"beta={self.beta}" * (self.beta != 0),
            "+bias" * self.bias,
            self.activation,
        ]
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class EinsumCase(Case):
    """A case that is an einsum.

    M, N, K and the batch are those of the einsum's largest pairwise product. `a` is the format of the first operand,
    and `b` is the format of every other operand.
    """

    einsum: EinsumSpec = field(kw_only=True)

    @property
    def _formats(self) -> list[OperandFormat]:
        return [self.a, *[self.b] * (len(self.einsum.shapes) - 1)]

    @property
    def arrays(self) -> dict[str, View]:
        if (
            not self.is_plain
            or self.c.layout != "row"
            or any(each.arrangement != each.layout for each in self._formats)
        ):
            raise UnsupportedError("an einsum takes compact operands, has a C-ordered result, and has no epilogue")
        views = {}
        for number, (each, shape) in enumerate(zip(self._formats, self.einsum.shapes, strict=True)):
            reverse = View.dense(each.dtype, shape[::-1])
            fortran = replace(reverse, shape=shape, strides=reverse.strides[::-1])
            views[f"operand{number}"] = fortran if each.layout == "col" else View.dense(each.dtype, shape)
        return views | {"out": View.dense(self.c.dtype, self.einsum.equation.shape)}

    @property
    def columns(self) -> dict[str, str]:
        described = {"A": f"{self.a}:{self.einsum.subscripts}", "B": f"{self.b}:{self.einsum.typed_sizes}"}
        return super().columns | described | {"OperationKind": "einsum"}

    @property
    def flops(self) -> int:
        return 2 * sum(map(math.prod, self.einsum.products))

    @property
    def byte_count(self) -> int:
        arrays = zip([*self._formats, self.c], [*self.einsum.shapes, self.einsum.equation.shape], strict=True)
        return sum(math.prod(shape, start=each.dtype.itemsize) for each, shape in arrays)

    @property
    def options(self) -> str:
        types = [word for word in super().options.split() if not word.startswith(("--m=", "--n=", "--k=", "--batch="))]
        return shlex.join([f"--einsum={self.einsum.subscripts}", f"--sizes={self.einsum.typed_sizes}", *types])

    def __str__(self) -> str:
        types = super().__str__().partition(" ")[2].replace(" row,row", "")
        return f"{self.einsum.subscripts} {self.einsum.typed_sizes} {types}"
