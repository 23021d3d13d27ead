"""Puts a kernel's source together, and builds the structs that `cuda/common.cuh` declares."""

import functools
from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np

from anygemm.core.matrix import Matrix
from anygemm.generators.dialects import CUDA, type_name
from anygemm.generators.dialects.dialect import templates
from anygemm.generators.gpu import Argument, Pointer
from anygemm.support.dtypes import DType

_FOLDER = Path(__file__).parent / "cuda"

Parameters = Mapping[str, int | DType]


@functools.cache
def read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8") + "\n"


@functools.lru_cache(maxsize=256)
def render(name: str, **values: Hashable) -> str:
    return templates(_FOLDER).get_template(name).render(values) + "\n"


def assemble(parameters: Parameters, *parts: str) -> str:
    """A whole source file: the element types, the compile-time parameters, the shared helpers, then the parts."""
    lines = [
        f"using {name} = {type_name(value)};\n" if isinstance(value, np.dtype) else f"#define {name} {int(value)}\n"
        for name, value in parameters.items()
    ]
    return "".join([CUDA.prelude, *lines, "\n", read("common.cuh"), *parts])


def ints(*values: int) -> tuple[Argument, ...]:
    return tuple(np.int32(value) for value in values)


def view(matrix: Matrix) -> Argument:
    """A `View`, or a `Scattered` if it is."""
    plain: Argument = (Pointer.to(matrix), *(np.int64(stride) for stride in matrix.strides))
    sides: list[Argument] = [
        tuple((divisor(size), np.int64(stride)) for size, stride in runs) for runs in matrix.scatter or ()
    ]
    return (plain, *sides) if sides else plain


def run_counts(name: str, matrix: Matrix) -> Parameters:
    """The arguments of its `Scattered`."""
    rows, columns = matrix.scatter or ((), ())
    return {f"{name}_ROW_RUNS": len(rows), f"{name}_COLUMN_RUNS": len(columns)}


def divisor(value: int) -> Argument:
    """The constants of Granlund and Montgomery's division by multiplication, exact for numbers under 2**31."""
    shift = (value - 1).bit_length()
    return np.int32(value), np.uint32((2**shift - value << 32) // value + 1), np.uint32(shift)
