"""What a configuration of the Hopper kernel comes to in threads, registers and shared memory."""

import math
from dataclasses import dataclass

from anygemm.kernels.tensor_core.operands import STEP_BYTES, Arithmetic, Operand
from anygemm.kernels.tensor_core.source import ceil_div
from anygemm.problem import dtypes

BARRIER_BYTES = 1024
MAX_STAGES = 32
MAX_CLUSTER = 8


@dataclass(frozen=True)
class WgmmaConfig:
    tile_m: int
    tile_n: int
    stages: int
    cluster_m: int = 1  # blocks, one above another, that share their loads of B
    cluster_n: int = 1  # blocks, side by side, that share their loads of A
    cluster_k: int = 1  # blocks that divide K, and add up their sums through shared memory
    slices: int = 1  # parts of K whose sums go to a workspace, for a second launch to add up

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k


class Layout:
    """Mirrors the constants of `cuda/wgmma_pipeline.cuh`."""

    def __init__(self, config: WgmmaConfig, arithmetic: Arithmetic, a: Operand, b: Operand, out_bytes: int) -> None:
        self.config = config
        tile_m, tile_n = config.tile_m, config.tile_n
        self.warps = tile_m // 16

        # Sums that are added up step by step need a second set of registers, and a split product a third.
        self.partial_n = 0
        if arithmetic.split or arithmetic.a in dtypes.FLOAT8S:
            self.partial_n = tile_n if tile_n <= 128 else tile_n // 2
        self.sum_registers = (tile_n + self.partial_n * (1 + arithmetic.split)) // 2
        self.resident_blocks = 2 if self.sum_registers <= {64: 64, 128: 32}.get(tile_m, 0) else 1
        self.producer_warps = 4 if tile_m > 64 and self.resident_blocks == 1 else 1
        self.producer_registers, self.consumer_registers = (40, 232) if tile_m <= 128 else (32, 160)

        # Small tiles always carry the code that divides K, so that there are fewer kernels to compile.
        self.may_divide_k = config.cluster_k > 1 or tile_m * tile_n <= 128 * 128

        self.b_swizzle = STEP_BYTES if b.k_major else math.gcd(128, tile_n * arithmetic.b.itemsize)
        self.a_rows = tile_m
        if a.k_major and not arithmetic.split:
            self.a_rows = min(tile_m, ceil_div(a.lines.shape[2], 8 * config.cluster_n) * 8 * config.cluster_n)
        self.stage_bytes = (1 + arithmetic.split) * (self.a_rows + tile_n) * STEP_BYTES

        self.patch_n = math.gcd(tile_n, 64, 128 // out_bytes)
        self.patches = tile_n // self.patch_n
        self.buffer_bytes = self.warps * 16 * self.patch_n * out_bytes  # of one patch for each warp

    def stages_bytes(self, stages: int) -> int:
        """With room for the products to read past a shortened A, and for the sums that other blocks post."""
        config = self.config
        overrun = max(0, config.tile_m * STEP_BYTES - self.stage_bytes)
        letters = ceil_div(self.warps * self.patches, config.cluster_k) * (config.cluster_k - 1)
        return max(stages * self.stage_bytes + overrun, letters * 16 * self.patch_n * 4)

    def patch_buffers(self, limit: int) -> int:
        """For each warp. A small tile never has more than two, so that its depth of stages changes no code."""
        room = (limit - BARRIER_BYTES - self.stages_bytes(self.config.stages)) // self.buffer_bytes
        return max(1, min(self.patches, room, 4 if self.config.tile_m * self.config.tile_n >= 128 * 256 else 2))

    def shared_memory(self, limit: int) -> int:
        return BARRIER_BYTES + self.patch_buffers(limit) * self.buffer_bytes + self.stages_bytes(self.config.stages)

    def most_stages(self, limit: int) -> int:
        """How many stages fit in `limit` bytes beside two patch buffers for each warp."""
        room = limit - BARRIER_BYTES - min(2, self.patches) * self.buffer_bytes
        return min(MAX_STAGES, (room - max(0, self.config.tile_m * STEP_BYTES - self.stage_bytes)) // self.stage_bytes)
