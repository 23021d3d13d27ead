"""Each array library in and out, on the CPU and on CUDA."""

import copy
import gc
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from tests.support import require, small_integers

A, B = small_integers((72, 40), np.float32, 1), small_integers((40, 56), np.float32, 2)
cpu_and_cuda = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda_torch(torch):
    require("cuda")
    return torch


@pytest.fixture
def cupy():
    require("cuda")
    return pytest.importorskip("cupy")


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arrays_chain_on_their_device(device):
    a, b = ag.to_device(A, device), ag.to_device(np.asfortranarray(B), device)
    result = (a @ b) @ b.T
    ag.synchronize(device)
    assert (type(result), result.shape, result.dtype) == (ag.Array, (72, 40), np.float32)
    assert (result.numpy() == A @ B @ B.T).all()
    assert (ag.to_device(result.T, "cpu").numpy() == (A @ B @ B.T).T).all()


@pytest.mark.parametrize("value", [np.float32(3), A[::-2, ::3], np.ones((0, 4)), A.astype(">f4"), [True, False]])
def test_to_device_round_trip(device, value):
    np.testing.assert_array_equal(ag.to_device(value, device).numpy(), value)


def test_a_copy_of_an_array_has_memory_of_its_own(device):
    original = ag.to_device(A, device)
    twin = copy.deepcopy(original)
    ag.matmul(original, ag.to_device(np.zeros((40, 40), np.float32), device), out=original)
    assert twin.device == original.device and (twin.numpy() == A).all()


@cpu_and_cuda
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int8", "bool", "complex128"])
def test_arrays_leave_by_dlpack_and_outlive_us(torch, device, name):
    values = small_integers((3, 4), name)
    tensor = torch.from_dlpack(ag.to_device(values, device).T)
    gc.collect()
    assert (tensor.dtype, tensor.device.type) == (getattr(torch, name), device)
    assert tensor.cpu().to(torch.complex64).tolist() == values.T.astype(complex).tolist()


@cpu_and_cuda
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "int32"])
def test_tensors_in_and_out(torch, device, name):
    a, b = (torch.tensor(x, device=device).to(getattr(torch, name)) for x in (A, B))
    result = ag.gemm(a, b, alpha=torch.tensor(2), bias=b[0], dtype=torch.float32)
    assert (result.dtype, result.device) == (torch.float32, a.device) and result.is_contiguous()
    assert result.tolist() == (2 * A @ B + B[0]).tolist()
    assert ag.matmul(a[0], b[:, 0]).shape == ()
    for _ in range(2):
        assert ag.matmul(a, b).tolist() == (A @ B).tolist()
        assert ag.matmul(a[1:, 1:], b[1:]).tolist() == (A[1:, 1:] @ B[1:]).tolist()


@cpu_and_cuda
def test_lazy_conjugates_and_negations(torch, device):
    x = torch.tensor(small_integers((9, 9), np.complex64), device=device)
    negated = x.conj().imag
    assert x.conj().is_conj() and negated.is_neg()
    assert torch.equal(ag.matmul(x, x), x @ x)
    assert torch.equal(ag.gemm(x.conj(), x.mH, x.conj()), x.conj() @ x.mH + x.conj())
    assert torch.equal(ag.matmul(x.imag, x.real), -ag.matmul(negated, x.real))
    assert torch.equal(ag.gemm(negated, x.real, negated), -(x.imag @ x.real) - x.imag)
    assert torch.equal(ag.matmul(x, x, out=torch.empty_like(x).conj()), x @ x)


def test_tensors_that_cannot_be_read(torch):
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match="dense"):
        ag.matmul(x.to_sparse(), x)
    with pytest.raises(MemoryError):
        ag.matmul(x[:1, :1].expand(2**24, 1), x[:1, :1].expand(1, 2**24))


def test_tensors_mix_with_numpy_on_the_host(torch):
    assert type(ag.matmul(A, torch.tensor(B))) is type(ag.gemm(torch.tensor(A), B.tolist(), bias=B[0])) is torch.Tensor


