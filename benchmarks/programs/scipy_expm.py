"""Follows a Markov chain in continuous time, by matrix exponentials."""

import numpy as np
from scipy.linalg import expm

rates = np.random.default_rng(0).random((600, 600)) ** 20
rates -= np.diag(rates.sum(axis=1))

for time in np.linspace(0.01, 1, 150):
    print(expm(rates * time).trace())
