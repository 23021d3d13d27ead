"""What the Triton generator tells `runtimes.triton`: a kernel's source, and a typed value for each parameter."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from anygemm.generators.gpu import Pointer, Scalar
from anygemm.support.dtypes import DType


@dataclass(frozen=True)
class Integer:
    value: int
    dtype: DType
    multiple: int = 1  # the compiler may assume that this divides the value


@dataclass(frozen=True)
class Elements:
    """A typed pointer."""

    base: Pointer
    dtype: DType
    alignment: int


@dataclass(frozen=True)
class Descriptor:
    """Row-major matrices that the tensor memory accelerator moves in blocks. Reads out of bounds give 0."""

    base: Pointer
    dtype: DType
    shape: tuple[int, ...]
    steps: tuple[int, ...]  # in elements
    block: tuple[int, ...]


TritonArgument: TypeAlias = Integer | Elements | Descriptor | Scalar


@dataclass(frozen=True, kw_only=True)
class TritonLaunch:
    is_triton: ClassVar[bool] = True

    summary: str
    source: str  # a whole Python module
    entry: str
    programs: int
    arguments: tuple[TritonArgument, ...]
    warps: int
    stages: int
    starts_early: bool  # may start before the launch ahead of it ends; it waits for that one itself
