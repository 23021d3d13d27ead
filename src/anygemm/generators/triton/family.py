"""This module defines the two Triton kernel families: which problems they take, and in which configurations."""

import functools
import importlib.util
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.family import Family, Launch, Workspace
from anygemm.generators.triton import cost, interpreting
from anygemm.generators.triton.config import Config, Tiling, TmaConfig, stores_by_tma
from anygemm.generators.triton.emit import launches
from anygemm.generators.triton.target import Target
from anygemm.support import dtypes
from anygemm.support.extras import how_to_install
from anygemm.support.sizes import ceil_div, power_of_two_above

ConfigT = TypeVar("ConfigT", bound=Config)

# Triton's int8 sum on mma.sync saturates where it should wrap. A product of two int8 values is at most 2**14, so a
# sum of this many stays below 2**31. A longer K is split.
INT8_TERMS = 2**17 - 1
MAX_SPLITS = 2**16  # the largest split_k that a configuration may have
MAX_PARTIAL_BYTES = 2**26  # the most workspace for partial sums, where K is split for speed and not by necessity

# These tiles are for 16-bit operands. For other types, `_fitted` scales tile_k so that it spans the same bytes.
POINTER_TILES = (
    Config(128, 128, 64, warps=8, stages=4),
    Config(64, 128, 64, warps=4, stages=4),
    Config(64, 64, 64, warps=4, stages=6),
    Config(64, 32, 64, warps=4, stages=8),
    Config(64, 16, 128, warps=4, stages=5),
    Config(16, 32, 128, warps=4, stages=6),
    Config(16, 16, 256, warps=4, stages=5),
)
TMA_TILES = (
    TmaConfig(128, 256, 64, warps=8, stages=4, persistent=True, halves=True),
    TmaConfig(128, 256, 64, warps=8, stages=4),
    TmaConfig(128, 128, 64, warps=8, stages=6),
    TmaConfig(64, 256, 64, warps=4, stages=5),
    TmaConfig(64, 128, 128, warps=4, stages=4),
    TmaConfig(64, 128, 64, warps=4, stages=4),
    TmaConfig(64, 64, 128, warps=4, stages=6),
    TmaConfig(64, 16, 128, warps=4, stages=5),
)
# These tiles are for products without tensor cores, where each thread holds its own rows of A and columns of B in
# registers.
SCALAR_TILES = (
    Config(128, 128, 16, warps=8, stages=3),  # must come first: it is too large for 64-bit sums, which skip it
    Config(64, 64, 16, warps=4, stages=3),
    Config(64, 16, 32, warps=4, stages=3),
    Config(16, 16, 32, warps=2, stages=3),
)


@functools.cache
def _missing_module() -> str | None:
    return next((name for name in ("triton", "torch") if importlib.util.find_spec(name) is None), None)


def _is_aligned(problem: Problem) -> bool:
    """Whether the rows or the columns of both A and B are contiguous, and each starts on a multiple of 16 bytes."""
    return all(each.has_aligned_rows or each.transposed().has_aligned_rows for each in (problem.a, problem.b))


def _can_launch_on_cuda() -> bool:
    """Whether Triton has what it needs here: a PyTorch that sees the GPU, and a C compiler to build its launcher."""
    has_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    return bool(has_compiler and not _missing_module() and importlib.import_module("torch").cuda.is_available())


