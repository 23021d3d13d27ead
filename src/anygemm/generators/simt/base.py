"""Defines `SimtFamily`, the base class of this package's families: the device's limits, split-K and the cost model.

With split-K, the product's kernel stores each split's partial sums in a workspace. A second launch, templates/reduce.c,
adds them in a fixed order and applies the epilogue.

The cost model counts arithmetic in *issue slots*: cycles for which a warp occupies one of its core's four schedulers.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cost_model import CostModel, Demands, ModelledFamily, traffic
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import GpuDevice, GpuLaunch
from anygemm.generators.simt.limits import pieces, scatter_refusal, type_refusal, watchdog_pieces
from anygemm.generators.simt.source import Kernel
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div

ConfigT = TypeVar("ConfigT")

MAX_SPLITS = 4096
CORE_REGISTERS = 65536  # 32-bit registers in one SM of an NVIDIA GPU
_LAUNCH_COSTS = {"cuda": 1, "opencl": 4.3, "webgpu": 3.6}  # the time of a launch, relative to CUDA's
_EMULATED_LAUNCH_COST = 40  # the time of a launch on a CPU driver, relative to CUDA's
_SHARE_MULTIPLE = 32  # a split's length is a multiple of this, so that every split starts as aligned as the first
_REDUCE_THREADS = 64  # in a workgroup of reduce.c
_REDUCE_LOADS_IN_FLIGHT = 8  # the partial sums that a thread of reduce.c loads before it adds any

# The issue slots of one multiply-add of a warp, on a GPU whose float64 runs at half the speed of its float32.
_MULTIPLY_ADD_SLOTS = {
    dtypes.FLOAT32: 1,
    dtypes.INT32: 2,
    dtypes.UINT32: 2,
    dtypes.FLOAT64: 2,
    dtypes.COMPLEX64: 4,
    dtypes.INT64: 8,
    dtypes.UINT64: 8,
    dtypes.COMPLEX128: 8,
}

# The nanoseconds that one unit of each demand takes, as `benchmarks/fit_costs.py` fitted them to timings. The first
# table's costs add up. Each later table is a resource that works in parallel with the others.
MODEL = CostModel(
    {
        "launch": 920,  # launches, weighted by `_LAUNCH_COSTS`
        "batched": 197,  # 1 if there is more than one product
        "operands": 117,  # 1 if the epilogue reads matrices
        "tiles": 300,  # 1 for the blocked kernel, whose first tiles pass through workgroup memory
        "shares": 208,  # 1 if several threads share each sum, and combine it in workgroup memory
        "code": 0.473,  # fetching the main loop's instructions, on its first trip
        "decoding_code": 1.02,  # the same again, if that loop decodes quantised weights
        "first_ending": 1.34,  # one warp's epilogue and stores
        "reduction": 1200,  # 1 if K is split
        "rounds": 166,  # the trips of reduce.c's loop
        "slice_sums": 1.12,  # moving split-K's partial sums through memory
        "narrow_stores": 0.582,  # storing results in pieces narrower than a vector
        "partial_sectors": 0.221,  # storing rows that start within a sector, in the blocked kernel
        "decoding": 0.0798,  # decoding quantised weights
        "rereads": 0.165,  # reading both factors several times, in the direct kernel
    },
    (
        # The schedulers: every warp's main loop, that loop again if the sums take 8 bytes or more, and the epilogue.
        {"issue": 0.947, "wide_issue": 0.31, "ending": 0.756},
        # L1: cache lines read, those of which little is used, waits for a bank, and stores.
        {"lines": 0.129, "short_reads": 0.184, "bank_conflicts": 1.17, "stores": 4.07},
        # Global memory.
        {"reads": 0.98, "repeated_reads": 0.44, "writes": 1.06, "stored_rows": 0.624, "straddled": 1.35},
        # Latency: the steps that one warp takes in turn, their issue slots, and the bytes that they wait for from L2.
        {"steps": 339, "lone_issue": 2.05, "fetched": 0.0631},
    ),
)


def k_share(problem: Problem, splits: int) -> int:
    """Returns the elements of K that each split takes. The last split may have fewer."""
    return problem.k if splits == 1 else ceil_div(problem.k, splits * _SHARE_MULTIPLE) * _SHARE_MULTIPLE


class SimtFamily(ModelledFamily[ConfigT]):
    """A family that computes a product in one launch, or in two if its configuration has `split_k` above 1."""

    model = MODEL

    def __init__(self, device: GpuDevice, name: str) -> None:
        self.device, self.name = device, f"{device.kind}.{name}"

    @abstractmethod
    def launch(self, kernel: Kernel, config: ConfigT) -> GpuLaunch: ...

    def limitation(self, problem: Problem) -> str | None:
        if self.device.kind == "webgpu" and problem.k >= 2**30:
            return "K is past the 2^30 that WGSL's 32-bit indices allow"
        if problem.is_scattered and (refusal := scatter_refusal(self.device, problem)):
            return refusal
        try:
            list(pieces(self.device, problem, Workspace(0)))
        except UnsupportedError as error:
            return str(error)
        return type_refusal(self.device, problem)

    def multiply_add_slots(self, problem: Problem) -> int:
        """Returns the issue slots of one multiply-add, or of an algebra's step, allowing for slow float64."""
        accumulator = problem.accumulator
        operations = len(problem.algebra.step(accumulator).nodes) - 3 if problem.algebra else 1
        is_double = dtypes.part_of(accumulator) == dtypes.FLOAT64
        slots = operations * _MULTIPLY_ADD_SLOTS[accumulator]
        return slots * max(getattr(self.device, "float64_ratio", 2) // 2 * is_double, 1)

    def split_refusal(self, problem: Problem, splits: int, k_step: int) -> str | None:
        """Returns why K cannot be cut into `splits` parts, or None if it can.

        `k_step` is the elements of K that one trip of the kernel's main loop consumes.
        """
        if not 1 <= splits <= MAX_SPLITS:
            return f"split_k must be from 1 to {MAX_SPLITS}"
        if splits > 1 and (problem.batch_invariant or problem.ends):
            return "a batch-invariant or grouped product cannot split K"
        if splits > 1 and splits * self._sum_bytes(problem) > (limit := self.device.max_binding or self.device.memory):
            return f"the partial sums of {splits} splits are past the {limit} bytes that {self.device} can bind"
        if splits < self.fewest_splits(problem, k_step):
            return f"K needs more than the {self.device.max_loop_trips} trips that {self.device} lets a loop make"
        return None

    def fewest_splits(self, problem: Problem, k_step: int) -> int:
        """Returns the fewest splits that keep a thread within the driver's limit on loop trips, if it has one."""
        trips = self.device.max_loop_trips
        # A sixteenth of the trips are left for the kernel's other loops.
        return max(ceil_div(problem.k, k_step * (trips - trips // 16)), 1) if trips else 1

    def splits_to_try(self, problem: Problem, group_count: int, k_step: int) -> list[int]:
        """Returns the values of `split_k` worth estimating, for a kernel that has `group_count` workgroups unsplit.

        They are the fewest splits possible, and the numbers that give each core one, two or four workgroups. Any value
        above 1 that `split_refusal` rejects is left out.
        """
        fewest = self.fewest_splits(problem, k_step)
        most = min(problem.k // (4 * k_step), MAX_SPLITS)  # each split should have at least four steps
        filling = {max(min(depth * self.device.cores // group_count, most), fewest) for depth in (1, 2, 4)}
        return [
            each for each in sorted({fewest, *filling}) if each == 1 or not self.split_refusal(problem, each, k_step)
        ]

    @abstractmethod
    def work(self, problem: Problem, config: ConfigT) -> Demands:
        """Returns the demands that are particular to the family, for the busiest core. `MODEL` lists them.

        "steps" and "lone_issue" measure latency. They count the work of just one warp in each wave of workgroups.
        """

    def demands(self, problem: Problem, config: ConfigT) -> Demands:
        device, splits = self.device, getattr(config, "split_k", 1)
        launch = _EMULATED_LAUNCH_COST if device.emulated else _LAUNCH_COSTS[device.kind]
        common = {"launch": launch, "batched": problem.batch_count > 1, "operands": bool(problem.operands)}
        reduction = {
            "launch": 2 * launch - 1,  # two launches, less the CUDA launch that "reduction" already includes
            "reduction": 1,
            "rounds": ceil_div(splits, _REDUCE_LOADS_IN_FLIGHT),
            "slice_sums": splits * self._sum_bytes(problem) * 1e9 / device.bandwidth,
        }
        demands = defaultdict(float, {**common, **traffic(device, problem), **self.work(problem, config)})
        demands["wide_issue"] = demands["issue"] * (problem.accumulator.itemsize >= 8)
        return demands | reduction if splits > 1 else demands

    def emulated_work(self, problem: Problem, group_count: int, cycles_each: float) -> Demands:
        """Returns the demands on a CPU driver, where a core runs one workgroup at a time.

        `cycles_each` is the cycles that one multiply-add takes.
        """
        return {
            "issue": problem.flops / 2 * cycles_each / min(group_count, self.device.cores) * 1e9 / self.device.clock
        }

    def emit(self, problem: Problem, config: Any, workspace: Workspace) -> Sequence[GpuLaunch]:
        launches = []
        for piece in self._pieces(problem, config, workspace):
            share = k_share(piece, getattr(config, "split_k", 1))
            if share >= piece.k:
                launches.append(self.launch(Kernel(self.device, piece), config))
                continue
            splits = ceil_div(piece.k, share)
            partial = workspace.matrix(piece.accumulator, (splits * piece.batch[0], *piece.out.shape[1:]))
            partials = rewrite.sums_only(piece, partial)
            launches += [self.launch(Kernel(self.device, partials, share), config), self._reduction(piece, partial)]
        return launches

    def _pieces(self, problem: Problem, config: Any, workspace: Workspace) -> Iterator[Problem]:
        """Cuts a problem into pieces that the device can bind, and that its watchdog will let finish."""
        for piece in pieces(self.device, problem, workspace):
            yield from watchdog_pieces(self.device, piece, workspace, lambda part: self.estimate(part, config))

    def _reduction(self, problem: Problem, partial: Matrix) -> GpuLaunch:
        """Returns split-K's second launch, which adds the sums in `partial` and applies the epilogue."""
        splits, count = partial.shape[0] // problem.batch[0], problem.batch_count * problem.m * problem.n
        kernel = Kernel(self.device, problem, sizes={"split_count": splits, "result_count": count})
        kernel.bind("partial", Matrix.dense(partial.slot, partial.dtype, (1, 1, splits, count)), partial.dtype, None)
        kernel.bind_result(None)
        summary = f"add {splits} partial sums in order, and apply the epilogue"
        group_count = ceil_div(count, _REDUCE_THREADS)
        return kernel.launch("reduce.c", summary, group_count, _REDUCE_THREADS, in_flight=_REDUCE_LOADS_IN_FLIGHT)

    @staticmethod
    def _sum_bytes(problem: Problem) -> int:
        """Returns the size of one split's partial sums."""
        return problem.batch_count * problem.m * problem.n * problem.accumulator.itemsize
