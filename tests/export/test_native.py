"""Exports for C, OpenCL and CUDA build, pass their own examples, and give the bits of the same call from Python."""

import ctypes
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from anygemm.export import files, targets
from anygemm.export.product import ExportedProduct
from anygemm.generators.cpu.isa import INSTRUCTION_SETS
from anygemm.profiler.cases import Case
from anygemm.profiler.operands import Operands
from anygemm.profiler.plans import CasePlan
from anygemm.runtimes.registry import runtime_for
from tests.support import on_linux, program, require

pytestmark = on_linux

CASES = {
    "epilogue": Case.of(70, 200, 130, bias=True, activation="gelu"),
    "deep": Case.of(8, 8, 20_000, "f16", alpha=0.5, beta=2),
    "complex": Case.of(33, 20, 50, "cf64", "cf64:col", batch=3, alpha=3),
    "bytes": Case.of(65, 40, 300, "s8:col", "s8:ld=48"),
    "wide": Case.of(300, 300, 300, "s64"),
    "weights": Case.of(3, 200, 512, "bf16", "int4:group=32"),
    "decoded": Case.of(150, 100, 256, "f32", "nf4"),
}
LARGE = {
    "tiles": Case.of(2048, 1024, 512, "bf16", "bf16:col", bias=True, activation="silu"),
    "ragged": Case.of(1023, 1025, 1001, "f16"),
    "planes": Case.of(1024, 1024, 1024, "s32"),
    "float8": Case.of(512, 512, 512, "bf16", "qfp8", precision="fp8"),
    "tf32": Case.of(512, 512, 512, "tf32"),
}


def exported(case, target, folder):
    product = ExportedProduct(case, targets.device_for(target), "layer")
    files.write(files.files_of(product), folder)
    return product


def make(folder, *words):
    run = subprocess.run([program("make"), "-s", "-C", folder, *words], capture_output=True, text=True)
    assert run.returncode == 0 and "warning" not in run.stderr, run.stdout + run.stderr
    return run.stdout


def from_python(case, device):
    """The bytes of each array after the plan that Python runs, with its weights packed."""
    operands = Operands(case, runtime_for(device))
    plan = CasePlan(case, operands.runtime)
    plan.public(operands.rotation()[0])(**operands.rotation()[0])
    operands.runtime.synchronize()
    pools = operands.pools | ({"b": operands.codes} if operands.codes else {})
    return {name: pool.numpy().base.copy() for name, pool in pools.items()}


def run_on_files(folder, arrays):
    """Builds the example so that it reads its inputs from files and writes its result to one, and returns that."""
    for name, content in arrays.items():
        content.tofile(folder / name)
    data = (folder / "example_data.h").read_text()
    data = re.sub(r"(\w+)_pattern\[\] = \{.*?\};", r'\1_pattern[] = "\1";', data, flags=re.DOTALL)
    reading = 'if (period > 1 && fread(bytes, 1, size, fopen((const char*)pattern, "rb"))) return bytes;'
    writing = 'fwrite(out, 1, LAYER_OUT_BYTES, fopen("out", "wb")); exit(0);'
    data = data.replace("if (!bytes) abort();", reading).replace("const size_t count", f"{writing} const size_t count")
    (folder / "example_data.h").write_text(data)
    (folder / "out").unlink()
    make(folder, "-B", "run")
    return np.fromfile(folder / "out", np.uint8)


@pytest.mark.parametrize("name", [*CASES, *LARGE])
@pytest.mark.parametrize("device", ["cpu", "opencl", "cuda"])
def test_the_example_passes_and_the_bits_are_pythons(device, name, tmp_path):
    if name in LARGE and device != "cuda":
        pytest.skip("this case is for the tensor cores")
    require(device), program("nvcc" if device == "cuda" else "cc")
    if (
        device == "opencl"
        and subprocess.run(["cc", "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True).returncode
    ):
        program("OpenCL's headers")
    exported(case := (CASES | LARGE)[name], device, tmp_path)
    assert make(tmp_path, "run").startswith("passed")
    arrays = from_python(case, device)
    assert np.array_equal(run_on_files(tmp_path, arrays), arrays["out"])


def test_the_example_fails_for_a_wrong_product(tmp_path):
    program("cc")
    exported(Case.of(20, 30, 40, "bf16", alpha=1.05), "cpu", tmp_path / "other")
    exported(Case.of(20, 30, 40, "bf16"), "cpu", tmp_path)
    shutil.copy(tmp_path / "other" / "layer.o", tmp_path)
    make(tmp_path)
    run = subprocess.run([tmp_path / "example"], capture_output=True, text=True)
    assert run.returncode == 1 and run.stdout.startswith("wrong")


def library_of(folder):
    subprocess.run(
        [program("cc"), "-shared", "-Wl,-z,defs,-z,text", "layer.o", "-o", "layer.so"], cwd=folder, check=True
    )
    return ctypes.CDLL(str(folder / "layer.so"))


@pytest.mark.parametrize(
    "case", [Case.of(300, 500, 200), Case.of(8, 8, 200_000), Case.of(1, 3000, 700, "f64")], ids=str
)
def test_any_threads_in_any_order_give_the_same_bits_within_the_workspace(case, tmp_path):
    exported(case, "cpu", tmp_path)
    arrays, library, teams = from_python(case, "cpu"), library_of(tmp_path), []
    fixed, each = map(
        int, re.search(r"\((\d+) \+ \(size_t\)\(threads\) \* (\d+)", (tmp_path / "layer.h").read_text()).groups()
    )
    word, member_type = ctypes.c_int64, ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)

    @ctypes.CFUNCTYPE(None, word, word, member_type, word)
    def run_team(at_once, threads, member, team):
        teams.append(threads)
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(member, [team] * threads, reversed(range(threads))))

    for threads, at_once in ((1, 1), (2, 2), (5, 1), (7, 7)):
        out, room = np.full_like(arrays["out"], 0xFF), np.full(1 + fixed + threads * each + 4096, 0xFF, np.uint8)
        pointers = [word(array.ctypes.data) for array in (arrays["a"], arrays["b"], out, room[1:])]
        assert library.layer_on_threads(*pointers, word(threads), run_team, word(at_once)) == 0
        assert np.array_equal(out, arrays["out"]) and (room[-4096:] == 0xFF).all() and max(teams, default=1) <= threads
    assert max(teams) > 2


