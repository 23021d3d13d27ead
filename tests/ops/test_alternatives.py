"""Products that go by way of scratch, because that is quicker."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.ops import alternatives
from tests.support import LAYOUTS, Guarded, exact_product, guarded_product, natural_result, small_integers


@pytest.fixture
def always(patch_planner):
    patch_planner(alternatives, "LEAST_GAIN", 0)


def test_one_large_a_for_narrow_bs_is_one_product():
    a, b = small_integers((1024, 1024), "f4"), small_integers((128, 1024, 2), "f4", 1)
    plan = ag.plan(a, b)
    assert "128 products are one" in str(plan)
    np.testing.assert_array_equal(plan(a, b), a @ b)


@pytest.mark.parametrize(("dtype", "is_folded"), [("int32", True), ("bool", False)])
def test_bools_are_not_copied_if_their_sums_may_end_early(dtype, is_folded):
    a, b = np.ones((100, 4000), bool), np.ones((200, 4000, 2), bool)
    assert ("are one" in str(ag.plan(a, b, dtype=dtype))) == is_folded


@pytest.mark.parametrize("options", [{"kernel": "cpu.blocked"}, {"batch_invariant": True}, {"memory": 1 << 30}])
def test_a_caller_who_has_chosen_gets_no_alternative(always, options):
    a, b = np.ones((40, 30), "f4"), np.ones((5, 30, 2), "f4")
    assert "are one" in str(ag.plan(a, b)) and "are one" not in str(ag.plan(a, b, **options))


@given(
    sizes=st.tuples(*[st.sampled_from([2, 3, 17, 40])] * 3),
    batches=st.sampled_from([((), (5,)), ((4,), ()), ((2, 1), (2, 3)), ((2, 3), (2, 1)), ((2, 1, 1), (1, 3, 4))]),
    dtype=st.sampled_from(["f4", ">f8", "f2", "c16", "i1", "?"]),
    layouts=st.sampled_from(LAYOUTS),
    pad=st.integers(0, 1),
    bias_shape=st.sampled_from([None, (1, -1), (-1, 1)]),
)
def test_any_batch_folds_to_the_same_result(always, sizes, batches, dtype, layouts, pad, bias_shape):
    (m, n, k), result_type = sizes, natural_result(dtype)
    a, b = small_integers((*batches[0], m, k), dtype), small_integers((*batches[1], k, n), dtype, 1)
    bias = small_integers(n if bias_shape == (1, -1) else m, result_type, 2).reshape(bias_shape) if bias_shape else None
    expected = (exact_product(a, b) + (0 if bias is None else bias)).astype(result_type)
    np.testing.assert_array_equal(guarded_product(a, b, "cpu", layouts, pad=pad, bias=bias), expected)


@pytest.mark.parametrize(("dtype", "n"), [("f4", 2), ("f2", 19)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_on_each_device(always, device, dtype, n, has_bias):
    a, b, bias = small_integers((70, 33), dtype), small_integers((6, 33, n), dtype, 1), small_integers(n, dtype, 2)
    assert "6 products are one" in str(ag.plan(Guarded(a, device).array, Guarded(b, device).array))
    result = guarded_product(a, b, device, bias=bias if has_bias else None)
    np.testing.assert_array_equal(result, exact_product(a, b) + bias * has_bias)


def test_a_lazy_conjugate_survives_its_copy(always):
    torch = pytest.importorskip("torch")
    a, b = small_integers((40, 30), "c8"), small_integers((5, 30, 2), "c8", 1)
    np.testing.assert_array_equal(ag.matmul(torch.from_numpy(a), torch.from_numpy(b).conj()), a @ b.conj())


def test_symmetric_sums_are_added_to_out_in_place():
    x, total = small_integers((3000, 500), "f4"), small_integers((500, 500), "f4", 1)
    expected = total + x.T @ x
    assert "the sums are symmetric" in str(ag.plan(x.T, x, total, out=total))
    np.testing.assert_array_equal(ag.gemm(x.T, x, total, out=total), expected)
