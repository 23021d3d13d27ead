"""Plans a benchmark case with anygemm, and gives the profiler the work to time.

Planning reads no data, so it uses *stand-ins*: arrays that have a layout and a made-up address, but no memory.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from anygemm.api.einsum import einsum
from anygemm.api.matmul import matmul
from anygemm.api.plan import plan as public_plan
from anygemm.call.cache import plan_for
from anygemm.call.plan import CallPlan
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.views import View
from anygemm.frameworks.array import Array, upload
from anygemm.ops.einsum import pairwise
from anygemm.ops.matmul.arguments import TERM_NAMES, record_arguments
from anygemm.ops.quantised.weights import Quantized
from anygemm.planning.choice import Choice, candidates
from anygemm.profiler.cases import Case, EinsumCase, default_result
from anygemm.profiler.clock import Work
from anygemm.profiler.operands import Operands
from anygemm.profiler.peers.routes import Route, einsum_route, rotating
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError


class CasePlan:
    """The plan for a case of `gemm`.

    The constructor raises ValueError if the named kernel cannot take the case or, if none is named, the device cannot.
    """

    def __init__(self, case: Case, runtime: Runtime, kernel: str | None = None) -> None:
        _require_meaning(case)
        self._case, self._runtime, self._asked = case, runtime, kernel
        self._stand_ins = _stand_ins(case, runtime)
        self._numbers: dict[str, Any] = {"alpha": case.alpha, "beta": case.beta or 1}
        given = self._stand_ins | self._numbers
        terms = list(map(given.get, TERM_NAMES))
        options = Options(case.c.dtype, None, kernel, case.precision)
        call, _, scalars = record_arguments(terms, case.activation, None, options)
        self.array_names = call.operation.array_names  # in the order of their slots
        arrays = [self._stand_ins[name] for name in self.array_names]
        plan = cast(CallPlan, plan_for(call, arrays)[0])
        self.problem, self.program = cast(Problem, plan.product.problem), plan.program
        self.kernel = cast(Choice, self.program.choice).name
        self.scalars = [convert(value) for convert, value in zip(plan.scalar_types, scalars, strict=False)]

    def compile(self) -> None:
        self.program.load()

    def candidates(self) -> list[str]:
        """Returns the full name of each configuration of the kernels asked for, the most promising first."""
        return list(dict.fromkeys(each.name for each in candidates(self.problem, self._runtime.device, self._asked)))

    def public(self, arrays: dict[str, Any] | None = None) -> Any:
        """Returns what `anygemm.plan` returns for the case, given these arrays or else the stand-ins."""
        options: dict[str, Any] = {"activation": self._case.activation, "precision": self._case.precision}
        return public_plan(
            **(arrays or self._stand_ins), **self._numbers, **options, dtype=self._case.c.dtype, kernel=self._asked
        )

    def describe(self, as_source: bool) -> str:
        return self.public().source if as_source else str(self.public())

    def route(self, operands: Operands) -> Route:
        return Route(self.kernel, self.work(operands))

    def work(self, operands: Operands) -> Work:
        """Returns the work to time: the bare launches on CUDA, and a call of the public API elsewhere."""
        if self._runtime.device.kind == "cuda":
            return self._launches(operands)
        case, rotation = self._case, operands.rotation()
        needs_options = self._asked or case.precision != "ieee" or case.c.dtype != default_result(case.a, case.b).dtype
        if case.is_plain and not needs_options:
            return rotating(_matmul, rotation)  # the host's overhead counts, so time the call that people type
        return rotating(self.public(rotation[0]), rotation)

    def _launches(self, operands: Operands) -> Work:
        """Returns work that queues the plan's launches, for capture in a CUDA graph.

        As for cuBLASLt, the workspace is allocated once, outside the graph.
        """
        runtime = self._runtime
        pools: Sequence[Any] = [(name == "b" and operands.codes) or operands.pools[name] for name in self.array_names]
        scratch = [runtime.allocate(size, runtime.stream) for size in self.program.workspace.sizes]

        def launch(turn: int) -> None:
            addresses = [pool.address(turn) for pool in pools] + [memory.address for memory in scratch]
            self.program.run(addresses, self.scalars, runtime.stream)

        return launch


class EinsumPlan:
    """The counterpart of `CasePlan` for an einsum. It holds a plan for each of the einsum's pairwise products."""

    def __init__(self, case: EinsumCase, runtime: Runtime, kernel: str | None = None) -> None:
        _require_meaning(case)
        self._case, self._runtime = case, runtime
        *arrays, _ = _stand_ins(case, runtime).values()
        self._options: dict[str, Any] = {
            "dtype": case.c.dtype,
            "device": None,
            "kernel": kernel,
            "precision": case.precision,
        }
        forms = [(array.shape, array.dtype) for array in arrays]
        steps = pairwise.steps_for(case.einsum.subscripts, forms, False, True, Options(**self._options))
        self._steps = cast(list[pairwise.PairStep], steps)  # without a limit, an einsum is never cut into blocks
        self._plans: list[CallPlan] = []
        for a, b, call, shape in self._steps:
            # A step with a single operand multiplies it by the number 1. Each step's result gets a stand-in too.
            one = Array(runtime, None, -1 << 128, View.dense(arrays[a].dtype, ()))
            self._plans.append(cast(CallPlan, plan_for(call, (arrays[a], one if b is None else arrays[b], None))[0]))
            arrays.append(Array(runtime, None, len(arrays) << 128, View.dense(call.options.dtype, shape)))
        self.kernel = " ".join(dict.fromkeys(cast(Choice, plan.program.choice).name for plan in self._plans))

    def compile(self) -> None:
        for plan in self._plans:
            plan.program.load()

    def candidates(self) -> list[str]:
        raise UnsupportedError("an einsum's kernels depend on how it is arranged")

    def describe(self, as_source: bool) -> str:
        return "\n\n".join(plan.program.source if as_source else "\n".join(plan.describe()) for plan in self._plans)

    def route(self, operands: Operands) -> Route:
        if self._runtime.device.kind == "cuda":
            return Route(self.kernel, self._launches(operands))
        contract: Any = functools.partial(einsum, **self._options)
        rotation = operands.rotation()
        *arrays, out = rotation[0].values()
        work = einsum_route(contract, self._case, rotation).work
        return Route(self.kernel, work, lambda _: contract(self._case.einsum.subscripts, *arrays, out=out))

    def _launches(self, operands: Operands) -> Work:
        """Returns work that queues the launches of every product, for capture in a CUDA graph.

        The intermediate results and the workspaces are allocated once, outside the graph.
        """
        runtime, pools = self._runtime, cast(list[Any], list(operands.pools.values()))
        sizes = [plan.product.result.span[1] for plan in self._plans[:-1]]
        results = [runtime.allocate(size, runtime.stream) for size in sizes]
        scratch = [
            [runtime.allocate(size, runtime.stream) for size in plan.program.workspace.sizes] for plan in self._plans
        ]
        ones = [upload(runtime, np.ones((), plan.views[0].dtype)) for plan in self._plans]

        def launch(turn: int) -> None:
            *addresses, out = (pool.address(turn) for pool in pools)
            addresses += [*(memory.address for memory in results), out]
            for at, ((a, b, *_), plan) in enumerate(zip(self._steps, self._plans, strict=True)):
                own = addresses[a], ones[at]._address if b is None else addresses[b], addresses[len(pools) - 1 + at]
                plan.program.run([*own, *(memory.address for memory in scratch[at])], (), runtime.stream)

        return launch


