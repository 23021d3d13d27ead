from dataclasses import replace

import pytest
from support import require

from anygemm import dispatch
from anygemm.runtimes.registry import runtime_for


@pytest.fixture(params=["cuda", "opencl", "webgpu"])
def gpu(request):
    return require(request.param)


@pytest.fixture
def pretend(monkeypatch):
    """Gives a device other limits for one test."""

    def change(device, **limits):
        runtime = runtime_for(require(device))
        monkeypatch.setattr(runtime, "device", replace(runtime.device, **limits))
        dispatch.forget_plans()

    yield change
    dispatch.forget_plans()
