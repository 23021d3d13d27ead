"""Counts the triangles of many random graphs, in joblib's workers."""

import numpy as np
from joblib import Parallel, delayed


def triangles(seed):
    edges = np.triu(np.random.default_rng(seed).random((1000, 1000)) < 0.1, 1).astype(np.int64)
    edges += edges.T
    return (edges @ edges * edges).sum() // 6


print(*Parallel(n_jobs=-1)(delayed(triangles)(seed) for seed in range(48)))
