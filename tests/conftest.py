import gc
import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from anygemm.call.cache import forget_plans
from anygemm.cli import main
from anygemm.runtimes.registry import runtime_for
from tests.support import require

# Triton reads this on import. Without a GPU, its interpreter is the only way to run its kernels.
if not shutil.which("nvidia-smi") and not shutil.which("rocminfo"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Else the worker that imports JAX takes three quarters of the GPU's memory from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("ANYGEMM_TEST_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    # Binaries last from run to run, but the developer's own tuning stays out of the tests.
    if "ANYGEMM_CACHE_DIR" not in os.environ and hasattr(config, "cache"):
        os.environ["ANYGEMM_CACHE_DIR"] = str(config.cache.mkdir("anygemm"))


@pytest.fixture(autouse=True, scope="session")
def cheap_garbage_collection():
    """Generating kernels makes many objects, and each full sweep would walk all of PyTorch's and JAX's too."""
    gc.freeze()
    gc.set_threshold(20_000)
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def kept_wgsl():
    """Writes each WGSL kernel that the tests compile into the folder ANYGEMM_TEST_WGSL, for `.ci/tint.mjs`."""
    with pytest.MonkeyPatch.context() as patch:
        if folder := os.environ.get("ANYGEMM_TEST_WGSL"):
            from anygemm.runtimes.webgpu import WebGpuRuntime

            def load(runtime, launch, load=WebGpuRuntime.load):
                name = f"{launch.entry}-{hashlib.sha256(launch.source.encode()).hexdigest()[:12]}.wgsl"
                Path(folder, name).write_text(launch.source, encoding="utf-8")
                return load(runtime, launch)

            patch.setattr(WebGpuRuntime, "load", load)
        yield


@pytest.fixture(params=["cpu", "cuda", "opencl", "webgpu"])
def device(request):
    return require(request.param)


@pytest.fixture(params=["cuda", "opencl", "webgpu"])
def gpu(request):
    return require(request.param)


@pytest.fixture
def patch_planner(monkeypatch):
    """Sets an attribute that plans depend on, for one test."""

    def change(*arguments):
        monkeypatch.setattr(*arguments)
        forget_plans()

    yield change
    forget_plans()


@pytest.fixture
def pretend(patch_planner):
    """Gives a device other limits for one test."""

    def change(device, **limits):
        runtime = runtime_for(require(device))
        patch_planner(runtime, "device", replace(runtime.device, **limits))

    return change


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """A device as PyTorch names it."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture
def random(place):
    """Makes seeded tensors, by default float64 ones that want gradients."""
    import torch

    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float64, grad=True):
        return torch.randn(shape, dtype=dtype, generator=generator).to(place).requires_grad_(grad)

    return make


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs a command line in this process."""

    def run(line, *more):
        with pytest.raises(SystemExit) as ending:
            main([*line.split(), *more])
        return Outcome(ending.value.code or 0, *capsys.readouterr())

    return run
