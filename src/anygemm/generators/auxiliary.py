"""The interface to a device's *auxiliary* kernels: those that are not products.

They prepare an operand for a product, or finish a reduction or a search. A module implements a protocol by having
its functions. Each function describes one launch, and runs nothing.
"""

from typing import Protocol, TypeVar

from anygemm.core.attention import AttentionProblem
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.family import Device, Launch
from anygemm.support.dtypes import DType

DeviceT = TypeVar("DeviceT", bound=Device, contravariant=True)


class AuxiliaryKernels(Protocol[DeviceT]):
    """The auxiliary kernels that the CPU and the GPUs all have."""

    def decoding(self, device: DeviceT, lines: Matrix, target: Matrix) -> Launch:
        """Writes quantised weights to `target` as floats. Each row of `lines` holds the weights of one output."""

    def gathering(self, device: DeviceT, source: Matrix, picks: Matrix, target: Matrix) -> Launch:
        """Copies column `picks[j]` of `source` to column j of `target`, or zeros if there is no such column.

        On a GPU, `picks` may have groups, and each row then takes the list of its own group.
        """

    def summarising(self, device: DeviceT, problem: Problem) -> Launch:
        """Stores the records of a reduced problem whose K is 0. `core/reduction.py` describes records."""

    def measuring(self, device: DeviceT, problem: Problem, metric: str) -> Launch:
        """Recomputes from its two rows each distance in `problem.out` that a product has marked as in doubt."""

    def selecting(
        self, device: DeviceT, problem: Problem, metric: str, best: Matrix, stored: DType, is_first: bool
    ) -> Launch:
        """Measures the candidates that the records in `problem.out` point to, and merges them into `best`.

        Each row of `best` is a sorted list of (measure, column) pairs, which starts empty if `is_first`. A measure
        need only be as exact as `stored`, the type in which its distance will be returned. On the CPU, the
        problem's operand, if it has one, is the flag `fractions` of `HostKernels.finding_repeats`.
        """

    def most_selected(self, device: DeviceT, depth: int, count: int) -> float:
        """The most columns among which one `selecting` launch may find `count` neighbours of `depth` elements."""


class RowKernels(Protocol[DeviceT]):
    """The kernel with which the CPU and CUDA move tokens to their experts and back."""

    def summing_rows(
        self, device: DeviceT, source: Matrix, picks: Matrix, weights: Matrix | None, target: Matrix
    ) -> Launch:
        """Stores in row i of `target` the sum over j of `weights[i, j] * source[picks[i, j]]`, in the order of j.

        The picks are int32, and are trusted. Without weights, each is 1. The target's rows must be contiguous.
        """


class HostKernels(AuxiliaryKernels[CpuDevice], RowKernels[CpuDevice], Protocol):
    """The CPU's auxiliary kernels, of which it has a few more."""

    def copying(self, source: Matrix, target: Matrix) -> Launch:
        """Copies a matrix, which may be in the panels of `pack`, to one with other strides."""

    def ranging(self, device: CpuDevice, a: Matrix, b: Matrix, found: Matrix, too_wide: int) -> Launch:
        """Finds how many bits the integers of A and of B need, and ORs them into the two words of `found`.

        An element x contributes the bits of 2x, or of -2x - 1 if it is negative. The launch may stop early once a word
        reaches `too_wide`.
        """

    def searching(self, device: CpuDevice, problem: Problem, metric: str, found: Matrix, indices: Matrix) -> Launch:
        """Does a whole search by measuring every pair. It stores the epilogue of the best measures in `found`."""

    def finding_repeats(
        self, device: CpuDevice, rows: Matrix, count: int, repeats: Matrix, fractions: Matrix
    ) -> Launch:
        """Sets a bool of `repeats` for each row. It is true only if `count` earlier rows are equal to that row.

        Also sets the int32 `fractions` to 1, if any element is not a whole number.
        """

    def attending(self, device: CpuDevice, problem: AttentionProblem) -> Launch:
        """Computes attention, a block at a time, without storing the scores."""
