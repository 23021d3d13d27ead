"""The method of timing, on a clock that only counts."""

import pytest

from anygemm.profiler.clock import Clock, Schedule
from anygemm.profiler.timing import Runner, Timing, interleave


class Counter:
    """A device on which each call costs what it says, times a slowdown that grows with the time so far."""

    def __init__(self, drift=0.0):
        self.now, self.drift, self.calls = 0.0, drift, []

    def work(self, name, cost):
        def call(turn):
            self.calls.append((name, turn))
            self.now += cost * (1 + self.drift * self.now)

        return call

    def synchronize(self):
        pass

    def time(self, work):
        start = self.now
        work()
        return self.now - start


def race(device, schedule, **costs):
    runners = [Runner(device.work(name, cost), Clock(device), schedule) for name, cost in costs.items()]
    device.calls.clear()
    return interleave(runners)


def test_each_contender_is_timed_for_the_duration_on_rotating_turns():
    device = Counter()
    timings = race(device, Schedule(duration=0.9), fast=1 / 1024, slow=1 / 64)
    assert timings == [Timing(1 / 1024, 0), Timing(1 / 64, 0)]
    assert [turn for name, turn in device.calls if name == "fast"] == list(range(9 * 103))


def test_a_slowing_device_favours_neither_of_two_equals():
    first, second = race(Counter(drift=2), Schedule(duration=0.1), first=1e-3, second=1e-3)
    assert abs(first.seconds / second.seconds - 1) < 0.03 < first.spread


@pytest.mark.parametrize(("iterations", "calls"), [(1, 1), (5, 5), (90, 90), (100, 108)])
def test_iterations_are_spread_over_the_rounds(iterations, calls):
    device = Counter()
    race(device, Schedule(iterations=iterations), only=1e-3)
    assert len(device.calls) == calls


def test_a_very_slow_call_is_not_repeated():
    device = Counter()
    assert race(device, Schedule(), only=8.0) == [Timing(8.0, 0)]
    assert not device.calls


def test_disturbed_rounds_are_outvoted_by_further_ones():
    device = Counter()
    runner = Runner(device.work("only", 1 / 64), Clock(device), Schedule())
    disturbance, timer = iter([30] * 5), runner.timer
    runner.timer = lambda repeats: timer(repeats) * next(disturbance, 1)
    assert interleave([runner])[0].seconds == 1 / 64
