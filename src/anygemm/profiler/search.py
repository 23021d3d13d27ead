"""`Tuner` is the search behind `anygemm tune`.

For each problem it runs a race, in which the candidate configurations are timed briefly, and then a final, in which the
fastest few are checked and timed in full beside the default. A winner is saved for the problem's bucket: all problems
with the same types, layouts and epilogue whose sizes round to the same values (`tuning.problem_key`).
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anygemm.call.cache import forget_plans
from anygemm.planning import tuning
from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Schedule
from anygemm.profiler.measure import Bench
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.results import Row
from anygemm.profiler.selection import DEFAULT, Selection, select
from anygemm.profiler.timing import clock_for

_FINALISTS = 3
# A winner must gain at least this much, however small the spread, because it will also run the bucket's other sizes.
_LEAST_GAIN = 0.02
_RACE_SHARE = 0.7  # the fraction of a problem's time that goes to the race; the rest is for the final


class Outcome(NamedTuple):
    remark: str
    default: Row | None = None
    winner: Row | None = None


class Tuner:
    """Shares a budget of seconds between `count` problems, and saves each winner as soon as it is known."""

    def __init__(self, bench: Bench, path: Path, budget: float, count: int, patterns: Sequence[str] = ()) -> None:
        self._selections = select(bench.runtime.device, patterns or [DEFAULT.name])
        tuning.append(path, [])  # refuses a damaged or unwritable file before any time is spent
        self._bench, self._path, self._left, self._seen = bench, path, count, set[str]()
        self._deadline = time.perf_counter() + budget
        duration = bench.schedule.duration or clock_for(bench.runtime).default_duration
        self._race = replace(bench, schedule=Schedule(duration / 6, rounds=3), verify=False)

    @property
    def is_out_of_time(self) -> bool:
        return time.perf_counter() >= self._deadline

    def tune(self, case: Case) -> Outcome:
        end = time.perf_counter() + (self._deadline - time.perf_counter()) / self._left * _RACE_SHARE
        self._left -= 1
        try:
            plan = CasePlan(case, self._bench.runtime)
        except (ValueError, MemoryError) as error:
            return Outcome(f"skipped: {error}")
        key = tuning.problem_key(plan.problem)
        if key in self._seen:
            return Outcome("skipped: its sizes round to those of an earlier problem, whose tuning it shares")
        self._seen.add(key)
        rivals = [each for each in self._bench.configurations(case, self._selections) if each.name != plan.kernel]
        raced = self._run_race(case, rivals, end)
        fastest = sorted((row for row in raced if row.timing), key=lambda row: row.timing or ())[:_FINALISTS]
        # The final times each kernel afresh, so that luck in the race does not count, and it checks each result.
        default, *finalists = self._bench.measure(case, [DEFAULT, *(Selection(r.kernel, r.kernel) for r in fastest)])
        if not default.timing:
            return Outcome(f"the default is {default.disposition}: {default.status}")
        winner = min((row for row in finalists if _beats(row, default)), key=lambda row: row.timing or (), default=None)
        if winner:
            entry = tuning.Entry(tuning.device_key(self._bench.runtime.device), key, winner.kernel)
            tuning.append(self._path, [entry])
            forget_plans()
        wrong = "".join(f"; {row.kernel} is {row.disposition}" for row in finalists if row.is_wrong)
        return Outcome(f"tried {len(raced)} of {len(rivals)} others{wrong}", default, winner)

    def _run_race(self, case: Case, rivals: Sequence[Selection], end: float) -> list[Row]:
        """Times the rivals a few at a time, most promising first, until `end`. The first group always runs.

        On CUDA a group has one rival for each CPU core, because its kernels are compiled in parallel.
        """
        heat_size = (os.cpu_count() or 1) if self._bench.runtime.device.kind == "cuda" else 2
        rows: list[Row] = []
        for start in range(0, len(rivals), heat_size):
            if rows and time.perf_counter() >= end:
                break
            rows += next(self._race.run_jobs([(case, rivals[start : start + heat_size])]))
        return rows


def _beats(row: Row, default: Row) -> bool:
    """Whether `row` is faster than the default by more than both _LEAST_GAIN and the sum of their spreads."""
    if not (row.timing and default.timing):
        return False
    noise = max(row.timing.spread + default.timing.spread, _LEAST_GAIN)
    return default.timing.seconds / row.timing.seconds > 1 + noise
