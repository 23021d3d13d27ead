"""`anygemm multiply`."""

import contextlib
import os
import pickle
import select
import subprocess
import sys

import numpy as np
import pytest

from anygemm.cli import main, npy_files
from anygemm.cli.multiply import parse_bytes
from tests.support import assert_product, natively, on_linux, random_values, small_integers

COMMAND = ["multiply", "a.npy", "b.npy", "--output=c.npy"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", small_integers((600, 500), "f4"))
    np.save("b.npy", small_integers((500, 600), "f4", 1))
    np.save("c.npy", np.arange(3))
    return tmp_path


def multiply(*options, command=COMMAND):
    with pytest.raises(SystemExit) as caught:
        main([*command, *options])
    return caught.value.code


@contextlib.contextmanager
def unchanged(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    yield
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def in_child(setup, *options, **settings):
    code = f"import os, resource, signal, sys\nfrom anygemm.cli import main\n{setup}\nmain(sys.argv[1:])"
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **settings}
    return subprocess.run([sys.executable, "-c", code, *COMMAND, *options], **settings)


@pytest.mark.parametrize(("order", "dtype"), [("C", "<f4"), ("F", ">f4"), ("F", "<f2"), ("C", ">i8")])
def test_orders_and_batches(order, dtype, monkeypatch):
    monkeypatch.setattr(npy_files, "_WRITE_BYTES", 1 << 16)  # so that finished bands are written and dropped on the way
    a, b = np.asarray(random_values((2, 400, 500), dtype[1:]), dtype, order), random_values((500, 300), dtype[1:], 1)
    np.save("a.npy", a)
    np.save("b.npy", np.asarray(b, dtype, order))
    assert multiply("--memory=1MiB") == 0
    assert_product(np.load("c.npy"), a.astype(b.dtype), b)


def test_dtype_and_device(device):
    np.save("a.npy", np.full((64, 512), 127, "i1"))
    np.save("b.npy", np.full((512, 64), -128, "i1"))
    assert multiply("--dtype=int32", f"--device={device}") == 0
    np.testing.assert_array_equal(np.load("c.npy"), np.full((64, 64), -127 * 128 * 512, "i4"), strict=True)


@pytest.mark.parametrize(("left", "right"), [((5,), (5,)), ((0, 5), (5, 3)), ((2, 0), (0, 3))])
def test_vectors_and_empty_arrays(left, right):
    a, b = np.ones(left), np.ones(right)
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert multiply() == 0
    np.testing.assert_array_equal(np.load("c.npy"), a @ b, strict=True)


def test_the_output_may_be_an_input():
    expected = np.load("a.npy") @ np.load("b.npy")
    assert multiply("--output=a.npy", "--memory=1MiB") == 0
    np.testing.assert_array_equal(np.load("a.npy"), expected)


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_the_output_may_be_an_input_behind_a_link(folder):
    expected = np.load("a.npy") @ np.load("b.npy")
    (folder / "link.npy").symlink_to("a.npy")
    (folder / "a.npy").chmod(0o640)
    assert multiply("--output=link.npy", "--memory=1MiB") == 0
    np.testing.assert_array_equal(np.load("a.npy"), expected)
    assert (folder / "link.npy").is_symlink() and (folder / "a.npy").stat().st_mode & 0o777 == 0o640


def test_a_system_without_unnamed_files(folder, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    assert multiply() == 0
    np.testing.assert_array_equal(np.load("c.npy"), np.load("a.npy") @ np.load("b.npy"))
    assert sorted(os.listdir(folder)) == ["a.npy", "b.npy", "c.npy"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda path: os.truncate(path, 5000), [], "a.npy is truncated"),
        (lambda path: os.truncate(path, 20), [], "a.npy has a truncated or damaged .npy header"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"}", b"(", 1)), [], "damaged .npy header"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"(600", b"(-60", 1)), [], "damaged .npy header"),
        (lambda path: path.write_text("1,2\n3,4\n"), [], "a.npy is not a .npy file"),
        (lambda path: path.write_text(""), [], "a.npy is not a .npy file"),
        (lambda path: path.write_bytes(pickle.dumps(Trap())), [], "a.npy is not a .npy file"),
        (lambda path: np.save(path, np.array([Trap()])), [], "a.npy holds pickled objects"),
        (lambda path: np.save(path, np.array([["x"]])), [], "a.npy has the type <U1"),
        (lambda path: np.save(path, np.zeros((2, 2), "V2")), [], ".npy cannot name types such as bfloat16"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"<f4", b"<f1", 1)), [], ".npy cannot name types"),
        (lambda path: np.save(path, np.ones((3, 4))), [], "mismatch in the summed dimension"),
        (lambda path: path.unlink(), [], ": 'a.npy'"),
        (None, ["--memory=1KiB"], "1024 bytes is too small for one block"),
        (None, ["--memory=0"], "must be a positive number"),
        (None, ["--memory=lots"], "--memory: 'lots' is not a size"),
        (None, ["--dtype=int33"], "--dtype: unknown value 'int33'"),
        (None, ["--dtype=bool"], "cannot have a bool result"),
        (None, ["--dtype=bfloat16"], "cannot hold bfloat16"),
        (None, ["--device=abacus"], "unknown device"),
        (None, ["--output=."], "not a regular file"),
        (None, ["--output=nowhere/c.npy"], f"to nowhere{os.sep}c.npy: No such file or directory"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(folder, capsys, spoil, options, message):
    if spoil:
        spoil(folder / "a.npy")
    with unchanged(folder):
        assert multiply(*options) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@on_linux
@pytest.mark.parametrize(
    "command",
    [
        "multiply a.npy b.npy --output=loop.npy",
        "bench --m=8 --n=8 --k=8 --peers=none --output=loop.csv",
        "bench --m=8 --n=8 --k=8 --peers=none --output=loop.csv --append",
        "tune --m=8 --n=8 --k=8 --output=loop.jsonl",
        "multiply a.npy b.npy --output=loop.npy/c.npy",
    ],
)
def test_a_loop_of_links_gets_one_line(capsys, command):
    for name in ("loop.npy", "loop.csv", "loop.jsonl"):
        os.symlink(name, name)
    assert multiply(command=command.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "loop." in line and "symbolic links" in line


def test_sizes():
    sizes = ["1048576", "1MiB", "1m", "1.5 GB", "2kb", "7B"]
    assert [parse_bytes(size) for size in sizes] == [1 << 20, 1 << 20, 1 << 20, 1_500_000_000, 2000, 7]


@on_linux
def test_a_disk_that_cannot_take_the_result(folder):
    with unchanged(folder):
        done = in_child("resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))")
    assert done.returncode == 2
    assert done.stderr == "anygemm: error: cannot write 1440128 bytes to c.npy: File too large\n"


@on_linux
@pytest.mark.parametrize(("number", "status"), [(2, 130), (9, -9)], ids=["SIGINT", "SIGKILL"])
def test_a_signal_in_mid_product(folder, number, status):
    setup = f"""
import rich.progress
signal.signal(signal.SIGINT, signal.default_int_handler)
shares = []
def advance(bar, task, share):
    shares.append(share)
    if 0.5 < sum(shares) < 0.99:
        os.kill(os.getpid(), {number})
rich.progress.Progress.advance = advance"""
    with unchanged(folder):
        done = in_child(setup, "--memory=512KiB")
    assert done.returncode == status
    assert "Traceback" not in done.stderr


@on_linux
def test_a_terminal_shows_progress():
    ours, theirs = os.openpty()
    assert in_child("", "--memory=1MiB", stderr=theirs, env={**os.environ, "TERM": "xterm"}).returncode == 0
    shown = b""
    while select.select([ours], [], [], 0.1)[0]:
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"100%" in shown


@on_linux
@natively
def test_files_larger_than_a_cap_on_private_memory():
    # After a first product, which takes the constant part, there is room for the budget and little else.
    setup = """
import numpy, anygemm
anygemm.matmul(numpy.ones((700, 700), "f4"), numpy.ones((700, 700), "f4"))
[used] = [int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmData")]
resource.setrlimit(resource.RLIMIT_DATA, (used + (48 << 20),) * 2)"""
    a, b = random_values((128, 120_000), "f4"), random_values((120_000, 128), "f4", 1)
    np.save("a.npy", a)
    np.save("b.npy", b)
    environment = {**os.environ, "ANYGEMM_NUM_THREADS": "2"}
    assert "MemoryError" in in_child(setup + "\nnumpy.load('a.npy')", env=environment).stderr
    in_child("", "--memory=8MiB", env=environment)  # compiling takes more room than the cap leaves
    os.remove("c.npy")
    done = in_child(setup, "--memory=8MiB", env=environment)
    assert done.returncode == 0, done.stderr
    assert_product(np.load("c.npy"), a, b)
