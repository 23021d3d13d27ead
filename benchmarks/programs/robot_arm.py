"""Follows the hand of a six-jointed arm, one 4x4 transform at a time."""

import numpy as np


def joint(angle, twist, length):
    c, s, ct, st = np.cos(angle), np.sin(angle), np.cos(twist), np.sin(twist)
    return np.array([[c, -s * ct, s * st, length * c], [s, c * ct, -c * st, length * s], [0, st, ct, 0], [0, 0, 0, 1]])


links = [joint(0, twist, 0.3) for twist in (1.57, 0, 1.57, -1.57, 1.57, 0)]
nudges = [joint(1e-4 * speed, 0, 0) for speed in range(1, 7)]
reach = 0.0
for _ in range(400_000):
    hand = np.eye(4)
    for number, nudge in enumerate(nudges):
        links[number] = nudge @ links[number]
        hand = hand @ links[number]
    reach = max(reach, hand[0, 3])
print(reach)
