"""The CPU's wide integers go by the narrowest route that is exact for their values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.ops.wide import narrowing
from anygemm.planning.program import Program
from tests.support import LAYOUTS, Guarded, guarded_product, random_values


@pytest.fixture
def always(patch_planner):
    patch_planner(narrowing, "_LEAST_SCANS", 0)


@pytest.fixture
def routes(patch_planner):
    """The problems that kernels have been given."""
    problems, emit = [], Program.emit
    patch_planner(Program, "emit", lambda self, problem, *rest: (problems.append(problem), emit(self, problem, *rest)))
    return problems


def between(low, high, shape, dtype, seed=0):
    """Both ends are among them."""
    values = np.random.default_rng(seed).integers(low, high, shape, endpoint=True)
    values.flat[0], values.flat[-1] = low, high
    return values.astype(dtype)


def test_one_plan_follows_the_values(routes):
    plan = ag.plan(*np.zeros((2, 400, 400), np.int64))
    assert "find the range" in str(plan)
    for high, is_narrowed in ((1, True), (2**20, True), (2**62, False)):
        a, b = (between(0, high, (400, 400), np.int64, seed) for seed in (0, 1))
        np.testing.assert_array_equal(plan(a, b), a @ b)
        assert (routes[-1].accumulator != np.int64) == is_narrowed


@pytest.mark.parametrize("shape", [(8, 8, 8), (1, 2000, 2000)])
def test_a_product_that_is_hardly_longer_than_a_look_has_none(shape):
    m, n, k = shape
    assert "find the range" not in str(ag.plan(np.zeros((m, k), np.int64), np.zeros((k, n), np.int64)))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        *[(each, -each) for each in (127, 128, 129, 255, 256)],
        *[(255, 255), (-32768, -32768), (32767, 32768), (32768, 1), (-32769, 1)],
        *[(-(2**12), -(2**13)), (2**12 - 1, 2**13 - 1)],  # sums about 2^31
        *[(511, 511), (511, 1023), (2**23 - 1, 2**24 - 1), (2**24 - 1, 2**24 - 1)],  # and about 2^24 and 2^53
        *[(2**62, 1), (-(2**63), 0), (2**32, 1)],
    ],
)
def test_values_at_the_limits_of_each_route(always, x, y, dtype):
    a, b = np.full((40, 64), x).astype(dtype), np.full((64, 40), y).astype(dtype)
    a[:, 0] = b[0] = 1  # odd sums, which a float would round
    np.testing.assert_array_equal(ag.matmul(a, b), a @ b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("place", [0, 37 * 37 + 700, -1])
def test_one_large_value_is_found_anywhere(always, layout, side, place):
    factors = [between(0, 1, (3, 37, 37), np.int64, seed) | 1 for seed in (0, 1)]
    factors[side].flat[place] = 2**40 + 1
    np.testing.assert_array_equal(guarded_product(*factors, "cpu", layout, pad=3), np.matmul(*factors))


TYPES = st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i8", ">u4"])
SIDES = st.sampled_from([1, 3, 17, 50, 130])


@given(SIDES, SIDES, SIDES, TYPES, TYPES, st.sampled_from(["i4", "u4", "i8", "u8"]), st.data())
def test_any_types_ranges_and_strides(always, m, n, k, a_type, b_type, result, data):
    def operand(shape, dtype):
        high = 2 ** data.draw(st.sampled_from([1, 7, 8, 11, 15, 22, 40])) - 1
        values = between(-high * data.draw(st.booleans()), high, shape, dtype)
        steps = data.draw(st.tuples(*[st.sampled_from([1, 1, -1, 2])] * len(shape)))
        return Guarded(values, layout=data.draw(st.sampled_from(["row", "col"])), steps=steps).array

    a, b, bias = operand((2, m, k), a_type), operand((k, n), b_type), random_values(n, result)
    exact = (a.astype("i8") @ b.astype("i8")).astype(result)
    np.testing.assert_array_equal(ag.matmul(a, b, dtype=result), exact)
    np.testing.assert_array_equal(ag.gemm(a, b, bias=bias, dtype=result), exact + bias)


def test_blocks_within_a_budget_are_narrowed_too(always, routes):
    a, b = between(-3, 3, (300, 500), np.int64), between(0, 1, (500, 200), np.int64)
    np.testing.assert_array_equal(ag.matmul(a, b, memory=400_000), a @ b)
    assert any(problem.accumulator != np.int64 for problem in routes)


def test_a_matrix_times_its_transpose(always):
    x = between(-5, 5, (150, 300), np.int64)
    np.testing.assert_array_equal(ag.matmul(x, x.T), x @ x.T)
