"""This module turns a problem and a configuration into launches: it fills in a template and binds its parameters.

Sizes and most strides are run-time arguments, so that one compiled kernel serves many shapes. In the kernels,
`a_row`, `a_column` and the like are strides, counted in elements.
"""

import functools
import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from anygemm.core import rewrite
from anygemm.core.matrix import MAX_ALIGNMENT, Matrix
from anygemm.core.problem import Problem
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import Pointer, Scalar
from anygemm.generators.triton.config import Config, Tiling, TmaConfig, stores_by_tma
from anygemm.generators.triton.launch import Descriptor, Elements, Integer, TritonArgument, TritonLaunch
from anygemm.generators.triton.printer import Printer, type_name
from anygemm.generators.triton.target import Target
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

if TYPE_CHECKING:
    import jinja2

BAND = 8  # rows of tiles that are visited together, for reuse in L2: see `locate` in templates/parts.py.jinja
FLOAT8_TERMS = 128  # the most float8 products that tensor cores may sum in their reduced precision before a float32 add

_AXES = ("outer", "inner", "row", "column")


def launches(target: Target, problem: Problem, config: Config, workspace: Workspace) -> list[TritonLaunch]:
    """Returns the product's launch and, if K is split, a second that adds the partial sums and runs the epilogue."""
    tiling = Tiling.of(problem, config)
    if tiling.splits == 1:
        return [_product(target, problem, config, tiling)]
    partials = Matrix.dense(0, problem.accumulator, problem.out.shape)
    partials = replace(partials, slot=workspace.reserve(tiling.splits * partials.span[1]))
    sums = rewrite.sums_only(problem, partials)
    return [_product(target, sums, config, tiling), _reduction(target, problem, partials, tiling.splits)]


class _Described(NamedTuple):
    """What the template needs to load or store a matrix through a TMA descriptor."""

    name: str
    batch_indices: list[str]  # the kernel's variables that index the descriptor's batch axes
    block: tuple[int, ...]  # the shape of one copy, with a 1 for each batch axis
    is_upright: bool  # false if the descriptor is of the matrix's transpose


