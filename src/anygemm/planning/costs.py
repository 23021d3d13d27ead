"""This module estimates the costs that arise between kernels. Lowerings add them to the kernels' own estimates."""

from anygemm.generators.family import Device
from anygemm.planning.program import Program
from anygemm.planning.steps import launches_in_one_turn

# Estimates are rough, so a route through scratch memory is taken only if it promises to be this many times as fast as
# the direct one.
LEAST_GAIN = 1.1
_NEW_BYTE_SECONDS = 0.25e-9  # page faults, when the CPU first writes to a buffer: 1 us for each page of 4 KiB
_LAUNCHES_FOR_A_TURN = 4  # moving the addresses to the next block takes Python about as long as this many launches


def overhead(device: Device, launches: int, scratch_bytes: int) -> float:
    """Returns the seconds that kernels' estimates leave out, for some launches and some new scratch memory.

    That is 0 on a GPU, whose estimates already count launches and memory traffic.
    """
    return launches * device.launch_seconds + scratch_bytes * _NEW_BYTE_SECONDS if device.is_host else 0


def seconds_for_blocks(program: Program, count: int) -> float:
    """Returns the time for `count` blocks on a GPU. `program` has the steps and the estimate for them all.

    The host queues one block while the GPU works on another, so the slower of the two sets the pace.
    """
    launches = _LAUNCHES_FOR_A_TURN + launches_in_one_turn(program.steps)
    return max(program.estimate, count * launches * program.runtime.device.launch_seconds)
