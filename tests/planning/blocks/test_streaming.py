"""Host operands with a device named, and `memory`."""

import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.export.targets import DescribedRuntime, typical_nvidia
from anygemm.planning import movers
from anygemm.planning.blocks import loop
from anygemm.runtimes.registry import runtime_for
from tests.support import Guarded, assert_product, exact_product, random_values, require, small_integers

SMALL = 24_000  # a budget that cuts all three axes of the products below
BUDGETS = pytest.mark.parametrize("memory", [None, SMALL])


def blocks_of(plan):
    return next(line for line in str(plan).splitlines() if line.startswith("blocks:"))


@BUDGETS
def test_the_epilogue_is_applied_once(device, memory):
    a, b = small_integers((2, 96, 320), "f4"), small_integers((2, 320, 96), "f4", 1)
    c, bias = small_integers((2, 96, 96), "f4", 2), small_integers(96, "f4", 3)
    expected = np.maximum(2 * exact_product(a, b) + 3 * c + bias, 0)
    plan = ag.plan(a, b, c, alpha=2, beta=3, bias=bias, activation="relu", out=c, device=device, memory=memory)
    assert memory is None or "K in" in blocks_of(plan)
    assert plan.kernel.startswith(device) and plan.source
    assert plan(a, b, c, bias=bias, out=c) is c
    np.testing.assert_array_equal(c, expected)


def test_float16_loses_nothing_to_blocking(device):
    a, b = np.ones((32, 4096), "f2"), np.ones((4096, 32), "f2")
    a[:, 0], a[:, -1] = 60000, -60000  # partial sums that float16 could not hold
    assert (ag.matmul(a, b, device=device, memory=8000) == np.float16(4094)).all()


def test_integers_stay_exact(device):
    a, b = random_values((48, 1024), "i4"), random_values((1024, 48), "i4", 1)
    np.testing.assert_array_equal(ag.matmul(a, b, device=device, memory=SMALL), a @ b)


@BUDGETS
def test_awkward_host_arrays(device, memory):
    values, others = small_integers((96, 160), ">f4"), small_integers((160, 96), "f4", 1)
    a = Guarded(values, layout="col", steps=(-1, 2)).array
    b = np.ndarray(others.shape, "f4", np.zeros(others.nbytes + 1, np.uint8), 1)
    b[...] = others
    out = Guarded(np.empty((96, 96), ">f4"), pad=3, steps=(2, -1), poisoned=True)
    ag.matmul(a, b, out.array, device=device, memory=memory)
    np.testing.assert_array_equal(out.read(), exact_product(values, others))


@BUDGETS
def test_out_may_be_an_input(device, memory):
    x = small_integers((96, 96), "f4")
    expected = exact_product(x, x)
    np.testing.assert_array_equal(ag.matmul(x, x, x, device=device, memory=memory), expected)


@BUDGETS
def test_k_of_zero_gives_the_epilogue(device, memory):
    c = small_integers((128, 128), "f4")
    result = ag.gemm(np.ones((128, 0), "f4"), np.ones((0, 128), "f4"), c, beta=2, device=device, memory=memory)
    np.testing.assert_array_equal(result, 2 * c)


def test_broadcast_operands_are_never_expanded(device):
    a, b = np.broadcast_to(np.float32(2), (8, 1 << 13)), np.broadcast_to(np.arange(8, dtype="f4"), (1 << 13, 8))
    plan = ag.plan(a, b, device=device, memory=SMALL)
    assert blocks_of(plan) == "blocks: 1 of 1 x 8x8x8192"
    np.testing.assert_array_equal(plan(a, b), np.tile(np.arange(8) << 14, (8, 1)))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(("side", "k"), [(8, 1 << 13), (16, 1 << 16), (24, 1 << 20)])
