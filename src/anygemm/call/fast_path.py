"""The shortest way for a product: one call of generated code, which finds what to run in a table.

A call that it does not find goes by the planner, and the table then learns from its plan.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from anygemm import frameworks
from anygemm.call import cache
from anygemm.call.operation import Call
from anygemm.core.problem import Problem
from anygemm.core.promotion import decide_types
from anygemm.core.views import FACTORS
from anygemm.runtimes.torch_stream import stream_reader
from anygemm.support import probing
from anygemm.support.errors import UnavailableError
from anygemm.support.fork_safety import preparing

if TYPE_CHECKING:
    from anygemm.call.plan import CallPlan

Keys = tuple[bytes | None, bytes | None]  # exact and general: what the call looked for in vain
_DECLINED: Keys = (None, None)
_BRIEF_SECONDS = 1e-6  # a product that takes less keeps the GIL

_readers: dict[type, Any] = {}
_met: set[type] = set()


# As `native_call` gives it. Nothing is generated until `learn` finds a use for it.
run: Callable[..., Any] = lambda *_: _DECLINED  # noqa: E731


def learn(caller: Any, plan: CallPlan, arrays: Sequence[Any], keys: Keys) -> bool:
    """Returns whether the same `run` would now get further. `caller` is the `Call`, or a holder of this one plan."""
    exact, general = keys
    if not plan.home.device.is_host and not (plan.adapter.questions and plan.program.is_loaded):
        return False  # on a GPU, only a call that is repeated is worth loading LLVM for
    if not exact:
        return not _met.issuperset(map(type, arrays)) and _meet(arrays)
    key = general if general and isinstance(caller, Call) else exact
    launch = _planned_launch(plan, arrays) if key is exact else _general_launch(plan, key)
    if launch:
        cache.remember(cache.fast_calls, key, _entry(caller, plan, arrays[plan.leader], launch))
    return bool(launch)


@preparing
def _meet(arrays: Sequence[Any]) -> bool:
    from anygemm.runtimes.cpu.native.arrays import layouts_hold, own_reader, reader_for
    from anygemm.runtimes.cpu.native.call import native_call

    global run
    if not _met and probing.holds(layouts_hold):
        with contextlib.suppress(UnavailableError):  # a GPU's products need no executable memory on the host
            run = native_call(cache.fast_calls, _readers, _DECLINED)
    for array in arrays:
        questions = array is not None and type(array) not in _met and frameworks.adapter_of(array).questions
        if questions and (reader := reader_for(array, questions)):
            _readers[type(array)] = reader
        elif hasattr(type(array), "_summary"):
            _readers[type(array)] = own_reader(operator.attrgetter("_summary"))
    _met.update(map(type, arrays))
    return True


class _Launch(NamedTuple):
    content: bytes | Callable[[], bytes] | None  # as `NativeEntry.launch`. None if such products need their plans.
    launcher: Any = None
    releases_gil: bool = True
    stream: Callable[[], int] | None = None


def _planned_launch(plan: CallPlan, arrays: Sequence[Any]) -> _Launch | None:
    launcher, device = plan.sole_launcher(), plan.home.device
    if not hasattr(launcher, "native"):
        return None
    if not device.is_host:
        content = preparing(launcher.native)()
        return _Launch(content, launcher, stream=stream_reader(device.index)) if content else None
    if launcher.is_long:
        return None
    content = functools.partial(launcher.native, plan.adapter.stream(arrays[plan.leader], arrays))
    is_brief = plan.program.estimate <= _BRIEF_SECONDS
    return _Launch(content() if launcher.useful_threads == 1 else content, launcher, not is_brief)


@preparing
def _general_launch(plan: CallPlan, key: bytes) -> _Launch:
    from anygemm.generators.cpu.families.unplanned import largest_launch
    from anygemm.runtimes.cpu.native.shapes import kind_of

    problem, runtime = plan.product.problem, plan.home
    if not (problem and _needs_no_plan(plan, problem)):
        return _Launch(None)
    launcher: Any = runtime.load(largest_launch(problem, kind_of(key), runtime.device))  # type: ignore[arg-type]
    return _Launch(launcher.native(None), launcher)


def _needs_no_plan(plan: CallPlan, problem: Problem) -> bool:
    """Whether every small product of these types would get the same checks and the same bits from a plan."""
    from anygemm.generators.cpu.loops import small
    from anygemm.planning import tuning

    formula, options, device = plan.operation.matmul_formula, plan.options, plan.home.device
    if formula is None or options.kernel or options.memory or options.batch_invariant:
        return False
    a, b, out, *operands = plan.views
    others = out, operands, formula, options.dtype, True
    shallow, deep = (decide_types(replace(a, shape=(k,)), b, *others) for k in (1, small.MOST_SIDE))
    return (
        shallow == deep
        and not formula.skips_product
        and set(FACTORS).isdisjoint(formula.operand_names)
        and small.has_one_rounding(problem, device.isa)  # type: ignore[attr-defined]
        and not tuning.covers_work_under(small.MOST_WORK, device)
    )


def _entry(caller: Any, plan: CallPlan, like: Any, launch: _Launch) -> Any:
    from anygemm.runtimes.cpu.native.call import NativeEntry, Numbers

    adapter, result, content = plan.adapter, plan.product.result, launch.content
    byte_count = -1 if content is None else 0 if callable(content) else len(content)
    numbers = *Numbers(byte_count, launch.releases_gil, result.dtype.itemsize, len(result.shape)), *result.shape
    return NativeEntry(
        struct.pack(f"{len(numbers)}q", *numbers),
        content or b"",
        launch.stream,
        _packer(plan.scalar_types) if plan.scalar_types else None,
        *adapter.maker(like, result),
        adapter.finish,
        kept=(caller, launch.launcher),
    )


def _packer(types: Sequence[Any]) -> Callable[[Sequence[Any]], bytes]:
    from anygemm.generators.cpu.launch import packed_scalars

    latest: tuple[Any, bytes] = None, b""

    def pack(scalars: Sequence[Any]) -> bytes:
        """A repeated call brings the very same sequence."""
        nonlocal latest
        if (known := latest)[0] is not scalars:
            converted = [convert(value) for convert, value in zip(types, scalars, strict=False)]
            known = latest = scalars, packed_scalars(converted)
        return known[1]

    return pack
