"""Checks and times one case: our kernels and the peers, on the same operands and in the same rounds."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from anygemm.profiler import peers
from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Schedule
from anygemm.profiler.data import Distribution
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import REFUSALS, Route
from anygemm.profiler.plans import plan_of
from anygemm.profiler.results import OURS, Row
from anygemm.profiler.selection import DEFAULT, Selection, select
from anygemm.profiler.timing import Runner, clock_for, interleave
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError, UnsupportedError

Job = tuple[Case, Sequence[Selection]]

_PEER_ERROR = 0.02  # a peer may round its sums more than once, and still counts
_COMPILE_AHEAD = 256  # cases
_TRIALS = 3  # rounds that pick a peer's fastest route


@dataclass
class Bench:
    """How cases are measured on one device."""

    runtime: Runtime
    rivals: Sequence[tuple[str, Runtime]] = ()  # from `peers.choose`
    schedule: Schedule = field(default_factory=Schedule)
    distribution: Distribution = field(default_factory=Distribution)
    verify: bool = True
    save: Literal["never", "incorrect", "always"] = "never"
    _broken_in: set[str] = field(default_factory=set, init=False)
    _saved: Iterator[int] = field(default_factory=itertools.count, init=False)

    @classmethod
    def on(cls, device: object, peer_names: Sequence[str] | None = None, **settings: Any) -> "Bench":
        """With the peers that are named, or else with all that are installed."""
        runtime = runtime_for(device)
        return cls(runtime, peers.choose(runtime, peer_names), **settings)

    def run(self, cases: Iterable[Case], kernels: Sequence[str] = (DEFAULT.name,)) -> Iterator[list[Row]]:
        """The rows of each case in turn, for kernels named as after --kernels."""
        selections = select(self.runtime.device, kernels)
        return self.run_jobs((case, selections) for case in cases)

    def run_jobs(self, jobs: Iterable[Job]) -> Iterator[list[Row]]:
        jobs = iter(jobs)
        with peers.equal_threads():
            while window := list(itertools.islice(jobs, _COMPILE_AHEAD)):
                self.compile_ahead(window)
                for case, selections in window:
                    yield self.measure(case, selections)

    def compile_ahead(self, jobs: Sequence[Job]) -> None:
        """Compiles on every core at once, rather than on one between measurements. Only NVRTC gains by it."""

        def compile_one(task: tuple[Case, Selection]) -> None:
            with contextlib.suppress(Exception):  # it fails again when it is measured, and is reported then
                plan_of(task[0], self.runtime, task[1].kernel).compile()

        if self.runtime.device.kind == "cuda":
            pool = ThreadPoolExecutor(os.cpu_count())
            try:
                list(pool.map(compile_one, [(case, each) for case, selections in jobs for each in selections]))
            finally:
                pool.shutdown(cancel_futures=True)

    def configurations(self, case: Case, selections: Sequence[Selection]) -> list[Selection]:
        """Each configuration of the kernels selected. One that cannot take the case stays, to be reported."""
        expanded = []
        for selection in selections:
            try:
                expanded += [
                    Selection(name, name) for name in plan_of(case, self.runtime, selection.kernel).candidates()
                ]
            except ValueError:
                expanded.append(selection)
        return list(dict.fromkeys(expanded))

    def describe(self, case: Case, selections: Sequence[Selection]) -> list[Row]:
        """Our rows with their kernels chosen, and nothing run."""
        rows = [Row(case, OURS, selection.name) for selection in selections]
        for row, selection in zip(rows, selections, strict=True):
            with _recording_failure(row):
                row.kernel = plan_of(case, self.runtime, selection.kernel).kernel
                row.status = "dry run"
        return rows

    @np.errstate(all="ignore")  # NumPy, as a peer, would warn of each overflow
    def measure(self, case: Case, selections: Sequence[Selection] = (DEFAULT,)) -> list[Row]:
        """One row for each of our kernels, then one for each peer. A failure is recorded in its row."""
        placed: dict[Runtime, Operands] = {}

        def operands_on(runtime: Runtime) -> Operands:
            if runtime not in placed:
                placed[runtime] = Operands(case, runtime, self.distribution)
            return placed[runtime]

        ours = [Row(case, OURS, selection.name) for selection in selections]
        theirs = [Row(case, name, name) for name, _ in self.rivals]
        entrants: list[tuple[Row, Runner]] = []
        for row, selection in zip(ours, selections, strict=True):
            with _recording_failure(row):
                plan, operands = plan_of(case, self.runtime, selection.kernel), operands_on(self.runtime)
                entrants += self._enter(row, operands, plan.route(operands))
        for row, (name, runtime) in zip(theirs, self.rivals, strict=True):
            with _recording_failure(row, refusals=REFUSALS):
                operands = operands_on(runtime)
                entrants += self._enter(row, operands, self._fastest(operands, peers.routes_of(name, operands)))
        with _recording_failure(*(row for row, _ in entrants)):
            for (row, _), timing in zip(entrants, interleave([runner for _, runner in entrants]), strict=True):
                row.timing = timing
        best = min((row for row in theirs if row.timing), key=lambda row: row.timing or (), default=None)
        for row in ours:
            row.peer = best
        return ours + theirs

    def _fastest(self, operands: Operands, routes: Sequence[Route]) -> Route:
        """The winner of a short race. It is timed afresh, so that its luck in the race does not count."""
        if len(routes) == 1:
            return routes[0]
        clock = clock_for(operands.runtime)
        schedule, runners, failure = Schedule(clock.default_duration / 12, rounds=_TRIALS), {}, None
        for route in routes:
            try:
                clock.run(route.work)
                runners[route] = Runner(route.work, clock, schedule)
            except REFUSALS as error:
                failure = error
        if not runners:
            raise failure or UnsupportedError("it has no way to compute the case")
        timings = dict(zip(runners, interleave(list(runners.values())), strict=True))
        return min(timings, key=timings.__getitem__)

    def _enter(self, row: Row, operands: Operands, route: Route) -> list[tuple[Row, Runner]]:
        """Runs a route once and checks its result. Unless that is wrong, the route is made ready for timing."""
        clock, row.kernel = clock_for(operands.runtime), route.name
        operands.out.poison()
        clock.run(route.checked_work or route.work)
        row.disposition = "not_verified"
        if self.verify:
            verdict = operands.verify()
            row.error, row.status = verdict.error, verdict.message
            row.disposition = "passed" if verdict else "incorrect"
            is_float_peer = row.provider != OURS and not dtypes.is_exact(operands.out.dtype)
            if is_float_peer and not verdict and verdict.error < _PEER_ERROR:
                row.disposition, row.status = "passed", "less accurate than anygemm may be"
        if row.provider == OURS and self.save in ("always", row.disposition):
            row.status = f"{row.status}; saved as {self._save(operands)}".lstrip("; ")
        if row.disposition == "incorrect":
            return []
        if row.provider not in self._broken_in:
            self._broken_in.add(row.provider)
            clock.break_in(route.work, self.schedule)
        return [(row, Runner(route.work, clock, self.schedule))]

    def _save(self, operands: Operands) -> Path:
        case = operands.case
        paths = (Path(f"anygemm-{case.m}x{case.n}x{case.k}-{number}.npz") for number in self._saved)
        path = next(path for path in paths if not path.exists())
        operands.save(path)
        return path


@contextlib.contextmanager
def _recording_failure(*rows: Row, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """One failure does not end a sweep: it becomes the disposition of these rows."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row.status = " ".join(str(error).split())[:1000]
            if isinstance(error, MemoryError):
                row.disposition, row.status = "not_run", f"out of memory: {row.status}"
            elif isinstance(error, (UnsupportedError, UnavailableError, *refusals)):
                row.disposition = "not_supported"
            else:
                row.disposition, row.status = "failed", f"{type(error).__name__}: {row.status}"
