"""The Triton family without a GPU: what it chooses, and that it compiles for GPUs that are not here."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from anygemm.core.normalise import CallArrays, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN
from anygemm.epilogue.tracing import gemm_formula
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import CudaDevice, GpuDevice
from anygemm.generators.triton import families
from anygemm.generators.triton.launch import Integer
from anygemm.ops.grouped.operation import Grouped
from anygemm.planning.choice import candidates
from anygemm.support import dtypes

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

LIMITS = {"name": "", "memory": 2**36, "max_threads": 1024, "max_grid": (2**31 - 1, 65535, 65535), "clock": 2e9}
LIMITS |= {"cores": 132, "bandwidth": 3e12}


def nvidia(capability, kibibytes):
    sizes = {"shared_memory": kibibytes << 10, "shared_memory_per_core": (kibibytes + 1) << 10, "l2_cache": 2**25}
    return CudaDevice(
        kind="cuda", architecture=f"sm_{capability}", capability=capability, warp_size=32, **sizes, **LIMITS
    )


AMD = GpuDevice(kind="rocm", architecture="gfx942", shared_memory=2**16, warp_size=64, **LIMITS)
DEVICES = {device.architecture: device for device in (nvidia(80, 163), nvidia(90, 227), nvidia(100, 227), AMD)}
MATRIX_INSTRUCTIONS = {"sm_80": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


def problem_of(m, n, k, stored=dtypes.FLOAT16, batch=(), formula=PLAIN, operands=(), **options):
    a, b = View.dense(stored, (*batch, m, k)), View.dense(stored, (*batch, n, k))
    b = replace(b, shape=(*batch, k, n), strides=(*b.strides[:-2], *b.strides[:-3:-1]))
    return normalise_matmul(formula, Options(**options), CallArrays((a, b, None, *operands))).problem


def steps_of(problem, device):
    choice = candidates(problem, device, "triton.*")[0]
    return choice.family.emit(problem, choice.config, Workspace(8))


def in_fresh_process(script):
    """Triton decides on import whether it interprets or compiles."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), environment.get("PYTHONPATH", "")])
    return subprocess.run([sys.executable, "-c", script], env=environment, check=True, stdout=subprocess.PIPE).stdout


def compile_samples(architecture):
    import triton

    from anygemm.runtimes.triton import compile_launch

    def requantise(x):
        return np.rint(np.tanh(x) * np.sqrt(x) + np.log(x))

    bias = View.dense(dtypes.FLOAT32, (512,))
    fused, operands, _ = gemm_formula(0.5, None, None, 1, None, bias, "gelu", requantise, ())
    powers, _, _ = gemm_formula(1, None, None, 1, None, None, None, lambda x: np.copysign(2**x, x), ())
    a, b, ends = View.dense(dtypes.BFLOAT16, (512, 64)), View.dense(dtypes.BFLOAT16, (4, 64, 64)), np.zeros(4, np.int32)
    device = DEVICES[architecture]
    for problem, multiplies_matrices in [
        (problem_of(4096, 4096, 4096), True),
        (problem_of(2048, 2048, 512, batch=(4,)), True),
        (problem_of(64, 64, 65536, dtypes.BFLOAT16), True),
        (problem_of(512, 512, 256, dtypes.INT8, formula=fused, operands=operands, dtype=dtypes.INT8), True),
        (problem_of(2048, 2048, 2048, dtypes.FLOAT8_E4M3, dtype=dtypes.FLOAT8_E5M2), True),
        (problem_of(2048, 2048, 2048, dtypes.FLOAT32, precision="tf32"), True),
        (problem_of(255, 255, 31, dtypes.FLOAT32), False),
        (problem_of(16, 16, 16, dtypes.FLOAT64, formula=powers, dtype=dtypes.FLOAT16), False),
        (problem_of(2**31, 16, 16, dtypes.INT64), False),
        (Grouped().normalise(Options(), CallArrays((a, b, None, View.dense(ends.dtype, ends.shape)))).problem, False),
    ]:
        product, *_ = (compile_launch(step, device) for step in steps_of(problem, device))
        assembly = product.asm["amdgcn" if device is AMD else "ptx"]
        # Triton 3.6 gives Blackwell's int8 products the older instruction, in either kernel.
        is_older = (architecture, problem.a.dtype) == ("sm_100", dtypes.INT8) and triton.__version__.startswith("3.6.")
        assert MATRIX_INSTRUCTIONS["sm_80" if is_older else architecture] in assembly or not multiplies_matrices, (
            problem
        )
        assert ".tf32" not in assembly or problem.precision == "tf32"


