"""`pack`, on every device."""

import copy
import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm.support import dtypes
from tests.support import (
    assert_product,
    dense_kernels,
    exact_product,
    natural_result,
    on_device,
    random_values,
    small_integers,
)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type(dtype):
    for m, shape in [(1, (70, 150)), (40, (2, 1101, 37)), (3, (300, 5))]:
        a, b = random_values((m, shape[-2]), dtype), random_values(shape, dtype, seed=1)
        assert_product(ag.matmul(a, ag.pack(b), dtype=natural_result(dtype)), a, b)


@pytest.mark.parametrize("b_type", ["float32", "bfloat16", "int8", "uint8", ">f8"])
@pytest.mark.parametrize("a_type", ["float32", "bfloat16", "int8", "uint8", "complex64"])
def test_any_type_of_a(a_type, b_type):
    a, b = small_integers((19, 67), a_type), small_integers((67, 130), b_type)
    result = ag.matmul(a, ag.pack(b), dtype="int32" if a.dtype.kind in "iu" and b.dtype.kind in "iu" else None)
    np.testing.assert_array_equal(result.astype(complex), exact_product(a, b))


@pytest.mark.parametrize("kernel", [each for each in dense_kernels("cpu") if str(each) != "cpu.first_true"], ids=str)
def test_any_kernel(kernel):
    a, b = small_integers((1, 16), "float32"), small_integers((16, 16), "float32")
    if str(kernel).startswith("triton"):
        pytest.importorskip("triton"), pytest.importorskip("torch")
        a, b = a.astype("float16"), b.astype("float16")  # for the tensor cores
    np.testing.assert_array_equal(ag.matmul(a, ag.pack(b), kernel=kernel), exact_product(a, b))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_on_each_device(device, dtype):
    result_type = natural_result(dtype)
    a, b = small_integers((21, 35), dtype), small_integers((3, 35, 19), dtype)
    for each in (b, b.mT.copy().mT, b[0, :, 0], np.broadcast_to(b[0], b.shape)):
        for packed, lhs in ((ag.pack(on_device(each, device)), on_device(a, device)), (ag.pack(each), a)):
            assert (packed.shape, packed.dtype) == (each.shape, each.dtype)
            np.testing.assert_array_equal(
                ag.matmul(lhs, packed, dtype=result_type, device=device), a.astype(float) @ each
            )
    expected = np.concatenate([exact_product(a[:4], b[0]), exact_product(a[4:20], b[2]), np.zeros((1, 19))])
    for packed, lhs in ((ag.pack(on_device(b, device)), on_device(a, device)), (ag.pack(b), a)):
        result = ag.grouped_matmul(lhs, packed, [4, 4, 20], dtype=result_type, device=device)
        np.testing.assert_array_equal(result, expected)


def test_it_is_a_snapshot_that_works_wherever_b_does():
    a, b, bias = small_integers((5, 40), "float32"), small_integers((40, 90), "float32"), np.ones(90, np.float32)
    expected, packed = a @ b, ag.pack(b)
    b.fill(np.nan)
    np.testing.assert_array_equal(a @ copy.deepcopy(packed), expected)
    np.testing.assert_array_equal(ag.matmul(a[0], ag.pack(packed)), expected[0])
    np.testing.assert_array_equal(ag.matmul(a, packed, out=np.empty((90, 5), np.float32).T, memory=1 << 25), expected)
    np.testing.assert_array_equal(ag.plan(a, packed, bias=bias)(a, packed, bias=bias), expected + 1)


def test_rows_have_the_same_bits_as_without_packing_if_batch_invariant():
    a, b = random_values((50, 1300), "float32"), random_values((1300, 100), "float32")
    assert (
        ag.matmul(a[7], ag.pack(b), batch_invariant=True).tobytes()
        == ag.matmul(a, b, batch_invariant=True)[7].tobytes()
    )


def test_tensors():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(3, 40, dtype=torch.complex64), torch.full((40, 50), 1j)
    assert torch.equal(ag.matmul(a, ag.pack(b.conj())), a @ b.conj())


@pytest.mark.parametrize("shape", [(0, 20), (20, 0), (0, 20, 20)])
def test_empty(shape):
    a = np.ones((3, shape[-2]))
    np.testing.assert_array_equal(ag.matmul(a, ag.pack(np.ones(shape))), a @ np.ones(shape))


def test_misuse_is_named():
    x = np.ones((20, 20))
    packed = ag.pack(x)
    for call, error, message in [
        (lambda: ag.matmul(packed, x), TypeError, "a is packed"),
        (lambda: ag.matmul(x, x, out=packed), TypeError, "out is packed"),
        (lambda: ag.gemm(x, x, bias=packed), TypeError, "bias is packed"),
        (lambda: ag.to_device(packed, "cpu"), TypeError, "packed"),
        (lambda: pickle.dumps(packed), TypeError, "pack it again"),
        (lambda: ag.matmul(x[:, :5], packed), ValueError, "mismatch"),
        (lambda: ag.pack(np.array([["a"]])), TypeError, "<U1"),
        (lambda: ag.pack(3.0), ValueError, "scalar"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("side", [2, 64])
def test_a_packed_array_cannot_be_moved(side):
    with pytest.raises(TypeError, match="can only be the b"):
        ag.to_device(ag.pack(np.ones((side, side), "f4")), "cpu")
