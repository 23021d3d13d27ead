"""Runs a repeated or small product in one call of generated code, which looks up what to launch in a table.

`run` is that code, which `runtimes/cpu/native/call.py` generates. If the table has no entry for a call, `run` returns
the keys that it missed. The caller then makes a plan and passes it to `learn`, which adds an entry. An *exact* key
stands for calls with the same shapes, strides and types. A *general* key stands for all small CPU products with the
same types and kinds of layout, which then run without plans of their own.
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

Keys = tuple[bytes | None, bytes | None]  # the exact key and the general key that `run` did not find in the table
_DECLINED: Keys = (None, None)  # what `run` returns for a call that it cannot handle at all
_BRIEF_SECONDS = 1e-6  # a quicker product keeps the GIL, as getting the GIL back could take far longer

_readers: dict[type, Any] = {}  # the `Reader` through which `run` inspects each array type other than NumPy's
_seen_types: set[type] = set()  # the array types that `_register_types` has examined, whether or not it found a reader


# Takes (caller, arrays, scalars[, transposed]), as `native_call` describes. This placeholder declines every call until
# `learn` first has a use for the generated function, and replaces it.
run: Callable[..., Any] = lambda *_: _DECLINED  # noqa: E731


def learn(caller: Any, plan: CallPlan, arrays: Sequence[Any], keys: Keys) -> bool:
    """Teaches the fast path a call that `run` has just missed. Returns whether `run` is worth trying again.

    `plan` must consist of one launch, and `keys` is what `run` returned. `caller` is what was passed to `run`: either
    the `Call`, or an `anygemm.Plan`, which gets only exact keys.
    """
    exact, general = keys
    if not plan.home.device.is_host and not (plan.adapter.questions and plan.program.is_loaded):
        return False  # a GPU's call must have arrays that `run` can read, and be a repeat, to be worth loading LLVM
    if not exact:  # `run` declined, perhaps because it is still the placeholder or has no reader for one of the arrays
        return not _seen_types.issuperset(map(type, arrays)) and _register_types(arrays)
    key = general if general and isinstance(caller, Call) else exact
    launch = _planned_launch(plan, arrays) if key is exact else _general_launch(plan, key)
    if launch:
        cache.remember(cache.fast_calls, key, _entry(caller, plan, arrays[plan.leader], launch))
    return bool(launch)


@preparing
def _register_types(arrays: Sequence[Any]) -> bool:
    """Generates `run` the first time, and gives it a reader for each array type that has one. Always returns True."""
    from anygemm.runtimes.cpu.native.arrays import layouts_hold, own_reader, reader_for
    from anygemm.runtimes.cpu.native.call import native_call

    global run
    if not _seen_types and probing.holds(layouts_hold):
        with contextlib.suppress(UnavailableError):  # without executable host memory, a GPU's plans still work
            run = native_call(cache.fast_calls, _readers, _DECLINED)
    for array in arrays:
        questions = array is not None and type(array) not in _seen_types and frameworks.adapter_of(array).questions
        if questions and (reader := reader_for(array, questions)):
            _readers[type(array)] = reader
        elif hasattr(type(array), "_summary"):  # one of anygemm's own immutable classes, such as `Quantized`
            _readers[type(array)] = own_reader(operator.attrgetter("_summary"))
    _seen_types.update(map(type, arrays))
    return True


class _Launch(NamedTuple):
    """What a table entry launches. `_entry` turns this into a `NativeEntry`."""

    content: bytes | Callable[[], bytes] | None  # `NativeEntry.launch`, or None if such products always need a plan
    launcher: Any = None  # owns the code that `content` points to, so the entry keeps it alive
    releases_gil: bool = True
    stream: Callable[[], int] | None = None  # returns the current stream on a GPU; None on the CPU


def _planned_launch(plan: CallPlan, arrays: Sequence[Any]) -> _Launch | None:
    """Returns the launch for an exact key, which is the plan's own, or None if generated code cannot make it."""
    launcher, device = plan.sole_launcher(), plan.home.device
    if not hasattr(launcher, "native"):
        return None
    if not device.is_host:
        content = preparing(launcher.native)()
        return _Launch(content, launcher, stream=stream_reader(device.index)) if content else None
    if launcher.is_long:  # Python runs a long launch, so that it can watch for Ctrl-C
        return None
    content = functools.partial(launcher.native, plan.adapter.stream(arrays[plan.leader], arrays))
    is_brief = plan.program.estimate <= _BRIEF_SECONDS
    # The record of a threaded launch depends on the threads allowed at that moment, so each call asks for it.
    return _Launch(content() if launcher.useful_threads == 1 else content, launcher, not is_brief)


@preparing
def _general_launch(plan: CallPlan, key: bytes) -> _Launch:
    """Returns the launch for a general key, which serves every small product of the key's `Kind`."""
    from anygemm.generators.cpu.families.unplanned import largest_launch
    from anygemm.runtimes.cpu.native.shapes import kind_of

    problem, runtime = plan.product.problem, plan.home
    if not (problem and _needs_no_plan(plan, problem)):
        return _Launch(None)
    launcher: Any = runtime.load(largest_launch(problem, kind_of(key), runtime.device))  # type: ignore[arg-type]
    return _Launch(launcher.native(None), launcher)


def _needs_no_plan(plan: CallPlan, problem: Problem) -> bool:
    """Whether all small products with this call's types and options can skip planning, yet give the same results."""
    from anygemm.generators.cpu.loops import small
    from anygemm.planning import tuning

    formula, options, device = plan.operation.matmul_formula, plan.options, plan.home.device
    if formula is None or options.kernel or options.memory or options.batch_invariant:
        return False
    a, b, out, *operands = plan.views
    others = out, operands, formula, options.dtype, True
    # The type of integer sums depends on K, so the types must agree at both ends of K's range.
    shallow, deep = (decide_types(replace(a, shape=(k,)), b, *others) for k in (1, small.MOST_SIDE))
    return (
        shallow == deep
        and not formula.skips_product
        # An array for a scale, alpha or beta has shape rules that the generated code does not check.
        and set(FACTORS).isdisjoint(formula.operand_names)
        and small.has_one_rounding(problem, device.isa)  # type: ignore[attr-defined]
        and not tuning.covers_work_under(small.MOST_WORK, device)
    )


def _entry(caller: Any, plan: CallPlan, like: Any, launch: _Launch) -> Any:
    """Builds the table's `NativeEntry` for a launch. `like` is the array whose library allocates the result."""
    from anygemm.runtimes.cpu.native.call import NativeEntry, Numbers

    adapter, result, content = plan.adapter, plan.product.result, launch.content
    byte_count = -1 if content is None else 0 if callable(content) else len(content)  # see `Numbers`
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
    """Returns a function that converts the epilogue's scalars to `types`, and packs them as a launch reads them."""
    from anygemm.generators.cpu.launch import packed_scalars

    latest: tuple[Any, bytes] = None, b""

    def pack(scalars: Sequence[Any]) -> bytes:
        """Reuses the last bytes if it is given the same sequence object again, as it is by a repeated call."""
        nonlocal latest
        if (known := latest)[0] is not scalars:
            converted = [convert(value) for convert, value in zip(types, scalars, strict=False)]
            known = latest = scalars, packed_scalars(converted)
        return known[1]

    return pack
