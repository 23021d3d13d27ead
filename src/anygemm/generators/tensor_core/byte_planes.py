"""The launches that cut wide numbers into planes of bytes, and join the planes' sums: `cuda/cut.cu` and `join.cu`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygemm.core.byte_planes import FILL, RECIPROCAL_BITS, Plane, PlaneScheme
from anygemm.core.matrix import Matrix
from anygemm.core.problem import MARKED_SIDE
from anygemm.generators.gpu import Argument, CudaDevice, GpuLaunch
from anygemm.generators.tensor_core.results import access_bytes
from anygemm.generators.tensor_core.source import Parameters, assemble, divisor, ints, read, view
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div, round_up

LINES, DEPTH = 32, 128  # planes are padded to multiples of these
_THREADS = 256
_TYPICAL_MAGNITUDE = 32  # of an element as large as its line's root mean square
# A float sum stands if |a| @ |b| is at least this share of the lines' norms. Its error then compares with DGEMM's.
_LEAST_OVERLAP = 1 / 8


class CutOperand(NamedTuple):
    source: Matrix  # lines by K, with each matrix of the batch once or else just one
    planes: Matrix  # matrices by planes by lines by K
    squares: Matrix | None  # of floats: a row for each matrix


def _packed(values: Sequence[int]) -> tuple[Argument, ...]:
    """Bytes as words, filled out with zeros."""
    return tuple(np.frombuffer(bytes(values).ljust(round_up(len(values), 4), b"\0"), "<u4"))


def _limit(scheme: PlaneScheme) -> int:
    """The high word of what a scaled line's squares may add up to."""
    return int(np.float64(FILL * scheme.span).view(np.int64) >> 32)


def _squares_view(operand: CutOperand) -> Argument:
    squares = operand.squares or operand.planes
    return view(Matrix(squares.slot, squares.dtype, squares.shape, (squares.strides[2], 0, 0, squares.strides[3])))


def plane_argument(plane: Plane, whole: DType) -> tuple[Argument, ...]:
    weights = plane.weights(whole.itemsize)
    flipped = 128 * sum(weights[whole.itemsize - 1 :: whole.itemsize]) * (whole.kind == "i")
    start = np.float32(2**23 + (-(2**23) - flipped) % plane.modulus).view(np.uint32)
    return _packed(weights), start, np.uint32(plane.modulus), np.float32(1 / plane.modulus)


def cutting(device: CudaDevice, scheme: PlaneScheme, name: str, operand: CutOperand, table: Matrix | None) -> GpuLaunch:
    """`table` is a row that receives each plane's modulus and reciprocal, and then zeros."""
    source, planes, _ = operand
    (*_, count, k), whole = source.shape, scheme.read_as(source.dtype)
    lines = min(LINES, 256 // source.dtype.itemsize)
    steps, bands = planes.shape[3] // DEPTH, planes.shape[2] // lines
    line_stride, k_stride = map(abs, source.strides[2:])
    parameters: Parameters = {
        "Item": dtypes.UINT8 if source.dtype == dtypes.BOOL else source.dtype,
        "Whole": whole,
        "LINES": lines,
        "PLANES": len(scheme.planes),
        "MAGNITUDES": scheme.magnitude_planes,
    }
    job = (
        *(view(source), view(planes), _squares_view(operand)),
        *(*ints(count, k), divisor(steps), divisor(bands), divisor(source.shape[1])),
        *ints(not 0 < line_stride < k_stride, source.conjugate, _limit(scheme) * bool(scheme.checks)),
        np.float64(_TYPICAL_MAGNITUDE * (scheme.parts * k) ** 0.5),
        tuple(plane_argument(plane, whole) for plane in scheme.planes),
        view(table or planes),
        *ints(table.shape[3] if table else 0),
        tuple(ints(plane.modulus, round(2**RECIPROCAL_BITS / plane.modulus)) for plane in scheme.planes),
    )
    return GpuLaunch(
        summary=f"cut {name} into {planes.shape[1]} planes of bytes",
        source=assemble(parameters, read("scales.cuh"), read("cut.cu")),
        entry="slice",
        grid=(planes.shape[0] * bands * steps, 1, 1),
        block=(_THREADS, 1, 1),
        arguments=(job,),
        starts_early=device.capability >= 90,
    )


def joining(
    device: CudaDevice,
    scheme: PlaneScheme,
    factors: tuple[CutOperand, CutOperand],
    residues: Matrix,
    out: Matrix,
    checks: Matrix | None,
    marks: Matrix | None,
) -> GpuLaunch:
    """Stores the sums. For floats, it also marks the squares of the result in which one fails its check."""
    (outer, inner, m, n), span = out.shape, scheme.span
    byte_count = 15 if checks else max(out.dtype.itemsize, 4)
    count = outer * inner * m * ceil_div(n, 4)

    def by_byte(weights: list[int], length: int) -> Argument:
        return tuple(_packed([weight >> 8 * byte & 255 for weight in weights]) for byte in range(length))

    least_check = round(_LEAST_OVERLAP * _TYPICAL_MAGNITUDE**2 * scheme.parts * factors[0].source.shape[3])
    job = (
        *(view(residues), view(checks or out), *map(_squares_view, factors), view(out), view(marks or out)),
        *ints(n, count, _limit(scheme) * bool(checks), least_check),
        *(divisor(ceil_div(n, 4)), divisor(m), divisor(inner)),
        tuple(np.int64((span >> 8 * byte) % 2**40) for byte in range(0, byte_count, 5)),
        tuple(
            (by_byte([round(weight / span * 2**16) for weight in weights], 2), by_byte(weights, byte_count))
            for weights in map(scheme.joining_weights, range(scheme.parts))
        ),
    )
    parameters: Parameters = {
        "Out": out.dtype,
        "STORE_BYTES": access_bytes(out),
        "PLANES": len(scheme.planes),
        "CHECKS": scheme.checks,
        "BYTES": byte_count,
        "MARKED_SIDE": MARKED_SIDE,
    }
    return GpuLaunch(
        summary="join the residues" + ", and mark the sums in doubt" * bool(checks),
        source=assemble(parameters, read("scales.cuh"), read("join.cu")),
        entry="join",
        grid=(ceil_div(count, _THREADS), 1, 1),
        block=(_THREADS, 1, 1),
        arguments=(job,),
        starts_early=device.capability >= 90,
    )
