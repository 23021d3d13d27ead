"""Counts the closed walks of each length in a random graph."""

import numpy as np

nodes = 1200
upper = np.triu(np.random.default_rng(0).random((nodes, nodes)) < 0.01, 1)
adjacency = (upper | upper.T).astype(np.int64)

walks = adjacency
for length in range(2, 9):
    walks = walks @ adjacency
    print(length, np.trace(walks))
