"""Which configurations of the Hopper kernel are worth a look, and how long each would take."""

from collections.abc import Iterator

from anygemm.kernels.gpu import CudaDevice
from anygemm.kernels.tensor_core.operands import STEP_BYTES, Arithmetic, Operand
from anygemm.kernels.tensor_core.source import ceil_div
from anygemm.kernels.tensor_core.wgmma_layout import Layout, WgmmaConfig
from anygemm.problem.problem import Problem

TILES = ((64, 16), (64, 32), (64, 64), (64, 128), (128, 64), (128, 128), (128, 192), (128, 256))


def candidates(device: CudaDevice, problem: Problem, arithmetic: Arithmetic) -> Iterator[tuple[WgmmaConfig, int]]:
    """Configurations without their stages, each with the shared memory that it may fill."""
    for tile_m, tile_n in TILES:
        tiles = problem.batch_count * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
        yield WgmmaConfig(tile_m, tile_n, 0), device.shared_memory
        if problem.m > tile_m and tiles > device.cores:
            yield WgmmaConfig(tile_m, tile_n, 0, cluster_m=2), device.shared_memory
        for parts in (2, 4, 8):
            if tiles * parts <= device.cores:
                yield WgmmaConfig(tile_m, tile_n, 0, cluster_k=parts), device.shared_memory
        if tiles * 16 <= device.cores:
            yield WgmmaConfig(tile_m, tile_n, 0, slices=device.cores // tiles), device.shared_memory


def seconds(
    device: CudaDevice, problem: Problem, arithmetic: Arithmetic, a: Operand, b: Operand, layout: Layout
) -> float:
    config = layout.config
    parts = config.cluster_k * config.slices
    blocks = problem.batch_count * ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n) * parts
    step = max(config.tile_m * config.tile_n / 32 * (1 + 2 * arithmetic.split), layout.stage_bytes / 36, STEP_BYTES)
    cycles = ceil_div(blocks, device.cores) * (ceil_div(arithmetic.steps(problem.k), parts) * step + 1000)
    memory = (a.count + b.count) * arithmetic.a.itemsize / device.bandwidth
    extra = (config.cluster_k > 1) * 1e-6 + (config.slices > 1) * 2e-6 + (a.staging_bytes + b.staging_bytes) / 2.5e12
    return 2e-6 + extra + max(cycles / 1.6e9, memory) * (0.99 if config.cluster_m > 1 else 1)
