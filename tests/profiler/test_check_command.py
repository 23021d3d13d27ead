"""`anygemm check` passes kernels as tutorials write them, and names each planted fault."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from anygemm.profiler.user_kernels import worker
from tests.support import on_linux, program, require

EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"
ONE_SIZE = "--m=37 --n=70 --k=45"
KERNEL = """#include <string.h>
static float cut(float x) {{ unsigned bits; memcpy(&bits, &x, 4); bits &= {mask}; memcpy(&x, &bits, 4); return x; }}
void mine(int M, int N, int K, float alpha, const float* A, const float* B, float beta, float* C) {{
    static int calls; static float kept[4096];
    ++calls;
    for (int i = 0; i < {rows}; ++i) {{
        for (int j = 0; j < {columns}; ++j) {{
            float sum = 0;
            for (int k = {first}; k < {depth}; ++k) sum += cut({a}) * cut({b});
            {c} = {value};
        }}
    }}
    {after};
}}
"""
RIGHT = {"mask": "~0u", "rows": "M", "columns": "N", "first": "0", "depth": "K", "after": ""}
RIGHT |= {"a": "A[i * K + k]", "b": "B[k * N + j]", "c": "C[i * N + j]", "value": "alpha * sum + beta * C[i * N + j]"}


@pytest.fixture
def check(command):
    """Writes a file and checks it. The output comes back as one line."""

    def run(name, text, options=""):
        if name.endswith((".c", ".cpp")):
            program("c++")
        Path(name.partition(":")[0]).write_bytes(text.encode() if isinstance(text, str) else text)
        outcome = command(f"check {name} {options}")
        return outcome._replace(out=" ".join(outcome.out.split()))

    return run


def planted(**changes):
    return KERNEL.format(**RIGHT | changes)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"depth": "K / 32 * 32"}, ["right only when K is a multiple of 32", "left out of each sum", "M=1 N=1 K=1"]),
        ({"columns": "N - 5"}, ["the last 5 columns are never written", "..-----"]),
        ({"rows": "M / 8 * 8", "columns": "N / 8 * 8"}, ["right only when M and N are multiples of 8"]),
        ({"rows": "(M + 15) / 16 * 16"}, ["writes past the end of C", "right only when M is a multiple of 16"]),
        ({"c": "C[j * M + i]", "value": "alpha * sum + beta * C[j * M + i]"}, ["the result is transposed"]),
        ({"value": "alpha * sum"}, ["`beta` is ignored", "right only when `beta` is 0"]),
        ({"value": "sum + beta * C[i * N + j]"}, ["`alpha` is ignored"]),
        ({"rows": "N", "columns": "M"}, ["right only when M is equal to N"]),
        ({"value": "alpha * (sum + beta * C[i * N + j])"}, ["alpha=-1.5 beta=0.5"]),
        ({"value": "j < N / 8 * 8 ? alpha * sum + beta * C[i * N + j] : sum"}, ["alpha=-1.5 beta=0.5"]),
        ({"first": "(K - 1) / 2048 * 2048"}, ["the first 4096 terms are left out", "K is less than 4160"]),
    ],
)
def test_a_survey_finds(check, changes, phrases):
    outcome = check("mine.c", planted(**changes))
    assert outcome.code == 1
    assert [phrase for phrase in phrases if phrase not in outcome.out] == [], outcome.out


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"after": "C[3] += calls % 2"}, "differs from run to run"),
        ({"mask": "~0x1fffu"}, "accurate only to TF32"),
        ({"mask": "~0xffffu"}, "accurate only to about"),
        ({"after": "C[-1] = 0"}, "writes before the start of C"),
        ({"after": "((float*)B)[2] = 0"}, "writes to B"),
        ({"after": "C[0] += 0 * A[M * K]"}, "reads outside A"),
        ({"depth": "K + 1"}, "reads outside B"),
        ({"b": "(calls == 1 ? (kept[k * N + j] = B[k * N + j]) : kept[k * N + j])"}, "the whole result is wrong"),
        ({"first": "16"}, "the first 16 terms are left out of each sum"),
        ({"value": "sum + C[i * N + j]"}, "`beta` is ignored: C is added to"),
        ({"b": "B[j * K + k]"}, "pass --B=f32:col"),
        ({"after": "for (int j = 0; j < N; ++j) C[4 * N + j] += 1"}, "row 4 is wrong"),
        ({"rows": "M - 1", "columns": "N - 2"}, "the last row and the last 2 columns are never written"),
        ({"after": "*(volatile int*)0 = 0"}, "crashes with the signal SIGSEGV"),
    ],
)
def test_one_case_shows(check, changes, phrase):
    outcome = check("mine.c", planted(**changes), ONE_SIZE)
    assert outcome.code == 1 and phrase in outcome.out, outcome.out


def test_the_option_that_a_finding_suggests_makes_the_kernel_right(check):
    changes = {"a": "A[k * M + i]", "b": "B[j * K + k]", "c": "C[j * M + i]", "value": "sum"}
    layouts = "--A=f32:col --B=f32:col --C=f32:col"
    assert f"pass {layouts}" in check("mine.c", planted(**changes), ONE_SIZE).out
    assert check("mine.c", planted(**changes), f"{ONE_SIZE} {layouts}").code == 0
    assert check("mine.c", planted(mask="~0x1fffu"), f"{ONE_SIZE} --precision=tf32").code == 0


def test_a_default_grid_that_runs_the_other_way_is_suspected(check):
    require("opencl")
    text = (EXAMPLES / "naive.cl").read_text().replace("// anygemm:", "//")
    text = text.replace("column = get_global_id(0), row", "row = get_global_id(0), column")
    assert "the default --grid=N/16,M/16 may not cover C" in check("k.cl", text, ONE_SIZE).out
    assert check("k.cl", text, f"{ONE_SIZE} --grid=M/16,N/16").code == 0


def test_an_endless_loop_ends_the_check(check, monkeypatch):
    monkeypatch.setattr(worker, "RUN_SECONDS", 1)
    outcome = check("mine.c", planted(after="for (;;) {}"))
    assert outcome.code == 1 and "does not finish within 1 s" in outcome.out and "1 of 1 cases" in outcome.out


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in ("naive.c", "naive.cpp", "outer_products.py:multiply")),
        *(("naive.cl", "opencl"), ("tiled.cl", "opencl"), ("naive.wgsl", "webgpu")),
        *(("naive.cu", "cuda"), ("triton_tiles.py:multiply", "cuda")),
    ],
)
def test_each_starter_kernel_is_right(command, name, device):
    require(device), program("c++")
    sizes = ["--m=1,37", "--n=70", "--k=16,45"] * (name not in ("naive.c", "tiled.cl", "naive.cu"))
    outcome = command("check", str(EXAMPLES / name), *sizes)
    assert outcome.code == 0 and "It is right in all" in outcome.out, outcome


def test_the_rust_starter_is_right(command):
    if not shutil.which("rustc"):
        pytest.skip("Rust is not installed")
    subprocess.run(["rustc", "-O", "--crate-type=cdylib", EXAMPLES / "naive.rs", "-o", "naive.so"], check=True)
    assert command(f"check naive.so:naive {ONE_SIZE} --alpha=2 --beta=3").code == 0


CBLAS = """
void mine(int order, int ta, int tb, int m, int n, int k, float alpha, float* a, int lda, float* b, int ldb,
          float beta, float* c, int ldc) {
    int rows = order == 101, a_rows = rows == (ta == 111), b_rows = rows == (tb == 111);
    for (int i = 0; i < m; ++i) for (int j = 0; j < n; ++j) {
        float sum = 0, *at = c + (rows ? i * ldc + j : j * ldc + i);
        for (int p = 0; p < k; ++p)
            sum += a[a_rows ? i * lda + p : p * lda + i] * b[b_rows ? p * ldb + j : j * ldb + p];
        *at = alpha * sum + beta * *at;
    }
}"""


@on_linux
def test_a_library_is_called_as_cblas_is(command):
    subprocess.run([program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", "mine.so"], input=CBLAS.encode(), check=True)
    outcome = command(f"check mine.so:mine {ONE_SIZE} --A=f32:*:ld=80 --B=f32:* --C=f32:* --alpha=2 --beta=0,3")
    assert outcome.code == 0 and "all 16 cases" in outcome.out
    assert "exports no function other" in command("check mine.so:other").err


TUTORIALS = {
    "adds.c": (
        """#include <stdio.h>
        typedef double real;
        static void dot(int k, real* a, real* b, int ldb, real* c) {
            for (int p = 0; p < k; p++) *c += a[p] * b[p * ldb];
        }
        void MY_MMult(int m, int n, int k, real* a, int lda, real* b, int ldb, real* c, int ldc) {
        #pragma omp parallel for
            for (int i = 0; i < m; i++) for (int j = 0; j < n; j++) dot(k, &a[i * lda], &b[j], ldb, &c[i * ldc + j]);
        }
        int main() {
            MY_MMult(0, 0, 0, 0, 0, 0, 0, 0, 0);
        }""",
        f"{ONE_SIZE} --A=f64",
        "adds to C",
    ),
    "fixed.c": (
        """#define N 1024 // the size
        void multiply(float A[N][N], float B[N][N], float C[N][N]) {
            for (int i = 0; i < N; i++) for (int j = 0; j < N; j++) {
                C[i][j] = 0;
                for (int k = 0; k < N; k++) C[i][j] += A[i][k] * B[k][j];
            }
        }""",
        "--m=33 --n=33 --k=33",
        "It is right",
    ),
    "template.cpp": (
        """#include <cstddef>
        constexpr int ROWS = 1, STEP = 7;
        template <typename T, int FIRST = 0>
        inline void multiply(const T* __restrict__ b, const T* a, T* c, const std::size_t n, long k, unsigned m) {
            for (unsigned i = 0; i < m * n; i += STEP) {
                c[i] = 0;
                for (long p = FIRST; p < k; p++) c[i] += a[i / n * k + p] * b[p * n + i % n];
            }
        }""",
        f"{ONE_SIZE} --define=T:float,STEP:1",
        "T=float STEP=1",
    ),
    "branches.cpp": (
        """#if !defined(WIDE) && SIDE < 2
        typedef float real;
        #else
        typedef double real;
        #endif
        namespace mine {
        #ifdef OLD
        void multiply(real* C, real* B, real* A) {}
        #else
        template <int M, int N, int K>
        void multiply(real* A, real* B, real* C) {
            for (int i = 0; i < M * N; ++i) for (int k = 0; k < K; ++k) C[i] += A[i / N * K + k] * B[k * N + i % N];
        }
        #endif
        }""",
        ONE_SIZE,
        "adds to C",
    ),
    "tensors.py:f": (
        "import torch\nSCALE = 5\ndef f(a, b):\n    return torch.mm(a, b) * SCALE",
        f"{ONE_SIZE} --define=SCALE:1",
        "",
    ),
}


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorials_kernel_runs_unedited(check, name):
    text, options, phrase = TUTORIALS[name]
    if "torch" in text:
        pytest.importorskip("torch")
    outcome = check(name, text, options)
    assert outcome.code == 0 and phrase in outcome.out, outcome


def test_a_file_from_windows_gives_the_same_result(check):
    require("opencl")
    text = (EXAMPLES / "tiled.cl").read_text().replace("\n", "\r\n").encode()
    assert check("my.CL", b"\xef\xbb\xbf// caf\xe9\r\n" + text, f"{ONE_SIZE} --define=TILE:4").code == 0
    assert "not UTF-8" in check("my.cl", text.decode().encode("utf-16")).err


@pytest.mark.parametrize(
    ("name", "device", "guard"),
    [
        ("naive.cl", "opencl", "row >= M || "),
        ("naive.wgsl", "webgpu", "row >= sizes.M || "),
        ("naive.cu", "cuda", "row >= M || "),
    ],
)
def test_each_gpu_language_shows_a_stray_write_and_the_line_of_an_error(check, name, device, guard):
    require(device)
    text = (EXAMPLES / name).read_text()
    outcome = check(name, text.replace(guard, ""), ONE_SIZE)
    assert outcome.code == 1 and "writes past the end of C" in outcome.out
    line = next(number for number, line in enumerate(text.split("\n"), 1) if "sum +=" in line)
    outcome = check(name, text.replace("sum +=", "total +="), ONE_SIZE)
    assert outcome.code == 2 and f"{name}, line {line}: " in outcome.err and "total += A[" in outcome.err, outcome


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("k.c", planted(a="A[i * K + kk]"), "--define=calls:calls", "k.c, line 9: "),
        ("k.py:f", "x = 1\ndef f(a, b:\n", "", "k.py, line 2: SyntaxError"),
        ("k.py:f", "import os\nimport nothing_like_it", "", "k.py, line 2: ModuleNotFoundError"),
        ("k.py:f", "g = 1", "", "defines no function f"),
        ("k.py:f", "def f(a, b, c): pass", "", "cannot be called as f(a, b)"),
        ("k.py:f", "raise SystemExit(3)", "", "line 1: SystemExit"),
        ("k.py", "", "", "k.py:NAME"),
        ("k.txt", "", "", "ends in one of .cu"),
        (
            "k.c",
            planted().replace("int K", "int width"),
            "",
            "'width' cannot be bound; the names that can are A, B, C, M",
        ),
        ("k.c", planted().replace("float", "double"), "", "its A holds float64, not float32; pass --A=f64"),
        ("k.c", planted(), "--define=TILE:8", "no file of yours mentions TILE"),
        ("k.c", planted(), "--grid=N", "--grid is for a .cu"),
        ("k.c", planted(), "--device=cpu --define=M:1;2", "write NAME:VALUE"),
        ("k.cl", "__kernel void f(int N) {}\n__kernel void g(int N) {}", "", "FILE:NAME for one of f, g"),
        ("k.cl", "// anygemm: --threads=2", "", "its comment has --threads=2"),
        ("k.cl", (EXAMPLES / "naive.cl").read_text(), "--device=cpu", "runs on opencl"),
    ],
)
def test_bad_input_is_named(check, name, text, options, message):
    outcome = check(name, text, options)
    assert outcome.code == 2 and message in outcome.err, outcome


@pytest.mark.parametrize(
    "grid", ["__import__('os').mkdir('ran')", "N**99999999", "N/0", "0", "1,2,3,4", "N/TILE", "(" * 500]
)
def test_a_grid_is_only_arithmetic(check, grid):
    outcome = check("k.cl", (EXAMPLES / "naive.cl").read_text(), f"--grid={grid}")
    assert outcome.code == 2 and "--grid: " in outcome.err and not Path("ran").exists()


def test_a_python_kernels_exception_and_wrong_shape_are_findings(check):
    outcome = check("k.py:f", "def f(a, b):\n    assert len(b) % 4 == 0\n    return a @ b")
    assert outcome.code == 1 and "right only when K is a multiple of 4" in outcome.out and "line 2" in outcome.out
    assert "returns the shape (70,)" in check("k.py:f", "def f(a, b):\n    return a[0] @ b", ONE_SIZE).out


def test_the_guides_kernels_show_its_findings_and_its_repairs_work(check):
    require("opencl")
    guide = (EXAMPLES.parents[1] / "docs" / "guides" / "own-kernel.md").read_text("utf-8")
    naive, guard, tiled, loads = re.findall(r"```c\n(.*?)```", guide, re.DOTALL)
    repaired = (
        naive.replace("    float sum", guard + "    float sum"),
        re.sub(r" +a_tile\[y\]\[x\].*\n.*\n", loads, tiled),
    )
    for text, findings, mended in zip(
        (naive, tiled), re.findall(r"```text\n(.*?)```", guide, re.DOTALL), repaired, strict=True
    ):
        output = check("mine.cl", text).out
        assert all(line.strip() in output for line in findings.splitlines()), output
        assert check("mine.cl", mended, ONE_SIZE).code == 0


def test_a_leading_dimension_that_is_ignored_shows(check):
    outcome = check("k.c", planted().replace("float* C)", "float* C, int ldc)"))
    assert outcome.code == 1 and "is `ldc` ignored?" in outcome.out and "right only when `ldc`" in outcome.out


def test_memory_that_is_never_set_does_not_pass_for_holding_an_earlier_result(check):
    text = "import numpy as np\nc = vars(np).setdefault('kept', np.zeros((8, 8), 'f'))\ndef f(a, b):\n"
    text += "    c[:ROWS] = a[:ROWS] @ b\n    return c"
    outcome = check("k.py:f", text, "--m=8 --n=8 --k=8 --define=ROWS:8,6")
    assert outcome.code == 1 and "It is right." in outcome.out and "the last 2 rows are wrong" in outcome.out


def test_a_setting_that_does_not_compile_ends_only_itself(check):
    outcome = check("k.c", planted(after='_Static_assert(T < 9, "")'), f"{ONE_SIZE} --define=T:32,8")
    assert outcome.code == 2 and "line 13" in outcome.err and "It is right." in outcome.out


def test_a_grid_may_use_constants_that_are_worked_out(check):
    require("opencl")
    text = (EXAMPLES / "naive.cl").read_text() + "#define ROWS (SIDE / 4)\n#define SIDE 16\n"
    assert check("k.cl", text, f"{ONE_SIZE} --block=SIDE,ROWS --grid=N/SIDE,M/ROWS").code == 0
