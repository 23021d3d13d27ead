"""What a Dask worker runs: the product for one chunk of the result."""

import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from dask.system import CPU_COUNT

from anygemm.planning.recipe import Recipe
from anygemm.problem.dtypes import DType
from anygemm.problem.formula import PLAIN, Formula, Term, interned
from anygemm.runtimes.cpu.threads import limit_threads, thread_count

Run = Callable[[Recipe, Sequence[Any], Sequence[Any]], Any]


@functools.lru_cache(maxsize=256)
def _resuming(formula: Formula) -> Formula:
    """The formula, with one more operand that is added to the sum ahead of all else."""
    names = formula.operand_names
    start = Term("sum"), Term("operand", detail=len(names)), Term("add", (0, 1))
    rest = (term._replace(inputs=tuple(position + 2 for position in term.inputs)) for term in formula.terms[1:])
    return interned((*start, *rest), formula.result + 2, (*names, "the partial sums"), formula.is_traced)


@dataclass(frozen=True)
class ChunkProduct:
    run: Run
    recipe: Recipe  # its dtype is the result's
    scalars: tuple[Any, ...]
    operand_types: tuple[DType, DType]
    accumulator: DType
    task_count: int

    def whole(self, row: Sequence[Any], column: Sequence[Any], *operands: Any) -> Any:
        """A chunk of the result, from a row of A's chunks and a column of B's."""
        sums = None
        for a, b in zip(row[:-1], column[:-1], strict=True):
            sums = self._add(a, b, sums)
        return self._finish(row[-1], column[-1], sums, operands)

    def partial(self, a: Any, b: Any) -> Any:
        """The sums over one chunk of K, with an axis for K between their rows and columns."""
        return self._add(a, b, None)[..., np.newaxis, :]

    def finish(self, sums: Any, *operands: Any) -> Any:
        """The epilogue and the rounding, as a product with K = 0."""
        shapes = (*sums.shape[:-1], 0), (0, sums.shape[-1])
        a, b = (
            np.empty_like(sums, dtype, shape=shape) for dtype, shape in zip(self.operand_types, shapes, strict=True)
        )
        return self._finish(a, b, sums, operands, owns_sums=False)

    def _add(self, a: Any, b: Any, sums: Any) -> Any:
        recipe = self.recipe._replace(formula=PLAIN, dtype=self.accumulator)
        if sums is None:
            return self._call(recipe, (a, b, None))
        return self._call(recipe._replace(formula=_resuming(PLAIN)), (a, b, sums, sums))

    def _finish(self, a: Any, b: Any, sums: Any, operands: Sequence[Any], owns_sums: bool = True) -> Any:
        recipe = self.recipe
        if sums is None:
            return self._call(recipe, (a, b, None, *operands))
        # Another task's result must stay as it is: Dask may run this one again.
        out = sums if owns_sums and recipe.dtype == self.accumulator else None
        return self._call(recipe._replace(formula=_resuming(recipe.formula)), (a, b, out, *operands, sums))

    def _call(self, recipe: Recipe, arrays: Sequence[Any]) -> Any:
        with limit_threads(threads_for_a_task(self.task_count)):
            return self.run(recipe, arrays, self.scalars)


def threads_for_a_task(task_count: int) -> int:
    """Dask runs a task for each core, so a task gets more than one thread only where no other wants them."""
    if _is_on_a_worker():
        return thread_count() if os.environ.get("ANYGEMM_NUM_THREADS") else 1
    if threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process():
        return thread_count()  # the synchronous scheduler
    return max(thread_count() // min(task_count, dask.config.get("num_workers", None) or CPU_COUNT), 1)


def _is_on_a_worker() -> bool:
    worker = sys.modules.get("distributed.worker")
    return worker is not None and hasattr(worker.thread_state, "execution_state")
