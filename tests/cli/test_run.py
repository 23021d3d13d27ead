"""`anygemm run` is told from `python` only by its speed."""

import py_compile
import subprocess
import sys

import pytest

from anygemm.cli import main

SHOW = """import sys, __main__
print(sys.argv, sys.path, __name__, __package__, __spec__ and __spec__.name, vars(__main__) is globals())
print(sorted(name for name in globals() if name not in ("__file__", "__cached__") or sys.argv[0] != "-"))
print(sys.argv[0] == "-" or globals().get("__file__"), sys.stdin.read())
"""
FILES = {
    "tools/show.py": SHOW,
    "tools/__main__.py": SHOW,
    "fails.py": "def f():\n    1 / 0\ntry:\n    f()\nexcept Exception as error:\n    raise ValueError(2) from error\n",
    "own/queue.py": "NAME = 'mine'",
    "own/random.py": "print('my random')",
    "own/string/__init__.py": "NAME = 'my package'",
    "own/__main__.py": "import queue, string, random\nprint(queue.NAME, string.NAME)",
    "flags.py": "import sys\nprint(sys.flags, sys.warnoptions, sys._xoptions, sys.stdout.write_through, __debug__)",
    "misspelt.py": "x = (1,\n",
    "interrupted.py": "raise KeyboardInterrupt",
    "exits.py": "import atexit, sys\natexit.register(print, 'last')\nsys.exit(7)",
    "spawns.py": """import multiprocessing
def double(x): return 2 * x
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool: print(pool.map(double, [1, 2]))
""",
}


def outcome(folder, *command):
    given = SHOW if "-" in command else "typed\n"
    done = subprocess.run([sys.executable, *command], cwd=folder, input=given, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["tools/show.py", "--report", "-m", "--", "a b", "-h"],
        ["-m", "tools.show", "--help"],
        ["tools", "x"],
        ["-c", SHOW, "x"],
        ["-", "x"],
        *([name] for name in FILES if "/" not in name),
        ["saved.py"],
        ["-m", "absent"],
        ["own/__main__.py"],
        ["own"],
        ["compiled.pyc", "x"],
        ["-u", "tools/show.py", "-u"],
        ["-uOB", "-W", "error", "-Xutf8", "flags.py"],
        ["-I", "flags.py"],
        ["-um", "tools.show", "x"],
        ["-i", "-c", "typed = 6 * 7"],
        ["-i", "fails.py"],
        ["-V"],
    ],
    ids=lambda words: words[0],
)
def test_it_behaves_as_python(tmp_path, words):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    py_compile.compile(tmp_path / "tools/show.py", tmp_path / "compiled.pyc")
    (tmp_path / "saved.py").write_bytes("\ufeffprint(ascii('é'))\r\n".encode())
    assert outcome(tmp_path, "-m", "anygemm", "run", *words) == outcome(tmp_path, *words)


def test_the_report_goes_to_standard_error_even_if_the_program_fails(tmp_path):
    code = "import numpy, sys; a = numpy.ones((99, 99), int); print((a @ a).max(), 'torch' in sys.modules); sys.exit(3)"
    status, output, errors = outcome(tmp_path, "-m", "anygemm", "run", "--report", "-c", code)
    assert (status, output) == (3, "99 False\n")
    assert "took 1 calls" in errors and "numpy.matmul int64[99, 99] int64[99, 99]" in errors


def test_products_are_taken_beside_modules_of_standard_names_and_after_options(tmp_path):
    for name in ("string", "heapq", "decimal", "queue"):
        (tmp_path / "own").mkdir(exist_ok=True)
        (tmp_path / "own" / f"{name}.py").write_text("raise SystemExit('the program never imports this')")
    code = "import numpy; a = numpy.ones((99, 99), int); print(numpy.einsum('ij,jk,kl', a, a, a).max())"
    (tmp_path / "own" / "main.py").write_text(code)
    status, output, errors = outcome(tmp_path, "-m", "anygemm", "run", "-u", "--report", "own/main.py")
    assert (status, output) == (0, "9801\n") and "took 1 calls" in errors


def test_a_missing_script_is_named(tmp_path):
    status, _, errors = outcome(tmp_path, "-m", "anygemm", "run", "absent.py")
    assert status == 2 and "can't open file" in errors and "absent.py" in errors
    assert "stands in for python" in outcome(tmp_path, "-m", "anygemm", "run", "python", "script.py")[2]


@pytest.mark.parametrize(
    ("words", "message"), [([], "name a script"), (["--reprot", "x.py"], "--report"), (["-m"], "-m")]
)
def test_bad_commands(capsys, words, message):
    with pytest.raises(SystemExit) as stopped:
        main(["run", *words])
    assert stopped.value.code == 2 and message in capsys.readouterr().err
