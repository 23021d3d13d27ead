"""The CUDA runtime on its own, with kernels too small to be at fault."""

import threading

import numpy as np
import pytest

import anygemm as ag
from anygemm.generators.gpu import GpuLaunch, Pointer, Scalar, TensorMap
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError
from tests.support import require

pytest.importorskip("cuda.core")

SOURCE = r"""
struct Terms { char small; double wide; const float* x; };
struct alignas(64) Map { char bytes[128]; };

extern "C" __global__ void combine(int count, Terms terms, float scale, float* y) {
    for (int i = blockIdx.z * blockDim.x + threadIdx.x; i < count; i += gridDim.z * blockDim.x)
        y[i] = terms.x[i] * scale + terms.small + (float)terms.wide;
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void fill_box(int value, const __grid_constant__ Map map) {
    extern __shared__ __align__(128) int box[];
    for (int i = 0; i < 8; ++i) box[i] = value + i;
    asm volatile("griddepcontrol.wait;\n fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2];\n"
                 "cp.async.bulk.commit_group;\n cp.async.bulk.wait_group 0;"
                 :: "l"(&map), "r"(2 * blockIdx.x), "r"((unsigned)__cvta_generic_to_shared(box)) : "memory");
}
#endif
"""


@pytest.fixture
def runtime():
    return runtime_for(require("cuda"))


def test_compiles_with_no_gpu():
    from anygemm.runtimes.cuda.compiler import compile_cubin, resource_report

    assert compile_cubin(SOURCE, 90).startswith(b"\x7fELF")
    assert "0 bytes spill stores" in resource_report(SOURCE, 75)


def test_an_old_gpu_is_told_which_compiler_it_needs():
    from anygemm.runtimes.cuda.compiler import compile_cubin

    with pytest.raises(UnavailableError, match=r"extra \[cuda12\]"):
        compile_cubin(SOURCE, 30)


def test_arguments_follow_each_call_on_any_thread(runtime):
    arguments = (np.int32(999), (np.int8(3), np.float64(0.5), Pointer(0, 4)), Scalar(0, dtypes.FLOAT32), Pointer(1))
    shape = {"grid": (1, 1, 10**6), "block": (64, 1, 1), "persistent": True}
    launch = runtime.load(GpuLaunch(summary="", source=SOURCE, entry="combine", arguments=arguments, **shape))
    results = {}

    def work(scale):
        x, y = (ag.to_device(np.arange(size, dtype=np.float32), "cuda") for size in (1000, 999))
        launch([x._address, y._address], [np.float32(scale)], runtime.stream)
        results[scale] = y.numpy()

    work(2), work(3)
    thread = threading.Thread(target=work, args=(4,))
    thread.start(), thread.join()
    for scale in (2, 3, 4):
        assert (results[scale] == np.arange(1, 1000) * scale + 3.5).all()


def test_tensor_maps_follow_each_call(runtime):
    if runtime.device.capability < 90:
        pytest.skip("no TMA")
    arguments = (np.int32(10), TensorMap(Pointer(0), 4, (4, 4), (16,), (4, 2), 0))
    hopper = {"shared_memory": 100_000, "cluster": (2, 1), "persistent": True, "starts_early": True}
    step = GpuLaunch(
        summary="", source=SOURCE, entry="fill_box", grid=(2, 1, 1), block=(1, 1, 1), arguments=arguments, **hopper
    )
    launch, targets = runtime.load(step), [ag.to_device(np.zeros(16, np.int32), "cuda") for _ in range(3)]
    for target in targets:
        assert runtime.time(lambda target=target: launch([target._address], [], runtime.stream)) > 0
    for target in targets:
        assert target.numpy().tolist() == [*range(10, 18)] * 2


def test_the_device_works_after_running_out_of_memory(runtime):
    with pytest.raises(MemoryError):
        runtime.allocate(runtime.device.memory, runtime.stream)
    assert ag.to_device(np.arange(3), "cuda").numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("driver", "packages", "advice"),
    [
        (12080, 13, r"CUDA 12.8, .* CUDA 13: update .* uninstall nvidia-cuda-nvrtc and install the extra \[cuda12\]"),
        (11080, 12, "CUDA 12: update the driver$"),
    ],
)
def test_packages_newer_than_the_driver_say_which_to_install(monkeypatch, driver, packages, advice):
    from anygemm.runtimes.cuda import compiler, runtime

    monkeypatch.setattr(compiler, "_bindings_major", lambda: 12)
    monkeypatch.setattr(compiler, "_nvrtc_facts", lambda: (f"{packages}.0", [90]))
    monkeypatch.setattr(runtime.cu, "cuDriverGetVersion", lambda: (0, driver))
    with pytest.raises(UnavailableError, match=advice):
        runtime.discover()
    for newer in (packages * 1000, 14000):
        compiler.check_driver(newer)


@pytest.mark.parametrize(("has_pools", "ratio"), [(1, 2), (0, 64)])
def test_the_device_is_asked_for_its_pools_and_its_float64_speed(monkeypatch, has_pools, ratio):
    from anygemm.runtimes.cuda import runtime

    answers = {"MEMORY_POOLS_SUPPORTED": has_pools, "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": ratio}

    def attribute(name, index):
        return 0, answers.get(name.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 9)

    monkeypatch.setattr(runtime.cu, "cuDeviceGetAttribute", attribute)
    monkeypatch.setattr(runtime.cu, "cuDeviceGetName", lambda *_: (0, b"described"))
    monkeypatch.setattr(runtime.cu, "cuDeviceTotalMem", lambda _: (0, 1 << 30))
    device = runtime._describe(0)
    assert (device.has_memory_pools, device.float64_ratio) == (has_pools, ratio)


def test_in_a_graph_a_launch_starts_early_only_after_one_that_lets_it(runtime):
    torch = pytest.importorskip("torch")
    from anygemm.runtimes.cuda.driver import call, cu

    if runtime.device.capability < 90:
        pytest.skip("no launch starts early")
    x, y = torch.eye(256, device="cuda").half().roll(1, 0), torch.empty(3, 256, 256, device="cuda").half()

    def chain():
        y.zero_()
        ag.matmul(x, x, out=y[0], kernel="cuda.wgmma")
        ag.matmul(y[0], x, out=y[1], kernel="cuda.wgmma")
        y[1].mul_(2)
        ag.matmul(y[1], x, out=y[2], kernel="cuda.wgmma")

    for _ in range(4):  # so that the calls have their fast path
        chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        chain()
    recording = cu.CUgraph(graph.raw_cuda_graph())
    *_, edges, count = call(cu.cuGraphGetEdges, recording, 4)
    assert count == 4 and sum(edge.type != 0 for edge in edges) == 1
    y.fill_(7)
    graph.replay()
    assert torch.equal(y[2], 2 * x.roll(3, 0))
