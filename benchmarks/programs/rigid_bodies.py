"""Spins many rigid bodies, each about its own axis, and follows their inertia tensors."""

import numpy as np

rng = np.random.default_rng(0)
bodies = 50_000
turn = np.linalg.qr(np.eye(3) + 0.01 * rng.standard_normal((bodies, 3, 3))).Q
inertia = np.eye(3) * rng.uniform(1, 2, (bodies, 1, 3))

orientation = np.tile(np.eye(3), (bodies, 1, 1))
for step in range(300):
    orientation = turn @ orientation
    world_inertia = orientation @ inertia @ orientation.transpose(0, 2, 1)
    if step % 100 == 0:
        print(world_inertia[:, 2, 2].mean())
