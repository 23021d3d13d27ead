"""Wide numbers on CUDA's int8 tensor cores: the arithmetic and the plans, with no GPU, and then the results."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.byte_planes import FILL, MOST_DEPTH, RECIPROCAL_BITS, remainder, scheme_for
from anygemm.core.options import Options
from anygemm.generators.tensor_core.byte_planes import LINES, plane_argument
from anygemm.ops.wide import byte_planes
from anygemm.planning.program import Program
from anygemm.planning.steps import computes_in
from anygemm.runtimes.runtime import Runtime
from anygemm.support.dtypes import COMPLEX128, FLOAT64, INT16, INT32, INT64, UINT32
from tests.generators.tensor_core.test_generation import H100, assert_compiles_cleanly, gpu, product
from tests.support import LAYOUTS, Guarded, assert_product, guarded_product, random_values, require, small_integers

SLICINGS = [scheme_for(product(64, 64, MOST_DEPTH, dtype, "split")) for dtype in (INT32, INT64, FLOAT64, COMPLEX128)]
PLANES = [plane for each in SLICINGS for plane in each.planes]


@pytest.mark.parametrize("whole", [INT32, UINT32, INT64])
def test_a_plane_holds_each_residue_in_a_signed_byte(whole):
    """As slice.cu computes it, for every sum of weighed bytes."""
    for plane in PLANES:
        words, start, modulus, reciprocal = plane_argument(plane, whole)
        weights, parts = np.array(words).view(np.uint8).astype(int), 1 + bool(plane.unit)
        sums = int(start) + np.arange(255 * weights.sum() + 1)
        quotients = np.rint(sums.astype(np.uint32).view(np.float32).astype(float) * float(reciprocal)).astype(int)
        residues = (sums - quotients * int(modulus)).astype(np.int8).astype(int)

        values = random_values((50, parts), whole)
        flipped = values ^ np.array(np.iinfo(whole).min, whole)
        found = residues[flipped.view(np.uint8).astype(int) @ weights]
        wanted = [sum(int(part) * unit for part, unit in zip(row, (1, plane.unit), strict=False)) for row in values]
        wanted = [value >> 8 * (plane.place or 0) for value in wanted]
        assert (found % plane.modulus).tolist() == [value % plane.modulus for value in wanted]
        assert (np.diff(residues) % plane.modulus == 1).all()


def test_the_remainder_of_the_deepest_sums_fits_a_byte():
    sums = np.r_[np.arange(1000), 2**14 * MOST_DEPTH - np.arange(1000)]
    sums = np.r_[sums, -sums].astype(np.int32)
    for modulus in {plane.modulus for plane in PLANES}:
        divisors = [np.int32(modulus), np.int32(round(2**RECIPROCAL_BITS / modulus))]
        found = remainder().evaluate(sums, divisors, []).astype(np.int8).astype(int)
        np.testing.assert_array_equal(found % modulus, sums % modulus)


@pytest.mark.parametrize("system", SLICINGS[1:])
@given(st.floats(-FILL, FILL), st.floats(-FILL, FILL))
def test_residues_join_to_the_number(system, real, imaginary):
    parts = [int(real * system.span), int(imaginary * system.span)][: system.parts]
    residues = [(parts[0] + unit * parts[-1] + 128) % modulus - 128 for modulus, unit, _ in system.planes]
    for number, part in enumerate(parts):
        pairs = list(zip(residues, system.joining_weights(number), strict=True))
        quotient = sum(residue * round(weight / system.span * 2**16) for residue, weight in pairs) + 0x8000 >> 16
        assert sum(map(math.prod, pairs)) - quotient * system.span == part


def lowered(problem, device=H100, **options):
    runtime = type("Described", (Runtime,), dict.fromkeys(Runtime.__abstractmethods__) | {"device": device})()
    program = Program(Options(**options), None, runtime, runtime, 4)
    return byte_planes.if_quicker(program, problem) if device.has_quick_int8 else None


@pytest.mark.parametrize(("dtype", "products"), [(INT16, 3), (INT32, 10), (INT64, 18), (FLOAT64, 16), (COMPLEX128, 36)])
@pytest.mark.parametrize("device", [H100, replace(gpu(89), float64_ratio=64)], ids=["sm_90", "sm_89"])
def test_large_products_are_sliced_and_compile(dtype, products, device):
    program = lowered(product(4096, 4096, 4096, dtype, "split"), device)
    assert f": {products} int8 products" in "".join(program.notes)
    assert_compiles_cleanly({step.launch.source: step.launch for step in computes_in(program.steps)}.values(), device)


def test_others_are_not_sliced():
    large = product(4096, 4096, 4096, FLOAT64, "split")
    assert lowered(large) and not lowered(replace(large, precision="ieee"))
    assert not lowered(replace(large, batch_invariant=True))
    assert not lowered(large, kernel="cuda.mma") and not lowered(large, memory=1 << 20)
    assert not lowered(product(32, 32, 32, INT32)) and not lowered(product(1, 8192, 8192, INT64))


@pytest.mark.parametrize("dtype", [INT16, INT64, FLOAT64])
def test_a_sliced_plans_kernel_can_be_named(dtype):
    program = lowered(problem := product(4096, 4096, 4096, dtype, "split"))
    assert lowered(problem, kernel=program.choice.name).source == program.source


@pytest.mark.parametrize("memory", [100 << 20, 400 << 20])
def test_the_workspace_keeps_to_the_budget(memory):
    assert memory / 4 < lowered(product(4096, 4096, 2048, INT64), memory=memory).memory <= memory


def test_no_product_of_digits_takes_a_workspace_that_the_budget_lacks():
    """The best kernels for so deep a K would split it, but the budget holds little more than the smallest planes."""
    kernel = lowered(product(4096, 4096, 4096, INT32)).choice.name
    memory = 2 * LINES * MOST_DEPTH * INT32.itemsize + 256
    program = lowered(product(64, 64, MOST_DEPTH, INT32), kernel=kernel, memory=memory)
    assert program and program.memory <= memory


@pytest.fixture
def always(patch_planner):
    require("cuda")
    patch_planner(byte_planes, "LEAST_GAIN", 1e-9)


def on_gpu(a, b, **options):
    plan = ag.plan(*(factors := [ag.to_device(each, "cuda") for each in (a, b)]), **options)
    assert "int8 products" in str(plan)
    return plan(*factors).numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "types",
    [
        *("i2 i2 i2", "u2 u2 u2", "i4 i4 i4", "u4 u4 u4", "i8 i8 i8", "u8 u8 u8", "i2 u2 i4", "i2 i2 i1"),
        *("u4 u4 u8", "u4 i4 i8", "i8 i1 i8", "? i4 i4", "i8 i8 i4", "u2 u2 i8"),
    ],
)
def test_integers_are_exact(always, types, layout):
    a_type, b_type, result = types.split()
    a, b = random_values((131, 259), a_type), random_values((259, 75), b_type, 1)
    found = guarded_product(a, b, "cuda", layout, dtype=result, pad=1, offset=1)
    np.testing.assert_array_equal(found, (a.astype("i8") @ b.astype("i8")).astype(result))


@pytest.mark.parametrize("k", [10_000, MOST_DEPTH, 3 * MOST_DEPTH + 1])
@pytest.mark.parametrize("types", ["i2 i2", "i2 i4", "u2 i8", "i4 i4", "u4 u8", "i8 i8"])
def test_extreme_integers_and_a_deep_k_overflow_nothing(always, types, k):
    dtype, result = types.split()
    limits = np.iinfo(dtype)
    lines = np.array([limits.min, limits.max, limits.max // 255 * 127, limits.min + 1, 128, 0], dtype)
    a, b = np.repeat(lines[:, None], k, 1), np.repeat(lines[None], k, 0)
    np.testing.assert_array_equal(on_gpu(a, b, dtype=result), (a.astype("i8") @ b.astype("i8")).astype(result))


def test_floats_with_a_deep_k(always):
    a, b = small_integers((20, 2 * MOST_DEPTH + 5), "f8"), small_integers((2 * MOST_DEPTH + 5, 30), "f8", 1)
    np.testing.assert_array_equal(on_gpu(a, b, precision="split"), a @ b)


@pytest.mark.parametrize("dtype", ["i2", "i4", "i8", "f8", "c16"])
@pytest.mark.parametrize("batches", [((2, 3), (2, 3)), ((2, 1), (1, 3)), ((), (3,)), ((3,), ())])
def test_batches_with_an_epilogue_in_place(always, dtype, batches):
    a, b = small_integers((*batches[0], 140, 70), dtype), small_integers((*batches[1], 70, 133), dtype, 1)
    a[..., 135, :60] = 0  # so that floats have sums in doubt
    c = Guarded(values := small_integers((a @ b).shape, dtype, 2), "cuda")
    lhs, rhs = Guarded(a, "cuda", steps=(*[1] * (a.ndim - 1), -2)), Guarded(b, "cuda", "col")
    ag.gemm(lhs.array, rhs.array, c.array, alpha=3, beta=2, out=c.array, precision="split")
    np.testing.assert_array_equal(c.read(), 3 * (a @ b) + 2 * values)


@pytest.mark.parametrize("dtype", ["i4", "i8", "f8"])
@pytest.mark.parametrize("is_on_host", [False, True])
def test_blocks_within_a_budget(always, dtype, is_on_host):
    a, b = random_values((700, 300), dtype), random_values((300, 500), dtype, 1)
    factors = (a, b) if is_on_host else [ag.to_device(each, "cuda") for each in (a, b)]
    plan = ag.plan(*factors, device="cuda", memory=1_500_000, precision="split")
    assert "int8 products" in str(plan) and "blocks" in str(plan)
    assert_product(plan(*factors), a, b)


def hard_factors(kind, dtype, m=260, n=270, k=1000):
    a, b = random_values((m, k), dtype), random_values((k, n), dtype, 1)
    random = np.random.default_rng(2)
    match kind:
        case "positive":
            return abs(a).astype(dtype), abs(b).astype(dtype)
        case "scaled lines":
            return a * 2.0 ** random.integers(-300, 300, (m, 1)), b * 2.0 ** random.integers(-300, 300, n)
        case "scaled along k":
            return a * (scales := 2.0 ** random.integers(-30, 30, k)), b / scales[:, None]
        case "some spread" | "wide spread":
            return tuple(each * np.exp(random.normal(0, 1 + 3 * ("wide" in kind), each.shape)) for each in (a, b))
        case "triangular":
            return np.triu(a, 400), np.tril(b, -300)
        case "tiny and huge":
            a[:130] *= 1e-200
            return a, b * np.where(np.arange(n) < 130, 1, 1e170)
        case "nearly real":
            return tuple(each.real + 1e-12 * (each - each.real) for each in (a, b))
    return a, b


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize(
    "kind",
    [
        *("normal", "positive", "scaled lines", "scaled along k", "some spread", "wide spread", "triangular"),
        *("tiny and huge", "nearly real"),
    ],
)
def test_floats_are_as_accurate_as_ieee(always, kind, dtype):
    a, b = hard_factors(kind, dtype)
    wide = np.promote_types(dtype, np.longdouble)
    exact, scale = a.astype(wide) @ b.astype(wide), abs(a.astype(wide)) @ abs(b.astype(wide))
    split, ieee = on_gpu(a, b, precision="split"), ag.matmul(a, b, device="cuda", kernel="cuda.mma:split_k=1")
    for part in (np.real, np.imag):
        ours, theirs = (abs(part(result - exact)) / np.maximum(scale, 1e-300) for result in (split, ieee))
        assert ours.max() <= theirs.max() and ours.mean() <= theirs.mean() * (0.3 if kind == "normal" else 1)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_special_values_give_what_ieee_gives(always, dtype):
    np.testing.assert_array_equal(on_gpu(np.array([[np.inf, 1]]), np.ones((2, 1)), precision="split"), [[np.inf]])
    a, b = small_integers((300, 200), dtype), small_integers((200, 300), dtype, 1)
    a[3, 5], a[140, 199], b[0, 299], a[9], b[:, 7], a[290] = np.inf, np.nan, -np.inf, 0, 0, 5e-324
    np.testing.assert_array_equal(on_gpu(a, b, precision="split"), ag.matmul(a, b, device="cuda"))


@pytest.mark.parametrize("size", [3, 40, 300])
def test_the_identity_changes_nothing(always, size):
    b = random_values((size, 2), "f8")
    np.testing.assert_array_equal(on_gpu(np.eye(size), b, precision="split"), b)


@pytest.mark.parametrize("dtype", ["i8", "f8", "c16"])
def test_a_matrix_times_its_transpose_is_symmetric(always, dtype):
    values = random_values((300, 500), dtype)
    values[200, 20:] = 0
    x = Guarded(values, "cuda")
    result = ag.matmul(x.array, x.view(np.transpose), precision="split").numpy()
    assert_product(result, values, values.T)
    np.testing.assert_array_equal(result, result.T)


def test_conjugated_tensors_in_a_graph(always):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(small_integers((200, 200), "c16", seed)).cuda() for seed in (0, 1))
    ag.matmul(a.conj(), b.mH, precision="split")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ag.matmul(a.conj(), b.mH, precision="split")
    for _ in range(2):
        graph.replay()
        assert torch.equal(result, a.conj() @ b.mH)
        a[5, 3:] = 0


@pytest.mark.parametrize("dtype", ["i2", "i8", "f8", "c16"])
def test_sliced_edges_of_exact_allocations(always, dtype):
    """With no guard borders, so that compute-sanitizer sees any stray access."""
    a, b = random_values((129, 131), dtype), random_values((131, 257), dtype, 1)
    a[128, 2:] = 0
    assert_product(on_gpu(a, b, precision="split"), a, b)
