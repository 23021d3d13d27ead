"""Gives attention on the CPU to anygemm's kernel, by the same rule as `accelerate`."""

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.operator_schemas import normalize_function

from anygemm.compiler import graphs, operators
from anygemm.compiler.graphs import aten, hint, value
from anygemm.core.attention import MOST_DEPTH
from anygemm.support import dtypes
from anygemm.takeover import rules

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def replace(graph: Graph) -> list[str]:
    """Rewrites the graph. Returns a line for each attention, which says what became of it."""
    lines = []
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        given = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True).kwargs
        ruling = _ruling(node, **given)
        verdict = "taken" if ruling.is_taken else f"left ({ruling.reason})"
        lines.append(f"attention for {list(value(given['query']).shape)}: {verdict}")
        if ruling.is_taken:
            names = "query", "key", "value", "attn_mask", "is_causal", "scale"
            result = graphs.add(node, operators.attention, *map(given.get, names))
            for item in list(node.users):
                item.replace_all_uses_with(result)
                graph.erase_node(item)
            graph.erase_node(node)  # nothing else would, as its dropout counts as an effect
    return lines


def _ruling(node: Node, query: Node, key: Node, attn_mask: Node | None, **others: object) -> rules.Ruling:
    if any(user.target is not operator.getitem or (user.args[1] and user.users) for user in node.users):
        return rules.NEEDS_GRADIENT
    sizes, dtype, scale = (
        [*map(hint, value(query).shape), hint(value(key).shape[2])],
        value(query).dtype,
        others["scale"],
    )
    is_usual_mask = not attn_mask or (
        value(attn_mask).dtype in (dtype, torch.float32) and value(attn_mask).ndim in (2, 4)
    )
    is_usual_scale = scale is None or (isinstance(scale, float) and 0 < scale < 1e30)
    depth = value(query).shape[3]
    is_usual_depth = isinstance(depth, int) and 2 <= depth <= MOST_DEPTH
    if others["dropout_p"] or not (all(sizes) and is_usual_mask and is_usual_scale and is_usual_depth):
        return rules.UNUSUAL
    sequences, heads, queries, depth, keys = sizes
    return rules.torch_attention(rules.Extent(sequences * heads, queries, keys, depth), dtypes.parse(dtype))
