"""Clusters samples of gene expression hierarchically."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist

rng = np.random.default_rng(0)
samples = rng.standard_normal((12, 2000))[rng.integers(12, size=6000)] + 3 * rng.standard_normal((6000, 2000))

tree = linkage(pdist(samples), "average")
print(tree[-1, 2], *np.sort(np.bincount(fcluster(tree, 12, "maxclust"))))
