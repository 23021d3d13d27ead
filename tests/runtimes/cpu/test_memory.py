"""A product takes the threads' scratch buffers and nothing that grows with its operands."""

import tracemalloc

import numpy as np
import pytest

import anygemm as ag
from tests.support.cpu import run_python


@pytest.mark.parametrize(("a_type", "b_type"), [("float32", "float32"), ("float16", "int8"), (">i2", "bool")])
def test_operands_are_neither_converted_whole_nor_expanded(a_type, b_type):
    a, b = np.ones((1200, 1500), a_type).T, np.broadcast_to(np.ones((1200, 1), b_type), (2, 1200, 1000))
    out = ag.gemm(a, b, bias=1)
    tracemalloc.start()
    try:
        ag.gemm(a, b, bias=2, out=out)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert (out == 1202).all()
    assert ag.plan(a, b, bias=1).workspace == 0


def test_a_threads_scratch_is_under_16_mib():
    script = """
import tracemalloc
x = np.ones((1500, 1500), np.float16)
tracemalloc.start()
result = ag.matmul(x, x)
buffers = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
print(sum(trace.size for trace in buffers.traces) - result.nbytes)
"""
    assert 0 < int(run_python(script, ANYGEMM_NUM_THREADS="1")) < 16 << 20


def test_running_out_of_memory_is_an_error_and_the_next_call_works():
    column = np.broadcast_to(np.ones((1, 1)), (2**25, 1))
    for _ in range(2):
        with pytest.raises(MemoryError):
            ag.matmul(column, column.T)
    assert ag.matmul(column[:3].T, column[:3]) == 3
