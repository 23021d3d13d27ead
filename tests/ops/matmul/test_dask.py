import os
import signal

import numpy as np
import pytest

import anygemm as ag
from anygemm.runtimes.cpu.threads import thread_count
from tests.support import exact_product, random_values, require, small_integers

da = pytest.importorskip("dask.array")

# K is summed inside one task with the first, and across tasks with the second.
DEPTHS = pytest.mark.parametrize("k", [40, 700])


def assert_same(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


@DEPTHS
@pytest.mark.parametrize(
    ("dtype", "result"),
    [("f4", None), ("f2", None), ("i1", None), ("i1", "i4"), ("u8", None), ("?", None), ("c8", None)],
)
def test_chunks_that_do_not_match(dtype, result, k):
    values = random_values if np.dtype(dtype).kind in "iub" else small_integers
    a, b = values((30, k), dtype), values((k, 20), dtype, 1)
    lazy = ag.matmul(da.from_array(a, (11, 13)), da.from_array(b, (17, 8)), dtype=result)
    assert lazy.chunks == ((11, 11, 8), (8, 8, 4))
    assert_same(lazy, ag.matmul(a, b, dtype=result))


@pytest.mark.parametrize("chunk", [16, 1024])
def test_float16_is_rounded_once(chunk):
    a, b = np.ones((1024, 4096), "f2")[:chunk], np.ones((4096, 4), "f2")
    a[:, 0], a[:, -1] = 60000, -60000
    assert (ag.matmul(da.from_array(a, (chunk, 512)), b).compute() == np.float16(4094)).all()


@DEPTHS
@pytest.mark.parametrize(
    ("left", "right"),
    [((), ()), ((), (9,)), ((9,), ()), ((3, 9), (7,)), ((2, 1, 9), (3, 7)), ((), (3, 7)), ((0,), (7,))],
)
def test_vectors_and_batches(left, right, k):
    a, b = small_integers((*left, k), "f4"), small_integers((*right[:-1], k, *right[-1:]), "f4", 1)
    c = small_integers((a @ b).shape, "f4", 2)
    lhs, rhs = da.from_array(a, (*[2] * len(left), 20)), da.from_array(b, 20 if b.ndim < 3 else (1, 20, 5))
    assert_same(ag.gemm(lhs, rhs, da.from_array(c, 4), beta=2), np.asarray(a @ b + 2 * c))


@DEPTHS
@pytest.mark.parametrize("dtype", ["f2", "i1"])
def test_the_epilogue_runs_once(dtype, k):
    a, b = small_integers((30, k), dtype), small_integers((k, 20), dtype, 1)
    bias, scale, gate = small_integers(20, "f4", 2), small_integers((30, 1), "f4", 3), small_integers((30, 20), "f4", 4)
    options = {"alpha": 0.5, "scale_a": scale, "activation": "relu", "epilogue": lambda x, g: x * g + 1}
    lazy = ag.gemm(da.from_array(a, 12), b, bias=da.from_array(bias, 7), operands=(da.from_array(gate, 9),), **options)
    assert_same(lazy, ag.gemm(a, b, bias=bias, operands=(gate,), **options))


def test_k_of_zero():
    assert_same(
        ag.gemm(da.ones((4, 0), chunks=2), da.ones((0, 3), chunks=2), bias=np.arange(3.0)), np.tile([0.0, 1, 2], (4, 1))
    )


def test_products_that_differ_in_a_number_do_not_share_keys():
    x = da.ones((4, 4), chunks=2)
    twice, thrice = da.compute(ag.gemm(x, x, alpha=2), ag.gemm(x, x, alpha=3))
    assert (twice == 8).all() and (thrice == 12).all()
    assert ag.gemm(x, x, alpha=2).name == ag.gemm(x, x, alpha=2).name


def test_batch_invariant_bits_ignore_the_chunks():
    a, b = random_values((30, 700), "f4"), random_values((700, 20), "f4", 1)
    lazy = ag.matmul(da.from_array(a, (7, 50)), da.from_array(b, (90, 6)), batch_invariant=True)
    assert_same(lazy, ag.matmul(a, b, batch_invariant=True))


def test_workers_may_use_a_device(device):
    a, b = small_integers((32, 64), "f4"), small_integers((64, 32), "f4", 1)
    assert_same(ag.matmul(da.from_array(a, 16), da.from_array(b, 16), device=device), a @ b)


@DEPTHS
def test_cupy_chunks(k):
    require("cuda")
    cupy = pytest.importorskip("cupy")
    a, b = small_integers((32, k), "f2"), small_integers((k, 32), "f2", 1)
    result = ag.matmul(*(da.from_array(cupy.asarray(each), 16) for each in (a, b))).compute()
    assert isinstance(result, cupy.ndarray)
    np.testing.assert_array_equal(result.get(), exact_product(a, b))


def test_bad_calls_fail_before_any_work():
    def never(block):
        raise AssertionError("a chunk was computed")

    x = da.ones((64, 64), chunks=32).map_blocks(never, meta=np.empty((0, 0)))
    for error, message, call in [
        (ValueError, "unknown chunk sizes", lambda: ag.matmul(x[x[:, 0] > 0], x)),
        (ValueError, "mismatch", lambda: ag.matmul(x, x[:5])),
        (ValueError, "bias has shape", lambda: ag.gemm(x, x, bias=np.ones(3))),
        (ValueError, "too small for one block", lambda: ag.matmul(x, x, memory=100)),
        (ValueError, "unknown device", lambda: ag.matmul(x, x, device="abacus")),
        (ValueError, "unknown kernel", lambda: ag.matmul(x, x, kernel="cpu.abacus")),
        (TypeError, "out cannot be used", lambda: ag.matmul(x, x, np.empty((64, 64)))),
        (TypeError, "only NumPy and CuPy", lambda: ag.matmul(x, ag.pack(np.ones((64, 64))))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert ag.matmul(x, x).shape == (64, 64)


def test_tasks_share_the_cores(monkeypatch):
    from anygemm.ops.matmul import dask_tasks

    monkeypatch.setattr(dask_tasks, "thread_count", lambda: 8)

    def threads(task_count, **options):
        lazy = da.zeros(1).map_blocks(lambda x: x + dask_tasks.threads_for_a_task(task_count), dtype=float)
        with dask_tasks.dask.config.set(num_workers=8):
            return lazy.compute(**options)[0]

    assert [threads(count) for count in (1, 4, 100)] == [8, 2, 1]
    assert threads(100, scheduler="synchronous") == 8


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_worker_takes_one_thread_for_a_task(client):
    def threads():
        from anygemm.ops.matmul import dask_tasks

        dask_tasks.thread_count = lambda: 8
        try:
            return dask_tasks.threads_for_a_task(1)
        finally:
            dask_tasks.thread_count = thread_count

    assert client.submit(threads).result() == 1


def test_a_worker_killed_in_mid_product(client, tmp_path):
    marker, counter = tmp_path / "killed", tmp_path / "calls"

    def kill_once(chunk):
        with counter.open("a") as calls:
            calls.write(".")
        if counter.stat().st_size > 12:  # by now both workers hold partial sums
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return chunk
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    a, b = random_values((64, 2048), "i4"), random_values((2048, 64), "i4", 1)
    lhs = da.from_array(a, (32, 128)).map_blocks(kill_once, meta=a[:0, :0])
    result = client.compute(ag.gemm(lhs, da.from_array(b, (128, 32)), bias=b[0])).result()
    assert marker.exists()
    np.testing.assert_array_equal(result, a @ b + b[0])


@DEPTHS
@pytest.mark.parametrize("axis", range(3))
def test_empty_chunks(axis, k):
    a, b = small_integers((4, 4, k), "f4"), small_integers((k, 4), "f4", 1)
    chunks = [(size,) for size in a.shape]
    chunks[axis] = (0, 0, a.shape[axis] // 2, 0, a.shape[axis] // 2)
    lhs, rhs = da.from_array(a, tuple(chunks)), da.from_array(b, (50, (0, 0, 4)))
    assert_same(ag.gemm(lhs, rhs, bias=da.from_array(b[0], ((0, 4, 0),)), memory=1 << 20), a @ b + b[0])
    assert_same(ag.matmul(lhs[:, :0], rhs), (a @ b)[:, :0])


def test_alpha_zero_hides_the_operands():
    x = da.ones((4, 4), chunks=2).map_blocks(lambda block: block * np.nan)
    assert_same(ag.gemm(x, x, 5.0, alpha=0), np.full((4, 4), 5.0))


def test_a_chunks_shallow_sums_have_the_type_of_the_whole():
    a = np.full((2, 140_000), -128, np.int8)  # only the whole sum is past int32
    options = {"epilogue": lambda x: (x * 4096) / 4096, "dtype": np.float64}
    assert_same(ag.gemm(da.from_array(a, (2, 50_000)), a.T, **options), np.full((2, 2), 140_000 * 2.0**14))
