import numpy as np
import pytest

import anygemm as ag
from anygemm.runtimes.registry import runtime_for
from tests.support import require, small_integers

cl = pytest.importorskip("pyopencl")
cl_array = pytest.importorskip("pyopencl.array")

A, B = small_integers((12, 256), "float32"), small_integers((256, 20), "float32", 1)


@pytest.fixture(scope="module")
def context():
    return cl.Context([runtime_for(require("opencl")).handle])


@pytest.fixture
def queue(context):
    return cl.CommandQueue(context)


def test_the_result_is_a_pyopencl_array_on_the_same_queue(queue):
    result = ag.matmul(cl_array.to_device(queue, A), cl_array.to_device(queue, B))
    assert isinstance(result, cl_array.Array) and result.queue == queue
    np.testing.assert_array_equal(result.get(), A @ B)


def test_views_are_read_and_written_in_place(queue):
    a, b, whole = (cl_array.to_device(queue, each) for each in (A, B, np.ones((12, 20), np.float32)))
    out = whole[1:, 3:]
    assert ag.gemm(a[1:, ::2], b[::-2, 3:], out, out=out) is out
    expected = np.ones((12, 20))
    expected[1:, 3:] += A[1:, ::2] @ B[::-2, 3:]
    np.testing.assert_array_equal(whole.get(), expected)


def test_an_out_that_is_a_sub_buffer_of_an_operand(queue):
    square = small_integers((64, 64), "float32")
    a = cl_array.to_device(queue, square)
    alias = cl_array.Array(queue, a.shape, a.dtype, data=a.base_data.get_sub_region(0, a.nbytes))
    np.testing.assert_array_equal(ag.matmul(a, a, alias).get(), square @ square)


@pytest.mark.parametrize("out_of_order", [False, True])
def test_events_are_awaited_and_the_result_has_one_for_all_launches(context, out_of_order):
    flags = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE if out_of_order else 0
    queue, filler, reader = cl.CommandQueue(context, properties=flags), *(cl.CommandQueue(context) for _ in range(2))
    a, b, source = (cl_array.to_device(queue, each) for each in (np.zeros_like(A), B, A))
    kernel = "opencl.blocked:split_k=4"
    ag.matmul(a, b, kernel=kernel).finish()
    gate = cl.UserEvent(context)
    a.add_event(cl.enqueue_copy(filler, a.data, source.data, wait_for=[gate]))
    try:
        result = ag.matmul(a, b, kernel=kernel)
        assert result.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    filler.flush()
    host = np.empty(result.shape, np.float32)
    cl.enqueue_copy(reader, host, result.data, wait_for=result.events)
    np.testing.assert_array_equal(host, A @ B)


def test_synchronize_waits_for_a_callers_queue(queue):
    result = ag.matmul(cl_array.to_device(queue, A), cl_array.to_device(queue, B))
    ag.synchronize("opencl")
    assert result.events[-1].command_execution_status == cl.command_execution_status.COMPLETE


def test_empty_arrays(queue):
    a, b = cl_array.empty(queue, (3, 0), np.float32), cl_array.empty(queue, (0, 4), np.float32)
    np.testing.assert_array_equal(ag.matmul(a, b).get(), np.zeros((3, 4)))
    assert ag.matmul(b, cl_array.zeros(queue, (4, 2), np.float32)).shape == (0, 2)


def test_bad_arrays_are_refused(queue):
    a = cl_array.to_device(queue, A)
    with pytest.raises(ValueError, match="needs a queue"):
        ag.matmul(a, a.T.with_queue(None))
    elsewhere = cl.CommandQueue(cl.Context([queue.device]))
    with pytest.raises(ValueError, match="context"):
        ag.matmul(a, cl_array.to_device(elsewhere, B))


def test_an_array_that_was_lent_to_us_is_read_on_its_own_queue_after_our_work():
    queue = cl.CommandQueue(runtime_for(require("opencl")).stream.context)
    ones, out = ag.to_device(np.ones((400, 400), np.float32), "opencl"), cl_array.zeros(queue, (400, 400), np.float32)
    lent = ag.to_device(out, "opencl")
    for value in (1, 2, 3):
        ag.gemm(ones, ones, alpha=value, out=lent)
        assert (out.get() == 400 * value).all()
