"""Choosing an instruction set, the cache of compiled code, and CPUs other than this one."""

import ctypes
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from llvmlite import binding

import anygemm as ag
from anygemm.generators.cpu import isa
from anygemm.generators.cpu.ir.code import VOID
from anygemm.generators.cpu.launch import Routine
from anygemm.runtimes.cpu.host import choose_isa
from anygemm.runtimes.cpu.jit import compiled, object_code
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from tests.support.cpu import USABLE, choices, problem_of, run_python

PRODUCTS = """
for dtype, result in (("float32", None), ("int8", "int32"), ("bfloat16", None)):
    a, b = np.full((20, 40), 2).astype(dtype), np.full((40, 30), 3).astype(dtype)
    assert (ag.matmul(a, b, dtype=result) == 240).all()
from anygemm.runtimes.registry import runtime_for
print(runtime_for("cpu").device.architecture)
"""


@pytest.mark.parametrize(
    ("cpu", "ceiling", "chosen"),
    [
        (isa.AMX, None, isa.AMX),
        (isa.AMX, "avx2", isa.AVX2),
        (isa.AVX2, "amx", isa.AVX2),
        (isa.AVX512, "neon", isa.AVX512),
        (isa.NEON_DOT, "neon", isa.NEON),
        (isa.NEON, "neon_dot", isa.NEON),
        (isa.GENERIC, "avx512", isa.GENERIC),
    ],
)
def test_the_ceiling_never_adds_what_the_cpu_lacks(cpu, ceiling, chosen):
    assert choose_isa(set(cpu.features), ceiling) == chosen


def test_a_set_needs_all_of_its_features():
    assert choose_isa(set(isa.AMX.features) - {"avx512bw"}, None) == isa.AVX2


def test_the_environment_sets_the_ceiling():
    assert run_python(PRODUCTS, ANYGEMM_CPU_ISA="generic") == "generic"
    with pytest.raises(RuntimeError, match="ValueError: ANYGEMM_CPU_ISA is 'avx3'; choose from generic, avx2, "):
        run_python(PRODUCTS, ANYGEMM_CPU_ISA="avx3")


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(("model", "expected"), [("Haswell", "avx2"), ("Nehalem", "generic")])
def test_an_older_cpu_ignores_this_ones_cache_and_the_environment(tmp_path, model, expected):
    for ceiling in (USABLE[-1], expected):  # the second spares the emulator from compiling
        run_python(PRODUCTS, ANYGEMM_CACHE_DIR=str(tmp_path), ANYGEMM_CPU_ISA=ceiling)
    emulator = ["qemu-x86_64", "-cpu", model]
    assert run_python(PRODUCTS, emulator, ANYGEMM_CACHE_DIR=str(tmp_path), ANYGEMM_CPU_ISA="amx") == expected


def test_racing_processes_fill_one_cache_and_other_sizes_add_nothing(tmp_path):
    def product(size):
        script = f"print(ag.matmul(np.ones(({size}, 200)), np.ones((200, 256)), kernel='cpu.blocked:pack_b=1').max())"
        return run_python(script, ANYGEMM_CACHE_DIR=str(tmp_path))

    def entries():
        return {path: path.stat().st_ino for path in tmp_path.glob("binaries/*")}

    with ThreadPoolExecutor(8) as processes:
        assert set(processes.map(product, [300] * 8)) == {"200.0"}
    filled = entries()
    assert product(377) == "200.0"
    assert entries() == filled != {}
    assert not list(tmp_path.glob("binaries/.*"))


@pytest.mark.parametrize(
    ("name", "triple", "instructions"),
    [
        ("amx", "x86_64-pc-windows-msvc", ["tdpbssd", "tdpbf16ps"]),
        ("neon_dot", "arm64-apple-darwin", ["neon.sdot", "llvm.fma"]),
    ],
)
def test_other_systems_compile(name, triple, instructions):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip("this build of LLVM lacks the target")
    for (dtype, result), instruction in zip([("int8", "int32"), ("bfloat16", "float32")], instructions, strict=True):
        arrays = [np.empty((99, 99), each) for each in (dtype, dtype, result)]
        problem = problem_of(arrays, dtypes.working(arrays[2].dtype))
        family, config = choices(problem, name)[0]
        step = family.emit(problem, config, None)[0]
        assert instruction in step.source
        assert all(object_code(word, triple) for word in step.record(1) if isinstance(word, Routine))


@dataclass(frozen=True)
class TileConfiguration(Routine):
    instruction: str

    def define(self, module):
        with self.entry(module, "address") as code:
            code.intrinsic(f"llvm.x86.{self.instruction}", VOID, code.arguments[0].pointer())


def test_another_librarys_amx_configuration_outlives_a_product():
    """ggml sets its own once for each thread, and would die of an illegal instruction."""
    if not (own := runtime_for("cpu").device.isa).has("amx-tile"):
        pytest.skip("no AMX")
    code = [compiled(TileConfiguration(own, name)) for name in ("ldtilecfg", "sttilecfg")]
    load, store = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(each.address) for each in code)
    theirs, found = bytes([1, *[0] * 15, 32, *[0] * 31, 8, *[0] * 15]), ctypes.create_string_buffer(64)
    plan = ag.plan(a := np.ones((512, 512), np.int8), a.copy(), dtype=np.int32)
    load(theirs)
    plan(a, a.copy())
    store(found)
    load(bytes(64))
    assert "amx amx" in str(plan) and found.raw == theirs
