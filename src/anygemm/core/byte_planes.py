"""This module has the arithmetic by which a product of wide numbers runs on the int8 tensor cores.

Each operand is cut into *planes*, which are matrices of bytes. An element's byte in a plane is a weighted sum of the
element's own bytes, modulo a number up to 256. There are two schemes:

- **Digits** serve integer sums of up to 32 bits. Each plane is one byte of the elements, and planes are multiplied in
  pairs, as in long multiplication. A pair is left out if its product lies wholly above the bits that are kept.
- **Residues** serve integers of any width, float64 and complex128. Each plane is the elements modulo one of several
  coprime moduli. A plane of A is multiplied only by the matching plane of B, and the Chinese remainder theorem then
  gives the exact sum.

Floats are first scaled and rounded to integers, with a scale for each row of A and each column of B. This is the Ozaki
scheme II (Ozaki, Uchino and Imamura, 2025). Complex numbers use moduli in which -1 has square roots. Putting such a
root in place of the imaginary unit turns a complex number into a plain residue, so each modulus gives two planes: one
for a root, and one for its negative.

`ops/wide/byte_planes.py` puts the launches in order, and `generators/tensor_core/byte_planes.py` builds them.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from anygemm.core.problem import Problem
from anygemm.epilogue.builder import Builder
from anygemm.epilogue.expression import Expression
from anygemm.support import dtypes
from anygemm.support.dtypes import INT32, INT64, DType

# The largest K of one product of planes. With a larger sum, the error in the quotient that `remainder` estimates could
# leave a remainder that does not fit a signed byte.
MOST_DEPTH = 1 << 15
# The largest magnitude of a sum, as a share of the product of the moduli. Signed sums could reach 0.5, but the kernel
# that joins the residues only estimates its quotient, and needs the margin.
FILL = 0.46
RECIPROCAL_BITS = 37  # a reciprocal is stored as 2^37 / modulus, which fits an int32 as every modulus exceeds 64
# For floats, the product of the moduli must reach 2 to this power. The error is then well under that of float64
# multiply-adds.
_FLOAT_BITS = 117


class Plane(NamedTuple):
    modulus: int
    unit: int = 0  # for complex numbers, the square root of -1 that stands in for the imaginary unit
    place: int | None = None  # for a digit, the byte of the element that the plane holds. None for a residue.

    def weights(self, byte_count: int) -> list[int]:
        """Returns the weight of each byte of an element: first for its real part, then for any imaginary part."""
        if self.place is not None:
            return [int(byte == self.place) for byte in range(byte_count)]
        factors = (1, self.unit) if self.unit else (1,)
        return [factor * 256**byte % self.modulus for factor in factors for byte in range(byte_count)]


class PlaneScheme(NamedTuple):
    """The planes into which both operands are cut, and the type of the sums that are rebuilt from their products."""

    planes: tuple[Plane, ...]
    accumulator: DType

    @property
    def has_digits(self) -> bool:
        return self.planes[0].place is not None

    @property
    def parts(self) -> int:
        """The number of real numbers in a sum."""
        return 2 if self.accumulator.kind == "c" else 1

    @property
    def checks(self) -> int:
        """The number of accuracy checks for each sum: none for integers, and one for each part of a float.

        A float sum is accepted only if a lower bound on |a| @ |b| shows that rounding the elements lost little.
        """
        return 0 if dtypes.is_exact(self.accumulator) else self.parts

    @property
    def magnitude_planes(self) -> int:
        """The number of extra planes, which hold the elements' magnitudes for the checks.

        Real floats have one. Complex numbers have three: the real parts, the imaginary parts, and the real parts again.
        """
        return max(2 * self.checks - 1, 0)

    @property
    def products(self) -> int:
        """The cost of the scheme, as a number of int8 products of the problem's own size."""
        return math.comb(len(self.planes) + 1, 2) if self.has_digits else len(self.planes) + self.checks**2

    @property
    def span(self) -> int:
        """The product of the distinct moduli. The residues determine a sum modulo this number."""
        return math.prod({plane.modulus for plane in self.planes})

    def read_as(self, dtype: DType) -> DType:
        """Returns the integer type to which an operand of this type is converted before it is cut into planes."""
        if self.accumulator.itemsize == 8 and dtypes.native(dtype) == dtypes.UINT32:
            return dtypes.UINT32
        return INT64 if dtype.itemsize >= 8 else INT32

    def joining_weights(self, part: int) -> list[int]:
        """Returns each plane's weight in the Chinese remainder theorem, for the real part (0) or the imaginary (1).

        That part of a sum is the dot product of the sum's residues with these weights, modulo `span`.
        """
        weights = []
        for modulus, unit, _ in self.planes:
            others = self.span // modulus
            weights.append(others * pow(others * self.parts * (unit if part else 1), -1, modulus))
        return weights


