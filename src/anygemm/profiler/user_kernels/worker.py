"""Compiles, checks and times users' kernels in a second process, so that a crash or an endless loop ends only one row.

Every request names its kernel and its case, so a new process can take over from one that has died.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from anygemm.profiler import peers
from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Clock, Schedule, Timer, Work
from anygemm.profiler.data import Distribution
from anygemm.profiler.operands import Operands
from anygemm.profiler.timing import Runner, clock_for
from anygemm.profiler.user_kernels import loaders
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders.interface import CompileError, LoadedKernel
from anygemm.profiler.user_kernels.trial import RUNS, Trial, run_trial
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime

LOAD_SECONDS = 180  # the time limit for starting the process and compiling a kernel
# The time limit for running a kernel is this, plus the time that its calls would take at the slowest likely speed.
RUN_SECONDS = 15
_PYTHON_PATIENCE = 4  # how many times as long a Python kernel gets, since it may compile itself at any call
_SLOWEST_FLOPS = {"cpu": 2e8, "gpu": 4e9}


class KernelFailure(RuntimeError):
    """A user's kernel crashed, raised an exception or ran out of time."""

    def __init__(self, kernel: UserKernel, message: str, is_timeout: bool = False) -> None:
        super().__init__(message)
        self.kernel, self.is_timeout = kernel, is_timeout


class KernelWorker:
    """The profiler's end of the second process. The process starts when it is first needed, and again if it dies."""

    def __init__(self, runtime: Runtime, distribution: Distribution) -> None:
        self.runtime, self._distribution = runtime, distribution
        self._process: Any = None

    def trial(self, kernel: UserKernel, case: Case) -> Trial:
        """Runs and checks a kernel. Raises ValueError if it cannot be compiled or asked, or else KernelFailure."""
        kernel.require_case(case)
        return self.request(kernel, case, RUNS + 1, "trial")

    def runner(self, kernel: UserKernel, case: Case, schedule: Schedule) -> Runner:
        clock = _WorkerClock(self, kernel, case)
        clock.warm_up_library(clock.work, schedule)
        return Runner(clock.work, clock, schedule)

    @property
    def _is_on_cpu(self) -> bool:
        return getattr(self.runtime.device, "emulated", True)

    def request(self, kernel: UserKernel, case: Case, calls: int, method: str, *arguments: Any) -> Any:
        """Calls a method of `_Server`, which will run the kernel about `calls` times."""
        seconds: float = RUN_SECONDS * (_PYTHON_PATIENCE if kernel.language == "python" else 1)
        seconds += calls * case.flops / _SLOWEST_FLOPS["cpu" if self._is_on_cpu else "gpu"]
        self._exchange(kernel, LOAD_SECONDS, "select", kernel.for_sizes(case), case)
        return self._exchange(kernel, seconds, method, *arguments)

    def _exchange(self, kernel: UserKernel, seconds: float, *request: Any) -> Any:
        if not self._process:
            context = multiprocessing.get_context("spawn")  # a forked process could not use a GPU
            self._connection, theirs = context.Pipe()
            arguments = theirs, str(self.runtime.device), self._distribution
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send(request)
            if not self._connection.poll(seconds):
                message = f"does not finish within {seconds:.0f} s: it may loop for ever, or need a smaller size"
                raise KernelFailure(kernel, message, is_timeout=True)
            answer, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            ending = _ending(self._process.exitcode)
            self.close()
            raise KernelFailure(kernel, f"crashes with {ending}") from None
        except BaseException:
            self.close()
            raise
        if isinstance(error, RuntimeError) and not isinstance(error, ValueError):
            if kernel.language != "python" or not self.runtime.device.is_host:
                self.close()  # a GPU's context is unusable after most errors
            raise KernelFailure(kernel, str(error))
        if error:
            raise error
        return answer

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def _ending(exit_code: int | None) -> str:
    if exit_code and exit_code < 0:
        return f"the signal {signal.Signals(-exit_code).name} ({signal.strsignal(-exit_code)})"
    return f"the exit status {exit_code}"


