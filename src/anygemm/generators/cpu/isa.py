"""This module lists the instruction sets that code is generated for, and describes a CPU to the kernel families."""

from dataclasses import dataclass, field, replace

from anygemm.generators.family import Device


@dataclass(frozen=True)
class InstructionSet:
    """The CPU features that generated code may use, and the vector registers that they provide."""

    name: str  # the name that users give in ANYGEMM_CPU_ISA
    features: tuple[str, ...] = field(repr=False)  # LLVM's names of the features
    vector_bytes: int = field(repr=False)  # the bytes in a vector register
    registers: int = field(repr=False)  # the number of vector registers

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.has("neon")

    @property
    def has_float16(self) -> bool:
        """Whether an instruction converts between float16 and float32."""
        return self.has("f16c") or self.has("neon")

    @property
    def has_masks(self) -> bool:
        """Whether a masked load or store of part of a vector costs no more than that of a whole vector."""
        return self.has("avx512bw")


GENERIC = InstructionSet("generic", (), 16, 16)
AVX2 = InstructionSet("avx2", ("avx2", "fma", "f16c"), 32, 16)
AVX512 = InstructionSet("avx512", (*AVX2.features, "avx512f", "avx512vl", "avx512bw", "avx512dq"), 64, 32)
AVX512_VNNI = InstructionSet("avx512_vnni", (*AVX512.features, "avx512vnni"), 64, 32)
AVX512_BF16 = InstructionSet("avx512_bf16", (*AVX512_VNNI.features, "avx512bf16"), 64, 32)
AMX = InstructionSet("amx", (*AVX512_BF16.features, "amx-tile", "amx-int8", "amx-bf16"), 64, 32)
NEON = InstructionSet("neon", ("neon",), 16, 32)
NEON_DOT = InstructionSet("neon_dot", ("neon", "dotprod"), 16, 32)

# The order matters: each x86 set includes the x86 sets before it, and each Arm set the Arm sets before it.
INSTRUCTION_SETS = {isa.name: isa for isa in (GENERIC, AVX2, AVX512, AVX512_VNNI, AVX512_BF16, AMX, NEON, NEON_DOT)}


@dataclass(frozen=True, kw_only=True)
class CpuDevice(Device):
    """A CPU, as the kernel families see it. Its `architecture` is a key of `INSTRUCTION_SETS`."""

    level2_bytes: int  # one core's share of L2
    bandwidth: float = 30e9  # about the bytes per second that one core gets, as all CPU estimates are for one core
    transaction_bytes: int = 64  # a cache line
    launch_seconds: float = 25e-6  # the time for Python to run one step of a plan, and for the threads to wake
    # Whether the CPU has AVX-512's population count. No instruction set includes it, because some CPUs have it without
    # the bfloat16 instructions, and others have those without it.
    has_population_count: bool = False

    @property
    def isa(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.architecture]

    @property
    def bit_counting_isa(self) -> InstructionSet:
        """The instruction set for the routines that count bits."""
        if not (self.has_population_count and self.isa.has("avx512f")):
            return self.isa
        return replace(self.isa, features=(*self.isa.features, "avx512vpopcntdq"))

    @property
    def has_quick_int16(self) -> bool:
        return self.isa.has("avx2")  # vpmaddwd multiplies two pairs of int16 in each 32-bit lane
