"""Finds the shortest paths between all pairs of a graph's nodes, by squaring its matrix of lengths in min-plus."""

import numpy as np

import anygemm as ag


def shortest_paths(lengths):
    """`lengths[i, j]` is the length of the edge from i to j, or infinity. No cycle may have a negative length."""
    paths = lengths.copy()
    np.fill_diagonal(paths, 0)
    for _ in range(max(len(paths) - 2, 0).bit_length()):  # each product doubles the edges that a path may have
        paths = ag.matmul(paths, paths, semiring="min-plus")
    return paths


def grid(side):
    """Each node of a square grid has an edge of length 1 to each of its neighbours."""
    rows, columns = np.divmod(np.arange(side * side), side)
    steps = abs(rows[:, None] - rows) + abs(columns[:, None] - columns)
    return np.where(steps == 1, np.float32(1), np.float32(np.inf))


if __name__ == "__main__":
    print("the shortest path from corner to corner:", shortest_paths(grid(32))[0, -1])
