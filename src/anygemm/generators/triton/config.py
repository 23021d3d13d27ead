"""This module defines the parameters of the Triton kernels, and the division of work that follows from them."""

from dataclasses import dataclass

from anygemm.core.problem import Problem
from anygemm.support.sizes import ceil_div


@dataclass(frozen=True)
class Config:
    """The parameters of the pointer kernel, all of which the TMA kernel has too."""

    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 64
    warps: int = 4
    stages: int = 3  # the depth of the load pipeline: how many tiles of A, and of B, are in flight
    split_k: int = 1
    # Compute out.T = b.T @ a.T. This suits a small M, since a fast tile may have far fewer columns than rows.
    swap: bool = False


@dataclass(frozen=True)
class TmaConfig(Config):
    persistent: bool = False  # launch one program for each core, and let each program loop over jobs
    halves: bool = False  # store a tile's left and right halves in turn, which leaves shared memory for one more stage


@dataclass(frozen=True)
class Tiling:
    """How a configuration cuts a problem into jobs. With `swap`, rows and columns are the transposed problem's."""

    row_tiles: int
    column_tiles: int
    splits: int  # the parts of K: `split_k`, less any that would be empty
    steps: int  # the trips of the main loop in each split, each of which covers tile_k of K
    jobs: int  # the tiles of the result, over the whole batch, times the splits

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "Tiling":
        m, n = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
        # In a grouped product each group's rows start on a new tile, so each end of a group may add one tile.
        row_tiles = ceil_div(m, config.tile_m) + (problem.groups.count if problem.groups else 0)
        column_tiles = ceil_div(n, config.tile_n)
        k_tiles = ceil_div(problem.k, config.tile_k)
        steps = ceil_div(k_tiles, config.split_k)
        splits = ceil_div(k_tiles, steps) if steps else 1
        return cls(row_tiles, column_tiles, splits, steps, row_tiles * column_tiles * splits * problem.batch_count)


def stores_by_tma(problem: Problem, config: TmaConfig) -> bool:
    """Whether the TMA kernel stores the result by TMA too. Pass the problem as the kernel sees it, after any swap."""
    out = problem.out
    # A TMA store goes through shared memory. Triton reuses the load pipeline's buffers for it only if the sums are
    # first converted to another type. A persistent kernel is allowed a separate buffer (see `cost.shared_memory`).
    has_room = config.persistent or out.dtype.itemsize < problem.accumulator.itemsize
    # TMA writes whole 16-byte words, even at the end of a row.
    in_words = all(width * out.dtype.itemsize % 16 == 0 for width in (problem.n, config.tile_n // 2))
    return config.split_k == 1 and has_room and in_words and out.has_aligned_rows
