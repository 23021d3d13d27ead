"""Defines the three GPU languages, and the regular expressions that rewrite the shared subset of C into each.

The rewriting is textual, so it also applies to comments. The subset is what the languages agree on, once each has
its prelude (the `prelude.*` files in this folder):
- Types are `f32`, `i32`, `u32` and so on. A cast is `f32(x)`, and nothing converts implicitly.
- A statement declares one variable. A function starts with `inline`, and a workgroup's array with `shared`.
- Every branch and loop has braces. `select(no, yes, condition)` stands in for `?:`.
- `barrier()` synchronises a workgroup's threads, and orders their accesses to `shared` arrays. `memory_barrier()`
  also orders their accesses to global memory.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from anygemm.support import dtypes
from anygemm.support.dtypes import DType

_IRREGULAR_NAMES = {
    dtypes.BOOL: "bool",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT8_E4M3: "e4m3",
    dtypes.FLOAT8_E5M2: "e5m2",
}


def type_name(dtype: DType) -> str:
    """Returns the name of a type in generated code: f32, u8, c64, bf16, e4m3, bool and so on."""
    return _IRREGULAR_NAMES.get(dtype) or f"{dtype.kind}{8 * dtype.itemsize}"


@functools.cache
def templates(folder: Path) -> jinja2.Environment:
    """Returns the Jinja environment of a folder of templates. A line that starts with % is a Jinja statement."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="%",
        trim_blocks=True,
        auto_reload=False,
    )


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    prelude_file: str
    rewrites: Mapping[str, str | Callable[[re.Match[str]], str]]  # pattern -> replacement, applied in order

    def translate(self, source: str) -> str:
        for pattern, replacement in self.rewrites.items():
            source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
        return source

    @functools.cached_property
    def prelude(self) -> str:
        """The source that defines the element types, their conversions and every function that an epilogue may call."""
        return self.translate(templates(Path(__file__).parent).get_template(self.prelude_file).render()) + "\n"


# The types of the variables whose declarations are rewritten for WGSL. `simt/templates/common.c` describes the last
# four.
_TYPE = r"\b(bool|[fiu]32(?:x\d)?|Index|Sum|Terms?)"


def _wgsl_function(match: re.Match[str]) -> str:
    """Rewrites `inline T name(U x)` as `fn name(x: U) -> T`."""
    result, name, parameters = match.groups()
    parameters = re.sub(r"(\w+) (\w+)", r"\2: \1", parameters)
    return f"fn {name}({parameters}) -> {result}"


def _wgsl_workgroup_array(match: re.Match[str]) -> str:
    """Rewrites `shared T name[2][8]` as `var<workgroup> name: array<array<T, 8>, 2>`."""
    array, name, lengths = match.groups()
    for length in reversed(re.findall(r"\d+", lengths)):
        array = f"array<{array}, {length}>"
    return f"var<workgroup> {name}: {array}"


CUDA = Dialect(
    "cuda",
    "prelude.cuh",
    {
        r"^inline ": "__device__ __forceinline__ ",
        r"^( *)shared ": r"\1__shared__ ",
        r"\b(memory_)?barrier\(\)": "__syncthreads()",
    },
)
OPENCL = Dialect(
    "opencl",
    "prelude.cl",
    {
        r"^inline ": "static inline ",
        r"^( *)shared ": r"\1__local ",
        r"\bbarrier\(\)": "barrier(CLK_LOCAL_MEM_FENCE)",
        r"\bmemory_barrier\(\)": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    },
)
WGSL = Dialect(
    "webgpu",
    "prelude.wgsl",
    {
        r"^inline (\w+) (\w+)\((.*?)\)": _wgsl_function,
        r"^ *shared (\w+) (\w+)((?:\[\d+\])+)": _wgsl_workgroup_array,
        r"^typedef (\w+) (\w+)": r"alias \2 = \1",
        rf"\bconst {_TYPE} (\w+) =": r"let \2: \1 =",
        rf"{_TYPE} (\w+)(?= =|;)": r"var \2: \1",
        r"\bbarrier\(\)": "workgroupBarrier()",
        r"\bmemory_barrier\(\)": "storageBarrier(); workgroupBarrier()",
    },
)
DIALECTS = {dialect.name: dialect for dialect in (CUDA, OPENCL, WGSL)}
