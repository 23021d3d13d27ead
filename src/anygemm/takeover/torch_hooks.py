"""Intercepts PyTorch's products, by replacing the CPU and CUDA kernels of `mm`, `addmm`, `bmm` and `baddbmm`.

It also installs the hooks of `torch_functions.py`, for attention and `cdist`.

Autograd, autocast and operators such as `matmul` and `linear` sit above those kernels, so they need no hooks.
Throughout this module, `own` is PyTorch's original kernel.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygemm.call.cache import remember
from anygemm.frameworks.torch.autograd import require_supported_torch
from anygemm.runtimes.cpu.pool import for_ever
from anygemm.takeover import functions, rules, tally, torch_calls, torch_functions
from anygemm.takeover.tally import Account, Heading

_OPERATORS = ("mm", "addmm", "bmm", "baddbmm")
_LONG_WORK = 1 << 21  # a CPU product of more multiply-adds that is left to PyTorch must release the GIL (empirical)
_PROBE = Heading("torch", "mm", (), rules.TOO_SMALL)  # the heading of the call with which `install` tests the hooks


class _Decision(NamedTuple):
    """What is cached for all calls with the same operator, shapes and type and, on CUDA, the same layout."""

    heading: Heading
    account: Account
    is_taken: bool
    is_long: bool  # whether the product has more multiply-adds than `_LONG_WORK`


_decisions: dict[Hashable, _Decision] = {}
tally.decision_tables.append(_decisions)
_libraries: list[Any] = []  # each `torch.library.Library` that holds our kernels; destroying it restores PyTorch's


def _new_decision(key: Hashable, name: str, tensors: tuple[Tensor, ...]) -> _Decision:
    ruling, work = torch_calls.decide(name, tensors)
    operands = tuple((each.dtype, tuple(each.shape)) for each in tensors[-2:])
    heading = Heading("torch", f"{name} on CUDA" if tensors[-1].is_cuda else name, operands, ruling)
    remember(
        _decisions, key, found := _Decision(heading, tally.account_for(heading), ruling.is_taken, work > _LONG_WORK)
    )
    return found


def _cpu_kernel(name: str, own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the replacement for an operator's CPU kernel, which runs each call by its ruling and tallies it."""
    function = getattr(torch, name)

    def kernel(*tensors: Tensor, **factors: Any) -> Tensor:
        a, b = tensors[-2:]
        key = name, a.shape, b.shape, a.dtype
        heading, account, is_taken, is_long = _decisions.get(key) or _new_decision(key, name, tensors)
        start = perf_counter()
        if not is_taken or (result := torch_calls.multiply(tensors, **factors)) is None:
            account = tally.account_for(heading._replace(ruling=rules.UNUSUAL)) if is_taken else account
            # Calling `own` would hold the GIL throughout. The operator's `out=` form runs the same kernel without the
            # GIL, and is not intercepted.
            if is_long and threading.active_count() > 1 and torch_calls.are_usual(tensors):
                result = function(*tensors, **factors, out=a.new_empty(0))
            else:
                result = own(*tensors, **factors)
        account.calls += 1
        account.seconds += perf_counter() - start
        return result

    return kernel


def _cuda_kernel(name: str, own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the replacement for an operator's CUDA kernel, which times only a sample of the calls."""

    def kernel(*tensors: Tensor, **factors: Any) -> Tensor:
        a, b = tensors[-2:]
        key = name, a.shape, b.shape, a.dtype, a.stride(), b.stride(), *torch_calls.circumstances(a, b)
        heading, account, is_taken, _ = _decisions.get(key) or _new_decision(key, name, tensors)
        # A call is timed with CUDA events when the account's count is 0 or a power of two.
        is_timed = (
            account.calls & (account.calls - 1) == 0 and a.is_cuda and not torch.cuda.is_current_stream_capturing()
        )
        start = _event(a) if is_timed else None
        if not is_taken or (result := torch_calls.multiply(tensors, **factors)) is None:
            account = tally.account_for(heading._replace(ruling=rules.UNUSUAL)) if is_taken else account
            result = own(*tensors, **factors)
        account.calls += 1
        if start:
            account.sample = functools.partial(_seconds_between, start, _event(a))
        return result

    return kernel


def _at_any_depth(kernel: Callable[..., Tensor], own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a kernel of ours so that it falls back on `own` near Python's recursion limit.

    PyTorch's kernel needs no Python frames, so without the hook the program would have met no RecursionError.
    """

    def guarded(*tensors: Tensor, **factors: Any) -> Tensor:
        try:
            return kernel(*tensors, **factors)
        except RecursionError:
            return own(*tensors, **factors)

    return guarded


def _event(tensor: Tensor) -> Any:
    return torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(enable_timing=True))


def _seconds_between(start: Any, end: Any) -> float:
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _hide_from_the_compiler(function: Callable[..., Any]) -> None:
    """Stops `torch.compile` from tracing a kernel of ours that runs between its graphs.

    `torch.compiler.disable` would do the same, but its imports take a second.
    """
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def install() -> bool:
    """Installs the hooks, and tries one product through them. Returns whether they work."""
    require_supported_torch()
    _decisions.clear()
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    devices = {"CPU": _cpu_kernel, "CUDA": _cuda_kernel} if torch.version.cuda else {"CPU": _cpu_kernel}
    makers: dict[tuple[str, str], Callable[..., Any]] = {
        (name, device): functools.partial(make, name) for device, make in devices.items() for name in _OPERATORS
    }
    makers[torch_functions.ATTENTION, "CPU"] = torch_functions.attention_kernel
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (name, device), maker in makers.items():
            keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device))
            own = functools.partial(torch.library.get_kernel(f"aten::{name}", device).call_boxed, keys)
            kernel = _at_any_depth(maker(own), own)
            _hide_from_the_compiler(kernel)
            # An earlier install that Ctrl-C cut short may have left PyTorch's record of a kernel behind.
            library.impl(name, kernel, device, allow_override=True)
            # The kernel is never freed, as another thread may be inside it, waiting for the GIL, at `uninstall`.
            for_ever(torch.library.get_kernel(f"aten::{name}", device))
    torch_functions.HOOKS.install()
    functions.concealers.add(_hide_from_the_compiler)
    for function in functions.hooked:
        _hide_from_the_compiler(function)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        three = torch.full((1, 1), 3, dtype=torch.int32, device="cpu")
        _decisions[key := ("mm", three.shape, three.shape, three.dtype)] = probe = _Decision(
            _PROBE, Account(), False, False
        )
        is_right = torch.mm(three, three).item() == 9
    del _decisions[key]
    return is_right and probe.account.calls > 0


def uninstall() -> None:
    torch_functions.HOOKS.uninstall()
    while _libraries:
        _libraries[-1]._destroy()
        _libraries.pop()  # this comes last, so that a second try can finish what Ctrl-C cut short