class _TritonFamily(Family[ConfigT]):
    """What the pointer and TMA families share: their checks, and the choice of `swap`, `split_k` and `stages`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.automatic = target.backend == "hip" or (target.has_tcgen05 and _can_launch_on_cuda())

    @abstractmethod
    def _tiles(self, problem: Problem) -> Sequence[ConfigT]:
        """Returns the configurations to choose among, before `swap` and `split_k` are set."""

    def limitation(self, problem: Problem) -> str | None:
        if module := _missing_module():
            return f"it needs the module {module!r}; {how_to_install('triton')}"
        if interpreting() != (self.target.backend == "interpreter"):
            return "Triton runs on the CPU if TRITON_INTERPRET=1 is set, and on a GPU only if it is not"
        if any(operand.groups for operand in problem.operands) and not any(self.configs(problem)):
            return "a K this long must be split, which a bias with groups does not allow"
        return None

    def config_refusal(self, problem: Problem, config: ConfigT) -> str | None:
        dot_types = self.target.dot_types(problem)
        # `tl.dot` takes at least 16 elements and 32 bytes of K. Without it, the kernel takes one element at a time.
        least_k, most_k = (max(16, 32 // dot_types[0].itemsize), 256) if dot_types else (1, 1)
        for name, least, most in (
            ("tile_m", 16, 256),
            ("tile_n", 16, 256),
            ("tile_k", least_k, most_k),
            ("warps", 1, 16),
        ):
            value = getattr(config, name)
            if not least <= value <= most or value.bit_count() != 1:
                return f"{name} must be a power of two from {least} to {most} for these types"
        if not 1 <= config.stages <= 16 or not 1 <= config.split_k <= MAX_SPLITS:
            return f"stages must be from 1 to 16, and split_k from 1 to {MAX_SPLITS}"
        # A thread may hold 512 bytes of accumulators, which is 128 registers.
        if config.tile_m * config.tile_n * problem.accumulator.itemsize > 512 * config.warps * self.target.warp_size:
            return "a thread's share of the tile does not fit in its registers: use more warps"
        needed = cost.shared_memory(self.target, problem, config)
        if needed > self.target.shared_memory:
            return f"it needs {needed} bytes of shared memory, and the device has {self.target.shared_memory}"
        if config.swap and problem.groups:
            return "a grouped product cannot be swapped"
        if config.split_k > 1 and (problem.depth_ends or any(operand.groups for operand in problem.operands)):
            return "K cannot be split if it has groups, or if the bias has"
        if config.split_k < self._fewest_splits(problem, config):
            return f"split_k must be at least {self._fewest_splits(problem, config)}, or the int8 sums could saturate"
        tiling = Tiling.of(problem, config)
        if max(tiling.jobs, tiling.steps) >= 2**31:
            return "it has more tiles than one launch holds"
        return None

    def is_default(self, problem: Problem, config: ConfigT) -> bool:
        """On Blackwell these kernels compete with our CUDA ones, and gain only on tensor cores, with aligned operands.

        The CUDA kernels can copy an unaligned operand first. The Triton kernels never do.
        """
        return not self.target.has_tcgen05 or (_is_aligned(problem) and cost.uses_matrix_cores(self.target, problem))

    def configs(self, problem: Problem) -> Iterator[ConfigT]:
        for tile in self._tiles(problem):
            # The swapped form is tried where M is the short side and is under 256, the longest side of any tile.
            swaps = tile.tile_m != tile.tile_n and problem.m < min(problem.n, 256) and not problem.groups
            for oriented in (tile, replace(tile, swap=True))[: 1 + swaps]:
                for split_k in self._splits(problem, oriented):
                    config = replace(oriented, split_k=split_k)
                    if self.config_refusal(problem, config) is None:
                        yield config

    def estimate(self, problem: Problem, config: ConfigT) -> float:
        return cost.seconds(self.target, problem, config)

    def emit(self, problem: Problem, config: ConfigT, workspace: Workspace) -> Sequence[Launch]:
        return launches(self.target, problem, config, workspace)

    def _fewest_splits(self, problem: Problem, config: Config) -> int:
        """Returns the smallest split_k that is correct: 1, unless an int8 sum would be longer than INT8_TERMS."""
        if self.target.dot_types(problem) != (dtypes.INT8, dtypes.INT8):
            return 1
        return max(1, ceil_div(problem.k, INT8_TERMS // config.tile_k * config.tile_k))

    def _splits(self, problem: Problem, config: Config) -> list[int]:
        """Returns the values of split_k to try: the smallest, and those that give each core 0.5, 1, 2 or 3 jobs."""
        fewest = self._fewest_splits(problem, config)
        whole = Tiling.of(problem, config)
        result_bytes = problem.batch_count * problem.m * problem.n * problem.accumulator.itemsize
        most = min(whole.steps // 2, MAX_PARTIAL_BYTES // result_bytes)  # a split has two steps or more
        filling = (min(most, self.target.cores * halves // (2 * whole.jobs)) for halves in (1, 2, 4, 6))
        return sorted({fewest, *(max(fewest, splits) for splits in filling)})

    def _fitted(self, problem: Problem, tiles: Sequence[ConfigT]) -> list[ConfigT]:
        """Adapts tiles meant for 16-bit operands to the problem's types and K, and to the device's shared memory."""
        itemsize = cost.operand_size(self.target, problem)
        deepest = min(256, max(64, power_of_two_above(problem.k)))  # the largest tile_k: a short K needs less
        if min(problem.a.line_alignment, problem.b.line_alignment) < 4 and not problem.batch_invariant:
            deepest = 32  # tiles aligned to under 4 bytes are loaded through registers, one for each element
        if problem.a.dtype in dtypes.FLOAT8S:
            # float8 keeps a second set of accumulators for the tensor cores' reduced-precision sums. So a thread may
            # have only 64 elements of the tile, and a warp 2048.
            tiles = [tile for tile in tiles if tile.tile_m * tile.tile_n <= 2048 * tile.warps]
        return [self._with_room(problem, replace(t, tile_k=min(deepest, t.tile_k * 2 // itemsize))) for t in tiles]

    def _with_room(self, problem: Problem, config: ConfigT) -> ConfigT:
        """Sets the number of stages. In the usual case, it drops stages until they fit in shared memory."""
        if self.target.backend == "hip":  # AMD's stages go through registers, so more than two only cost occupancy
            return replace(config, stages=2)
        if problem.batch_invariant:  # how many stages fit depends on the strides, and this configuration must not
            return replace(config, stages=3)
        while config.stages > 2 and cost.shared_memory(self.target, problem, config) > self.target.shared_memory:
            config = replace(config, stages=config.stages - 1)
        return config


class PointerFamily(_TritonFamily[Config]):
    name = "triton.pointer"
    idea = "masked loads through pointers: any strides, batches and groups, on any GPU that Triton knows"
    config_type = Config
    features = frozenset({Feature.GROUPS, Feature.GROUPS_OF_K, Feature.BATCH_INVARIANCE, Feature.NO_DEPTH})

    def _tiles(self, problem: Problem) -> Sequence[Config]:
        if cost.uses_matrix_cores(self.target, problem):
            return self._fitted(problem, POINTER_TILES)
        tiles = SCALAR_TILES[problem.accumulator.itemsize == 8 :]
        if self.target.dot_types(problem) is None:
            return [replace(tile, tile_k=1, stages=1) for tile in tiles]
        return [self._with_room(problem, tile) for tile in tiles]

    def configs(self, problem: Problem) -> Iterator[Config]:
        return iter([self._invariant(problem)]) if problem.batch_invariant else super().configs(problem)

    def config_refusal(self, problem: Problem, config: Config) -> str | None:
        if problem.batch_invariant and config != self._invariant(problem):
            return "a batch-invariant product has one configuration: name the kernel without parameters"
        return super().config_refusal(problem, config)

    def _invariant(self, problem: Problem) -> Config:
        """Returns the one configuration of a batch-invariant product.

        The configuration fixes the order of the sums, so it may depend only on K and the types.
        """
        tile = next(tile for tile in self._tiles(problem) if tile.tile_m == tile.tile_n == 64)
        return replace(tile, split_k=self._fewest_splits(problem, tile))


class TmaFamily(_TritonFamily[TmaConfig]):
    name = "triton.tma"
    idea = "the tensor memory accelerator moves the tiles; large products run one persistent program a core"
    config_type = TmaConfig

    def _tiles(self, problem: Problem) -> Sequence[TmaConfig]:
        # A persistent program gains by storing in the background, which only TMA can do.
        return self._fitted(
            problem, [tile for tile in TMA_TILES if not tile.persistent or stores_by_tma(problem, tile)]
        )

    def limitation(self, problem: Problem) -> str | None:
        if reason := super().limitation(problem):
            return reason
        if not cost.uses_matrix_cores(self.target, problem) or problem.a.dtype.itemsize != problem.b.dtype.itemsize:
            return "it needs A and B of one width, in a type that the tensor cores take"
        if max(problem.sizes) >= 2**30:
            return "it needs M, N and K under 2**30"
        if not _is_aligned(problem):
            return "it needs the rows or the columns of A and B to be contiguous, each starting on 16 bytes"
        return None
