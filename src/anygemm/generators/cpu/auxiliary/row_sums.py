"""An auxiliary kernel that adds up rows that a list picks, each times a weight. A task is one row of the result."""

from dataclasses import dataclass, replace

from llvmlite import ir

from anygemm.core.matrix import Matrix
from anygemm.generators.cpu.ir import elements
from anygemm.generators.cpu.ir.code import I32, I64
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, JobReader, Routine
from anygemm.generators.cpu.loops.epilogue import broadcast
from anygemm.generators.cpu.loops.rows import RowSizes, by_rows
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


@dataclass(frozen=True)
class RowSums(Routine):
    """Generates the task. The entry takes (job, task, scratch), and `RowSizes.depth` is the terms in a sum."""

    source: DType
    is_contiguous: bool  # whether the source's rows are
    target: DType
    weights: DType | None

    def define(self, module: ir.Module) -> None:
        dtype = dtypes.working(self.source)
        lanes = 4 * self.isa.vector_bytes // dtype.itemsize
        with self.entry(module, "job task scratch") as code:
            reader, row = JobReader(code.arguments[0]), code.arguments[1]
            sizes, places = reader.fields(RowSizes), [reader.place(number) for number in range(4)]
            source, (target, picks, weights) = places[0], (reader.origin(at, 0, 0) + row * at.row for at in places[1:])
            with code.loop(0, sizes.columns, lanes) as column:
                left, total = (
                    sizes.columns - column,
                    code.variable(code.constant(0, elements.vector_type(dtype, lanes))),
                )
                with code.loop(0, sizes.depth) as term:
                    pick = (picks + term * places[2].column).load(I32).resized(I64)
                    start = reader.origin(source, 0, 0) + pick * source.row + column * source.column
                    loaded = elements.load(
                        start, self.source, lanes, left, None if self.is_contiguous else source.column
                    )
                    value = elements.convert(loaded, self.source, dtype)
                    if self.weights is not None:
                        weight = broadcast(weights + term * places[3].column, self.weights, lanes)
                        value = value * elements.convert(weight, self.weights, dtype)
                    total.add(value)
                result = elements.convert(total.get(), dtype, self.target)
                elements.store(target + column * self.target.itemsize, result, self.target, left)


def summing_rows(device: CpuDevice, source: Matrix, picks: Matrix, weights: Matrix | None, target: Matrix) -> CpuLaunch:
    task = RowSums(device.isa, source.dtype, source.row_major, target.dtype, weights.dtype if weights else None)
    launch = by_rows("add up picked rows", task, target, (source, target, picks, weights or picks), picks.shape[3])
    return replace(launch, cycles=launch.cycles / 4)
