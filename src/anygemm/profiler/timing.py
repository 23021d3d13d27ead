"""This module times several pieces of work against each other, in interleaved rounds, and reports each one's median."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anygemm.call.precompile import wait_for_compilers
from anygemm.profiler.clock import Clock, HostClock, Schedule, Work
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime

NOISY = 0.25  # a spread above this makes a timing unreliable
_MOST_PASSES = 2  # a noisy set of rounds is followed by at most one more set


class Timing(NamedTuple):
    seconds: float  # the time of one call, as the median over the rounds
    spread: float  # the interquartile range of the rounds, divided by the median

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples) if len(samples) > 1 else [samples[0]] * 3
        return cls(median, (high - low) / median)


def too_noisy(spreads: Sequence[float]) -> bool:
    """Whether a summary of ratios with these spreads would say more about the machine than about the kernels."""
    return statistics.median(spreads) > NOISY


@functools.cache
def clock_for(runtime: Runtime) -> Clock:
    if runtime.device.kind == "cuda":
        from anygemm.profiler.cuda import GraphClock

        return GraphClock(runtime)
    return HostClock(runtime) if runtime.device.kind == "cpu" else Clock(runtime)


class Runner:
    """Times one piece of work, a round at a time. The work must already have run once, so that it is compiled.

    The constructor estimates the time of a call, and from that chooses the number of rounds and of calls in a round.
    """

    def __init__(self, work: Work, clock: Clock, schedule: Schedule) -> None:
        self.work, self.clock, self.schedule, self.samples = work, clock, schedule, list[float]()
        wait_for_compilers()  # background compiler threads would delay the timed launches
        clock.run(work, schedule.warmup)
        duration = schedule.duration or clock.default_duration
        self.estimate = max(clock.timer(work, 1, schedule.back_to_back)(1), 1e-7)
        if schedule.iterations:
            self.rounds = min(schedule.rounds, schedule.iterations)
            calls = math.ceil(schedule.iterations / self.rounds)
        elif self.estimate > duration:
            # One call outlasts the duration, so the estimate counts as the first round. The rounds may take ten times
            # the duration in all. A call of under a second gets at least three; a slower one may get only one.
            self.samples.append(self.estimate)
            self.rounds = min(schedule.rounds, max(3 if self.estimate < 1 else 1, int(10 * duration / self.estimate)))
            calls = 1
        else:
            self.rounds = schedule.rounds
            if self.estimate < duration / 200:  # the time of one short call is mostly overhead, so time ten
                self.estimate = max(clock.timer(work, 10, schedule.back_to_back)(1), 1e-7)
            calls = math.ceil(duration / self.rounds / self.estimate)
        self.allows_extra_rounds = not schedule.iterations and self.estimate <= duration < 1
        self.repeats = max(1, round(calls / clock.longest_series))
        self.timer = clock.timer(work, min(calls, clock.longest_series), schedule.back_to_back)

    def run_round(self) -> None:
        if len(self.samples) < self.rounds:
            self.clock.prepare_round(self.work, min([self.estimate, *self.samples]))
            self.samples.append(max(self.timer(self.repeats), 1e-9))


def interleave(runners: Sequence[Runner]) -> list[Timing]:
    """Runs the runners' rounds in alternation, and returns the timing of each runner.

    The order rotates from round to round, so that neither drifting clock speeds nor what ran just before favours any
    runner.
    """
    for _ in range(_MOST_PASSES):
        for start in range(max((runner.rounds for runner in runners), default=0)):
            for position in range(len(runners)):
                runners[(start + position) % len(runners)].run_round()
        timings = [Timing.of(runner.samples) for runner in runners]
        if all(timing.spread < NOISY for timing in timings):
            break
        for runner in runners:  # something disturbed the rounds, so add more to steady the median
            if runner.allows_extra_rounds:
                runner.rounds += runner.schedule.rounds
    return timings


def compare(works: Mapping[str, Work], device: object = "cpu", schedule: Schedule | None = None) -> dict[str, Timing]:
    """Times any callables against each other, and returns their timings under the same names.

    Each callable takes the turn as its argument. On CUDA it is captured in a graph, so it must not synchronise;
    PyTorch's current stream is set to the stream that is being captured.
    """
    clock, schedule = clock_for(runtime_for(device)), schedule or Schedule()
    for work in works.values():
        clock.run(work)
        clock.warm_up_library(work, schedule)
    runners = [Runner(work, clock, schedule) for work in works.values()]
    return dict(zip(works, interleave(runners), strict=True))
