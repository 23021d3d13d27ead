"""Lowers a CPU's product of wide integers to a look at their range, and then the quickest product that is exact."""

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
from anygemm.planning.choice import Choice, candidates
from anygemm.planning.program import Program
from anygemm.planning.steps import Compute, Loop, Turn
from anygemm.runtimes.runtime import Address
from anygemm.support import dtypes
from anygemm.support.dtypes import FLOAT32, FLOAT64, INT32, DType
from anygemm.support.fork_safety import preparing

_LOOK_BYTE_SECONDS = 0.06e-9  # one core's time for each byte that it looks at
_LEAST_LOOKS = 12  # a product must take as long as so many, since a look may be in vain
_EXACT_SUMS = {INT32: 2**31 - 1, FLOAT32: 2**24, FLOAT64: 2**53}


def emit(program: Program, problem: Problem, direct: Choice) -> None:
    """Adds any product that the device can take as it stands."""
    if not _repays_a_look(program, problem, direct):
        return program.emit(problem, direct)
    runtime, ranges = program.runtime, program.workspace.matrix(dtypes.UINT64, (1, 1, 1, 2))
    # Modulo the sums' type an operand as wide is the same if signed, and a small negative number is then small.
    signed = np.dtype(f"i{problem.accumulator.itemsize}")
    a, b = (_as_signed(each, signed) for each in (problem.a, problem.b))
    too_wide = 2**16 if signed == INT32 else 2**54 // problem.k  # for int16; for float64's sums
    assert isinstance(runtime.device, CpuDevice)
    look = Compute(runtime, host_kernels().ranging(runtime.device, a, b, ranges, too_wide))
    start = program.branch()

    @functools.cache
    @preparing
    def planned(a_fits: DType | None, b_fits: DType | None, sum_types: tuple[DType, ...]) -> Program:
        known = replace(problem, a=replace(a, fits=a_fits), b=replace(b, fits=b_fits))
        options = [rewrite.summed_in(known, dtype) for dtype in sum_types]
        routes = [(problem, direct), *((each, candidates(each, runtime.device)[0]) for each in options)]
        part, choice = min(routes, key=lambda route: route[1].estimate)
        (body := start.branch()).emit(part, choice)
        assert not body.workspace.sizes
        return body

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        found = host_array(addresses[ranges.slot], View.of(ranges), None).reshape(2)
        found[:] = 0
        yield [look], addresses
        a_bits, b_bits = found.tolist()
        if max(a_bits, b_bits) >= too_wide:
            yield [planned(None, None, ())], addresses
            return
        largest = problem.k * _largest(a_bits) * _largest(b_bits)
        exact = [dtype for dtype, most in _EXACT_SUMS.items() if largest <= most or dtype == signed]
        yield [planned(_narrowest(a_bits), _narrowest(b_bits), tuple(exact))], addresses

    (plain := start.branch()).emit(problem, direct)
    loop = Loop("in a narrower type, if the values allow that; else:", [[look, *plain.steps]], turns)
    program.add_steps([loop], plain)


def _repays_a_look(program: Program, problem: Problem, direct: Choice) -> bool:
    a, b, accumulator = problem.a, problem.b, problem.accumulator
    if not program.runtime.device.is_host or program.options.kernel or not dtypes.is_exact(accumulator):
        return False
    is_wide = accumulator.itemsize == 8 or max(a.dtype.itemsize, b.dtype.itemsize) == 4
    if not (is_wide and problem.k and b.is_strided) or problem.is_scattered:
        return False
    look = program.runtime.device.launch_seconds + _LOOK_BYTE_SECONDS * (a.byte_count + b.byte_count)
    return direct.estimate > _LEAST_LOOKS * look


def _as_signed(matrix: Matrix, signed: DType) -> Matrix:
    is_as_wide = matrix.dtype.itemsize == signed.itemsize
    return replace(matrix, dtype=signed.newbyteorder(matrix.dtype.byteorder)) if is_as_wide else matrix


def _largest(bits: int) -> int:
    """`bits` are as `ranging` gives them."""
    return (bits + 1) // 2


def _narrowest(bits: int) -> DType | None:
    if bits < 2**8:
        return dtypes.INT8
    return dtypes.UINT8 if bits < 2**9 and bits % 2 == 0 else dtypes.INT16 if bits < 2**16 else None
