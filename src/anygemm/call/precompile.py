"""Compiles a layer's kernels for other values of M on idle cores, while the caller compiles the one that it needs.

A *layer* here is a product with a large B, such as a model's weights, which is likely to be repeated with other numbers
of rows in A. Compiling ahead changes no choice of kernel: a later call merely finds its kernel ready.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from anygemm.call.plan import CallPlan
from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import ROWS, Problem
from anygemm.generators.family import Launch, Workspace
from anygemm.planning.choice import choose
from anygemm.planning.steps import computes_in
from anygemm.runtimes.cpu.threads import allowed_cores
from anygemm.runtimes.runtime import Runtime
from anygemm.support.forking import unforkable

_THREAD_NAME = "anygemm compiler"
_LEAST_WEIGHTS = 1 << 18  # the fewest elements in a layer's B; smaller products get nothing compiled ahead (empirical)
# The values of M to compile for. The choice of kernel changes where M passes a whole number of tiles. The values are
# sorted by their odd part, so that powers of two come first, as those find most of the kernels.
_ROW_COUNTS = sorted(
    [1, 2, 4, 8, *range(16, 256, 16), *range(256, 2048, 32), *range(2048, 4097, 64), 8192],
    key=lambda m: (m // (m & -m), -m),
)


class _Survey:
    """One layer's progress through `_ROW_COUNTS`. Each call that has to compile a kernel advances it a little."""

    def __init__(self, layer: Problem, runtime: Runtime, slots: int) -> None:
        # `known` holds the source of every kernel whose compilation has been started.
        self.known, self._lock = set[str](), threading.Lock()
        self._compilations = _compilations(runtime, _launches_for_any_rows(layer, runtime, slots), self.known)

    def start_compiling(self, urgent: Iterable[Callable[[], object]]) -> None:
        """Starts a compilation on each core but one: the `urgent` ones first, and then those for the next Ms."""
        with self._lock:
            for compilation in itertools.islice(itertools.chain(urgent, self._compilations), allowed_cores() - 1):
                _start(compilation)


_survey_of = functools.lru_cache(maxsize=32)(_Survey)  # the surveys of the most recent layers


def compile_ahead(plan: CallPlan) -> None:
    """Starts compiling ahead, if the plan is for a layer and has a kernel of its own to compile.

    Call this just before the plan's first run.
    """
    problem, program, runtime = plan.product.problem, plan.program, plan.home
    if not problem or plan.operation.matmul_formula is None or program.is_remote:
        return
    if plan.options.kernel or plan.options.memory:
        return
    if problem.batch_count > 1 or problem.groups or not problem.a.row_major or problem.n * problem.k < _LEAST_WEIGHTS:
        return
    if (coded := problem.b.coded) and (coded.is_reordered or coded.is_sideways):
        return
    needed = {
        step.launch.source: compilation
        for step in computes_in(program.steps)
        if (compilation := runtime.compilation(step.launch))
    }
    if needed:
        survey = _survey_of(_layer_of(problem), runtime, len(plan.views))
        urgent = [needed[source] for source in list(needed)[1:] if source not in survey.known]
        survey.known.update(needed)
        _start(lambda: survey.start_compiling(urgent))  # the caller compiles the first


def wait_for_compilers() -> None:
    """Returns once nothing is being compiled ahead."""
    while busy := [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]:
        busy[0].join()


def _layer_of(problem: Problem) -> Problem:
    """Returns the problem with M set to 2, so that calls that differ only in M share one survey."""
    if problem.m == 1:
        problem = replace(problem, a=_with_row_stride(problem.a), out=_with_row_stride(problem.out))
    return rewrite.along(problem, ROWS, 0, 2)


def _launches_for_any_rows(layer: Problem, runtime: Runtime, slots: int) -> Iterator[Launch]:
    for rows in _ROW_COUNTS:
        problem = rewrite.along(layer, ROWS, 0, rows)
        choice = choose(problem, runtime.device)
        yield from choice.family.emit(problem, choice.config, Workspace(slots))


def _with_row_stride(row: Matrix) -> Matrix:
    """Gives a matrix of one row, whose row stride is 0, the stride that it would have with more rows."""
    return replace(row, strides=(0, 0, row.shape[3] * row.dtype.itemsize, row.strides[3]))


def _compilations(runtime: Runtime, launches: Iterable[Launch], known: set[str]) -> Iterator[Callable[[], object]]:
    """Yields a function that compiles each launch whose source is not in `known`, and adds the source to `known`."""
    for launch in launches:
        if (compilation := runtime.compilation(launch)) and launch.source not in known:
            known.add(launch.source)
            yield compilation


def _start(work: Callable[[], object]) -> None:
    """Runs `work` in a new thread. Errors are ignored: a call that needs the kernel will compile it, and meet them."""

    def run() -> None:
        with unforkable(), contextlib.suppress(ValueError, RuntimeError, MemoryError):
            work()

    with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is ending
        threading.Thread(target=run, name=_THREAD_NAME, daemon=False).start()
