"""Wide numbers as planes of bytes, whose products the int8 tensor cores can take.

A plane holds, for each element, a weighted sum of its bytes modulo a number up to 256. Two systems come of that:

- **Digits**, for integers modulo 2^32 or less. A plane is one byte, and pairs whose place is too high are left out.
- **Residues**, for the rest. Each plane meets only its like, and the Chinese remainder theorem gives the exact sum.
  Floats are first scaled and rounded to integers, line by line: the Ozaki scheme II (Ozaki, Uchino and Imamura, 2025).
  Complex numbers take moduli in which -1 has square roots. With each root as the imaginary unit, they are plain residues.
"""  # noqa: E501

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from anygemm.core.problem import Problem
from anygemm.epilogue.builder import Builder
from anygemm.epilogue.expression import Expression
from anygemm.support import dtypes
from anygemm.support.dtypes import INT32, INT64, DType

MOST_DEPTH = 1 << 15  # with deeper sums, `remainder` could miss a byte's range
FILL = 0.46  # of the moduli's product that a sum may reach. The rest allows for a rough quotient.
RECIPROCAL_BITS = 37
_FLOAT_BITS = 117  # that the moduli must span for an error well under that of float64 multiply-adds


class Plane(NamedTuple):
    modulus: int
    unit: int = 0  # stands in for the imaginary one
    place: int | None = None  # of a digit

    def weights(self, byte_count: int) -> list[int]:
        """For each byte of a real part, and then of any imaginary part."""
        if self.place is not None:
            return [int(byte == self.place) for byte in range(byte_count)]
        factors = (1, self.unit) if self.unit else (1,)
        return [factor * 256**byte % self.modulus for factor in factors for byte in range(byte_count)]


class PlaneScheme(NamedTuple):
    planes: tuple[Plane, ...]
    accumulator: DType

    @property
    def has_digits(self) -> bool:
        return self.planes[0].place is not None

    @property
    def parts(self) -> int:
        return 2 if self.accumulator.kind == "c" else 1

    @property
    def checks(self) -> int:
        """The parts of a float sum. Each is checked against a product of the elements' magnitudes."""
        return 0 if dtypes.is_exact(self.accumulator) else self.parts

    @property
    def magnitude_planes(self) -> int:
        """Those of the real parts; or of the real, the imaginary and again the real ones."""
        return max(2 * self.checks - 1, 0)

    @property
    def products(self) -> int:
        return math.comb(len(self.planes) + 1, 2) if self.has_digits else len(self.planes) + self.checks**2

    @property
    def span(self) -> int:
        return math.prod({plane.modulus for plane in self.planes})

    def read_as(self, dtype: DType) -> DType:
        """The integer whose bytes are weighed, for an operand of this type."""
        if self.accumulator.itemsize == 8 and dtypes.native(dtype) == dtypes.UINT32:
            return dtypes.UINT32
        return INT64 if dtype.itemsize >= 8 else INT32

    def joining_weights(self, part: int) -> list[int]:
        """A part of a sum is its residues times these, modulo the span."""
        weights = []
        for modulus, unit, _ in self.planes:
            others = self.span // modulus
            weights.append(others * pow(others * self.parts * (unit if part else 1), -1, modulus))
        return weights


def scheme_for(problem: Problem) -> PlaneScheme | None:
    """The one with the fewest products, for a K of up to MOST_DEPTH."""
    a, b, accumulator = dtypes.native(problem.a.dtype), dtypes.native(problem.b.dtype), problem.accumulator
    if not dtypes.is_exact(accumulator):
        is_double = a == b == accumulator and dtypes.part_of(accumulator) == dtypes.FLOAT64
        return _residues(2**_FLOAT_BITS, accumulator) if is_double and problem.precision == "split" else None
    largest = min(problem.k, MOST_DEPTH) * _largest(a, accumulator) * _largest(b, accumulator)
    options = [_residues(largest / FILL, accumulator)]
    if accumulator.itemsize == 4:
        kept = min(problem.out.dtype.itemsize, 4) if problem.epilogue.is_plain else 4
        options.insert(0, PlaneScheme(tuple(Plane(256, place=place) for place in range(kept)), accumulator))
    return min(options, key=lambda scheme: scheme.products)


def _largest(dtype: DType, accumulator: DType) -> int:
    """An operand as wide as the sums is read as signed, which is the same modulo their type."""
    is_signed = dtype.kind == "i" or dtype.itemsize >= accumulator.itemsize
    return 2 ** (8 * dtype.itemsize - is_signed)


@functools.lru_cache(maxsize=256)
def _residues(least_span: float, accumulator: DType) -> PlaneScheme:
    scheme, groups = PlaneScheme((), accumulator), _coprime_planes(accumulator.kind == "c")
    while scheme.span < least_span:
        scheme = scheme._replace(planes=scheme.planes + next(groups))
    return scheme


def _coprime_planes(is_complex: bool) -> Iterator[tuple[Plane, ...]]:
    """Those of each modulus, from the largest."""
    taken = 1
    for modulus in range(255, 64, -2) if is_complex else range(256, 64, -1):
        root = next((unit for unit in range(modulus) if (unit * unit + 1) % modulus == 0), 0) if is_complex else 0
        if math.gcd(modulus, taken) == 1 and (root or not is_complex):
            taken *= modulus
            yield (Plane(modulus, root), Plane(modulus, modulus - root)) if root else (Plane(modulus),)


@functools.cache
def remainder() -> Expression:
    """The least remainder of the sum, as a signed byte. The operands are the modulus and its scaled reciprocal."""
    build = Builder(dtypes.FLOAT32, {})
    total, modulus, reciprocal = build.node("sum", INT32), *(build.node("operand", INT32, detail=n) for n in (0, 1))
    scaled = build.cast(total, INT64) * build.cast(reciprocal, INT64) + 2 ** (RECIPROCAL_BITS - 1)
    quotient = build.node("right_shift", INT64, scaled, build.cast(RECIPROCAL_BITS, INT64))
    return build.expression(total - build.cast(quotient, INT32) * modulus)[0]
