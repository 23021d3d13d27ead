"""The shortest way for a repeated `matmul` of NumPy arrays: one call of generated code, with no Python on the way.

The first call of each kind goes by the planner. Its record is then remembered, so later ones give the same bits.
"""

import contextlib
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm.forking import unforkable
from anygemm.planning.call_plan import CallPlan
from anygemm.planning.program import Program
from anygemm.runtimes.registry import runtime_for

MAX_ENTRIES = 1024
_BRIEF_SECONDS = 1e-6  # a product that takes less keeps the GIL, as getting it back could take far longer


class Shortcut:
    """`matmul(a, b, out)` computes a product that has the default options, whatever its arguments are."""

    def __init__(self, run: Callable[[Sequence[Any]], Any], plan_for: Callable[[Sequence[Any]], object]) -> None:
        """Both functions take (a, b, out): one to compute the product the long way, one to give its plan."""
        self._run, self._plan_for = run, plan_for
        self._table: dict[bytes, Any] = {}
        self.matmul: Callable[[Any, Any, Any], Any] = self._first

    def forget(self) -> None:
        self._table.clear()

    def _first(self, a: Any, b: Any, out: Any) -> Any:
        if type(a) is not np.ndarray or type(b) is not np.ndarray:
            return self._run((a, b, out))
        with unforkable():
            runtime_for("cpu")
            from anygemm.runtimes.cpu.native_call import native_call

            self.matmul = native_call(self._table, self._missed)
        return self.matmul(a, b, out)

    def _missed(self, a: Any, b: Any, out: Any, key: bytes | None) -> Any:
        result = self._run((a, b, out))
        if key and isinstance(plan := self._plan_for((a, b, out)), CallPlan):
            self._remember(key, plan, [array.dtype for array in (a, b, out) if array is not None])
        return result

    def _remember(self, key: bytes, plan: CallPlan, dtypes: list[Any]) -> None:
        """The key holds the addresses of the dtypes, so they must live as long as it does."""
        from anygemm.runtimes.cpu.native_call import NativeEntry, Numbers
        from anygemm.runtimes.cpu.runtime import CpuLauncher

        program, result, has_out = plan.executor, plan.product.result, plan.views[2] is not None
        if not isinstance(program, Program) or program.workspaces or len(program.steps) != 1:
            return
        if not isinstance(launcher := program.launchers[0], CpuLauncher) or launcher.is_long:
            return
        is_fixed, (first, last) = launcher.useful_threads == 1, result.span
        overlaps = [
            (first - end, last - start) if has_out else (0, 0) for start, end in (v.span for v in plan.views[:2])
        ]
        is_long, is_scalar = program.choice.estimate > _BRIEF_SECONDS, not (has_out or result.shape)
        numbers = Numbers(is_fixed, is_long, is_scalar, *overlaps[0], *overlaps[1])
        with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # another thread is making room as well
            while len(self._table) >= MAX_ENTRIES:
                del self._table[next(iter(self._table))]
        self._table[key] = NativeEntry(
            struct.pack(f"{len(numbers)}q", *numbers),
            launcher.record() if is_fixed else launcher.record,
            None if has_out else functools.partial(np.empty, result.shape, result.dtype),
            kept=(launcher, dtypes),
        )
