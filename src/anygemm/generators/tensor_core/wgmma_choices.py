"""Which configurations of the Hopper kernel are worth an estimate.

Stages and clusters are run-time values, but each tile is a kernel to compile. So for given weights, whatever M is,
there are eight common tiles and at most four more that suit N and K.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.wgmma_layout import Inputs, Layout, WgmmaConfig, half_of, inputs_of, may_alternate
from anygemm.problem.problem import Problem
from anygemm.problem.sizes import ceil_div, power_of_two_above

_COMMON_TILES = ((64, 32), (64, 64), (64, 128), (128, 64), (128, 128), (192, 128), (192, 192), (128, 256))
_DEEP_STEPS = 112  # from here on a cluster's eight blocks may be too few to divide K


def choices(device: CudaDevice, problem: Problem, common_only: bool = False) -> Iterator[WgmmaConfig]:
    """Some may be too large for the types; the family leaves those out."""
    if problem.b.coded:
        yield from (each for each in _decoding_choices(device, inputs_of(problem, True)) if each.stages > 2)
        return
    plain = inputs_of(problem, False)
    if problem.out.reduction:
        yield from _reducing_choices(device, plain)
        return
    may_swap = plain.stores_by_tma and not problem.groups
    # Only A can be read across K as tf32, so a swap may save a copy of B.
    swap = may_swap and plain.arithmetic.is_tf32 and inputs_of(problem, True).staging_bytes < plain.staging_bytes
    tiles = [(*tile, swap) for tile in _COMMON_TILES]
    if may_swap and not swap and problem.m <= 32 and not plain.a.k_major:  # TMA is slow on rows this short
        tiles.append((64, 16 if problem.m <= 16 else 32, True))

    steps = plain.arithmetic.steps(problem.k)
    is_deep = steps >= _DEEP_STEPS and problem.n <= 1024
    is_spare = not common_only and not plain.staging_bytes  # a copy is a kernel too
    if problem.n <= 32 and not common_only:
        tiles += [(64, 16, False), (128, 16 if problem.n <= 16 else 32, False)]
    elif is_spare and not is_deep:
        tiles += _odd_tiles(plain, may_swap)[: 3 - (plain.epilogue_cost > 0)]

    for tile_m, tile_n, swapped in tiles:
        inputs = inputs_of(problem, swapped)
        if _suits(device, inputs.problem, tile_m, tile_n):
            divides = tile_m * tile_n <= 128 * 128 or (tile_m + tile_n == 384 and is_spare and steps < 4 * _DEEP_STEPS)
            yield from _with_clusters(device, inputs, WgmmaConfig(tile_m, tile_n, 0, swap=swapped), divides)
    has_waves = min(problem.m, problem.n) > 128 and _count(problem, 128, 192) > device.cores
    if plain.epilogue_cost and may_alternate(plain) and has_waves and not common_only:
        # A lane holds two rows and many columns, so an operand such as a bias costs least along the kernel's rows.
        swap = may_swap and bool(problem.operands) and not any(each.strides[2] for each in problem.operands)
        outline = WgmmaConfig(128, 192, 0, swap=swap, alternate=True)
        yield from _with_clusters(device, inputs_of(problem, swap), outline, divides=False)
    if is_deep and not common_only:
        small = (64, 16 if problem.n <= 16 else 32 if problem.n <= 32 else 64)
        for tile_m, tile_n in [small] + [(128, 256)] * (steps >= 4 * _DEEP_STEPS and min(problem.m, problem.n) > 128):
            if (slices := device.cores // _count(problem, tile_m, tile_n)) > 1:
                outline = WgmmaConfig(tile_m, tile_n, 0, slices=ceil_div(steps, max(2, ceil_div(steps, slices))))
                yield from _with_stages(device, plain, outline)


def _reducing_choices(device: CudaDevice, inputs: Inputs) -> Iterator[WgmmaConfig]:
    problem = inputs.problem
    for tile_m, tile_n in ((64, 32), (64, 64), (64, 128), (64, 256), (128, 64), (128, 128), (128, 256)):
        if tile_m == 64 or problem.m > 64:
            yield from _with_clusters(device, inputs, WgmmaConfig(tile_m, tile_n, 0), divides=False)


def _decoding_choices(device: CudaDevice, inputs: Inputs) -> Iterator[WgmmaConfig]:
    """The weights are the kernel's A, as only that can come from registers."""
    rows, steps = inputs.problem.n, inputs.arithmetic.steps(inputs.problem.k)
    widths = [max(power_of_two_above(rows), 16)] if rows <= 64 else [64, 128] + [256] * (rows > 128)
    for tile_m, tile_n in itertools.product((64, 128, 192), widths):
        tile, count = WgmmaConfig(tile_m, tile_n, 0, swap=True), _count(inputs.problem, tile_m, tile_n)
        for parts in (1, 2, 3, 4, 6, 8):
            if parts == 1 or (count * parts <= 2 * device.cores and 2 * parts <= steps):
                is_alone = parts == 1 or count * parts <= device.cores
                yield from _with_stages(device, inputs, replace(tile, cluster_k=parts), is_alone, paired=True)


