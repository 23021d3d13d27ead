"""Lists the configurations of the Hopper kernel that the cost model compares for a product.

An *outline* is a configuration whose `stages` is still 0. `_with_stages` completes it. The thresholds in this module
are empirical: they only limit which candidates are estimated.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from anygemm.core.problem import Problem
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.schedule import tile_grid
from anygemm.generators.tensor_core.wgmma_cost import usable_cores
from anygemm.generators.tensor_core.wgmma_layout import (
    Inputs,
    Layout,
    WgmmaConfig,
    inputs_of,
    may_alternate,
    shared_memory_per_block,
)
from anygemm.generators.tensor_core.wgmma_tiles import fitted_tiles
from anygemm.support.sizes import ceil_div, power_of_two_above

_COMMON_TILES = ((64, 32), (64, 64), (64, 128), (128, 64), (128, 128), (192, 128), (192, 192), (128, 256))
# The tiles for a reduced result. Its segments are a power of two wide, and a tile must hold whole ones.
_REDUCING_TILES = ((64, 32), (64, 64), (64, 128), (64, 256), (128, 64), (128, 128), (128, 256))
_GROUP_WIDTHS = (8, 16, 24, 32, 40, 48, 64, 96, 128, 192, 256)  # for the rows of a quantised expert
_SHALLOW_STEPS = 8  # up to this many steps of K, the stores may be the bottleneck
# The most steps of K for each operation of the epilogue. With more, a larger tile gains more than a hidden epilogue.
_ALTERNATING_STEPS = 6
_USEFUL_STAGES = 16  # no candidate gets more stages than this


def needs_swap(problem: Problem) -> bool:
    """Whether the weights must be the kernel's A: to be decoded, gated from two arrays, or met by normalised rows."""
    return bool(problem.b.coded or problem.norm or (problem.b_parts and problem.out.gate))


def choices(device: CudaDevice, problem: Problem) -> Iterator[WgmmaConfig]:
    """Yields the candidate configurations. Some may be too large for the types, and the family leaves those out."""
    if needs_swap(problem):
        yield from _swapped_choices(device, inputs_of(problem, True))
        return
    plain = inputs_of(problem, False)
    may_swap = plain.stores_by_tma and not problem.groups
    if problem.out.reduction or problem.groups or problem.is_symmetric or problem.b_parts or problem.records:
        yield from common_choices(device, problem)
    if not (problem.out.reduction or problem.groups):
        orientations = [plain, inputs_of(problem, True)] if may_swap else [plain]
        for outline in fitted_tiles(device, orientations):
            inputs = orientations[outline.swap]
            yield from _with_stages(device, inputs, outline)
            if _may_gain_by_whole_rows(inputs, outline):
                yield from _with_stages(device, inputs, replace(outline, whole_rows=True))
    # `alternate` can hide an epilogue only if thread blocks have several tiles each.
    has_waves = min(problem.m, problem.n) > 128 and _count(problem, 128, 192) > device.cores
    has_slow_epilogue = plain.arithmetic.steps(problem.k) <= _ALTERNATING_STEPS * plain.epilogue_cost
    if has_slow_epilogue and may_alternate(plain) and has_waves and not problem.out.reduction:
        # A lane holds two rows and many columns, so an operand such as a bias costs least if it varies only from row to
        # row of the kernel's tile. Swapping makes that true of operands that vary only from column to column.
        swap = may_swap and bool(problem.operands) and not problem.records
        swap = swap and not any(each.strides[2] for each in problem.operands)
        for tile_n in (128, 192):
            yield from _with_pairs(
                device, inputs_of(problem, swap), WgmmaConfig(128, tile_n, 0, swap=swap, alternate=True)
            )


def common_choices(device: CudaDevice, problem: Problem) -> Iterator[WgmmaConfig]:
    """Yields a few standard tiles, for the cases that fitted tiles may not suit.

    These are grouped products, symmetric or reduced results, weights in several arrays, and the tails
    that `wgmma_tail.py` cuts off.
    """
    inputs = inputs_of(problem, False)
    for tile_m, tile_n in _REDUCING_TILES if problem.out.reduction else _COMMON_TILES:
        is_mostly_padding = problem.m <= tile_m - 64 or (
            tile_n > 32 and tile_n >= 2 * problem.n and not problem.out.reduction
        )
        if not is_mostly_padding:
            yield from _with_pairs(device, inputs, WgmmaConfig(tile_m, tile_n, 0))


