"""Runs work on a device, and times it by that device's clock."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from anygemm.runtimes.runtime import Runtime

Work: TypeAlias = Callable[[int], object]  # one call. Its argument counts up, for rotating through sets of inputs
Timer: TypeAlias = Callable[[int], float]  # runs a series of calls so many times, and gives the seconds of one call


@dataclass(frozen=True)
class Schedule:
    duration: float | None = None  # seconds of timed calls for each contender; None takes the clock's default
    iterations: int | None = None  # if given, the number of timed calls, in place of a duration
    warmup: int = 0  # untimed calls, beyond the first one
    rounds: int = 9
    back_to_back: bool = False  # on CUDA, with no other kernel between calls


class Clock:
    """Times work with a runtime's own clock."""

    default_duration = 0.09
    longest_series = 1 << 20

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def run(self, work: Work, calls: int = 1) -> None:
        """Runs work untimed, from turn 0, and waits for it."""
        for turn in range(calls):
            work(turn)
        self.runtime.synchronize()

    def break_in(self, work: Work, schedule: Schedule) -> None:
        """For a library's first work in a process. A new thread pool can share one core for a third of a second."""
        seconds = 0 if schedule.iterations else 6 * min(schedule.duration or math.inf, self.default_duration)
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            self.run(work)

    def timer(self, work: Work, calls: int, back_to_back: bool = False) -> Timer:
        turns = itertools.count()

        def series(count: int) -> None:
            for turn in itertools.islice(turns, count):
                work(turn)

        return lambda repeats: self.runtime.time(lambda: series(calls * repeats)) / (calls * repeats)

    def lead_in(self, work: Work, seconds: float) -> None:
        """Readies the device for a round of work whose calls take `seconds` at best."""


class HostClock(Clock):
    _background = 0.0

    def lead_in(self, work: Work, seconds: float) -> None:
        # A thread pool spins for a while after its last call, which can halve the speed of whatever runs next.
        deadline = time.perf_counter() + 0.5
        while self._other_threads_ran() and time.perf_counter() < deadline:
            time.sleep(0.01)
        # This contender's own pool has to wake and spread over the cores, and the caches have to refill.
        deadline = time.perf_counter() + 0.1
        while seconds < 0.05 and (start := time.perf_counter()) < deadline:
            work(0)
            if time.perf_counter() - start < 1.5 * seconds + 1e-5:
                break

    def _other_threads_ran(self) -> bool:
        before, self._background = self._background, time.process_time() - time.thread_time()
        return self._background - before > 0.001
