"""Expresses one product of an einsum with another library's own views and reshapes, around a batched matmul.

That library can then trace and differentiate the product. `library` is its module of NumPy-like functions: `torch`,
`jax.numpy` or `dask.array`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from anygemm.call.operation import Call
from anygemm.ops.einsum.operation import Einsum
from anygemm.ops.einsum.subscripts import broadcast_sizes
from anygemm.ops.matmul.operation import Matmul


def diagonals(library: Any, array: Any, term: str) -> tuple[Any, str]:
    """Takes the diagonal along each index that `term` repeats. Returns that view of the array, and its indices."""
    while repeated := [index for index in term if term.count(index) > 1]:
        first, last = term.index(index := repeated[0]), term.rindex(index)
        array, term = library.diagonal(array, 0, first, last), term[:first] + term[first + 1 : last] + term[last + 1 :]
        term += index
    return array, term


def as_matmul(library: Any, matmul: Callable[[Call, Any, Any], Any], call: Call, a: Any, b: Any) -> Any:
    """Computes an `Einsum` call as `matmul` of a (batch, M, K) array and a (batch, K, N) array.

    This is for arrays that are only being traced. Their library moves the axes, so its compiler can see those moves.
    """
    assert isinstance(call.operation, Einsum)
    indices = call.operation.indices
    if b is None:
        b = library.ones((), dtype=a.dtype) if not hasattr(a, "new_ones") else a.new_ones(())
    (a, left), (b, right) = diagonals(library, a, indices.a), diagonals(library, b, indices.b or "")
    sizes = broadcast_sizes(left + right, (*a.shape, *b.shape))
    batch, rows, columns = (
        [index for index in indices.out if (index in left, index in right) == owners]
        for owners in ((True, True), (True, False), (False, True))
    )
    depth = [index for index in sizes if index not in indices.out]

    def moved(array: Any, term: Sequence[str], order: Sequence[str]) -> Any:
        return library.moveaxis(array, tuple(map(term.index, order)), tuple(range(len(order))))

    def matrices(array: Any, term: str, *groups: list[str]) -> Any:
        """Broadcasts and reshapes an array so that it has one axis for each group of indices."""
        order = [index for group in groups for index in group]
        whole = [index for index in order if index not in term] + list(term)
        array = library.broadcast_to(array, tuple(sizes[index] for index in whole))
        return moved(array, whole, order).reshape([math.prod(sizes[index] for index in group) for group in groups])

    lhs, rhs = matrices(a, left, batch, rows, depth), matrices(b, right, batch, depth, columns)
    result, order = matmul(Call(Matmul(), call.options), lhs, rhs), batch + rows + columns
    return moved(result.reshape([sizes[index] for index in order]), order, indices.out)
