"""Fits tiles and clusters to a product, so that the Hopper kernel's last wave nearly fills the GPU.

For each tile height, cluster shape and number of waves, the best width is the narrowest that needs no more waves. That
leaves some hundreds of tilings, so a rough count of cycles picks the few that the full cost model then estimates.

`ranks_down` and `ranks_across` are a cluster's thread blocks along M and along N.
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
_WIDE = (2, 2, 1), (4, 1, 1), (1, 4, 1), (4, 2, 1), (2, 4, 1)  # clusters of four or eight that share loads
_DIVIDING_K = tuple((1, 1, parts) for parts in (2, 3, 4, 6, 8))
# Wider tiles step by 16 columns. Stepping them by 8 gains 0.1% on average, for a quarter more kernels to compile.
_WIDEST_FINE_TILE = 128
_DEEP_STEPS = 48  # empirical: from this many steps of K, split-K may repay the cost of its second launch


class _Tiling(NamedTuple):
    rough_cycles: float
    tile_m: int
    tile_n: int
    cluster: _Cluster
    split_k: int = 1


def fitted_tiles(device: CudaDevice, orientations: Sequence[Inputs]) -> Iterator[WgmmaConfig]:
    """Yields configurations whose stages are still to be chosen.

    `orientations` holds the problem as it is and, if A and B may be swapped, the swapped problem.
    """
    # The rough count ranks well only among tilings of one kind, so the best few of each kind are kept. A kind is a
    # generator of tilings, its cluster shapes, and the number to keep.
    kinds = [
        (_one_launch, _ALONE, 6),
        (_one_launch, _PAIRS, 6),
        (_one_launch, _WIDE, 12),
        (_one_launch, _DIVIDING_K, 8),
    ]
    kinds += [(_split_k, _ALONE, 4), (_split_k, _PAIRS + _WIDE, 6)]
    for tilings_of, clusters, kept in kinds:
        tilings = {
            (tiling, bool(swap))
            for (swap, inputs), cluster in itertools.product(enumerate(orientations), clusters)
            for tiling in tilings_of(inputs, cluster, usable_cores(device, math.prod(cluster)) // math.prod(cluster))
        }
        for (_, tile_m, tile_n, cluster, split_k), swap in heapq.nsmallest(kept, tilings):
            yield WgmmaConfig(tile_m, tile_n, 0, *cluster, split_k, swap)


def _heights(inputs: Inputs, ranks_down: int) -> Iterator[tuple[int, int]]:
    """Yields each tile_m that leaves no warpgroup or thread block idle, with its rows of jobs in the whole batch."""
    problem = inputs.problem
    for tile_m in TILE_HEIGHTS:
        if problem.m > max(tile_m - 64, tile_m * (ranks_down - 1)):
            yield tile_m, problem.batch_count * ceil_div(problem.m, tile_m * ranks_down)


def _one_launch(inputs: Inputs, cluster: _Cluster, clusters_in_wave: int) -> Iterator[_Tiling]:
    """Yields the tilings without split-K, for one shape of cluster."""
    problem, (ranks_down, ranks_across, parts) = inputs.problem, cluster
    n, steps = problem.n, inputs.arithmetic.steps(problem.k)
    if not clusters_in_wave or (parts > 1 and (2 * parts > steps or problem.batch_invariant)):
        return
    for tile_m, down in _heights(inputs, ranks_down):
        widths = tile_widths(inputs, tile_m)
        fewest_waves = ceil_div(down * ceil_div(n, widths[-1] * ranks_across), clusters_in_wave)
        # The three smallest numbers of waves are tried. Clusters that divide K must fit in one wave.
        for waves in range(fewest_waves, 2 if parts > 1 else fewest_waves + 3):
            narrowest = ceil_div(n, waves * clusters_in_wave // down * ranks_across)
            # Rounder widths keep the stores, and the loads of a row-major B, on whole sectors and cache lines.
            finest = widths.step if narrowest <= _WIDEST_FINE_TILE else 16
            for tile_n in {round_up(narrowest, unit) for unit in (finest, 16, 64)}:
                if tile_n in widths and n > tile_n * (ranks_across - 1):
                    own_waves = ceil_div(down * ceil_div(n, tile_n * ranks_across), clusters_in_wave)
                    cycles = _rough_cycles(inputs, tile_m, tile_n, cluster, own_waves, ceil_div(steps, parts))
                    yield _Tiling(cycles, tile_m, tile_n, cluster)


def _split_k(inputs: Inputs, cluster: _Cluster, clusters_in_wave: int) -> Iterator[_Tiling]:
    """Yields the tilings for a small result with a deep K, which is cut into as many slices as fill one wave."""
    problem, (ranks_down, ranks_across, _) = inputs.problem, cluster
    n, steps = problem.n, inputs.arithmetic.steps(problem.k)
    if steps < _DEEP_STEPS or problem.batch_invariant:
        return
    for (tile_m, down), widest in itertools.product(_heights(inputs, ranks_down), (64, 128, 192, 256)):
        across = ceil_div(n, widest * ranks_across)
        tile_n, split_k = round_up(ceil_div(n, across * ranks_across), 16), clusters_in_wave // (down * across)
        if split_k > 1 and tile_n in tile_widths(inputs, tile_m) and n > tile_n * (ranks_across - 1):
            slice_steps = max(2, ceil_div(steps, split_k))
            # The last term stands for storing the partial sums and adding them up.
            cycles = _rough_cycles(inputs, tile_m, tile_n, cluster, 1, slice_steps) + tile_m * tile_n / 4
            yield _Tiling(cycles, tile_m, tile_n, cluster, ceil_div(steps, slice_steps))


def _rough_cycles(inputs: Inputs, tile_m: int, tile_n: int, cluster: _Cluster, waves: int, steps: int) -> float:
    """Returns a rough count of the kernel's cycles, good only for ranking. Its constants are empirical.

    A step lasts about as long as the slowest of three things: its products, the arrival of all its rows in shared
    memory, and the fetching of this thread block's share of those rows.
    """
    a, b, area = inputs.a, inputs.b, tile_m * tile_n
    a_rows = min(tile_m, inputs.problem.m) if a.k_major else tile_m
    b_rows = tile_n if b.k_major else round_up(tile_n, 64)
    # The cycles to fetch one row. TMA is slow on rows that start within a 32-byte sector.
    a_cycles = 3.5 if a.alignment < 32 else 1.5
    b_cycles = 3.5 if b.alignment < 32 or not (b.k_major or tile_n % 16 == 0) else 1.5
    fetching = a_rows * a_cycles / cluster[1] + b_rows * b_cycles / cluster[0]
    # The 3-norm is a smooth maximum of those three times and a floor of 100 cycles.
    step = ((area / 32) ** 3 + (1.2 * (a_rows + b_rows)) ** 3 + fetching**3 + 100**3) ** (1 / 3)
    # Each tile adds a cost for storing and starting. The last store is not hidden, and costs more if a cluster divides
    # K.
    return waves * (steps * step + area / 40 + 200) + area / 20 * (1 + 3 * (cluster[2] > 1))
