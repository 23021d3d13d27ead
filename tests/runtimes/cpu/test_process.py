"""Products in a process that is interrupted, forked, short of threads or memory, or in another floating-point mode."""

import ctypes
import platform

import numpy as np
import pytest

import anygemm as ag
from tests.support import IS_EMULATED, natively, on_linux
from tests.support.cpu import run_python

# Each would take hours, and takes no memory. With two threads the caller may be left waiting for the other's task.
ENDLESS = {
    "blocked": "ag.matmul(ones(64, 2**40), ones(2**40, 64))",
    "one task": "ag.matmul(ones(1, 2**44), ones(2**44, 1), batch_invariant=True)",
    "batch": "ag.gemm(ones(64, 8, 2**36), ones(64, 2**36, 8), activation='relu')",
    "ladder": "ag.matmul(ones(2, 2**22), ones(2**22, 2**20), kernel='cpu.naive')",
    "tensors": "ag.matmul(torch.ones(1, 1).expand(64, 2**40), torch.ones(1, 1).expand(2**40, 64))",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_ends_a_long_product(name):
    """The signal is sent only once the launch has begun, and nothing else would end that."""
    if name == "tensors":
        pytest.importorskip("torch")
    script = f"""
import signal, threading
from anygemm.runtimes.cpu.pool import Pool
{"import torch" * (name == "tensors")}
def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)
def launch(*arguments, launch=Pool.launch):
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    launch(*arguments)
signal.signal(signal.SIGINT, signal.default_int_handler)
plain, Pool.launch = Pool.launch, launch
try:
    {ENDLESS[name]}
except KeyboardInterrupt:
    Pool.launch = plain
    print(np.unique(ag.matmul(np.ones((300, 300)), np.ones((300, 300)))))
"""
    assert run_python(script) == "[300.]"


@on_linux
def test_a_handler_that_does_not_raise_leaves_the_product_whole():
    script = """
import signal
x, seen = np.broadcast_to(np.int8(1), (256, 2**22)), []
ag.matmul(x, x.T, dtype=np.int32), ag.matmul(np.ones((300, 300)), np.ones((300, 300)))
def handler(*_):
    seen.append(ag.matmul(np.ones((300, 300)), np.ones((300, 300))).min())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
signal.signal(signal.SIGALRM, handler)
results = []
signal.setitimer(signal.ITIMER_REAL, 0.05)
while not seen:  # a fast machine may finish a product before the first signal
    results.append(ag.matmul(x, x.T, dtype=np.int32))
signal.signal(signal.SIGALRM, signal.SIG_IGN)
print(np.unique(results), np.unique(seen))
"""
    depth = 2**12 if IS_EMULATED else 2**22
    assert run_python(script.replace("2**22", str(depth))) == f"[{depth}] [300.]"


@on_linux
def test_forks_at_every_stage_of_another_threads_first_product(tmp_path):
    script = """
import os, signal, sys, threading, time
x, children = np.ones((300, 300), np.float32), []
def products():
    return (ag.matmul(x, x) == 300).all() and (ag.gemm(x, ag.pack(x), alpha=2, memory=1 << 17) == 600).all()
def import_slowly(event, arguments):
    if event == "import" and threading.current_thread() is first and arguments[0].startswith("anygemm."):
        importing.set()
        time.sleep(0.01)
importing, first = threading.Event(), threading.Thread(target=products)
sys.addaudithook(import_slowly)
first.start()
importing.wait()
while first.is_alive() and len(children) < 6:
    if not (child := os.fork()):
        signal.alarm(250)
        os._exit(int(not products()))
    children.append(child)
    time.sleep(0.02)
print(*{os.waitpid(child, 0)[1] for child in children})
"""
    assert run_python(script, ANYGEMM_CACHE_DIR=str(tmp_path)) == "0"


@on_linux
@natively
@pytest.mark.parametrize("side", [400, 700])
def test_products_run_on_the_threads_there_are_and_leak_nothing(side):
    """A stack larger than any address space makes every thread fail to start, even for root."""
    script = f"""
import os, threading
threading.stack_size(1 << 60)
x = np.ones(({side}, {side}), np.float32)
def size():
    return int(open("/proc/self/statm").read().split()[0]) * 4096
assert (ag.matmul(x, x) == {side}).all() and (ag.matmul(x[:, ::2], x[::2], memory=1 << 21) == {side // 2}).all()
before = size()
for _ in range(20):
    ag.matmul(x, x)
from anygemm.runtimes.cpu.runtime import the_pool
print(the_pool().workers, size() - before < 10 << 20)
threading.stack_size(0)
print(ag.matmul(x, x).min(), the_pool().workers == min(len(os.sched_getaffinity(0)), 2) - 1)
"""
    assert run_python(script, ANYGEMM_NUM_THREADS="2").split() == ["0", "True", f"{side}.0", "True"]


@on_linux
@natively
@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("", "ag.matmul(x, x)"),
        ("ag.kernels()", "ag.matmul(x, x)"),
        ("", "ag.einsum('ij,jk', x, x)"),
        ("", "ag.accelerate() and x @ x"),
    ],
)
def test_a_first_product_with_no_memory_left(tmp_path, before, call):
    """Small steps, with the heap's slack used up, so that many places in turn are the first to find nothing."""
    script = f"""
import ctypes, resource
x, spare, malloc = np.ones((40, 40), np.complex64), 0, ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
{before}
while spare < 2 << 30:
    used = int(open("/proc/self/statm").read().split()[0]) * 4096
    try:
        resource.setrlimit(resource.RLIMIT_AS, (used, -1))
        while malloc(1 << 14):
            pass
        resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))
        result = {call}
        break
    except MemoryError:
        pass
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))  # this script needs memory too
    spare += spare // 16 + (1 << 15)
print(result.real.min(), spare > 0)
"""
    assert run_python(script, ANYGEMM_CACHE_DIR=str(tmp_path)) == "40.0 True"


