"""Runs the kernels that `cuda.mma` makes for other generations of GPU. Their instructions also run on later ones."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.call.cache import forget_plans
from tests.support import LAYOUTS, assert_product, guarded_product, quantised, random_values, require

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TILES = ["cuda.mma", *(f"cuda.mma:tile_m={rows}:tile_n={columns}" for rows, columns in ((128, 128), (16, 64)))]


@pytest.fixture(autouse=True)
def _as_another_gpu(monkeypatch, capability):
    family = next((each for each in ag.kernels(require("cuda")) if str(each) == "cuda.mma"), None)
    if not family or family.device.capability < capability:
        pytest.skip("this GPU is too old")
    monkeypatch.setattr(family, "device", replace(family.device, capability=capability))
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("kernel", TILES)
@pytest.mark.parametrize("layout", LAYOUTS[1:3])
@pytest.mark.parametrize(
    ("capability", "a_type", "b_type", "result"),
    [
        (75, np.float16, np.float16, np.float16),
        (75, np.uint8, np.int8, np.int32),
        (89, E4M3, E5M2, np.float32),
    ],
)
def test_products(kernel, layout, capability, a_type, b_type, result):
    for (m, n, k), pad in (((144, 272, 1040), 0), ((131, 75, 333), 3), ((17, 35, 130), 0)):
        a, b = random_values((m, k), a_type), random_values((k, n), b_type, seed=1)
        assert_product(guarded_product(a, b, "cuda", layout, kernel=kernel, dtype=result, pad=pad), a, b)


@pytest.mark.parametrize(
    ("capability", "dtype", "instruction", "rows"),
    # A single row is read in place, and memcheck would report the part of its last chunk that cp.async does not read.
    [(75, np.float16, "m16n8k8", 1), (89, E4M3, "e4m3.e4m3", 2)],
)
def test_edges_of_exact_allocations(capability, dtype, instruction, rows):
    """With no guard borders, so that compute-sanitizer sees any stray access."""
    a, b = random_values((rows, 1003), dtype), random_values((70, 1003), dtype)
    operands = ag.to_device(a, "cuda"), ag.to_device(b, "cuda").T
    plan = ag.plan(*operands, dtype=np.float32, kernel="cuda.mma")
    assert instruction in plan.source
    assert_product(plan(*operands), a, b.T)


@pytest.mark.parametrize("kernel", TILES)
@pytest.mark.parametrize("capability", [75])
def test_quantised_edges_of_exact_allocations(kernel, capability):
    weights, values = quantised.weights_of("int4", 72, 704)
    x = random_values((140, 704), np.float16)
    result = ag.matmul(ag.to_device(x, "cuda"), ag.to_device(weights.T, "cuda"), kernel=kernel)
    quantised.assert_product(np.asarray(result), x, values.T)
