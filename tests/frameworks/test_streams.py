"""Memory that we share with other libraries on a GPU, on their streams and in their graphs."""

import gc
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import anygemm as ag
from anygemm.runtimes.registry import runtime_for
from tests.support import require

SIDE = 2048
SLOW = {"kernel": "cuda.naive"}  # some 20 ms at that size


@pytest.fixture
def torch():
    require("cuda")
    torch = pytest.importorskip("torch")
    torch.ones(1, device="cuda").min().clone().eq(1).all()  # loading a kernel may wait for the device, and hide a race
    return torch


@pytest.fixture(params=["this driver", "before CUDA 12.5"])
def any_driver(request, monkeypatch):
    require("cuda")
    if request.param != "this driver":
        monkeypatch.setattr("anygemm.runtimes.cuda.streams.has_context_events", lambda: False)


def capturing(torch, graph):
    """Strict with this thread alone: once JAX has used the GPU, a thread of its own spoils any long capture."""
    gc.collect()
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def filled(value, side=SIDE):
    return ag.to_device(np.full((side, side), value, np.float32), "cuda")


def by_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def by_interface(array):
    return SimpleNamespace(__cuda_array_interface__={**array.__cuda_array_interface__, "stream": None}, owner=array)


def shared(torch, way, value):
    """A tensor, and the same memory as we are given it."""
    if way == "exported":
        array = filled(value)
        return torch.from_dlpack(array), array
    tensor = torch.full((SIDE, SIDE), float(value), device="cuda")
    return tensor, {"dlpack": by_dlpack, "interface": by_interface, "to_device": lambda x: ag.to_device(x, "cuda")}[
        way
    ](tensor)


every_way = pytest.mark.parametrize("way", ["exported", "dlpack", "interface", "to_device"])


@every_way
def test_a_shared_result_is_read_after_our_work_on_any_stream(torch, any_driver, way):
    tensor, out = shared(torch, way, 0)
    ones, side = filled(1), torch.cuda.Stream()
    for value in (1, 2, 3):
        ag.matmul(filled(value), ones, out=out, **SLOW)
        with torch.cuda.stream(side):
            assert tensor.min().item() == value * SIDE


@every_way
def test_a_shared_operand_is_read_between_the_writes_around_our_call(torch, any_driver, way):
    tensor, operand = shared(torch, way, 0)
    ones, side = filled(1), torch.cuda.Stream()
    for value in (1, 2, 3):
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            tensor.fill_(value)
        result = ag.matmul(operand, ones, **SLOW)
        with torch.cuda.stream(side):
            tensor.fill_(-1)
        assert (result.numpy() == value * SIDE).all()


@every_way
def test_sharing_does_not_make_the_host_wait(torch, way):
    (_, out), ones, side = shared(torch, way, 0), filled(1), torch.cuda.Stream()
    ag.matmul(ones, ones, out=out)
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
    ag.matmul(ones, ones, out=out)
    assert not side.query()


def test_exported_memory_is_not_reused_while_another_stream_reads_it(torch, any_driver):
    ones, side = filled(1), torch.cuda.Stream()
    ones @ ones
    for value in (1, 2, 3):
        array = filled(value)
        tensor = torch.from_dlpack(array)
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            copy = tensor.clone()
        del array, tensor
        others = [ones @ ones for _ in range(3)]
        torch.cuda.synchronize()
        assert (copy == value).all() and (others[0].numpy() == SIDE).all()


def test_exported_memory_is_reused_in_the_end(torch):
    ones = filled(1)
    assert len({torch.from_dlpack(ones @ ones).data_ptr() for _ in range(100)}) < 10


def test_a_packed_array_is_ready_on_any_stream(torch):
    ones, a = filled(1), torch.ones(4, SIDE, device="cuda")
    for value in (1, 2, 3):
        packed = ag.pack(ag.matmul(filled(value), ones, **SLOW))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert ag.matmul(a, packed).min().item() == value * SIDE**2


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_jax_operands_can_be_donated_straight_after_the_call(device):
    jax = pytest.importorskip("jax")
    overwrite, options = jax.jit(lambda x: x * 0 - 1, donate_argnums=0), SLOW if device == "cuda" else {}
    side = SIDE if options else 64
    for value in (1, 2, 3):
        a, b = (
            jax.device_put(np.full((side, side), each, np.float32), jax.devices(device)[0]) + 0 for each in (value, 1)
        )
        addresses = [each.unsafe_buffer_pointer() for each in (a, b)]
        result = ag.matmul(a, b, **options)
        with warnings.catch_warnings(action="error"):
            assert [overwrite(each).unsafe_buffer_pointer() for each in (a, b)] == addresses
        assert a.is_deleted() and b.is_deleted() and result.min() == result.max() == value * side


