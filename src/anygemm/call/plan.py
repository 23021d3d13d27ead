"""A `CallPlan` lowers a call once. At each run it allocates the result and workspace, and launches the steps."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygemm.call.operation import Call
from anygemm.call.overlap import hazards_of
from anygemm.call.rules import CALL_RULES, NormalisedCall
from anygemm.core.normalise import CallArrays
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.frameworks import adapter_of, home_of, leader_of, views_of
from anygemm.planning.program import Program, Progress
from anygemm.planning.rules import apply_rules
from anygemm.planning.steps import Compute, computes_in
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Address, Runtime
from anygemm.support import dtypes


class CallPlan:
    """The plan for every call with the same operation, options and array signatures. It holds no array.

    `factors_coincide` says that A and B start at the same address, and `out_overlaps` that `out` overlaps an input.
    """

    def __init__(
        self,
        call: Call,
        arrays: Sequence[Any],
        factors_coincide: bool = False,
        out_overlaps: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.operation, self.options = operation, options = call
        self.views, self.home = views_of(arrays), home_of(arrays, operation.array_names)
        runtime = _asked_for(options.device, self.home)
        # The types are decided for the device that holds the arrays, wherever the work goes.
        described = CallArrays(self.views, (), self.home.device.has_float64, factors_coincide)
        self.product = operation.normalise(options, described)
        lowering = functools.partial(apply_rules, operation.rules)
        self.program = Program(options, lowering, self.home, runtime, len(arrays), progress)
        apply_rules(CALL_RULES, self.program, NormalisedCall(operation, described, self.product, out_overlaps))
        self.hazards = {} if out_overlaps else hazards_of(self.product, self.views)

        self.leader = leader_of(arrays)
        like = arrays[self.leader]
        self.adapter = adapter = adapter_of(like)
        self._new_result = adapter.allocator(like, self.product.result) if arrays[OUT_SLOT] is None else None
        sizes = self.program.workspace.sizes
        self._new_scratch = [adapter.allocator(like, View.dense(dtypes.UINT8, (size,))) for size in sizes]
        # On a GPU, an array from a library other than the leader's may have work pending on another stream. `_visitors`
        # holds an (adapter, slot) pair for each such library, so that `run` can order the streams.
        others = {adapter_of(array): slot for slot, array in enumerate(arrays) if array is not None}
        self._visitors = [pair for pair in others.items() if pair[0] is not adapter and not self.home.device.is_host]
        scalars = self.product.problem.epilogue.scalars if self.product.problem else {}
        # This lists the NumPy type of each scalar. `np.bool_` fills the place of one that the epilogue does not read.
        self.scalar_types = [
            scalars[index].type if index in scalars else np.bool_ for index in range(max(scalars, default=-1) + 1)
        ]
        steps, is_at_home = self.program.steps, not self.program.is_remote
        # The fast path can take over only a plan that is a single launch, with no workspace and no transfers.
        self.is_one_launch = is_at_home and not sizes and len(steps) == 1 and isinstance(steps[0], Compute)

    def sole_launcher(self) -> Any:
        """Compiles a plan for which `is_one_launch` is true, and returns the launcher of its one step."""
        self.program.load()
        return next(computes_in(self.program.steps)).launcher

    def run(self, arrays: Sequence[Any], addresses: list[Address], scalars: Sequence[Any]) -> Any:
        """Runs the plan and returns the result. `addresses` are the arrays', and this method modifies the list."""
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
        lines = [f"{a} @ {b} -> {out} on {self.program.runtime.device}", *self.operation.describe(self.product)]
        return [*lines, *self.program.describe(), f"workspace: {sum(self.program.workspace.sizes)} bytes"]


def _asked_for(device: str | None, home: Runtime) -> Runtime:
    """Returns the runtime that is to multiply, given the `device` option and the runtime that holds the arrays."""
    if device in (None, home.device.kind, str(home.device)):  # "cuda" means whichever GPU the operands are on
        return home
    runtime = runtime_for(device)
    if runtime is not home and not home.device.is_host:
        raise ValueError(f"the operands are on {home.device}, but device={device!r}; move them first")
    return runtime
