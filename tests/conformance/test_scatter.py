"""Every kernel that follows scattered axes, at sizes that cross its blocks."""

import itertools
import tracemalloc

import numpy as np
import pytest

import anygemm as ag
from anygemm.call.cache import forget_plans
from anygemm.core.features import Feature
from anygemm.ops.einsum import lowering
from anygemm.ops.einsum.contraction import Contraction
from anygemm.support import dtypes
from tests.support import natural_result
from tests.support.einsum import check_guarded, operands_of

KINDS = dict.fromkeys(device.kind for device in ag.devices())
KERNELS = {str(each): (kind, each) for kind in KINDS for each in ag.kernels(kind) if Feature.SCATTER in each.features}
CASES = [
    ("ikac,kbcj->ijab", {"i": 5, "j": 7, "k": 9, "a": 21, "b": 19, "c": 35}),  # no run is a whole number of vectors
    ("ikac,kbcj->ijab", {"i": 4, "j": 16, "k": 6, "a": 32, "b": 8, "c": 64}),
    ("kica,kbcj->iabj", {"i": 3, "j": 300, "k": 5, "a": 50, "b": 2, "c": 7}),
    ("kacd,kbcd->ab", {"k": 70, "a": 6, "b": 5, "c": 9, "d": 12}),  # K is deep, and its runs are long
    ("akbld,lbkej->daej", {"a": 2, "k": 3, "b": 2, "l": 2, "d": 40, "e": 33, "j": 2}),
]


@pytest.fixture
def as_one_problem(monkeypatch):
    """Leaves the planner no way around the scatter."""
    arrangements = Contraction.arrangements
    monkeypatch.setattr(Contraction, "arrangements", lambda self: itertools.islice(arrangements(self), 1))
    monkeypatch.setattr(lowering, "_COPIES", [set()])
    forget_plans()
    yield
    forget_plans()


def types_for(kernel):
    if str(kernel).endswith("dot4"):
        return [dtypes.INT8]
    if str(kernel) == "cuda.mma":
        return [dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEXES]
    wide = [dtypes.BFLOAT16, dtypes.INT8, dtypes.BOOL, dtypes.COMPLEX128] * str(kernel).startswith(("cpu", "cuda"))
    return [dtypes.FLOAT32, *wide]


@pytest.mark.parametrize(("device", "kernel"), KERNELS.values(), ids=KERNELS)
def test_scattered_products(as_one_problem, device, kernel):
    for dtype in types_for(kernel):
        for subscripts, sizes in CASES[2:3] + CASES[4:] if str(kernel) == "cpu.axpy" else CASES:
            check_guarded(
                subscripts, operands_of(subscripts, sizes, dtype), device, natural_result(dtype), kernel=kernel
            )


@pytest.mark.parametrize("subscripts", ["abcde->ecadb", "abcde,edb->adbce"])
def test_scattered_epilogues(as_one_problem, device, subscripts):
    for sizes in ({"a": 3, "b": 5, "c": 2, "d": 40, "e": 7}, {"a": 8, "b": 8, "c": 4, "d": 16, "e": 8}):
        check_guarded(subscripts, operands_of(subscripts, sizes, "i1"), device, "i4")


def test_slices_of_k_end_in_a_scattered_result(as_one_problem, device):
    kernel = "cpu.blocked:split_k=4" if device == "cpu" else f"{device}.blocked:split_k=4"
    subscripts = "iak,kjb->ijab"
    check_guarded(
        subscripts, operands_of(subscripts, {"i": 3, "a": 5, "j": 4, "b": 6, "k": 600}), device, kernel=kernel
    )


@pytest.mark.parametrize("pack", [0, 1])
@pytest.mark.parametrize("dtype", ["f4", "c16", "i2"])
def test_interleaved_batches(dtype, pack):
    subscripts = "bikc,bjkc->bijc"
    operands = operands_of(subscripts, {"b": 2, "i": 7, "j": 131, "k": 37, "c": 43}, dtype)
    check_guarded(subscripts, operands, kernel=f"cpu.abreast:pack={pack}")


@pytest.mark.bulk
@pytest.mark.parametrize("subscripts", ["ikac,kbcj->ijab", "ikac,jkbc->ijc", "ikac,cjkb->jcia"])
def test_a_large_pair_on_the_cpu_takes_little_memory(subscripts):
    operands = operands_of(subscripts, dict.fromkeys("ijkabc", 46))
    out = ag.einsum(subscripts, *operands)
    tracemalloc.start()
    ag.einsum(subscripts, *operands, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(operand.nbytes for operand in operands) / 10
    np.testing.assert_array_equal(out, np.einsum(subscripts, *operands, optimize=True))
