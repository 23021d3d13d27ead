"""Describes the CPU that this process runs on."""

import contextlib
import ctypes
import os
import platform
import sys
from pathlib import Path

from anygemm.generators.cpu.isa import INSTRUCTION_SETS, CpuDevice, InstructionSet
from anygemm.runtimes.cpu.llvm import binding, entered
from anygemm.runtimes.cpu.threads import allowed_cores

# The system call that asks Linux for AMX: SYS_arch_prctl on x86-64, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
AMX_REQUEST = (158, 0x1023, 18)


def describe() -> CpuDevice:
    features = entered(host_features)
    return CpuDevice(
        kind="cpu",
        name=entered(_name),
        architecture=choose_isa(features, os.environ.get("ANYGEMM_CPU_ISA")).name,
        cores=allowed_cores(),
        level2_bytes=_level2_bytes(),
        has_population_count="avx512vpopcntdq" in features,
    )


def host_features() -> set[str]:
    """Returns LLVM's names of the features that both the CPU and the operating system support."""
    features = set()
    with contextlib.suppress(RuntimeError):  # LLVM cannot ask on every system
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    if platform.machine().lower() in ("aarch64", "arm64"):
        features.add("neon")
        if _has_arm_dot_product():
            features.add("dotprod")
    if "amx-tile" in features and not _may_use_amx():
        features.remove("amx-tile")
    return features


def choose_isa(features: set[str], ceiling: str | None) -> InstructionSet:
    """Returns the best instruction set that the features allow, but none better than the one named `ceiling`.

    A ceiling that belongs to another architecture is ignored.
    """
    if ceiling and ceiling not in INSTRUCTION_SETS:
        raise ValueError(f"ANYGEMM_CPU_ISA is {ceiling!r}; choose from {', '.join(INSTRUCTION_SETS)}")
    usable = [isa for isa in INSTRUCTION_SETS.values() if features.issuperset(isa.features)]
    limit = INSTRUCTION_SETS[ceiling] if ceiling else None
    return limit if limit in usable and limit else usable[-1]


def _has_arm_dot_product() -> bool:
    """Asks the operating system for Arm's dot-product instructions, which LLVM does not always report."""
    if sys.platform != "linux":
        return sys.platform == "darwin"  # every Arm Mac has it
    hardware_capabilities, dot_product = 16, 1 << 20  # AT_HWCAP and HWCAP_ASIMDDP
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(hardware_capabilities)) & dot_product)


def _may_use_amx() -> bool:
    """Asks for permission to use AMX's tile registers, and returns whether it was granted.

    Linux kills a process that uses them without having asked.
    """
    if sys.platform != "linux":
        return True
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0


def _name() -> str:
    core = binding.get_host_cpu_name()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({core})"
    return core


def _level2_bytes() -> int:
    """Returns one core's share of the L2 cache, or a guess where the system does not report its size."""
    with contextlib.suppress(OSError, ValueError):
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
        return min(max(kibibytes, 256), 2048) << 10  # an L2 of over 2 MiB is taken to be shared between cores
    return (1024 if sys.platform == "darwin" else 512) << 10
