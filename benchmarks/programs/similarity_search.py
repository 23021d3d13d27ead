"""Finds the nearest stored embedding for batches of noisy queries, in float16."""

import numpy as np

rng = np.random.default_rng(0)
stored = rng.standard_normal((20_000, 384), np.float32)
stored = (stored / np.linalg.norm(stored, axis=1, keepdims=True)).astype(np.float16)

found = 0
for _ in range(4):
    wanted = rng.integers(len(stored), size=100)
    queries = (stored[wanted] + 0.1 * rng.standard_normal((100, 384))).astype(np.float16)
    found += np.sum(np.argmax(queries @ stored.T, axis=1) == wanted)
print(found)
