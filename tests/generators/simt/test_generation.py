"""What can be checked with no device: the CUDA kernels compile without spills, and choices and refusals make sense."""

import re
from dataclasses import fields, replace

import numpy as np
import pytest

from anygemm.core.normalise import CallArrays, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN
from anygemm.epilogue.tracing import gemm_formula
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import CudaDevice, GpuDevice
from anygemm.generators.simt import families
from anygemm.planning.choice import candidates
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from tests.support import cuda_compiler

PRODUCTION = "cuda.[bd][lio][ort]*"  # blocked, direct and dot4


def cuda_device(capability=90, **changes):
    device = CudaDevice(
        kind="cuda",
        name="a GPU",
        architecture=f"sm_{capability}",
        cores=132,
        memory=80 << 30,
        shared_memory=64 << 10,
        max_threads=1024,
        max_grid=(2**31 - 1, 65535, 65535),
        warp_size=32,
        bandwidth=3.35e12,
        clock=1.98e9,
        capability=capability,
        shared_memory_per_core=64 << 10,
        l2_cache=50 << 20,
    )
    return replace(device, **changes)


def product(m, n, k, dtype="float32", result=None, batch=(), **options):
    a, b = (View.dense(np.dtype(dtype), (*batch, *shape)) for shape in ((m, k), (k, n)))
    return normalise_matmul(
        PLAIN, Options(dtype=result and np.dtype(result), **options), CallArrays((a, b, None))
    ).problem


def steps_of(problem, kernel, device):
    choice = candidates(problem, device, kernel)[0]
    return choice.family.emit(problem, choice.config, Workspace(3))


def assert_no_spills(problem, kernel, capability):
    compiler = cuda_compiler()
    for step in steps_of(problem, kernel, cuda_device(capability)):
        report = compiler.resource_report(step.source, capability)
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, f"{step.summary}: {report}"


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize(
    "problem",
    [
        product(4096, 4096, 4096),
        product(4095, 4095, 4095),
        product(1024, 1024, 1024, dtypes.BFLOAT16),
        product(64, 64, 131072, dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E5M2),
        product(4096, 4096, 4096, "int8", "int32"),
        product(4095, 4095, 4095, "int8", "int32"),
        product(4097, 15, 4095, "int8", "int32"),
        product(2048, 2048, 2048, "float64"),
        product(2048, 2048, 2048, "complex128"),
        product(2048, 2048, 2048, "int64"),
        product(40000, 40000, 4096),
        product(1, 4096, 4096, "int16"),
        product(16, 16, 16, "float16", batch=(100000,)),
    ],
    ids=lambda problem: f"{problem.a.dtype}-{problem.m}",
)
def test_the_chosen_kernel_does_not_spill(problem, capability):
    assert_no_spills(problem, PRODUCTION, capability)


@pytest.mark.parametrize("capability", [75, 90])
def test_no_rung_spills(capability):
    for family in [family for family in families(cuda_device()) if family.rung is not None][:-1]:
        assert_no_spills(product(4096, 4096, 4096), family.name, capability)


@pytest.mark.parametrize(
    ("problem", "family"),
    [
        (product(3000, 5000, 2000), "cuda.blocked"),
        (product(3000, 5000, 2000, "uint8", "int32"), "cuda.dot4"),
        (product(1, 5000, 7000), "cuda.direct"),
        (product(5, 3, 6, batch=(50000,)), "cuda.direct"),
        (product(1, 5000, 7000, batch_invariant=True), "cuda.blocked"),
    ],
)
def test_each_kind_of_shape_gets_its_family(problem, family):
    assert candidates(problem, cuda_device(), PRODUCTION)[0].family.name == family


def test_a_deep_product_splits_k_unless_it_is_batch_invariant():
    assert candidates(product(60, 70, 100000), cuda_device(), PRODUCTION)[0].config.split_k > 50
    invariant = candidates(product(60, 70, 100000, batch_invariant=True), cuda_device(), PRODUCTION)
    assert {choice.config.split_k for choice in invariant} == {1}


def test_every_row_count_shares_a_dozen_kernels():
    counts = [*range(1, 40), *range(40, 4097, 61)]
    sources = {step.source for m in counts for step in steps_of(product(m, 4096, 4096), PRODUCTION, cuda_device())}
    assert len(sources) <= 12


@pytest.mark.parametrize(
    ("kernel", "changes", "reason"),
    [
        ("cuda.blocked:tile_m=48", {}, "power of two"),
        ("cuda.blocked:tile_m=256:tile_n=256:tile_k=64", {}, "workgroup"),
        ("cuda.blocked:tile_m=128:tile_n=128:tile_k=8:thread_m=4:thread_n=4", {"max_threads": 256}, "1024 threads"),
        ("cuda.blocked:tile_m=128:tile_n=128:tile_k=8:thread_m=16:thread_n=16", {}, "registers"),
        ("cuda.blocked:split_k=0", {}, "split_k must be"),
        ("cuda.direct:k_lanes=3", {}, "k_lanes must be"),
        ("cuda.dot4", {"capability": 60}, "compute capability 6.1"),
        ("cuda.naive", {"max_threads": 32}, "allows 32"),
    ],
)
def test_a_refusal_gives_its_reason(kernel, changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        candidates(product(500, 500, 500, "int8", "int32"), cuda_device(**changes), kernel)


def test_the_least_device_that_webgpu_allows_has_every_rung():
    device = cuda_device(kind="webgpu", max_threads=256, shared_memory=16384, registers=160)
    for family in families(device):
        steps = steps_of(product(4096, 4096, 4096, "int8", "int32"), family.name, device)
        assert max(step.block[0] for step in steps) <= 256


@pytest.mark.parametrize("capability", [70, 75])
def test_the_quick_tanh_is_used_only_where_it_exists(capability):
    compiler = cuda_compiler()
    formula, _, _ = gemm_formula(1, None, None, 1, None, None, None, np.tanh, ())
    view = View.dense(dtypes.BFLOAT16, (64, 64))
    [step] = steps_of(
        normalise_matmul(formula, Options(), CallArrays((view, view, None))).problem,
        "cuda.naive",
        cuda_device(capability),
    )
    # CUDA 13 has no target so old, so its preprocessor is told that it has.
    source = step.source.replace("__CUDA_ARCH__", str(capability * 10))
    marked = source.replace("tanh.approx", "no.such.instruction")
    if capability >= 75:
        with pytest.raises(Exception, match=r"no\.such|COMPILATION"):
            compiler.resource_report(marked, 75)
    else:
        assert "0 bytes spill" in compiler.resource_report(marked, 75)


@pytest.mark.parametrize("kernel", [None, "webgpu.naive"])
@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (2, 2, 2**24)])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_launch_on_webgpu_is_long_enough_to_reset_a_weak_gpu(shape, kernel, batch_invariant, monkeypatch):
    limits = {field.name: getattr(cuda_device(), field.name) for field in fields(GpuDevice)}
    device, problem = (
        GpuDevice(**limits | {"kind": "webgpu", "cores": 16}),
        product(*shape, batch_invariant=batch_invariant),
    )
    choice, pieces = candidates(problem, device, kernel)[0], []
    monkeypatch.setattr(choice.family, "launch", lambda kernel, config: pieces.append(kernel.problem))
    choice.family.emit(problem, choice.config, Workspace(3))
    assert sum(piece.m * piece.n * piece.k for piece in pieces) == np.prod(shape)
    assert max(piece.flops for piece in pieces) < 2e11  # a second of an old integrated GPU
    assert max(piece.k for piece in pieces) // getattr(choice.config, "split_k", 1) <= 2**20
