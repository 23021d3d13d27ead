"""Every route of every peer computes the case that it is timed on."""

import os

import numpy as np
import pytest
import threadpoolctl

from anygemm.profiler import peers
from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Schedule
from anygemm.profiler.data import Distribution
from anygemm.profiler.measure import Bench
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import cast_type
from anygemm.runtimes.registry import runtime_for
from anygemm.support.errors import UnavailableError
from tests.support import require

FLOAT_CASES = [
    Case.of(48, 32, 64, "f32", "f32:col", "f32:col", alpha=0.5, beta=0.7),
    Case.of(8, 16, 24, "f32", batch=3),
    Case.of(8, 4, 24, "f32:col:ld=12:shared", "f32:row:ld=8", batch=3),
    Case.of(8, 16, 24, "f32:col", "f32:col:shared", batch=3),
    Case.of(8, 8, 24, "f32:col", symmetric=True),
]
OTHER_CASES = [
    Case.of(48, 32, 64, "f32:col"),
    Case.of(48, 32, 64, "f16", bias=True, activation="gelu_tanh"),
    Case.of(48, 32, 64, "bf16", bias=True, beta=2, activation="relu"),
    Case.of(48, 32, 64, "s8", "s8:col"),
    Case.of(48, 32, 64, "fe4m3", "fe4m3:col"),
    Case.of(48, 32, 64, "cf32"),
]


def rows_of(device, peer, cases):
    require(device)
    try:
        bench = Bench.on(device, [peer] if peer else [], schedule=Schedule(iterations=1))
    except UnavailableError as error:
        if peer != "pytorch" and device in os.environ.get("ANYGEMM_TEST_DEVICES", "").split(","):
            raise
        pytest.skip(str(error))
    return [row for rows in bench.run(cases) for row in rows]


@pytest.mark.parametrize(
    ("device", "peer"),
    [
        ("cpu", "numpy"),
        ("cpu", "pytorch"),
        ("cuda", "cublaslt"),
        ("cuda", "pytorch"),
        ("opencl", "clblast"),
        ("webgpu", ""),
    ],
)
def test_we_and_the_peer_pass(device, peer):
    rows = rows_of(device, peer, FLOAT_CASES + OTHER_CASES * (device in ("cpu", "cuda")))
    assert [(str(row.case), row.provider, row.status) for row in rows if row.disposition != "passed"] == []
    assert all(row.timing for row in rows)
    assert {row.provider for row in rows} == {"anygemm", peer} - {""}


@pytest.mark.parametrize("peer", ["numpy", "pytorch"])
@pytest.mark.parametrize(("a", "b"), [("f16:row:shared", "f16"), ("f16:col", "f16:row:shared")])
@pytest.mark.parametrize("bias", [False, True])
def test_folding_by_hand_is_in_the_race_and_is_right(peer, a, b, bias):
    pytest.importorskip("torch")
    operands = Operands(Case.of(8, 4, 24, a, b, batch=3, bias=bias), runtime_for("cpu"))
    routes = peers.module(peer).routes(operands)
    assert sum("folded" in route.name for route in routes) == 2
    for route in routes:
        operands.out.poison()
        route.work(0)
        assert operands.verify().error < 0.002, route.name


def test_a_route_that_refuses_slices_stays_in_the_race(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(peers.routes.time, "thread_time", lambda: 0.0)
    routes = peers.module("pytorch").routes(Operands(Case.of(600, 600, 400, "s8"), runtime_for("cpu")))
    assert [route.name for route in routes] == ["_int_mm", "cast to float32"]


@pytest.mark.parametrize("peer", ["numpy", "pytorch"])
@pytest.mark.parametrize(
    "case",
    [
        Case.of(70, 8, 9, "f16", bias=True, beta=2),
        Case.of(8, 70, 9, "f16:col", "f16:col", "f16:col", bias=True, beta=2),
        Case.of(40, 8, 9, "f16", "f16:row:shared", batch=5),
        Case.of(8, 8, 9, "f16", batch=50),
    ],
    ids=str,
)
def test_a_slow_plain_call_computes_the_share_that_it_states(monkeypatch, peer, case):
    pytest.importorskip("torch")
    monkeypatch.setattr(peers.routes, "too_slow", lambda *_: True)
    monkeypatch.setattr(peers.routes, "_SAMPLE_FLOPS", 1000)
    operands = Operands(case, runtime_for("cpu"))
    plain, cast, *_ = peers.module(peer).routes(operands)
    cast.work(0)
    whole = operands.out.numpy().copy()
    operands.out.poison()
    plain.work(0)
    is_written = ~np.isnan(part := operands.out.numpy())
    assert is_written.mean() == pytest.approx(plain.share) and plain.share < 0.5
    np.testing.assert_allclose(part[is_written], whole[is_written], atol=0.02)


@pytest.mark.parametrize(
    ("name", "k", "value", "wide"),
    [
        *[("s8", 1024, -128, "float32"), ("s8", 1025, -128, "float64"), ("s32", 2, 2**30, "None")],
        *[("s64", 9, 1, "float32"), ("f16", 9, 1, "float32"), ("f64", 9, 1, "None")],
    ],
)
def test_a_peer_may_cast_only_where_that_is_exact(name, k, value, wide):
    operands = Operands(Case.of(4, 4, k, name), runtime_for("cpu"), Distribution("uniform", (value, value)))
    assert str(cast_type(operands)) == wide


@pytest.mark.parametrize("fault", [lambda out: None, lambda out: out.fill(0)], ids=["idle", "zeros"])
def test_a_wrong_peer_is_not_compared_with(monkeypatch, fault):
    def routes(operands):
        return [peers.routes.Route("wrong", lambda turn: fault(operands.out.numpy()))]

    monkeypatch.setattr(peers.module("numpy"), "routes", routes)
    ours, theirs = rows_of("cpu", "numpy", FLOAT_CASES[:1])
    assert (ours.disposition, ours.ratio, theirs.disposition) == ("passed", None, "incorrect")


def test_the_peers_get_no_more_threads_than_we_do(monkeypatch):
    torch = pytest.importorskip("torch")

    def counts():
        return [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())]

    before = counts()
    monkeypatch.setattr(peers, "thread_count", lambda: 1)
    with peers.equal_threads():
        assert set(counts()) == {1}
    assert counts() == before
