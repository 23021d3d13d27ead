"""This module is the interface between the planner and the kernel generators.

A *family* is one design of kernel with parameters, such as its tile sizes. A *configuration* gives each parameter a
value. To choose a kernel for a problem, the planner calls these methods of each `Family` that the device has:

    refusal     says whether the family can take the problem at all
    configs     lists the configurations that are worth considering
    estimate    predicts the time of each of them

It then calls `emit` for the best configuration, and gives the launches to the device's runtime to compile and run.
"""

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
    """A device's capabilities, as plain data. Each kind of device has a subclass with what its generators need."""

    kind: str  # "cpu", "cuda", "opencl", "webgpu" or "rocm"
    index: int = 0  # the device's number among those of its kind, as in "cuda:0"
    name: str  # the name that the maker gives the device
    architecture: str  # the target for which code is generated, such as "avx512" or "sm_90"
    cores: int  # the number of CPU cores, or of a GPU's multiprocessors (SMs)
    bandwidth: float  # the bytes per second that a launch can move to or from memory
    transaction_bytes: int  # the fewest bytes that one access to memory moves
    launch_seconds: float  # the time that one more launch costs, however little it does
    has_float64: bool = True
    has_int64: bool = True

    @property
    def is_host(self) -> bool:
        """Whether the device is the CPU, whose memory Python can read."""
        return self.kind == "cpu"

    @property
    def has_quick_int16(self) -> bool:
        """Whether the device multiplies int16 faster than float32."""
        return False

    @property
    def has_quick_int8(self) -> bool:
        """Whether int8 products are so fast that a few dozen of them can beat one product of a wide type."""
        return False

    @property
    def has_quick_common_bits(self) -> bool:
        """Whether the device counts the bits that two rows share much faster than those in which they differ."""
        return False

    @property
    def lacking(self) -> list[DType]:
        """The 64-bit types that the device cannot compute in."""
        reals, integers = [dtypes.FLOAT64, dtypes.COMPLEX128], [dtypes.INT64, dtypes.UINT64]
        return reals * (not self.has_float64) + integers * (not self.has_int64)

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


class Launch(Protocol):
    """One launch of a kernel, as the planner sees it.

    A launch has other attributes too, which concern only the family that emits it and the runtime that loads it.
    """

    @property
    def summary(self) -> str:
        """One line for `str(plan)`."""

    @property
    def source(self) -> str:
        """The generated code."""


@dataclass
class Workspace:
    """The sizes of a plan's scratch buffers, which take consecutive slots from `first_slot` on.

    The buffers keep nothing from one call to the next. They start uninitialised, and on a GPU are aligned to 256 bytes.
    """

    first_slot: int
    sizes: list[int] = field(default_factory=list)  # the bytes in each buffer

    @property
    def next_slot(self) -> int:
        return self.first_slot + len(self.sizes)

    def reserve(self, byte_count: int) -> int:
        """Adds a buffer and returns its slot."""
        self.sizes.append(byte_count)
        return self.next_slot - 1

    def matrix(self, dtype: DType, shape: tuple[int, int, int, int], pitch: int = 1) -> Matrix:
        """Adds a buffer for `Matrix.dense` of these arguments, and returns that matrix."""
        layout = Matrix.dense(0, dtype, shape, pitch)
        return replace(layout, slot=self.reserve(round_up(layout.span[1], pitch)))

    def room_for(self, source: Matrix, dtype: DType) -> Matrix:
        """Adds a buffer for a row-major copy of `source`, and returns its matrix. Rows are padded to whole cache lines.

        A batch axis along which `source` is broadcast has length 1 in the copy.
        """
        outer, inner, *_ = source.distinct().shape
        return self.matrix(dtype, (outer, inner, *source.shape[2:]), pitch=64)


@dataclass(frozen=True)
class NoConfig:
    """The configuration of a kernel that has no parameters."""


ConfigT = TypeVar("ConfigT")


class Family(ABC, Generic[ConfigT]):
    """One design of kernel, with parameters. An instance generates kernels for one device.

    A configuration is a frozen dataclass of ints and bools. Together with the family's name, it prints as a kernel's
    name such as `cuda.wgmma:tile_m=128:tile_n=256`. Users can pass such a name as `kernel=`, so `completed` and
    `config_refusal` must cope with any values at all.
    """

    name: str  # such as "cuda.wgmma"
    idea: str  # one line that tells users how the kernel works
    config_type: type[ConfigT]
    features: Set[Feature] = frozenset()  # the features that the family implements
    automatic = True  # whether the family may be chosen when the caller names no kernel
    runs_along_batch = False  # whether the kernel reads and writes neighbouring matrices of the batch together
    # The family's position, from 0, on the device's *ladder*: a series of kernels for teaching, each of which improves
    # on the one before. See docs/guides/ladder.md.
    rung: int | None = None

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self.idea}>"

    @final
    def refusal(self, problem: Problem) -> str | None:
        """Returns the reason why the family cannot take the problem, or None if it can."""
        lacking = [feature.value for feature in problem.features if feature not in self.features]
        return f"it does not take {' or '.join(lacking)}" if lacking else self.limitation(problem)

    def limitation(self, problem: Problem) -> str | None:
        """Returns the reason why the family cannot take the problem's types, sizes or layouts, or None if it can.

        `refusal` calls this only for a problem whose features the family implements.
        """
        return None

    def config_refusal(self, problem: Problem, config: ConfigT) -> str | None:
        """Returns the reason why a configuration cannot run the problem, or None if it can.

        The configuration was typed by a user or read from a tuning file. The problem is one that the family takes.
        """
        return None

    def completed(self, problem: Problem, config: ConfigT, named: Set[str]) -> ConfigT:
        """Returns `config`, with its other parameters adjusted to suit those that a user has `named`."""
        return config

    def is_default(self, problem: Problem, config: ConfigT) -> bool:
        """Whether the configuration competes on its estimate for this problem.

        If not, it ranks after every kernel that does, however low its estimate. It can still be named or tuned.
        """
        return True

    @abstractmethod
    def configs(self, problem: Problem) -> Iterable[ConfigT]:
        """Returns the configurations to consider for a problem that the family takes: at least one, and all valid."""

    @abstractmethod
    def estimate(self, problem: Problem, config: ConfigT) -> float:
        """Returns the expected seconds for all the launches. It must be comparable with other families' estimates."""

    @abstractmethod
    def emit(self, problem: Problem, config: ConfigT, workspace: Workspace) -> Sequence[Launch]:
        """Returns the launches that compute the problem, in order. Reserves any scratch buffers in `workspace`."""
