"""Renders a kernel template into a `GpuLaunch`: its source, its grid and its arguments.

A family makes a `Kernel`, binds each matrix that the template reads or writes, and calls `Kernel.launch`.
"""

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.dialects import DIALECTS, WGSL, Dialect, epilogue_function, type_name
from anygemm.generators.dialects.dialect import templates
from anygemm.generators.dialects.epilogue import algebra_functions, literal
from anygemm.generators.gpu import Argument, GpuDevice, GpuLaunch, Pointer, Scalar
from anygemm.generators.simt.views import SIDES, Chunk, KernelView
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

_AXES = ("outer", "inner", *SIDES)
_TARGET_FILES = {"cuda": "targets/cuda.cu", "opencl": "targets/opencl.cl", "webgpu": "targets/webgpu.wgsl"}
# An epilogue with more nodes than this is called rather than inlined. A thread's register tile inlines up to 128
# copies, so a long epilogue would take many seconds to compile. The threshold is empirical.
_MAX_INLINED_NODES = 40
# Indices have 32 bits while every size, stride and span is below this. The margin under 2^31 lets an index run past the
# edge of a matrix by a tile.
_NARROW_INDEX_LIMIT = 2**30


@dataclass
class Kernel:
    """Collects the matrices and sizes of one launch.

    Sizes and strides become run-time parameters. Views, and the constants given to `launch`, are compiled in.
    """

    device: GpuDevice
    problem: Problem
    # The elements of K in each split, if K is split. The outer batch axis of `out` then runs over the splits too.
    k_share: int | None = None
    views: dict[str, KernelView] = field(default_factory=dict)
    pointers: list[Pointer] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # the integer parameters, by their names in the template
    stacks: list[str] = field(default_factory=list)  # the names of the views that have a matrix for each group
    has_wide_ends: bool = False  # whether the groups' ends are int64

    def bind(self, name: str, matrix: Matrix, dtype: DType, limit: Chunk | None) -> KernelView:
        """Makes a matrix visible to the template as `name`, read as `dtype` in chunks of at most `limit`.

        The strides that the view does not compile in become the parameters `NAME_outer`, `NAME_inner`, `NAME_row` and
        `NAME_column`, which count elements.
        """
        # Quantised weights are addressed in 32-bit words, and decode to float32.
        matrix = replace(matrix, dtype=dtypes.FLOAT32) if matrix.coded else matrix
        view = self.views[name] = KernelView.of(name, matrix, dtype, limit)
        self.pointers.append(Pointer(matrix.slot, matrix.offset, matrix.span, view.written))
        for axis, step, fixed in zip(_AXES, matrix.steps, (None, None, *view.fixed_steps), strict=True):
            if fixed is None:
                self.sizes[f"{name}_{axis}"] = step
        if matrix.groups:
            self.stacks.append(name)
            self.sizes[f"{name}_part_step"] = matrix.groups.stride // matrix.dtype.itemsize
        # A scattered axis needs the stride and size of each of its runs: see `KernelView.offset`.
        for side, runs in zip(SIDES, matrix.scatter or (), strict=False):
            for level, (below, run) in enumerate(itertools.pairwise(runs), 1):
                self.sizes[f"{name}_{side}_{level}"] = run.stride // matrix.dtype.itemsize
                self.sizes[f"{name}_{side}_size_{level - 1}"] = below.size
                self.sizes[f"{name}_{side}_span_{level}"] = math.prod(each.size for each in runs[:level])
        return view

    def bind_ends(self, ends: Matrix) -> None:
        """Binds the ends of groups for templates/grouped.c, which calls a group a "part".

        The ends are read as int32, so an int64 end has its low half in row 0 and its high half in row 1.
        """
        words, count = ends.dtype.itemsize // 4, ends.shape[3]
        halves = replace(ends, dtype=dtypes.INT32, shape=(1, 1, words, count), strides=(0, 0, 4, ends.strides[3]))
        self.bind("ends", halves, dtypes.INT32, None)
        self.sizes["part_count"], self.has_wide_ends = count, words > 1

    def bind_factors(self, a_limit: Chunk | None, b_limit: Chunk | None) -> tuple[KernelView, KernelView]:
        """Binds A as `a` and the transpose of B as `b`, so that K runs along the rows of both."""
        a, b, dtype = self.problem.a, self.problem.b.transposed(), self.problem.accumulator
        return self.bind("a", a, dtype, a_limit), self.bind("b", b, dtype, b_limit)

    def bind_result(self, limit: Chunk | None) -> list[KernelView]:
        """Binds `out` and the epilogue's operands. `out` is stored in vectors only along its rows."""
        out = self.problem.out
        return [self.bind("out", out, dtypes.working(out.dtype), limit and (1, limit[1]))] + [
            self.bind(f"operand{index}", operand, dtypes.working(operand.dtype), limit)
            for index, operand in enumerate(self.problem.operands)
        ]

    def launch(self, template: str, summary: str, group_count: int, threads: int, **constants: Hashable) -> GpuLaunch:
        """Renders `template` with `constants`, as a launch of `group_count` workgroups of `threads` threads each."""
        problem, dialect = self.problem, DIALECTS[self.device.kind]
        grid_height = ceil_div(group_count, self.device.max_grid[0])
        grid_width = ceil_div(group_count, grid_height)
        sizes = {"m": problem.m, "n": problem.n, "k_size": problem.k, "k_share": self.k_share or problem.k}
        sizes |= {"outer_count": problem.a.shape[0], "inner_count": problem.batch[1]} | self.sizes
        if dialect is WGSL:  # WebGPU allows few workgroups along one axis, so a long grid is folded into two
            sizes |= {"grid_width": grid_width, "group_count": group_count}
        reaches = [pointer.span[1] - pointer.span[0] for pointer in self.pointers]
        wide = dialect is not WGSL and max(*reaches, *map(abs, sizes.values())) >= _NARROW_INDEX_LIMIT
        index = dtypes.INT64 if wide else dtypes.INT32
        scalars = {
            f"scalar{number}": Scalar(number, dtype) for number, dtype in sorted(problem.epilogue.scalars.items())
        }
        arguments: list[Argument] = [*self.pointers, *map(index.type, sizes.values())]
        entry = f"anygemm_{Path(template).stem}"
        source = _render(
            dialect,
            template,
            entry=entry,
            threads=threads,
            views=tuple(self.views.values()),
            parameters=(
                *((name, "Index") for name in sizes),
                *((name, _passed_type(scalar.dtype)) for name, scalar in scalars.items()),
            ),
            scalars=tuple(f"({name} != 0u)" if each.dtype == dtypes.BOOL else name for name, each in scalars.items()),
            epilogue=epilogue_function(problem, dialect, inline=len(problem.epilogue.nodes) <= _MAX_INLINED_NODES),
            index_type=type_name(index),
            offset_type="u64" if self.device.has_int64 else "u32",
            sum_type=type_name(problem.accumulator),
            stacks=tuple(self.stacks),
            wide_ends=self.has_wide_ends,
            is_lone=problem.batch_count == 1,
            symmetric=problem.is_symmetric,
            zero=literal(0, problem.accumulator),
            algebra=algebra_functions(problem, dialect) if problem.algebra else "",
            identity=literal(problem.algebra.identity(problem.accumulator), problem.accumulator),
            pads_with_zeros=problem.algebra.pads_with_zeros,
            **({"packed": False} | constants),
        )
        return GpuLaunch(
            summary=summary,
            source=source,
            entry=entry,
            grid=(grid_width, grid_height, 1),
            block=(threads, 1, 1),
            arguments=(*arguments, *scalars.values()),
        )


