"""Each quick path through another library's internals is probed, and its plain path gives the same bits."""

from typing import NamedTuple

import pytest

from anygemm.frameworks import numpy as numpy_adapter
from anygemm.runtimes.cpu import openmp
from anygemm.runtimes.cpu.native import arrays
from anygemm.support import probing
from tests.support import require
from tests.support.cpu import run_python

# This runs before anygemm is imported, since some probes run then.
SETUP = """
import hashlib, sys, types
verdicts = []
holds = lambda probe: verdicts.append(bool(probe())) or {trusts}
sys.modules["anygemm.support.probing"] = types.SimpleNamespace(holds=holds)
import numpy as np, anygemm as ag
x = np.random.default_rng(0).standard_normal((300, 300), np.float32)
results = []
"""
REPORT = """
bits = b"".join(np.asarray(each).tobytes() for each in results)
print(len(verdicts), all(verdicts), hashlib.sha256(bits).hexdigest())
"""
NUMPY = "results += [ag.matmul(x[1:], x), ag.matmul(x[1:], x), ag.matmul(x[0], x[1]), ag.matmul(x, x, x)]\n"
NUMPY += "results += [ag.matmul(x[:rows, :50], x[:40, :50].T) for rows in (1, 2, 30)]"
TORCH = """
import torch, anygemm.torch
t, layer = torch.from_numpy(x).to("{place}"), anygemm.torch.Linear(300, 300, bias=False, device="{place}")
with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if t.is_cuda else None):
    if t.is_cuda:
        torch.cuda.synchronize()
    for factor in (1, 2):
        layer.weight.data.copy_(factor * t)
        results += [ag.matmul(t, t).cpu(), layer(t).cpu()]
"""
WEBGPU = """
from anygemm.runtimes.registry import runtime_for
y = ag.to_device(x[:8, :8], "webgpu")
assert runtime_for("webgpu").time(lambda: results.append(y @ y)) > 0
"""


def compare_paths(script, least_probes):
    quick, plain = (
        run_python(SETUP.format(trusts=trusts) + script + REPORT, imports="", ANYGEMM_NUM_THREADS="2").split()
        for trusts in (True, False)
    )
    assert int(quick[0]) >= least_probes and quick[1] == "True"
    assert plain == quick


def test_numpy_arrays():
    compare_paths(NUMPY, 2)


def test_tensors(place):
    compare_paths(TORCH.format(place=place), 5 if place == "cpu" else 4)


def test_webgpu_timestamps():
    require("webgpu")
    compare_paths(WEBGPU, 1)


def test_a_probe_notices_a_field_that_has_moved(monkeypatch):
    monkeypatch.setattr(numpy_adapter, "_DATA_FIELD", numpy_adapter._DATA_FIELD + 8)
    assert not probing.holds(numpy_adapter._layout_holds)
    fields = ["data", "dimensions", "strides", "shape", "base", "dtype", "flags"]
    monkeypatch.setattr(arrays, "NumpyArray", NamedTuple("Swapped", [(name, int) for name in fields]))
    assert not probing.holds(arrays.layouts_hold)


@pytest.mark.parametrize("library", [object(), type("Idle", (), {"__getattr__": lambda *_: lambda *_: 1})()])
def test_a_probe_notices_a_library_without_a_working_openmp(library):
    assert not probing.holds(lambda: openmp._runs_a_region(library))
