"""The thread pool and the limits on it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import anygemm as ag
from anygemm.runtimes.cpu.cgroups import cgroup_quota
from anygemm.runtimes.cpu.threads import allowed_cores, limit_threads, thread_count
from anygemm.support import dtypes
from tests.support import on_linux, random_values
from tests.support.cpu import USABLE, choices, launch, problem_of, run_python

with_two_cores = pytest.mark.skipif(allowed_cores() < 2, reason="needs two cores")

WORKERS_AFTER_A_PRODUCT = """
from anygemm.runtimes.cpu.runtime import the_pool
assert (ag.matmul(np.ones((SIZE, SIZE)), np.ones((SIZE, SIZE))) == SIZE).all()
print(the_pool().workers)
"""


def workers(size=300, before="", **environment):
    return int(run_python(before + WORKERS_AFTER_A_PRODUCT.replace("SIZE", str(size)), **environment))


@with_two_cores
def test_settings_limit_the_workers():
    assert workers(ANYGEMM_NUM_THREADS="2", OMP_NUM_THREADS="1") == 1
    assert workers(ANYGEMM_NUM_THREADS="1") == 0
    assert workers(OMP_NUM_THREADS="1,4") == 0
    assert workers(before="import threadpoolctl; threadpoolctl.threadpool_limits(1)") == 0
    assert workers(size=16) == 0


@on_linux
def test_no_more_threads_than_the_affinity_allows():
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert workers(before=one_core, ANYGEMM_NUM_THREADS="8") == 0


@pytest.mark.parametrize("setting", ["many", "0", "-2"])
def test_a_bad_thread_count_is_named(setting):
    with pytest.raises(RuntimeError, match=f"ValueError: ANYGEMM_NUM_THREADS is '{setting}'"):
        workers(size=2, ANYGEMM_NUM_THREADS=setting)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "800000 100000"}, 2.5),
        ("0::/seen/from/outside", {"cpu.max": "50000 100000"}, 0.5),
        ("3:cpu,cpuacct:/x\n2:memory:/y", {"cpu/x/cpu.cfs_quota_us": "30", "cpu/x/cpu.cfs_period_us": "10"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quota(tmp_path / "membership", tmp_path) == cores


def test_limits_end_with_their_blocks_and_a_cap_is_the_callers_own():
    before = thread_count()
    with threadpool_limits(1, user_api="blas"):
        assert thread_count() == 1
    with limit_threads(1), ThreadPoolExecutor(1) as other:
        assert (thread_count(), other.submit(thread_count).result()) == (1, before)
    assert thread_count() == before


@pytest.mark.parametrize("shape", [(300, 200, 1100), (20, 20, 30_000), (1, 900, 2000), (900, 1, 2000)])
def test_bits_do_not_depend_on_the_thread_count(shape):
    m, n, k = shape
    arrays = [random_values((m, k), "float32"), random_values((k, n), "float32"), np.empty((m, n), np.float32)]
    problem = problem_of(arrays, dtypes.FLOAT32)
    for family, config in choices(problem, USABLE[-1]):
        results = set()
        for threads in (1, 2, 7):
            arrays[2].fill(np.nan)
            launch(family, config, problem, arrays, threads)
            results.add(arrays[2].tobytes())
        assert len(results) == 1, config


def test_many_callers_share_the_pool():
    def products(value):
        a, b = np.full((90, 3000), value, np.float32), np.ones((3000, 70), np.float32)
        return all((ag.matmul(a, b) == 3000 * value).all() for _ in range(50))

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(products, range(8)))


def test_the_gil_is_released():
    """With so long a switch interval, the second thread only ever runs when the first lets go of the GIL."""
    script = """
import sys, threading, time
x, ticks = np.ones((600, 600)), []
out, plan = np.empty_like(x), ag.plan(x, x)
ag.matmul(x, x, out), plan(x, x)
def tick():
    while True:
        ticks.append(time.sleep(1e-4))
threading.Thread(target=tick, daemon=True).start()
sys.setswitchinterval(1000)
for product in (lambda: ag.matmul(x, x, out), lambda: plan(x, x)):
    before = len(ticks)
    for _ in range(20):
        product()
    print(len(ticks) > before)
"""
    assert run_python(script).split() == ["True", "True"]


@on_linux
def test_products_in_a_child_forked_while_another_thread_computes():
    script = """
import os, threading
x = np.ones((512, 512), np.float32)
def compute_for_ever():
    while True:
        ag.matmul(x, x)
ag.matmul(x, x)
threading.Thread(target=compute_for_ever, daemon=True).start()
for _ in range(5):
    if not (child := os.fork()):
        os._exit(int(not ((ag.matmul(x, x) == 512).all() and (ag.gemm(x, x, alpha=2) == 1024).all())))
    print(os.waitpid(child, 0)[1])
"""
    assert run_python(script).split() == ["0"] * 5  # and the interpreter exits cleanly in the middle of a product


def test_products_during_exit():
    assert (
        run_python("import atexit; x = np.ones((300, 300)); atexit.register(lambda: print(ag.matmul(x, x)[0, 0]))")
        == "300.0"
    )


@on_linux
@with_two_cores
def test_idle_workers_sleep():
    script = """
import os, time
x, before = np.ones((300, 300)), set(os.listdir("/proc/self/task"))
ag.matmul(x, x)
workers = set(os.listdir("/proc/self/task")) - before
while any(open(f"/proc/self/task/{worker}/stat").read().split(") ")[1][0] != "S" for worker in workers):
    time.sleep(0.01)
print(len(workers), ag.matmul(x, x)[0, 0])
"""
    assert run_python(script, ANYGEMM_NUM_THREADS="2") == "1 300.0"


AFTER_NUMPY = """
import os, time
from anygemm.runtimes.cpu import pool
loans, borrow = [], pool.Pool.borrow_from
pool.Pool.borrow_from = lambda *arguments: loans.append(borrow(*arguments))
a = np.random.default_rng(0).standard_normal((600, 600))
expected = ag.matmul(a, a)

def borrows(before, seconds):
    loans.clear()
    deadline = time.monotonic() + seconds
    while not loans and time.monotonic() < deadline:
        before()
        assert (ag.matmul(a, a) == expected).all()
    return bool(loans)

print(borrows(lambda: a @ a, 30))
time.sleep(1)
print(borrows(lambda: None, 0.3))
if not (child := os.fork()):
    os._exit(int((ag.matmul(a, a) != expected).any()))
print(os.waitpid(child, 0)[1] == 0, borrows(lambda: a @ a, 30))
"""


@on_linux
@with_two_cores
@pytest.mark.skipif("scipy-openblas" not in str(np.show_config("dicts")), reason="needs NumPy's own OpenBLAS")
def test_openblas_threads_are_borrowed_only_while_they_spin():
    assert run_python(AFTER_NUMPY, ANYGEMM_NUM_THREADS="2").split() == ["True", "False", "True", "True"]
