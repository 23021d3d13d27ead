"""What one kind of call does each time: allocate the result and the workspace, find the stream, and run its steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.call.overlap import hazards_of
from anygemm.core.normalise import normalise
from anygemm.core.recipe import Recipe
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.frameworks import adapter_of, home_of, leader_of, views_of
from anygemm.ops.rules import lower_call
from anygemm.planning.program import Program, Progress
from anygemm.planning.steps import Compute, computes_in
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Address, Runtime
from anygemm.support import dtypes


class CallPlan:
    """Serves every call with the same recipe and array signatures. It holds no array."""

    def __init__(self, recipe: Recipe, arrays: Sequence[Any], progress: Progress | None = None) -> None:
        self.views, self.home = views_of(arrays), home_of(arrays, recipe.array_names)
        self.program = Program(recipe, self.home, _asked_for(recipe.device, self.home), len(arrays), progress)
        # The types are the plain call's, wherever the work goes.
        self.product = normalise(recipe, self.views, self.home.device.has_float64)
        lower_call(self.program, self.product, self.views)
        self.hazards = {} if recipe.out_overlaps else hazards_of(self.product, self.views)

        self.leader = leader_of(arrays)
        like = arrays[self.leader]
        self.adapter = adapter = adapter_of(like)
        self._new_result = adapter.allocator(like, self.product.result) if arrays[OUT_SLOT] is None else None
        sizes = self.program.workspace.sizes
        self._new_scratch = [adapter.allocator(like, View.dense(dtypes.UINT8, (size,))) for size in sizes]
        # Arrays of another library, which may have work pending on another stream.
        others = {adapter_of(array): slot for slot, array in enumerate(arrays) if array is not None}
        self._visitors = [pair for pair in others.items() if pair[0] is not adapter and self.home.device.kind != "cpu"]
        scalars = self.product.problem.epilogue.scalars if self.product.problem else {}
        self.scalar_types = [
            scalars[index].type if index in scalars else np.bool_ for index in range(max(scalars, default=-1) + 1)
        ]
        steps, is_at_home = self.program.steps, self.program.runtime is self.home
        self.is_one_launch = is_at_home and not sizes and len(steps) == 1 and isinstance(steps[0], Compute)

    def sole_launcher(self) -> Any:
        self.program.load()
        return next(computes_in(self.program.steps)).launcher

    def run(self, arrays: Sequence[Any], addresses: list[Address], scalars: Sequence[Any]) -> Any:
        like, result = arrays[self.leader], arrays[OUT_SLOT]
        if self._new_result:
            result, addresses[OUT_SLOT] = self._new_result(like)
        if scalars:
            scalars = [convert(value) for convert, value in zip(self.scalar_types, scalars, strict=False)]
        if self._new_scratch:
            scratch = [allocate(like) for allocate in self._new_scratch]  # kept until the launches are queued
            addresses += [address for _, address in scratch]
        stream = self.adapter.stream(like, arrays)
        if not self._visitors:
            self.program.run(addresses, scalars, stream)
        else:
            others = [adapter.stream(arrays[slot], arrays) for adapter, slot in self._visitors]
            for other in others:
                self.home.order(other, stream)
            self.program.run(addresses, scalars, stream)
            for (adapter, slot), other in zip(self._visitors, others, strict=True):
                self.home.order(stream, other)
                adapter.release(arrays[slot], arrays, other)
        return self.adapter.finish(result, arrays, stream)

    def describe(self) -> list[str]:
        a, b, out = (f"{view.dtype}{list(view.shape)}" for view in (*self.views[:2], self.product.result))
        lines = [f"{self.program.recipe.indices or ''} {a} @ {b} -> {out} on {self.program.runtime.device}".lstrip()]
        if (problem := self.product.problem) and problem.n and not self.product.contraction:
            lines.append(problem.summary + ", as b.T @ a.T" * (problem.a.slot != 0) + ", symmetric" * problem.is_gram)
        return [*lines, *self.program.describe(), f"workspace: {sum(self.program.workspace.sizes)} bytes"]


def _asked_for(device: str | None, home: Runtime) -> Runtime:
    if device in (None, home.device.kind, str(home.device)):  # "cuda" means whichever GPU the operands are on
        return home
    runtime = runtime_for(device)
    if runtime is not home and home.device.kind != "cpu":
        raise ValueError(f"the operands are on {home.device}, but device={device!r}; move them first")
    return runtime
