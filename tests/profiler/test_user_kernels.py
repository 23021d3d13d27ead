"""A user's kernel in `bench`, `ladder` and `report`, and the CUDA of whole tutorial programs."""

import csv
from pathlib import Path

import pytest

from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels import worker
from anygemm.profiler.user_kernels.kernel import LaunchOptions, user_kernels
from anygemm.profiler.user_kernels.loaders import python
from tests.profiler.test_check_command import EXAMPLES, planted
from tests.support import cuda_compiler, program, require


def outcomes(rows):
    return [(row["Operation"], row["Disposition"], bool(row["Runtime"])) for row in rows]


def test_a_kernel_is_timed_only_where_it_is_right(bench):
    program("cc")
    Path("round.c").write_text(planted(depth="K / 32 * 32"))
    outcome, rows = bench("--kernels=round.c,default --m=16 --n=16 --k=32,33 --beta=0.5")
    assert outcome.code == 1 and rows[0]["Provider"] == "user" and "the last term is left out" in rows[2]["Status"]
    right = ("default", "passed", True)
    assert outcomes(rows) == [("round.c", "passed", True), right, ("round.c", "incorrect", False), right]


def test_the_run_goes_on_after_any_failure(bench, monkeypatch):
    program("cc")
    monkeypatch.setattr(worker, "RUN_SECONDS", 2)
    endings = {"right": "", "crash": "__builtin_trap()", "loop": "for (;;) {}", "typo": "nothing"}
    endings["later"] = "if (calls > 7) __builtin_trap()"  # which passes its check, and fails while it is being timed
    for name, ending in endings.items():
        Path(f"{name}.c").write_text(planted(after=ending))
    outcome, rows = bench(f"--kernels={'.c,'.join(endings)}.c,default --m=8 --n=8 --k=8 --iterations=9")
    assert outcome.code == 1
    assert [row["Operation"] for row in rows if row["Runtime"]] == ["right.c", "default"]
    phrases = ["crashes with", "does not finish within 2 s", "typo.c, line 13", "crashes with"]
    assert all(phrase in row["Status"] for phrase, row in zip(phrases, rows[1:5], strict=True)), rows


def test_a_case_that_a_kernel_cannot_be_asked_for_is_not_supported(bench):
    outcome, rows = bench("--m=8 --n=8 --k=8 --alpha=2 --batch=1,2", f"--kernels={EXAMPLES / 'naive.c'}")
    assert outcome.code == 0 and [row["Disposition"] for row in rows] == ["not_supported"] * 2


def test_the_summary_names_the_best_setting(bench):
    program("cc")
    Path("k.c").write_text(planted(after="for (volatile int wait = 0; wait < WAIT; ++wait) {} C[0] += WAIT == 1"))
    outcome, rows = bench("--kernels=k.c --define=WAIT:20000000,0,1 --m=4 --n=4 --k=4")
    assert [row["Operation"] for row in rows] == ["k.c WAIT=20000000", "k.c WAIT=0", "k.c WAIT=1"]
    assert "The best setting of k.c is WAIT=0" in outcome.out


@pytest.mark.parametrize(
    ("name", "device"),
    [("tiled.cl", "opencl"), ("naive.wgsl", "webgpu"), ("naive.cu", "cuda"), ("triton_tiles.py:multiply", "cuda")],
)
def test_a_files_language_chooses_the_device(bench, name, device):
    require(device)
    _, (row,) = bench("--m=40 --n=50 --k=60", f"--kernels={EXAMPLES / name}")
    assert (row["Device"], row["Disposition"]) == (f"{device}:0", "passed") and float(row["Runtime"]) > 0


def test_a_kernel_takes_its_place_on_the_ladder_and_in_the_report(command):
    pytest.importorskip("matplotlib")
    Path("slow.py").write_text("import time\ndef f(a, b):\n    time.sleep(0.2)\n    return a @ b")
    outcome = command(
        "ladder --kernels=slow.py:f --m=16 --n=16 --k=16 --peers=none --profiling-duration=1 --output=l.csv"
    )
    assert outcome.code == 0 and outcome.out.index("slow.py:f") < outcome.out.index("cpu.naive")
    assert "faster than 0 of the 5 rungs" in outcome.out
    assert [row["Provider"] for row in csv.DictReader(Path("l.csv").read_text().splitlines())][-1] == "user"
    assert command("report l.csv").code == 0
    ladder = Path("l.html").read_text().partition('class="narrow"')[2]
    assert ladder.index("slow.py:f") < ladder.index("cpu.naive") < ladder.index("</table>")


