"""The shortest way for a repeated `matmul` of NumPy arrays: one call of generated code, with no Python on the way.

The first call of each kind goes by the planner. Its record is then remembered, so later ones give the same bits.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm import dispatch
from anygemm.forking import unforkable
from anygemm.planning import cache
from anygemm.planning.overlap import Hazard
from anygemm.planning.plan import CallPlan
from anygemm.planning.steps import Compute
from anygemm.problem.normalise import A_SLOT, B_SLOT
from anygemm.problem.recipe import DEFAULTS
from anygemm.runtimes.registry import runtime_for

_BRIEF_SECONDS = 1e-6  # a product that takes less keeps the GIL, as getting it back could take far longer


def _first(a: Any, b: Any, out: Any) -> Any:
    global matmul
    with unforkable():
        runtime_for("cpu")
        from anygemm.runtimes.cpu.native_call import native_call

        matmul = native_call(cache.shortcuts, _missed)
    return matmul(a, b, out)


matmul: Callable[[Any, Any, Any], Any] = _first  # of a, b and out, with the default options


def _missed(a: Any, b: Any, out: Any, key: bytes | None) -> Any:
    result = dispatch.run(DEFAULTS, (a, b, out))
    if key and (plan := cache.plan_for(DEFAULTS, (a, b, out))[0]):
        _remember(key, plan, has_out=out is not None, dtypes=[x.dtype for x in (a, b, out) if x is not None])
    return result


def _remember(key: bytes, plan: CallPlan, has_out: bool, dtypes: list[Any]) -> None:
    """The key holds the addresses of the dtypes, so they must live as long as it does."""
    from anygemm.runtimes.cpu.native_call import NativeEntry, Numbers
    from anygemm.runtimes.cpu.runtime import CpuLauncher

    program, result = plan.program, plan.product.result
    match program.steps:
        case [Compute(launcher=CpuLauncher(is_long=False) as launcher)] if (
            program.choice and not program.workspace.sizes
        ):
            is_fixed, is_long = launcher.useful_threads == 1, program.choice.estimate > _BRIEF_SECONDS
            a, b = (plan.hazards.get(slot, Hazard(0, 0, False))[:2] for slot in (A_SLOT, B_SLOT))
            numbers = Numbers(is_fixed, is_long, not (has_out or result.shape), *a, *b)
            entry = NativeEntry(
                struct.pack(f"{len(numbers)}q", *numbers),
                launcher.record() if is_fixed else launcher.record,
                None if has_out else functools.partial(np.empty, result.shape, result.dtype),
                kept=(launcher, dtypes),
            )
            cache.remember(cache.shortcuts, key, entry)
