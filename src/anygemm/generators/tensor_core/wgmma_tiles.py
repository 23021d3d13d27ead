"""Fits tiles and clusters to a product, so that the Hopper kernel's last wave nearly fills the GPU.

For each height of tile and shape of cluster, the best width is the narrowest that needs no more waves. That leaves
some hundreds of tilings, so a rough count of cycles picks the few that are worth an estimate.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygemm.generators.gpu import CudaDevice
from anygemm.generators.tensor_core.wgmma_cost import usable_cores
from anygemm.generators.tensor_core.wgmma_layout import TILE_HEIGHTS, Inputs, WgmmaConfig, tile_widths
from anygemm.support.sizes import ceil_div, round_up

_Cluster = tuple[int, int, int]  # cluster_m, cluster_n and cluster_k
_ALONE = ((1, 1, 1),)
_PAIRS = (2, 1, 1), (1, 2, 1)
_WIDE = (2, 2, 1), (4, 1, 1), (1, 4, 1), (4, 2, 1), (2, 4, 1)
_DIVIDING_K = tuple((1, 1, parts) for parts in (2, 3, 4, 6, 8))
_WIDEST_FINE_TILE = 128  # beyond it, steps of 8 gain 0.1% on average, for a quarter more kernels to compile
_DEEP_STEPS = 48  # from here on a second launch to add up slices of K may repay its cost


class _Tiling(NamedTuple):
    rough_cycles: float
    tile_m: int
    tile_n: int
    cluster: _Cluster
    split_k: int = 1


def fitted_tiles(device: CudaDevice, orientations: Sequence[Inputs]) -> Iterator[WgmmaConfig]:
    """Configurations whose stages are still to be chosen. The second of the `orientations`, if any, is swapped."""
    # The rough count ranks well only among tilings of one kind, so a few are kept of each.
    kinds = [(_whole, _ALONE, 6), (_whole, _PAIRS, 6), (_whole, _WIDE, 12), (_whole, _DIVIDING_K, 8)]
    kinds += [(_sliced, _ALONE, 4), (_sliced, _PAIRS + _WIDE, 6)]
    for tilings_of, clusters, kept in kinds:
        tilings = {
            (tiling, bool(swap))
            for (swap, inputs), cluster in itertools.product(enumerate(orientations), clusters)
            for tiling in tilings_of(inputs, cluster, usable_cores(device, math.prod(cluster)) // math.prod(cluster))
        }
        for (_, tile_m, tile_n, cluster, split_k), swap in heapq.nsmallest(kept, tilings):
            yield WgmmaConfig(tile_m, tile_n, 0, *cluster, split_k, swap)


def _heights(inputs: Inputs, ranks_down: int) -> Iterator[tuple[int, int]]:
    """Each tile_m with which no warpgroup or block would idle, and the rows of jobs in the whole batch."""
    problem = inputs.problem
    for tile_m in TILE_HEIGHTS:
        if problem.m > max(tile_m - 64, tile_m * (ranks_down - 1)):
            yield tile_m, problem.batch_count * ceil_div(problem.m, tile_m * ranks_down)


def _whole(inputs: Inputs, cluster: _Cluster, clusters_in_wave: int) -> Iterator[_Tiling]:
    """The tilings that need no second launch."""
    problem, (ranks_down, ranks_across, parts) = inputs.problem, cluster
    n, steps = problem.n, inputs.arithmetic.steps(problem.k)
    if not clusters_in_wave or (parts > 1 and (2 * parts > steps or problem.batch_invariant)):
        return
    for tile_m, down in _heights(inputs, ranks_down):
        widths = tile_widths(inputs, tile_m)
        fewest_waves = ceil_div(down * ceil_div(n, widths[-1] * ranks_across), clusters_in_wave)
        for waves in range(fewest_waves, 2 if parts > 1 else fewest_waves + 3):
            narrowest = ceil_div(n, waves * clusters_in_wave // down * ranks_across)
            # Rounder widths keep the stores, and the loads of a B with contiguous rows, on whole sectors and lines.
            finest = widths.step if narrowest <= _WIDEST_FINE_TILE else 16
            for tile_n in {round_up(narrowest, unit) for unit in (finest, 16, 64)}:
                if tile_n in widths and n > tile_n * (ranks_across - 1):
                    own_waves = ceil_div(down * ceil_div(n, tile_n * ranks_across), clusters_in_wave)
                    cycles = _rough_cycles(inputs, tile_m, tile_n, cluster, own_waves, ceil_div(steps, parts))
                    yield _Tiling(cycles, tile_m, tile_n, cluster)


def _sliced(inputs: Inputs, cluster: _Cluster, clusters_in_wave: int) -> Iterator[_Tiling]:
    """The tilings of a small result with a deep K, which is cut into as many slices as fill one wave."""
    problem, (ranks_down, ranks_across, _) = inputs.problem, cluster
    n, steps = problem.n, inputs.arithmetic.steps(problem.k)
    if steps < _DEEP_STEPS or problem.batch_invariant:
        return
    for (tile_m, down), widest in itertools.product(_heights(inputs, ranks_down), (64, 128, 192, 256)):
        across = ceil_div(n, widest * ranks_across)
        tile_n, split_k = round_up(ceil_div(n, across * ranks_across), 16), clusters_in_wave // (down * across)
        if split_k > 1 and tile_n in tile_widths(inputs, tile_m) and n > tile_n * (ranks_across - 1):
            slice_steps = max(2, ceil_div(steps, split_k))
            cycles = _rough_cycles(inputs, tile_m, tile_n, cluster, 1, slice_steps) + tile_m * tile_n / 4
            yield _Tiling(cycles, tile_m, tile_n, cluster, ceil_div(steps, slice_steps))


def _rough_cycles(inputs: Inputs, tile_m: int, tile_n: int, cluster: _Cluster, waves: int, steps: int) -> float:
    """A step lasts as long as its products, or the landing of its rows, or the fetching of this block's share."""
    a, b, area = inputs.a, inputs.b, tile_m * tile_n
    a_rows = min(tile_m, inputs.problem.m) if a.k_major else tile_m
    b_rows = tile_n if b.k_major else round_up(tile_n, 64)
    a_cycles = 3.5 if a.alignment < 32 else 1.5  # for each row: TMA is slow on those that start within a sector
    b_cycles = 3.5 if b.alignment < 32 or not (b.k_major or tile_n % 16 == 0) else 1.5
    fetching = a_rows * a_cycles / cluster[1] + b_rows * b_cycles / cluster[0]
    step = ((area / 32) ** 3 + (1.2 * (a_rows + b_rows)) ** 3 + fetching**3 + 100**3) ** (1 / 3)
    return waves * (steps * step + area / 40 + 200) + area / 20 * (1 + 3 * (cluster[2] > 1))