def test_a_kernel_with_no_workspace_is_taken_if_the_best_fits_no_block(patch_planner, capability, dtype, side, k):
    """Cutting a broadcast K saves no memory, and the best kernel for a deep K has partial sums of its own."""
    a, b = np.broadcast_to(np.ones((), dtype), (side, k)), np.broadcast_to(np.ones(side, dtype), (k, side))
    patch_planner("anygemm.call.plan._asked_for", lambda *_: DescribedRuntime(typical_nvidia(capability)))
    for options in ({"memory": SMALL}, {"memory": 3000, "reduce": "argmax"}):
        held = re.search(r"which holds (\d+)", str(ag.plan(a, b, device="cuda", **options)))
        assert 0 < int(held[1]) <= options["memory"]


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, **options: ag.matmul(x, x.T, batch_invariant=True, **options),
        lambda x, **options: ag.gemm(x, x.T, reduce="sum", **options),
        lambda x, **options: ag.gemm(x, x.T, reduce="argmax", **options),
        lambda x, **options: ag.nearest(x, x, 2, **options)[0],
        lambda x, **options: ag.distances(x, x, **options),
    ],
    ids=["batch_invariant", "sum", "argmax", "nearest", "distances"],
)
def test_a_refusal_names_a_budget_that_works(device, is_resident, call):
    x = small_integers((9, 300), "f4")
    rows = ag.to_device(x, device) if is_resident else x
    try:
        result = call(rows, device=device, memory=1)
    except ValueError as error:
        result = call(rows, device=device, memory=int(re.search(r"which needs (\d+)", str(error))[1]))
    np.testing.assert_allclose(ag.to_device(result, "cpu"), call(x), rtol=1e-6)


@BUDGETS
@pytest.mark.parametrize("device", ["cpu", "cuda", "opencl"])
def test_conjugated_tensors(device, memory):
    require(device)
    torch = pytest.importorskip("torch")
    a, b = small_integers((48, 128), "c8"), small_integers((128, 48), "c8", 1)
    result = ag.matmul(torch.from_numpy(a).conj(), torch.from_numpy(b), device=device, memory=memory)
    np.testing.assert_array_equal(result.numpy(), exact_product(a.conj(), b))


@BUDGETS
def test_groups(device, memory):
    a, b, ends = small_integers((100, 64), "f4"), small_integers((4, 64, 48), "f4", 1), [30, 30, 31, 90]
    expected = np.zeros((100, 48))
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        expected[start:end] = exact_product(a[start:end], b[group])
    out = np.full((48, 100), np.nan, "f4").T
    np.testing.assert_array_equal(ag.grouped_matmul(a, b, ends, out=out, device=device, memory=memory), expected)


@BUDGETS
def test_operands_of_64_bits(device, memory):
    a, b = small_integers((64, 96), "f4"), small_integers((96, 64), "f4", 1)
    bias = small_integers(64, "f8", 2)
    np.testing.assert_array_equal(ag.gemm(a, b, bias=bias, device=device, memory=memory), exact_product(a, b) + bias)
    a, b, bias = a.astype("i4"), b.astype("i4"), (np.arange(64) - 32) * (2**32 + 1)
    result = ag.gemm(a, b, bias=bias, activation="relu", device=device, memory=memory)
    np.testing.assert_array_equal(result, np.maximum(a @ b + bias, 0).astype("i4"))


def test_a_packed_b(device):
    a, b = small_integers((96, 160), "f4"), small_integers((160, 96), "f4", 1)
    np.testing.assert_array_equal(ag.matmul(a, ag.pack(b), device=device, memory=SMALL), exact_product(a, b))


def test_batch_invariant_bits_survive_blocking(device):
    a, b = random_values((40, 600), "f4"), random_values((600, 40), "f4", 1)
    alone = ag.matmul(a[7:8], b, device=device, batch_invariant=True)
    together = ag.matmul(a, b, device=device, batch_invariant=True, memory=100_000)
    np.testing.assert_array_equal(together[7:8], alone)


def test_a_budget_too_small_writes_nothing(device):
    a, out = np.ones((64, 64), "f4"), np.zeros((64, 64), "f4")
    with pytest.raises(ValueError, match="100 bytes is too small for one block"):
        ag.matmul(a, a, out, device=device, memory=100)
    assert not out.any()


def test_copies_in_many_pieces_on_threads(device, monkeypatch):
    for module in (movers, loop):
        monkeypatch.setattr(module, "LEAST_PIECE", 200)
    monkeypatch.setattr(movers, "MOST_PIECE", 200)
    a, b = small_integers((2, 96, 320), "f4"), small_integers((2, 320, 96), "f4", 1)
    np.testing.assert_array_equal(ag.matmul(a, b, device=device, memory=SMALL), exact_product(a, b))


