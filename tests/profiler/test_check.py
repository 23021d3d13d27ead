"""The checker passes honest products and fails planted faults."""

import numpy as np
import pytest

from anygemm.profiler.check import check_product, sample_positions
from anygemm.support import dtypes

whole_and_sampled = pytest.mark.parametrize("limit", [np.inf, 0], ids=["whole", "sampled"])
FLOATS = [*dtypes.FLOATS, *dtypes.COMPLEXES]


def factors(dtype, m=70, n=90, k=300):
    random = np.random.default_rng(1)
    if dtypes.is_exact(np.dtype(dtype)):
        return [random.integers(-100, 100, shape).astype(dtype) for shape in ((m, k), (k, n))]
    return [random.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n))]


def in_order(a, b):
    """The least accurate honest product: one term after another, in the narrowest accumulator."""
    working = dtypes.working(a.dtype)
    total = np.zeros((len(a), b.shape[1]), working)
    for column, row in zip(a.T.astype(working), b.astype(working), strict=True):
        total += np.outer(column, row)
    return total if dtypes.is_exact(a.dtype) else total.astype(dtypes.promote(a.dtype, b.dtype))


@whole_and_sampled
@pytest.mark.parametrize("dtype", [*FLOATS, *dtypes.INTEGERS], ids=str)
def test_an_honest_product_passes_and_a_dropped_term_or_row_fails(dtype, limit):
    a, b = factors(dtype)
    result = in_order(a, b)
    assert check_product(result, a, b, whole_limit=limit)
    assert not check_product(in_order(a[:, :-1], b[:-1]), a, b, whole_limit=limit)
    result[37] = 0
    assert "at (37, " in check_product(result, a, b, whole_limit=limit).message


@pytest.mark.parametrize("fill", [np.abs, lambda values: np.full_like(values, 0.1)], ids=["positive", "constant"])
def test_errors_that_pile_up_in_a_long_honest_sum_pass(fill):
    a, b = (fill(each) for each in factors(np.float32, 8, 8, 20000))
    assert check_product(in_order(a, b), a, b)


@whole_and_sampled
@pytest.mark.parametrize("k", [1, 64, 8192])
def test_tf32_rounding_passes_only_where_it_is_permitted(k, limit):
    a, b = factors(np.float32, k=k)
    rounded = [((each.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for each in (a, b)]
    verdicts = [
        check_product(rounded[0] @ rounded[1], a, b, precision=precision, whole_limit=limit).passed
        for precision in ("ieee", "split", "tf32")
    ]
    assert verdicts == [False, False, True]


def test_a_sum_kept_in_the_type_of_narrow_operands_fails():
    a, b = factors(np.float16)
    assert not check_product((a[:, :150] @ b[:150]) + (a[:, 150:] @ b[150:]), a, b)


def test_a_wide_integer_must_be_exact():
    a, b = np.array([[2**63 + 1]], np.uint64), np.array([[3]], np.uint64)
    assert check_product(np.array([[9223372036854775811]], np.uint64), a, b)
    assert not check_product(np.array([[9223372036854775808]], np.uint64), a, b)


@pytest.mark.parametrize(
    ("left", "right", "product", "wrong"),
    [(0, np.inf, np.nan, 0), (2, np.inf, np.inf, np.nan), (2, -np.inf, -np.inf, np.inf), (300, 300, np.inf, 65504)],
)
def test_nan_and_infinity_must_be_where_the_reference_has_them(left, right, product, wrong):
    a, b, product, wrong = (np.full((1, 1), each, np.float16) for each in (left, right, product, wrong))
    assert check_product(product, a, b)
    assert not check_product(wrong, a, b)


@whole_and_sampled
def test_an_epilogue_is_checked_with_its_operands(limit):
    a, b = factors(np.float32)
    bias = np.arange(90, dtype=np.float32)
    options = {"epilogue": lambda total, bias: np.maximum(total + bias, 0), "operands": [bias], "whole_limit": limit}
    assert check_product(np.maximum(a @ b + bias, 0), a, b, **options)
    assert not check_product(np.maximum(a @ b + bias + 0.01, 0), a, b, **options)


def test_a_sample_meets_every_index_of_every_axis():
    shape = (3, 5000, 77)
    assert [len(set(axis)) for axis in sample_positions(shape)] == list(shape)
