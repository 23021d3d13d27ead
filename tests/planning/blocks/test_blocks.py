import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anygemm.core.problem import A_AXES, B_AXES, DEPTH, RESULT_AXES
from anygemm.planning.blocks.blocking import BudgetError, Demand, Part, plan_blocks


def demand_of(sizes, itemsize=4, **options):
    return Demand(sizes, tuple(Part(axes, itemsize) for axes in (A_AXES, B_AXES, RESULT_AXES)), 4, **options)


SIZES = st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(1, 90), st.integers(1, 90), st.integers(0, 90))


@given(SIZES, st.integers(8000, 100_000), st.booleans())
def test_blocks_fit_and_cover_the_product_once(sizes, budget, overlaps):
    blocking = plan_blocks(demand_of(sizes, overlaps=overlaps), budget)
    assert blocking.memory <= budget
    visits = np.zeros(sizes, np.uint8)
    for block in blocking:
        visits[tuple(slice(start, start + side) for start, side in zip(block.start, block.shape, strict=True))] += 1
    assert (visits == 1).all()
    assert {block[1:] for block in blocking} == {block[1:] for block in blocking.kinds()}


@given(SIZES, st.integers(8000, 100_000))
def test_the_traffic_model_counts_what_the_loop_copies(sizes, budget):
    blocking = plan_blocks(demand_of(sizes), budget)
    copied = 0
    for part in blocking.demand.parts:
        stays = itertools.groupby(blocking, lambda block, part=part: [block.start[axis] for axis in part.axes])
        copied += sum(part.size(next(blocks).shape) for _, blocks in stays)
    assert copied == blocking.traffic


@pytest.mark.parametrize("budget", [1 << 20, 1 << 24, 1 << 28, 1 << 31])
def test_traffic_is_near_the_least_possible(budget):
    side = 50_000
    blocking = plan_blocks(demand_of((1, 1, side, side, side), sums_in_result=True), budget)
    least = 4 * (2 * side**3 / math.sqrt(budget / 4) + side**2)
    assert blocking.traffic < 1.9 * least


def test_k_stays_whole_on_request():
    blocking = plan_blocks(demand_of((1, 1, 500, 500, 100_000), whole=(DEPTH,)), 1 << 20)
    assert blocking.shape == (1, 1, 1, 1, 100_000)


def test_no_buffer_passes_the_largest_allocation():
    blocking = plan_blocks(demand_of((1, 1, 1, 4097, 8192), most_buffer=128 << 20), 1 << 40)
    assert 32 << 20 < blocking.demand.parts[1].size(blocking.shape) <= 128 << 20


def test_a_row_that_passes_the_largest_allocation_is_not_blamed_on_the_budget():
    with pytest.raises(BudgetError, match="a larger buffer than the device allows"):
        plan_blocks(demand_of((1, 1, 4, 4, 1 << 20), whole=(DEPTH,), most_buffer=1 << 20), 1 << 40)


def test_a_budget_error_names_the_least_that_works_and_survives_pickling():
    demand = demand_of((1, 1, 100, 100, 100))
    with pytest.raises(BudgetError, match="100 bytes is too small") as caught:
        plan_blocks(demand, 100)
    least = pickle.loads(pickle.dumps(caught.value)).least
    assert plan_blocks(demand, least).memory == least
