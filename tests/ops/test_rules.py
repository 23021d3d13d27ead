"""Lowerings add to one list of steps, and combine."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.planning.steps import Loop
from tests.support import require, small_integers


def steps_of(plan):
    """Each step's kind, with the kind of device for a launch."""
    steps = plan._planned.program.steps
    return [step.runtime.device.kind if hasattr(step, "launch") else type(step).__name__ for step in steps]


def test_a_plain_call_is_one_launch():
    x = np.ones((40, 40), "f4")
    assert steps_of(ag.plan(x, x)) == ["cpu"]


def test_unpacking_transfers_a_host_epilogue_and_overlap_are_one_flat_list():
    require("webgpu")
    a, b, bias = small_integers((32, 32), "i4"), small_integers((32, 32), "i4", 1), (np.arange(32) - 16) << 32
    expected = np.maximum(a @ b + bias, 0).astype("i4")
    plan = ag.plan(a, packed := ag.pack(b), bias=bias, activation="relu", out=a, device="webgpu")
    on_device = ["Transfer", "Transfer", "Wait", "webgpu", "Wait", "Transfer", "Wait"]
    assert steps_of(plan) == ["cpu", *on_device, "cpu", "cpu"]
    assert plan.workspace == 3 * a.nbytes  # B unpacked, the sums, and the result
    np.testing.assert_array_equal(plan(a, packed, bias=bias, out=a), expected)


@pytest.mark.parametrize("memory", [None, 9000])
def test_blocks_inside_a_batch_loop_with_an_overlapping_out(device, memory):
    a, b = small_integers((2, 3, 2, 40, 40), "f4"), small_integers((2, 1, 2, 40, 40), "f4", 1)
    expected = a @ b
    plan = ag.plan(a, b, out=a, device=device, memory=memory)
    assert steps_of(plan)[0] == "Loop" and ("for each block" in str(plan)) == bool(memory)
    np.testing.assert_array_equal(plan(a, b, out=a), expected)


def test_a_plan_does_not_grow_with_its_blocks():
    x = np.lib.stride_tricks.as_strided(np.ones(1 << 16, "f4"), (1 << 14, 1 << 14), (8, 4))
    plan = ag.plan(x, x, memory=20_000)
    [loop] = [step for step in plan._planned.program.steps if isinstance(step, Loop)]
    assert int(str(plan).partition("blocks: ")[2].split()[0]) > 10**6 and len(loop.bodies) <= 24
