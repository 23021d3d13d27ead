"""What the conformance suite leaves out. It runs in Triton's interpreter without a GPU, and on CUDA with one."""

import importlib.util
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag
from anygemm.call import dispatch
from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.generators.triton import interpreting
from anygemm.ops.grouped.operation import Grouped, run_sums
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from tests.support import (
    LAYOUTS,
    Guarded,
    assert_product,
    exact_product,
    guarded_product,
    random_values,
    require,
    small_integers,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

POINTER = "triton.pointer:tile_m=32:tile_n=16:tile_k=32:warps=2:stages=2"
TMA = "triton.tma:tile_m=64:tile_n=32:tile_k=32:warps=4:stages=2"
VARIANTS = [
    f"{POINTER}:split_k=1:swap=0",
    f"{POINTER}:split_k=3:swap=1",
    f"{TMA}:split_k=1:swap=0:persistent=0:halves=0",
    f"{TMA}:split_k=1:swap=0:persistent=1:halves=1",
    f"{TMA}:split_k=1:swap=1:persistent=1:halves=0",
    f"{TMA}:split_k=2:swap=1:persistent=0:halves=1",
]


@pytest.fixture
def device():
    return "cpu" if interpreting() else require("cuda")


def factors(m, n, k, dtype, make=small_integers):
    return make((m, k), dtype, 1), make((k, n), dtype, 2)


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("kernel", VARIANTS)
def test_edges_in_every_layout(device, kernel, layouts):
    a, b = factors(136, 40, 72, np.float16)
    result = guarded_product(a, b, device, layouts, pad=8, kernel=kernel)
    np.testing.assert_array_equal(result, exact_product(a, b))


@pytest.mark.parametrize("kernel", VARIANTS)
def test_broadcast_batches_with_an_epilogue_in_place(device, kernel):
    a, b = small_integers((2, 1, 24, 72), np.float16, 1), small_integers((3, 72, 40), np.float16, 2)
    c, bias = small_integers((2, 3, 24, 40), np.float16, 3), small_integers((40,), np.float32, 4)
    lhs, rhs, out, addend = Guarded(a, device, "col"), *(Guarded(x, device) for x in (b, c, bias))
    ag.gemm(lhs.array, rhs.array, out.array, beta=2, bias=addend.array, activation="relu", out=out.array, kernel=kernel)
    np.testing.assert_array_equal(out.read(), np.maximum(exact_product(a, b) + 2 * c + bias, 0))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 33, 7), (65, 1, 31), (63, 31, 33)])
def test_tma_takes_any_size_whose_rows_are_aligned(device, m, n, k):
    a, b = factors(m, n, k, np.float16)
    lhs, rhs = Guarded(a, device, pad=-k % 8), Guarded(b, device, "col", pad=-k % 8)
    out = Guarded(np.empty((m, n), np.float16), device, pad=-n % 8, poisoned=True)
    ag.matmul(lhs.array, rhs.array, out.array, kernel="triton.tma")
    np.testing.assert_array_equal(out.read(), exact_product(a, b))


def test_many_bands_of_tiles_for_each_persistent_program(device):
    a, b = factors(*((600, 64, 32) if device == "cpu" else (3000, 1000, 200)), np.float16)
    np.testing.assert_array_equal(guarded_product(a, b, device, kernel=VARIANTS[3]), exact_product(a, b))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("kernel", [POINTER, TMA])
@pytest.mark.parametrize("dtype", [dtypes.INT8, dtypes.FLOAT8_E4M3, dtypes.BFLOAT16, dtypes.FLOAT32], ids=str)
def test_other_types_in_every_layout(device, dtype, kernel, layouts):
    a, b = factors(48, 32, 80, dtype, random_values)
    result = guarded_product(a, b, device, layouts, kernel=f"{kernel}:split_k=1", precision="tf32")
    assert_product(result, a, b, precision="tf32")


@pytest.mark.parametrize(
    "types",
    [(dtypes.BFLOAT16, dtypes.INT8), (dtypes.FLOAT16, dtypes.BFLOAT16), dtypes.FLOAT8S, (dtypes.UINT8, dtypes.INT8)],
    ids=str,
)
def test_mixed_types(device, types):
    a, b = random_values((20, 40), types[0], 1), random_values((40, 24), types[1], 2)
    dtype = np.int32 if types[0] == dtypes.UINT8 else np.float32
    assert_product(guarded_product(a, b, device, dtype=dtype, kernel="triton.*"), a, b)


def test_ieee_float32_is_exact(device):
    b = random_values((46, 46), np.float32)
    np.testing.assert_array_equal(guarded_product(np.eye(46, dtype=np.float32), b, device, kernel="triton.*"), b)