def _count(problem: Problem, tile_m: int, tile_n: int) -> int:
    down = max(ceil_div(problem.m, tile_m), min(problem.groups.count, problem.m) if problem.groups else 0)
    return problem.batch_count * down * ceil_div(problem.n, tile_n)


def _odd_tiles(inputs: Inputs, may_swap: bool) -> list[tuple[int, int, bool]]:
    """Widths that fill a wave where the common ones do not. They load well only from a K-major operand."""
    swap = not inputs.b.k_major
    if swap and not (may_swap and inputs.a.k_major):
        return [(128, 192, False)]
    return [(128, width, swap) for width in (96, 160, 224)]


def _suits(device: CudaDevice, problem: Problem, tile_m: int, tile_n: int) -> bool:
    """Leaves out tiles that are mostly padding, and small ones where large ones would fill the device twice over."""
    if (tile_m > 64 and problem.m <= tile_m - 64) or (tile_n > 32 and tile_n >= 2 * problem.n):
        return False
    if problem.groups or tile_m * tile_n >= 128 * 128:
        return True
    larger = (2 * tile_m, tile_n) if tile_m == 64 and problem.m > 64 else (tile_m, 2 * tile_n)
    return problem.n <= tile_n or tile_n == 128 or _count(problem, *larger) < 2 * device.cores


def _with_clusters(device: CudaDevice, inputs: Inputs, tile: WgmmaConfig, divides: bool) -> Iterator[WgmmaConfig]:
    problem = inputs.problem
    count, steps = _count(problem, tile.tile_m, tile.tile_n), inputs.arithmetic.steps(problem.k)
    yield from _with_stages(device, inputs, tile, alone=steps > 4 and count <= device.cores, paired=True)
    if steps > 4 and 2 * count > device.cores:
        # Sharing the longer operand saves the most, unless tiles are wide enough to make B's loads the larger ones, or
        # do not come in pairs that way.
        down, across = ceil_div(problem.m, tile.tile_m), ceil_div(problem.n, tile.tile_n)
        shares_b = tile.tile_n == 256 or problem.n > problem.m
        if down > 1 and not problem.groups and (shares_b or across % 2):
            yield from _with_stages(device, inputs, replace(tile, cluster_m=2))
        if across > 1 and (not shares_b or down % 2 or problem.groups):
            yield from _with_stages(device, inputs, replace(tile, cluster_n=2))
        # Clusters of four leave some multiprocessors unused, which costs nothing if one wave does not need them.
        for ranks_down, ranks_across in () if problem.groups or steps < 16 else ((2, 2), (4, 1), (1, 4)):
            clusters = problem.batch_count * ceil_div(down, ranks_down) * ceil_div(across, ranks_across)
            if 4 * clusters <= device.cores:
                yield from _with_stages(device, inputs, replace(tile, cluster_m=ranks_down, cluster_n=ranks_across))
    if divides and not problem.batch_invariant and not problem.groups:
        fitting = [parts for parts in (2, 3, 4, 6, 8) if count * parts <= device.cores and 2 * parts <= steps]
        for parts in fitting[-2:]:
            divided = replace(tile, cluster_k=parts)
            yield from _with_stages(device, inputs, divided, alone=steps > 6 * parts, paired=True)


def _with_stages(
    device: CudaDevice, inputs: Inputs, outline: WgmmaConfig, alone: bool = True, paired: bool = False
) -> Iterator[WgmmaConfig]:
    """With the stages that fill a multiprocessor `alone`, or that leave room for a second block if one can be there."""
    layout = Layout(outline, inputs)
    half = layout.most_stages(half_of(device)) if paired and layout.resident_blocks == 2 else 0
    if half >= 3:
        yield replace(outline, stages=half)
    if alone or half < 3:
        yield replace(outline, stages=layout.most_stages(device.shared_memory))
