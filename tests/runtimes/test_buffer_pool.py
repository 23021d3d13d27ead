import gc

from anygemm.runtimes.buffer_pool import BufferPool


class Buffer:
    is_released = False

    def __del__(self):
        self.is_released = True


def test_a_loan_that_is_dropped_in_a_cycle_comes_back_usable():
    pool = BufferPool(lambda size: Buffer())
    cycle = [pool.lend(16)]
    cycle.append(cycle)
    first = id(cycle[0].address.buffer)
    del cycle
    gc.collect()
    buffer = pool.lend(16).address.buffer
    assert id(buffer) == first and not buffer.is_released
