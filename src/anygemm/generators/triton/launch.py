"""A `TritonLaunch` is what the generator hands to `runtimes.triton`: a kernel's source and its typed arguments."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from anygemm.generators.gpu import Pointer, Scalar
from anygemm.support.dtypes import DType


@dataclass(frozen=True)
class Integer:
    """An integer argument, whose value is fixed for the launch but is not compiled into the kernel."""

    value: int
    dtype: DType
    multiple: int = 1  # the compiler may assume that this divides the value


@dataclass(frozen=True)
class Elements:
    """A pointer to elements of `dtype`."""

    base: Pointer
    dtype: DType
    alignment: int  # of the address, in bytes


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor of a batch of row-major matrices, which TMA copies in blocks. Reads out of bounds give 0."""

    base: Pointer
    dtype: DType
    shape: tuple[int, ...]
    steps: tuple[int, ...]  # the strides, in elements
    block: tuple[int, ...]  # the shape of one copy


TritonArgument: TypeAlias = Integer | Elements | Descriptor | Scalar


@dataclass(frozen=True, kw_only=True)
class TritonLaunch:
    is_triton: ClassVar[bool] = True  # lets `runtimes.registry` recognise the class without importing it

    summary: str
    source: str  # a whole Python module
    entry: str  # the kernel's name in that module
    programs: int  # the size of the grid, which has one dimension
    arguments: tuple[TritonArgument, ...]
    warps: int
    stages: int
    # Programmatic dependent launch: the kernel may start before the previous one ends, and waits for that one itself.
    starts_early: bool