def plan_of(case: Case, runtime: Runtime, kernel: str | None = None) -> CasePlan | EinsumPlan:
    return EinsumPlan(case, runtime, kernel) if isinstance(case, EinsumCase) else CasePlan(case, runtime, kernel)


def _stand_ins(case: Case, runtime: Runtime) -> dict[str, Any]:
    """Returns a stand-in for each of the case's arrays, by name.

    Their addresses are 2^128 apart, so that none overlap, except that the B of a symmetric case starts where A does.
    """
    arrays: dict[str, Any] = {
        name: Array(runtime, None, (0 if name == "b" and case.symmetric else slot) << 128, view)
        for slot, (name, view) in enumerate(case.arrays.items())
    }
    if case.b.weights:
        arrays["b"] = Quantized(arrays.pop("codes"), case.weights_view, np.asarray)
    return arrays


def _require_meaning(case: Case) -> None:
    """Raises UnsupportedError if the case's types do not go together.

    A sweep tries every combination of types. `gemm` would reject some as the caller's mistake, but the profiler is to
    list them as unsupported.
    """
    kinds, result = {case.a.dtype.kind, case.b.dtype.kind}, case.c.dtype.kind
    if ("c" in kinds and result != "c") or (result == "b" and kinds != {"b"}):
        raise UnsupportedError(f"a product of {case.a.type} and {case.b.type} has no {case.c.type} result")
    if case.b.weights and (case.a.dtype not in dtypes.FLOATS or case.a.dtype.itemsize == 1):
        raise UnsupportedError(f"quantised weights take no A of {case.a.type}")
    if case.activation and result == "c":
        raise UnsupportedError(f"{case.activation} is not defined for complex numbers")


def _matmul(a: Any, b: Any, out: Any) -> None:
    matmul(a, b, out=out)
