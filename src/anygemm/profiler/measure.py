"""`Bench` checks and times cases. anygemm's kernels and the peers get the same operands and alternate in rounds."""

import contextlib
import functools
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
from anygemm.profiler.peers.routes import REFUSALS, Route, is_workaround, title_of
from anygemm.profiler.plans import plan_of
from anygemm.profiler.results import OURS, USERS, PeerCall, Row
from anygemm.profiler.selection import DEFAULT, Selection, select
from anygemm.profiler.timing import Runner, Timing, clock_for, interleave
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders.interface import CompileError
from anygemm.profiler.user_kernels.worker import KernelFailure, KernelWorker
from anygemm.runtimes.compile_notice import compiling
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError, UnsupportedError

Job = tuple[Case, Sequence[Selection]]  # a case, and the kernels to measure on it

# A peer may round its sums more often than anygemm does. If it misses anygemm's error bound, it is still timed,
# provided that its error is below this fraction of the largest element.
_PEER_ERROR = 0.02
_COMPILE_AHEAD = 256  # the number of cases whose kernels are compiled together, before any of them is measured
_RACE_ROUNDS = 3  # the rounds that are run to find a peer's fastest route


@dataclass
class Bench:
    """Measures cases on one device, against a set of peers."""

    runtime: Runtime
    rivals: Sequence[tuple[str, Runtime]] = ()  # each peer's name and runtime, from `peers.choose`
    schedule: Schedule = field(default_factory=Schedule)
    distribution: Distribution = field(default_factory=Distribution)
    verify: bool = True
    save: Literal["never", "incorrect", "always"] = "never"  # when to write the operands to an .npz file
    _warmed_up: set[str] = field(default_factory=set, init=False)  # the providers that have had their warm-up
    _saved: Iterator[int] = field(default_factory=itertools.count, init=False)  # numbers the .npz files

    @classmethod
    def on(cls, device: object, peer_names: Sequence[str] | None = None, **settings: Any) -> "Bench":
        """Makes a bench for a device, with the named peers or, by default, with all that are installed."""
        runtime = runtime_for(device)
        return cls(runtime, peers.choose(runtime, peer_names), **settings)

    @functools.cached_property
    def _worker(self) -> KernelWorker:
        return KernelWorker(self.runtime, self.distribution)

    def run(self, cases: Iterable[Case], kernels: Sequence[str] = (DEFAULT.name,)) -> Iterator[list[Row]]:
        """Yields the rows of each case in turn. `kernels` holds names or patterns, as typed after --kernels."""
        selections = select(self.runtime.device, kernels)
        return self.run_jobs((case, selections) for case in cases)

    def run_jobs(self, jobs: Iterable[Job]) -> Iterator[list[Row]]:
        jobs = iter(jobs)
        with peers.equal_threads(), contextlib.closing(self._worker):
            while window := list(itertools.islice(jobs, _COMPILE_AHEAD)):
                self.compile_ahead(window)
                for case, selections in window:
                    yield self.measure(case, selections)

    def compile_ahead(self, jobs: Sequence[Job]) -> None:
        """Compiles the jobs' kernels on all cores at once, rather than one by one between measurements.

        This is done only on CUDA, because NVRTC is the only compiler that gains from it.
        """

        def compile_one(task: tuple[Case, Selection]) -> None:
            with contextlib.suppress(Exception):  # the error recurs when the case is measured, and is reported then
                plan_of(task[0], self.runtime, task[1].kernel).compile()

        if self.runtime.device.kind == "cuda":
            pool = ThreadPoolExecutor(os.cpu_count())
            try:
                with compiling():
                    tasks = [(case, each) for case, selections in jobs for each in selections if not each.user_kernel]
                    list(pool.map(compile_one, tasks))
            finally:
                pool.shutdown(cancel_futures=True)

    def configurations(self, case: Case, selections: Sequence[Selection]) -> list[Selection]:
        """Expands each selected kernel into one selection for each of its configurations.

        A kernel that cannot take the case is kept as it is, so that its refusal is reported in a row.
        """
        expanded = []
        for selection in selections:
            try:
                names = [] if selection.user_kernel else plan_of(case, self.runtime, selection.kernel).candidates()
                expanded += [Selection(name, name) for name in names] or [selection]
            except ValueError:
                expanded.append(selection)
        return list(dict.fromkeys(expanded))

    def describe(self, case: Case, selections: Sequence[Selection]) -> list[Row]:
        """Returns the kernels' rows for a dry run: the kernels are chosen, but nothing is run."""
        rows = [_row_for(case, selection) for selection in selections]
        for row, selection in zip(rows, selections, strict=True):
            with _recording_failure(row):
                if selection.user_kernel:
                    selection.user_kernel.require_case(case)
                else:
                    row.kernel = plan_of(case, self.runtime, selection.kernel).kernel
                row.status = "dry run"
        return rows

    @np.errstate(all="ignore")  # NumPy, as a peer, would warn of each overflow
    def measure(self, case: Case, selections: Sequence[Selection] = (DEFAULT,)) -> list[Row]:
        """Returns a row for each selected kernel, then one for each peer. A failure is recorded in its row."""
        placed: dict[Runtime, Operands] = {}

        def operands_on(runtime: Runtime) -> Operands:
            if runtime not in placed:
                placed[runtime] = Operands(case, runtime, self.distribution)
            return placed[runtime]

        ours = [_row_for(case, selection) for selection in selections]
        theirs = [Row(case, name, name) for name, _ in self.rivals]
        entrants: list[tuple[Row, Runner]] = []
        for row, selection in zip(ours, selections, strict=True):
            with _recording_failure(row):
                if selection.user_kernel:
                    entrants += self._enter_users(row, selection.user_kernel)
                else:
                    plan, operands = plan_of(case, self.runtime, selection.kernel), operands_on(self.runtime)
                    entrants += self._enter(row, operands, plan.route(operands))
        for row, (name, runtime) in zip(theirs, self.rivals, strict=True):
            with _recording_failure(row, refusals=REFUSALS):
                operands = operands_on(runtime)
                fastest, timings = self._race(operands, peers.routes_of(name, operands))
                entrants += self._enter(row, operands, fastest)
                row.plain_call = _plain_call(name, timings) if is_workaround(fastest.name) else None
        with _recording_failure(*(row for row, _ in entrants)):
            _time(entrants)
        best = min((row for row in theirs if row.timing), key=lambda row: row.timing or (), default=None)
        for row in ours:
            row.peer = best
        return ours + theirs

    def _race(self, operands: Operands, routes: Sequence[Route]) -> tuple[Route, dict[Route, Timing]]:
        """Times a peer's routes briefly. Returns the fastest that computes the whole case, and the timing of each.

        The caller times the winner afresh, so that a lucky timing in this race is not reported.
        """
        if len(routes) == 1:
            return routes[0], {}
        clock = clock_for(operands.runtime)
        schedule, runners, failure = Schedule(clock.default_duration / 12, rounds=_RACE_ROUNDS), {}, None
        for route in routes:
            try:
                clock.run(route.work)
                runners[route] = Runner(route.work, clock, schedule)
            except REFUSALS as error:
                failure = error
        if not (whole := [route for route in runners if route.share == 1]):
            raise failure or UnsupportedError("it has no way to compute the case")
        timings = dict(zip(runners, interleave(list(runners.values())), strict=True))
        return min(whole, key=timings.__getitem__), timings

    def _enter(self, row: Row, operands: Operands, route: Route) -> list[tuple[Row, Runner]]:
        """Runs a route once, checks the result, and records the outcome in `row`.

        Returns the row paired with a runner that is ready for timing, or an empty list if the result is wrong.
        """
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
        if row.provider not in self._warmed_up:
            self._warmed_up.add(row.provider)
            clock.warm_up_library(route.work, self.schedule)
        return [(row, Runner(route.work, clock, self.schedule))]

    def _enter_users(self, row: Row, kernel: UserKernel) -> list[tuple[Row, Runner]]:
        """Does for a user's kernel what `_enter` does for a route. The kernel is checked whatever `verify` says."""
        trial = self._worker.trial(kernel, row.case)
        row.error, row.disposition = trial.error, "incorrect" if trial.faults else "passed"
        row.status = "; ".join(filter(None, [*(each.text for each in trial.faults or trial.remarks), trial.detail]))
        return [] if trial.faults else [(row, self._worker.runner(kernel, row.case, self.schedule))]

    def _save(self, operands: Operands) -> Path:
        case = operands.case
        paths = (Path(f"anygemm-{case.m}x{case.n}x{case.k}-{number}.npz") for number in self._saved)
        path = next(path for path in paths if not path.exists())
        operands.save(path)
        return path


