"""Sees how many principal components some low-rank data needs."""

import numpy as np
from sklearn.decomposition import PCA

rng = np.random.default_rng(0)
data = rng.standard_normal((20_000, 60)) @ rng.standard_normal((60, 800)) + rng.standard_normal((20_000, 800))

for components in range(10, 90, 10):
    pca = PCA(components, svd_solver="randomized", random_state=0)
    restored = pca.inverse_transform(pca.fit_transform(data))
    print(components, np.mean((restored - data) ** 2))
