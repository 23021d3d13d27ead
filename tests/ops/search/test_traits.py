"""Difficult data on the CPU: a sample finds its traits, and the route for any traits gives the same ranking."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.options import Options
from anygemm.ops.search import lowering, running, traits
from anygemm.ops.search.operation import Search
from anygemm.ops.search.traits import Traits
from tests.support import random_values
from tests.support.searches import assert_distances, assert_nearest, points


def rows_of(kind, count, depth=40, seed=0):
    random, rows = np.random.default_rng(seed), random_values((count, depth), "f4", seed)
    match kind:
        case "zeros":
            rows[random.random(count) < 0.2] *= 0
        case "repeats":
            rows = random_values((7, depth), "f4")[random.integers(0, 7, count)]
        case "flags":
            rows = (random.random(rows.shape) < 0.04).astype("f4")
        case "flags, then fractions":
            rows = (random.random(rows.shape) < 0.04) * np.where(np.arange(count) < count // 2, 0.9, 1)[:, None]
        case "years":
            rows[:, 0] = random.integers(1990, 2025, count)
        case "towns":
            rows = np.array([[48.8, 2.3], [51.5, -0.1], [40.7, -74]])[random.integers(0, 3, count)] + rows[:, :2] / 50
        case "huge":
            rows *= 1e19
        case "NaN":
            rows[::3, 1] = np.nan
    return rows.astype("f4")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("normal", Traits()),
        ("zeros", Traits(has_ties=True)),
        ("repeats", Traits(has_ties=True)),
        ("flags", Traits(has_ties=True)),
        ("years", Traits(is_crowded=True)),
        ("towns", Traits(is_crowded=True)),
    ],
)
def test_a_sample_finds(kind, expected):
    assert traits.traits_of(rows_of(kind, 5000), "euclidean", False) == expected


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner", "manhattan"])
@given(data=st.data())
def test_traits_change_no_ranking(metric, data):
    kinds = ["normal", "zeros", "repeats", "flags", "flags, then fractions", "years", "towns", "NaN"]
    kind, k = data.draw(st.sampled_from(kinds + ["huge"] * (metric != "inner"))), data.draw(st.sampled_from([1, 6, 40]))
    x, y = rows_of(kind, data.draw(st.sampled_from([9, 130])), seed=1), rows_of(kind, 4500)
    y = np.asfortranarray(y) if data.draw(st.booleans()) else y
    search = Search(metric, k, traits=data.draw(st.builds(Traits, st.booleans(), st.booleans())))
    found = running.nearest(search, Options(memory=data.draw(st.sampled_from([None, 400_000]))), x, y)
    every_pair = [ag.nearest(query, y, k, metric=metric) for query in x[:9]]
    assert len(y) * (y.shape[1] + 64) <= lowering._SMALL_SEARCH
    for answer, expected in zip(found, zip(*every_pair, strict=True), strict=True):
        np.testing.assert_array_equal(answer[:9], expected)


@pytest.mark.parametrize("kind", ["zeros", "flags", "years", "towns"])
def test_a_large_search_takes_its_traits(kind, monkeypatch):
    monkeypatch.setattr(traits, "_LEAST_WORK", 0)
    x, y = rows_of(kind, 40, seed=1), rows_of(kind, 3000)
    assert_nearest(ag.nearest(x, y, 5), x, y, 5, is_exact=True)
    assert_distances(ag.distances(x, y), x, y)
    assert_distances(found := ag.distances(x), x, x)
    assert (found == found.T).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_long_rows_with_themselves(device, metric):
    x = points(150, 1, 300)[0]
    x[7], x[9] = x[3], 0
    assert_distances(found := ag.distances(x, metric=metric, device=device), x, x, metric)
    assert (found == found.T).all() and found[3, 7] == found[3, 3] == 0


def test_a_named_kernel_takes_crowded_rows():
    x = (np.random.default_rng(0).standard_normal((2100, 20)) * 0.01 + 1000).astype("f4")
    np.testing.assert_allclose(ag.distances(x, x, kernel="cpu.simd"), ag.distances(x, x), rtol=2e-4)


def test_many_queries_of_empty_rows():
    found, indices = ag.nearest(np.zeros((33, 0), "f4"), np.zeros((3000, 0), "f4"), 2)
    assert not found.any() and (indices == [0, 1]).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize("scales", [(1,), (1, 1e-60, 1e-30, 1e-20, 1e20, 1e60)])
def test_rounding_float64_rows_changes_no_ranking(metric, scales):
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((count, 40)) * random.choice(scales, (count, 1)) for count in (130, 2000))
    y[1::2] = y[::2] * (1 + 1e-12 * random.standard_normal((1000, 40)))  # twins that float32 cannot tell apart
    assert traits.traits_of(y, metric, False).is_spread == (len(scales) == 1)
    found = running.nearest(Search(metric, 5, traits=Traits(is_spread=True)), Options(), x, y)
    np.testing.assert_array_equal(found, running.nearest(Search(metric, 5), Options(), x, y))