def _row_for(case: Case, selection: Selection) -> Row:
    if not (kernel := selection.user_kernel):
        return Row(case, OURS, selection.name)
    return Row(case, USERS, selection.name, " ".join([kernel.file, *kernel.launch_words]), setting=kernel.setting)


def _time(entrants: Sequence[tuple[Row, Runner]]) -> None:
    """Times the runners against each other, and records their timings. A user's kernel that fails drops out."""
    try:
        timings = interleave([runner for _, runner in entrants])
    except KernelFailure as failure:
        with _recording_failure(*(row for row, _ in entrants if row.operation == failure.kernel.name)):
            raise
        return _time([(row, runner) for row, runner in entrants if row.operation != failure.kernel.name])
    for (row, _), timing in zip(entrants, timings, strict=True):
        row.timing = timing


def _plain_call(peer: str, timings: dict[Route, Timing]) -> PeerCall | None:
    """Returns the plain route among those of a peer's race, or None if the peer refused that route."""
    for route, (seconds, spread) in timings.items():
        if not is_workaround(route.name):
            return PeerCall(title_of(peer, route.name), Timing(seconds / route.share, spread), route.share < 1)
    return None


@contextlib.contextmanager
def _recording_failure(*rows: Row, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Catches any exception and records it in these rows, so that one failure does not end a sweep.

    `refusals` lists further exception types that mean "not supported" rather than "failed".
    """
    try:
        yield
    except Exception as error:
        for row in rows:
            row.status = " ".join(str(error).split())[:1000]
            if isinstance(error, MemoryError):
                row.disposition, row.status = "not_run", f"out of memory: {row.status}"
            elif isinstance(error, (UnsupportedError, UnavailableError, *refusals)):
                row.disposition = "not_supported"
            elif isinstance(error, CompileError | KernelFailure):
                row.disposition, row.status = "failed", str(error).partition("\n")[0]
            else:
                row.disposition, row.status = "failed", f"{type(error).__name__}: {row.status}"
