"""Finds a softmax or a cross-entropy over the rows of a product, and feeds it from the product's records.

Inductor would read all the logits to find each row's maximum, and its sum of exponentials. A kernel can store both for
each segment of a row as it stores the logits, and Inductor then has only those records to combine.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from anygemm.compiler.graphs import CAST, RESHAPES, add, are_equal, aten, erase_if_unused, size_of, value


class Softmax(NamedTuple):
    maxima: Node  # of each row
    totals: Node  # of `exp(logits - maxima)`


def _copies(node: Node) -> Iterator[Node]:
    """Yields the node, and those that have the same rows in another shape or in float32."""
    yield node
    for user in node.users:
        is_copy = user.target in RESHAPES or (user.target is CAST and value(user).dtype is torch.float32)
        if is_copy and value(user).ndim and are_equal(value(user).shape[-1], value(node).shape[-1]):
            yield from _copies(user)


def _row_reductions(node: Node, target: object) -> list[Node]:
    forms = [(node, [axis], True) for axis in (-1, value(node).ndim - 1)]
    return [user for user in node.users if user.target is target and user.args in forms and not user.kwargs]


def softmax_of(logits: Node) -> Softmax | None:
    for rows in (each for each in _copies(logits) if value(each).dtype is torch.float32):
        for maxima in _row_reductions(rows, aten.amax.default):
            differences = (each for each in maxima.users if each.target is aten.sub.Tensor and not each.kwargs)
            users = (user for each in differences if each.args == (rows, maxima) for user in each.users)
            for powers in (each for each in users if each.target is aten.exp.default):
                for totals in _row_reductions(powers, aten.sum.dim_IntList):
                    return Softmax(maxima, totals)
    return None


def feed(softmax: Softmax, records: Node) -> None:
    """Replaces the softmax's two reductions by those of the records, which are (rows, segments, 2)."""
    place, rows = softmax.maxima, softmax.maxima.args[0]
    shape = [*(size_of(place, rows, axis) for axis in range(value(rows).ndim - 1)), 1]
    own_maxima, own_totals = (add(place, aten.select.int, records, 2, word) for word in (0, 1))
    maxima = add(place, aten.amax.default, own_maxima, [1], True)
    factors = add(place, aten.exp.default, add(place, aten.sub.Tensor, own_maxima, maxima))
    totals = add(place, aten.sum.dim_IntList, add(place, aten.mul.Tensor, own_totals, factors), [1], True)
    for old, new in zip(softmax, (maxima, totals), strict=True):
        old.replace_all_uses_with(add(place, aten.reshape.default, new, shape))
    for old in softmax:
        erase_if_unused(old)