PROGRAM = """#pragma once
#include <algorithm>
#include <cassert>
#include <cstdio>
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <sys/time.h>
#include <vector>
using namespace std;

#define CEIL_DIV(M, N) (((M) + (N)-1) / (N))
#define HELPER __device__ inline
static vector<float> results;
void randomise(float* values, int count);

HELPER float product(float x, float y) { return x * y; }

template <const int BLOCKSIZE>
__global__ void __launch_bounds__(BLOCKSIZE * BLOCKSIZE)
    sgemm(int M, int N, const uint K, float alpha, const float* __restrict__ A,
          const float *B, float beta, float *C) {
  extern __shared__ float sums[];
  const uint x = blockIdx.x * BLOCKSIZE + threadIdx.x / BLOCKSIZE;
  const int64_t y = blockIdx.y * BLOCKSIZE + threadIdx.x % BLOCKSIZE;
  assert(blockDim.x == BLOCKSIZE * BLOCKSIZE);
  if (x < M && y < N) {
    sums[threadIdx.x] = 0;
    for (int i = 0; i < K; ++i) sums[threadIdx.x] += product(A[x * K + i], B[i * N + y]);
    C[x * N + y] = alpha * sums[threadIdx.x] + beta * C[x * N + y];
  }
}

int main(int argc, char** argv) {
  float* d;
  cudaMalloc(&d, 4);
  sgemm<32><<<dim3(1, 1), 32 * 32>>>(1, 1, 1, 1, d, d, 0, d);
  printf("done }\\n");
}
"""
PROGRAMS_OPTIONS = ["--block=BLOCKSIZE*BLOCKSIZE", "--grid=M/BLOCKSIZE,N/BLOCKSIZE", "--define=BLOCKSIZE:16"]


def test_a_whole_cuda_program_compiles_without_its_host_code():
    cuda_compiler()
    from anygemm.profiler.user_kernels.loaders.cuda import compiled

    def kernel_of(text, defines=("BLOCKSIZE:16",)):
        Path("k.cu").write_text(text)
        return user_kernels("k.cu", LaunchOptions(defines=defines))[0]

    assert compiled(kernel_of(PROGRAM), 90)[1].startswith("_Z5sgemmILi16E")
    with pytest.raises(ValueError, match=r'k.cu, line 28: identifier "j" is undefined, in `for \(int i'):
        compiled(kernel_of(PROGRAM.replace("K + i", "K + j")), 90)
    Path("own.h").write_text("#include <iostream>\nvoid say() { std::cout << 1; }\nconstexpr std::size_t ONE = 1;")
    wrapped = PROGRAM.replace("template <", "namespace mine {\nusing Clock = std::chrono::steady_clock;\ntemplate <")
    assert compiled(kernel_of(f'#include "own.h"\n{wrapped.replace("++i", "i += ONE")}}}'), 90)[1].startswith(
        "_ZN4mine"
    )
    with pytest.raises(ValueError, match="--define=BLOCKSIZE:VALUE"):
        compiled(kernel_of(PROGRAM, ()), 90)


def test_a_whole_cuda_program_runs(command):
    require("cuda")
    Path("k.cu").write_text(PROGRAM)
    assert command("check k.cu --m=37 --n=70 --k=45 --beta=2", *PROGRAMS_OPTIONS).code == 0


def test_the_run_goes_on_after_a_fault_on_the_gpu(bench, monkeypatch):
    require("cuda")
    text = (EXAMPLES / "naive.cu").read_text()
    Path("fault.cu").write_text(text.replace("A[row * K + k]", "A[row * K + k + (1ll << 40)]"))
    Path("loop.cu").write_text(text.replace("float sum = 0;", "float sum = 0; while (*(volatile float*)A != 9e9f) {}"))
    Path("waits.py").write_text("import torch\ndef f(a, b):\n    return (a @ b).cpu().cuda()")
    Path("right.cu").write_text(text)
    monkeypatch.setattr(worker, "RUN_SECONDS", 5)
    _, rows = bench("--kernels=fault.cu,loop.cu,waits.py:f,right.cu,default --m=64 --n=64 --k=64")
    assert [row["Disposition"] for row in rows] == ["failed", "failed", "passed", "passed", "passed"], rows


@pytest.mark.parametrize(("template", "last"), [("", ", const *"), ("template <= 3>", "")])
def test_a_parameter_without_a_name_is_pointed_out(template, last):
    from anygemm.profiler.user_kernels.signatures import signature_of

    source = f"{template} __global__ void k(float* A, float* B, float* C, int N{last}) {{}}"
    with pytest.raises(ValueError, match="has no name"):
        assert signature_of(source, "cuda", None, {}).template_names