def scheme_for(problem: Problem) -> PlaneScheme | None:
    """Returns the scheme that needs the fewest int8 products, or None if no scheme suits the types and the precision.

    The scheme is valid for a K of up to MOST_DEPTH. A longer K must be cut.
    """
    a, b, accumulator = dtypes.native(problem.a.dtype), dtypes.native(problem.b.dtype), problem.accumulator
    if problem.algebra:
        return None
    if not dtypes.is_exact(accumulator):
        is_double = a == b == accumulator and dtypes.part_of(accumulator) == dtypes.FLOAT64
        return residues_spanning(2**_FLOAT_BITS, accumulator) if is_double and problem.precision == "split" else None
    largest = min(problem.k, MOST_DEPTH) * _largest(a, accumulator) * _largest(b, accumulator)
    options = [residues_spanning(largest / FILL, accumulator)]
    if accumulator.itemsize == 4:
        kept = min(problem.out.dtype.itemsize, 4) if problem.epilogue.is_plain else 4
        options.insert(0, PlaneScheme(tuple(Plane(256, place=place) for place in range(kept)), accumulator))
    return min(options, key=lambda scheme: scheme.products)


def _largest(dtype: DType, accumulator: DType) -> int:
    """Returns a bound on the magnitude of an integer operand's elements.

    An operand as wide as the accumulator is read as signed, which halves the bound and gives the same wrapped sums.
    """
    is_signed = dtype.kind == "i" or dtype.itemsize >= accumulator.itemsize
    return 2 ** (8 * dtype.itemsize - is_signed)


@functools.lru_cache(maxsize=256)
def residues_spanning(least_span: float, accumulator: DType) -> PlaneScheme:
    """Returns the scheme with the fewest moduli whose product is at least `least_span`."""
    scheme, groups = PlaneScheme((), accumulator), _coprime_planes(accumulator.kind == "c")
    while scheme.span < least_span:
        scheme = scheme._replace(planes=scheme.planes + next(groups))
    return scheme


def _coprime_planes(is_complex: bool) -> Iterator[tuple[Plane, ...]]:
    """Yields the planes of each modulus that is coprime to all before it, starting from the largest modulus."""
    taken = 1
    for modulus in range(255, 64, -2) if is_complex else range(256, 64, -1):
        root = next((unit for unit in range(modulus) if (unit * unit + 1) % modulus == 0), 0) if is_complex else 0
        if math.gcd(modulus, taken) == 1 and (root or not is_complex):
            taken *= modulus
            yield (Plane(modulus, root), Plane(modulus, modulus - root)) if root else (Plane(modulus),)


@functools.cache
def remainder() -> Expression:
    """Returns the epilogue that reduces a sum to its remainder nearest to zero, which fits a signed byte.

    The epilogue's two operands are the modulus and 2^RECIPROCAL_BITS / modulus, with which it avoids a division.
    """
    build = Builder(dtypes.FLOAT32, {})
    total, modulus, reciprocal = build.node("sum", INT32), *(build.node("operand", INT32, detail=n) for n in (0, 1))
    scaled = build.cast(total, INT64) * build.cast(reciprocal, INT64) + 2 ** (RECIPROCAL_BITS - 1)
    quotient = build.node("right_shift", INT64, scaled, build.cast(RECIPROCAL_BITS, INT64))
    return build.expression(total - build.cast(quotient, INT32) * modulus)[0]
