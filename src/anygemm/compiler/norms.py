"""Recognises a LayerNorm or an RMSNorm before a product, in the form to which Inductor has decomposed it."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from anygemm.compiler.graphs import CAST, RESHAPES, aten, have_one_shape, value
from anygemm.compiler.products import FLOATS


class FoldedNorm(NamedTuple):
    """The fields of a `Norm`, with the graph's inputs as its vectors."""

    is_centred: bool
    epsilon: float
    vectors: tuple[Node, ...]


def _uncast(node: Node, *others: Any) -> Node:
    """Looks back through casts between the usual floats, and through any `others`."""
    is_float_cast = node.target is CAST and value(node).dtype in FLOATS and value(node.args[0]).dtype in FLOATS
    return _uncast(node.args[0], *others) if is_float_cast or node.target in others else node


def _arguments(node: Any, function: Any) -> list[Any]:
    """Returns the arguments of a node that applies any overload of `function`, looking through casts. Else []."""
    node = _uncast(node) if isinstance(node, Node) else None
    is_match = node and getattr(node.target, "overloadpacket", node.target) is function
    return list(node.args) if node and is_match and (function is aten.var_mean or not node.kwargs) else []


def _source(node: Any, like: Any) -> Node | None:
    """Returns the tensor with the type of `like` that a node is, or is a wider copy of."""
    if not isinstance(node, Node):
        return None
    node = node.args[0] if node.target is CAST and value(node).dtype is torch.float32 else node
    return node if getattr(value(node), "dtype", None) == like.dtype else None


def _peeled(node: Node, function: Any, like: Any) -> tuple[Node, tuple[Node, ...]]:
    """Splits a node into a tensor and the vector that `function` combines it with, if that is an input of the graph."""
    arguments = _arguments(node, function)
    for rest, other in (arguments, arguments[::-1]) if len(arguments) == 2 else ():
        vector = _source(other, like)
        if vector and vector.op == "placeholder" and have_one_shape(value(vector).shape, like.shape[-1:]):
            return rest, (vector,)
    return node, ()


def _is_last_axis(axes: Any, source: Node) -> bool:
    return list(axes or ()) in ([-1], [value(source).ndim - 1])


def norm_before(a: Node) -> tuple[Node, FoldedNorm] | None:
    """If a product's A is a norm's result, returns the norm's input and the norm."""
    like = value(a)
    node, bias = _peeled(_uncast(a, *RESHAPES), aten.add, like)
    node, weight = _peeled(node, aten.mul, like)
    factors = _arguments(node, aten.mul)
    for rows, factor in (factors, factors[::-1]) if len(factors) == 2 and (weight or not bias) else ():
        total = _arguments(next(iter(_arguments(factor, aten.rsqrt)), None), aten.add)
        if len(total) != 2 or not isinstance(total[1], int | float):
            continue
        for is_centred, recognise in enumerate((_rms_input, _layer_norm_input)):
            source = recognise(rows, total[0], like)
            if source and have_one_shape(value(source).shape[-1:], like.shape[-1:]):
                return source, FoldedNorm(bool(is_centred), float(total[1]), (*weight, *bias))
    return None


def _rms_input(rows: Node, variance: Node, like: Any) -> Node | None:
    mean, source = _arguments(variance, aten.mean), _source(rows, like)
    if not source or len(mean) != 3 or not (_is_last_axis(mean[1], source) and mean[2]):
        return None
    square = _arguments(mean[0], aten.pow)
    return source if square[1:] == [2] and _source(square[0], like) is source else None


def _layer_norm_input(rows: Node, variance: Node, like: Any) -> Node | None:
    difference, item = _arguments(rows, aten.sub), _arguments(variance, operator.getitem)
    if len(difference) != 2 or item[1:] != [0] or _arguments(difference[1], operator.getitem) != [item[0], 1]:
        return None
    statistics, source = _arguments(item[0], aten.var_mean), _source(difference[0], like)
    if not source or len(statistics) != 2 or item[0].kwargs != {"correction": 0, "keepdim": True}:
        return None
    return source if _is_last_axis(statistics[1], source) and _source(statistics[0], like) is source else None