@needs_triton
@pytest.mark.parametrize("architecture", DEVICES)
def test_it_compiles(architecture):
    in_fresh_process(f"import test_generation; test_generation.compile_samples({architecture!r})")


@pytest.mark.parametrize("module", ["triton", "torch"])
def test_a_missing_module_names_the_extra(module):
    script = f"""if True:
        import sys
        sys.modules[{module!r}] = None
        from test_generation import *
        with pytest.raises(ValueError, match=r"install the extra \\[triton\\] with: .* pip install"):
            steps_of(problem_of(8, 8, 8), DEVICES["sm_90"])
    """
    in_fresh_process(script)


def test_listing_the_families_imports_nothing_heavy():
    script = """if True:
        from test_generation import *
        assert len(families(DEVICES["sm_90"])) == 2
        print(*{"triton", "torch", "jinja2"} & set(sys.modules), end="")
    """
    assert in_fresh_process(script) == b""


@pytest.mark.parametrize("can_launch", [False, True])
def test_it_is_a_default_only_on_rocm_and_on_a_b200_where_it_can_run(monkeypatch, can_launch):
    monkeypatch.setattr("anygemm.generators.triton.family._can_launch_on_cuda", lambda: can_launch)
    automatic = {name for name, device in DEVICES.items() if any(family.automatic for family in families(device))}
    assert automatic == ({"gfx942", "sm_100"} if can_launch else {"gfx942"})


@needs_triton
@pytest.mark.parametrize("device", [*DEVICES.values(), nvidia(86, 99)], ids=lambda device: device.architecture)
def test_every_real_type_and_shape_has_a_configuration(device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for dtype in (dtypes.BOOL, *dtypes.INTEGERS, *dtypes.FLOATS):
        for shape in [(1, 1, 0), (1, 1, 1), (7, 4096, 4095), (3, 3, 2**22), (8192, 8192, 8192)]:
            assert candidates(problem_of(*shape, dtype), device, "triton.*")[0].estimate > 0
        problems = (problem_of(m, 512, 4096, dtype, batch_invariant=True) for m in (1, 16, 300, 10**5))
        assert len({choice.name for problem in problems for choice in candidates(problem, device, "triton.*")}) == 1


@needs_triton
def test_a_new_m_compiles_nothing(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def seen_by_compiler(m):
        (step,) = steps_of(problem_of(m, 4096, 4096), DEVICES["sm_80"])
        return step.source, [argument.multiple for argument in step.arguments if isinstance(argument, Integer)]

    assert seen_by_compiler(4096) == seen_by_compiler(4095) == seen_by_compiler(8002)


def compile_for_older_gpus():
    from anygemm.runtimes.triton import compile_launch

    bytes_, permitted = (
        problem_of(256, 256, 256, dtypes.INT8),
        problem_of(256, 256, 256, dtypes.FLOAT32, precision="tf32"),
    )
    older = [replace(AMD, architecture=name) for name in ("gfx90a", "gfx950")]
    for problem, device in [(bytes_, nvidia(75, 64)), *((permitted, each) for each in (*older, nvidia(75, 64)))]:
        step = steps_of(problem, device)[0]
        assert "tf32" not in step.source and compile_launch(step, device)


@needs_triton
def test_instructions_that_a_gpu_lacks_are_not_asked_for():
    in_fresh_process("import test_generation; test_generation.compile_for_older_gpus()")
