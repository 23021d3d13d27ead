"""What one kind of call does each time: allocate the result and the workspaces, find the stream, and launch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm.forking import unforkable
from anygemm.interop import adapter_of, leader_of
from anygemm.planning.choice import eligible_families
from anygemm.planning.overlap import Detour, Overlap
from anygemm.planning.program import Executor, Looped, Nothing
from anygemm.planning.recipe import Recipe
from anygemm.problem import dtypes
from anygemm.problem.normalise import (
    FIRST_OPERAND_SLOT,
    OUT_SLOT,
    Product,
    normalise,
    normalise_copy,
    normalise_grouped,
)
from anygemm.problem.problem import Problem
from anygemm.problem.views import View
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Address, Runtime

# Makes the executor for a problem whose arrays are on the first runtime and that is computed on the second.
# The int is the number of slots that the call's own arrays take.
ExecutorFactory = Callable[[Runtime, Runtime, Problem, int, Recipe], Executor]


class CallPlan:
    """Serves every call with the same recipe and array signatures. It holds no array."""

    def __init__(self, recipe: Recipe, arrays: Sequence[Any], make_executor: ExecutorFactory) -> None:
        self.recipe, self._make_executor = recipe, make_executor
        self.views: list[Any] = [None if array is None else adapter_of(array).view(array) for array in arrays]
        for name, view in zip(recipe.array_names, self.views, strict=True):
            if view and view.panels and name != "b":
                raise TypeError(f"{name} is packed, and only b may be")
        self.home = _home_of(arrays, recipe)
        self.runtime = self._runtime_asked_for()
        self._leader = leader_of(arrays)
        like = arrays[self._leader]
        self.adapter = adapter_of(like)
        # Arrays of another library, which may have work pending on another stream.
        others = {adapter_of(array): slot for slot, array in enumerate(arrays) if array is not None}
        self._visitors = [
            pair for pair in others.items() if pair[0] is not self.adapter and self.home.device.kind != "cpu"
        ]

        self.product = self._normalised(self.views[OUT_SLOT])
        self._notes: list[str] = []
        if (problem := self.product.problem) and self._only_home_can_sum(problem):
            self._notes = [f"on the CPU: the sums need {problem.accumulator}, which {self.runtime.device} lacks"]
            self.runtime, self.recipe = self.home, recipe._replace(kernel=None)
        self.executor = self._executor_for(self.product, len(arrays), self.recipe)
        self._new_result = self.adapter.allocator(like, self.product.result) if arrays[OUT_SLOT] is None else None
        self._new_scratch = self._scratch_allocators(like, self.executor)
        self._overlap = Overlap(self.product, self.views)
        self._detour: Executor | None = None
        scalars = self.product.problem.epilogue.scalars if self.product.problem else {}
        self._scalar_types = [
            scalars[index].type if index in scalars else np.bool_ for index in range(max(scalars, default=-1) + 1)
        ]

    def _runtime_asked_for(self) -> Runtime:
        if self.recipe.device is None:
            return self.home
        # "cuda" means whichever GPU the operands are already on.
        if self.recipe.device in (self.home.device.kind, str(self.home.device)):
            return self.home
        runtime = runtime_for(self.recipe.device)
        if runtime is not self.home and self.home.device.kind != "cpu":
            raise ValueError(
                f"the operands are on {self.home.device}, but device={self.recipe.device!r}; move them first"
            )
        return runtime

    def _only_home_can_sum(self, problem: Problem) -> bool:
        """Whether host integers that the device takes have sums too wide for it. Narrower ones would be wrong."""
        lacking, stored = self.runtime.device.lacking, [dtypes.native(each.dtype) for each in problem.matrices[:3]]
        is_taken = all(map(dtypes.is_exact, stored[:2])) and not any(dtype in lacking for dtype in stored)
        return self.runtime is not self.home and is_taken and problem.accumulator in lacking

    def _normalised(self, out: View | None) -> Product:
        a, b, _, *rest = self.views
        recipe = self.recipe
        options: dict[str, Any] = {
            "dtype": recipe.dtype,
            "precision": recipe.precision,
            "batch_invariant": recipe.batch_invariant,
            "has_float64": self.home.device.has_float64,  # the types are the plain call's, wherever the work goes
            "types": recipe.types,
        }
        if recipe.is_grouped:
            return normalise_grouped(a, b, out, rest[0], recipe.formula, **options)
        return normalise(a, b, out, rest, recipe.formula, **options)

    def _executor_for(self, product: Product, slot_count: int, recipe: Recipe, on: Runtime | None = None) -> Executor:
        if product.problem is None:
            eligible_families(self.runtime.device, recipe.kernel)  # a wrong name is still an error
            return Nothing()
        executor = self._make_executor(self.home, on or self.runtime, product.problem, slot_count, recipe)
        return Looped(executor, product.loops) if product.loops else executor

    def _scratch_allocators(self, like: Any, executor: Executor) -> list[Any]:
        return [self.adapter.allocator(like, View.dense(dtypes.UINT8, (size,))) for size in executor.workspaces]

    def run(self, arrays: Sequence[Any], addresses: list[Address], scalars: Sequence[Any]) -> Any:
        like = arrays[self._leader]
        executor, new_scratch = self.executor, self._new_scratch
        if self._new_result:
            result, addresses[OUT_SLOT] = self._new_result(like)
        else:
            result = arrays[OUT_SLOT]
            if self._overlap.found_at(addresses):
                executor = self._through_scratch
                new_scratch = self._scratch_allocators(like, executor)
        if scalars:
            scalars = [convert(value) for convert, value in zip(self._scalar_types, scalars, strict=False)]
        if new_scratch:
            scratch = [allocate(like) for allocate in new_scratch]  # kept until the launches are queued
            addresses += [address for _, address in scratch]
        stream = self.adapter.stream(like, arrays)
        if not self._visitors:
            executor.run(addresses, scalars, stream)
        else:
            others = [adapter.stream(arrays[slot], arrays) for adapter, slot in self._visitors]
            for other in others:
                self.home.order(other, stream)
            executor.run(addresses, scalars, stream)
            for (adapter, slot), other in zip(self._visitors, others, strict=True):
                self.home.order(stream, other)
                adapter.release(arrays[slot], arrays, other)
        return self.adapter.finish(result, arrays, stream)

    @property
    def _through_scratch(self) -> Executor:
        self._detour = self._detour or self._plan_detour()
        return self._detour

    @unforkable()
    def _plan_detour(self) -> Executor:
        out = self.product.result
        scratch = View.dense(dtypes.native(out.dtype), out.shape)
        compute = self._executor_for(self._normalised(scratch), len(self.views), self.recipe)
        copy = self._executor_for(normalise_copy(scratch, out), FIRST_OPERAND_SLOT + 1, Recipe(), self.home)
        return Detour(compute, copy, scratch.span[1])

    def describe(self, addresses: Sequence[Address]) -> list[str]:
        executor = self.executor_at(addresses)
        a, b, out = (f"{view.dtype}{list(view.shape)}" for view in (*self.views[:2], self.product.result))
        lines = [f"{a} @ {b} -> {out} on {self.runtime.device}"]
        if problem := self.product.problem:
            layouts = (
                "row" if each.row_major else "col" if each.column_major else "strided"
                for each in (problem.a, problem.b)
            )
            lines.append(
                f"problem: {problem.batch_count} x {problem.m}x{problem.n}x{problem.k}, {','.join(layouts)}, "
                f"summed in {problem.accumulator}" + ", as b.T @ a.T" * (problem.a.slot != 0)
            )
        return [*lines, *self._notes, *executor.describe(), f"workspace: {sum(executor.workspaces)} bytes"]

    def executor_at(self, addresses: Sequence[Address]) -> Executor:
        return self._through_scratch if not self._new_result and self._overlap.found_at(addresses) else self.executor


def _home_of(arrays: Sequence[Any], recipe: Recipe) -> Runtime:
    """The one device that the arrays are on."""
    homes = {
        name: adapter_of(array).runtime(array)
        for name, array in zip(recipe.array_names, arrays, strict=True)
        if array is not None
    }
    for name, home in homes.items():
        if home is not homes["a"] and home.device == homes["a"].device:
            raise ValueError(f"a and {name} are in different contexts of {home.device}; all must share one")
        if home is not homes["a"]:
            raise ValueError(f"a is on {homes['a'].device} but {name} is on {home.device}; all must be on one device")
    return homes["a"]
