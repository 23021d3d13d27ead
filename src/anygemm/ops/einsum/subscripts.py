"""Parses the notation of `numpy.einsum`: finds the index of each axis, and checks that the sizes agree.

An *index* is one character, and a *term* is the string of one array's indices. Indices that the caller gave as numbers,
in the form `einsum(a, [0, 1], ...)`, become characters of Unicode's private use area.
"""

import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.core.views import Shape
from anygemm.support.sizes import MAX_DIMENSIONS

_FIRST_NUMBERED = 0xE000  # the code point that stands for the index numbered 0
_MOST_NUMBERED = 52  # as in NumPy, which spells numbered indices with the 52 letters


class Indices(NamedTuple):
    """The indices of the two factors and of the result, in one product of an einsum."""

    a: str
    b: str | None  # None if B is the number 1, so that A is only summed or copied
    out: str

    def __str__(self) -> str:
        return f"{self.a}{'' if self.b is None else ',' + self.b}->{self.out}"


class Equation(NamedTuple):
    """A parsed einsum: the terms of its operands and of its result, and the size of each index."""

    inputs: list[str]
    output: str
    sizes: dict[str, int]

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[index] for index in self.output)


def broadcast_sizes(indices: str, sizes: Sequence[int]) -> dict[str, int]:
    """Returns the size of each index, in order of first appearance.

    `sizes` has an entry for each character of `indices`. The sizes of one index must already agree, apart from any 1.
    """
    return dict.fromkeys(indices, 1) | {index: size for index, size in zip(indices, sizes, strict=True) if size != 1}


def from_lists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Returns the subscripts and the operands of a call in the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(arguments) < 2:
        raise ValueError("einsum takes subscripts and then operands, or each operand followed by a list of its indices")
    inputs = ",".join([_spelled(indices) for indices in arguments[1::2]])
    return inputs + "->" + _spelled(arguments[-1]) if len(arguments) % 2 else inputs, tuple(arguments[:-1:2])


def _spelled(indices: Any) -> str:
    """Checks a caller's list of numbered indices, and returns it as a term."""
    try:
        numbers = [index if index is ... else operator.index(index) for index in indices]
    except TypeError:
        raise TypeError(f"a list of indices holds integers and ..., but is {indices!r}") from None
    for number in numbers:
        if number is not ... and not 0 <= number < _MOST_NUMBERED:
            raise ValueError(f"index {number} is not within the valid range, 0 to {_MOST_NUMBERED - 1}")
    return numbered(numbers)


def numbered(numbers: Sequence[Any]) -> str:
    """Returns the term for a list of numbered indices, which may include `...`."""
    return "".join(["..." if number is ... else chr(_FIRST_NUMBERED + number) for number in numbers])


def in_letters(subscripts: str) -> str:
    """Respells the subscripts that `from_lists` returned with the letters that NumPy would use."""
    return subscripts.translate(dict(enumerate(string.ascii_uppercase + string.ascii_lowercase, _FIRST_NUMBERED)))


def parse(subscripts: str, shapes: Sequence[Shape]) -> Equation:
    """Checks the subscripts against the shapes. Ellipses and an implicit output become explicit indices."""
    from opt_einsum.parser import parse_einsum_input

    written = subscripts.replace(" ", "")
    _check_spelling(written, shapes)
    joined, output, _ = parse_einsum_input([written, *shapes], shapes=True)
    equation = Equation(joined.split(","), output, {})
    for number, (indices, shape) in enumerate(zip(equation.inputs, shapes, strict=True)):
        for index, size in zip(indices, shape, strict=True):
            if index not in written and index not in output:
                raise ValueError(f"operand {number} has axes under '...', but the output has no '...' to keep them")
            if size != (first := shape[indices.index(index)]):
                raise ValueError(f"operand {number} repeats {_name(index, written)}, with sizes {first} and {size}")
            if equation.sizes.get(index, 1) == 1:
                equation.sizes[index] = size
            elif size not in (1, known := equation.sizes[index]):
                having = enumerate(zip(equation.inputs, shapes, strict=True))
                other = next(at for at, pair in having if (index, known) in zip(*pair, strict=True))
                raise ValueError(
                    f"{_name(index, written)} has size {known} in operand {other}, of shape {shapes[other]}, but "
                    f"{size} in operand {number}, of shape {shape}; they could not be broadcast together"
                )
    if len(output) > MAX_DIMENSIONS:
        raise ValueError(f"the result would have {len(output)} axes; the limit is {MAX_DIMENSIONS}")
    return equation