@pytest.mark.parametrize("side", [64, 1023])
def test_a_graph_holds_products_of_arrays(torch, side):
    a, b, out = filled(1, side), filled(1, side), filled(0, side)
    source, graph = torch.from_dlpack(a), torch.cuda.CUDAGraph()
    dropped = [filled(7, side), torch.from_dlpack(filled(7, side))]
    with capturing(torch, graph):
        result = (a @ b) @ b.T
        dropped.clear()
        ag.gemm(a, b, out=out, dtype=np.float32, epilogue=lambda x: x + side % 7)
        del b
        gc.collect()
    others = [filled(-1, side) for _ in range(5)]  # in whatever memory has been freed
    for value in (2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            source.fill_(value)
            graph.replay()
        assert (result.numpy() == value * side**2).all() and (out.numpy() == value * side + side % 7).all()
    assert all((each.numpy() == -1).all() for each in others)

    runtime = runtime_for("cuda")
    loans = list(runtime._loans[-3:])
    assert loans and not any(loan.is_over for loan in loans)
    del graph
    while any(loan in runtime._loans for loan in loans):  # the driver tells us on a thread of its own
        ag.synchronize("cuda")


def test_a_graph_of_cupys_holds_them_too():
    require("cuda")
    cupy = pytest.importorskip("cupy")
    a, stream = filled(1, 64), cupy.cuda.Stream(non_blocking=True)
    source = cupy.from_dlpack(a)
    with stream:
        stream.begin_capture()
        result = a @ a
        graph = stream.end_capture()
        for value in (2, 3):
            source.fill(value)
            graph.launch(stream)
            assert (result.numpy() == 64 * value**2).all()


def test_what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(torch):
    x, host, graph = torch.ones(8, 8, device="cuda"), np.ones((2048, 2048), np.float32), torch.cuda.CUDAGraph()
    array = filled(1, 8)
    with capturing(torch, graph):
        for call in (array.numpy, *(lambda x=x: ag.matmul(x, x, device="cuda") for x in (host, host[:4, :4]))):
            with pytest.raises(RuntimeError, match="graph being captured"):
                call()
        result = ag.matmul(x, x)
    x.fill_(2)
    graph.replay()
    assert (result == 32).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_first_call_of_a_process_may_be_captured(torch, dtype):
    script = f"""if True:
        import torch, anygemm as ag
        x, graph = torch.ones(1023, 1023, device="cuda", dtype=torch.{dtype}), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = ag.matmul(x, x), ag.to_device(x, "cuda") @ ag.to_device(x, "cuda")
        x.fill_(2)
        graph.replay()
        assert (results[0] == 4092).all() and (results[1].numpy() == 4092).all()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_gpu_without_memory_pools():
    require("cuda")
    script = """if True:
        import dataclasses, numpy as np, anygemm as ag
        from anygemm.runtimes.cuda.driver import call, cu
        from anygemm.runtimes.registry import runtime_for
        runtime = runtime_for("cuda")
        runtime.device = dataclasses.replace(runtime.device, has_memory_pools=False)
        cu.cuMemPoolCreate = cu.cuMemAllocFromPoolAsync = cu.cuMemFreeAsync = None
        x, freed, free = np.ones((1023, 1023), np.float16), [], cu.cuMemFree
        cu.cuMemFree = lambda address: freed.append(address) or free(address)
        for _ in range(3):
            assert (ag.matmul(x, x, device="cuda") == 1023).all()
            assert ((ag.to_device(x, "cuda") @ ag.to_device(x, "cuda")).numpy() == 1023).all()
        assert len(freed) >= 12
    """
    subprocess.run([sys.executable, "-c", script], check=True)
