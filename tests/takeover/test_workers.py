"""Worker processes inherit the switch, and their calls are counted."""

import os
import subprocess
import sys

import pytest

from tests.support import natively, on_linux

pytestmark = [on_linux, natively]
PREAMBLE = """
import multiprocessing, os, subprocess, sys
import numpy as np

def work(size):
    a = np.ones((size, size), int)
    return int((a @ a).sum())

def threads(_):
    from anygemm.runtimes.cpu.threads import thread_count
    return thread_count()

def with_workers(size):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(work, [size]))

if __name__ == "__main__":
"""


@pytest.fixture
def report(tmp_path):
    """Runs a program with --report, and returns its output and the report's first line."""

    def run(*lines):
        (script := tmp_path / "program.py").write_text(PREAMBLE + "".join(f"    {line}\n" for line in lines))
        (temporary := tmp_path / "temporary").mkdir()
        command = [sys.executable, "-m", "anygemm", "run", "--report", script]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(temporary)})
        assert done.returncode == 0, done.stderr
        assert not list(temporary.glob("anygemm-*"))
        return done.stdout.split(), next(line for line in done.stderr.splitlines() if line.startswith("anygemm took"))

    return run


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool(report, method):
    output, summary = report(
        "work(100)",
        f"with multiprocessing.get_context({method!r}).Pool(2) as pool: print(*pool.map(work, [100] * 4 + [2]))",
    )
    assert output == ["1000000"] * 4 + ["8"] and "took 5 calls" in summary and "left 1 " in summary


def test_the_workers_of_a_worker(report):
    output, summary = report(
        "(child := multiprocessing.get_context('spawn').Process(target=with_workers, args=[100])).start()",
        "child.join()",
    )
    assert output == ["1000000"] and "took 1 calls" in summary


def test_joblib_workers_keep_to_their_threads(report):
    pytest.importorskip("joblib")
    output, summary = report(
        "from joblib import Parallel, delayed, parallel_config",
        "with parallel_config('loky', n_jobs=2, inner_max_num_threads=1):",
        "    print(*Parallel()([delayed(work)(100)] * 3 + [delayed(threads)(0)]))",
    )
    assert output == ["1000000"] * 3 + ["1"] and "took 3 calls" in summary


def test_dask_processes(report):
    pytest.importorskip("dask")
    output, summary = report(
        "import dask", "print(*dask.compute(*map(dask.delayed(work), [100, 200]), scheduler='processes'))"
    )
    assert output == ["1000000", "8000000"] and "took 2 calls" in summary


def test_other_programs_are_not_affected(report):
    output, _ = report("""subprocess.run([sys.executable, "-c", "import sys; print('anygemm' in sys.modules)"])""")
    assert output == ["False"]


def test_a_run_stops_with_no_file_descriptor_to_spare(report):
    output, _ = report(
        "import anygemm, resource, tempfile",
        "limits = resource.getrlimit(resource.RLIMIT_NOFILE)",
        "with anygemm.accelerate():",
        "    os.waitpid(os.fork() or os._exit(0), 0)",
        "    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))",
        "resource.setrlimit(resource.RLIMIT_NOFILE, limits)",
        "print(tempfile.tempdir)",
    )
    assert output == ["None"]
