"""The native path of a repeated `matmul` must be indistinguishable from the planned one."""

import sys

import numpy as np
import pytest

import anygemm as ag
from anygemm import dispatch
from anygemm.planning import cache
from tests.support import random_values


@pytest.fixture
def planned_calls(monkeypatch):
    calls, run = [], dispatch.run
    cache.forget_plans()
    monkeypatch.setattr(dispatch, "run", lambda *call: calls.append(call) or run(*call))
    return calls


@pytest.mark.parametrize("shapes", [((4, 4), (4, 4)), ((9,), (9,)), ((30, 3, 3), (3,)), ((200, 300), (300, 100))])
@pytest.mark.parametrize("dtype", ["float32", ">f8", "int16"])
def test_a_repeat_skips_the_planner_and_gives_the_same_bits(planned_calls, shapes, dtype):
    a, b = (random_values(shape, dtype) for shape in shapes)
    first, again = ag.matmul(a, b), ag.matmul(a.copy(), b.copy())
    assert len(planned_calls) == 1
    assert type(again) is type(first) is type(a @ b)
    assert (again.dtype, again.shape, again.tobytes()) == (first.dtype, first.shape, first.tobytes())


def test_types_strides_and_subclasses_are_told_apart():
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    for a in [x, x.T, x[::-1], x.view(np.int32), x.astype(">f4"), x[None], np.ma.array(x), x.tolist()] * 2:
        result, expected = ag.matmul(a, x), np.matmul(a, x)
        assert (type(result), result.dtype, result.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_a_remembered_out_is_still_checked(planned_calls):
    x, out = np.ones((50, 50)), np.empty((50, 50))
    assert ag.matmul(x, x, out) is ag.matmul(x, x, out) is out
    assert len(planned_calls) == 1
    assert (ag.matmul(x, x, x) == 50).all()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ag.matmul(x, x, out)


def test_no_reference_is_leaked_or_lost():
    x, vector, out = np.ones((3, 3)), np.ones(3), np.empty((3, 3))

    def products():
        return ag.matmul(x, x), ag.matmul(x, x, out), ag.matmul(vector, vector), ag.matmul(out, x, out)

    def counts():
        entries = list(cache.shortcuts.values())
        return [sys.getrefcount(each) for each in (x, vector, out, *entries, *(entry.record for entry in entries))]

    products(), products()
    before = counts()
    for _ in range(100):
        products()
    assert counts() == before
    result, fresh = ag.matmul(x, x), np.empty(1)
    assert sys.getrefcount(result) == sys.getrefcount(fresh)


def test_the_table_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 5)
    for size in range(17, 30):
        assert ag.matmul(np.ones(size), np.ones(size)) == size
    assert len(cache.shortcuts) == 5
