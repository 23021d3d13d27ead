import gc
import importlib
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import anygemm as ag
from anygemm.runtimes.buffer_pool import BufferPool
from anygemm.runtimes.registry import runtime_for
from anygemm.support.errors import UnavailableError
from tests.support import on_linux, require, small_integers

POCL = "Portable Computing Language"


@pytest.fixture(params=["opencl", "webgpu"])
def portable(request):
    return require(request.param)


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


def test_timing_runs_the_work_once_even_if_it_waits_for_the_device(portable):
    ones = ag.to_device(np.ones((8, 8), np.float32), portable)
    total = ag.to_device(np.zeros((8, 8), np.float32), portable)
    seen = []

    def work():
        ag.gemm(ones, ones, total, out=total)
        seen.append(total.numpy()[0, 0])
        ag.gemm(ones, ones, total, out=total)

    assert runtime_for(portable).time(work) > 0
    assert (seen, total.numpy()[0, 0]) == ([8], 16)


def test_a_buffer_past_the_limit_is_a_memory_error_and_the_next_call_works(portable):
    with pytest.raises(MemoryError, match="one buffer"):
        runtime_for(portable).allocate(1 << 50, None)
    a = small_integers((8, 8), "float32")
    np.testing.assert_array_equal(ag.matmul(a, a, device=portable), a @ a)


def test_repeated_calls_make_no_new_buffers(portable, monkeypatch):
    a = ag.to_device(np.ones((8, 4096), np.float32), portable)
    plan = ag.plan(a, a.T, kernel=f"{portable}.blocked:split_k=4")
    assert plan.workspace == 4 * 8 * 8 * 4
    plan(a, a.T)
    gc.collect()
    monkeypatch.setattr(runtime_for(portable)._pool, "_create", None)
    for _ in range(200):
        plan(a, a.T)
    assert (plan(a, a.T).numpy() == 4096).all()


def test_the_pool_lends_a_buffer_to_one_user_and_keeps_few():
    pool = BufferPool(lambda size: object())
    first, second = pool.lend(100), pool.lend(100)
    buffer = first.address.buffer
    assert buffer is not second.address.buffer
    del first
    assert pool.lend(100).address.buffer is buffer
    pool.lend(200 << 20)
    pool.lend(100 << 20)
    assert pool.lend(100).address.buffer is not buffer


@pytest.mark.parametrize(
    ("kind", "variable", "advice"),
    [("opencl", "OCL_ICD_VENDORS", "pocl-opencl-icd"), ("webgpu", "VK_ICD_FILENAMES", "mesa-vulkan-drivers")],
)
@on_linux
def test_a_missing_driver_says_what_to_install(kind, variable, advice, tmp_path):
    require(kind)
    hidden = dict.fromkeys([variable, "VK_DRIVER_FILES", "OCL_ICD_FILENAMES"], str(tmp_path))
    assert advice in run_python(f"import anygemm; anygemm.synchronize({kind!r})", **hidden).stderr


def offer_opencl_devices(monkeypatch, *drivers):
    """Each driver is a platform's name, a kind of device and a version."""
    cl = pytest.importorskip("pyopencl")
    opencl = importlib.import_module("anygemm.runtimes.opencl")
    devices = [
        Mock(platform=SimpleNamespace(name=name), type=getattr(cl.device_type, kind), driver_version=version)
        for name, kind, version in drivers
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: [Mock(get_devices=lambda: devices)])
    monkeypatch.setattr(opencl, "_describe", lambda device, index: (index, device.driver_version))
    return [runtime.device for runtime in opencl.discover()]


@pytest.mark.parametrize("version", ["5.0+debian", "6.0"])
def test_a_pocl_that_miscompiles_is_refused_by_name(version, monkeypatch):
    with pytest.raises(UnavailableError, match=f"PoCL {re.escape(version)} .* wrong results"):
        offer_opencl_devices(monkeypatch, (POCL, "CPU", version))


def test_a_pocl_that_miscompiles_leaves_the_other_devices(monkeypatch):
    drivers = [(POCL, "CPU", "5.0"), (POCL, "CPU", "7.1"), ("Intel(R) OpenCL", "CPU", "6.1"), (POCL, "GPU", "6.0")]
    assert offer_opencl_devices(monkeypatch, *drivers) == [(0, "6.0"), (1, "7.1"), (2, "6.1")]


def test_triton_can_be_imported_after_webgpu_has_started():
    require("webgpu")
    pytest.importorskip("triton")
    assert run_python("import anygemm; anygemm.synchronize('webgpu'); import triton").returncode == 0