def kernel_in(file, text, **options):
    Path(file.partition(":")[0]).write_text(text)
    return user_kernels(file, LaunchOptions(**options))[0]


@pytest.mark.parametrize(
    "statement",
    [
        "BM, BN = 1, 1\nSEEN = BM",
        "BM = BN = 1\nSEEN = BM",
        "BM = 1 / 0\nSEEN = BM",
        "if True:\n    BM, BN = 1, 1\n    SEEN = BM",
        "from math import pi as BM\nSEEN = BM",
        "def f(BM=BM):\n    return BM\nSEEN = f()",
    ],
)
@pytest.mark.parametrize(("typed", "value"), [("2", 2), ("false", False), ("TRUE", True), ("word", "word")])
def test_a_define_sets_a_python_variable_however_it_is_stored(statement, typed, value):
    assert value == python._imported(kernel_in("k.py:f", statement, defines=[f"BM:{typed}"])).SEEN


@pytest.mark.parametrize(
    "text",
    [
        "def f(a, b, BM=1):\n    return BM",
        "BM = 1\ndef f(a, b):\n    BM = 1\n    return BM",
        "def f(a, b):\n    global BM\n    BM = 1\n    return BM",
        "class Tile:\n    BM = 1\n    BN = BM",
        "TILES = [BM for BM in (1, 2)]",
        "def f(a, b, BM=1):\n    return BM\nif __name__ == '__main__':\n    print(BM)",
    ],
)
def test_a_define_that_python_would_ignore_is_refused(text):
    with pytest.raises(ValueError, match="--define cannot set BM"):
        python._imported(kernel_in("k.py:f", text, defines=["BM:2"]))


def test_imports_are_found_in_any_form(command):
    assert kernel_in("k.py:f", "import math, triton.language").default_device == "cuda"
    assert kernel_in("k.py:f", "from numba import (\n    cuda,\n)").default_device == "cuda"
    assert kernel_in("k.py:f", '"""\nimport triton\n"""').default_device == "cpu"
    pytest.importorskip("torch")
    Path("k.py").write_text("import numpy as np, torch\ndef f(a, b):\n    return torch.matmul(a, b)")
    assert command("check k.py:f --m=4 --n=4 --k=4").code == 0


OPENCL = "\n__kernel void k(int M, int N, int K, __global float* A, __global float* B, __global float* C) {}\n"


@pytest.mark.parametrize(
    ("head", "block"),
    [
        ("/*\n * anygemm: --block=8,4\n */", (8, 4, 1)),
        ("/*\n   anygemm: --block=8,4\n */", (8, 4, 1)),
        ("/** anygemm: --block=8, 4 **/", (8, 4, 1)),
        ("/// AnyGemm: --BLOCK=8,4", (8, 4, 1)),
        ("// anygemm check k.cl --block=8,4", (16, 16, 1)),
        ("#define X (1<<3)\n#define Y 4UL\n// anygemm: --block=X,Y", (8, 4, 1)),
        ("#if 0x10u >> 4\n#define X 8\n#else\n#define X 2\n#endif\n// anygemm: --block=X", (8, 1, 1)),
    ],
)
def test_comments_and_constants_give_the_block(head, block):
    assert kernel_in("k.cl", head + OPENCL).launch_sizes(Case.of(64, 64, 64))[0] == block


def test_a_hexadecimal_constant_gives_the_grid_in_wgsl():
    text = (EXAMPLES / "naive.wgsl").read_text().replace("(16, 16)", "(T, 0x8u)").replace("anygemm:", "")
    assert kernel_in("k.wgsl", f"{text}const T = 0x10u;").launch_sizes(Case.of(64, 64, 64))[1] == (4, 8, 1)


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        ("", {"defines": ["TILE:8 16"]}, "write NAME:VALUE"),
        ("", {"block": "16 16"}, "'16 16' is not arithmetic"),
        ("", {"grid": "1if"}, "'1if' is not arithmetic"),
        ("// anygemm --block=8,8", {}, "must have the form"),
        ("/* anygemm: grid=N,M */", {}, "must have the form"),
    ],
)
def test_options_that_do_not_parse_are_refused(head, options, message, recwarn):
    with pytest.raises(ValueError, match=message):
        kernel_in("k.cl", head + OPENCL, **options)
    assert not recwarn
