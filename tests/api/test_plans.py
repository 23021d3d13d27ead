"""Plans, kernel names, and the cache of plans."""

import gc
import re
import weakref

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.call import cache
from tests.support import Guarded, small_integers

A, B = small_integers((30, 20), np.float32, 1), small_integers((20, 40), np.float32, 2)
BIAS = small_integers(40, np.float32, 3)


def test_a_plan_runs_new_arrays_and_keeps_none(device):
    arrays = [ag.to_device(x, device) for x in (A, B, BIAS)]
    plan = ag.plan(*arrays[:2], alpha=2, bias=arrays[2])
    references = [weakref.ref(array) for array in arrays]
    del arrays
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    a, b, bias = (Guarded(-x, device, offset=1).array for x in (A, B, BIAS))
    assert (np.asarray(plan(a, b, bias=bias)) == 2 * A @ B - BIAS).all()
    assert plan.kernel in str(plan) and plan.kernel.startswith(device) and plan.source


def test_a_plan_takes_a_new_scale_of_no_dimensions():
    assert (ag.plan(A, B, alpha=2, scale_a=np.array(2.0))(A, B, alpha=2, scale_a=np.array(3.0)) == 6 * A @ B).all()


def test_a_plan_takes_its_operands_from_any_sequence():
    plan = ag.plan(A, B, epilogue=lambda x, g, h: x * g + h, operands=(BIAS, BIAS))
    for operands in ([BIAS, -BIAS], np.stack([BIAS, -BIAS])):
        assert (plan(A, B, operands=operands) == A @ B * BIAS - BIAS).all()


def test_a_plan_may_gain_or_lose_its_out():
    out = np.empty((30, 40), np.float64)
    assert ag.plan(A, B, out=out)(A, B).dtype == np.float64
    assert (ag.plan(A, B, dtype=np.float64)(A, B, out=out) == A @ B).all()


@pytest.mark.parametrize(
    ("kind", "message", "change"),
    [
        (ValueError, r"a was planned as .*\(30, 20\).*\(29, 20\)", {"a": A[1:]}),
        (ValueError, "b was planned as .*strides", {"b": np.asfortranarray(B)}),
        (ValueError, "bias was planned as float32", {"bias": BIAS.astype(float)}),
        (ValueError, "out was planned as float32", {"out": np.empty((30, 40))}),
        (TypeError, "needs bias", {"bias": None}),
        (TypeError, "alpha was not planned", {"alpha": 3}),
        (TypeError, "c was not planned", {"c": A @ B}),
    ],
)
def test_a_plan_refuses_other_arrays(kind, message, change):
    with pytest.raises(kind, match=message):
        ag.plan(A, B, bias=BIAS)(**{"a": A, "b": B, "bias": BIAS, **change})


def test_a_shared_b_folds_the_batch_into_m():
    assert "1 x 180x40x20" in str(ag.plan(np.ones((2, 3, 30, 20), np.float32), B))


def test_listed_names_are_accepted():
    assert str(ag.devices()[0]) == "cpu"
    rung = next(kernel for kernel in ag.kernels("cpu") if str(kernel) == "cpu.naive")
    assert ag.plan(A, B, device=ag.devices()[0], kernel=rung).kernel == "cpu.naive"
    assert ag.plan(A, B, kernel="*.nai?e").kernel == "cpu.naive"


@pytest.mark.parametrize(
    "name", ["cpu.blocked", "cpu.*", "*", " cpu.dot ", "cpu.blocked:depth=16", "cpu.dot:split_k=1"]
)
def test_a_good_kernel_name_runs(name):
    assert (ag.matmul(A, B, kernel=name) == A @ B).all()


@settings(max_examples=300)
@given(st.text() | st.from_regex(r"(cpu\.(blocked|dot|tiny|\*)|\[.*)(:[a-z_]{1,9}=-?[0-9]{0,12})*", fullmatch=True))
@example("cpu.blocked:" + "x" * 10**6)
def test_any_kernel_name_runs_or_is_refused_for_a_reason(name):
    reasons = "^unknown kernel|has no parameter|parameter=number$| twice$|at most 500 characters|^no kernel can take"
    try:
        result = ag.matmul(A, B, kernel=name)
    except ValueError as error:
        assert re.search(reasons, str(error)) and len(str(error)) < 2000
    else:
        assert (result == A @ B).all()


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 8)
    for m in range(1, 30):
        ag.plan(A[:m], B, alpha=7)
    assert len(cache.plans) == 8