def _may_gain_by_whole_rows(inputs: Inputs, outline: WgmmaConfig) -> bool:
    """Whether the stores may be the bottleneck, and neighbouring patches of a row would share cache lines."""
    problem, out = inputs.problem, inputs.problem.out
    if outline.swap or outline.cluster_k * outline.split_k > 1 or problem.is_symmetric or not out.row_major:
        return False
    is_shallow = inputs.arithmetic.steps(problem.k) <= _SHALLOW_STEPS
    return is_shallow and outline.tile_n * out.dtype.itemsize > 128 and out.strides[2] % 128 > 0


def _swapped_choices(device: CudaDevice, inputs: Inputs) -> Iterator[WgmmaConfig]:
    """Yields the candidates for a problem that `needs_swap`.

    Quantised weights are decoded into registers, and wgmma takes only A from registers. `inputs` is the swapped
    problem, whose N counts the rows of the caller's A.
    """
    rows, steps = inputs.problem.n, inputs.arithmetic.steps(inputs.problem.k)
    widths = [max(power_of_two_above(rows), 8)] if rows <= 64 else [64, 128] + [256] * (rows > 128)
    widths += [192] * inputs.rounds_rows
    if groups := inputs.problem.groups:  # tiles of about the rows of an average group, or of a large one
        mean = rows / groups.count
        widths = [width for width in _GROUP_WIDTHS if min(mean / 2, 128) <= width <= max(3 * mean, 8)]
    for tile_m, tile_n in itertools.product((64, 128, 192), widths):
        tile, count = WgmmaConfig(tile_m, tile_n, 0, swap=True), _count(inputs.problem, tile_m, tile_n)
        places = max(2, Layout(tile, inputs).resident_blocks) * device.cores
        for parts in (1, 2, 3, 4, 6, 8):
            # A cluster divides K only if all the thread blocks fit on the GPU at once, and each gets two steps.
            if parts == 1 or (count * parts <= places and 2 * parts <= steps):
                yield from _with_stages(device, inputs, replace(tile, cluster_k=parts))


def _count(problem: Problem, tile_m: int, tile_n: int) -> int:
    """Returns the number of tiles in the whole batch, or the number to expect in all the groups."""
    down, across = tile_grid(problem, tile_m, tile_n)
    return math.ceil(problem.batch_count * down * across)


def _with_pairs(device: CudaDevice, inputs: Inputs, tile: WgmmaConfig) -> Iterator[WgmmaConfig]:
    """Yields the tile with no cluster, and in clusters of two that share their loads."""
    problem = inputs.problem
    yield from _with_stages(device, inputs, tile)
    # Clusters are tried only if K is not very short and the tiles occupy more than half of the SMs.
    if inputs.arithmetic.steps(problem.k) > 4 and 2 * _count(problem, tile.tile_m, tile.tile_n) > device.cores:
        if problem.m > tile.tile_m and not problem.groups:
            yield from _with_stages(device, inputs, replace(tile, cluster_m=2))
        if problem.n > tile.tile_n:
            yield from _with_stages(device, inputs, replace(tile, cluster_n=2))


def _with_stages(device: CudaDevice, inputs: Inputs, outline: WgmmaConfig) -> Iterator[WgmmaConfig]:
    """Yields the outline with as many stages as fill an SM's shared memory.

    If there are more thread blocks than SMs, it also yields the outline with few enough stages for two or four blocks
    to share an SM, provided that their registers fit and each keeps three stages.
    """
    layout = Layout(outline, inputs)
    blocks = _count(inputs.problem, layout.height, layout.width) * outline.cluster * outline.split_k
    steps = ceil_div(inputs.arithmetic.steps(inputs.problem.k), outline.cluster_k * outline.split_k)
    for blocks_per_sm in (1, 2, 4)[: layout.resident_blocks.bit_length()]:
        stages = min(layout.most_stages(shared_memory_per_block(device, blocks_per_sm)), _USEFUL_STAGES)
        is_one_wave = blocks <= blocks_per_sm * usable_cores(device, outline.cluster, blocks_per_sm)
        if blocks_per_sm == 1 or stages >= 3:
            # In a single wave each thread block has one tile, so it has no use for more stages than steps.
            yield replace(outline, stages=max(2, min(stages, steps) if is_one_wave else stages))
        if is_one_wave:
            return
