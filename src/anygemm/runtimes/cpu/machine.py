"""Generates the few operations that the thread pool needs and that LLVM has no portable instruction for.

They are a pause for spin loops, a coarse clock, and control of the floating-point mode.
"""

import contextlib
import platform
from collections.abc import Iterator

from llvmlite import ir

from anygemm.generators.cpu.ir.code import I32, I64, VOID, Code, Operand, Value

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
# _IEEE_MODE is the value of the floating-point control register (MXCSR on x86, FPCR on Arm) that rounds to nearest,
# keeps subnormals and traps nothing. _STATUS_BITS are the register's exception flags, which are no part of the mode.
_IEEE_MODE, _STATUS_BITS = (0x1F80, 0x3F) if _IS_X86 else (0, 0)


def pause(code: Code) -> None:
    """Generates a short delay for the body of a spin loop."""
    if _IS_X86:
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    elif _IS_ARM:
        code.intrinsic("llvm.aarch64.isb", VOID, code.constant(15, I32))  # 15 is the option SY, a full barrier


def _arm_register(code: Code, name: str) -> Value:
    return Value(code, code.builder.asm(ir.FunctionType(I64, []), f"mrs $0, {name}", "=r", [], True))


def tick(code: Code) -> Value:
    """Generates a read of a clock whose value changes about ten times a second."""
    if _IS_ARM:
        return _arm_register(code, "cntvct_el0") // (_arm_register(code, "cntfrq_el0") // 10 + 1)
    return code.intrinsic("llvm.readcyclecounter", I64) >> 28  # 2^28 cycles take 0.1 s at 2.7 GHz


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
    """Runs the code generated in the block in IEEE's default floating-point mode, and then restores the thread's mode.

    A thread may be set to flush subnormals or to round another way, and inherits that from the thread that started it.
    """
    mode = _float_mode(code)
    differs = (mode & ~_STATUS_BITS).differs(_IEEE_MODE)
    with code.when(differs):
        _set_float_mode(code, _IEEE_MODE)
    yield
    with code.when(differs):
        _set_float_mode(code, mode)