@given(
    st.sampled_from(["f4", "f2", "i1", ml_dtypes.bfloat16]),
    st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 1))]),
    st.tuples(*[st.integers(1, 70)] * 3),
    st.tuples(*[st.sampled_from(["row", "col"])] * 3),
    st.integers(6000, 30_000),
)
def test_any_shape_in_any_budget(dtype, batches, sizes, layouts, memory):
    m, n, k = sizes
    a, b = random_values((*batches[0], m, k), dtype), random_values((*batches[1], k, n), dtype, 1)
    out = Guarded(np.empty((*np.broadcast_shapes(*batches), m, n), dtype), layout=layouts[2], poisoned=True)
    a, b = Guarded(a, layout=layouts[0]).array, Guarded(b, layout=layouts[1]).array
    plan = ag.plan(a, b, out=out.array, memory=memory)
    plan(a, b, out=out.array)
    assert plan.workspace <= memory
    assert_product(out.read(), a, b)


def test_memmaps_stay_within_the_budget(tmp_path):
    a, b, out = (np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", "f4", (1200, 1200)) for name in "abc")
    a[...], b[...] = small_integers(a.shape, "f4"), small_integers(b.shape, "f4", 1)
    ag.matmul(a, b, out, memory=1 << 20)  # compiles, and takes the threads' scratch
    out[...] = np.nan
    tracemalloc.start()
    assert ag.matmul(a, b, out, memory=1 << 20) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * (1 << 20)
    np.testing.assert_array_equal(out, np.asarray(a) @ np.asarray(b))


def test_an_operand_past_one_binding_is_blocked_unasked():
    device = runtime_for(require("webgpu")).device
    a = np.empty((device.max_binding // 4096 + 1, 1024), "f4")
    assert blocks_of(ag.plan(a, np.ones((1024, 1), "f4"), device=device)).startswith("blocks: 2 ")


@pytest.mark.parametrize("gpu", ["cuda", "opencl", "webgpu"])
@pytest.mark.parametrize("memory", [1, 20_000])
def test_memory_bounds_the_workspace_of_device_arrays(gpu, memory):
    require(gpu)
    a, b = small_integers((63, 20_001), "f2"), small_integers((20_001, 63), "f2", 1)
    lhs, rhs = ag.to_device(a, gpu), ag.to_device(b, gpu)
    plan = ag.plan(lhs, rhs, dtype="f4", memory=memory)
    assert plan.workspace <= memory
    np.testing.assert_array_equal(plan(lhs, rhs).numpy(), exact_product(a, b))


@pytest.mark.parametrize("gpu", ["cuda", "opencl", "webgpu"])
def test_device_arrays_are_blocked_in_place_for_a_kernel_that_needs_workspace(gpu):
    require(gpu)
    a, b = small_integers((150, 512), "f4"), small_integers((512, 131), "f4", 1)
    lhs, rhs, c = Guarded(a, gpu, pad=1), Guarded(b, gpu, "col"), Guarded(small_integers((150, 131), "f4", 2), gpu)
    expected = exact_product(a, b) + c.read()
    plan = ag.plan(lhs.array, rhs.array, c.array, out=c.array, kernel=f"{gpu}.blocked:split_k=2", memory=60_000)
    assert blocks_of(plan) and plan.workspace <= 60_000
    plan(lhs.array, rhs.array, c.array, out=c.array)
    np.testing.assert_array_equal(c.read(), expected)


def test_pinned_arrays_and_blocks_of_many_pieces():
    require("cuda")
    torch = pytest.importorskip("torch")
    a, b = small_integers((3000, 4096), "f2"), small_integers((4096, 3072), "f2", 1)
    expected = a.astype("f4") @ b.astype("f4")
    np.testing.assert_array_equal(ag.matmul(a, b, dtype="f4", device="cuda", memory=32 << 20), expected)
    lhs, rhs, out = (torch.from_numpy(each).pin_memory() for each in (a, b, np.zeros_like(expected)))
    np.testing.assert_array_equal(ag.matmul(lhs, rhs, out, device="cuda", memory=32 << 20).numpy(), expected)


def test_the_estimate_of_a_plan_in_blocks_is_for_all_of_them():
    a = np.ones((1000, 1000), "f4")
    plans = ag.plan(a, a), ag.plan(a, a, memory=1 << 20)
    whole, in_blocks = (float(str(plan).partition("estimate: ")[2].split()[0]) for plan in plans)
    assert blocks_of(plans[1]) and in_blocks > whole / 2
