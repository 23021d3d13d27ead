"""The few things that the launch needs of a processor and that LLVM has no portable instruction for."""

import contextlib
import platform
from collections.abc import Iterator

from llvmlite import ir

from anygemm.generators.cpu.ir.code import I32, I64, VOID, Code, Operand, Value

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
# The control register with rounding to nearest, subnormals kept and no traps; and its bits that are only status.
_IEEE_MODE, _STATUS_BITS = (0x1F80, 0x3F) if _IS_X86 else (0, 0)


def pause(code: Code) -> None:
    if _IS_X86:
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    elif _IS_ARM:
        code.intrinsic("llvm.aarch64.isb", VOID, code.constant(15, I32))


def _arm_register(code: Code, name: str) -> Value:
    return Value(code, code.builder.asm(ir.FunctionType(I64, []), f"mrs $0, {name}", "=r", [], True))


def tick(code: Code) -> Value:
    """A number that changes about ten times a second."""
    if _IS_ARM:
        return _arm_register(code, "cntvct_el0") // (_arm_register(code, "cntfrq_el0") // 10 + 1)
    return code.intrinsic("llvm.readcyclecounter", I64) >> 28


def _float_mode(code: Code) -> Value:
    if not _IS_X86:
        return _arm_register(code, "fpcr") if _IS_ARM else code.integer(0)
    word = code.reserve(I32)
    code.intrinsic("llvm.x86.sse.stmxcsr", VOID, word)
    return word.load(I32).resized(I64)


def _set_float_mode(code: Code, mode: Operand) -> None:
    if _IS_X86:
        word = code.reserve(I64)
        word.store(mode)
        code.intrinsic("llvm.x86.sse.ldmxcsr", VOID, word)
    elif _IS_ARM:
        code.builder.asm(ir.FunctionType(VOID, [I64]), "msr fpcr, $0", "r", [code.integer(mode).ir], True)


@contextlib.contextmanager
def ieee_mode(code: Code) -> Iterator[None]:
    """A thread may flush subnormals or round another way, and inherits that from whichever thread started it."""
    mode = _float_mode(code)
    differs = (mode & ~_STATUS_BITS).differs(_IEEE_MODE)
    with code.when(differs):
        _set_float_mode(code, _IEEE_MODE)
    yield
    with code.when(differs):
        _set_float_mode(code, mode)