class _WorkerClock(Clock):
    """A clock whose one piece of work is a user's kernel on one case. The second process does the timing."""

    def __init__(self, worker: KernelWorker, kernel: UserKernel, case: Case) -> None:
        super().__init__(worker.runtime)
        self._request = functools.partial(worker.request, kernel, case)
        self._seconds = math.inf  # the fastest call so far
        self.default_duration, self.longest_series = self._request(3, "clock_settings")

    def work(self, turn: int) -> None:
        self.run(self.work)

    def run(self, work: Work, calls: int = 1) -> None:
        self._request(calls, "run", calls)

    def timer(self, work: Work, calls: int, back_to_back: bool = False) -> Timer:
        return lambda repeats: self._request(calls * repeats, "time", calls, back_to_back, repeats, self._seconds)

    def prepare_round(self, work: Work, seconds: float) -> None:
        clock_for(self.runtime).settle()
        self._seconds = seconds


def _serve(connection: Connection, device: str, distribution: Distribution) -> None:
    """The second process's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the profiler ends this process on Ctrl-C
    multiprocessing.current_process().daemon = False  # a Python kernel may start processes, in the usual way
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    server = _Server(runtime_for(device), distribution)
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = connection.recv()
            try:
                connection.send((getattr(server, method)(*arguments), None))
            except Exception as error:
                is_refusal = isinstance(error, ValueError | MemoryError)
                connection.send((None, error if is_refusal else RuntimeError(" ".join(str(error).split()))))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _Server:
    """Keeps the loaded kernels, and the operands and timers of the latest case. A request follows a `select`."""

    def __init__(self, runtime: Runtime, distribution: Distribution) -> None:
        self._runtime, self._distribution = runtime, distribution
        self._loaded: dict[UserKernel, LoadedKernel | CompileError] = {}
        self._case: Any = None
        self._kept: dict[Any, Any] = {}  # what has been made for `_case`
        self._limits = contextlib.ExitStack()

    def select(self, kernel: UserKernel, case: Case) -> None:
        if case != self._case:
            self._kept.clear()
        self._kernel, self._case = kernel, case
        if kernel not in self._loaded:
            try:
                self._loaded[kernel] = loaders.load(kernel, self._runtime)
            except CompileError as error:
                self._loaded[kernel] = error
            self._limits.enter_context(peers.equal_threads())  # the kernel may have loaded a thread pool
        if isinstance(loaded := self._loaded[kernel], CompileError):
            raise loaded
        self._bind = loaded

    def trial(self) -> Trial:
        return run_trial(self._bind, self._runtime, self._case, self._distribution, self._kernel)

    def clock_settings(self) -> tuple[float, int]:
        return self._clock().default_duration, self._clock().longest_series

    def run(self, calls: int) -> None:
        self._clock().run(self._work(), calls)

    def time(self, calls: int, back_to_back: bool, repeats: int, fastest: float) -> float:
        clock, work = self._clock(), self._work()
        timer = self._once((self._kernel, calls, back_to_back), lambda: clock.timer(work, calls, back_to_back))
        clock.prepare_round(work, fastest)
        seconds = timer(repeats)
        clock.settle()
        return seconds

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def _work(self) -> Work:
        return self._once((self._kernel, "work"), self._new_work)

    def _new_work(self) -> Work:
        # With a beta, the operands have a pool "c" that is filled, which the kernel then updates in place.
        filled = replace(self._case, beta=1)
        pools = self._once("operands", lambda: Operands(filled, self._runtime, self._distribution)).pools
        # WebGPU overlaps dispatches unless they write to the same buffer.
        steps = {"a": 1, "b": 1, "c": self._runtime.device.kind != "webgpu"}
        launches = [
            self._bind(self._case, {role: pools[role].address(turn * step) for role, step in steps.items()}).launch
            for turn in range(max(pools[role].copies for role in steps))
        ]
        return lambda turn: launches[turn % len(launches)]()

    def _clock(self) -> Clock:
        return self._once((self._kernel, "clock"), self._new_clock)

    def _new_clock(self) -> Clock:
        """Returns the device's usual clock, unless the kernel is Python that a CUDA graph cannot capture."""
        clock = clock_for(self._runtime)
        clock.run(self._work())
        if self._kernel.language == "python" and not self._runtime.device.is_host:
            try:
                clock.timer(self._work(), 1)
            except RuntimeError:
                return Clock(self._runtime)
        return clock
