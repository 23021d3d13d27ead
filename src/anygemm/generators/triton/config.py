"""The parameters of the Triton kernels, and the division of work that follows from them."""

from dataclasses import dataclass

from anygemm.core.problem import Problem
from anygemm.support.sizes import ceil_div


@dataclass(frozen=True)
class Config:
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 64
    warps: int = 4
    stages: int = 3  # tiles of A and B in flight
    split_k: int = 1
    swap: bool = False  # compute out.T = b.T @ a.T, since a tile's columns may be far fewer than its rows


@dataclass(frozen=True)
class TmaConfig(Config):
    persistent: bool = False  # one program a core, each taking tile after tile
    halves: bool = False  # store a tile in two halves, which leaves shared memory for one more stage


@dataclass(frozen=True)
class Tiling:
    """How a configuration cuts a problem. With `swap`, rows and columns are those of the transposed problem."""

    row_tiles: int
    column_tiles: int
    splits: int
    steps: int  # tiles of K in each split
    jobs: int  # tiles of the result times splits

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "Tiling":
        m, n = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
        # Each group may end in a part tile, and so may the zero rows after the last.
        row_tiles = ceil_div(m, config.tile_m) + (problem.groups.count if problem.groups else 0)
        column_tiles = ceil_div(n, config.tile_n)
        k_tiles = ceil_div(problem.k, config.tile_k)
        steps = ceil_div(k_tiles, config.split_k)
        splits = ceil_div(k_tiles, steps) if steps else 1
        return cls(row_tiles, column_tiles, splits, steps, row_tiles * column_tiles * splits * problem.batch_count)


def stores_blocks(problem: Problem, config: TmaConfig) -> bool:
    """Whether the accelerator stores the result too. The problem is as the kernel sees it, after any swap."""
    out = problem.out
    # Triton lends the store the pipeline's shared memory only if a conversion comes between them.
    has_room = config.persistent or out.dtype.itemsize < problem.accumulator.itemsize
    # The accelerator writes whole 16-byte words, even at the end of a row.
    in_words = all(width * out.dtype.itemsize % 16 == 0 for width in (problem.n, config.tile_n // 2))
    return config.split_k == 1 and has_room and in_words and out.has_aligned_rows
