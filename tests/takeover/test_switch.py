"""Starting and stopping."""

import gc
import multiprocessing
import subprocess
import sys
import weakref

import numpy as np
import pytest

import anygemm as ag
from anygemm.support import errors
from anygemm.takeover import numpy_hooks, switch
from tests.support import IS_EMULATED, natively, on_linux
from tests.support.cpu import run_python

A = np.ones((100, 100), "i4")


def output_of(code):
    return subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True)


def test_runs_nest_and_may_stop_in_any_order():
    first = ag.accelerate()
    A @ A
    with ag.accelerate() as second:
        A @ A
        first.stop()
        A @ A
        A[0] @ A[0]
    A @ A
    first.stop()
    assert (first.taken, first.left, second.taken, second.left) == (2, 0, 2, 1)


def test_afterwards_numpy_is_as_it_was():
    def state():
        return [pointer.value for pointer in numpy_hooks._pointers().values()], list(sys.meta_path), np.dot

    ag.accelerate().stop()  # the first run may add the finder that waits for PyTorch, which then stays
    before = state()
    with pytest.raises(ZeroDivisionError), ag.accelerate():
        assert state() != before
        raise ZeroDivisionError
    assert state() == before


def test_pytorch_is_left_alone_if_it_is_imported_after_the_run():
    pytest.importorskip("torch")
    code = """
import sys, anygemm as ag
ag.accelerate().stop()
import torch
print("anygemm.takeover.torch_hooks" in sys.modules)
"""
    assert run_python(code).strip() == "False"


def test_no_call_leaks_a_reference(run):
    small = A[:2, :2]
    before = sys.getrefcount(A), sys.getrefcount(small)
    for length in range(3000):
        A.dot(A), small.dot(small), A[0, : length % 100] @ A[0, : length % 100]
    assert (sys.getrefcount(A), sys.getrefcount(small)) == before
    results = weakref.ref(A @ A), weakref.ref(small @ small)
    assert results[0]() is results[1]() is None


def multiply_in_the_child():
    with ag.accelerate() as inner:
        sys.exit((A @ A).sum() != 100**3 or inner.taken != 1)


