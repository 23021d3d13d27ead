"""Builds the launches around a product of wide numbers that runs on the int8 tensor cores.

`cuda/cut.cu` cuts each operand into *planes*: matrices of bytes that hold one digit of each element, or its residue
modulo a small number. `cuda/join.cu` rebuilds the sums from the products of the residues. `core/byte_planes.py` has the
arithmetic, and `ops/wide/byte_planes.py` puts the launches in order.

A *line* is a row of A or a column of B. The *span* is the product of the moduli.
"""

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

LINES, DEPTH = 32, 128  # a plane's lines and its K are padded to multiples of these, which are cut.cu's largest tile
_THREADS = 256  # in a thread block; it must equal THREADS in both kernels
# Float sums are checked against a product of the elements' magnitudes, scaled to bytes. This is the byte for an element
# as large as its line's root mean square.
_TYPICAL_MAGNITUDE = 32
# A float sum is accepted if |a| @ |b| is at least this share of the product of the two lines' norms. Its error is then
# comparable with DGEMM's.
_LEAST_OVERLAP = 1 / 8


class CutOperand(NamedTuple):
    """An operand, and the workspace matrices that are made from it."""

    source: Matrix  # lines by K, with either every matrix of the batch or the one matrix that the batch shares
    planes: Matrix  # the four axes are matrix, plane, line and K
    squares: Matrix | None  # for floats only: each line's sum of squares, with one row for each matrix


def _packed(values: Sequence[int]) -> tuple[Argument, ...]:
    """Packs bytes into 32-bit words, padding the last with zeros."""
    return tuple(np.frombuffer(bytes(values).ljust(round_up(len(values), 4), b"\0"), "<u4"))


def _limit(scheme: PlaneScheme) -> int:
    """Returns the limit on a scaled line's sum of squares, as the high 32 bits of a float64.

    By the Cauchy-Schwarz inequality, the same limit then holds for the dot product of two lines.
    """
    return int(np.float64(FILL * scheme.span).view(np.int64) >> 32)


def _squares_view(operand: CutOperand) -> Argument:
    """Returns a `View` of the sums of squares whose outer axis counts the matrices. Integers get a placeholder."""
    squares = operand.squares or operand.planes
    return view(Matrix(squares.slot, squares.dtype, squares.shape, (squares.strides[2], 0, 0, squares.strides[3])))


def plane_argument(plane: Plane, whole: DType) -> tuple[Argument, ...]:
    """Returns cut.cu's `Plane` struct, for elements that are read as the integer type `whole`."""
    weights = plane.weights(whole.itemsize)
    # The kernel flips the sign bit of a signed number, which adds 128 to its top byte. `start` cancels that.
    flipped = 128 * sum(weights[whole.itemsize - 1 :: whole.itemsize]) * (whole.kind == "i")
    # The kernel adds the weighted bytes to the bits of this float32. From 2**23 to 2**24 that adds them to its value
    # too, so the float is then congruent to the element, modulo the plane's modulus.
    start = np.float32(2**23 + (-(2**23) - flipped) % plane.modulus).view(np.uint32)
    return _packed(weights), start, np.uint32(plane.modulus), np.float32(1 / plane.modulus)


def cutting(device: CudaDevice, scheme: PlaneScheme, name: str, operand: CutOperand, table: Matrix | None) -> GpuLaunch:
    """Builds the launch that cuts an operand into planes.

    If there is a `table`, the launch also fills that row with each plane's modulus and reciprocal, and then with zeros.
    """
    source, planes, _ = operand
    (*_, count, k), whole = source.shape, scheme.read_as(source.dtype)
    lines = min(LINES, 256 // source.dtype.itemsize)  # keeps the tile in shared memory to about 32 KiB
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
    """Builds the launch that joins the products of the residues into sums, and stores them in `out`.

    For floats, `checks` holds lower bounds on |a| @ |b|. Where a sum's bound is too small, the launch sets the entry of
    `marks` for that square of the result, so that a later launch computes the square again.
    """
    (outer, inner, m, n), span = out.shape, scheme.span
    byte_count = 15 if checks else max(out.dtype.itemsize, 4)  # the bytes of a sum; a float's has three limbs
    count = outer * inner * m * ceil_div(n, 4)

    def by_byte(weights: list[int], length: int) -> Argument:
        """Returns `length` packed arrays, of which the i-th holds byte i of every weight."""
        return tuple(_packed([weight >> 8 * byte & 255 for weight in weights]) for byte in range(length))

    least_check = round(_LEAST_OVERLAP * _TYPICAL_MAGNITUDE**2 * scheme.parts * factors[0].source.shape[3])
    job = (
        *(view(residues), view(checks or out), *map(_squares_view, factors), view(out), view(marks or out)),
        *ints(n, count, _limit(scheme) * bool(checks), least_check),
        *(divisor(ceil_div(n, 4)), divisor(m), divisor(inner)),
        tuple(np.int64((span >> 8 * byte) % 2**40) for byte in range(0, byte_count, 5)),  # the span, in 40-bit limbs
        tuple(
            # Each weight as a 16-bit fraction of the span, and then in full.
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
