"""A small product runs without a plan, on a record that was made for the largest of its kind and is fitted to it.

Whatever the fitting forgets to change leads outside the operands, so these lie against unreadable pages.
"""

import random

import numpy as np
import pytest
from hypothesis import settings

import anygemm as ag
from anygemm.call import cache
from anygemm.generators.cpu.loops.small import MOST_SIDE
from anygemm.support import dtypes
from tests.support import exact_product, small_integers
from tests.support.cpu import at_page_edge

LAYOUTS = ["rows", "columns", "strided", "reversed", "padded"]
SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 31, 32, 33, 47, 63, 64, 65, 100, 129, 200, MOST_SIDE - 1, MOST_SIDE]
IS_LONG_RUN = settings().max_examples > 100


def against_a_page(values, layout, at_start):
    if layout == "strided":
        spread = at_page_edge(np.repeat(values, 2, -1)[..., :-1], at_start=at_start)
        return spread[..., ::2]
    if layout == "reversed":
        return np.flip(at_page_edge(np.flip(values), at_start=at_start))
    if layout == "padded":
        wide, length = at_page_edge(np.concatenate([values] * 2, -1), at_start=at_start), values.shape[-1]
        return wide[..., :length] if at_start else wide[..., length:]
    return at_page_edge(values, "F" if layout == "columns" and values.ndim > 1 else "C", at_start)


def values_of(draw, shape, dtype):
    """Bools are often sparse, since a sum of them is settled, and no longer read for, at its first true term."""
    values = small_integers(shape, dtype, draw.getrandbits(32))
    density = draw.choice([1, 0.3, 0.03, 0.003]) if dtype == dtypes.BOOL else 1
    return values * (np.random.default_rng(draw.getrandbits(32)).random(shape) < density) if density < 1 else values


def check_a_product(draw, types, layouts):
    m, n, k = (draw.choice(SIDES) if draw.random() < 0.7 else draw.randint(1, MOST_SIDE) for _ in range(3))
    batch = [draw.randint(1, 3) for _ in range(draw.choice([0, 0, 0, 1, 2]))]
    shapes = draw.choice(
        [((*batch, m, k), (*batch, k, n)), ((*batch, m, k), (k, n)), ((k,), (k, n)), ((m, k), (k,)), ((k,), (k,))]
    )
    a, b = (values_of(draw, shape, dtype) for shape, dtype in zip(shapes, types, strict=True))
    expected = np.asarray(exact_product(a, b))
    if dtypes.is_exact(dtype := dtypes.promote(*types)):
        expected = expected.astype(np.int64)
    at_start, terms = draw.random() < 0.25, {}
    if expected.ndim and draw.random() < 0.3:
        terms["out"] = at_page_edge(np.zeros(expected.shape, dtype), at_start=at_start)
    if expected.ndim and IS_LONG_RUN and draw.random() < 0.3:
        bias = small_integers(expected.shape[-draw.randint(1, expected.ndim) :], dtype)
        terms["bias"], expected = (
            against_a_page(bias, draw.choice(LAYOUTS), at_start),
            expected + bias.astype(expected.dtype),
        )
    result = ag.gemm(*(against_a_page(*pair, at_start) for pair in zip((a, b), layouts, strict=True)), **terms)
    context = f"{types} {shapes} {layouts} {list(terms)}"
    np.testing.assert_array_equal(result, expected.astype(dtype), context, strict=True)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type_and_layout(dtype):
    draw = random.Random(f"{dtype} {settings().max_examples}")
    for turn in range(settings().max_examples * 8):
        if turn % 100 == 0:
            cache.forget_plans()
        other = draw.choice(dtypes.ALL) if IS_LONG_RUN and turn % 50 == 0 else dtype
        check_a_product(draw, draw.sample([dtype, other], 2), [LAYOUTS[turn % 5], LAYOUTS[turn // 5 % 5]])


def test_these_products_do_run_without_plans(monkeypatch):
    made, new_plan = [], cache._new_plan
    monkeypatch.setattr(cache, "_new_plan", lambda *call: made.append(call) or new_plan(*call))
    cache.forget_plans()
    draw = random.Random(0)
    for _ in range(200):
        check_a_product(draw, [dtypes.BOOL] * 2, ["rows", "rows"])
    assert 0 < len(made) < 100


@pytest.mark.parametrize("side", [18, 33, 100])
def test_a_matrix_of_bools_times_a_vector(side):
    cache.forget_plans()
    assert ag.matmul(at_page_edge(np.eye(side, dtype=bool)), at_page_edge(np.ones(side, bool))).all()
