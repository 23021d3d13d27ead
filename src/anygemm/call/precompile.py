"""While a layer's kernel compiles, idle cores compile those that the same weights would need for other rows.

It changes no choice: a later call only finds its kernel ready.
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
_LEAST_WEIGHTS = 1 << 18
# A choice changes where M passes a whole number of tiles. Round numbers come first, as they find most kernels.
_ROW_COUNTS = sorted(
    [1, 2, 4, 8, *range(16, 256, 16), *range(256, 1024, 32), *range(1024, 4097, 64), 8192],
    key=lambda m: (m // (m & -m), -m),
)


class _Survey:
    """A walk through a layer's numbers of rows. Each call that has to compile takes it a little further."""

    def __init__(self, layer: Problem, runtime: Runtime, slots: int) -> None:
        self.known, self._lock = set[str](), threading.Lock()
        self._compilations = _compilations(runtime, _launches_for_any_rows(layer, runtime, slots), self.known)

    def start_compiling(self, urgent: Iterable[Callable[[], object]]) -> None:
        """Gives each idle core a compilation: the `urgent` ones first, and then the next of the walk."""
        with self._lock:
            for compilation in itertools.islice(itertools.chain(urgent, self._compilations), allowed_cores() - 1):
                _start(compilation)


_survey_of = functools.lru_cache(maxsize=32)(_Survey)


def anticipate(plan: CallPlan) -> None:
    """For a plan that is about to run for the first time."""
    problem, program, runtime = plan.product.problem, plan.program, plan.home
    if not problem or plan.operation.matmul_formula is None or program.is_remote:
        return
    if plan.options.kernel or plan.options.memory:
        return
    if problem.batch_count > 1 or problem.groups or not problem.a.row_major or problem.n * problem.k < _LEAST_WEIGHTS:
        return
    if (coded := problem.b.coded) and (coded.is_reordered or coded.is_sideways):
        return
    if needed := list(_compilations(runtime, (step.launch for step in computes_in(program.steps)), own := set[str]())):
        survey = _survey_of(_layer_of(problem), runtime, len(plan.views))
        survey.known.update(own)
        _start(lambda: survey.start_compiling(needed[1:]))  # the caller compiles the first


def wait_for_compilers() -> None:
    """Returns once nothing is being compiled ahead."""
    while busy := [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]:
        busy[0].join()


def _layer_of(problem: Problem) -> Problem:
    """The same problem for any number of rows."""
    if problem.m == 1:
        problem = replace(problem, a=_with_row_stride(problem.a), out=_with_row_stride(problem.out))
    return rewrite.along(problem, ROWS, 0, 2)


def _launches_for_any_rows(layer: Problem, runtime: Runtime, slots: int) -> Iterator[Launch]:
    for rows in _ROW_COUNTS:
        problem = rewrite.along(layer, ROWS, 0, rows)
        choice = choose(problem, runtime.device)
        yield from choice.family.emit(problem, choice.config, Workspace(slots))


def _with_row_stride(row: Matrix) -> Matrix:
    return replace(row, strides=(0, 0, row.shape[3] * row.dtype.itemsize, row.strides[3]))


def _compilations(runtime: Runtime, launches: Iterable[Launch], known: set[str]) -> Iterator[Callable[[], object]]:
    for launch in launches:
        if (compilation := runtime.compilation(launch)) and launch.source not in known:
            known.add(launch.source)
            yield compilation


def _start(work: Callable[[], object]) -> None:
    """Whatever fails here is left for the call that needs it, if one ever does."""

    def run() -> None:
        with unforkable(), contextlib.suppress(ValueError, RuntimeError, MemoryError):
            work()

    with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is ending
        threading.Thread(target=run, name=_THREAD_NAME, daemon=False).start()
