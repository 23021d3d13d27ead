"""Helpers for reading and writing Inductor's graphs, whose nodes carry fake tensors with shapes that may be symbolic.

A node is *stored* if its value must be written to memory. Inductor fuses element-wise nodes and reductions into each
other, so only the inputs of other operators, and the graph's outputs, are sure to be stored.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor.lowering import fallbacks, lowerings
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

aten, prims = torch.ops.aten, torch.ops.prims
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
CAST = prims.convert_element_type.default
_BY_STRIDES = (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)  # views that assume strides
_COPIES_BY_STRIDES = (aten.as_strided_copy.default, aten.as_strided_scatter.default)
_LIBRARY_CALLS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)  # Inductor has lowerings for these


def value(node: Node) -> Any:
    return node.meta.get("val")


def are_equal(first: Any, second: Any) -> bool:
    """Whether two sizes are equal for every input. This adds no guard to the graph."""
    return statically_known_true(first == second)


def have_one_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(are_equal, first, second))


def hint(size: Any) -> Any:
    """Returns a size as it was in the call that is being compiled, or None if it depends on a tensor's values."""
    return size if isinstance(size, int) else size.node.hint


def is_contiguous(tensor: Any) -> bool:
    axes = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    return all(
        are_equal(size, 1) or are_equal(step, math.prod(tensor.shape[axis + 1 :])) for axis, (size, step) in axes
    )


def byte_count(node: Node) -> int:
    return math.prod(map(hint, value(node).shape)) * value(node).dtype.itemsize


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target in RESHAPES


def without(node: Node, *targets: Any) -> Node:
    """Follows first arguments back past any nodes that have these targets."""
    return without(node.args[0], *targets) if node.target in targets else node


def base_of(node: Node) -> Node:
    return base_of(node.args[0]) if is_view(node) else node


def readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yields each node that uses a value or a view of it, together with what it uses."""
    for user in node.users:
        if is_view(user) and user.target not in _BY_STRIDES:
            yield from readers(user)
        elif user.target is not aten.sym_size.int:
            yield user, node


def has_fixed_strides(node: Node, is_saved_too: bool = False) -> bool:
    """Whether the caller sees a node's strides, or an operator assumes them, as one that mutates its inputs does.

    With `is_saved_too`, so does any output of the graph, such as one that is saved for the backward pass.
    """
    for reader, used in readers(node):
        if reader.op == "output":
            outputs: Sequence[Any] = reader.args[0]
            visible = reader.meta.get("user_visible_output_idxs", range(len(outputs)))
            if is_saved_too or any(outputs[number] is used for number in visible):
                return True
        elif isinstance(reader.target, HigherOrderOperator) or reader.target in _BY_STRIDES + _COPIES_BY_STRIDES:
            return True
    return False


def is_fusible(node: Node) -> bool:
    """Whether Inductor generates the node's code itself, and so can fuse it with its neighbours."""
    if node.target is operator.getitem:
        return is_fusible(node.args[0])
    is_generated = node.target in lowerings and node.target not in fallbacks
    return is_generated and getattr(node.target, "overloadpacket", None) not in _LIBRARY_CALLS


def is_stored(node: Node) -> bool:
    base = base_of(node)
    return not (is_fusible(base) and all(is_fusible(reader) for reader, _ in readers(base)))


def has_barrier(first: Node, last: Node) -> bool:
    """Whether a node after `first`, up to `last`, writes to its inputs or may have some other effect."""
    while first < last:
        first = first.next
        schema = getattr(first.target, "_schema", None)
        if schema.is_mutable if schema else isinstance(first.target, HigherOrderOperator):
            return True
    return False


def add(place: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """Adds a node, with its fake value, just before `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, arguments, keywords)
    with V.fake_mode:
        node.meta["val"] = target(*map_arg(arguments, value), **map_arg(keywords, value))
    return node


def size_of(place: Node, node: Node, axis: int) -> int | Node:
    """Returns one of a node's sizes as an argument for a node before `place`."""
    size = value(node).shape[axis]
    return size if isinstance(size, int) else add(place, aten.sym_size.int, node, axis % value(node).ndim)


def erase_if_unused(node: Node) -> None:
    """Erases a node that nothing uses, and then whatever only it used."""
    if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            erase_if_unused(each)
