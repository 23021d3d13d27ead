"""Splits an einsum into *pairs*: products of two operands each, whose order opt_einsum finds.

The result of any pair but the last is an *intermediate*. If an intermediate would pass the caller's limit, the einsum
is cut into blocks along one index.
"""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anygemm.core.views import Shape
from anygemm.ops.einsum.subscripts import Equation, Indices
from anygemm.support.dtypes import DType
from anygemm.support.sizes import ceil_div

# The most operands that each of these searches for an order is given. Their time grows exponentially, and with this
# many operands it can reach a few minutes.
_MOST_OPERANDS = {"optimal": 9, "branch-all": 9, "dp": 16, "dynamic-programming": 16, "branch-2": 24}
# A caller's limit on an intermediate is raised to this many elements. Smaller blocks would only multiply the calls.
_LEAST_LIMIT = 4096


class Pair(NamedTuple):
    """One product of an einsum.

    `a` and `b` are the numbers of its factors. The einsum's operands are numbered from 0, and each pair's result takes
    the next number.
    """

    a: int
    b: int | None  # None if `a` is only summed or copied
    indices: Indices
    shape: Shape  # the shape of the pair's result


class BlockedEinsum(NamedTuple):
    """An einsum that is cut into blocks along one index, to keep its intermediates within a limit."""

    equation: Equation
    cut_index: str
    length: int  # a block's length along that index
    dtype: DType  # the result's type
    sum_type: DType  # the type of the partial sums, if the index is a summed one

    @property
    def subscripts(self) -> str:
        return f"{','.join(self.equation.inputs)}->{self.equation.output}"

    @property
    def axis(self) -> int:
        """The result's axis that is cut, or -1 if the blocks give partial sums."""
        return self.equation.output.find(self.cut_index)

    def blocks(self, operands: Sequence[Any], part_of: Callable[..., Any]) -> Iterator[tuple[slice, list[Any]]]:
        """Yields each block's slice of the cut index, and its operands, which `part_of(array, axis, slice)` cuts.

        An axis of length 1 is broadcast, so it stays whole.
        """
        cut_axes = [
            [axis for axis, index in enumerate(term) if index == self.cut_index and operand.shape[axis] != 1]
            for operand, term in zip(operands, self.equation.inputs, strict=True)
        ]
        size = next(operand.shape[axes[0]] for operand, axes in zip(operands, cut_axes, strict=True) if axes)
        for start in range(0, size, self.length):
            place, block = slice(start, min(start + self.length, size)), list(operands)
            for number, axes in enumerate(cut_axes):
                for axis in axes:
                    block[number] = part_of(block[number], axis, place)
            yield place, block


class _Term(NamedTuple):
    """An operand or an intermediate that has yet to be multiplied. `number` is as in `Pair`."""

    number: int
    indices: str
    sizes: dict[str, int]

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())


def pairs_of(equation: Equation, shapes: Sequence[Shape], optimize: Any) -> list[Pair]:
    """Returns the pairs in order, of which the last gives the result. `optimize` is as `numpy.einsum` takes it."""
    pairs: list[Pair] = []
    terms = [
        _Term(number, indices, dict(zip(indices, shape, strict=True)))
        for number, (indices, shape) in enumerate(zip(equation.inputs, shapes, strict=True))
    ]

    def add(a: _Term, b: _Term | None, others: Sequence[_Term]) -> _Term:
        """Appends the pair of `a` and `b`, and returns its result. `others` are the terms that are still to come."""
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
    """Returns the indices of the product of `a` and `b`: those of theirs that are in `needed`.

    The indices keep the larger operand's order. The smaller operand's own indices take the place of the last summed
    index, or come first if none is summed.
    """
    large, small = (a, b) if a.size >= b.size else (b, a)
    own = list(large.sizes)
    place = max((at for at, index in enumerate(own) if index not in needed), default=0)
    own[place:place] = [index for index in small.sizes if index not in large.sizes]
    return "".join(index for index in own if index in needed)


