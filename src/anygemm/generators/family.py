"""The interface between the planner and a kernel generator."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar, final

from anygemm.core.features import Feature
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import round_up


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device's capabilities, as data. Each kind of device extends it with what its generators read."""

    kind: str  # "cpu", "cuda", "opencl", "webgpu" or "rocm"
    index: int = 0
    name: str  # as its maker calls it
    architecture: str  # what code is generated for, such as "avx512" or "sm_90"
    cores: int  # CPU cores, or a GPU's multiprocessors
    bandwidth: float  # the bytes a second that a launch can move to or from memory
    transaction_bytes: int  # the least that one access to memory moves
    launch_seconds: float  # what one more launch costs, however little it does
    has_float64: bool = True
    has_int64: bool = True

    @property
    def is_host(self) -> bool:
        """Whether it is the CPU, whose memory Python can read."""
        return self.kind == "cpu"

    @property
    def has_quick_int16(self) -> bool:
        """Whether it multiplies int16 faster than float32."""
        return False

    @property
    def has_quick_int8(self) -> bool:
        """Whether its int8 products are so fast that a few dozen of them can beat one product of a wide type."""
        return False

    @property
    def lacking(self) -> list[DType]:
        """The 64-bit types that it cannot compute in."""
        reals, integers = [dtypes.FLOAT64, dtypes.COMPLEX128], [dtypes.INT64, dtypes.UINT64]
        return reals * (not self.has_float64) + integers * (not self.has_int64)

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


class Launch(Protocol):
    """One launch. The rest of it is between the family that emits it and the runtime that loads it."""

    @property
    def summary(self) -> str:
        """One line for `str(plan)`."""

    @property
    def source(self) -> str:
        """The generated code."""


@dataclass
class Workspace:
    """The scratch buffers of one plan. Each call gets them afresh: uninitialised, 256-byte aligned on a GPU."""

    first_slot: int
    sizes: list[int] = field(default_factory=list)

    @property
    def next_slot(self) -> int:
        return self.first_slot + len(self.sizes)

    def reserve(self, byte_count: int) -> int:
        """Adds a buffer and returns its slot."""
        self.sizes.append(byte_count)
        return self.next_slot - 1

    def matrix(self, dtype: DType, shape: tuple[int, int, int, int], pitch: int = 1) -> Matrix:
        """Adds a buffer that holds `Matrix.dense` of these arguments."""
        layout = Matrix.dense(0, dtype, shape, pitch)
        return replace(layout, slot=self.reserve(round_up(layout.span[1], pitch)))

    def room_for(self, source: Matrix, dtype: DType) -> Matrix:
        """Adds a buffer for a row-major copy of `source`, whose rows start on cache lines.

        A batch axis that `source` is broadcast along is not expanded.
        """
        outer, inner, *_ = source.distinct().shape
        return self.matrix(dtype, (outer, inner, *source.shape[2:]), pitch=64)


@dataclass(frozen=True)
class NoConfig:
    """The configuration of a kernel that has no parameters."""


ConfigT = TypeVar("ConfigT")


class Family(ABC, Generic[ConfigT]):
    """A kernel with parameters, made for one device.

    A configuration is a frozen dataclass of ints and bools. With the family's name it prints as
    `cuda.wgmma:tile_m=128:tile_n=256` and parses back, so any values at all may reach `config_refusal`.
    """

    name: str  # such as "cuda.wgmma"
    idea: str  # one line on how it works
    config_type: type[ConfigT]
    features: Set[Feature] = frozenset()  # those that it implements
    automatic = True  # whether it may be chosen when the caller names no kernel
    runs_along_batch = False  # whether it reads and writes neighbouring products together
    rung: int | None = None  # its place on the device's teaching ladder, from 0

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self.idea}>"

    @final
    def refusal(self, problem: Problem) -> str | None:
        """Why the family cannot take the problem, or None if it can."""
        lacking = [feature.value for feature in problem.features if feature not in self.features]
        return f"it does not take {' or '.join(lacking)}" if lacking else self.limitation(problem)

    def limitation(self, problem: Problem) -> str | None:
        """Why it cannot take the types, sizes or layouts of a problem whose features it implements, or None."""
        return None

    def config_refusal(self, problem: Problem, config: ConfigT) -> str | None:
        """Why a configuration that a user typed or stored cannot run a problem that the family takes, or None."""
        return None

    def completed(self, problem: Problem, config: ConfigT, named: Set[str]) -> ConfigT:
        """Fits the rest of a configuration to the parameters that a user has `named`, which may have any values."""
        return config

    def is_default(self, problem: Problem, config: ConfigT) -> bool:
        """Whether it may be chosen, for a problem that it can run, ahead of those that are slower."""
        return True

    @abstractmethod
    def configs(self, problem: Problem) -> Iterable[ConfigT]:
        """The configurations worth considering for a problem that the family takes: at least one, and all valid."""

    @abstractmethod
    def estimate(self, problem: Problem, config: ConfigT) -> float:
        """Expected seconds for all of its launches, comparable between the families of one device."""

    @abstractmethod
    def emit(self, problem: Problem, config: ConfigT, workspace: Workspace) -> Sequence[Launch]:
        """The launches that compute the problem, in order."""
