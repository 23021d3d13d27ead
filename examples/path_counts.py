"""Counts the walks of a given length between all pairs of a graph's nodes, exactly, with int64 products."""

import numpy as np

import anygemm as ag


def count_walks(adjacency, length):
    """The adjacency matrix to the power of `length`, by squaring. Exact while every count is below 2**63."""
    counts, power = np.eye(len(adjacency), dtype=np.int64), adjacency.astype(np.int64)
    while length:
        if length % 2:
            counts = ag.matmul(counts, power)
        power, length = ag.matmul(power, power), length // 2
    return counts


def grid(side):
    """Each node of a square grid has an edge to the right and one downwards."""
    step, stay = np.eye(side, k=1, dtype=np.int8), np.eye(side, dtype=np.int8)
    return np.kron(step, stay) + np.kron(stay, step)


if __name__ == "__main__":
    side = 32  # the answer is the binomial coefficient C(62, 31), which float64 cannot hold
    print("paths from corner to corner:", count_walks(grid(side), 2 * (side - 1))[0, -1])