def test_negative_and_zero_strides(device):
    a, b = factors(20, 18, 40, np.float32)
    lhs = Guarded(a, device, steps=(-1, 2)).array
    rhs = Guarded(b, device, steps=(1, -3)).view(lambda host: np.broadcast_to(host[:1], host.shape))
    out = Guarded(np.empty((20, 18), np.float32), device, steps=(-2, -1), poisoned=True)
    ag.matmul(lhs, rhs, out.array, kernel="triton.*")
    np.testing.assert_array_equal(out.read(), exact_product(a, b[[0] * 40]))


@pytest.mark.parametrize("kernel", [VARIANTS[0], VARIANTS[1], VARIANTS[3]])
def test_offsets_past_32_bits(device, kernel):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x).to(device) for x in factors(5, 16, 96, np.int8))
    spread = torch.empty((5, 2**30), dtype=torch.int8, device=device)[:, :96].copy_(a)  # the rest is never touched
    result = ag.matmul(spread, b, dtype=torch.int32, kernel=kernel)
    assert result.cpu().equal(a.cpu().int() @ b.cpu().int())


def test_k_of_zero_runs_the_epilogue(device):
    a, b = factors(3, 5, 0, np.float16)
    assert (guarded_product(a, b, device, c=np.full((3, 5), 5, np.float16), beta=2, kernel="triton.*") == 10).all()


def test_long_int8_sums_wrap(device):
    a, b = np.full((2, 2**17 + 16), -128, np.int8), np.full((2**17 + 16, 2), -128, np.int8)
    kernel = "triton.pointer:tile_m=16:tile_n=16:tile_k=256"
    assert (guarded_product(a, b, device, kernel=kernel) == -(2**31) + 16 * 128**2).all()
    with pytest.raises(UnsupportedError, match="could saturate"):
        guarded_product(a, b, device, kernel=f"{kernel}:split_k=1")


@pytest.mark.parametrize("dtype", [*dtypes.FLOAT8S, dtypes.BFLOAT16], ids=str)
def test_narrow_floats_convert_as_in_numpy(device, dtype):
    codes = np.arange(0, 256**dtype.itemsize, 1 if dtype.itemsize == 1 else 127).astype(f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        values = codes.view(dtype).astype(np.float32)
        halfway = values / 2 + (codes + 1).view(dtype).astype(np.float32) / 2
        wide = np.concatenate([values, halfway, np.nextafter(halfway, 0), values * 1.3, [np.inf]], dtype=np.float32)
        expected = wide.astype(dtype).astype(np.float32)

    def converted(source, target):
        a, b = factors(1, len(source), 0, np.float32)
        result = guarded_product(
            a, b, device, dtype=target, epilogue=lambda _, x: x, operands=(source,), kernel=POINTER
        )
        return result[0].astype(np.float32)

    np.testing.assert_array_equal(converted(codes.view(dtype), np.float32), values)
    np.testing.assert_array_equal(converted(wide, dtype), expected)


REALS = [-np.inf, -3e9, -2.5, -1.5, -0.5, -1e-3, 0, 1e-3, 0.5, 1.5, 2.5, 7.25, 2**23 + 1, 3e9, np.inf, np.nan]
REAL_FUNCTIONS = {
    "curves": lambda x: np.exp(-abs(x)) + np.tanh(x) / 3 + np.log(np.sqrt(abs(x)) + 1),
    "rounding": lambda x: np.rint(x) * 4 + np.floor(x),
    "extremes": lambda x: np.where((x <= 1) & (x != 0.5), np.minimum(x, -1), np.maximum(x, 2)),
    "narrowing": lambda x: x.astype(np.float16) * 1,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REAL_FUNCTIONS)
def test_real_epilogues(device, name, dtype):
    x, function = np.array([REALS], dtype), REAL_FUNCTIONS[name]
    result = guarded_product(np.ones((1, 1), dtype), x, device, epilogue=function, kernel="triton.*")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, function(x), rtol=8 * np.finfo(dtype).eps)


def test_integer_stores_round_and_saturate(device):
    x = np.array([REALS], np.float32)
    for dtype in (np.int8, np.int32):
        limits = np.iinfo(dtype)
        expected = np.clip(np.rint(np.nan_to_num(x.astype(float))), limits.min, limits.max)
        result = guarded_product(np.ones((1, 1), np.float32), x, device, dtype=dtype, kernel="triton.*")
        np.testing.assert_array_equal(result, expected)