@cpu_and_cuda
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_jax_arrays_in_and_out(device, dtype):
    jax = pytest.importorskip("jax")
    where = jax.devices(device)[0]
    a, b = (jax.device_put(x.astype(dtype), where) for x in (A, B))
    result = ag.gemm(a + 0, b, bias=b[0], dtype=jax.numpy.float32)
    assert isinstance(result, jax.Array) and result.devices() == {where}
    assert (np.asarray(result + 1) == A @ B + B[0] + 1).all()
    with pytest.raises(ValueError, match="read-only"):
        ag.matmul(a, b, out=result)


@cpu_and_cuda
def test_any_dlpack_producer(device):
    a, b = (OnlyDlpack(ag.to_device(x, device)) for x in (A, np.asfortranarray(B)))
    assert (np.asarray(ag.matmul(a, b)) == A @ B).all()


def test_cupy_arrays_on_their_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        a, b = cupy.asarray(A, "f2"), cupy.asarray(B, "f2")
        result = ag.matmul(a[::-1] * 1, b[:, ::-1])
        assert type(result) is cupy.ndarray
        assert (result.get() == A[::-1] @ B[:, ::-1]).all()


def test_any_cuda_array_interface_producer(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        arrays = cupy.asarray(A), cupy.asarray(B.T.copy()).T, cupy.zeros((72, 56), "f4")
        a, b, out = (SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__) for x in arrays)
        assert (ag.matmul(a, b).numpy() == A @ B).all()
        assert ag.matmul(a, b, out=out) is out
        assert (arrays[2].get() == A @ B).all()


# A product with no workspace, one with padded copies, and one with split-K sums.
STREAM_SHAPES = pytest.mark.parametrize(("m", "n", "k"), [(512, 512, 512), (1023, 1025, 1021), (64, 64, 65536)])


@STREAM_SHAPES
def test_two_streams_at_once_with_no_host_sync(cuda_torch, m, n, k):
    torch, seen = cuda_torch, {}
    a, b = (torch.zeros(2, *shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (k, n)))
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            b[index].fill_(1)
            for value in range(1, 6):
                torch.cuda._sleep(2_000_000)
                a[index].fill_(value + index)
                seen[index, value] = (ag.matmul(a[index], b[index], dtype=torch.float32) == k * (value + index)).all()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.cuda.synchronize()
    assert [bool(is_right) for is_right in seen.values()] == [True] * 10


@STREAM_SHAPES
def test_graph_capture(cuda_torch, m, n, k):
    torch = cuda_torch
    a, b = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (k, n)))
    packed = ag.pack(b)

    def work():
        return ag.gemm(a, b, alpha=2, dtype=torch.float32) + ag.matmul(a, packed, dtype=torch.float32)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    a.fill_(2)
    graph.replay()
    assert (result == 6 * k).all()


def test_cuda_works_after_refusals(cuda_torch):
    x = cuda_torch.ones(64, 64, dtype=cuda_torch.float16, device="cuda")
    with pytest.raises(MemoryError):
        ag.matmul(x[:1, :1].expand(2**20, 1), x[:1, :1].expand(1, 2**20))
    with pytest.raises(ValueError, match="a is on cuda:0 but b is on cpu"):
        ag.matmul(x, x.cpu())
    assert (ag.matmul(x, x) == 64).all()


def test_another_current_context_is_left_as_it_was(cuda_torch):
    from anygemm.runtimes.cuda.driver import call, cu

    x = ag.to_device(np.ones((64, 64), np.float16), "cuda")
    other = call(cu.cuCtxCreate, None, 0, 0)
    try:
        assert ((x @ x).numpy() == 64).all()
        assert int(call(cu.cuCtxGetCurrent)) == int(other)
    finally:
        cu.cuCtxDestroy(other)


def test_a_second_gpu(cuda_torch):
    require("cuda:1")
    x = cuda_torch.ones(64, 64, dtype=cuda_torch.float16, device="cuda:1")
    result = ag.matmul(x, x)
    assert result.device == x.device and (result == 64).all() and cuda_torch.cuda.current_device() == 0