SUBNORMALS = """
tiny = np.arange(1, 90001, dtype=np.uint32).view(np.float32).reshape(300, 300)
identity = np.eye(300, dtype=np.float32)
def is_exact(kind=np.asarray):
    return all(np.asarray(ag.matmul(kind(identity), kind(tiny))).tobytes() == tiny.tobytes() for _ in range(20))
"""


def test_subnormals_survive_a_caller_and_workers_that_flush_them():
    pytest.importorskip("torch")
    script = """
import torch
assert torch.set_flush_denormal(True)
print(is_exact(), is_exact(torch.from_numpy), tiny[0, 0] * np.float32(1) == 0)
torch.set_flush_denormal(False)
print(is_exact(), is_exact(torch.from_numpy))
"""
    assert run_python(SUBNORMALS + script).split() == ["True"] * 5


@on_linux
def test_sums_round_to_nearest_whatever_the_caller_does():
    library, upward = ctypes.CDLL("libm.so.6"), {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    x = np.random.default_rng(0).standard_normal((300, 300), np.float32)
    expected, one, speck = ag.matmul(x, x), np.float32(1), np.float32(1e-20)
    library.fesetround(upward)
    try:
        result, callers = ag.matmul(x, x), one + speck
    finally:
        library.fesetround(0)
    assert result.tobytes() == expected.tobytes() and callers > 1


def test_ctrl_c_just_after_llvmlite_has_taken_its_lock():
    script = """
import threading
from llvmlite import binding
ag.kernels()
def interrupt():
    binding.ffi.lib._lock.unregister(interrupt, int)
    raise KeyboardInterrupt
binding.ffi.lib._lock.register(interrupt, int)
try:
    ag.matmul(np.ones((2, 2)), np.ones((2, 2)))
except KeyboardInterrupt:
    (thread := threading.Thread(target=lambda: print(ag.matmul([1], [7])), daemon=True)).start()
    thread.join(120)
"""
    assert run_python(script) == "7"
