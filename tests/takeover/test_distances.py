"""With the switch on, distances and neighbours are those that SciPy, scikit-learn and PyTorch give without it."""

import inspect
import pickle

import numpy as np
import pytest

import anygemm as ag

distance = pytest.importorskip("scipy.spatial.distance")
metrics = pytest.importorskip("sklearn.metrics")
neighbors = pytest.importorskip("sklearn.neighbors")
METRICS = ["euclidean", "sqeuclidean", "cosine", "cityblock", "chebyshev"]


def rows(count, dtype="f8", depth=19):
    return (np.random.default_rng(count).standard_normal((count, depth)) * 10).astype(dtype)


def assert_taken_and_same(call, taken=1, **tolerances):
    expected = call()
    with ag.accelerate() as run:
        found = call()
    assert run.taken == taken, run
    for ours, theirs in zip(*(each if type(each) is tuple else [each] for each in (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, strict=True, **tolerances)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_scipy(greedy, metric, dtype):
    x, y, last_digits = rows(70, dtype), rows(33, dtype), {"rtol": 4e-15, "atol": 1e-15 * (metric == "cosine")}
    assert_taken_and_same(lambda: distance.cdist(x, y, metric), **last_digits)
    assert_taken_and_same(lambda: distance.pdist(x, metric), **last_digits)


def test_close_rows_keep_their_last_digits(greedy):
    x = 1e6 + rows(50) * 1e-4
    assert_taken_and_same(lambda: distance.cdist(x, x[::-1]), rtol=4e-15)


def test_scipy_fills_out(greedy, run):
    out = np.empty((70, 33))
    assert distance.cdist(rows(70), rows(33), out=out) is out and run.taken == 1
    np.testing.assert_allclose(out[5, 6], np.linalg.norm(rows(70)[5] - rows(33)[6]))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_special_values_stay_with_the_library(greedy, value):
    x = rows(20)
    x[3, 4] = value
    assert_taken_and_same(lambda: distance.cdist(x, x, "chebyshev"), taken=0)


def test_bad_calls_get_the_library_s_errors(greedy, run):
    with pytest.raises(ValueError, match="same number of columns"):
        distance.cdist(rows(9), rows(9, depth=3))
    with pytest.raises(ValueError, match="Unknown Distance Metric"):
        distance.cdist(rows(9), rows(9), "l1")
    with pytest.raises(ValueError, match="NaN"):
        metrics.pairwise_distances(rows(9) * np.nan)
    with pytest.raises(ValueError, match="n_neighbors <= n_samples_fit"):
        neighbors.NearestNeighbors(algorithm="brute").fit(rows(9)).kneighbors(rows(9), 10)


def test_a_hooked_function_looks_the_same_and_is_restored():
    before = distance.cdist.__code__, inspect.signature(distance.cdist), dict(vars(distance.cdist))
    with ag.accelerate():
        assert distance.cdist.__code__ is not before[0] and inspect.signature(distance.cdist) == before[1]
        assert pickle.loads(pickle.dumps(distance.cdist)) is distance.cdist
    assert (distance.cdist.__code__, vars(distance.cdist)) == before[::2]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("dtype", "error"), [("f8", 1e-12), ("f4", 1e-6)])
def test_scikit_learn(greedy, metric, dtype, error):
    x, y = rows(70, dtype), rows(133, dtype)
    search = neighbors.NearestNeighbors(n_neighbors=4, algorithm="brute", metric=metric).fit(y)
    for call in (
        lambda: metrics.pairwise_distances(x, y, metric),
        lambda: metrics.pairwise_distances(x, metric=metric),
        lambda: metrics.pairwise_distances_argmin(x, y, metric=metric, axis=0),
        lambda: search.kneighbors(x),
        search.kneighbors,
    ):
        assert_taken_and_same(call, rtol=error, atol=error)


def test_a_classifier_of_frames_checks_their_columns(greedy):
    frame = pytest.importorskip("pandas").DataFrame(rows(200), columns=list("abcdefghijklmnopqrs"))
    model = neighbors.KNeighborsClassifier(weights="distance").fit(frame, frame.a > 0)
    assert_taken_and_same(lambda: model.predict_proba(frame[:50] + 1), rtol=1e-9)
    with ag.accelerate(), pytest.raises(ValueError, match="feature names"):
        model.kneighbors(frame[frame.columns[::-1]])


@pytest.mark.parametrize("p", [1, 2, float("inf")])
def test_pytorch(greedy, p):
    torch = pytest.importorskip("torch")
    x, y = (torch.from_numpy(rows(count, "f4")).view(2, -1, 19) for count in (60, 24))
    assert_taken_and_same(lambda: torch.cdist(x, y, p, "donot_use_mm_for_euclid_dist").numpy(), rtol=1e-6)
    assert_taken_and_same(lambda: torch.cdist(x[..., :0], y[..., :0], p).numpy(), taken=0)
    with ag.accelerate() as run:
        assert torch.cdist(x.requires_grad_(), y, p).grad_fn and "a gradient may be needed" in str(run)


def test_parallel_jobs_keep_their_type():
    assert_taken_and_same(lambda: metrics.pairwise_distances(rows(700, "f4"), metric="l1", n_jobs=2), rtol=1e-6)


def test_a_tensor_can_still_be_resized():
    torch = pytest.importorskip("torch")
    x = torch.randn(3000, 16)
    with ag.accelerate() as run:
        torch.cdist(x, x)
    assert run.taken == 1 and x.resize_(6000, 16).shape == (6000, 16)


@pytest.mark.filterwarnings("error:.*Dynamo does not know how to trace the builtin `time")
def test_hooked_functions_inside_a_compiled_one(greedy):
    torch = pytest.importorskip("torch")
    x = torch.randn(9, 16)
    with_scipy = torch.compile(lambda x: torch.from_numpy(distance.pdist(x.numpy())) + 1, backend="eager")
    whole = torch.compile(lambda x: torch.cdist(x, x) + 1, backend="eager", fullgraph=True)
    with ag.accelerate():
        found = with_scipy(x), whole(x)
    torch.testing.assert_close(found, (torch.pdist(x.double()) + 1, torch.cdist(x, x) + 1))
