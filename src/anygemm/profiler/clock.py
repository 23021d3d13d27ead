"""A `Clock` runs work on a device and times it by that device's own clock. The clock for CUDA is in `cuda.py`."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from anygemm.runtimes.runtime import Runtime

# A function that makes one call. Its argument is the turn: 0, 1, 2 and so on, which selects a copy of the operands.
Work: TypeAlias = Callable[[int], object]
# A function that runs a fixed series of calls, as many times as its argument says, and returns the seconds per call.
Timer: TypeAlias = Callable[[int], float]


@dataclass(frozen=True)
class Schedule:
    """How long each kernel or peer is timed for, and in how many rounds."""

    duration: float | None = None  # seconds of timed calls over all rounds; None means the clock's default
    iterations: int | None = None  # if given, the number of timed calls, in place of a duration
    warmup: int = 0  # untimed calls, beyond the first one
    rounds: int = 9
    back_to_back: bool = False  # on CUDA, whether to leave out the tiny kernel that separates calls


class Clock:
    """Times work with a runtime's own clock."""

    default_duration = 0.09  # seconds
    longest_series = 1 << 20  # the most calls in one series; a longer round repeats the series

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def run(self, work: Work, calls: int = 1) -> None:
        """Makes `calls` untimed calls, starting at turn 0, and waits for them to finish."""
        for turn in range(calls):
            work(turn)
        self.runtime.synchronize()

    def warm_up_library(self, work: Work, schedule: Schedule) -> None:
        """Repeats a library's first work in this process, untimed, until its thread pool has had time to settle.

        The threads of a new pool can all share one core for a third of a second or more. The warm-up lasts six times
        the schedule's duration or the clock's default, whichever is shorter. It is skipped if the schedule fixes the
        number of calls.
        """
        seconds = 0 if schedule.iterations else 6 * min(schedule.duration or math.inf, self.default_duration)
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            self.run(work)

    def timer(self, work: Work, calls: int, back_to_back: bool = False) -> Timer:
        """Returns a timer for a series of `calls` calls."""
        turns = itertools.count()

        def series(count: int) -> None:
            for turn in itertools.islice(turns, count):
                work(turn)

        return lambda repeats: self.runtime.time(lambda: series(calls * repeats)) / (calls * repeats)

    def settle(self) -> None:
        """Waits until this process's earlier work can no longer disturb a timing."""

    def prepare_round(self, work: Work, seconds: float) -> None:
        """Readies the device for a round of `work`, whose fastest call so far took `seconds`."""


class HostClock(Clock):
    """The CPU's clock, which keeps one library's threads from disturbing the next library's round."""

    _background = 0.0  # the CPU seconds that the process's other threads had used at the last check

    def settle(self) -> None:
        # A thread pool spins for a while after its last call, which can halve the speed of whatever runs next.
        # Wait up to half a second for the other threads to go idle.
        deadline = time.perf_counter() + 0.5
        while self._other_threads_ran() and time.perf_counter() < deadline:
            time.sleep(0.01)

    def prepare_round(self, work: Work, seconds: float) -> None:
        self.settle()
        # This library's own pool has to wake and spread over the cores, and the caches have to refill. Repeat the call
        # for up to 0.1 s, until it takes about 1.5 times its best time or less. A call of 50 ms or more is not warmed
        # up. These limits are empirical: they trade steadier rounds against the length of a sweep.
        deadline = time.perf_counter() + 0.1
        while seconds < 0.05 and (start := time.perf_counter()) < deadline:
            work(0)
            if time.perf_counter() - start < 1.5 * seconds + 1e-5:
                break

    def _other_threads_ran(self) -> bool:
        """Whether the process's other threads have used over a millisecond of CPU time since the last check."""
        before, self._background = self._background, time.process_time() - time.thread_time()
        return self._background - before > 0.001
