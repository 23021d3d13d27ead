"""Runs k-means by hand, with a loop over `cdist`."""

import numpy as np
from scipy.spatial.distance import cdist

points = np.random.default_rng(0).standard_normal((20_000, 128))
centres = points[:200]

for _ in range(60):
    distances = cdist(points, centres)
    labels = distances.argmin(axis=1)
    centres = np.array([points[labels == label].mean(axis=0) for label in range(len(centres))])
print(distances.min(axis=1).mean())
