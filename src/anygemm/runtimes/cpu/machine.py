"""Generates the few operations that the thread pool needs and that LLVM has no portable instruction for.

They are a pause for spin loops, a coarse clock, and control of the floating-point mode.
"""

import contextlib
import platform
from collections.abc import Iterator

from llvmlite import ir

from anygemm.generators.cpu.ir.code import I32, I64, VOID, Code, Operand, Value

_HOST = {"x86_64": "x86", "amd64": "x86", "aarch64": "arm", "arm64": "arm"}.get(platform.machine().lower())
# The value of x86's MXCSR that rounds to nearest, keeps subnormals and traps nothing, and then that register's
# exception flags, which are no part of the mode. For Arm's FPCR both are 0.
_X86_IEEE_MODE = 0x1F80, 0x3F


def _architecture(code: Code) -> str | None:
    """Returns "x86" or "arm", or None for any other. Code that uses no optional feature is for the host's."""
    return ("arm" if code.isa.has("neon") else "x86") if code.isa.features else _HOST


def pause(code: Code) -> None:
    """Generates a short delay for the body of a spin loop."""
    if _architecture(code) == "x86":
        code.intrinsic("llvm.x86.sse2.pause", VOID)
    elif _architecture(code) == "arm":
        code.intrinsic("llvm.aarch64.isb", VOID, code.constant(15, I32))  # 15 is the option SY, a full barrier


def _arm_register(code: Code, name: str) -> Value:
    return Value(code, code.builder.asm(ir.FunctionType(I64, []), f"mrs $0, {name}", "=r", [], True))


def tick(code: Code) -> Value:
    """Generates a read of a clock whose value changes about ten times a second."""
    if _architecture(code) == "arm":
        return _arm_register(code, "cntvct_el0") // (_arm_register(code, "cntfrq_el0") // 10 + 1)
    return code.intrinsic("llvm.readcyclecounter", I64) >> 28  # 2^28 cycles take 0.1 s at 2.7 GHz


def _float_mode(code: Code) -> Value:
    if _architecture(code) != "x86":
        return code.intrinsic("llvm.aarch64.get.fpcr", I64) if _architecture(code) == "arm" else code.integer(0)
    word = code.reserve(I32)
    code.intrinsic("llvm.x86.sse.stmxcsr", VOID, word)
    return word.load(I32).resized(I64)


def _set_float_mode(code: Code, mode: Operand) -> None:
    if _architecture(code) == "x86":
        word = code.reserve(I64)
        word.store(mode)
        code.intrinsic("llvm.x86.sse.ldmxcsr", VOID, word)
    elif _architecture(code) == "arm":
        code.intrinsic("llvm.aarch64.set.fpcr", VOID, code.integer(mode))


@contextlib.contextmanager
def ieee_mode(code: Code) -> Iterator[None]:
    """Runs the code generated in the block in IEEE's default floating-point mode, and then restores the thread's mode.

    A thread may be set to flush subnormals or to round another way, and inherits that from the thread that started it.
    """
    mode, (ieee, status_bits) = _float_mode(code), _X86_IEEE_MODE if _architecture(code) == "x86" else (0, 0)
    differs = (mode & ~status_bits).differs(ieee)
    with code.when(differs):
        _set_float_mode(code, ieee)
    yield
    with code.when(differs):
        _set_float_mode(code, mode)
