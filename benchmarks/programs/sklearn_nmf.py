"""Factors some spectra into 16 non-negative components."""

import numpy as np
from sklearn.decomposition import NMF

rng = np.random.default_rng(0)
spectra = rng.random((3000, 16)) ** 4 @ rng.random((16, 1000)) ** 4 + 0.01 * rng.random((3000, 1000))

for seed in range(5):
    model = NMF(16, init="random", solver="mu", max_iter=1000, tol=0, random_state=seed).fit(spectra)
    print(model.reconstruction_err_)
