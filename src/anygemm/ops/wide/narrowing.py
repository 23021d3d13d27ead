"""Speeds up a CPU's product of 32- or 64-bit integers whose values turn out to be small.

Each call first scans A and B for the range of their values. It then runs the quickest product that is exact for that
range, which may multiply in int8 or int16, and may sum in int32, float32 or float64. A product is planned when its
range is first met.

The scan encodes an element x as 2x, or as -2x - 1 if x is negative, and ORs together all those of one operand. That
word is called the operand's `bits` here. Its lowest bit says whether any element is negative.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from anygemm.core import rewrite
from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.registry import host_kernels
from anygemm.ops.wide import special_values
from anygemm.planning.choice import Choice, candidates
from anygemm.planning.program import Program
from anygemm.planning.steps import Compute, Loop, Turn
from anygemm.runtimes.runtime import Address
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, FLOAT64, INT32, DType
from anygemm.support.fork_safety import preparing

_SCAN_BYTE_SECONDS = 0.06e-9  # one core's time to scan a byte; empirical
# A scan may find that nothing can be narrowed, so it is made only for a product that takes this many times as long.
_LEAST_SCANS = 12
# For each type of accumulator, the magnitude up to which it holds every integer.
_EXACT_SUMS = {INT32: 2**31 - 1, FLOAT32: 2**24, FLOAT64: 2**53}


def emit(program: Program, problem: Problem, direct: Choice) -> None:
    """Adds any product that the device can take as it stands. `direct` is the kernel to use unless it is narrowed."""
    if special_values.applies(program, problem):
        return special_values.emit(program, problem, direct)
    if not _repays_a_scan(program, problem, direct):
        return program.emit(problem, direct)
    runtime, ranges = program.runtime, program.workspace.matrix(dtypes.UINT64, (1, 1, 1, 2))
    # An unsigned operand as wide as the accumulator is read as signed. The sums wrap, so they are unchanged, and a
    # value just under the type's maximum becomes a small negative number.
    signed = np.dtype(f"i{problem.accumulator.itemsize}")
    a, b = (_as_signed(each, signed) for each in (problem.a, problem.b))
    # Once an operand's bits reach this, nothing is narrowed, so the scan may stop. For 32-bit sums that is where the
    # values outgrow int16. For 64-bit sums it is where K of them could add up to 2**53, which is float64's limit.
    too_wide = 2**16 if signed == INT32 else 2**54 // problem.k
    assert isinstance(runtime.device, CpuDevice)
    scan = Compute(runtime, host_kernels().ranging(runtime.device, a, b, ranges, too_wide))
    start = program.branch()

    @functools.cache
    @preparing
    def planned(a_fits: DType | None, b_fits: DType | None, sum_types: tuple[DType, ...]) -> Program:
        """Plans the quickest product for operands that fit these types, and sums that fit each of `sum_types`."""
        known = replace(problem, a=replace(a, fits=a_fits), b=replace(b, fits=b_fits))
        options = [rewrite.summed_in(known, dtype) for dtype in sum_types]
        routes = [(problem, direct), *((each, candidates(each, runtime.device)[0]) for each in options)]
        part, choice = min(routes, key=lambda route: route[1].estimate)
        (body := start.branch()).emit(part, choice)
        assert not body.workspace.sizes
        return body

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        """Yields the scan, reads what the scan found once it has run, and then yields the product that suits."""
        found = host_array(addresses[ranges.slot], View.of(ranges), None).reshape(2)
        found[:] = 0
        yield [scan], addresses
        a_bits, b_bits = found.tolist()
        if max(a_bits, b_bits) >= too_wide:
            yield [planned(None, None, ())], addresses
            return
        largest = problem.k * _largest(a_bits) * _largest(b_bits)
        exact = [dtype for dtype, most in _EXACT_SUMS.items() if largest <= most or dtype == signed]
        yield [planned(_narrowest(a_bits), _narrowest(b_bits), tuple(exact))], addresses

    (plain := start.branch()).emit(problem, direct)
    loop = Loop("in a narrower type, if the values allow that; else:", [[scan, *plain.steps]], turns, plain.steps)
    program.add_steps([loop], plain)


def _repays_a_scan(program: Program, problem: Problem, direct: Choice) -> bool:
    """Whether the problem is a CPU's product of wide integers, and is slow enough to be worth a scan."""
    a, b, accumulator = problem.a, problem.b, problem.accumulator
    if not program.runtime.device.is_host or program.options.kernel or not dtypes.is_exact(accumulator):
        return False
    is_wide = accumulator.itemsize == 8 or max(a.dtype.itemsize, b.dtype.itemsize) == 4
    if not (is_wide and problem.k and b.is_strided) or problem.is_scattered or problem.algebra:
        return False
    scan = program.runtime.device.launch_seconds + _SCAN_BYTE_SECONDS * (a.byte_count + b.byte_count)
    return direct.estimate > _LEAST_SCANS * scan


def _as_signed(matrix: Matrix, signed: DType) -> Matrix:
    is_as_wide = matrix.dtype.itemsize == signed.itemsize
    return replace(matrix, dtype=signed.newbyteorder(matrix.dtype.byteorder)) if is_as_wide else matrix


def _largest(bits: int) -> int:
    """An upper bound on the magnitude of an operand's elements, given the bits that the scan found."""
    return (bits + 1) // 2


def _narrowest(bits: int) -> DType | None:
    """The narrowest of int8, uint8 and int16 that holds an operand with these bits, or None if none does."""
    if bits < 2**8:
        return dtypes.INT8
    return dtypes.UINT8 if bits < 2**9 and bits % 2 == 0 else dtypes.INT16 if bits < 2**16 else None