def _check_spelling(written: str, shapes: Sequence[Shape]) -> None:
    inputs, _, output = written.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"the subscripts are those of {len(terms)} operands, but {len(shapes)} were given")
    for term, owner in [*((term, f"operand {number}") for number, term in enumerate(terms)), (output, "the output")]:
        for index in term.replace("...", "", 1):
            if index.isascii() and not index.isalpha():
                raise ValueError(f"invalid subscript {index!r} for {owner}; write letters, and at most one '...'")
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        count = len(term.replace("...", ""))
        if count > len(shape) or (count < len(shape) and "..." not in term):
            raise ValueError(f"operand {number} has shape {shape}, but {_shown(term)} names {count} axes")
    for index in output.replace("...", ""):
        if output.count(index) > 1 or index not in inputs:
            fault = "appears in it more than once" if output.count(index) > 1 else "is in no operand"
            raise ValueError(f"the output's {_name(index, written)} {fault}")


def _name(index: str, written: str) -> str:
    return f"index {_shown(index).strip('[]')}" if index in written else "an axis under '...'"


def _shown(term: str) -> str:
    """Formats a term for an error message as the caller wrote it: as a string, or as a list of numbers."""
    numbers = [ord(index) - _FIRST_NUMBERED for index in term.replace("...", "")]
    return str(numbers) if numbers and all(0 <= each < 2 * MAX_DIMENSIONS for each in numbers) else repr(term)


def of_tensordot(a: Shape, b: Shape, axes: Any) -> str:
    """Returns the subscripts of `numpy.tensordot` for operands of these shapes. `axes` is as NumPy takes it."""
    if not isinstance(axes, (tuple, list)) and getattr(axes, "ndim", 0) == 0:
        count = operator.index(axes)
        if not 0 <= count <= min(len(a), len(b)):
            raise ValueError(f"axes is {count}, but a has {len(a)} axes and b {len(b)}")
        axes = range(len(a) - count, len(a)), range(count)
    if len(axes) != 2:
        raise ValueError(f"axes is a number, or a pair with those of a and those of b, not {axes!r}")
    of_a, of_b = _positions(axes[0], len(a), "a"), _positions(axes[1], len(b), "b")
    if len(of_a) != len(of_b):
        raise ValueError(f"shape-mismatch for sum: axes names {len(of_a)} of a's, but {len(of_b)} of b's")
    for first, second in zip(of_a, of_b, strict=True):
        if a[first] != b[second]:
            raise ValueError(
                f"shape-mismatch for sum: axis {first} of a, of shape {a}, is not aligned with axis {second} of b, "
                f"of shape {b} (size {a[first]} is not {b[second]})"
            )
    left = list(range(len(a)))
    right = [of_a[of_b.index(axis)] if axis in of_b else len(a) + axis for axis in range(len(b))]
    return f"{numbered(left)},{numbered(right)}->{numbered([each for each in left + right if each not in of_a])}"


def _positions(axes: Any, rank: int, name: str) -> list[int]:
    """Checks one operand's axis or axes in a `tensordot`, and returns them as non-negative positions."""
    is_several = isinstance(axes, (tuple, list, range)) or getattr(axes, "ndim", 0) > 0
    given = [operator.index(axis) for axis in (axes if is_several else [axes])]
    if any(not -rank <= axis < rank for axis in given) or len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"the axes {given} of {name} must be distinct, and among its {rank}")
    return [axis % rank for axis in given]
