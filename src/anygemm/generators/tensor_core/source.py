"""Assembles a kernel's source from the files in `cuda/`, and builds arguments for the structs of `cuda/common.cuh`."""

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

Parameters = Mapping[str, int | DType]  # by name: a number becomes a #define, and a dtype a type alias


@functools.cache
def read(name: str) -> str:
    """Returns the text of a file in `cuda/`."""
    return (_FOLDER / name).read_text(encoding="utf-8") + "\n"


@functools.lru_cache(maxsize=256)
def render(name: str, **values: Hashable) -> str:
    """Renders a Jinja template in `cuda/`."""
    return templates(_FOLDER).get_template(name).render(values) + "\n"


def assemble(parameters: Parameters, *parts: str) -> str:
    """Returns a whole source file: the element types, the compile-time parameters, `common.cuh`, then the parts."""
    lines = [
        f"using {name} = {type_name(value)};\n" if isinstance(value, np.dtype) else f"#define {name} {int(value)}\n"
        for name, value in parameters.items()
    ]
    return "".join([CUDA.prelude, *lines, "\n", read("common.cuh"), *parts])


def ints(*values: int) -> tuple[Argument, ...]:
    return tuple(np.int32(value) for value in values)


def view(matrix: Matrix) -> Argument:
    """Returns the kernel's `View` of a matrix, or its `Scattered` if the rows or columns span several array axes."""
    plain: Argument = (Pointer.to(matrix), *(np.int64(stride) for stride in matrix.strides))
    sides: list[Argument] = [
        tuple((divisor(size), np.int64(stride)) for size, stride in runs) for runs in matrix.scatter or ()
    ]
    return (plain, *sides) if sides else plain


def run_counts(name: str, matrix: Matrix) -> Parameters:
    """Returns the template arguments of the matrix's `Scattered` type, which are both 0 for a plain matrix."""
    rows, columns = matrix.scatter or ((), ())
    return {f"{name}_ROW_RUNS": len(rows), f"{name}_COLUMN_RUNS": len(columns)}


def divisor(value: int) -> Argument:
    """Returns a `Divisor`: Granlund and Montgomery's constants for division by multiplication, exact under 2**31."""
    shift = (value - 1).bit_length()
    return np.int32(value), np.uint32((2**shift - value << 32) // value + 1), np.uint32(shift)
