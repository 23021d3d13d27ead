"""X @ X.T is recognised from its operands, and comes out exactly symmetric."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.support.errors import UnsupportedError
from tests.support import Guarded, assert_product, natural_result, random_values


def gram(values, device, layout="row", out_layout="row", **options):
    x, dtype = Guarded(values, device, layout, pad=1), natural_result(values.dtype)
    out = Guarded(np.empty((*values.shape[:-1], values.shape[-2]), dtype), device, out_layout, poisoned=True)
    ag.gemm(x.array, x.view(lambda host: host.mT), out=out.array, dtype=dtype, **options)
    return out.read()


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64", "int8"])
@pytest.mark.parametrize(("shape", "layout"), [((150, 700), "col"), ((2, 67, 300), "row"), ((9, 5000), "row")])
def test_the_result_is_exactly_symmetric(device, dtype, shape, layout):
    if device == "webgpu" and dtype == "complex64":
        pytest.skip("WebGPU has no complex types")
    values = random_values(shape, dtype)
    result = gram(values, device, layout, out_layout=layout)
    assert_product(result, values, values.mT)
    assert (result == result.mT).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_every_kernel_takes_it(device, dtype):
    if device == "webgpu" and dtype == "complex64":
        pytest.skip("WebGPU has no complex types")
    values, taken = random_values((2, 14, 13), dtype), 0
    for kernel in (each for each in ag.kernels(device) if device == "cpu" or each.rung in (None, 0) or each.automatic):
        try:
            result = gram(values, device, "col", kernel=kernel)
        except UnsupportedError as error:
            assert "symmetric" not in str(error)
            continue
        assert_product(result, values, values.mT, kernel)
        assert (result == result.mT).all() or str(kernel).startswith("triton"), kernel
        taken += 1
    assert taken >= 3


def test_an_epilogue_sees_both_triangles(device):
    values, bias = random_values((300, 2000), "f4"), random_values((300,), "f4", 1)
    result = gram(values, device, alpha=0.5, bias=Guarded(bias, device).array, activation="relu")
    assert_product(result, values, values.T, epilogue=lambda x, bias: np.maximum(x / 2 + bias, 0), operands=[bias])
    result = gram(values, device, alpha=0.5, activation="relu")
    assert_product(result, values, values.T, epilogue=lambda x: np.maximum(x / 2, 0))


@pytest.mark.parametrize("memory", [None, 200_000])
def test_host_arrays_on_another_device_or_in_blocks(device, memory):
    x = random_values((300, 200), "f4")
    assert_product(ag.matmul(x.T, x, device=device, memory=memory), x.T, x)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_call_is_not_taken_for_another_that_differs_only_in_its_addresses(library):
    convert = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray
    x, y = (random_values((400, 300), "f4", seed) for seed in (0, 1))
    planned = ag.plan(convert(x), convert(x).T)
    for multiply in (ag.matmul, planned):
        for left, right in [(x, x), (x, x), (x, y), (x, y), (y, y), (y, x)]:
            assert_product(multiply(convert(left), convert(right).T), left, right.T)


def test_only_a_true_transpose_counts():
    x = random_values((2, 2, 2, 300, 300), "f4")
    one = x[0, 0, 0]
    assert "symmetric" in str(ag.plan(one, one.T)) and "symmetric" in str(ag.plan(one.T[::2], one[:, ::2]))
    for a, b in [(one, one), (one[:200], one.T), (one[:150], one[::2].T), (x[0, 0], one.T), (x, x.swapaxes(0, 1).mT)]:
        assert "symmetric" not in str(ag.plan(a, b))
        assert_product(ag.matmul(a, b), a, b)
    assert_product(ag.matmul(one, one.view("i4").T), one, one.view("i4").T)


def test_a_conjugate_transpose_is_not_mirrored():
    x = pytest.importorskip("torch").from_numpy(values := random_values((300, 300), "c8"))
    assert_product(ag.matmul(x, x.mH), values, values.conj().T)