class _Kernel:
    """Collects one kernel's run-time arguments and compile-time constants, and then renders its source."""

    def __init__(self, target: Target, problem: Problem, splits: int) -> None:
        self.target, self.problem = target, problem
        # The limit is 2**30, not 2**31, since indices run past a size in the masked-off part of a tile. Each group
        # may add a tile of up to 256 rows, so 2**22 groups reach the same limit.
        largest = max(problem.m, problem.n, problem.k, splits * math.prod(problem.out.shape))
        is_wide = problem.needs_wide_index or largest >= 2**30 or (problem.groups and problem.groups.count >= 2**22)
        self.index_type = dtypes.INT64 if is_wide else dtypes.INT32
        self.printer = Printer(dtypes.FLOAT8S + (dtypes.BFLOAT16,) * (target.backend == "interpreter"))
        self.arguments: dict[str, TritonArgument] = {}
        self.constants: dict[str, object] = {
            "INDEX": type_name(self.index_type),
            "ACCUMULATOR": type_name(problem.accumulator),
        }
        # The template's other variables. "crowded" means that K is not split and there are more programs than cores.
        self.switches: dict[str, Any] = {"split": False, "crowded": False, "stacks": []}
        self.batched = problem.batch_count > 1
        if self.batched:
            self.count(inner_count=problem.batch[1])
        for number, operand in enumerate(problem.operands):
            self.matrix(f"operand{number}", operand)
        for number, dtype in problem.epilogue.scalars.items():
            self.arguments[f"scalar{number}"] = Scalar(number, dtype)
        # Triton loads and stores 16 bytes at a time only if it knows that the mask is constant across them, so we
        # tell it what divides M, N and K. A size along which no matrix is contiguous gets no such hint: the hint would
        # gain nothing, and without it a new value of that size needs no new compilation.
        a, b, *results = problem.matrices
        for name, size, lines in (
            ("m", problem.m, [(a, 2), *((result, 2) for result in results)]),
            ("n", problem.n, [(b, 3), *((result, 3) for result in results)]),
            ("k", problem.k, [(a, 3), (b, 2)]),
        ):
            vector = max((_vector(matrix.dtype) for matrix, axis in lines if matrix.steps[axis] == 1), default=1)
            self.arguments[name] = Integer(size, self.index_type, math.gcd(size, vector))

    def count(self, **values: int) -> None:
        """Binds counts, such as numbers of tiles. They are int32, which is also the type of TMA coordinates."""
        self.arguments |= {name: Integer(value, dtypes.INT32) for name, value in values.items()}

    def step(self, name: str, value: int, dtype: DType) -> None:
        """Binds a stride, in elements of `dtype`. A stride of 0 or 1 becomes a compile-time constant."""
        if value in (0, 1):
            self.constants[name] = value
        else:
            self.arguments[name] = Integer(value, self.index_type, math.gcd(value, _vector(dtype)))

    def matrix(self, name: str, matrix: Matrix, held_as: DType | None = None) -> None:
        """Binds a pointer to the matrix, and its strides. `held_as` is the type that the pointer points to."""
        held_as = self.printer.stored_type(matrix.dtype) if held_as is None else held_as
        self.arguments[name] = Elements(Pointer.to(matrix), held_as, matrix.alignment)
        for axis, step in zip(_AXES, matrix.steps, strict=True):
            if self.batched or axis in ("row", "column"):
                self.step(f"{name}_{axis}", step, matrix.dtype)
        if matrix.groups:
            self.switches["stacks"].append(name)
            self.step(f"{name}_group", matrix.groups.stride // matrix.dtype.itemsize, matrix.dtype)

    def descriptor(self, name: str, matrix: Matrix, block: tuple[int, int], held_as: DType) -> None:
        """Binds a TMA descriptor of the matrix, or of its transpose if only the transpose has aligned rows."""
        is_upright = matrix.has_aligned_rows
        if not is_upright:
            matrix, block = matrix.transposed(), block[::-1]
        rows, columns = matrix.shape[2:]
        # A matrix of one row has a row stride of 0, so the descriptor is given an aligned one in its place.
        row_step = matrix.steps[2] if rows > 1 else ceil_div(columns, MAX_ALIGNMENT) * MAX_ALIGNMENT
        axes = [axis for axis in (0, 1) if matrix.steps[axis]]  # a descriptor has no broadcast axes
        shape = (*(matrix.shape[axis] for axis in axes), rows, columns)
        steps = (*(matrix.steps[axis] for axis in axes), row_step, 1)
        argument = Descriptor(Pointer.to(matrix), held_as, shape, steps, (1,) * len(axes) + block)
        self.arguments[name] = argument
        self.switches[name] = _Described(name, [_AXES[axis] for axis in axes], argument.block, is_upright)

    def launch(self, entry: str, summary: str, programs: int, warps: int, stages: int) -> TritonLaunch:
        """Renders the template named `entry` with all that has been bound."""
        problem = self.problem
        operand_types = [operand.dtype for operand in problem.operands]
        starts_early = self.target.backend == "cuda" and self.target.is_hopper_or_later
        kernel = _template(entry).render(
            parameters=", ".join(self.arguments),
            constants=self.constants,
            batched=self.batched,
            starts_early=starts_early,
            operand_count=len(operand_types),
            statements=self.printer.statements(problem.epilogue, operand_types, problem.out.dtype),
            **self.switches,
        )
        return TritonLaunch(
            summary=f"{summary}, {programs} programs of {warps} warps",
            source=_template("module").render(kernel=re.sub(r"\n\s*\n", "\n\n", kernel.strip())) + "\n",
            entry=entry,
            programs=programs,
            arguments=tuple(self.arguments.values()),
            warps=warps,
            stages=stages,
            starts_early=starts_early,
        )


def _product(target: Target, problem: Problem, config: Config, tiling: Tiling) -> TritonLaunch:
    """Returns the launch of the kernel that multiplies: the TMA kernel or the pointer kernel."""
    problem = rewrite.transposed(problem) if config.swap else problem
    kernel = _Kernel(target, problem, tiling.splits)
    kernel.constants |= {"TILE_M": config.tile_m, "TILE_N": config.tile_n, "TILE_K": config.tile_k, "BAND": BAND}
    kernel.count(row_tiles=tiling.row_tiles, column_tiles=tiling.column_tiles, steps=tiling.steps)
    summary = f"Triton product in {config.tile_m}x{config.tile_n}x{config.tile_k} tiles"
    if tiling.splits > 1:
        kernel.count(splits=tiling.splits)
        kernel.step("out_part", math.prod(problem.out.shape), problem.out.dtype)
        summary += f", K split {tiling.splits} ways"

    dot_types = target.dot_types(problem)
    kernel.switches["dot_options"] = _dot_options(target, problem, config)
    blocks = (config.tile_m, config.tile_k), (config.tile_k, config.tile_n)
    multiplied_as = dot_types or (problem.accumulator,) * 2
    for name, matrix, block, dtype in zip("ab", (problem.a, problem.b), blocks, multiplied_as, strict=True):
        held_as, value = dtype, f"{name}_block"
        if matrix.dtype != dtype:
            held_as, value = kernel.printer.stored_type(matrix.dtype), kernel.printer.widen(value, matrix.dtype, dtype)
        kernel.switches[f"widened_{name}"] = value
        if isinstance(config, TmaConfig):
            kernel.descriptor(name, matrix, block, held_as)
        else:
            kernel.matrix(name, matrix, held_as)

    programs = tiling.jobs
    if isinstance(config, TmaConfig):
        _bind_tma(kernel, config, tiling)
        programs = min(programs, target.cores) if config.persistent else programs
    else:
        _bind_pointer(kernel)
    kernel.switches |= {"split": tiling.splits > 1, "crowded": programs > target.cores and tiling.splits == 1}
    entry = "tma" if isinstance(config, TmaConfig) else "pointer"
    return kernel.launch(entry, summary, programs, config.warps, config.stages)


def _bind_pointer(kernel: _Kernel) -> None:
    problem = kernel.problem
    kernel.matrix("out", problem.out)
    kernel.switches |= {"grouped": bool(problem.groups), "grouped_k": bool(problem.depth_ends)}
    if ends := problem.ends:
        kernel.count(group_count=ends.shape[3])
        kernel.step("ends_step", ends.steps[3], ends.dtype)
        kernel.arguments["ends"] = Elements(Pointer.to(ends), ends.dtype, ends.alignment)


def _bind_tma(kernel: _Kernel, config: TmaConfig, tiling: Tiling) -> None:
    out = kernel.problem.out
    kernel.count(jobs=tiling.jobs)
    kernel.constants["STORE_N"] = store_n = config.tile_n // 2 if config.halves else config.tile_n
    kernel.switches |= {"persistent": config.persistent, "halves": config.halves}
    if stores_by_tma(kernel.problem, config):
        kernel.descriptor("out", out, (config.tile_m, store_n), kernel.printer.stored_type(out.dtype))
    else:
        kernel.matrix("out", out)


def _reduction(target: Target, problem: Problem, partials: Matrix, splits: int) -> TritonLaunch:
    """Returns the launch that adds split-K's partial sums and runs the epilogue."""
    kernel = _Kernel(target, problem, splits)
    elements = math.prod(problem.out.shape)
    # A program loads `depth` splits of `width` elements at a time, which is at least 1024 sums. With many splits it
    # takes fewer elements, so that a small result still makes enough programs to fill the GPU.
    depth = 4 if splits <= 4 else 16 if splits <= 32 else 128
    width = max(1024 // depth, 32)
    kernel.constants |= {"DEPTH": depth, "WIDTH": width}
    kernel.count(splits=splits)
    kernel.arguments["elements"] = Integer(elements, kernel.index_type, math.gcd(elements, 4))  # for 4-wide loads
    kernel.arguments["partials"] = Elements(Pointer.to(partials), partials.dtype, partials.alignment)
    kernel.matrix("out", problem.out)
    summary = f"Triton sum of {splits} partial products"
    return kernel.launch("reduce", summary, ceil_div(elements, width), warps=4, stages=1)


def _dot_options(target: Target, problem: Problem, config: Config) -> str | None:
    """Returns the keyword arguments of `tl.dot`, as source, or None if the kernel multiplies without `tl.dot`."""
    if (dot_types := target.dot_types(problem)) is None:
        return None
    options = "out_dtype=ACCUMULATOR"
    if dot_types[0] in dtypes.FLOAT8S:
        return f"{options}, max_num_imprecise_acc={min(FLOAT8_TERMS, config.tile_k)}"
    if dot_types[0] in (dtypes.FLOAT32, dtypes.FLOAT64):
        rounds = target.rounds_to_tf32(problem) and dot_types[0] == dtypes.FLOAT32
        return f"{options}, input_precision={'tf32' if rounds else 'ieee'!r}"
    return options


def _vector(dtype: DType) -> int:
    """Returns how many elements the widest load, of 16 bytes, holds."""
    return MAX_ALIGNMENT // dtype.itemsize


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    return jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, auto_reload=False, undefined=jinja2.StrictUndefined
    )


def _template(name: str) -> "jinja2.Template":
    return _environment().get_template(f"{name}.py.jinja")