@on_linux
@pytest.mark.skipif(IS_EMULATED, reason="QEMU aborts if a forked child starts a thread")
def test_a_forked_child_goes_on(run):
    A @ A
    child = multiprocessing.get_context("fork").Process(target=multiply_in_the_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and run.taken == 2


def test_a_library_whose_hook_fails_is_left_alone_with_one_warning(monkeypatch):
    monkeypatch.setattr(numpy_hooks, "layouts_hold", lambda: False)
    monkeypatch.setattr(errors, "_given", set())
    with pytest.warns(UserWarning, match="products of numpy") as caught, ag.accelerate() as run, ag.accelerate():
        assert (A @ A).sum() == 100**3
    assert len(caught) == 1 and run.taken == 0


def test_pytorch_is_not_imported_but_is_noticed():
    pytest.importorskip("torch")
    code = """if True:
        import importlib.util, sys, anygemm
        run = anygemm.accelerate()
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        import torch
        a = torch.ones(100, 100, dtype=torch.int64)
        print(int((a @ a).sum()), run.taken, run.left)
    """
    done = output_of(code)
    assert (done.stdout, done.stderr) == ("1000000 1 0\n", "")


PRODUCTS = """
a = np.arange(90_000).reshape(300, 300) % 7
calls = [
    lambda: a @ a,
    lambda: np.dot(a[:40, :40].astype("f2"), a[:40, :40].astype("f2")),
    lambda: np.einsum("ij,jk,kl", a[:50, :50], a[:50, :50], a[:50, :50]),
]
expected = [call() for call in calls]
"""


@on_linux
def test_a_product_imports_nothing_and_needs_no_file_descriptor():
    script = """
import os, resource, sys
run, imported = ag.accelerate(), []
sys.addaudithook(lambda event, arguments: event == "import" and imported.append(arguments[0]))
resource.setrlimit(resource.RLIMIT_NOFILE, (0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
print(all((call() == each).all() for call, each in zip(calls, expected)), run.taken, imported)
"""
    assert run_python(PRODUCTS + script) == "True 3 []"


def test_a_product_in_a_destructor_as_the_interpreter_ends():
    script = """
import numpy as np, anygemm as ag
class Last:
    a = np.ones((100, 100), int)
    def __del__(self, print=print):
        print((self.a @ self.a)[0, 0])
last, run = Last(), ag.accelerate()
"""
    done = output_of(script)
    assert (done.stdout, done.stderr) == ("100\n", "")


def test_a_product_at_any_depth_of_recursion():
    script = """
import sys
def at(depth):
    return at(depth - 1) if depth else a @ a
with ag.accelerate() as run:
    print(all((at(sys.getrecursionlimit() - spare) == expected[0]).all() for spare in range(5, 150)), run.taken > 0)
"""
    done = output_of("import numpy as np, anygemm as ag" + PRODUCTS + script)
    assert (done.stdout, done.stderr) == ("True True\n", "")


def test_collecting_a_stopped_run_does_not_stop_it_again(monkeypatch):
    """That could come in the midst of another run's start, and would swallow Ctrl-C."""
    ag.accelerate().stop()
    stopped = []
    monkeypatch.setattr(switch.Acceleration, "stop", lambda run: stopped.append(run))
    gc.collect()
    assert not stopped


@on_linux
@pytest.mark.parametrize(
    "loop",
    ["with ag.accelerate(): a @ a", "with ag.accelerate(): t @ t", "ag.einsum('ij,jk', b := a[: next(sizes)], b.T)"],
    ids=["numpy", "torch", "einsum"],
)
def test_ctrl_c_leaves_no_lock_held_and_the_switch_off(loop):
    """The tracebacks are kept, as an interactive session keeps them, so that nothing is released by being dropped."""
    if "t @" in loop:
        pytest.importorskip("torch")
    script = f"""
import itertools, os, random, signal, sys, threading
from anygemm.takeover import switch
a, sizes, kept = np.ones((3000 if {"einsum" in loop} else 40, 40), int), itertools.cycle([3000, *range(2, 3000)]), []
{"import torch; t = torch.from_numpy(a)" * ("t @" in loop)}
for _ in range(2):  # to import all that it needs, as Python's own import lock does not survive Ctrl-C
    {loop}
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 1e-3)  # a destructor has swallowed the interrupt
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
        while True:
            {loop}
    except KeyboardInterrupt as interrupt:
        kept.append(interrupt)
    assert not switch._active and not switch._hooks and np.geterr()["over"] == "warn"
def multiply():
    with ag.accelerate() as run:
        print(ag.matmul(a[:40].astype("i2"), a[:40].astype("i2"))[0, 0], (a[:40] @ a[:40])[0, 0], run.taken, flush=True)
    os.waitpid(os.fork() or os._exit(0), 0)
(thread := threading.Thread(target=multiply, daemon=True)).start()
thread.join(120)
print(thread.is_alive())
"""
    assert run_python(script).split() == ["40", "40", "1", "False"]


@on_linux
@natively
def test_without_executable_memory_a_product_says_so_and_the_switch_stands_aside():
    script = """
import ctypes, warnings
a, set_mdwe, refuse_exec_gain = np.ones((100, 100), int), 65, 1
if ctypes.CDLL(None).prctl(set_mdwe, *map(ctypes.c_ulong, (refuse_exec_gain, 0, 0, 0))):
    raise SystemExit(print("no such policy"))
with warnings.catch_warnings(record=True) as caught, ag.accelerate() as run:
    print((a @ a)[0, 0], run.taken, "MemoryDenyWriteExecute" in str(caught[0].message))
for _ in range(2):
    try:
        ag.matmul(a, a)
    except RuntimeError as error:
        print("may not make memory executable" in str(error))
"""
    if (output := run_python(script)) == "no such policy":
        pytest.skip("Linux has PR_SET_MDWE from 6.3 on")
    assert output.split() == ["100", "0", "True", "True", "True"]


def test_no_library_is_imported_before_the_program_imports_it():
    code = """
import sys
with ag.accelerate():
    np.ones((100, 100), int) @ np.ones((100, 100), int)
print({"torch", "scipy", "sklearn", "joblib", "IPython", "multiprocessing"} & set(sys.modules))
"""
    assert run_python(code) == "set()"


def test_a_notebook_loads_the_extension_and_displays_a_run():
    pytest.importorskip("IPython")
    code = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell(user_ns={"a": np.ones((100, 100), int), "ag": ag})
for cell in ("%load_ext anygemm", "b = a @ a", "%load_ext anygemm", "get_ipython().meta.anygemm"):
    shell.run_cell(cell).raise_error()
shell.run_cell("%unload_ext anygemm")
print(ag.takeover.switch._active)
"""
    output = run_python(code)
    assert "anygemm took 1 calls" in output and "numpy.matmul int64[100, 100]" in output and output.endswith("set()")
