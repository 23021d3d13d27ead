"""Starting and stopping."""

import multiprocessing
import subprocess
import sys
import weakref

import numpy as np
import pytest

import anygemm as ag
from anygemm import errors
from anygemm.accelerating import numpy_hooks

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

    before = state()
    with pytest.raises(ZeroDivisionError), ag.accelerate():
        assert state() != before
        raise ZeroDivisionError
    assert state() == before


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


@pytest.mark.skipif(sys.platform != "linux", reason="no fork")
def test_a_forked_child_goes_on(run):
    A @ A
    child = multiprocessing.get_context("fork").Process(target=multiply_in_the_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and run.taken == 1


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
