"""Takes two-electron integrals to the molecular orbitals' basis, and sums the MP2 energy, for several geometries."""

import numpy as np

rng = np.random.default_rng(0)
size, occupied = 56, 10
integrals = rng.standard_normal((size,) * 4) / size
energies = np.linspace(-2, 5, size)
gaps = energies[:occupied, None] - energies[occupied:]

for _ in range(4):
    orbitals = np.linalg.qr(rng.standard_normal((size, size))).Q
    g = np.einsum("pqrs,pi->iqrs", integrals, orbitals)
    g = np.einsum("iqrs,qj->ijrs", g, orbitals)
    g = np.einsum("ijrs,rk->ijks", g, orbitals)
    g = np.einsum("ijks,sl->ijkl", g, orbitals)
    ovov = g[:occupied, occupied:, :occupied, occupied:]
    print(np.sum(ovov * (2 * ovov - ovov.swapaxes(1, 3)) / (gaps[:, :, None, None] + gaps)))