@pytest.mark.parametrize(
    ("name", "k"),
    [
        ("int4", 256),
        ("nf4:group=64", 320),
        ("q8", 200),
        ("mxfp4", 96),
        ("nvfp4", 48),
        ("qfp8", 256),
        ("int4:group=16", 50),
        ("int4:group=64", 20),
    ],
)
def test_an_export_reads_the_bytes_of_a_swapped_layer(name, k, tmp_path):
    torch = pytest.importorskip("torch")
    from anygemm.torch import swap_linears

    case = Case.of(2, 40, k, "f32", name)
    exported(case, "cpu", tmp_path)
    format, group = case.b.quantised_as
    model = swap_linears(torch.nn.Sequential(torch.nn.Linear(k, 40, bias=False)), weights=format, group=group)
    x, out, room = torch.randn(2, k), torch.empty(2, 40), torch.empty(16 << 20, dtype=torch.uint8)
    packed = torch.from_numpy(np.frombuffer(model.state_dict()["0.weight"].numpy().tobytes(), np.uint8).copy())
    assert f"LAYER_B_BYTES ((size_t){packed.numel()})" in (tmp_path / "layer.h").read_text()
    library_of(tmp_path).layer(*(ctypes.c_void_p(each.data_ptr()) for each in (x, packed, out, room)))
    assert torch.equal(out, model(x))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_an_object_needs_only_the_c_library_and_defines_only_its_functions(isa, tmp_path):
    exported(Case.of(64, 64, 64, "bf16", "bf16", "f16", activation="silu"), f"cpu:{isa}", tmp_path)
    lines = subprocess.run([program("readelf"), "-sW", tmp_path / "layer.o"], capture_output=True, text=True).stdout
    symbols = {line.split()[-1] for line in lines.splitlines() if "GLOBAL" in line}
    assert symbols - {"syscall", "memcpy", "memset"} == {"layer", "layer_on_threads"}


@pytest.mark.parametrize(
    ("target", "name"),
    [*(("sm_90", name) for name in (*LARGE, "complex", "weights")), ("sm_75", "deep"), ("sm_120", "epilogue")],
)
def test_cuda_is_exported_and_compiles_with_no_gpu(target, name, tmp_path):
    """The host code asserts that each argument has the size of the kernel's parameter."""
    program("nvcc")
    exported((CASES | LARGE)[name], f"cuda:{target}", tmp_path)
    make(tmp_path)


def test_the_command_writes_a_folder_and_replaces_only_its_own_files(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert command("export --m=4 --n=4 --k=4 --name=layer --output=a/b").code == 0
    assert {path.name for path in Path("a/b").iterdir()} == {
        "layer.h",
        "layer.o",
        "example.c",
        "example_data.h",
        "Makefile",
    }
    Path("a/b/example.c").write_text("// edited\n" + Path("a/b/example.c").read_text())
    assert "example.c exists" in command("export --m=4 --n=4 --k=4 --name=layer --output=a/b").err
    Path("Makefile").write_text("mine")
    outcome = command("export --m=4 --n=4 --k=4 --output=.")
    assert outcome.code == 2 and "Makefile exists" in outcome.err
    assert sorted(os.listdir()) == ["Makefile", "a"] and Path("Makefile").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target=metal", "unknown target 'metal'; choose cpu"),
        ("--target=cuda:sm_12", "sm_75, sm_80"),
        ("--target=webgpu --A=f64", "float64"),
        ("--target=webgpu --m=20000 --n=20000 --k=4", "of a browser's buffer"),
        ("--m=1,2", "takes one problem"),
        ("--name=../up", "must start with a letter"),
        *((f"--name={name}", "is taken") for name in ("int", "out", "main", "example", "report", "select")),
        ("--target=page --output=folder", "must end in .html"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(command, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = command(f"export {options}")
    assert outcome.code == 2 and message in outcome.err and not os.listdir(), outcome


def test_a_triton_kernel_is_refused(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs Python"):
        ExportedProduct(Case.of(256, 256, 256, "f16"), targets.typical_nvidia(90), "layer", "triton.*")