def _passed_type(dtype: DType) -> str:
    """Returns the type of a scalar as a parameter. Neither OpenCL nor WGSL lets a kernel take a bool."""
    return "Flag" if dtype == dtypes.BOOL else type_name(dtype)


def _spread(first: str, count: int, run: int = 1, gap: int | str = 1) -> list[str]:
    """Returns `count` coordinates as C expressions, in runs of `run` consecutive values that start `gap` apart.

    For example, `_spread("row", 4, 2, 16)` gives row, row + 1, row + 16 and row + 16 + 1.
    """

    def coordinate(repeat: int, place: int) -> str:
        jump = repeat * gap if isinstance(gap, int) else repeat and f"{repeat} * {gap}"
        return " + ".join(str(part) for part in (first, jump, place) if part)

    return [coordinate(*divmod(index, run)) for index in range(count)]


@functools.lru_cache(maxsize=256)
def _render(dialect: Dialect, template: str, **context: Any) -> str:
    views = context["views"]
    loaded = templates(Path(__file__).with_name("templates")).get_template(template)
    body = loaded.render(
        context | {view.name: view for view in views},
        dialect=dialect,
        target_file=_TARGET_FILES[dialect.name],
        term_type="u32" if context["packed"] else context["sum_type"],
        operands=[view for view in views if view.name.startswith("operand")],
        spread=_spread,
    )
    return dialect.prelude + _indented(dialect.translate(body))


def _indented(source: str) -> str:
    """Indents finished source by its brackets, since a Jinja macro cannot know how deeply its text is nested."""
    lines: list[str] = []
    depth = 0
    for line in map(str.strip, source.splitlines()):
        depth -= line.startswith(("}", ")"))
        if line or (lines and lines[-1]):
            lines.append(line and "    " * depth + line)
        depth += line.endswith(("{", "("))
    return "\n".join(lines) + "\n"
