"""A float64 search through every pair, and the checks of `nearest` and `distances` against it."""

import numpy as np

from tests.support import random_values


@np.errstate(all="ignore")
def true_distances(x, y, metric):
    if metric in ("hamming", "jaccard"):
        x, y = (np.unpackbits(each, axis=1).astype(bool) if each.dtype != bool else each for each in (x, y))
        differing, either = (x[:, None] ^ y).sum(-1), (x[:, None] | y).sum(-1)
        return differing if metric == "hamming" else differing / np.maximum(either, 1)
    x, y = x.astype(float)[:, None], y.astype(float)
    if metric in ("manhattan", "chebyshev"):
        return (np.add if metric == "manhattan" else np.maximum).reduce(abs(x - y), axis=-1, initial=0)
    if metric.endswith("euclidean"):
        return ((x - y) ** 2).sum(-1) ** (0.5 if metric == "euclidean" else 1)
    products, sizes = (x * y).sum(-1), np.sqrt((x * x).sum(-1)) * np.sqrt((y * y).sum(-1))
    return products if metric == "inner" else np.where(sizes == 0, 1, 1 - products / sizes)


def assert_nearest(answer, x, y, k, metric="euclidean", is_exact=False):
    (found, indices), true = map(np.asarray, answer), true_distances(x, y, metric)
    order = np.argsort(-true if metric == "inner" else true, axis=1, kind="stable")[:, :k]
    assert found.dtype == ("i4" if metric == "hamming" else "f8" if "f8" in (x.dtype, y.dtype) else "f4")
    assert indices.shape == (len(x), k)
    close = {"rtol": 1e-9 if found.dtype == "f8" else 1e-5, "atol": 1e-6 * (metric in ("cosine", "inner"))}
    np.testing.assert_allclose(found, np.take_along_axis(true, order, 1), **close)
    np.testing.assert_allclose(found, np.take_along_axis(true, indices, 1), **close)
    assert all(len(set(row)) == k for row in indices)
    if is_exact:
        np.testing.assert_array_equal(indices, order)


def assert_distances(found, x, y, metric="euclidean"):
    found = np.asarray(found)
    relative = 1e-9 if found.dtype == "f8" else 1e-4
    np.testing.assert_allclose(
        found, true_distances(x, y, metric), relative, relative * (metric in ("cosine", "inner"))
    )


def points(m, n, depth, dtype="f4"):
    return random_values((m, depth), dtype, 1), random_values((n, depth), dtype, 2)
