"""Chooses how much of the element-wise work after a product becomes its epilogue.

An *ending* is one or two translated nodes that the launch stores, such that no other node of their chains is needed
elsewhere. Its *saving* is the bytes that Inductor's kernels then no longer move.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from anygemm.compiler import graphs
from anygemm.compiler.graphs import RESHAPES, byte_count, value
from anygemm.compiler.products import FLOATS
from anygemm.compiler.translation import Operand, Translator

_MOST_OPERANDS = 6  # more would crowd the sums out of a GPU's registers


class Ending(NamedTuple):
    results: tuple[Node, ...]
    chain: frozenset[Node]
    # Each node of the chain that is used from outside it, with the number of its result and its `shaped_by`.
    replaced: dict[Node, tuple[int, Node]]
    last_input: Node  # the launch can go just after this node, which is a product or an operand
    saving: int
    ends_a_kernel: bool  # whether one of Inductor's kernels is no longer needed at all


def _next_readers(result: Node, chain: frozenset[Node]) -> tuple[bool, bool]:
    """Returns whether the kernel in which Inductor would compute a node would also use it, and whether it is stored."""
    readers = sorted(reader for reader, _ in graphs.readers(result) if reader not in chain)
    are_fusible = list(map(graphs.is_fusible, readers))
    return any(are_fusible[:1]), not all(are_fusible)


def endings(translator: Translator, most_results: int) -> Iterator[Ending]:
    """Yields every possible ending."""
    candidates = [
        node
        for node in translator.chained
        if node.target not in RESHAPES and value(node).dtype in FLOATS and graphs.is_contiguous(value(node))
    ]
    for count in range(1, most_results + 1):
        for results in itertools.combinations(reversed(candidates), count):
            if len({value(node).dtype for node in results}) == 1 and (ending := _ending(translator, results)):
                yield ending


def _ending(translator: Translator, results: Sequence[Node]) -> Ending | None:
    translated = [translator.chained[node] for node in results]
    chain = frozenset().union(*(each.chain for each in translated))
    replaced = {}
    for node in chain:
        if any(user not in chain for user in node.users):
            if (source := graphs.without(node, *RESHAPES)) not in results:
                return None
            replaced[node] = results.index(source), translator.chained[node].shaped_by
    operands: frozenset[Operand] = frozenset().union(*(each.operands for each in translated))
    if len(operands) > _MOST_OPERANDS or len({number for number, _ in replaced.values()}) < len(results):
        return None

    # An operand may be computed after the product, so the launch may have to move down the graph.
    products = [node for node in chain if translator.chained[node].chain == {node}]
    last_input = max([*products, *(each.node for each in operands)])
    is_too_late = any(user <= last_input for each in replaced for user in each.users if user not in chain)
    if is_too_late or graphs.has_barrier(min(products), max(results)):
        return None

    # Inductor would read the product and the operands, and write each result that must be stored. It must now read the
    # results that its own kernels use, and write any operand that it would not have stored.
    saving, ends_a_kernel = 0, any(node not in products for node in results)
    for node in products:
        saving += byte_count(node) * any(graphs.is_fusible(reader) for reader, _ in graphs.readers(node))
    for operand in operands:
        saving += byte_count(operand.node) * (1 if graphs.is_stored(operand.node) else -1)
    for node in results:
        is_used_on, is_stored = _next_readers(node, chain)
        saving += byte_count(node) * ((is_stored and node not in products) - is_used_on)
        ends_a_kernel &= not is_used_on
    return Ending(tuple(results), chain, replaced, last_input, saving, ends_a_kernel)