def test_integer_epilogues(device):
    def function(x, flag):
        return np.where(flag, (x >> 3) ^ (x << 2), -abs(x) // 7 | 1) + np.clip(x, -100, 100)

    a, b = factors(9, 20, 40, np.int8, random_values)
    flag = random_values((20,), bool)
    result = guarded_product(a, b, device, epilogue=function, operands=(flag,), kernel="triton.*")
    np.testing.assert_array_equal(result, function(a.astype(np.int32) @ b.astype(np.int32), flag))


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("ends", [[33, 33, 40, 66], [0, 0, 0, 0], [70, 70, 70, 70], [40, -5, 20, 2**40]])
def test_groups_clamp_whatever_the_ends_hold(device, ends, split_k):
    a, b = small_integers((70, 40), np.float16, 1), small_integers((4, 40, 20), np.float16, 2)
    out = Guarded(np.empty((70, 20), np.float16), device, poisoned=True)
    lhs, rhs, offsets = (Guarded(x, device).array for x in (a, b, np.array(ends)))
    # Past the check that grouped_matmul makes of offsets on the host.
    dispatch.run(Call(Grouped(), Options(kernel=f"{POINTER}:split_k={split_k}")), (lhs, rhs, out.array, offsets))
    expected = np.zeros((70, 20))
    for group, (start, end) in enumerate(itertools.pairwise(np.maximum.accumulate([0, *np.clip(ends, 0, 70)]))):
        expected[start:end] = exact_product(a[start:end], b[group])
    np.testing.assert_array_equal(out.read(), expected)


def test_a_bias_with_groups_and_groups_of_k(device):
    a, b, bias = (small_integers(shape, np.float16, 1) for shape in ((70, 40), (3, 40, 20), (3, 20)))
    ends, groups = [3, 3, 50], (slice(3), slice(0), slice(3, 50))
    x, w, own = (Guarded(each, device).array for each in (a, b, bias))
    result = ag.grouped_matmul(x, w, ends, bias=own, kernel=POINTER)
    expected = [exact_product(a[rows], b[number]) + bias[number] for number, rows in enumerate(groups)]
    np.testing.assert_array_equal(result, np.concatenate([*expected, np.zeros((20, 20))]))
    sums = run_sums(x, x, ends, Options(kernel=POINTER))
    np.testing.assert_array_equal(sums, [exact_product(a[rows].T, a[rows]) for rows in groups])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_batch_invariance(device, dtype):
    a, b = factors(70, 24, 40 if device == "cpu" else 1000, dtype, random_values)
    options = {"kernel": "triton.*", "batch_invariant": True, "dtype": np.float32}
    whole = guarded_product(a, b, device, **options)
    for rows, layouts, offset in [(slice(69, 70), LAYOUTS[0], 0), (slice(3, 20), LAYOUTS[3], 1)]:
        assert guarded_product(a[rows], b, device, layouts, offset=offset, **options).tobytes() == whole[rows].tobytes()


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("triton.pointer:tile_m=128:tile_n=128:tile_k=256:warps=8:stages=8", "bytes of shared memory"),
        ("triton.pointer:tile_m=48", "tile_m must be a power of two"),
        ("triton.pointer:tile_m=256:tile_n=256:warps=1", "registers"),
        ("triton.tma:split_k=0", "split_k from 1"),
    ],
)
def test_an_impossible_configuration_is_refused(device, kernel, reason):
    with pytest.raises(UnsupportedError, match=reason):
        guarded_product(*factors(16, 16, 16, np.float16), device, kernel=kernel)


@pytest.mark.parametrize("kernel", [VARIANTS[1], VARIANTS[3]])
def test_graph_capture_on_a_side_stream(kernel):
    require("cuda")
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x).cuda() for x in factors(96, 96, 96, np.float16))
    ag.matmul(a, b, kernel=kernel)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ag.matmul(ag.matmul(a, b, kernel=kernel), a, kernel=kernel, dtype=torch.float32)
    a.neg_().clamp_(-1, 1)
    graph.replay()
    assert result.equal((a.double() @ b.double() @ a.double()).float())


@pytest.mark.parametrize("kernel", [VARIANTS[0], VARIANTS[2]])
def test_a_new_thread_can_launch(device, kernel):
    a, b = factors(16, 16, 32, np.float16)
    lhs, rhs, out = Guarded(a, device), Guarded(b, device), Guarded(np.zeros((16, 16), np.float16), device)
    ag.plan(lhs.array, rhs.array, out=out.array, kernel=kernel)
    with ThreadPoolExecutor() as pool:
        pool.submit(ag.matmul, lhs.array, rhs.array, out.array, kernel=kernel).result()
    np.testing.assert_array_equal(out.read(), exact_product(a, b))
