"""Lloyd's k-means. No matrix of distances is ever stored."""

import numpy as np

import anygemm as ag


def k_means(points, centres, rounds=20):
    for _ in range(rounds):
        labels = ag.nearest(points, centres)[1][:, 0]
        sums, counts = np.zeros(centres.shape), np.bincount(labels, minlength=len(centres))[:, None]
        np.add.at(sums, labels, points)
        centres = np.where(counts, sums / np.maximum(counts, 1), centres).astype(points.dtype)
    return centres, labels


if __name__ == "__main__":
    random = np.random.default_rng(0)
    sources = 5 * random.standard_normal((50, 16), np.float32)
    points = np.tile(sources, (400, 1)) + random.standard_normal((20_000, 16), np.float32)
    centres, _ = k_means(points, points[:50])
    print("the farthest centre from its cluster's source:", ag.nearest(centres, sources)[0].max())