def _order(terms: Sequence[_Term], equation: Equation, optimize: Any) -> Sequence[Sequence[int]]:
    """Returns the order of the products, as a path in opt_einsum's form.

    Each step of a path holds positions in the list of terms. Those terms are removed, and their product is appended.
    """
    from opt_einsum.paths import get_path_fn

    if is_path(optimize):
        return _checked(optimize[1:], len(terms))
    if optimize is False or optimize is None:
        return [range(len(terms))]
    name = optimize[0] if _has_limit(optimize) else optimize
    try:
        search = get_path_fn("auto" if name is True else name)
    except (KeyError, AttributeError, TypeError):
        raise ValueError(
            f"optimize is True, False, 'greedy', 'optimal' or a path from numpy.einsum_path, not {optimize!r}"
        ) from None
    if len(terms) < 3:
        return [range(len(terms))]
    sizes = {index: max(size, 1) for index, size in equation.sizes.items()}
    return search([set(term.indices) for term in terms], set(equation.output), sizes, None)


def is_path(optimize: Any) -> bool:
    """Whether `optimize` is an explicit path, as `numpy.einsum_path` returns it."""
    return isinstance(optimize, (list, tuple)) and bool(optimize) and optimize[0] == "einsum_path"


def _has_limit(optimize: Any) -> bool:
    return isinstance(optimize, (list, tuple)) and len(optimize) == 2 and not is_path(optimize)


def check_search(optimize: Any, operand_count: int) -> None:
    """Raises ValueError if `optimize` names a search that would take too long for this many operands."""
    name = optimize[0] if _has_limit(optimize) else optimize
    if isinstance(name, str) and operand_count > (most := _MOST_OPERANDS.get(name.lower(), operand_count)):
        raise ValueError(
            f"optimize={name!r} takes up to {most} operands, as its time grows exponentially, but there are "
            f"{operand_count}; use 'greedy' or True"
        )


def limit_of(optimize: Any) -> float:
    """The most elements that an intermediate may have, as `optimize=("greedy", n)` gives it."""
    if not _has_limit(optimize):
        return math.inf
    if not isinstance(optimize[1], numbers.Real) or not float(optimize[1]) >= 0:
        raise ValueError(f"the limit in optimize is a number of elements, not {optimize[1]!r}")
    return max(float(optimize[1]), _LEAST_LIMIT)


def index_to_cut(equation: Equation, largest: Pair, limit: float, may_cut_sums: bool) -> tuple[str, int]:
    """Returns an index to cut into blocks, and a block's length, where the intermediate `largest` passes the limit.

    A block that is still too large is cut again when it runs, along another index.
    """
    sizes, size = dict(zip(largest.indices.out, largest.shape, strict=True)), math.prod(largest.shape)
    allowed = [index for index in sizes if sizes[index] > 1 and (may_cut_sums or index in equation.output)]
    if not allowed:
        raise ValueError(
            f"an intermediate of shape {largest.shape} passes the limit in optimize, and batch_invariant does not "
            "let a sum be cut; raise the limit"
        )
    index = max(allowed, key=lambda each: (sizes[each], each in equation.output))
    if index not in equation.output and math.prod(equation.shape) > limit:  # the partial sums would be too large
        index, size = max(equation.output, key=equation.sizes.__getitem__), math.prod(equation.shape)
    whole = equation.sizes[index]
    # The length is the longest that keeps to the limit, shortened to make the blocks about equal.
    return index, ceil_div(whole, ceil_div(whole, max(int(limit * whole // size), 1)))


def _checked(path: Sequence[Sequence[int]], count: int) -> Sequence[Sequence[int]]:
    for step in path:
        if not step or len(set(step) & set(range(count))) < len(step):
            raise ValueError(f"the path's step {step} must name distinct operands among the {count} that are left")
        count -= len(step) - 1
    if count > 1:
        raise ValueError(f"the path is incomplete: it leaves {count} operands")
    return path
