"""The functions that Dask's workers run for the graph that `dask_graph.py` builds."""

import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
from dask.system import CPU_COUNT

from anygemm.call import dispatch
from anygemm.call.operation import Call, Operation
from anygemm.core import rewrite
from anygemm.core.normalise import CallArrays, Product, array_names, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.promotion import Types
from anygemm.core.slots import FIRST_OPERAND_SLOT
from anygemm.epilogue.formula import PLAIN, Formula
from anygemm.ops.rules import RULES
from anygemm.planning.rules import Rule
from anygemm.runtimes.cpu.threads import limit_threads, thread_count
from anygemm.support.dtypes import DType


@dataclass(frozen=True)
class PartialMatmul(Operation):
    """The product of one chunk of A and one of B.

    It is given the whole product's types. Those depend on K, so a chunk's own might differ.
    """

    formula: Formula
    types: Types
    resumes: bool  # whether the last array holds the sums of earlier chunks, to be added ahead of the epilogue

    @property
    def array_names(self) -> tuple[str, ...]:
        return (*array_names(self.formula), *["the partial sums"] * self.resumes)

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        if not self.resumes:
            return normalise_matmul(self.formula, options, arrays, self.types)
        # The earlier sums are laid out as one more operand of the epilogue, which is then rewritten to add them.
        names = self.array_names[FIRST_OPERAND_SLOT:]
        types = self.types._replace(operands_read=(*self.types.operands_read, len(names) - 1))
        product = normalise_matmul(replace(self.formula, operand_names=names), options, arrays, types)
        if not (problem := product.problem):
            return product
        *operands, sums = problem.operands
        return replace(product, problem=rewrite.resumed(replace(problem, operands=tuple(operands)), sums))

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        return RULES

    @property
    def wraps_like_numpy(self) -> bool:
        return self.formula is PLAIN


@dataclass(frozen=True)
class ChunkProduct:
    """Holds what the tasks need to know of the whole product. Its public methods are the tasks' functions."""

    formula: Formula
    options: Options
    types: Types
    scalars: tuple[Any, ...]
    array_types: tuple[DType, ...]  # the types of A, B and the epilogue's operands
    task_count: int  # the number of tasks that multiply, which decides how many threads each may use

    def whole(self, row: Sequence[Any], column: Sequence[Any], *operands: Any) -> Any:
        """Returns a chunk of the result, from a row of A's chunks and a column of B's."""
        sums = None
        for a, b in zip(row[:-1], column[:-1], strict=True):
            sums = self._add(a, b, sums)
        return self._finish(row[-1], column[-1], sums, operands)

    def partial(self, a: Any, b: Any) -> Any:
        """Returns the sums over one chunk of K, as (..., M, 1, N). `fold` joins them along the axis of length 1."""
        return self._add(a, b, None)[..., np.newaxis, :]

    def fold(self, parts: Any, axis: tuple[int], keepdims: bool) -> Any:
        """Folds the sums of several chunks of K, which lie along `axis`."""
        algebra = self.types.algebra
        if algebra.fold != "add":
            return (parts.min if algebra.fold == "minimum" else parts.max)(axis, keepdims=keepdims)
        if not algebra.modulus:
            return parts.sum(axis, dtype=parts.dtype, keepdims=keepdims)
        sums = functools.reduce(lambda total, part: (total + part) % algebra.modulus, np.moveaxis(parts, axis, 0))
        return np.expand_dims(sums, axis) if keepdims else sums

    def finish(self, sums: Any, *operands: Any) -> Any:
        """Applies the epilogue and the final rounding to complete sums, by running a product with K = 0."""
        shapes = (*sums.shape[:-1], 0), (0, sums.shape[-1])
        a, b = (np.empty_like(sums, dtype, shape=shape) for dtype, shape in zip(self.array_types, shapes, strict=False))
        return self._finish(a, b, sums, operands, owns_sums=False)

    def _add(self, a: Any, b: Any, sums: Any) -> Any:
        """Adds `a @ b` to `sums` in place, and returns them. If `sums` is None, returns the product."""
        return self._call(PLAIN, self.types.sums_only(), (a, b, sums), sums)

    def _finish(self, a: Any, b: Any, sums: Any, operands: Sequence[Any], owns_sums: bool = True) -> Any:
        """Returns the epilogue of `sums + a @ b`. `owns_sums` says that this task made `sums`, and may overwrite it."""
        # Sums that another task returned must not be overwritten, because Dask may run this task again.
        out = sums if owns_sums and self.types.result == self.types.accumulator else None
        # Dask does not guarantee that a chunk has the type that its array declares.
        typed = (each.astype(dtype, copy=False) for each, dtype in zip(operands, self.array_types[2:], strict=True))
        return self._call(self.formula, self.types, (a, b, out, *typed), sums)

    def _call(self, formula: Formula, types: Types, arrays: Sequence[Any], sums: Any) -> Any:
        operation = PartialMatmul(formula, types=types, resumes=sums is not None)
        with limit_threads(threads_for_a_task(self.task_count)):
            return dispatch.run(Call(operation, self.options), (*arrays, *[sums] * operation.resumes), self.scalars)


def threads_for_a_task(task_count: int) -> int:
    """Returns the number of threads that one of a product's `task_count` tasks may use.

    Dask runs a task on each core, so a task gets several threads only if no other task is likely to want those cores.
    """
    if _is_on_a_worker():
        return thread_count() if os.environ.get("ANYGEMM_NUM_THREADS") else 1
    if threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process():
        return thread_count()  # the synchronous scheduler
    return max(thread_count() // min(task_count, dask.config.get("num_workers", None) or CPU_COUNT), 1)


def _is_on_a_worker() -> bool:
    """Whether this thread is running a task for a `dask.distributed` worker."""
    worker = sys.modules.get("distributed.worker")
    return worker is not None and hasattr(worker.thread_state, "execution_state")
