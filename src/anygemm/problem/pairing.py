"""Turns an einsum into products of two operands each. opt_einsum finds their order."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anygemm.problem.subscripts import Equation, Indices
from anygemm.problem.views import Shape


class Pair(NamedTuple):
    """The operands are numbered from 0, and each pair's result takes the next number."""

    a: int
    b: int | None
    indices: Indices
    shape: Shape  # of its result


class _Term(NamedTuple):
    number: int
    indices: str
    sizes: dict[str, int]

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())


def pairs_of(equation: Equation, shapes: Sequence[Shape], optimize: Any) -> list[Pair]:
    """The last gives the einsum's result. `optimize` as `numpy.einsum` takes it."""
    pairs: list[Pair] = []
    terms = [
        _Term(number, indices, dict(zip(indices, shape, strict=True)))
        for number, (indices, shape) in enumerate(zip(equation.inputs, shapes, strict=True))
    ]

    def add(a: _Term, b: _Term | None, others: Sequence[_Term]) -> _Term:
        needed = set(equation.output).union(*(term.indices for term in others))
        indices = _intermediate(a, b or a, needed) if others else equation.output
        sizes = {index: size for term in (a, b or a) for index, size in term.sizes.items() if size != 1}
        shape = tuple(sizes.get(index, 1) for index in indices)
        pairs.append(
            Pair(a.number, b.number if b else None, Indices(a.indices, b.indices if b else None, indices), shape)
        )
        return _Term(len(shapes) + len(pairs) - 1, indices, dict(zip(indices, shape, strict=True)))

    for position, term in enumerate(terms):  # an index that one operand alone has is summed before it is multiplied
        others = terms[:position] + terms[position + 1 :]
        if not others or set(term.indices).difference(equation.output, *(each.indices for each in others)):
            terms[position] = add(term, None, others)
    for positions in _order(terms, equation, optimize):
        result, *factors = (terms[position] for position in positions)
        terms = [term for position, term in enumerate(terms) if position not in positions]
        while factors:
            result = add(result, factors.pop(0), terms + factors)
        terms.append(result)
    return pairs


def _intermediate(a: _Term, b: _Term, needed: set[str]) -> str:
    """It lies as the larger operand does, with the other's indices in place of the last that is summed."""
    large, small = (a, b) if a.size >= b.size else (b, a)
    own = list(large.sizes)
    place = max((at for at, index in enumerate(own) if index not in needed), default=0)
    own[place:place] = [index for index in small.sizes if index not in large.sizes]
    return "".join(index for index in own if index in needed)


def _order(terms: Sequence[_Term], equation: Equation, optimize: Any) -> Sequence[Sequence[int]]:
    """Positions in the list of terms, which each step takes out. Its result goes to the end."""
    from opt_einsum.paths import get_path_fn

    if isinstance(optimize, (list, tuple)) and optimize and optimize[0] == "einsum_path":
        return _checked(optimize[1:], len(terms))
    if optimize is False or optimize is None:
        return [range(len(terms))]
    name = optimize[0] if isinstance(optimize, (list, tuple)) and len(optimize) == 2 else optimize  # and a memory limit
    try:
        search = get_path_fn("auto" if name is True else name)
    except (KeyError, AttributeError):
        raise ValueError(
            f"optimize is True, False, 'greedy', 'optimal' or a path from numpy.einsum_path, not {optimize!r}"
        ) from None
    if len(terms) < 3:
        return [range(len(terms))]
    sizes = {index: max(size, 1) for index, size in equation.sizes.items()}
    return search([set(term.indices) for term in terms], set(equation.output), sizes, None)


def _checked(path: Sequence[Sequence[int]], count: int) -> Sequence[Sequence[int]]:
    for step in path:
        if not step or len(set(step) & set(range(count))) < len(step):
            raise ValueError(f"the path's step {step} must name distinct operands among the {count} that are left")
        count -= len(step) - 1
    if count > 1:
        raise ValueError(f"the path is incomplete: it leaves {count} operands")
    return path
