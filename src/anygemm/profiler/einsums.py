"""`EinsumSpec` is the einsum of a benchmark case. It parses --einsum and --sizes, and computes the reference result."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anygemm.core.views import Shape
from anygemm.ops.einsum.pairing import Pair, pairs_of
from anygemm.ops.einsum.subscripts import Equation, parse
from anygemm.profiler import check
from anygemm.profiler.check import Positions, Sums, Values
from anygemm.support import dtypes

_SAMPLED_TERMS = 2**24  # the budget of terms for the reference, which sets the number of samples (8 to 512)


@dataclass(frozen=True)
class EinsumSpec:
    subscripts: str
    sizes: tuple[tuple[str, int], ...]  # each index with its size

    @classmethod
    def of(cls, subscripts: str, sizes: str) -> "EinsumSpec":
        """Parses subscripts and sizes. The sizes `64,ij=16` make i and j 16 long, and every other index 64."""
        if "." in (subscripts := subscripts.replace(" ", "")):
            raise ValueError("an ellipsis has no sizes; write a letter for each axis")
        indices = dict.fromkeys(re.sub("[,>-]", "", subscripts))
        given: dict[str, int] = {}
        for item in sizes.replace(" ", "").split(","):
            if not (parts := re.fullmatch(r"(?:(\w+)=)?([1-9][0-9]{0,11})", item)):
                raise ValueError(f"{item!r} is not a size; write 64 for every index, or such as 64,ij=16")
            for index in parts[1] or [""]:
                if index in given or (index and index not in indices):
                    raise ValueError(f"{item!r} gives a size twice, or to an index that is not in {subscripts!r}")
                given[index] = int(parts[2])
        if missing := [index for index in indices if index not in given and "" not in given]:
            raise ValueError(f"the index {missing[0]!r} has no size")
        einsum = cls(subscripts, tuple((index, given.get(index) or given[""]) for index in indices))
        return cls(f"{','.join(einsum.equation.inputs)}->{einsum.equation.output}", einsum.sizes)

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        """The shape of each operand."""
        return [tuple(map(dict(self.sizes).__getitem__, term)) for term in self.subscripts.split("->")[0].split(",")]

    @functools.cached_property
    def equation(self) -> Equation:
        return parse(self.subscripts, self.shapes)

    @functools.cached_property
    def products(self) -> list[tuple[int, ...]]:
        """The batch, M, N and K of each pairwise product that the einsum is broken into."""

        def sizes(pair: Pair) -> tuple[int, ...]:
            a, b, out = (set(term or "") for term in pair.indices)
            groups = a & b & out, (a - b) & out, (b - a) & out, (a | b) - out
            return tuple(math.prod(self.equation.sizes[index] for index in group) for group in groups)

        return list(map(sizes, pairs_of(self.equation, self.shapes, True)))

    @property
    def typed_sizes(self) -> str:
        """The sizes as they would be typed after --sizes."""
        by_size = {size: "".join(index for index, own in self.sizes if own == size) for _, size in self.sizes}
        return ",".join(f"{indices}={size}" if len(by_size) > 1 else str(size) for size, indices in by_size.items())

    def reference(self, operands: Sequence[Values]) -> tuple[Positions, Sums]:
        """Returns the positions of a sample of the result, and the reference sums at them.

        The positions have an extra leading axis of length 1, so that even a scalar result can be indexed.
        """
        inputs, output, sizes = self.equation
        depth, shape = math.prod(size for index, size in sizes.items() if index not in output), self.equation.shape
        most = min(max(_SAMPLED_TERMS // depth, 8), 512)
        (flat,) = check.sample_positions((math.prod(shape),), most, most)
        positions = np.unravel_index(flat, (1, *shape))
        inner = ",".join("".join(index for index in term if index not in output) for term in inputs) + "->"
        wide = np.result_type(*(check.wide_type(operand.dtype) for operand in operands))
        total, magnitude = np.empty(len(flat), wide), np.empty(len(flat))
        for sample, (_, *place) in enumerate(zip(*positions, strict=True)):
            fixed = dict(zip(output, place, strict=True))
            parts = [
                np.asarray(operand[tuple(fixed.get(index, slice(None)) for index in term)]).astype(wide)
                for operand, term in zip(operands, inputs, strict=True)
            ]
            total[sample] = np.einsum(inner, *parts, optimize=len(parts) > 2)
            magnitude[sample] = np.einsum(inner, *(np.abs(x).astype(float) for x in parts), optimize=len(parts) > 2)
        # Each intermediate result is rounded, so each widens the error bound. The bound assumes float32 rounding, and
        # float16 rounds 2**13 times as coarsely. bfloat16 and float8 are given the same factor.
        magnitude *= 1 + (len(self.products) - 1) * (2**13 if operands[0].dtype in dtypes.FLOATS[:4] else 1)
        return positions, Sums(
            total, magnitude, sum(k for *_, k in self.products), (operands[0].dtype, operands[-1].dtype)
        )
